// NVIDIA's instructions, as the `Math` that kernels and decoders are written over.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_MATH_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_MATH_CUH_

#include <cuda_fp16.h>

#include <cstdint>

#include "backends/gpu/kernels/portable_math.cuh"
#include "base/device_code.h"

namespace nybble::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

struct CudaMath : gpu::PortableMath<CudaMath> {
#if __CUDA_ARCH__ >= 800
  static constexpr bool kSharesMoreThan64KiB = true;
#endif

  static NYBBLE_DEVICE __half2 Halves(std::uint32_t word) {
    return reinterpret_cast<__half2&>(word);
  }
  static NYBBLE_DEVICE std::uint32_t Word(__half2 halves) {
    return reinterpret_cast<std::uint32_t&>(halves);
  }

  static NYBBLE_DEVICE float LowHalf(std::uint32_t word) { return __low2float(Halves(word)); }
  static NYBBLE_DEVICE float HighHalf(std::uint32_t word) { return __high2float(Halves(word)); }
  static NYBBLE_DEVICE std::uint32_t SpreadLow(std::uint32_t word) {
    return Word(__low2half2(Halves(word)));
  }
  static NYBBLE_DEVICE std::uint32_t SpreadHigh(std::uint32_t word) {
    return Word(__high2half2(Halves(word)));
  }

  static NYBBLE_DEVICE std::uint32_t RoundToHalves(float low, float high) {
    return Word(__floats2half2_rn(low, high));
  }
  static NYBBLE_DEVICE std::uint32_t RoundToBF16s(float low, float high) {
#if __CUDA_ARCH__ >= 800
    std::uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return PortableMath::RoundToBF16s(low, high);
#endif
  }

  static NYBBLE_DEVICE std::uint32_t SubtractHalves(std::uint32_t a, std::uint32_t b) {
    return Word(__hsub2_rn(Halves(a), Halves(b)));
  }
  static NYBBLE_DEVICE std::uint32_t MultiplyHalves(std::uint32_t a, std::uint32_t b) {
    return Word(__hmul2_rn(Halves(a), Halves(b)));
  }
  static NYBBLE_DEVICE std::uint32_t MultiplyAddHalves(std::uint32_t a, std::uint32_t b,
                                                       std::uint32_t c) {
    return Word(__hfma2(Halves(a), Halves(b), Halves(c)));
  }

  static NYBBLE_DEVICE float NormalExp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static NYBBLE_DEVICE float NormalReciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  // Left to itself, the compiler spends two instructions on two constants.
  static NYBBLE_DEVICE std::uint32_t MaskAndSet(std::uint32_t value, std::uint32_t mask,
                                                std::uint32_t bits) {
    std::uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
    return result;
  }

  static NYBBLE_DEVICE std::uint32_t PermuteBytes(std::uint32_t low, std::uint32_t high,
                                                  std::uint32_t places) {
    std::uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(places));
    return result;
  }

  // A place of 8 or more picks a byte's sign.
  static NYBBLE_DEVICE std::uint32_t LookUpOrZero(std::uint64_t table, std::uint32_t places) {
    return PermuteBytes(table & 0xFFFFFFFF, table >> 32, places);
  }

  // Blocks have one dimension. If ptxas knew that, it would move the constant in for every use.
  static NYBBLE_DEVICE std::uint32_t InRegister(std::uint32_t constant) {
    return constant + threadIdx.y;
  }

  template <typename T>
  static NYBBLE_DEVICE T Uniform(T value) {
    return FromLane(value, 0);
  }
  template <typename T>
  static NYBBLE_DEVICE T FromLane(T value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }
  template <typename T>
  static NYBBLE_DEVICE T FromQuadLane(T value, int owner) {
    return __shfl_sync(kAllLanes, value, owner, 4);
  }

  template <typename T>
  static NYBBLE_DEVICE T FromLaneApart(T value, int apart) {
    return __shfl_xor_sync(kAllLanes, value, apart);
  }
  static NYBBLE_DEVICE std::uint32_t CountAmongLanes(std::uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(kAllLanes, value);
#else
    return PortableMath::CountAmongLanes(value);
#endif
  }
  static NYBBLE_DEVICE std::uint32_t LargestAmongLanes(std::uint32_t value, int width = 32) {
#if __CUDA_ARCH__ >= 800
    if (width == 32) return __reduce_max_sync(kAllLanes, value);
#endif
    return PortableMath::LargestAmongLanes(value, width);
  }
  static NYBBLE_DEVICE std::uint32_t LanesWhere(bool holds) {
    return __ballot_sync(kAllLanes, holds ? 1 : 0);
  }

  static NYBBLE_DEVICE void SyncLanes() { __syncwarp(); }

  static NYBBLE_DEVICE std::uint8_t* SharedMemory() {
    extern __shared__ __align__(16) std::uint8_t shared[];
    return shared;
  }

  // As far as the L2 cache, which is never stale.
  static NYBBLE_DEVICE void Prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }
  static NYBBLE_DEVICE void PrefetchNear(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

#if __CUDA_ARCH__ >= 900
  static NYBBLE_DEVICE void PrefetchRange(const void* address, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
  }
  static NYBBLE_DEVICE bool StartsEarly() { return true; }
  static NYBBLE_DEVICE void ForgetCachedReads() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
#endif
  static NYBBLE_DEVICE void ReleaseDependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }
  static NYBBLE_DEVICE void WaitForPrerequisites() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_MATH_CUH_
