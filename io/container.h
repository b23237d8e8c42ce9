// What the readers of GGUF and safetensors make of a model, and the rules that they share.

#ifndef NYBBLE_IO_CONTAINER_H_
#define NYBBLE_IO_CONTAINER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/input_file.h"
#include "nybble/metadata.h"
#include "nybble/model_file.h"

namespace nybble {

// Far above any real file's.
inline constexpr std::int64_t kMaxGgufHeaderBytes = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxJsonBytes = std::int64_t{256} << 20;
inline constexpr std::int64_t kMaxJsonDepth = 128;
inline constexpr std::int64_t kMaxTensors = 4'000'000;
inline constexpr std::int64_t kMaxKeys = 1'000'000;
inline constexpr std::int64_t kMaxArrayDepth = 8;
inline constexpr std::int64_t kMaxRank = 32;

struct StoredTensor {
  TensorInfo info = {};
  ByteRange data = {};
  bool big_endian = false;
  // In place of `data`, for weights that are spread over several tensors.
  std::function<absl::StatusOr<WeightsSource>()> transcode = nullptr;
  absl::Status refusal = {};  // Why it has no format, if there is more to say than its type.
};

struct Container {
  std::string_view kind = {};
  std::vector<std::string> files = {};
  std::vector<std::string> companions = {};  // The configurations and the index.
  Metadata::Entries metadata = {};
  std::vector<StoredTensor> tensors = {};
  std::string unread_layout = {};  // The quantization's name, if it is not one that Nybble reads.

  // Takes the tensors that were read from `file`, and the keys that are new.
  absl::Status AddShard(InputFile& file, Container shard);
  // Takes a flag for each tensor.
  void Remove(const std::vector<bool>& is_removed);
};

// What a file is, by its first bytes.
enum class Signature : std::uint8_t { kGguf, kSafetensors, kJson };

// For any other file, DataLoss that says what it seems to be.
absl::StatusOr<Signature> ReadSignature(const InputFile& file);
absl::Status ExpectSignature(const InputFile& file, Signature expected);

// Finds the files of whatever `ModelFile::Open` accepts, and reads their headers and configuration.
absl::StatusOr<Container> ReadModel(const std::string& path);
// Reads the header of one file.
absl::StatusOr<Container> ReadSafetensorsHeader(const std::shared_ptr<InputFile>& file);

MetadataValue UnsignedValue(std::uint64_t value);
// `array` keeps the narrowest alternative that holds all its elements.
void AppendElement(MetadataValue element, MetadataValue& array);

// Empty if an extent is negative, or the product of those that are not zero does not fit.
std::optional<std::int64_t> CountElements(std::span<const std::int64_t> shape);
// As `ModelFile::Source` sees a tensor of this shape.
WeightsInfo AsWeights(Format format, std::span<const std::int64_t> shape);
// "[4, 8]"
std::string ShapeText(std::span<const std::int64_t> shape);

// Sorts a file's tensors by position, and checks that they lie apart and within it.
absl::Status CheckPlacement(const InputFile& file, std::vector<StoredTensor>& tensors);

// A name such as "model-00001-of-00003.gguf".
struct ShardName {
  std::string prefix = {};  // "model-"
  std::string suffix = {};  // "-of-00003.gguf"
  int digits = 0;
  int number = 0;
  int count = 0;

  static std::optional<ShardName> Parse(std::string_view path);
  std::string WithNumber(int other) const;
};

}  // namespace nybble

#endif  // NYBBLE_IO_CONTAINER_H_
