// Instructions of sm_80 and later.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_AMPERE_PTX_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_AMPERE_PTX_CUH_

#include <cstdint>

#include "backends/gpu/device_code.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/elements.cuh"

namespace nybble::cuda {

NYBBLE_DEVICE std::uint32_t SharedAddress(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Tells the compiler that a value is the same in every lane, so that it needs no lane's register.
template <typename T>
NYBBLE_DEVICE T Uniform(T value) {
  return __shfl_sync(0xFFFFFFFF, value, 0);
}
NYBBLE_DEVICE gpu::Batch Uniform(const gpu::Batch& batch) {
  return {Uniform(batch.expert), Uniform(batch.place), Uniform(batch.first_slot),
          Uniform(batch.count)};
}
NYBBLE_DEVICE int WarpIndex() { return Uniform(static_cast<int>(threadIdx.x / 32)); }
NYBBLE_DEVICE int LaneIndex() { return static_cast<int>(threadIdx.x % 32); }

// Keeps the compiler from moving a value's computation or its uses across this point.
NYBBLE_DEVICE void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
NYBBLE_DEVICE void Pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Starts copying 16 bytes to shared memory.
NYBBLE_DEVICE void CopyAsync(std::uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
// The same, or writes zeros and reads nothing.
NYBBLE_DEVICE void CopyAsyncOrZero(std::uint32_t to, const void* from, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(copies ? 16 : 0)
               : "memory");
}
// The same through the L1 cache, for what other blocks on this multiprocessor will read too.
NYBBLE_DEVICE void CopyCachedAsyncOrZero(std::uint32_t to, const void* from, bool copies) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(copies ? 16 : 0)
               : "memory");
}
NYBBLE_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but this thread's newest `kPending` groups of copies.
template <int kPending>
NYBBLE_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The same for a number below `kLimit` that is known only at run time.
template <int kLimit>
NYBBLE_DEVICE void WaitForCopiesBelow(int pending) {
  if (pending < kLimit) WaitForCopies<kLimit - 1>();
  if constexpr (kLimit > 1) WaitForCopiesBelow<kLimit - 1>(pending);
}

// A warp starts copying one tile of at most `kMaxBytes`.
template <int kMaxBytes>
NYBBLE_DEVICE void CopyTileAsync(std::uint32_t to, const std::uint8_t* from, int bytes, int lane) {
  to += 16 * lane;
  from += 16U * lane;
  NYBBLE_UNROLL
  for (int first = 0; first < kMaxBytes; first += 512) {
    if (first + 512 <= bytes || 16 * lane < bytes - first) CopyAsync(to + first, from + first);
  }
}

// Loads four 8 x 8 matrices of halves. Lane 8i + r passes the address of row r of matrix i.
NYBBLE_DEVICE gpu::Vector LoadMatrices(std::uint32_t row_address) {
  gpu::Vector matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.words[0]), "=r"(matrices.words[1]), "=r"(matrices.words[2]),
                 "=r"(matrices.words[3])
               : "r"(row_address)
               : "memory");
  return matrices;
}

// The same, and transposes each.
NYBBLE_DEVICE gpu::Vector LoadTransposedMatrices(std::uint32_t row_address) {
  gpu::Vector matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.words[0]), "=r"(matrices.words[1]), "=r"(matrices.words[2]),
                 "=r"(matrices.words[3])
               : "r"(row_address)
               : "memory");
  return matrices;
}

// sums (16 x 8) += a (16 x 16) times b (16 x 8).
NYBBLE_DEVICE void MultiplyAccumulate(float* sums, const std::uint32_t* a, const std::uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// sums (16 x 8) += a (16 x 8) times b (8 x 8), of which only the top 19 bits count.
NYBBLE_DEVICE void MultiplyAccumulateTf32(float* sums, const float* a, float b_first,
                                          float b_second) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b_first)), "r"(__float_as_uint(b_second)));
}
NYBBLE_DEVICE float Tf32Part(float value) {
  return __uint_as_float(__float_as_uint(value) & 0xFFFFE000);
}

// These take pairs of bf16. The first two pass over a NaN.
NYBBLE_DEVICE std::uint32_t HigherBF16s(std::uint32_t a, std::uint32_t b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
NYBBLE_DEVICE std::uint32_t LowerBF16s(std::uint32_t a, std::uint32_t b) {
  asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
NYBBLE_DEVICE std::uint32_t MultiplyBF16s(std::uint32_t a, std::uint32_t b) {
  constexpr std::uint32_t kMinusZeros = 0x80008000;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kMinusZeros));
  return a;
}

// a * b + c, or else c. Left to itself, the compiler branches.
NYBBLE_DEVICE float MultiplyAddIf(bool condition, float a, float b, float c) {
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(c)
      : "f"(a), "f"(b), "r"(condition ? 1 : 0));
  return c;
}

// A barrier, numbered from 1 to 15, for two warps.
NYBBLE_DEVICE void SyncPair(int barrier) {
  asm volatile("bar.sync %0, 64;" ::"r"(barrier) : "memory");
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_AMPERE_PTX_CUH_
