// The tensors of one quantized module, and what their shapes tell.

#ifndef NYBBLE_IO_CHECKPOINTS_MODULE_PARTS_H_
#define NYBBLE_IO_CHECKPOINTS_MODULE_PARTS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "io/checkpoints/quantization_config.h"
#include "io/container.h"

namespace nybble {

using TensorIndex = std::map<std::string_view, const StoredTensor*>;

// It remembers those that `Find` was asked for.
class Parts {
 public:
  Parts(const TensorIndex& index, std::string_view module) : index_(&index), module_(module) {}

  std::string_view module() const { return module_; }
  const std::vector<const StoredTensor*>& found() const { return found_; }

  // `suffix` follows the module's name. Null if there is none.
  const StoredTensor* Find(std::string_view suffix);
  bool Has(std::string_view suffix) const;
  // The first few that have not been found, by what follows the module's name and its dot.
  std::vector<std::string_view> Others() const;

  // Unimplemented, with the shapes of those that were found.
  absl::Status Misfit(std::string_view layout) const;

 private:
  const TensorIndex* index_;
  std::string_view module_;
  std::vector<const StoredTensor*> found_;
};

// A matrix, or a stack of them, within the limits that weights have.
struct Extents {
  std::int64_t experts = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  friend bool operator==(const Extents&, const Extents&) = default;
};

// These take null for a tensor that is missing. Its extents are all zero, as are those of a tensor
// that is no matrix.
Extents ExtentsOf(const StoredTensor* tensor);
bool HasType(const StoredTensor* tensor, std::string_view type);
std::optional<DType> FloatType(const StoredTensor* tensor);
ByteRange DataOf(const StoredTensor* tensor);

// The one width that packs `fields` into `words`, and that is configured if several do.
absl::StatusOr<int> ChooseBits(const QuantizationConfig& config, std::int64_t fields,
                               std::int64_t words);
// A short last group hides the size, so the shapes decide only if no configured size fits.
absl::StatusOr<std::int64_t> ChooseGroupSize(const QuantizationConfig& config, std::int64_t inputs,
                                             std::int64_t groups);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_MODULE_PARTS_H_
