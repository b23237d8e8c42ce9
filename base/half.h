// Conversions to and from the small float types. They are constexpr so that kernels can call them,
// and never compute with subnormal floats, which a host may have told its processor to flush.

#ifndef NYBBLE_BASE_HALF_H_
#define NYBBLE_BASE_HALF_H_

#include <bit>
#include <cstdint>

#include "nybble/dtype.h"

namespace nybble {

constexpr float F16ToFloat(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t rest = half & 0x7FFFU;
  constexpr std::uint32_t kExponentBiasGap = (127 - 15) << 23;
  std::uint32_t bits = (rest << 13) + kExponentBiasGap;
  if (rest >= 0x7C00) bits += kExponentBiasGap;  // Infinity or NaN.
  if (rest < 0x0400) bits = std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

constexpr std::uint16_t FloatToF16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16) & 0x8000U;
  const std::uint32_t rest = bits & 0x7FFFFFFFU;
  std::uint32_t half = 0;
  if (rest >= std::bit_cast<std::uint32_t>(65536.0F)) {
    half = rest > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (rest < std::bit_cast<std::uint32_t>(0x1p-14F)) {
    // Beside one half, a float's last place is f16's smallest step, so the sum does the rounding.
    half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(rest) + 0.5F) -
           std::bit_cast<std::uint32_t>(0.5F);
  } else {
    half = (rest - ((127U - 15U) << 23) + 0xFFFU + ((rest >> 13) & 1U)) >> 13;
  }
  return static_cast<std::uint16_t>(sign | half);
}

constexpr float BF16ToFloat(std::uint16_t half) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(half) << 16);
}

constexpr std::uint16_t FloatToBF16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000) return static_cast<std::uint16_t>((bits >> 16) | 0x40U);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

// The seven low bits of an E4M3 byte, with no pattern set aside for NaN.
constexpr float E4M3Magnitude(std::uint32_t byte) {
  const auto normal = std::bit_cast<float>(((byte & 0x7F) << 20) + ((127 - 7) << 23));
  const float subnormal = 2 * normal - 0x1p-6F;
  return subnormal < normal ? subnormal : normal;
}

inline constexpr float kLargestE4M3 = 448;

constexpr float E4M3ToFloat(std::uint32_t byte) {
  const auto bits =
      (byte & 0x7F) == 0x7F ? 0x7FC00000 : std::bit_cast<std::uint32_t>(E4M3Magnitude(byte));
  return std::bit_cast<float>(bits | (byte & 0x80) << 24);
}

constexpr std::uint16_t ReadU16(const std::uint8_t* bytes) {
  return static_cast<std::uint16_t>(bytes[0] | bytes[1] << 8);
}

constexpr float ReadF16(const std::uint8_t* bytes) { return F16ToFloat(ReadU16(bytes)); }

// Reads a little-endian float of any of the three types, at any alignment.
constexpr float ReadFloat(const std::uint8_t* bytes, DType dtype) {
  if (dtype == DType::kF16) return ReadF16(bytes);
  if (dtype == DType::kBF16) return BF16ToFloat(ReadU16(bytes));
  return std::bit_cast<float>(ReadU16(bytes) | static_cast<std::uint32_t>(ReadU16(bytes + 2))
                                                   << 16);
}

constexpr void WriteFloat(float value, DType dtype, std::uint8_t* bytes) {
  auto bits = std::bit_cast<std::uint32_t>(value);
  if (dtype == DType::kF16) bits = FloatToF16(value);
  if (dtype == DType::kBF16) bits = FloatToBF16(value);
  for (int i = 0; i < SizeOf(dtype); ++i) bytes[i] = static_cast<std::uint8_t>(bits >> (8 * i));
}

}  // namespace nybble

#endif  // NYBBLE_BASE_HALF_H_
