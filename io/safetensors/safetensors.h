#ifndef NYBBLE_IO_SAFETENSORS_SAFETENSORS_H_
#define NYBBLE_IO_SAFETENSORS_SAFETENSORS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "base/input_file.h"
#include "io/container.h"

namespace nybble {

// Reads the header of one file.
absl::StatusOr<Container> ReadSafetensorsHeader(const std::shared_ptr<InputFile>& file);

}  // namespace nybble

#endif  // NYBBLE_IO_SAFETENSORS_SAFETENSORS_H_
