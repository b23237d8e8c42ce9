#ifndef NYBBLE_IO_CHECKPOINTS_QUANTIZED_MODULES_H_
#define NYBBLE_IO_CHECKPOINTS_QUANTIZED_MODULES_H_

#include "absl/status/status.h"
#include "io/checkpoints/quantization_config.h"
#include "io/container.h"

namespace nybble {

// Replaces the tensors of each quantized module with one under the module's name. A module that
// cannot be read gets the reason as its refusal, and the rest of the model stays usable.
absl::Status GatherModules(const QuantizationConfig& config, Container& model);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_QUANTIZED_MODULES_H_
