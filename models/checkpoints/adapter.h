#ifndef NYBBLE_MODELS_CHECKPOINTS_ADAPTER_H_
#define NYBBLE_MODELS_CHECKPOINTS_ADAPTER_H_

#include <string_view>

#include "absl/status/status.h"
#include "models/checkpoints/checkpoint.h"

namespace nybble::models {

// Adds the matrices of a LoRA adapter, from a peft folder or a GGUF file. A matrix NAME gets
// NAME.lora_a and NAME.lora_b, whose product is to be added to it. Loading checks their shapes.
absl::Status AddAdapter(std::string_view path, Checkpoint& checkpoint);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_ADAPTER_H_
