#include "io/container.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace nybble {
namespace {

// Appends if the element is a T, and the array holds those or nothing yet.
template <typename T>
bool AppendAs(MetadataValue& element, MetadataValue& array) {
  T* value = std::get_if<T>(&element.value);
  if (value == nullptr) return false;
  const auto* integers = std::get_if<std::vector<std::int64_t>>(&array.value);
  if (integers != nullptr && integers->empty()) array.value = std::vector<T>();
  auto* values = std::get_if<std::vector<T>>(&array.value);
  if (values != nullptr) values->push_back(std::move(*value));
  return values != nullptr;
}

template <typename T>
void WidenFrom(MetadataValue& array) {
  auto* values = std::get_if<std::vector<T>>(&array.value);
  if (values == nullptr) return;
  std::vector<MetadataValue> widened(values->size());
  for (std::size_t i = 0; i < widened.size(); ++i) widened[i].value = std::move((*values)[i]);
  array.value = std::move(widened);
}

}  // namespace

absl::Status Container::AddShard(InputFile& file, Container shard) {
  constexpr std::size_t kMaxOpenFiles = 64;
  if (std::ssize(tensors) + std::ssize(shard.tensors) > kMaxTensors) {
    return file.Damaged(absl::StrFormat("the model passes the limit of %d tensors", kMaxTensors));
  }
  if (files.size() >= kMaxOpenFiles) file.CloseBetweenReads();
  files.push_back(file.path());
  metadata.merge(shard.metadata);
  if (tensors.empty()) {
    tensors = std::move(shard.tensors);
  } else {
    std::ranges::move(shard.tensors, std::back_inserter(tensors));
  }
  return absl::OkStatus();
}

void Container::Remove(const std::vector<bool>& is_removed) {
  std::erase_if(tensors,
                [&](const StoredTensor& tensor) { return is_removed[&tensor - tensors.data()]; });
}

MetadataValue UnsignedValue(std::uint64_t value) {
  if (std::in_range<std::int64_t>(value)) return {static_cast<std::int64_t>(value)};
  return {value};
}

void AppendElement(MetadataValue element, MetadataValue& array) {
  if (const bool* flag = std::get_if<bool>(&element.value)) element.value = std::int64_t{*flag};
  if (AppendAs<std::int64_t>(element, array) || AppendAs<double>(element, array) ||
      AppendAs<std::string>(element, array)) {
    return;
  }
  WidenFrom<std::int64_t>(array);
  WidenFrom<double>(array);
  WidenFrom<std::string>(array);
  std::get<std::vector<MetadataValue>>(array.value).push_back(std::move(element));
}

std::optional<std::int64_t> CountElements(std::span<const std::int64_t> shape) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || (extent > 0 && __builtin_mul_overflow(count, extent, &count))) return {};
  }
  return std::ranges::count(shape, 0) != 0 ? 0 : count;
}

WeightsInfo AsWeights(Format format, std::span<const std::int64_t> shape) {
  if (shape.size() == 3) {
    return {.format = format, .outputs = shape[1], .inputs = shape[2], .experts = shape[0]};
  }
  const bool has_rows = shape.size() > 1;
  return {.format = format,
          .outputs = has_rows ? shape[0] : 1,
          .inputs = CountElements(shape.subspan(has_rows ? 1 : 0)).value_or(0)};
}

std::string ShapeText(std::span<const std::int64_t> shape) {
  return absl::StrFormat("[%s]", absl::StrJoin(shape, ", "));
}

absl::Status CheckPlacement(const InputFile& file, std::vector<StoredTensor>& tensors) {
  const auto position = [](const StoredTensor& tensor) { return tensor.data.offset(); };
  if (!std::ranges::is_sorted(tensors, {}, position)) {
    std::ranges::sort(tensors, {}, position);
  }
  const StoredTensor* previous = nullptr;
  for (const StoredTensor& tensor : tensors) {
    if (CountElements(tensor.info.shape) == 0) continue;
    // A tensor of an unknown type has an unknown size, but not zero.
    if (std::max<std::int64_t>(tensor.data.size(), 1) > file.size() - tensor.data.offset()) {
      return file.CutShort("tensor " + Quoted(tensor.info.name));
    }
    if (previous != nullptr && position(tensor) < position(*previous) + previous->data.size()) {
      return file.Damaged(absl::StrFormat("tensors %s and %s overlap", Quoted(previous->info.name),
                                          Quoted(tensor.info.name)));
    }
    previous = &tensor;
  }
  return absl::OkStatus();
}

std::optional<ShardName> ShardName::Parse(std::string_view path) {
  constexpr std::string_view kDigits = "0123456789";
  constexpr std::string_view kSeparator = "-of-";
  const std::size_t separator = path.rfind(kSeparator);
  if (separator == std::string_view::npos || path.find('/', separator) != std::string_view::npos) {
    return std::nullopt;
  }
  const std::size_t start = path.substr(0, separator).find_last_not_of(kDigits) + 1;
  const std::string number(path.substr(start, separator - start));
  const std::string_view rest = path.substr(separator + kSeparator.size());
  const std::string count(rest.substr(0, rest.find_first_not_of(kDigits)));
  ShardName name = {.prefix = std::string(path.substr(0, start)),
                    .suffix = std::string(path.substr(separator)),
                    .digits = static_cast<int>(number.size())};
  if (!absl::SimpleAtoi(number, &name.number) || !absl::SimpleAtoi(count, &name.count)) return {};
  return name;
}

std::string ShardName::WithNumber(int other) const {
  return absl::StrFormat("%s%0*d%s", prefix, digits, other, suffix);
}

}  // namespace nybble
