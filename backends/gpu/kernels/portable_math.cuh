// Most of the `Math` that kernels and decoders are written over. A vendor derives from it, hides
// what its chips do faster, and adds the rest:
//
//   LowHalf, HighHalf, RoundToHalves      a word is two halves, the first in its low bits
//   SubtractHalves, MultiplyHalves, MultiplyAddHalves
//   WaveLane, ReadWaveLane, VoteInWave    of the hardware's wave of 32 or 64 lanes
//   SyncLanes                             orders a group's use of shared memory
//   SharedMemory                          what the launch asked for
//
// Kernels know only groups of 32 lanes. All of a group make the same calls; the other group in a
// wave of 64 need not, except to a matrix policy.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_PORTABLE_MATH_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_PORTABLE_MATH_CUH_

#include <bit>
#include <cmath>
#include <cstdint>

#include "backends/gpu/packed_layout.h"
#include "base/device_code.h"
#include "base/half.h"
#include "nybble/dtype.h"

namespace nybble::gpu {

template <typename Math>
struct PortableMath {
  static constexpr bool kSharesMoreThan64KiB = false;  // Among a multiprocessor's blocks.

  static NYBBLE_DEVICE std::uint32_t RoundToBF16s(float low, float high) {
    return FloatToBF16(low) | std::uint32_t{FloatToBF16(high)} << 16;
  }

  static NYBBLE_DEVICE std::uint32_t SpreadLow(std::uint32_t word) {
    return Math::PermuteBytes(word, 0, 0x1010);
  }
  static NYBBLE_DEVICE std::uint32_t SpreadHigh(std::uint32_t word) {
    return Math::PermuteBytes(word, 0, 0x3232);
  }

  static NYBBLE_DEVICE float Load(const void* address, DType dtype) {
    if (dtype == DType::kF32) return *static_cast<const float*>(address);
    const std::uint16_t bits = *static_cast<const std::uint16_t*>(address);
    return dtype == DType::kF16 ? Math::LowHalf(bits) : BF16ToFloat(bits);
  }
  static NYBBLE_DEVICE void Store(void* address, DType dtype, float value) {
    if (dtype == DType::kF32) {
      *static_cast<float*>(address) = value;
    } else {
      *static_cast<std::uint16_t*>(address) =
          dtype == DType::kF16 ? Math::RoundToHalves(value, 0) : Math::RoundToBF16s(value, 0);
    }
  }

  // These may take a subnormal argument or result for zero.
  static NYBBLE_DEVICE float NormalExp2(float x) { return std::exp2(x); }
  static NYBBLE_DEVICE float NormalReciprocal(float x) { return 1 / x; }

  static NYBBLE_DEVICE std::uint32_t MaskAndSet(std::uint32_t value, std::uint32_t mask,
                                                std::uint32_t bits) {
    return (value & mask) | bits;
  }

  // Gives each of the four low nibbles a byte.
  static NYBBLE_DEVICE std::uint32_t SpreadNibbles(std::uint32_t nibbles) {
    const std::uint32_t pairs = (nibbles & 0xFF) | (nibbles & 0xFF00) << 8;
    return (pairs | pairs << 4) & 0x0F0F0F0F;
  }

  // Each of the four low nibbles of `places`, which are below 8, picks a byte of low and high.
  static NYBBLE_DEVICE std::uint32_t PermuteBytes(std::uint32_t low, std::uint32_t high,
                                                  std::uint32_t places) {
    const std::uint64_t bytes = low | std::uint64_t{high} << 32;
    std::uint32_t picked = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (places >> 4 * i & 7) & 0xFF) << 8 * i;
    return picked;
  }

  // The same, where a nibble of 8 or more gives zero. The table's bytes are below 128.
  static NYBBLE_DEVICE std::uint32_t LookUpOrZero(std::uint64_t table, std::uint32_t places) {
    const std::uint32_t are_low = SpreadNibbles(~places) >> 3 & 0x01010101;
    return Math::PermuteBytes(table & 0xFFFFFFFF, table >> 32, places & 0x7777) &
           (0x80808080 - are_low);
  }

  // Tells the compiler that a value is the same in a whole block, so that it needs no lane's
  // register.
  template <typename T>
  static NYBBLE_DEVICE T Uniform(T value) {
    return value;
  }

  // The opposite: a constant that is worth a register in each lane.
  static NYBBLE_DEVICE std::uint32_t InRegister(std::uint32_t constant) { return constant; }

  // The value in a lane of this group.
  template <typename T>
  static NYBBLE_DEVICE T FromLane(T value, int lane) {
    return std::bit_cast<T>(Math::ReadWaveLane(std::bit_cast<std::uint32_t>(value),
                                               (Math::WaveLane() & kLanes) + lane));
  }
  // The value in lane `owner` of this lane's group of four.
  template <typename T>
  static NYBBLE_DEVICE T FromQuadLane(T value, int owner) {
    return FromLane(value, (Math::WaveLane() % kLanes & ~3) + owner);
  }
  // The value in the lane whose number differs from this one's in the bits of `apart`.
  template <typename T>
  static NYBBLE_DEVICE T FromLaneApart(T value, int apart) {
    return std::bit_cast<T>(
        Math::ReadWaveLane(std::bit_cast<std::uint32_t>(value), Math::WaveLane() ^ apart));
  }
  static NYBBLE_DEVICE std::uint32_t LanesWhere(bool holds) {
    return static_cast<std::uint32_t>(Math::VoteInWave(holds) >> (Math::WaveLane() & kLanes));
  }

  // Every lane gets the result for its aligned run of `width` lanes.
  template <typename T, typename Merge>
  static NYBBLE_DEVICE T MergeLanes(T value, const Merge& merge, int width = kLanes) {
    NYBBLE_UNROLL
    for (int shift = 4; shift >= 0; --shift) {
      const int apart = 1 << shift;
      if (apart < width) value = merge(value, Math::FromLaneApart(value, apart));
    }
    return value;
  }
  static NYBBLE_DEVICE float SumAmongLanes(float value, int width = kLanes) {
    return MergeLanes(value, [](float a, float b) { return a + b; }, width);
  }
  static NYBBLE_DEVICE std::uint32_t CountAmongLanes(std::uint32_t value) {
    return MergeLanes(value, [](std::uint32_t a, std::uint32_t b) { return a + b; });
  }
  static NYBBLE_DEVICE std::uint32_t LargestAmongLanes(std::uint32_t value, int width = kLanes) {
    return MergeLanes(value, [](std::uint32_t a, std::uint32_t b) { return a < b ? b : a; }, width);
  }

  // An address in shared memory, in the form that the vendor's instructions take best.
  static NYBBLE_DEVICE std::uint8_t* InShared(std::uint8_t* pointer) { return pointer; }

  // Hints for the L2 cache, which may come before a kernel has waited. A range is whole vectors.
  static NYBBLE_DEVICE void Prefetch(const void* /*address*/) {}
  static NYBBLE_DEVICE void PrefetchRange(const void* /*address*/, int /*bytes*/) {}
  // One for the multiprocessor's own cache, which may not.
  static NYBBLE_DEVICE void PrefetchNear(const void* /*address*/) {}

  // Dependent launch. Until it has waited, a kernel may write nothing, and rely only on weights and
  // on what the host tells it is settled. The host launches none early whose weights may change.
  static NYBBLE_DEVICE bool StartsEarly() { return false; }
  static NYBBLE_DEVICE void ReleaseDependents() {}
  static NYBBLE_DEVICE void WaitForPrerequisites() {}
  // Before reading, without a wait, what an earlier kernel wrote.
  static NYBBLE_DEVICE void ForgetCachedReads() {}
  static NYBBLE_DEVICE void FollowPrevious() {
    Math::ReleaseDependents();
    Math::WaitForPrerequisites();
  }
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_PORTABLE_MATH_CUH_
