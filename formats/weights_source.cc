#include "nybble/weights_source.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/blocks.h"
#include "formats/rows.h"
#include "formats/slices.h"

namespace nybble {
namespace {

// Far above any model's, and low enough that kernels can hold row and column numbers in 32 bits.
constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;
constexpr std::int64_t kMaxExperts = 65536;
constexpr std::int64_t kMaxWeights = std::int64_t{1} << 48;

absl::Status ValidateGrouping(const WeightsInfo& info) {
  const Grouping& grouping = info.grouping;
  if (grouping.size <= 0 || grouping.size > kMaxExtent ||
      (grouping.size % 8 != 0 && grouping.size != info.columns())) {
    return InvalidArgument("a group of %d values is neither a multiple of 8 nor the row of %d",
                           grouping.size, info.columns());
  }
  if (!IsFloat(grouping.scale_type)) {
    return InvalidArgument("scales are %s, not a float type", DTypeName(grouping.scale_type));
  }
  if (grouping.zeros > Zeros::kReal) {
    return InvalidArgument("%d is not a kind of zeros", static_cast<int>(grouping.zeros));
  }
  return absl::OkStatus();
}

// The scales that may follow a row's blocks.
absl::Status ValidateScalesOfBlocks(const WeightsInfo& info) {
  const std::string_view name = FormatName(info.format);
  if (HasGroupedRows(info.format)) {
    if (info.grouping.zeros != Zeros::kNone)
      return InvalidArgument("%s weights have no zeros", name);
    return ValidateGrouping(info);
  }
  bool has_row_scale = false;
  blocks::Visit(info.format, [&]<typename Block>(Block) { has_row_scale = Block::kHasRowScale; });
  if (!has_row_scale) return InvalidArgument("%s weights have no grouping or reordering", name);
  if (info.grouping != Grouping{info.inputs, kRowScaleType} || info.reordered_columns != 0) {
    return InvalidArgument("the only grouping of %s weights is one f32 scale for the row of %d",
                           name, info.inputs);
  }
  return absl::OkStatus();
}

absl::Status ValidateInputOrder(const WeightsInfo& info, std::span<const std::int32_t> order) {
  if (std::ssize(order) != info.reordered_columns) {
    return InvalidArgument("the input order has %d entries, but reordered_columns is %d",
                           order.size(), info.reordered_columns);
  }
  if (order.empty()) return absl::OkStatus();
  std::vector<bool> seen(info.inputs);
  for (const std::int32_t input : order) {
    if (input == -1) continue;
    if (input < 0 || input >= info.inputs || seen[input]) {
      return InvalidArgument("the input order names input %d twice or outside 0 to %d", input,
                             info.inputs - 1);
    }
    seen[input] = true;
  }
  if (const auto missing = std::find(seen.begin(), seen.end(), false); missing != seen.end()) {
    return InvalidArgument("the input order lacks input %d", missing - seen.begin());
  }
  return absl::OkStatus();
}

// `owner` keeps `bytes` alive, unless they are borrowed.
absl::StatusOr<WeightsSource> FromMemory(const WeightsInfo& info, std::span<const std::byte> bytes,
                                         std::shared_ptr<const void> owner,
                                         std::vector<std::int32_t> input_order) {
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo(info));
  const std::int64_t row_bytes = RowBytes(info);
  if (std::ssize(bytes) != info.rows() * row_bytes) {
    return InvalidArgument("%d rows of %d %s values take %d bytes, but %d were given", info.rows(),
                           info.columns(), FormatName(info.format), info.rows() * row_bytes,
                           bytes.size());
  }
  auto reader = [bytes, row_bytes, owner = std::move(owner)](std::int64_t first_row,
                                                             std::span<std::byte> rows) {
    std::ranges::copy(bytes.subspan(first_row * row_bytes, rows.size()), rows.begin());
    return absl::OkStatus();
  };
  return WeightsSource::FromReader(info, std::move(reader), std::move(input_order));
}

absl::Status CheckRowRange(const WeightsInfo& info, std::int64_t first_row, std::int64_t length,
                           std::int64_t row_length) {
  if (length % row_length != 0) {
    return InvalidArgument("a length of %d is not a whole number of rows of %d", length,
                           row_length);
  }
  if (first_row < 0 || length / row_length > info.rows() - first_row) {
    return InvalidArgument("%d rows from row %d do not lie within %d rows", length / row_length,
                           first_row, info.rows());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateWeightsInfo(const WeightsInfo& info) {
  if (info.outputs <= 0 || info.inputs <= 0 || info.experts <= 0) {
    return InvalidArgument("weights cannot have %d outputs, %d inputs and %d experts", info.outputs,
                           info.inputs, info.experts);
  }
  if (info.reordered_columns != 0 && info.reordered_columns < info.inputs) {
    return InvalidArgument("%d reordered columns cannot hold %d inputs", info.reordered_columns,
                           info.inputs);
  }
  const std::optional<std::int64_t> count =
      CheckedProduct({info.experts, info.outputs, info.columns()});
  if (!count || *count > kMaxWeights || info.experts > kMaxExperts || info.rows() > kMaxExtent ||
      info.columns() > kMaxExtent) {
    return InvalidArgument(
        "%d experts of %d x %d pass the limit of 65536 experts, 2^30 rows or columns, 2^48 weights",
        info.experts, info.outputs, info.columns());
  }
  if (IsGrouped(info.format)) return ValidateGrouping(info);
  const std::optional<BlockSize> block = BlockSizeOf(info.format);
  if (!block) return InvalidArgument("%d is not a weight format", static_cast<int>(info.format));
  if (info.grouping != Grouping{} || info.reordered_columns != 0) {
    NYBBLE_RETURN_IF_ERROR(ValidateScalesOfBlocks(info));
  }
  if (info.inputs % block->values != 0) {
    return InvalidArgument("k = %d is not a multiple of %s's block of %d values", info.inputs,
                           FormatName(info.format), block->values);
  }
  return absl::OkStatus();
}

struct WeightsSource::State {
  WeightsInfo info;
  RowReader reader;
  std::vector<std::int32_t> input_order;
};

WeightsSource::WeightsSource(std::shared_ptr<const State> state) : state_(std::move(state)) {}

absl::StatusOr<WeightsSource> WeightsSource::Borrow(const WeightsInfo& info,
                                                    std::span<const std::byte> bytes,
                                                    std::vector<std::int32_t> input_order) {
  return FromMemory(info, bytes, nullptr, std::move(input_order));
}

absl::StatusOr<WeightsSource> WeightsSource::Own(const WeightsInfo& info,
                                                 std::vector<std::byte> bytes,
                                                 std::vector<std::int32_t> input_order) {
  const auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  return FromMemory(info, *owner, owner, std::move(input_order));
}

absl::StatusOr<WeightsSource> WeightsSource::FromReader(const WeightsInfo& info, RowReader reader,
                                                        std::vector<std::int32_t> input_order) {
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo(info));
  NYBBLE_RETURN_IF_ERROR(ValidateInputOrder(info, input_order));
  if (!reader) return InvalidArgument("the row reader is empty");
  return WeightsSource(
      std::make_shared<State>(State{info, std::move(reader), std::move(input_order)}));
}

const WeightsInfo& WeightsSource::info() const { return state_->info; }

std::span<const std::int32_t> WeightsSource::input_order() const { return state_->input_order; }

WeightsSource WeightsSource::Named(std::string_view name) const {
  WeightsSource named(state_);
  named.name_ = name;
  return named;
}

absl::Status WeightsSource::ReadRows(std::int64_t first_row, std::span<std::byte> bytes) const {
  NYBBLE_RETURN_IF_ERROR(CheckRowRange(info(), first_row, std::ssize(bytes), RowBytes(info())));
  if (bytes.empty()) return absl::OkStatus();
  return CatchOutOfMemory([&] { return state_->reader(first_row, bytes); });
}

absl::Status WeightsSource::DecodeRows(std::int64_t first_row, std::span<float> values) const {
  const std::int64_t inputs = info().inputs;
  NYBBLE_RETURN_IF_ERROR(CheckRowRange(info(), first_row, std::ssize(values), inputs));
  return CatchOutOfMemory([&] {
    const std::span<const std::int32_t> order = input_order();
    std::vector<float> reordered(order.size());
    const auto decode = [&](std::int64_t row, const std::uint8_t* stored) {
      float* decoded = &values[(row - first_row) * inputs];
      DecodeRow(info(), stored, order.empty() ? decoded : reordered.data());
      for (std::size_t column = 0; column < order.size(); ++column) {
        if (order[column] >= 0) decoded[order[column]] = reordered[column];
      }
    };
    return ForEachRow(*this, {first_row, std::ssize(values) / inputs}, decode);
  });
}

absl::Status CheckWritten(const WeightsSource& source) {
  return CatchOutOfMemory([&] {
    const auto unfinished = [&](std::string_view what) {
      return DataLoss("tensor %s %s; the download may not have finished", Quoted(source.name()),
                      what);
    };
    std::vector<float> values(source.info().inputs);
    for (std::int64_t row = 0; row < source.info().rows(); ++row) {
      NYBBLE_RETURN_IF_ERROR(source.DecodeRows(row, values));
      if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
        return unfinished("holds NaN or infinity");
      }
      if (std::ranges::count(values, 0.0F) != std::ssize(values)) return absl::OkStatus();
    }
    return unfinished("is all zeros");
  });
}

}  // namespace nybble
