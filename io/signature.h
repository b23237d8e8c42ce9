// Tells what a file is from its first bytes.

#ifndef NYBBLE_IO_SIGNATURE_H_
#define NYBBLE_IO_SIGNATURE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/input_file.h"

namespace nybble {

enum class Signature : std::uint8_t { kGguf, kSafetensors, kJson };

// For any other file, DataLoss that says what it seems to be.
absl::StatusOr<Signature> ReadSignature(const InputFile& file);
absl::Status ExpectSignature(const InputFile& file, Signature expected);

}  // namespace nybble

#endif  // NYBBLE_IO_SIGNATURE_H_
