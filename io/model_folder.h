// Finds the files of a model from the path that a user gave.

#ifndef NYBBLE_IO_MODEL_FOLDER_H_
#define NYBBLE_IO_MODEL_FOLDER_H_

#include <string>

#include "absl/status/statusor.h"
#include "io/container.h"

namespace nybble {

// Reads the headers and the configuration of whatever `ModelFile::Open` accepts.
absl::StatusOr<Container> ReadModel(const std::string& path);

}  // namespace nybble

#endif  // NYBBLE_IO_MODEL_FOLDER_H_
