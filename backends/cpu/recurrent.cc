// The operations that carry a state from token to token. A task takes all of one sequence's tokens,
// for one slab of columns or one head.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "backend/recurrent_batch.h"
#include "backends/cpu/execute.h"
#include "backends/cpu/views.h"
#include "base/arithmetic.h"

namespace nybble::cpu {
namespace {

// Calls `task(rows, part)` for each part of each sequence. Returns false if it skipped one.
template <typename Task>
bool ForEachPart(const RecurrentBatch& batch, std::int64_t parts, std::int64_t token_bytes,
                 ThreadPool& threads, const Task& task) {
  threads.ForEach(batch.sequences * parts, CeilDiv(batch.rows, batch.sequences) * token_bytes,
                  [&](std::int64_t index) {
                    // Each thread's share has some of every sequence, since their lengths differ
                    // widely.
                    const RecurrentRows rows =
                        batch.RowsOf(static_cast<int>(index % batch.sequences));
                    if (rows.count > 0) task(rows, index / batch.sequences);
                  });
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    if (batch.RowsOf(sequence).count == RecurrentRows::kOutOfRange) return false;
  }
  return true;
}

void ConvolveSlab(const CausalConvolution& op, const Kernels& kernels, const RecurrentRows& rows,
                  std::int64_t first) {
  const int count = SlabColumns(op.y.columns, first);
  const std::int64_t kept = op.weights.rows - 1;
  FloatSlab input;
  FloatSlab weights;
  const std::span inputs(input.values, count);
  // Tokens before the first are in the state.
  const auto read = [&](std::int64_t token) {
    if (token >= 0) return ReadRow(kernels, op.x, rows.first + token, first, inputs);
    if (rows.source == kZeroState) return void(std::ranges::fill(inputs, 0));
    ReadRow(kernels, op.states, rows.source, (kept + token) * op.y.columns + first, inputs);
  };
  for (std::int64_t token = 0; token < rows.count; ++token) {
    FloatSlab sums = {};
    for (std::int64_t tap = 0; tap <= kept; ++tap) {
      read(token - kept + tap);
      ReadRow(kernels, op.weights, tap, first, std::span(weights.values, count));
      kernels.multiply(input.values, 1, weights.values, count);
      kernels.add(sums.values, 1, input.values, count);
    }
    kernels.activate(op.activation, sums.values, static_cast<int>(RoundUp(count, kPanelRows)));
    WriteRow(kernels, op.y, rows.first + token, first, std::span(sums.values, count));
  }
  // The oldest goes first, so that a state can move along within its own row.
  for (std::int64_t place = 0; place < kept; ++place) {
    read(rows.count - kept + place);
    WriteRow(kernels, op.states, rows.destination, place * op.y.columns + first, inputs);
  }
}

void RunHead(const GatedDeltaRule& op, const Kernels& kernels, const RecurrentRows& rows,
             std::int64_t head) {
  static_assert(GatedDeltaRule::kMaxHeadSize <= kSlabValues);
  const int size = op.head_size;
  const auto state_in = [&](int row) {
    return static_cast<float*>(op.states.Address(row, head * size * size));
  };
  float* const state = state_in(rows.destination);
  const float* before = rows.source == kZeroState ? state : state_in(rows.source);
  if (rows.source == kZeroState) std::fill_n(state, size * size, 0);
  const std::int64_t key_column = op.KeyHeadOf(head) * size;
  FloatSlab q;
  FloatSlab k;
  FloatSlab v;
  FloatSlab y;
  for (int row = rows.first; row < rows.first + rows.count; ++row, before = state) {
    const auto read_at_length = [&](const TensorView& view, float length, FloatSlab& to) {
      const std::span values(to.values, size);
      ReadRow(kernels, view, row, key_column, values);
      const float scale = length / std::sqrt(kernels.sum_squares(to.values, size) + op.epsilon);
      for (float& value : values) value *= scale;
    };
    read_at_length(op.q, 1 / std::sqrt(static_cast<float>(size)), q);
    read_at_length(op.k, 1, k);
    ReadRow(kernels, op.v, row, head * size, std::span(v.values, size));
    const float a = FloatAt(op.a, row, head) + FloatAt(op.a_bias, 0, head);
    const float softplus = std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a)));
    const DeltaToken token = {.q = q.values,
                              .k = k.values,
                              .v = v.values,
                              .decay = std::exp(FloatAt(op.rates, 0, head) * softplus),
                              .strength = 1 / (1 + std::exp(-FloatAt(op.b, row, head)))};
    kernels.apply_delta_rule(token, size, before, state, y.values);
    WriteRow(kernels, op.y, row, head * size, std::span(y.values, size));
  }
}

}  // namespace

bool Recur(const CausalConvolution& op, const Kernels& kernels, ThreadPool& threads) {
  return ForEachPart(RecurrentBatch::Of(op), CeilDiv(op.y.columns, kSlabValues),
                     2 * op.weights.rows * kSlabValues * SizeOf(DType::kF32), threads,
                     [&](const RecurrentRows& rows, std::int64_t slab) {
                       ConvolveSlab(op, kernels, rows, slab * kSlabValues);
                     });
}

bool Recur(const GatedDeltaRule& op, const Kernels& kernels, ThreadPool& threads) {
  return ForEachPart(
      RecurrentBatch::Of(op), op.value_heads(),
      std::int64_t{op.head_size} * op.head_size * SizeOf(DType::kF32), threads,
      [&](const RecurrentRows& rows, std::int64_t head) { RunHead(op, kernels, rows, head); });
}

}  // namespace nybble::cpu
