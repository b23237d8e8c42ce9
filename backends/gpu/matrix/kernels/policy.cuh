// The matrix kernels are written over a policy: a `Math` that also knows a chip's matrix
// instruction. Kernels see one layout on every chip, that of NVIDIA's mma.m16n8k16. In a warp of 32
// lanes, lane 4r + c holds:
//
//   a fragment of rows      4 words: rows r and r + 8 at k = 2c, then both at k = 2c + 8
//   a fragment of columns   4 words: column r at k = 2c and 2c + 8, then column r + 8
//   unpacked sums           8 floats: rows r and r + 8 by columns 2c and 2c + 1, then 8 columns on
//
// where a word is two halves, at k and k + 1. The policy turns those into what its chip takes:
//
//   kUnit                       its `MatrixUnit`
//   Operand, Sums               16 x 16 of each, in the chip's own layout
//   AsRows, AsColumns           an operand, from a fragment
//   LoadAsColumns(at, pitch)    the same from shared memory, where at(column, i) has k from 8i on.
//                               A wave's second warp has its own `pitch` bytes after the first's
//   LoadTransposed(at)          the same, where at(k, i) has columns from 8i on, for every warp
//   Multiply, Unpack, ScaleRows
//   MultiplyNarrow              adds rows times 8 columns to 4 unpacked sums
//   SyncWave                    orders a wave's use of shared memory
//
// All the lanes of a wave make these calls together. A policy that copies ahead has `StartCopy`,
// `StartCopyOrZero`, `StartCachedCopyOrZero`, `CommitCopies` and `WaitForCopies`.
//
// One for chips with clusters has an `Inbox`, by which a cluster's blocks store floats in each
// other's shared memory, once. It is made from 8 bytes at the same place in each block:
//
//   Open()                      every thread of the cluster calls it, before the rest
//   Expect(bytes)               all that this block will be sent; its first thread must call it
//   Send<n>(block, to, values)  `to` is the same place in this block
//   Wait()                      for them all. A block that is sent anything must not end before
//
// It also has these, which are slower but can be used again:
//
//   SyncCluster()               a barrier for all the cluster's threads, which orders all memory
//   FromBlock(own, block)       that block's word at the same place in its `SharedMemory()`

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_POLICY_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_POLICY_CUH_

#include <cstdint>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/matrix/matrix_unit.h"
#include "base/device_code.h"

namespace nybble::gpu {

NYBBLE_DEVICE int LaneIndex() { return static_cast<int>(threadIdx.x % kLanes); }

template <typename Math>
NYBBLE_DEVICE int WarpIndex() {
  const auto warp = static_cast<int>(threadIdx.x / kLanes);
  if constexpr (Math::kUnit.wave_warps() == 1) return Math::Uniform(warp);
  return warp;
}

// The first warp of that warp's wave. Loops around a matrix instruction go by it.
template <typename Math>
NYBBLE_DEVICE int FirstInWave(int warp) {
  constexpr int kWarps = Math::kUnit.wave_warps();
  return warp & -kWarps;
}

// The batch of a dense product of one row.
NYBBLE_DEVICE Batch OneRow() { return {.expert = 0, .place = 0, .first_slot = 0, .count = 1}; }

template <typename Math>
NYBBLE_DEVICE Batch UniformBatch(const Batch& batch) {
  return {Math::Uniform(batch.expert), Math::Uniform(batch.place), Math::Uniform(batch.first_slot),
          Math::Uniform(batch.count)};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_POLICY_CUH_
