#include "io/checkpoints/settings.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"

namespace nybble {
namespace {

std::string Normalize(std::string text) {
  absl::StripAsciiWhitespace(&text);
  absl::AsciiStrToLower(&text);
  return text;
}

std::string AsText(const MetadataValue& value) {
  if (const auto* flag = std::get_if<bool>(&value.value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<std::int64_t>(&value.value))
    return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&value.value)) return absl::StrFormat("%.17g", *real);
  if (const auto* text = std::get_if<std::string>(&value.value)) return Normalize(*text);
  if (const auto* integers = std::get_if<std::vector<std::int64_t>>(&value.value))
    return absl::StrJoin(*integers, " ");
  const auto* texts = std::get_if<std::vector<std::string>>(&value.value);
  return texts != nullptr ? Normalize(absl::StrJoin(*texts, " ")) : "[...]";
}

std::string_view LastName(std::string_view key) { return key.substr(key.rfind('.') + 1); }

bool Agree(const std::string& first, const std::string& second) {
  const auto plain = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{"_", "-"}, {"true", "1"}, {"false", "0"}});
  };
  return plain(first) == plain(second);
}

}  // namespace

bool IsOneOf(std::string_view text, Spellings spellings) {
  return std::ranges::find(spellings, text) != spellings.end();
}

bool Setting::is_for_some_modules() const {
  return key.starts_with("dynamic.") || key.starts_with("extra_config.") ||
         key.starts_with("regex_config.");
}

std::string_view Setting::subject() const {
  return is_for_some_modules() ? LastName(key) : std::string_view(key).substr(0, key.find('.'));
}

void Settings::Add(const std::string& path, const Metadata::Entries& entries,
                   std::string_view prefix) {
  const auto shared_path = std::make_shared<const std::string>(path);
  for (const auto& [name, value] : entries) {
    const std::string key = Normalize(name);
    if (!key.starts_with(prefix)) continue;
    Setting setting = {shared_path, key.substr(prefix.size()), AsText(value)};
    if (IsOneOf(setting.text, {"", "none", "null"})) continue;
    // Some writers put their own version under the key that others use for the layout.
    if (setting.key == "version" && absl::ascii_isdigit(setting.text.front())) continue;
    all_.push_back(std::move(setting));
  }
}

absl::StatusOr<std::string> Settings::Find(Spellings spellings) const {
  std::vector<const Setting*> found;  // One for each object that has any.
  for (const std::string_view key : spellings) {
    for (const Setting& setting : all_) {
      if (setting.key != key || std::ranges::count(found, setting.path, &Setting::path) != 0)
        continue;
      found.push_back(&setting);
      const Setting& first = *found.front();
      if (Agree(first.text, setting.text)) continue;
      return DataLoss("%s has %s %s, but %s has %s %s", Printable(*first.path), first.key,
                      Quoted(first.text), Printable(*setting.path), setting.key,
                      Quoted(setting.text));
    }
  }
  return found.empty() ? "" : found.front()->text;
}

absl::StatusOr<std::optional<bool>> Settings::Flag(std::string_view key) const {
  NYBBLE_ASSIGN_OR_RETURN(const std::string text, Find({key}));
  if (text.empty()) return std::nullopt;
  if (IsOneOf(text, {"true", "1", "false", "0"})) return IsOneOf(text, {"true", "1"});
  return DataLoss("the configuration's %s is %s, not true or false", key, Quoted(text));
}

absl::StatusOr<std::set<std::int64_t>> Settings::Numbers(Spellings spellings) const {
  std::set<std::int64_t> numbers;
  for (const Setting& setting : all_) {
    const std::string_view name = LastName(setting.key);
    const bool about_weights = name == setting.key || setting.is_for_some_modules() ||
                               setting.key.ends_with(".weights." + std::string(name));
    if (!about_weights || !IsOneOf(name, spellings)) continue;
    double number = 0;
    if (!absl::SimpleAtod(setting.text, &number) || !(std::abs(number) < 0x1p31) ||
        number != std::floor(number)) {
      return DataLoss("%s: %s is %s, not a whole number", Printable(*setting.path),
                      Quoted(setting.key), Quoted(setting.text));
    }
    numbers.insert(static_cast<std::int64_t>(number));
  }
  return numbers;
}

absl::Status Settings::RefuseUnknown(bool (*is_known)(const Setting&)) const {
  for (const Setting& setting : all_) {
    if (!setting.is_on() || is_known(setting)) continue;
    return Unimplemented("%s sets %s to %s, which Nybble does not apply", Printable(*setting.path),
                         Quoted(setting.key), Quoted(setting.text));
  }
  return absl::OkStatus();
}

}  // namespace nybble
