// Multiplies a packed tile of codes by one row of x, two codes to an instruction.
//
// One row would leave AMD's matrix instructions nearly empty, and cost moves between lanes. Here a
// lane keeps the codes that it has. As in `CodeProduct`, only each group's sums meet its scale, and
// its offset meets the sum of its activations.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_DOT_PRODUCT_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_DOT_PRODUCT_CUH_

#include <cstdint>

#include "backends/gpu/matrix/kernels/policy.cuh"
#include "backends/gpu/matrix/kernels/staged_inputs.cuh"
#include "backends/gpu/tile_codes.h"
#include "backends/gpu/tile_groups.h"

namespace nybble::gpu {

template <typename Tiles, typename Math>
class DotProduct {
  using Codes = SliceCodes<Tiles, Math>;
  using Groups = OwnGroups<Tiles, Math>;
  // Of x, in each lane.
  static constexpr int kPairs = Tiles::kDepth / Octet::kSize;
  static constexpr int kGroupPairs = Groups::kValues / Octet::kSize;
  static constexpr int kSlicePairs = kSliceDepth / Octet::kSize;

 public:
  static constexpr bool kTakesRange = !Tiles::kHasF16Range;
  using Sums = LaneSums<1>;

  NYBBLE_DEVICE DotProduct(const StagedRows& rows, float* /*scales*/) {
    const auto* octets = reinterpret_cast<const Vector*>(rows.first);
    NYBBLE_UNROLL
    for (int i = 0; i < kPairs; ++i) inputs_[i] = octets[i].words[lane_ % 4];
    NYBBLE_UNROLL
    for (int own = 0; own < Groups::kCount && Groups::kHasOffset; ++own) {
      const Vector* group = octets + Groups::Group(lane_ % 4, own) * kGroupPairs;
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kGroupPairs; ++i)
        input_sums_[own] = Math::AddDot(group[i / 4].words[i % 4], Twice(0x3C00), input_sums_[own]);
    }
  }

  NYBBLE_DEVICE Sums Multiply(const PackedMatrix& matrix, const std::uint8_t* tile,
                              float range) const {
    const Groups groups(matrix, tile + Tiles::kScalesAt, lane_, range);
    Sums sums = {};
    NYBBLE_UNROLL
    for (int slice = 0; slice < Tiles::kSlices; ++slice) {
      Codes codes;
      codes.Load(tile, lane_, slice);
      NYBBLE_UNROLL
      for (int first = 0; first < kSlicePairs; first += kGroupPairs) {
        const int group = (slice * kSlicePairs + first) / kGroupPairs;
        float parts[2] = {};
        NYBBLE_UNROLL
        for (int octet = first; octet < first + kGroupPairs; octet += 2) {
          const StepPairs step = codes.Centred(octet / 2);
          NYBBLE_UNROLL
          for (int i = 0; i < 4; ++i) {
            parts[i % 2] = Math::AddDot(step.pairs[i], inputs_[slice * kSlicePairs + octet + i / 2],
                                        parts[i % 2]);
          }
        }
        NYBBLE_UNROLL
        for (int row = 0; row < 2; ++row) {
          const float scale = Math::FromQuadLane(groups.affines[Groups::OwnOf(group)][row].scale,
                                                 Groups::OwnerOf(group));
          sums.values[row] = fmaf(scale, parts[row], sums.values[row]);
        }
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * Groups::kCount && Groups::kHasOffset; ++i) {
      sums.values[i % 2] = fmaf(Groups::CentredOffset(groups.affines[i / 2][i % 2]),
                                input_sums_[i / 2], sums.values[i % 2]);
    }
    return sums;
  }

 private:
  const int lane_ = LaneIndex();
  std::uint32_t inputs_[kPairs];
  float input_sums_[Groups::kCount] = {};
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_DOT_PRODUCT_CUH_
