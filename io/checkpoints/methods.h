// The methods of quantization that Nybble reads. Each has a file, with two functions.
//
// `Configure` takes the settings that the method implements, and lists those that cannot change a
// product. Any other that is switched on becomes the configuration's refusal. `Describe` finds a
// module's arrays, and checks them against the configuration.

#ifndef NYBBLE_IO_CHECKPOINTS_METHODS_H_
#define NYBBLE_IO_CHECKPOINTS_METHODS_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "io/checkpoints/float_arrays.h"
#include "io/checkpoints/grouped_arrays.h"
#include "io/checkpoints/module_parts.h"
#include "io/checkpoints/quantization_config.h"
#include "io/checkpoints/settings.h"

namespace nybble {

// These two share their tensors' names and most of their writers, and may come with no label.
absl::Status ConfigureGptqOrAwq(const Settings& settings, QuantizationConfig& config);
absl::StatusOr<GroupedArrays> DescribeGptqOrAwq(const QuantizationConfig& config, Parts& parts);

absl::Status ConfigureCompressedTensors(const Settings& settings, QuantizationConfig& config);
absl::StatusOr<GroupedArrays> DescribeCompressedTensors(const QuantizationConfig& config,
                                                        Parts& parts);

// compressed-tensors has these too. Both tensors exist.
absl::Status ConfigureSmallFloats(const Settings& settings, QuantizationConfig& config);
absl::Status ConfigureBlockSizes(const Settings& settings, QuantizationConfig& config);
absl::StatusOr<FloatArrays> DescribeSmallFloats(const QuantizationConfig& config, Parts& parts,
                                                std::string_view codes_suffix,
                                                std::string_view scale_suffix);

absl::Status ConfigureWeightOnly(const Settings& settings, QuantizationConfig& config);
absl::StatusOr<GroupedArrays> DescribeWeightOnly(const QuantizationConfig& config, Parts& parts);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_METHODS_H_
