#ifndef NYBBLE_BASE_WHOLE_FILE_H_
#define NYBBLE_BASE_WHOLE_FILE_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace nybble {

// `path` may be a pipe.
absl::StatusOr<std::string> ReadWholeFile(const std::string& path);

// The file appears whole or not at all, on a full disk or an interrupt too, and one that was there
// stays until then. A pipe or a device is written in place.
absl::Status WriteWholeFile(const std::string& path, std::string_view contents);

}  // namespace nybble

#endif  // NYBBLE_BASE_WHOLE_FILE_H_
