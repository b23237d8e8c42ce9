#include "nybble/sharding.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/group_order.h"
#include "formats/rows.h"
#include "formats/slices.h"

namespace nybble {
namespace {

// Any cut would do, and these keep a shard's part of x aligned to 16 bytes.
constexpr std::int64_t kFreeStep = 8;

bool HasGroups(const WeightsInfo& info) {
  return HasGroupedRows(info.format) && info.grouping.size != 0;
}

// As `InputStep`, for the columns as they are stored.
std::int64_t ColumnStep(const WeightsInfo& info) {
  if (!HasGroups(info)) {
    return std::max<std::int64_t>(kFreeStep, BlockSizeOf(info.format).value_or(BlockSize{}).values);
  }
  return info.grouping.size < info.columns() ? info.grouping.size : kFreeStep;
}

absl::StatusOr<ShardRange> Share(std::int64_t extent, std::string_view what, std::int64_t step,
                                 const Shard& shard) {
  if (shard.rank < 0 || shard.rank >= shard.ranks) {
    return InvalidArgument("there is no rank %d of %d", shard.rank, shard.ranks);
  }
  if (shard.multiple < 1) return InvalidArgument("cannot cut at multiples of %d", shard.multiple);
  step = std::lcm(step, std::min(shard.multiple, extent));
  const std::int64_t steps = CeilDiv(extent, step);
  if (steps < shard.ranks) {
    return InvalidArgument("%d %s in steps of %d are too few for %d ranks", extent, what, step,
                           shard.ranks);
  }
  const auto start = [&](std::int64_t rank) {
    return std::min(extent,
                    (steps / shard.ranks * rank + std::min(rank, steps % shard.ranks)) * step);
  };
  return ShardRange{start(shard.rank), start(shard.rank + 1) - start(shard.rank)};
}

absl::Status CheckRange(ShardRange range, std::int64_t extent, std::string_view what) {
  if (range.first >= 0 && range.count > 0 && range.count <= extent - range.first) {
    return absl::OkStatus();
  }
  return InvalidArgument("cannot take %d %s from number %d of %d", range.count, what, range.first,
                         extent);
}

// Runs `take`, and names the weights if it fails.
template <typename Take>
auto Taking(const WeightsSource& whole, const Take& take) -> decltype(take()) {
  return WithContext(whole.name().empty() ? "" : "weights " + Quoted(whole.name()),
                     CatchOutOfMemory(take));
}

// Every group gives the range those of its inputs that lie there, and keeps its scale.
absl::StatusOr<WeightsSource> TakeGroupedInputs(const WeightsSource& whole, ShardRange range) {
  const WeightsInfo& info = whole.info();
  std::vector<std::int32_t> column_of(range.count);
  std::vector<std::int32_t> group_of(range.count);
  for (std::int32_t column = 0; column < info.columns(); ++column) {
    const std::int64_t input =
        (info.reordered_columns != 0 ? whole.input_order()[column] : column) - range.first;
    if (input < 0 || input >= range.count) continue;
    column_of[input] = column;
    group_of[input] = column / info.grouping.size;
  }
  NYBBLE_ASSIGN_OR_RETURN(GroupOrder order, SortByGroup(group_of, GroupedRow(info).groups()));
  std::vector<std::int32_t> columns = order.input_order;
  for (std::int32_t& entry : columns) entry = entry >= 0 ? column_of[entry] : -1;
  return Regroup(whole, {.inputs = range.count,
                         .group_size = order.group_size,
                         .source_columns = columns.empty() ? column_of : columns,
                         .source_groups = std::move(order.source_groups),
                         .input_order = std::move(order.input_order)});
}

// Stored columns of reordered weights, whose inputs are numbered anew in that order.
absl::StatusOr<WeightsSource> TakeColumns(const WeightsSource& whole, ShardRange range) {
  const std::int64_t size = whole.info().grouping.size;
  Regrouping plan = {.group_size = std::min(size, range.count)};
  for (std::int32_t column = range.first; column < range.first + range.count; ++column) {
    plan.source_columns.push_back(column);
    plan.input_order.push_back(whole.input_order()[column] >= 0 ? plan.inputs++ : -1);
    if ((column - range.first) % size == 0) plan.source_groups.push_back(column / size);
  }
  if (plan.inputs == range.count) plan.input_order.clear();
  return Regroup(whole, std::move(plan));
}

// The outputs that feed some stored columns of `down`, from each run of hidden values in `whole`.
absl::StatusOr<WeightsSource> TakeFeeding(const WeightsSource& whole, const WeightsSource& down,
                                          ShardRange columns) {
  const WeightsInfo& info = whole.info();
  std::vector<ShardRange> ranges;
  std::vector<std::int64_t> outputs;
  for (std::int64_t start = 0; start < info.outputs; start += down.info().inputs) {
    ranges.push_back({start + columns.first, columns.count});
    if (down.input_order().empty()) continue;
    for (const std::int32_t input : down.input_order().subspan(columns.first, columns.count)) {
      if (input >= 0) outputs.push_back(start + input);
    }
  }
  return down.input_order().empty() ? TakeOutputs(whole, ranges) : GatherRows(whole, outputs);
}

}  // namespace

std::int64_t InputStep(const WeightsInfo& info) {
  return info.reordered_columns != 0 ? kFreeStep : ColumnStep(info);
}

absl::StatusOr<ShardRange> RangeOf(const WeightsInfo& whole, const Shard& shard) {
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo(whole));
  switch (shard.axis) {
    case ShardAxis::kOutputs:
      return Share(whole.outputs, "outputs", 1, shard);
    case ShardAxis::kInputs:
      return Share(whole.inputs, "inputs", InputStep(whole), shard);
    case ShardAxis::kExperts:
      return Share(whole.experts, "experts", 1, shard);
  }
  return InvalidArgument("%d is not an axis", static_cast<int>(shard.axis));
}

absl::StatusOr<WeightsSource> TakeShard(const WeightsSource& whole, const Shard& shard) {
  NYBBLE_ASSIGN_OR_RETURN(const ShardRange range,
                          Taking(whole, [&] { return RangeOf(whole.info(), shard); }));
  if (shard.axis == ShardAxis::kOutputs) return TakeOutputs(whole, {&range, 1});
  return shard.axis == ShardAxis::kInputs ? TakeInputs(whole, range) : TakeExperts(whole, range);
}

absl::StatusOr<WeightsSource> TakeOutputs(const WeightsSource& whole,
                                          std::span<const ShardRange> ranges) {
  return Taking(whole, [&]() -> absl::StatusOr<WeightsSource> {
    for (const ShardRange& range : ranges) {
      NYBBLE_RETURN_IF_ERROR(CheckRange(range, whole.info().outputs, "outputs"));
    }
    return SliceRows(whole, {0, whole.info().experts}, {ranges.begin(), ranges.end()});
  });
}

absl::StatusOr<WeightsSource> TakeInputs(const WeightsSource& whole, ShardRange range) {
  return Taking(whole, [&]() -> absl::StatusOr<WeightsSource> {
    const WeightsInfo& info = whole.info();
    NYBBLE_RETURN_IF_ERROR(CheckRange(range, info.inputs, "inputs"));
    if (range.count == info.inputs) return whole;
    const std::optional<BlockSize> block = BlockSizeOf(info.format);
    if (!block || HasGroups(info)) return TakeGroupedInputs(whole, range);
    if (range.first % block->values != 0 || range.count % block->values != 0) {
      return InvalidArgument("%d inputs from number %d are not whole %s blocks of %d", range.count,
                             range.first, FormatName(info.format), block->values);
    }
    return SliceBlocks(whole, range);
  });
}

absl::StatusOr<WeightsSource> TakeExperts(const WeightsSource& whole, ShardRange range) {
  return Taking(whole, [&]() -> absl::StatusOr<WeightsSource> {
    NYBBLE_RETURN_IF_ERROR(CheckRange(range, whole.info().experts, "experts"));
    return SliceRows(whole, range, {{0, whole.info().outputs}});
  });
}

absl::StatusOr<MlpSources> TakeMlpShard(const MlpSources& whole, int rank, int ranks) {
  return Taking(whole.down, [&]() -> absl::StatusOr<MlpSources> {
    const WeightsInfo& down = whole.down.info();
    const std::int64_t up_outputs = whole.up.info().outputs;
    const std::int64_t gate_outputs = whole.gate ? whole.gate->info().outputs : 0;
    if (up_outputs + gate_outputs != 2 * down.inputs ||
        (whole.gate && up_outputs != gate_outputs)) {
      return InvalidArgument("a gate of %d outputs and an up of %d do not feed %d inputs",
                             gate_outputs, up_outputs, down.inputs);
    }
    NYBBLE_ASSIGN_OR_RETURN(
        const ShardRange columns,
        Share(down.columns(), "inputs", ColumnStep(down), {.rank = rank, .ranks = ranks}));
    MlpSources shard = whole;
    NYBBLE_ASSIGN_OR_RETURN(shard.down, down.reordered_columns != 0
                                            ? TakeColumns(whole.down, columns)
                                            : TakeInputs(whole.down, columns));
    NYBBLE_ASSIGN_OR_RETURN(shard.up, TakeFeeding(whole.up, whole.down, columns));
    if (whole.gate) {
      NYBBLE_ASSIGN_OR_RETURN(shard.gate, TakeFeeding(*whole.gate, whole.down, columns));
    }
    return shard;
  });
}

}  // namespace nybble
