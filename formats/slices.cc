#include "formats/slices.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include "base/status.h"
#include "formats/rows.h"

namespace nybble {
namespace {

absl::StatusOr<WeightsSource> PartOf(const WeightsSource& whole, const WeightsInfo& info,
                                     WeightsSource::RowReader reader,
                                     std::span<const std::int32_t> order) {
  NYBBLE_ASSIGN_OR_RETURN(
      const WeightsSource part,
      WeightsSource::FromReader(info, std::move(reader), {order.begin(), order.end()}));
  return part.Named(whole.name());
}

// A reader whose rows `cut(old row, new row)` makes.
template <typename Cut>
WeightsSource::RowReader CutEachRow(const WeightsSource& whole, const WeightsInfo& info, Cut cut) {
  return [whole, row_bytes = RowBytes(info), cut = std::move(cut)](std::int64_t first_row,
                                                                   std::span<std::byte> bytes) {
    auto* rows = reinterpret_cast<std::uint8_t*>(bytes.data());
    return ForEachRow(whole, {first_row, std::ssize(bytes) / row_bytes},
                      [&](std::int64_t row, const std::uint8_t* stored) {
                        cut(stored, rows + (row - first_row) * row_bytes);
                      });
  };
}

// Some outputs of every expert, from one pass over the whole.
absl::StatusOr<std::vector<std::uint8_t>> ReadOutputs(const WeightsSource& whole,
                                                      const std::vector<std::int64_t>& outputs) {
  const WeightsInfo& info = whole.info();
  const std::int64_t row_bytes = RowBytes(info);
  const std::int64_t count = std::ssize(outputs);
  std::vector<std::int64_t> place_of_output(info.outputs, -1);
  for (std::int64_t i = 0; i < count; ++i) place_of_output[outputs[i]] = i;
  std::vector<std::uint8_t> rows(info.experts * count * row_bytes);
  const auto keep = [&](std::int64_t row, const std::uint8_t* stored) {
    const std::int64_t place = place_of_output[row % info.outputs];
    if (place < 0) return;
    std::memcpy(&rows[(row / info.outputs * count + place) * row_bytes], stored, row_bytes);
  };
  NYBBLE_RETURN_IF_ERROR(ForEachRow(whole, {0, info.rows()}, keep));
  return rows;
}

}  // namespace

absl::StatusOr<WeightsSource> SliceRows(const WeightsSource& whole, ShardRange experts,
                                        std::vector<ShardRange> outputs) {
  WeightsInfo info = whole.info();
  info.experts = experts.count;
  info.outputs = 0;
  for (const ShardRange& range : outputs) info.outputs += range.count;
  auto reader = [whole, info, experts, ranges = std::move(outputs)](std::int64_t row,
                                                                    std::span<std::byte> bytes) {
    const std::int64_t row_bytes = RowBytes(info);
    while (!bytes.empty()) {
      std::int64_t skipped = row % info.outputs;
      auto range = ranges.begin();
      for (; skipped >= range->count; ++range) skipped -= range->count;
      const std::int64_t count = std::min(range->count - skipped, std::ssize(bytes) / row_bytes);
      const std::int64_t expert = experts.first + row / info.outputs;
      NYBBLE_RETURN_IF_ERROR(whole.ReadRows(expert * whole.info().outputs + range->first + skipped,
                                            bytes.first(count * row_bytes)));
      bytes = bytes.subspan(count * row_bytes);
      row += count;
    }
    return absl::OkStatus();
  };
  return PartOf(whole, info, std::move(reader), whole.input_order());
}

absl::StatusOr<WeightsSource> GatherRows(const WeightsSource& whole,
                                         const std::vector<std::int64_t>& outputs) {
  WeightsInfo info = whole.info();
  info.outputs = std::ssize(outputs);
  struct Kept {
    std::mutex mutex;
    std::vector<std::uint8_t> rows;  // Filled once, under the lock.
  };
  auto reader = [=, kept = std::make_shared<Kept>()](std::int64_t row, std::span<std::byte> bytes) {
    if (const std::lock_guard lock(kept->mutex); kept->rows.empty()) {
      NYBBLE_ASSIGN_OR_RETURN(kept->rows, ReadOutputs(whole, outputs));
    }
    std::memcpy(bytes.data(), &kept->rows[row * RowBytes(info)], bytes.size());
    return absl::OkStatus();
  };
  return PartOf(whole, info, std::move(reader), whole.input_order());
}

absl::StatusOr<WeightsSource> SliceBlocks(const WeightsSource& whole, ShardRange inputs) {
  const auto block_bytes = [&](std::int64_t values) {
    return RowBytes({.format = whole.info().format, .inputs = values});
  };
  WeightsInfo info = whole.info();
  info.inputs = inputs.count;
  if (info.grouping.size != 0) info.grouping.size = inputs.count;
  const auto cut = [skipped = block_bytes(inputs.first), kept = block_bytes(inputs.count),
                    row_scale_at = block_bytes(whole.info().inputs),
                    end = RowBytes(whole.info())](const std::uint8_t* from, std::uint8_t* to) {
    std::copy(from + row_scale_at, from + end, std::copy_n(from + skipped, kept, to));
  };
  return PartOf(whole, info, CutEachRow(whole, info, cut), {});
}

absl::StatusOr<WeightsSource> Regroup(const WeightsSource& whole, Regrouping regrouping) {
  WeightsInfo info = whole.info();
  info.inputs = regrouping.inputs;
  info.grouping.size = regrouping.group_size;
  info.reordered_columns = std::ssize(regrouping.input_order);
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo(info));
  const GroupedRow old_row(whole.info());
  const GroupedRow new_row(info);

  // The leading columns that are a run of whole bytes in both rows: usually all of them.
  const std::vector<std::int32_t>& columns = regrouping.source_columns;
  const int per_byte = 8 / new_row.bits();
  std::int64_t run = 0;
  if (columns[0] >= 0 && columns[0] % per_byte == 0) {
    while (run < std::ssize(columns) && columns[run] == columns[0] + run) ++run;
  }
  const std::int64_t run_bytes = run / per_byte;

  const std::vector<std::int32_t> order = std::move(regrouping.input_order);
  auto cut = [=, plan = std::move(regrouping)](const std::uint8_t* from, std::uint8_t* to) {
    if (run_bytes != 0) std::memcpy(to, from + plan.source_columns[0] / per_byte, run_bytes);
    std::fill(to + run_bytes, to + new_row.ScaleAt(0), 0);
    for (std::int64_t column = run_bytes * per_byte; column < info.columns(); ++column) {
      const std::int32_t source = plan.source_columns[column];
      if (source >= 0) new_row.WriteCode(to, column, old_row.ReadCode(from, source));
    }
    for (std::int64_t group = 0; group < new_row.groups(); ++group) {
      const std::int32_t source = plan.source_groups[group];
      std::copy(from + old_row.ScaleAt(source), from + old_row.ScaleAt(source + 1),
                to + new_row.ScaleAt(group));
      std::copy(from + old_row.ZeroAt(source), from + old_row.ZeroAt(source + 1),
                to + new_row.ZeroAt(group));
    }
  };
  return PartOf(whole, info, CutEachRow(whole, info, std::move(cut)), order);
}

}  // namespace nybble
