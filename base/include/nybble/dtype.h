#ifndef NYBBLE_DTYPE_H_
#define NYBBLE_DTYPE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "nybble/export.h"

namespace nybble {

// The type of a tensor's elements.
enum class DType : std::uint8_t { kF32, kF16, kBF16, kI32, kU8 };

// Zero for a value that names no type.
constexpr int SizeOf(DType dtype) {
  // A sum, because a switch would branch in GPU kernels.
  const auto size_if = [dtype](DType type, int size) { return dtype == type ? size : 0; };
  return size_if(DType::kF32, 4) + size_if(DType::kF16, 2) + size_if(DType::kBF16, 2) +
         size_if(DType::kI32, 4) + size_if(DType::kU8, 1);
}

constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

// "f32", "f16", "bf16", "i32" or "u8".
NYBBLE_API std::string_view DTypeName(DType dtype);

// Host conversions between floats and the bytes of a float type, rounding to nearest even. The
// result is empty for any other type.
NYBBLE_API std::vector<std::byte> EncodeFloats(std::span<const float> values, DType dtype);
NYBBLE_API std::vector<float> DecodeFloats(std::span<const std::byte> bytes, DType dtype);

}  // namespace nybble

#endif  // NYBBLE_DTYPE_H_
