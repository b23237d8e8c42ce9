// NumPy's file format, for arrays of floats.

#ifndef NYBBLE_TOOLS_CLI_NPY_H_
#define NYBBLE_TOOLS_CLI_NPY_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/dtype.h"

namespace nybble::cli {

struct NpyArray {
  std::vector<std::int64_t> shape = {};
  std::optional<DType> dtype = DType::kF32;  // Empty for f64.
  std::vector<std::byte> values = {};        // Row-major and little-endian.

  std::vector<double> Decode() const;
  // Rounds to the array's type.
  void Encode(std::span<const double> numbers);
};

// Reads versions 1 to 3, in either byte order and either order of the extents. NumPy has no name
// for bf16, and writes it as two opaque bytes.
absl::StatusOr<NpyArray> ParseNpy(std::string_view file);
std::string FormatNpy(const NpyArray& array);

}  // namespace nybble::cli

#endif  // NYBBLE_TOOLS_CLI_NPY_H_
