// One head's query and weights, as the tensor cores take them.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ATTENTION_OPERANDS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ATTENTION_OPERANDS_CUH_

#include <cstdint>
#include <utility>

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/matrix/kernels/copies.cuh"

namespace nybble::gpu {

// A score does not depend on the order of a head's columns, so for queries and keys each of four
// lanes takes 8 neighbours in every run of 32, with one load.
inline constexpr int kRunColumns = 32;
NYBBLE_DEVICE int ColumnInRun(int run) {
  return run * kRunColumns + static_cast<int>(threadIdx.x % 4) * Octet::kSize;
}

// Weights become halves, so the largest is 2^14, which leaves the most room below it. The factor is
// in their total too, and cancels.
inline constexpr float kLargestWeight = 0x1p14F;
NYBBLE_DEVICE float WeightOf(float score, float largest) { return exp2f(score - largest + 14); }

template <typename Math, int kRuns>
struct HeadQuery {
  // All 32 lanes call it. A query that does not exist is zero.
  NYBBLE_DEVICE HeadQuery(const AttentionArguments& arguments, int token, int head, bool exists) {
    Octet octets[kRuns];
    Load(arguments, token, head, exists, octets, std::make_integer_sequence<int, kRuns>());
    float magnitude = 0;
    NYBBLE_UNROLL
    for (const Octet& octet : octets) magnitude = fmaxf(magnitude, LargestMagnitude(octet));
    const RangeScale range = RangeScale::For(Math::LargestAmongLanes(MagnitudeBits(magnitude), 4));
    scale = arguments.scale * range.inverse;
    NYBBLE_UNROLL
    for (int run = 0; run < kRuns; ++run) runs[run] = ToHalves<Math>(octets[run], range.forward);
  }

  // The same from aligned halves, which need no scaling. There are `size` of them.
  NYBBLE_DEVICE HeadQuery(const AttentionArguments& arguments, const void* head, int size)
      : scale(arguments.scale) {
    NYBBLE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      HeldVector vector;
      vector.LoadOrZero(static_cast<const std::uint16_t*>(head) + ColumnInRun(run),
                        ColumnInRun(run) < size);
      runs[run] = {vector.words[0], vector.words[1], vector.words[2], vector.words[3]};
    }
  }

  Vector runs[kRuns];  // Times a power of two that brings them inside f16's range.
  float scale;         // Undoes that, and gives scores as exponents of two.

 private:
  template <int... kRun>
  static NYBBLE_DEVICE void Load(const AttentionArguments& arguments, int token, int head,
                                 bool exists, Octet* octets,
                                 std::integer_sequence<int, kRun...> /*runs*/) {
    const TensorView query = arguments.HeadOf(arguments.q, head);
    const OctetLoad<Math> loads[] = {
        {query, token, exists ? ColumnInRun(kRun) : arguments.head_size}...};
    ((octets[kRun] = loads[kRun].Get()), ...);
  }
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ATTENTION_OPERANDS_CUH_
