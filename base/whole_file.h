// Reading a file whole. `path` may be a pipe, or "-" for standard input.

#ifndef NYBBLE_BASE_WHOLE_FILE_H_
#define NYBBLE_BASE_WHOLE_FILE_H_

#include <cstddef>
#include <limits>
#include <string>

#include "absl/status/statusor.h"

namespace nybble {

inline constexpr std::size_t kMostTextBytes = std::size_t{512} << 20;

absl::StatusOr<std::string> ReadWholeFile(
    const std::string& path, std::size_t most_bytes = std::numeric_limits<std::size_t>::max());

// The text as UTF-8, however an editor saved it: in UTF-8 or in what its byte-order mark says.
// Lines end in a line feed alone, and the last line does not.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

}  // namespace nybble

#endif  // NYBBLE_BASE_WHOLE_FILE_H_
