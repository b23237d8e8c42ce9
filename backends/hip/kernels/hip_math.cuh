// HIP's instructions, as the `Math` that kernels and decoders are written over.

#ifndef NYBBLE_BACKENDS_HIP_KERNELS_HIP_MATH_CUH_
#define NYBBLE_BACKENDS_HIP_KERNELS_HIP_MATH_CUH_

#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>

#include <bit>
#include <cstdint>

#include "backends/gpu/kernels/portable_math.cuh"

namespace nybble::hip {

struct HipMath : gpu::PortableMath<HipMath> {
  static NYBBLE_DEVICE __half2 Halves(std::uint32_t word) {
    return std::bit_cast<__half2_raw>(word);
  }
  static NYBBLE_DEVICE std::uint32_t Word(__half2 halves) {
    return std::bit_cast<std::uint32_t>(static_cast<__half2_raw>(halves));
  }

  static NYBBLE_DEVICE float LowHalf(std::uint32_t word) { return __low2float(Halves(word)); }
  static NYBBLE_DEVICE float HighHalf(std::uint32_t word) { return __high2float(Halves(word)); }
  static NYBBLE_DEVICE std::uint32_t RoundToHalves(float low, float high) {
    return Word(__floats2half2_rn(low, high));
  }
  static NYBBLE_DEVICE std::uint32_t SubtractHalves(std::uint32_t a, std::uint32_t b) {
    return Word(__hsub2(Halves(a), Halves(b)));
  }
  static NYBBLE_DEVICE float NormalExp2(float x) { return exp2f(x); }
  static NYBBLE_DEVICE float NormalReciprocal(float x) { return __fdividef(1, x); }

#ifdef __HIP_PLATFORM_NVIDIA__
  static NYBBLE_DEVICE int WaveLane() { return static_cast<int>(threadIdx.x % gpu::kLanes); }
  static NYBBLE_DEVICE std::uint32_t ReadWaveLane(std::uint32_t value, int lane) {
    return __shfl_sync(~0U, value, lane);
  }
  static NYBBLE_DEVICE std::uint64_t VoteInWave(bool holds) { return __ballot_sync(~0U, holds); }
  static NYBBLE_DEVICE void SyncLanes() { __syncwarp(); }
  static NYBBLE_DEVICE std::uint32_t PermuteBytes(std::uint32_t low, std::uint32_t high,
                                                  std::uint32_t places) {
    return __byte_perm(low, high, places);
  }
  // One instruction, as on AMD. Left to itself, nvcc spends two.
  static NYBBLE_DEVICE std::uint32_t MaskAndSet(std::uint32_t value, std::uint32_t mask,
                                                std::uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(value) : "r"(mask), "r"(bits));
    return value;
  }
#else
  static NYBBLE_DEVICE int WaveLane() { return static_cast<int>(threadIdx.x % warpSize); }
  static NYBBLE_DEVICE std::uint32_t ReadWaveLane(std::uint32_t value, int lane) {
    return __builtin_amdgcn_ds_bpermute(lane * 4, static_cast<int>(value));
  }
  static NYBBLE_DEVICE std::uint64_t VoteInWave(bool holds) { return __ballot(holds); }
  // A wave's lanes are in step, so this only has to hold the compiler back.
  static NYBBLE_DEVICE void SyncLanes() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
  }
  static NYBBLE_DEVICE std::uint32_t PermuteBytes(std::uint32_t low, std::uint32_t high,
                                                  std::uint32_t places) {
    return __builtin_amdgcn_perm(high, low, SpreadNibbles(places));
  }
#endif
};

}  // namespace nybble::hip

#endif  // NYBBLE_BACKENDS_HIP_KERNELS_HIP_MATH_CUH_
