#include "models/keys.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <system_error>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "models/optional_key.h"

namespace nybble::models {
namespace {

// JSON's [1, 1.5] is a list of values of two kinds.
struct NumberLister {
  template <typename T>
  bool operator()(const T& value) const {
    if constexpr (std::is_same_v<T, std::int64_t> || std::is_same_v<T, double>) {
      numbers->push_back(static_cast<double>(value));
      return true;
    }
    return false;
  }
  template <typename T>
  bool operator()(const std::vector<T>& values) const {
    return std::ranges::all_of(values, *this);
  }
  bool operator()(const MetadataValue& value) const { return std::visit(*this, value.value); }

  std::vector<double>* numbers;
};

}  // namespace

Keys::Keys(const Metadata& metadata, std::string prefix, std::vector<std::string> null_keys)
    : state_(std::make_shared<State>(State{&metadata, std::move(null_keys)})),
      prefix_(std::move(prefix)) {
  std::ranges::sort(state_->null_keys);
}

Keys Keys::Within(std::string_view name) const {
  Keys inner = *this;
  inner.prefix_ = WholeKey(name) + ".";
  return inner;
}

std::vector<Keys> Keys::Objects(std::string_view name) const {
  std::vector<Keys> objects;
  for (;;) {
    Keys next = Within(name).Within(std::to_string(objects.size()));
    if (!next.HasAny()) return objects;
    objects.push_back(std::move(next));
  }
}

std::vector<std::string> Keys::Names() const {
  std::vector<std::string> names;
  const Metadata::Entries& entries = state_->stored->entries();
  for (auto entry = entries.lower_bound(prefix_);
       entry != entries.end() && entry->first.starts_with(prefix_); ++entry) {
    names.push_back(entry->first.substr(prefix_.size()));
  }
  return names;
}

bool Keys::Has(std::string_view name) const { return HolderOf(WholeKey(name)).Has(WholeKey(name)); }

bool Keys::HasAny() const {
  const Metadata::Entries& entries = state_->stored->entries();
  const auto first = entries.lower_bound(prefix_);
  return first != entries.end() && first->first.starts_with(prefix_);
}

bool Keys::IsNull(std::string_view name) const {
  const std::string key = WholeKey(name);
  return std::ranges::binary_search(state_->null_keys, key) && !state_->stored->Has(key);
}

const std::string& Keys::Take(std::string_view name) {
  return *state_->taken.insert(WholeKey(name)).first;
}

const Metadata& Keys::HolderOf(std::string_view key) const {
  return state_->stored->Has(key) ? *state_->stored : state_->assumed;
}

template <typename T>
T Keys::ValueOr(const absl::StatusOr<T>& value, T harmless) {
  Fail(value.status());
  return value.value_or(harmless);
}

int Keys::Size(std::string_view name, std::optional<std::int64_t> fallback, int least) {
  const std::string& key = Take(name);
  const auto stored = HolderOf(key).Integer(key);
  const auto size = ValueOr<std::int64_t>(fallback ? OrElse(stored, *fallback) : stored, least);
  if (size >= least && size <= std::numeric_limits<int>::max()) return static_cast<int>(size);
  Fail(DataLoss("%s is %d", Printable(key, 200), size));
  return least;
}

std::vector<int> Keys::Sizes(std::string_view name, int layers, std::optional<int> fallback,
                             int least) {
  const auto stored = state_->stored->Integers(Take(name));
  std::vector<int> sizes(layers, stored.ok() ? least : Size(name, fallback, least));
  if (!stored.ok()) return sizes;
  const auto fits = [&](std::int64_t size) { return size >= least && std::in_range<int>(size); };
  if (std::ssize(*stored) == layers && std::ranges::all_of(*stored, fits)) {
    return {stored->begin(), stored->end()};
  }
  Fail(DataLoss("%s does not have a size for each of %d layers", WholeKey(name), layers));
  return sizes;
}

float Keys::Positive(std::string_view name, std::optional<float> fallback) {
  const std::string& key = Take(name);
  const auto stored = HolderOf(key).Real(key);
  const double value = ValueOr(fallback ? OrElse(stored, 0) : stored, 1.0);
  if (value == 0 && fallback) return *fallback;
  using Limits = std::numeric_limits<float>;
  if (value >= Limits::min() && value <= Limits::max()) return static_cast<float>(value);
  Fail(DataLoss("%s is %g", key, value));
  return 1;
}

std::string Keys::Text(std::string_view name, std::optional<std::string_view> fallback) {
  const std::string& key = Take(name);
  const auto stored = HolderOf(key).Text(key);
  return std::string(ValueOr(fallback ? OrElse(stored, *fallback) : stored, fallback.value_or("")));
}

bool Keys::Flag(std::string_view name, bool fallback) {
  const std::string& key = Take(name);
  return ValueOr(OrElse(HolderOf(key).Boolean(key), fallback), fallback);
}

std::vector<double> Keys::Numbers(std::string_view name) {
  std::vector<double> numbers;
  const MetadataValue* value = Find(name);
  if (value == nullptr || NumberLister{&numbers}(*value)) return numbers;
  Fail(InvalidArgument("key %s is not a list of numbers", Quoted(WholeKey(name))));
  return {};
}

std::vector<std::string> Keys::Texts(std::string_view name) {
  const MetadataValue* value = Find(name);
  if (value == nullptr || !IsSwitchedOn(*value)) return {};
  const auto texts = ValueOr(state_->stored->Texts(WholeKey(name)), {});
  return {texts.begin(), texts.end()};
}

const MetadataValue* Keys::Find(std::string_view name) {
  const std::string& key = Take(name);
  const Metadata::Entries& entries = HolderOf(key).entries();
  const auto entry = entries.find(key);
  return entry != entries.end() ? &entry->second : nullptr;
}

void Keys::Assume(std::string_view name, MetadataValue value) {
  Metadata::Entries assumed = state_->assumed.entries();
  assumed.insert_or_assign(WholeKey(name), std::move(value));
  state_->assumed = Metadata(std::move(assumed));
}

void Keys::AssumeSizes(std::initializer_list<std::pair<std::string_view, std::int64_t>> sizes) {
  for (const auto& [name, size] : sizes) {
    if (!IsNull(name)) Assume(name, {size});
  }
}

void Keys::Require(std::string_view name, double value) {
  const std::string& key = Take(name);
  const Metadata& stored = *state_->stored;
  const auto flag = stored.Boolean(key);
  const auto number = stored.Real(key);
  const auto by_layer = stored.Integers(key);
  if (!stored.Has(key) || (flag.ok() && *flag == (value != 0)) ||
      (number.ok() && *number == value) ||
      (by_layer.ok() && std::ranges::count(*by_layer, value) == std::ssize(*by_layer))) {
    return;
  }
  const std::string wanted = !flag.ok() ? absl::StrFormat("%g", value) : *flag ? "false" : "true";
  Fail(Unimplemented("%s is not %s, and Nybble runs only models where it is", key, wanted));
}

void Keys::Refuse(std::string_view name) {
  const MetadataValue* value = Find(name);
  if (value == nullptr || !IsSwitchedOn(*value)) return;
  Fail(Unimplemented("it sets %s, which Nybble does not apply", Quoted(WholeKey(name))));
}

void Keys::RefuseOthers() {
  for (const std::string& name : Names()) {
    if (!state_->taken.contains(WholeKey(name))) Refuse(name);
  }
}

std::optional<int> LeadingNumber(std::string_view name) {
  const std::string digits(name.substr(0, name.find('.')));
  const char* end = digits.data() + digits.size();
  int number = 0;
  const auto [stop, error] = std::from_chars(digits.data(), end, number);
  return error == std::errc() && stop == end && number >= 0 ? std::optional(number) : std::nullopt;
}

}  // namespace nybble::models
