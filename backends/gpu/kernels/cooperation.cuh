// How threads share work and results. A block is whole groups of 32 lanes.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_COOPERATION_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_COOPERATION_CUH_

#include <cstdint>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/elements.cuh"
#include "base/arithmetic.h"
#include "base/device_code.h"

namespace nybble::gpu {

// See matrix/kernels/policy.cuh.
template <typename Math>
concept HasClusters = requires { typename Math::Inbox; };

// Shares `count` pieces of work between all the grid's threads.
template <typename Work>
NYBBLE_DEVICE void ForEachIndex(std::int64_t count, const Work& work) {
  const std::int64_t threads = std::int64_t{gridDim.x} * kBlockThreads;
  NYBBLE_ROLLED
  for (std::int64_t i = std::int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count;
       i += threads) {
    work(i);
  }
}

// The same for the octets of a view, each as its row and column.
template <typename Work>
NYBBLE_DEVICE void ForEachOctet(const TensorView& view, const Work& work) {
  const std::int64_t octets = CeilDiv(view.columns, Octet::kSize);
  ForEachIndex(view.rows * octets, [&](std::int64_t i) {
    const std::int64_t row = i / octets;
    work(row, (i - row * octets) * Octet::kSize);
  });
}

// Gives every thread of the block `among_lanes` of all their values, to which zero adds nothing. A
// barrier must come between two calls from one place.
template <typename T, typename AmongLanes>
NYBBLE_DEVICE T ReduceInBlock(T value, const AmongLanes& among_lanes) {
  __shared__ T parts[kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  value = among_lanes(value);
  if (lane == 0) parts[threadIdx.x / kLanes] = value;
  __syncthreads();
  return among_lanes(lane < blockDim.x / kLanes ? parts[lane] : T{0});
}

template <typename Math>
NYBBLE_DEVICE float SumInBlock(float value) {
  return ReduceInBlock(value, [](float part) { return Math::SumAmongLanes(part); });
}

// Calls `work(column)` for each of this thread's octets of a row that its block shares.
template <typename Work>
NYBBLE_DEVICE void ForEachColumn(std::int64_t columns, const Work& work) {
  NYBBLE_ROLLED
  for (std::int64_t column = std::int64_t{threadIdx.x} * Octet::kSize; column < columns;
       column += std::int64_t{blockDim.x} * Octet::kSize) {
    work(column);
  }
}

// Calls `work(i, column)` for the same octets of a row that the block can hold. `i` is a constant.
template <int kHeldOctets, typename Work>
NYBBLE_DEVICE void ForEachHeld(std::int64_t columns, const Work& work) {
  NYBBLE_UNROLL
  for (int i = 0; i < kHeldOctets; ++i) {
    const auto column = static_cast<int>((threadIdx.x + i * blockDim.x) * Octet::kSize);
    if (column < static_cast<int>(columns)) work(i, column);
  }
}

// All the loads are on their way before the first is used.
template <typename Math, int kHeldOctets>
NYBBLE_DEVICE void LoadHeld(const TensorView& view, int row, Octet (&held)[kHeldOctets]) {
  StoredOctet stored[kHeldOctets] = {};
  ForEachHeld<kHeldOctets>(view.columns, [&](int i, int column) {
    stored[i].Load(VectorAddress(view, row, column), view.dtype);
  });
  NYBBLE_UNROLL
  for (int i = 0; i < kHeldOctets; ++i) held[i] = Widen<Math>(stored[i], view.dtype);
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_COOPERATION_CUH_
