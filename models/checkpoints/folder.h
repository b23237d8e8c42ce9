// Hugging Face folders.

#ifndef NYBBLE_MODELS_CHECKPOINTS_FOLDER_H_
#define NYBBLE_MODELS_CHECKPOINTS_FOLDER_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "models/checkpoints/checkpoint.h"
#include "nybble/model_file.h"

namespace nybble::models {

// Where a safetensors model's other files lie.
std::string FolderOf(const ModelFile& file);

// Experts that have a tensor each are left so.
absl::StatusOr<Checkpoint> ReadFolder(const ModelFile& file);

// GGUF's name for a tensor of transformers', or for a quantized module. It is empty for a tensor
// that text does not need, and unchanged for one that the architecture does not know.
std::string GgufNameOf(std::string_view name, const Architecture& architecture);

// For the architectures whose folders store their norms' weights less one. A delta net's never are.
absl::Status AddOneToNorms(TensorMap& tensors);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_FOLDER_H_
