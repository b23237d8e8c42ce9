// The kernels that every vendor compiles once.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_COMMON_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_COMMON_KERNELS_CUH_

#include <cstdint>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/layer_kernels.cuh"
#include "backends/gpu/kernels/route_kernels.cuh"
#include "base/arithmetic.h"

namespace nybble::gpu {

NYBBLE_DEVICE std::uint32_t LoadBits(const void* address, int bytes) {
  if (bytes == 4) return *static_cast<const std::uint32_t*>(address);
  if (bytes == 2) return *static_cast<const std::uint16_t*>(address);
  return *static_cast<const std::uint8_t*>(address);
}

NYBBLE_DEVICE void StoreBits(void* address, int bytes, std::uint32_t bits) {
  if (bytes == 4) *static_cast<std::uint32_t*>(address) = bits;
  if (bytes == 2) *static_cast<std::uint16_t*>(address) = bits;
  if (bytes == 1) *static_cast<std::uint8_t*>(address) = bits;
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads) CopyElements(const CopyArguments arguments) {
  const TensorView& from = arguments.from;
  const TensorView& to = arguments.to;
  if (from.dtype == to.dtype) {
    ForEachIndex(to.rows * to.columns, [&](std::int64_t i) {
      const std::uint32_t bits =
          LoadBits(from.Address(i / to.columns, i % to.columns), SizeOf(to.dtype));
      StoreBits(to.Address(i / to.columns, i % to.columns), SizeOf(to.dtype), bits);
    });
    return;
  }
  ForEachOctet(to, [&](std::int64_t row, std::int64_t column) {
    StoreOctet<Math>(to, row, column, LoadOctet<Math>(from, row, column));
  });
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads) FillElements(const FillArguments arguments) {
  const TensorView& to = arguments.to;
  ForEachIndex(to.rows * to.columns, [&](std::int64_t i) {
    StoreBits(to.Address(i / to.columns, i % to.columns), SizeOf(to.dtype), arguments.bits);
  });
}

// The dense product for what the vendor's library cannot take. A block computes a square of c
// through squares of a and b in shared memory, and a thread four values of one column.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads) PortableGemm(const GemmArguments arguments) {
  constexpr int kRowStep = kBlockThreads / kGemmTile;
  constexpr int kOwnRows = kGemmTile / kRowStep;
  __shared__ float a_square[kGemmTile][kGemmTile];
  __shared__ float b_square[kGemmTile][kGemmTile];
  const TensorView& c = arguments.c;
  const int own_column = static_cast<int>(threadIdx.x) % kGemmTile;
  const int own_row = static_cast<int>(threadIdx.x) / kGemmTile;
  const auto load = [](const TensorView& view, std::int64_t row, std::int64_t column) {
    return row < view.rows && column < view.columns ? LoadElement<Math>(view, row, column) : 0;
  };
  const std::int64_t across = CeilDiv(c.columns, kGemmTile);
  for (std::int64_t square = blockIdx.x; square < across * CeilDiv(c.rows, kGemmTile);
       square += gridDim.x) {
    const std::int64_t top = square / across * kGemmTile;
    const std::int64_t column = square % across * kGemmTile + own_column;
    float sums[kOwnRows] = {};
    for (std::int64_t first = 0; first < arguments.a.columns; first += kGemmTile) {
      for (int row = own_row; row < kGemmTile; row += kRowStep) {
        a_square[row][own_column] = load(arguments.a, top + row, first + own_column);
        b_square[row][own_column] = load(arguments.b, first + row, column);
      }
      __syncthreads();
      NYBBLE_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        float part = 0;  // Summing in two levels keeps the error small for a long K.
        for (int k = 0; k < kGemmTile; ++k)
          part = fmaf(a_square[own_row + i * kRowStep][k], b_square[k][own_column], part);
        sums[i] += part;
      }
      __syncthreads();
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const std::int64_t row = top + own_row + std::int64_t{i} * kRowStep;
      if (row >= c.rows || column >= c.columns) continue;
      const float earlier = arguments.accumulate ? LoadElement<Math>(c, row, column) : 0;
      Math::Store(c.Address(row, column), c.dtype, earlier + sums[i]);
    }
  }
}

// The read ceiling. Like a product, it lets the next kernel start at once, and it does not wait for
// the previous one until it has nothing left to load.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads) ReadBytes(const ReadArguments arguments) {
  constexpr int kLoadsInFlight = 4;
  Math::ReleaseDependents();
  const auto* vectors = static_cast<const Vector*>(arguments.data);
  const std::int64_t count = arguments.bytes / static_cast<std::int64_t>(sizeof(Vector));
  const std::int64_t threads = std::int64_t{gridDim.x} * kBlockThreads;
  std::uint32_t digest = 0;
  for (std::int64_t first = std::int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; first < count;
       first += threads * kLoadsInFlight) {
    Vector loaded[kLoadsInFlight] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * threads < count) loaded[i] = vectors[first + i * threads];
    }
    NYBBLE_UNROLL
    for (const Vector& vector : loaded) {
      digest ^= vector.words[0] ^ vector.words[1] ^ vector.words[2] ^ vector.words[3];
    }
  }
  Math::WaitForPrerequisites();
  if (digest == 0x9E3779B9) *arguments.sink = digest;
}

template <typename Math>
CommonKernels MakeCommonKernels() {
  return {.copy = &CopyElements<Math>,
          .fill = &FillElements<Math>,
          .gemm = &PortableGemm<Math>,
          .read = &ReadBytes<Math>,
          .gate_sums = &GateSums<Math>,
          .normalize = &NormalizeRows<Math>,
          .normalize_held = &NormalizeHeldRows<Math, kMostHeldOctets>,
          .normalize_few = &NormalizeHeldRows<Math, kFewHeldOctets>,
          .merge = &MergePairs<Math>,
          .merge_whole = &MergeWholePairs<Math>,
          .combine = &CombineRows<Math>,
          .route_few = &RouteFew<Math>,
          .choose_experts = &ChooseExperts<Math>,
          .sort_choices = &SortChoices<Math>};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_COMMON_KERNELS_CUH_
