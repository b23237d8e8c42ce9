#ifndef NYBBLE_METADATA_H_
#define NYBBLE_METADATA_H_

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/export.h"

namespace nybble {

// Writers differ in the widths they choose, so every integer is widened, and unsigned only if it
// has to be. An array of booleans holds 0 and 1. The last alternative is for arrays that fit no
// other, such as arrays of arrays.
struct MetadataValue {
  std::variant<bool, std::int64_t, std::uint64_t, double, std::string, std::vector<std::int64_t>,
               std::vector<double>, std::vector<std::string>, std::vector<MetadataValue>>
      value;

  friend bool operator==(const MetadataValue&, const MetadataValue&) = default;
};

// What a model says about itself. Text is as the file has it, which need not be valid UTF-8.
class NYBBLE_API Metadata {
 public:
  using Entries = std::map<std::string, MetadataValue, std::less<>>;

  Metadata() = default;
  explicit Metadata(Entries entries) : entries_(std::move(entries)) {}

  const Entries& entries() const { return entries_; }
  bool Has(std::string_view key) const { return entries_.contains(key); }

  // NotFound for a missing key, and InvalidArgument for a value of another kind. Views live as long
  // as the metadata.
  absl::StatusOr<bool> Boolean(std::string_view key) const;
  absl::StatusOr<std::int64_t> Integer(std::string_view key) const;
  absl::StatusOr<double> Real(std::string_view key) const;  // Integers too.
  absl::StatusOr<std::string_view> Text(std::string_view key) const;
  absl::StatusOr<std::span<const std::int64_t>> Integers(std::string_view key) const;
  absl::StatusOr<std::span<const double>> Reals(std::string_view key) const;
  absl::StatusOr<std::span<const std::string>> Texts(std::string_view key) const;

 private:
  Entries entries_;
};

// The object in a JSON file, such as those beside a model, with dots between the names of nested
// objects. An object in an array has its index for a name. A null is left out, and its key is added
// to `null_keys` if that is given.
NYBBLE_API absl::StatusOr<Metadata> ReadJsonMetadata(std::string_view path,
                                                     std::vector<std::string>* null_keys = nullptr);

}  // namespace nybble

#endif  // NYBBLE_METADATA_H_
