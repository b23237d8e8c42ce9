// What each generation of chips offers the matrix kernels. Host and device both read it.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_MATRIX_UNIT_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_MATRIX_UNIT_H_

#include "backends/gpu/packed_layout.h"

namespace nybble::gpu {

struct MatrixUnit {
  // 16 x 16 products of f16, with f32 sums.
  bool multiplies_matrices = false;
  // Dot products of two halves, in each lane.
  bool multiplies_pairs = false;
  // All that `CodeProduct` needs: subnormal operands, tf32 and bf16.
  bool multiplies_codes = false;
  // Copies reach shared memory by themselves, and not through registers.
  bool copies_ahead = false;
  // Its matrix instruction takes subnormal halves for zero.
  bool flushes_subnormals = false;
  int wave_lanes = kLanes;

  constexpr bool RoundsToHalves() const { return multiplies_matrices || multiplies_pairs; }
  // Whether it has the kernels that do the work of two launches. They need registers to spare.
  constexpr bool FusesSteps() const { return multiplies_codes; }
  // The warps of 32 lanes that take each matrix instruction together.
  constexpr int wave_warps() const { return wave_lanes / kLanes; }
};

inline constexpr MatrixUnit kTuring = {.multiplies_matrices = true};
// And all of NVIDIA's later chips.
inline constexpr MatrixUnit kAmpere = {
    .multiplies_matrices = true, .multiplies_codes = true, .copies_ahead = true};
inline constexpr MatrixUnit kRdna2 = {.multiplies_pairs = true};
// And RDNA4, which differs only in its lanes.
inline constexpr MatrixUnit kRdna3 = {.multiplies_matrices = true, .multiplies_pairs = true};
inline constexpr MatrixUnit kCdna2 = {.multiplies_matrices = true,
                                      .multiplies_pairs = true,
                                      .flushes_subnormals = true,
                                      .wave_lanes = 64};
// And CDNA4.
inline constexpr MatrixUnit kCdna3 = {
    .multiplies_matrices = true, .multiplies_pairs = true, .wave_lanes = 64};

// A cache's values cannot be scaled away from the subnormals. A chip that copies through registers
// has too few for the largest heads.
constexpr bool AttendsWithMatrices(MatrixUnit unit, int head_size) {
  return unit.multiplies_matrices && !unit.flushes_subnormals &&
         (head_size <= 128 || unit.copies_ahead);
}

// The largest heads leave no registers for it.
constexpr bool RotatesInAttention(MatrixUnit unit, int head_size) {
  return unit.FusesSteps() && head_size <= 128;
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_MATRIX_UNIT_H_
