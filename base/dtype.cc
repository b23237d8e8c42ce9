#include "nybble/dtype.h"

#include "base/half.h"

namespace nybble {

std::string_view DTypeName(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "f32";
    case DType::kF16:
      return "f16";
    case DType::kBF16:
      return "bf16";
    case DType::kI32:
      return "i32";
    case DType::kU8:
      return "u8";
  }
  return "unknown";
}

std::vector<std::byte> EncodeFloats(std::span<const float> values, DType dtype) {
  if (!IsFloat(dtype)) return {};
  std::vector<std::byte> bytes(values.size() * SizeOf(dtype));
  auto* next = reinterpret_cast<std::uint8_t*>(bytes.data());
  for (const float value : values) {
    WriteFloat(value, dtype, next);
    next += SizeOf(dtype);
  }
  return bytes;
}

std::vector<float> DecodeFloats(std::span<const std::byte> bytes, DType dtype) {
  if (!IsFloat(dtype)) return {};
  std::vector<float> values(bytes.size() / SizeOf(dtype));
  const auto* next = reinterpret_cast<const std::uint8_t*>(bytes.data());
  for (float& value : values) {
    value = ReadFloat(next, dtype);
    next += SizeOf(dtype);
  }
  return values;
}

}  // namespace nybble
