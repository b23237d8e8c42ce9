// What the JSON files of a Hugging Face folder say about its quantization.

#ifndef NYBBLE_IO_CHECKPOINTS_QUANTIZATION_CONFIG_H_
#define NYBBLE_IO_CHECKPOINTS_QUANTIZATION_CONFIG_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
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
    kWeightOnly,
    kUnread
  };

  Method method = Method::kUnstated;
  std::string unread_layout = {};
  // Every value that any module is given.
  std::set<std::int64_t> bit_widths = {};
  std::set<std::int64_t> group_sizes = {};
  std::optional<GptqZeros> gptq_zeros = {};  // Empty if there is no configuration.
};

struct Configuration {
  Metadata::Entries metadata = {};  // config.json
  QuantizationConfig quantization = {};
};

// Any of the files may be missing.
absl::StatusOr<Configuration> ReadConfiguration(const std::string& folder);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_QUANTIZATION_CONFIG_H_
