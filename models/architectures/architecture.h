#ifndef NYBBLE_MODELS_ARCHITECTURES_ARCHITECTURE_H_
#define NYBBLE_MODELS_ARCHITECTURES_ARCHITECTURE_H_

#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/blocks/flow.h"
#include "models/blocks/tensors.h"
#include "models/checkpoints/checkpoint.h"
#include "models/checkpoints/config.h"
#include "models/keys.h"

namespace nybble::models {

// A "#" stands for a layer's or an expert's number. Both names lack their ".weight" or ".bias",
// unless only GGUF's has an ending. The first lacks its "model.".
struct TensorName {
  std::string_view in_folder;
  std::string_view in_gguf;
};

// A family of models: how files describe it, and what its layers compute.
struct Architecture {
  std::string_view name;                          // GGUF's general.architecture.
  std::span<const std::string_view> model_types;  // config.json's.
  Config (*read_gguf)(Keys& keys);
  Config (*read_json)(Keys& keys);
  Layer (*load_layer)(const Tensors& tensors);

  // The rest are optional.
  std::span<const TensorName> names = {};  // Where a folder differs from Qwen3's.
  // Gives a folder's tensors the values and the layouts that they have in GGUF.
  absl::Status (*convert)(TensorMap& tensors) = nullptr;
  Layer (*load_input)(const Tensors& tensors) = nullptr;  // See `Model::input`.
  // Cuts and renames a model's or an adapter's tensors, from GGUF's to those that blocks ask for.
  absl::Status (*arrange)(const Config& config, TensorMap& tensors) = nullptr;
};

extern const Architecture kGemma3, kGemma4, kGptOss, kLlama, kMistral3, kPhi3, kQwen2, kQwen3,
    kQwen3Moe, kQwen35, kQwen35Moe;

// These are Unimplemented, with the list of those that run, for any other.
absl::StatusOr<const Architecture*> FindArchitecture(std::string_view name);
absl::StatusOr<const Architecture*> FindModelType(std::string_view model_type);
// With commas between them.
std::string ArchitectureNames();

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_ARCHITECTURE_H_
