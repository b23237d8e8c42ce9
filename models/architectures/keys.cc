#include "models/architectures/keys.h"

#include <algorithm>
#include <limits>

#include "base/status.h"
#include "base/text.h"
#include "models/optional_key.h"

namespace nybble::models {

absl::StatusOr<int> Keys::Size(const char* name, std::optional<std::int64_t> fallback, int least) {
  const auto stored = metadata_.Integer(Take(name));
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t size, fallback ? OrElse(stored, *fallback) : stored);
  if (size >= least && size <= std::numeric_limits<int>::max()) return static_cast<int>(size);
  return DataLoss("%s%s is %d", prefix_, name, size);
}

absl::StatusOr<float> Keys::Positive(const char* name, std::optional<float> fallback) {
  const auto stored = metadata_.Real(Take(name));
  NYBBLE_ASSIGN_OR_RETURN(const double value, fallback ? OrElse(stored, 0) : stored);
  if (value == 0 && fallback) return *fallback;
  using Limits = std::numeric_limits<float>;
  if (value >= Limits::min() && value <= Limits::max()) return static_cast<float>(value);
  return DataLoss("%s%s is %g", prefix_, name, value);
}

absl::StatusOr<std::string_view> Keys::Text(const char* name, std::string_view fallback) {
  return OrElse(metadata_.Text(Take(name)), fallback);
}

absl::StatusOr<bool> Keys::Flag(const char* name, bool fallback) {
  return OrElse(metadata_.Boolean(Take(name)), fallback);
}

absl::Status Keys::Require(const char* name, double value) {
  const std::string& key = Take(name);
  const auto flag = metadata_.Boolean(key);
  const auto number = metadata_.Real(key);
  const auto by_layer = metadata_.Integers(key);
  if (!metadata_.Has(key) || (flag.ok() && *flag == (value != 0)) ||
      (number.ok() && *number == value) ||
      (by_layer.ok() && std::ranges::count(*by_layer, value) == std::ssize(*by_layer))) {
    return absl::OkStatus();
  }
  const std::string wanted = !flag.ok() ? absl::StrFormat("%g", value) : *flag ? "false" : "true";
  return Unimplemented("%s is not %s, and Nybble runs only models where it is", key, wanted);
}

absl::Status Keys::RefuseOthers() const {
  for (const auto& [key, value] : metadata_.entries()) {
    if (!key.starts_with(prefix_) || taken_.contains(key) || !IsSwitchedOn(value)) continue;
    return Unimplemented("it sets %s, which Nybble does not apply", Quoted(key));
  }
  return absl::OkStatus();
}

}  // namespace nybble::models
