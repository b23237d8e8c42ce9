#include "io/json.h"

#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/input_file.h"
#include "base/status.h"
#include "base/text.h"
#include "io/container.h"

namespace nybble {
namespace {

class MemberWalker final : public nlohmann::json::json_sax_t {
 public:
  MemberWalker(const JsonVisitor& visit, const NullVisitor& visit_null)
      : visit_(visit), visit_null_(visit_null) {}

  const absl::Status& status() const { return status_; }

  bool null() override {
    if (!IsInObject()) return false;
    if (IsInArray()) {
      ++arrays_.back().count;
    } else if (visit_null_) {
      status_ = visit_null_(path_);
    }
    return status_.ok();
  }
  bool boolean(bool value) override { return Take({value}); }
  bool number_integer(std::int64_t value) override { return Take({value}); }
  bool number_unsigned(std::uint64_t value) override { return Take(UnsignedValue(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return Take({value}); }
  bool string(std::string& value) override { return Take({value}); }
  bool binary(binary_t& /*value*/) override { return true; }

  bool start_object(std::size_t /*size*/) override {
    if (!CanNest()) return false;
    EnterElement();
    if (!path_.empty()) status_ = visit_(path_, nullptr);
    path_.emplace_back();
    return status_.ok();
  }
  bool key(std::string& name) override {
    path_.back() = name;
    return true;
  }
  bool end_object() override {
    path_.pop_back();
    LeaveElement();
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (!IsInObject() || !CanNest()) return false;
    EnterElement();
    arrays_.push_back({.names = path_.size()});
    return true;
  }
  bool end_array() override {
    MetadataValue array = std::move(arrays_.back().values);
    arrays_.pop_back();
    if (LeaveElement()) --arrays_.back().count;
    return Take(std::move(array));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view message = error.what();  // "[json.exception.name] cause"
    status_ = DataLoss("invalid JSON: %s", Printable(message.substr(message.find(' ') + 1), 200));
    return false;
  }

 private:
  struct OpenArray {
    std::size_t names;  // Of the path that leads to it.
    std::int64_t count = 0;
    MetadataValue values = {std::vector<std::int64_t>()};
  };

  bool IsInArray() const { return !arrays_.empty() && arrays_.back().names == path_.size(); }

  // An array or an object that is an element has its index for a name.
  void EnterElement() {
    if (IsInArray()) path_.push_back(std::to_string(arrays_.back().count++));
  }
  bool LeaveElement() {
    const bool is_element = !arrays_.empty() && arrays_.back().names + 1 == path_.size();
    if (is_element) path_.pop_back();
    return is_element;
  }

  bool IsInObject() {
    if (path_.empty()) status_ = DataLoss("not a JSON object");
    return status_.ok();
  }

  bool CanNest() {
    if (std::ssize(path_) + (IsInArray() ? 1 : 0) >= kMaxJsonDepth) {
      status_ = DataLoss("JSON passes the limit of %d deep", kMaxJsonDepth);
    }
    return status_.ok();
  }

  bool Take(MetadataValue value) {
    if (!IsInObject()) return false;
    if (IsInArray()) {
      ++arrays_.back().count;
      AppendElement(std::move(value), arrays_.back().values);
    } else {
      status_ = visit_(path_, &value);
    }
    return status_.ok();
  }

  const JsonVisitor& visit_;
  const NullVisitor& visit_null_;
  absl::Status status_;
  std::vector<std::string> path_;
  std::vector<OpenArray> arrays_;  // Outermost first.
};

// Python writes these where JSON has no way to.
std::string QuoteNonFiniteNumbers(std::string_view text) {
  std::string quoted;
  bool in_string = false;
  while (!text.empty()) {
    std::size_t length = in_string && text.front() == '\\' ? 2 : 1;
    std::string_view quote;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (in_string || !text.starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    if (text.front() == '"') in_string = !in_string;
    quoted.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  return quoted;
}

}  // namespace

absl::Status VisitJson(std::string_view text, const JsonVisitor& visit,
                       const NullVisitor& visit_null) {
  MemberWalker walker(visit, visit_null);
  nlohmann::json::sax_parse(text, &walker, nlohmann::json::input_format_t::json, /*strict=*/true,
                            /*ignore_comments=*/true);
  return walker.status();
}

absl::Status VisitJsonFile(const std::string& path, const JsonVisitor& visit,
                           const NullVisitor& visit_null) {
  NYBBLE_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  NYBBLE_RETURN_IF_ERROR(ExpectSignature(*file, Signature::kJson));
  if (file->size() > kMaxJsonBytes) {
    return file->Damaged(
        absl::StrFormat("%d bytes pass the limit of 256 MiB for JSON", file->size()));
  }
  NYBBLE_ASSIGN_OR_RETURN(const std::string text, file->ReadText(0, file->size()));
  return WithContext(Printable(path), VisitJson(QuoteNonFiniteNumbers(text), visit, visit_null));
}

absl::StatusOr<Metadata::Entries> ReadJsonEntries(const std::string& path,
                                                  std::vector<std::string>* null_keys) {
  Metadata::Entries entries;
  std::int64_t nulls = 0;
  std::int64_t key_bytes = 0;  // A long name repeats in the key of everything under it.
  const auto key_of = [&](std::span<const std::string> names) {
    std::string key = absl::StrJoin(names, ".");
    key_bytes += std::ssize(key);
    return key;
  };
  const auto check_limits = [&] {
    if (std::ssize(entries) + nulls <= kMaxKeys && key_bytes <= kMaxJsonBytes)
      return absl::OkStatus();
    return DataLoss("its keys pass the limit of %d, or of 256 MiB", kMaxKeys);
  };
  const auto add = [&](std::span<const std::string> names, MetadataValue* value) {
    if (value != nullptr) entries.insert_or_assign(key_of(names), std::move(*value));
    return check_limits();
  };
  const auto add_null = [&](std::span<const std::string> names) {
    if (null_keys == nullptr) return absl::OkStatus();
    entries.erase(null_keys->emplace_back(key_of(names)));  // Of two members, the later holds.
    ++nulls;
    return check_limits();
  };
  NYBBLE_RETURN_IF_ERROR(VisitJsonFile(path, add, add_null));
  return entries;
}

absl::StatusOr<Metadata> ReadJsonMetadata(std::string_view path,
                                          std::vector<std::string>* null_keys) {
  return CatchOutOfMemory([&]() -> absl::StatusOr<Metadata> {
    NYBBLE_ASSIGN_OR_RETURN(Metadata::Entries entries,
                            ReadJsonEntries(std::string(path), null_keys));
    return Metadata(std::move(entries));
  });
}

}  // namespace nybble
