// What the JSON files of a Hugging Face folder say about its quantization.

#ifndef NYBBLE_IO_CHECKPOINTS_QUANTIZATION_CONFIG_H_
#define NYBBLE_IO_CHECKPOINTS_QUANTIZATION_CONFIG_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "io/checkpoints/grouped_arrays.h"
#include "io/container.h"
#include "nybble/grouped_weights.h"
#include "nybble/metadata.h"

namespace nybble {

// Only what the tensors' shapes cannot tell, which spares matching patterns against module names.
struct QuantizationConfig {
  enum class Method : std::uint8_t {
    kUnstated,
    kGptq,
    kAwq,
    kCompressedTensors,
    kSmallFloats,
    kWeightOnly,
    kUnread
  };

  Method method = Method::kUnstated;
  std::string unread_layout = {};
  // Every value that any module is given.
  std::set<std::int64_t> bit_widths = {};
  std::set<std::int64_t> group_sizes = {};
  std::optional<GptqZeros> gptq_zeros = {};  // Empty if there is no configuration.
  AwqVariant awq = {};

  // What is said of every module, and its tensors must bear out.
  std::optional<bool> is_symmetric = {};
  bool holds_floats = false;
  bool needs_zeros = false;
  bool needs_group_index = false;
  bool needs_input_scale = false;

  // Why no quantized module can be read, such as a setting that Nybble does not apply.
  absl::Status refusal = {};
  bool refuses_float_matrices = false;  // That holds for them too.
};

struct Configuration {
  Metadata::Entries metadata = {};  // config.json
  QuantizationConfig quantization = {};
};

inline constexpr std::string_view kConfigurationFiles[] = {
    "quantize_config.json", "quantization_config.json", "quant_config.json", "config.json",
    "hf_quant_config.json"};

// Any of the files may be missing.
absl::StatusOr<Configuration> ReadConfiguration(const std::string& folder);

// Replaces the tensors of each quantized module with one under the module's name. A module that
// cannot be read gets the reason as its refusal, and the rest of the model stays usable.
absl::Status GatherModules(const QuantizationConfig& config, Container& model);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_QUANTIZATION_CONFIG_H_
