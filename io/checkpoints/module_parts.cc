#include "io/checkpoints/module_parts.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "formats/rows.h"

namespace nybble {

const StoredTensor* Parts::Find(std::string_view suffix) {
  const auto entry = index_->find(std::string(module_).append(suffix));
  if (entry == index_->end()) return nullptr;
  found_.push_back(entry->second);
  return entry->second;
}

bool Parts::Has(std::string_view suffix) const {
  return index_->contains(std::string(module_).append(suffix));
}

std::vector<std::string_view> Parts::Others() const {
  constexpr std::size_t kMostOthers = 16;
  const std::string prefix = std::string(module_) + ".";
  std::vector<std::string_view> others;
  for (auto entry = index_->lower_bound(prefix);
       entry != index_->end() && entry->first.starts_with(prefix) && others.size() < kMostOthers;
       ++entry) {
    if (std::ranges::count(found_, entry->second) == 0) {
      others.push_back(entry->first.substr(prefix.size()));
    }
  }
  return others;
}

absl::Status Parts::Misfit(std::string_view layout) const {
  const auto describe = [&](std::string* text, const StoredTensor* part) {
    absl::StrAppendFormat(text, "%s %s %s",
                          Printable(part->info.name.substr(part->info.name.rfind('.') + 1)),
                          Printable(part->info.type, 32), ShapeText(part->info.shape));
  };
  return Unimplemented("its tensors (%s) are not %s", absl::StrJoin(found_, ", ", describe),
                       layout);
}

Extents ExtentsOf(const StoredTensor* tensor) {
  if (tensor == nullptr) return {};
  const std::vector<std::int64_t>& shape = tensor->info.shape;
  const auto in_range = [](std::int64_t extent) { return extent > 0 && extent <= 1 << 30; };
  if (shape.size() > 3 || !std::ranges::all_of(shape, in_range)) return {};
  if (shape.size() < 2) return {1, shape.empty() ? 1 : shape[0], 1};
  return {shape.size() == 3 ? shape[0] : 1, shape[shape.size() - 2], shape.back()};
}

bool HasType(const StoredTensor* tensor, std::string_view type) {
  return tensor != nullptr && tensor->info.type == type;
}

std::optional<DType> FloatType(const StoredTensor* tensor) {
  return tensor != nullptr && tensor->info.format ? DenseType(*tensor->info.format) : std::nullopt;
}

ByteRange DataOf(const StoredTensor* tensor) {
  return tensor != nullptr ? tensor->data : ByteRange();
}

absl::StatusOr<int> ChooseBits(const QuantizationConfig& config, std::int64_t fields,
                               std::int64_t words) {
  std::vector<int> widths;
  for (int bits = 1; bits <= 8; ++bits) {
    if (CeilDiv(fields * bits, 32) == words) widths.push_back(bits);
  }
  if (widths.size() > 1)
    std::erase_if(widths, [&](int b) { return !config.bit_widths.contains(b); });
  if (widths.size() == 1) return widths[0];
  return Unimplemented("neither its shapes nor the configuration tell the width of its codes");
}

absl::StatusOr<std::int64_t> ChooseGroupSize(const QuantizationConfig& config, std::int64_t inputs,
                                             std::int64_t groups) {
  if (groups == 1) return inputs;
  std::set<std::int64_t> sizes = config.group_sizes;
  std::erase_if(sizes, [&](std::int64_t g) { return g <= 0 || CeilDiv(inputs, g) != groups; });
  if (sizes.size() == 1) return *sizes.begin();
  if (sizes.empty() && inputs % groups == 0) return inputs / groups;
  return Unimplemented(
      "the configuration gives no one group_size that makes %d groups of %d inputs", groups,
      inputs);
}

}  // namespace nybble
