// The operations that work through rows of floats a slab at a time, in f32. A slab is read in full
// before it is written, so an output may be the identical view of an input.

#ifndef NYBBLE_BACKENDS_CPU_ELEMENTWISE_H_
#define NYBBLE_BACKENDS_CPU_ELEMENTWISE_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels.h"
#include "backends/cpu/thread_pool.h"
#include "base/arithmetic.h"
#include "nybble/operations.h"

namespace nybble::cpu {

// Calls `visit(row, first_column, count)`, on any thread, for pieces of rows that cover the view.
template <typename Visitor>
void ForEachPiece(ThreadPool& threads, const TensorView& view, const Visitor& visit) {
  constexpr std::int64_t kTaskValues = 1 << 14;
  const std::int64_t row_pieces = CeilDiv(view.columns, kTaskValues);
  const std::int64_t task_rows = std::max<std::int64_t>(1, kTaskValues / view.columns);
  threads.ForEach(CeilDiv(view.rows, task_rows) * row_pieces, kTaskValues * SizeOf(view.dtype),
                  [&](std::int64_t task) {
                    const std::int64_t first_row = task / row_pieces * task_rows;
                    const std::int64_t first = task % row_pieces * kTaskValues;
                    const std::int64_t end = std::min(view.rows, first_row + task_rows);
                    for (std::int64_t row = first_row; row < end; ++row) {
                      visit(row, first, std::min(kTaskValues, view.columns - first));
                    }
                  });
}

// 1 / sqrt(mean(x^2) + epsilon), over one row.
float InverseRms(const Kernels& kernels, const TensorView& x, std::int64_t row, float epsilon);

void Compute(const RmsNorm& op, const Kernels& kernels, ThreadPool& threads);
void Compute(const GatedActivation& op, const Kernels& kernels, ThreadPool& threads);
void Compute(const ClampedGate& op, const Kernels& kernels, ThreadPool& threads);
void Compute(const SigmoidGate& op, const Kernels& kernels, ThreadPool& threads);
void Compute(const Add& op, const Kernels& kernels, ThreadPool& threads);
void Compute(const Combine& op, const Kernels& kernels, ThreadPool& threads);
void Compute(const ArgMax& op, const Kernels& kernels, ThreadPool& threads);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_ELEMENTWISE_H_
