#include "formats/group_order.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble {
namespace {

std::int64_t ChooseGroupSize(std::vector<std::int64_t> counts, std::int64_t inputs) {
  std::erase(counts, 0);
  const std::int64_t first = counts.front();
  const bool even = std::all_of(counts.begin(), counts.end() - 1,
                                [&](std::int64_t count) { return count == first; });
  if (counts.size() == 1 || (even && counts.back() <= first && first % 8 == 0)) return first;
  // Small pieces waste the least, but kernels are fast only from 32.
  return inputs / std::ssize(counts) >= 24 ? 32 : 8;
}

}  // namespace

absl::StatusOr<GroupOrder> SortByGroup(std::span<const std::int32_t> group_of_input,
                                       std::int64_t groups) {
  const std::int64_t inputs = std::ssize(group_of_input);
  std::vector<std::int64_t> counts(groups);
  for (std::int64_t input = 0; input < inputs; ++input) {
    const std::int32_t group = group_of_input[input];
    if (group < 0 || group >= groups) {
      return DataLoss("g_idx[%d] is %d, outside 0 to %d", input, group, groups - 1);
    }
    ++counts[group];
  }
  GroupOrder order = {.group_size = ChooseGroupSize(counts, inputs)};
  std::vector<std::int64_t> next_column(groups);
  std::int64_t columns = 0;
  for (std::int32_t group = 0; group < groups; ++group) {
    if (counts[group] == 0) continue;
    next_column[group] = std::ssize(order.source_groups) * order.group_size;
    columns = next_column[group] + counts[group];
    order.source_groups.insert(order.source_groups.end(), CeilDiv(counts[group], order.group_size),
                               group);
  }
  if (columns == inputs && std::ranges::is_sorted(group_of_input)) return order;
  order.input_order.assign(columns, -1);
  for (std::int32_t input = 0; input < inputs; ++input) {
    order.input_order[next_column[group_of_input[input]]++] = input;
  }
  return order;
}

}  // namespace nybble
