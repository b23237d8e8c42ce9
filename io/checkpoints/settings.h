// The settings of a checkpoint's quantization, from all its JSON files.

#ifndef NYBBLE_IO_CHECKPOINTS_SETTINGS_H_
#define NYBBLE_IO_CHECKPOINTS_SETTINGS_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/metadata.h"

namespace nybble {

using Spellings = std::initializer_list<std::string_view>;
bool IsOneOf(std::string_view text, Spellings spellings);

struct Setting {
  // Of its file. The settings of one JSON object share the pointer.
  std::shared_ptr<const std::string> path;
  // Both are in lower case. 4, 4.0 and "4" have one text, and so do true and "True".
  std::string key;
  std::string text;

  bool is_on() const { return !IsOneOf(text, {"false", "0"}); }
  // Whether it is for the modules that a pattern matches, as "dynamic.PATTERN.bits" is.
  bool is_for_some_modules() const;
  // What it sets: "bits" for that key, and "meta" for "meta.quantizer".
  std::string_view subject() const;
};

class Settings {
 public:
  // Takes the entries under `prefix`, but for those that are null or empty.
  void Add(const std::string& path, const Metadata::Entries& entries, std::string_view prefix);

  std::span<const Setting> all() const { return all_; }

  // The value of the first spelling that a file has, or nothing. DataLoss if two files disagree.
  absl::StatusOr<std::string> Find(Spellings spellings) const;
  absl::StatusOr<std::optional<bool>> Flag(std::string_view key) const;
  // Every value that any module's weights are given, in any file.
  absl::StatusOr<std::set<std::int64_t>> Numbers(Spellings spellings) const;

  // Unimplemented for the first that is switched on and not known.
  absl::Status RefuseUnknown(bool (*is_known)(const Setting&)) const;

 private:
  std::vector<Setting> all_;
};

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_SETTINGS_H_
