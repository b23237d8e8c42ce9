#ifndef NYBBLE_IO_GGUF_GGUF_H_
#define NYBBLE_IO_GGUF_GGUF_H_

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/input_file.h"
#include "io/container.h"
#include "nybble/format.h"

namespace nybble {

// Reads the header of one file, in versions 1 to 3 and either byte order.
absl::StatusOr<Container> ReadGgufHeader(const std::shared_ptr<InputFile>& file);

// Reads the model that `file` holds, or is a shard of.
absl::StatusOr<Container> ReadGguf(const std::shared_ptr<InputFile>& file);

// Turns whole blocks of a big-endian file into little-endian ones. Returns false for a format whose
// big-endian form nobody has defined.
bool SwapByteOrder(Format format, std::span<std::byte> blocks);

// Makes `NAME.scale` a part of `NAME.weight`, if that is NVFP4 or F8_E4M3.
void GatherScales(Container& model);

}  // namespace nybble

#endif  // NYBBLE_IO_GGUF_GGUF_H_
