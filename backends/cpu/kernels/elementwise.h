// Conversions of rows, and arithmetic along them.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ELEMENTWISE_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ELEMENTWISE_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>

#include "backends/cpu/kernels/simd.h"
#include "base/half.h"

namespace nybble::cpu::NYBBLE_ISA {

inline F32 Abs(F32 values) { return As<F32>(As<U32>(values) & 0x7FFFFFFFU); }

// Beside this number a float's last place is one, so adding it rounds to an integer.
inline constexpr float kRounder = 0x1.8p23F;
inline U32 RoundedInteger(F32 plus_rounder) {
  return As<U32>(plus_rounder) - As<std::uint32_t>(kRounder);
}

NYBBLE_KERNEL inline void LoadRow(const std::uint8_t* from, DType dtype, int count, float* to) {
  VisitFloatType(dtype, [&](auto type) {
    std::ptrdiff_t i = 0;
    for (; i + kLanes <= count; i += kLanes)
      Store(LoadFloats<type>(from + i * SizeOf(type)), to + i);
    for (; i < count; ++i) to[i] = ReadFloat(from + i * SizeOf(type), type);
  });
}

inline void StoreBF16(F32 values, std::uint8_t* to) {
  const U32 bits = As<U32>(values);
  const U32 rounded = (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
  const I32 is_nan = As<I32>(Abs(values)) > 0x7F800000;
  Store(__builtin_convertvector(is_nan ? bits >> 16 | 0x40U : rounded, U16), to);
}

NYBBLE_KERNEL inline void StoreRow(const float* from, int count, DType dtype, std::uint8_t* to) {
  VisitFloatType(dtype, [&](auto type) {
    std::ptrdiff_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      if constexpr (type == DType::kF16) StoreF16(Load<F32>(from + i), to + i * SizeOf(type));
      if constexpr (type == DType::kBF16) StoreBF16(Load<F32>(from + i), to + i * SizeOf(type));
      if constexpr (type == DType::kF32) Store(Load<F32>(from + i), to + i * SizeOf(type));
    }
    for (; i < count; ++i) WriteFloat(from[i], type, to + i * SizeOf(type));
  });
}

// A chunk with a NaN or an infinity gets a scale that is not finite, and codes that do not matter.
inline void QuantizeChunk(const float* from, QuantizedSlab::Chunk& to) {
  constexpr std::ptrdiff_t kVectors = kChunkValues / kLanes;
  // As integers, magnitudes keep their order, and a NaN is the largest.
  I32 largest_bits = {};
  NYBBLE_UNROLL
  for (std::ptrdiff_t i = 0; i < kVectors; ++i) {
    largest_bits = Max(largest_bits, As<I32>(Abs(Load<F32>(from + i * kLanes))));
  }
  const auto largest = As<float>(Reduce(largest_bits, Max<I32>, kEveryLane));
  // The reciprocal of a tiny number would overflow.
  const float boost = largest < 0x1p-64F ? 0x1p64F : 1.0F;
  const float to_codes = largest == 0 ? 0 : 127 / (largest * boost);
  to.scale = largest / 127;

  U32 half_sums[2] = {};
  NYBBLE_UNROLL
  for (std::ptrdiff_t i = 0; i < kVectors; ++i) {
    const U32 codes = RoundedInteger(Load<F32>(from + i * kLanes) * boost * to_codes + kRounder);
    half_sums[2 * i / kVectors] += codes;
    Store(__builtin_convertvector(__builtin_convertvector(codes, U16), U8), &to.codes[i * kLanes]);
  }
  NYBBLE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const std::uint32_t sum =
        Reduce(half_sums[half], [](U32 a, U32 b) { return a + b; }, kEveryLane);
    to.half_sums[half] = static_cast<float>(static_cast<std::int32_t>(sum));
  }
  to.sum = to.half_sums[0] + to.half_sums[1];
}

NYBBLE_KERNEL inline void Quantize(const FloatSlab& from, QuantizedSlab& to) {
  for (std::ptrdiff_t chunk = 0; chunk < kSlabChunks; ++chunk) {
    QuantizeChunk(&from.values[chunk * kChunkValues], to.chunks[chunk]);
  }
}

// The coefficients are those of the highest power first.
template <typename... Rest>
F32 Polynomial(F32 x, float first, Rest... rest) {
  F32 sum = Splat(first);
  ((sum = MulAdd(sum, x, Splat(rest))), ...);
  return sum;
}

// e to the power of -|x|, and zero where that is no normal number.
inline F32 ExpOfMinusAbs(F32 x) {
  constexpr float kLn2High = 0.693359375F;  // Short, so that its multiples are exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const F32 power = -Abs(x);
  const F32 rounded = power * std::numbers::log2e_v<float> + kRounder;
  const F32 twos = rounded - kRounder;
  const F32 rest = power - twos * kLn2High - twos * kLn2Low;
  const F32 series =
      Polynomial(rest, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  return power < -87.0F ? F32{} : series * As<F32>((RoundedInteger(rounded) + 127) << 23);
}

inline F32 Sigmoid(F32 x) {
  const F32 small = ExpOfMinusAbs(x);
  return (x < 0 ? small : Splat(1)) / (1 + small);
}

// The Chebyshev fit of erfc from Numerical Recipes, whose error is relative, and near 1e-7. Small
// results need that to be right to their last place.
inline F32 NormalDistribution(F32 x) {
  const F32 t = 1 / (1 + 0.5F / std::numbers::sqrt2_v<float> * Abs(x));
  const F32 fit = Polynomial(t, 0.17087277F, -0.82215223F, 1.48851587F, -1.13520398F, 0.27886807F,
                             -0.18628806F, 0.09678418F, 0.37409196F, 1.00002368F, -1.26551223F);
  const F32 tail = 0.5F * t * ExpOfMinusAbs(0.5F * x * x - fit);
  return x < 0 ? tail : 1 - tail;
}

inline F32 Activate(Activation activation, F32 x) {
  // 1 + tanh(u) is twice the sigmoid of 2u.
  constexpr auto kTwiceRootTwoOverPi =
      static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return x < 0 ? F32{} : x;
    case Activation::kSilu:
      return x * Sigmoid(x);
    case Activation::kGelu:
      return x * NormalDistribution(x);
    case Activation::kGeluTanh:
      return x * Sigmoid(kTwiceRootTwoOverPi * x * (1 + 0.044715F * x * x));
  }
  return x;
}

NYBBLE_KERNEL inline void ActivateRow(Activation activation, float* values, int count) {
  for (int i = 0; i < count; i += kLanes)
    Store(Activate(activation, Load<F32>(values + i)), values + i);
}

// Sets values[i] to `combine(values[i], others[i])`, which takes floats and vectors alike.
template <typename Combine>
void CombineRows(float* values, const float* others, int count, const Combine& combine) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Store(combine(Load<F32>(values + i), Load<F32>(others + i)), values + i);
  }
  for (; i < count; ++i) values[i] = combine(values[i], others[i]);
}

NYBBLE_KERNEL inline void AddRow(float* values, float scale, const float* terms, int count) {
  CombineRows(values, terms, count, [=](auto value, auto term) { return value + scale * term; });
}

NYBBLE_KERNEL inline void MultiplyRow(float* values, float scale, const float* factors, int count) {
  CombineRows(values, factors, count,
              [=](auto value, auto factor) { return value * scale * factor; });
}

NYBBLE_KERNEL inline float SumSquares(const float* values, int count) {
  constexpr int kChains = 4;  // Hides the latency of an addition.
  F32 sums[kChains] = {};
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    NYBBLE_UNROLL
    for (std::ptrdiff_t chain = 0; chain < kChains; ++chain) {
      const auto some = Load<F32>(values + i + chain * kLanes);
      sums[chain] = MulAdd(some, some, sums[chain]);
    }
  }
  float sum =
      Reduce(sums[0] + sums[1] + sums[2] + sums[3], [](F32 a, F32 b) { return a + b; }, kEveryLane);
  for (; i < count; ++i) sum += values[i] * values[i];
  return sum;
}

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

NYBBLE_KERNEL inline float Largest(const float* values, int count) {
  F32 lanes = Splat(kMinusInfinity);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes = Max(Load<F32>(values + i), lanes);
  float largest = Reduce(lanes, Max<F32>, kEveryLane);
  for (; i < count; ++i) largest = Max(values[i], largest);
  return largest;
}

NYBBLE_KERNEL inline std::uint32_t ReadBytes(const std::uint8_t* bytes, std::int64_t count) {
  constexpr int kStreams = Lookahead::kStreams;
  constexpr int kAheadBytes = 512;
  const std::int64_t stream_bytes = count / kStreams / kLineBytes * kLineBytes;
  U32 seen = {};
  for (std::int64_t at = 0; at < stream_bytes; at += kLineBytes) {
    NYBBLE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const std::uint8_t* line = bytes + stream * stream_bytes + at;
      Prefetch(line + kAheadBytes);
      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) seen ^= Load<U32>(line + part * sizeof(U32));
    }
  }
  std::uint32_t all = Reduce(seen, [](U32 a, U32 b) { return a ^ b; }, kEveryLane);
  for (std::int64_t at = kStreams * stream_bytes; at < count; ++at) all ^= bytes[at];
  return all;
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ELEMENTWISE_H_
