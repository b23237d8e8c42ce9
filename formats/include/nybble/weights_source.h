#ifndef NYBBLE_WEIGHTS_SOURCE_H_
#define NYBBLE_WEIGHTS_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/export.h"
#include "nybble/format.h"

namespace nybble {

// InvalidArgument, naming the values, unless `info` describes weights that can exist.
NYBBLE_API absl::Status ValidateWeightsInfo(const WeightsInfo& info);

// Weights on the host, in memory or in a file, that a backend can pack. Copies are cheap and share
// the data. Any number of threads may read at once.
class NYBBLE_API WeightsSource {
 public:
  // Fills `bytes`, a whole number of rows, starting at row `first_row`.
  using RowReader = std::function<absl::Status(std::int64_t first_row, std::span<std::byte> bytes)>;

  // Borrows `bytes`, which hold all the rows and must outlive the source and its copies.
  static absl::StatusOr<WeightsSource> Borrow(const WeightsInfo& info,
                                              std::span<const std::byte> bytes,
                                              std::vector<std::int32_t> input_order = {});
  // The same, but keeps the bytes.
  static absl::StatusOr<WeightsSource> Own(const WeightsInfo& info, std::vector<std::byte> bytes,
                                           std::vector<std::int32_t> input_order = {});
  // Reads rows on demand, so that the whole never has to be in memory.
  static absl::StatusOr<WeightsSource> FromReader(const WeightsInfo& info, RowReader reader,
                                                  std::vector<std::int32_t> input_order = {});

  const WeightsInfo& info() const;

  // For each stored column, the input that it multiplies, or -1 for padding. Every input appears
  // once. Empty unless `info().reordered_columns` is set.
  std::span<const std::int32_t> input_order() const;

  // What messages call these weights. It may be empty.
  const std::string& name() const { return name_; }
  WeightsSource Named(std::string_view name) const;

  // Copies whole rows as they are stored, `RowBytes(info())` each.
  absl::Status ReadRows(std::int64_t first_row, std::span<std::byte> bytes) const;
  // Decodes whole rows exactly, `info().inputs` values each, in the order of the inputs.
  absl::Status DecodeRows(std::int64_t first_row, std::span<float> values) const;

 private:
  struct State;
  explicit WeightsSource(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
  std::string name_;
};

// DataLoss if the weights are all zero, or if the first of their rows that is not holds a NaN or an
// infinity. A download that stopped halfway leaves such matrices, and no trained model has one. It
// usually reads one row.
NYBBLE_API absl::Status CheckWritten(const WeightsSource& source);

}  // namespace nybble

#endif  // NYBBLE_WEIGHTS_SOURCE_H_
