// How files describe Qwen3.5.

#ifndef NYBBLE_MODELS_ARCHITECTURES_QWEN35_FILES_H_
#define NYBBLE_MODELS_ARCHITECTURES_QWEN35_FILES_H_

#include "absl/status/status.h"
#include "models/checkpoints/checkpoint.h"
#include "models/checkpoints/config.h"
#include "models/keys.h"

namespace nybble::models {

// With experts, a layer's `hidden_width` is that of the shared one.
Config ReadQwen35Gguf(Keys& keys);
Config ReadQwen35Json(Keys& keys);

// As `Architecture::convert` and `arrange`. The value heads keep their file's order.
absl::Status ConvertQwen35(TensorMap& tensors);
absl::Status ArrangeQwen35(const Config& config, TensorMap& tensors);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_QWEN35_FILES_H_
