// The delta rule and its gate.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_RECURRENT_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_RECURRENT_H_

#include <cstddef>

#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/simd.h"

namespace nybble::cpu::NYBBLE_ISA {

NYBBLE_KERNEL inline void SigmoidRow(float* values, int count) {
  for (std::ptrdiff_t i = 0; i < count; i += kLanes)
    Store(Sigmoid(Load<F32>(values + i)), values + i);
}

// Rows of the state are independent. Taking several at once hides the latency of their sums.
NYBBLE_KERNEL inline void ApplyDeltaRule(const DeltaToken& token, int size, const float* from,
                                         float* to, float* y) {
  constexpr int kRows = 4;
  const auto sum_of = [](F32 parts) {
    return Reduce(parts, [](F32 a, F32 b) { return a + b; }, kEveryLane);
  };
  const auto [q, k, v, decay, strength] = token;
  const std::ptrdiff_t whole = size - size % kLanes;
  for (std::ptrdiff_t first = 0; first < size; first += kRows) {
    const auto at = [&](int row, std::ptrdiff_t i) { return (first + row) * size + i; };
    F32 sums[kRows] = {};
    for (std::ptrdiff_t i = 0; i < whole; i += kLanes) {
      NYBBLE_UNROLL
      for (int row = 0; row < kRows; ++row)
        sums[row] = MulAdd(Load<F32>(from + at(row, i)), Load<F32>(k + i), sums[row]);
    }
    float changes[kRows];
    NYBBLE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      float recalled = sum_of(sums[row]);
      for (std::ptrdiff_t i = whole; i < size; ++i) recalled += from[at(row, i)] * k[i];
      changes[row] = strength * (v[first + row] - decay * recalled);
      sums[row] = F32{};
    }
    for (std::ptrdiff_t i = 0; i < whole; i += kLanes) {
      NYBBLE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const F32 state =
            MulAdd(Splat(changes[row]), Load<F32>(k + i), Load<F32>(from + at(row, i)) * decay);
        Store(state, to + at(row, i));
        sums[row] = MulAdd(state, Load<F32>(q + i), sums[row]);
      }
    }
    NYBBLE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      float result = sum_of(sums[row]);
      for (std::ptrdiff_t i = whole; i < size; ++i) {
        to[at(row, i)] = changes[row] * k[i] + from[at(row, i)] * decay;
        result += to[at(row, i)] * q[i];
      }
      y[first + row] = result;
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_RECURRENT_H_
