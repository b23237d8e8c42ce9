#ifndef NYBBLE_BASE_OUTPUT_FILE_H_
#define NYBBLE_BASE_OUTPUT_FILE_H_

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace nybble {

// The one way in which a program writes a file.
class OutputFile {
 public:
  // Follows links, and changes nothing. Call it before the work, so that a mistake shows at once.
  // InvalidArgument if the file is one of `inputs`, under any name.
  static absl::StatusOr<OutputFile> Prepare(const std::string& path,
                                            std::span<const std::string> inputs);

  bool is_standard_output() const;

  // The file appears whole or not at all, on a full disk or an interrupt too, and one that was
  // there stays until then. A pipe, a device and a name such as /dev/stdout are written in place.
  absl::Status Write(std::string_view contents) const;

 private:
  int Replace(std::string_view contents) const;

  std::string path_;               // As it was given.
  std::filesystem::path target_;   // Where its links lead.
  std::optional<int> descriptor_;  // If it names one of this process's.
};

}  // namespace nybble

#endif  // NYBBLE_BASE_OUTPUT_FILE_H_
