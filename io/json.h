// JSON is read as a stream of members, so that a large file never becomes a larger tree.

#ifndef NYBBLE_IO_JSON_H_
#define NYBBLE_IO_JSON_H_

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/metadata.h"

namespace nybble {

// `path` holds the names that lead to a member. `value` is null for an object, whose own members
// come next; the visitor may move from it.
using JsonVisitor =
    std::function<absl::Status(std::span<const std::string> path, MetadataValue* value)>;
using NullVisitor = std::function<absl::Status(std::span<const std::string> path)>;

// Visits the members of the object in `text` in order. Those that are null go to `visit_null`. An
// object inside an array is not among that array's values: its index there is one more name in the
// path of its members.
absl::Status VisitJson(std::string_view text, const JsonVisitor& visit,
                       const NullVisitor& visit_null = {});

// The same for a file as people and Python write them: with a byte-order mark, comments, or NaN and
// Infinity, which arrive as strings.
absl::Status VisitJsonFile(const std::string& path, const JsonVisitor& visit,
                           const NullVisitor& visit_null = {});

// A file's values, as `ReadJsonMetadata` gives them.
absl::StatusOr<Metadata::Entries> ReadJsonEntries(const std::string& path,
                                                  std::vector<std::string>* null_keys = nullptr);

}  // namespace nybble

#endif  // NYBBLE_IO_JSON_H_
