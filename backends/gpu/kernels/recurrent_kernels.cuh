// The kernels of a delta net.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_RECURRENT_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_RECURRENT_KERNELS_CUH_

#include <cstdint>

#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/delta_rule.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/recurrent_arguments.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

template <typename Math>
NYBBLE_DEVICE void StoreElement(const TensorView& view, std::int64_t row, std::int64_t column,
                                float value) {
  Math::Store(view.Address(row, column), view.dtype, value);
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads) GateBySigmoid(const SigmoidGate op) {
  Math::FollowPrevious();
  ForEachOctet(op.y, [&](std::int64_t row, std::int64_t column) {
    const OctetLoad<Math> x(op.x, row, column);
    Octet gated;
    if (op.gate.column_stride == 0) {
      const float share = Logistic<Math>(LoadElement<Math>(op.gate, row, 0));
      gated = x.Get();
      ScaleEach(gated, share);
    } else {
      gated = LoadOctet<Math>(op.gate, row, column);
      NYBBLE_UNROLL
      for (float& gate : gated.values) gate = Logistic<Math>(gate);
      MultiplyEach(gated, x.Get());
    }
    if (op.accumulate) AddEach(gated, LoadOctet<Math>(op.y, row, column));
    StoreOctet<Math>(op.y, row, column, gated);
  });
}

template <typename Recurrence>
NYBBLE_DEVICE void ReportBadSequences(const RecurrentArguments<Recurrence>& arguments) {
  ForEachIndex(arguments.batch.sequences, [&](std::int64_t sequence) {
    if (arguments.batch.RowsOf(static_cast<int>(sequence)).count == RecurrentRows::kOutOfRange)
      arguments.faults->bad_id = 1;
  });
}

// A thread computes one element. But that of a sequence's first token computes all that read the
// state, and then replaces the state, so no other thread touches it.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads)
    ConvolveTokens(const RecurrentArguments<CausalConvolution> arguments) {
  Math::FollowPrevious();
  const CausalConvolution& op = arguments.op;
  const RecurrentBatch& batch = arguments.batch;
  const int kept = static_cast<int>(op.weights.rows) - 1;
  const std::int64_t columns = op.y.columns;
  ForEachIndex(batch.rows * columns, [&](std::int64_t index) {
    const auto row = static_cast<int>(index / columns);
    const std::int64_t column = index - row * columns;
    const RecurrentRows rows = batch.RowsAround(row);
    const int own = row - rows.first;
    if (own < 0 || own >= rows.count || (own != 0 && own < kept)) return;
    const auto in_state = [&](int state, int place) {
      return static_cast<float*>(op.states.Address(state, place * columns + column));
    };
    const auto input = [&](int token) {
      if (token >= 0) return LoadElement<Math>(op.x, rows.first + token, column);
      return rows.source == kZeroState ? 0.0F : *in_state(rows.source, kept + token);
    };
    const int end = own == 0 ? min(kept, rows.count) : own + 1;
    NYBBLE_ROLLED
    for (int token = own; token < end; ++token) {
      float sum = 0;
      for (int tap = 0; tap <= kept; ++tap)
        sum = fmaf(LoadElement<Math>(op.weights, tap, column), input(token - kept + tap), sum);
      StoreElement<Math>(op.y, rows.first + token, column, Activate<Math>(op.activation, sum));
    }
    // The oldest goes first, so that a state can move along within its own row.
    for (int place = 0; own == 0 && place < kept; ++place)
      *in_state(rows.destination, place) = input(rows.count - kept + place);
  });
  ReportBadSequences(arguments);
}

// The tokens from `first` on, at 8 columns. Only the first run reads the state, and it replaces it.
template <typename Math>
NYBBLE_DEVICE void ConvolveRun(const CausalConvolution& op, const RecurrentRows& rows, int first,
                               int column) {
  constexpr int kKept = kUsualTaps - 1;
  static_assert(kConvolvedRun >= kKept);
  const auto in_state = [&](int state, int place) {
    return VectorAddress(op.states, state, place * static_cast<int>(op.y.columns) + column);
  };
  const auto type_of = [&](int token) { return token >= 0 ? op.x.dtype : DType::kF32; };
  const auto load = [&](int token) {
    StoredOctet stored = {};
    if (token < rows.count && (token >= 0 || rows.source != kZeroState)) {
      stored.Load(token >= 0 ? VectorAddress(op.x, rows.first + token, column)
                             : in_state(rows.source, kKept + token),
                  type_of(token));
    }
    return stored;
  };
  StoredOctet inputs[kKept + kConvolvedRun];
  StoredOctet last[kKept] = {};
  StoredOctet weights[kUsualTaps] = {};
  NYBBLE_UNROLL
  for (int i = 0; i < kKept + kConvolvedRun; ++i) inputs[i] = load(first - kKept + i);
  NYBBLE_UNROLL
  for (int tap = 0; tap < kUsualTaps; ++tap)
    weights[tap].Load(VectorAddress(op.weights, tap, column), op.weights.dtype);
  Octet widened[kUsualTaps];
  NYBBLE_UNROLL
  for (int tap = 0; tap < kUsualTaps; ++tap)
    widened[tap] = Widen<Math>(weights[tap], op.weights.dtype);
  Octet sums[kConvolvedRun] = {};
  NYBBLE_UNROLL
  for (int i = 0; i < kKept + kConvolvedRun; ++i) {
    const Octet input = Widen<Math>(inputs[i], type_of(first - kKept + i));
    NYBBLE_UNROLL
    for (int tap = 0; tap < kUsualTaps; ++tap) {
      if (i < tap || i - tap >= kConvolvedRun) continue;
      const Octet& weight = widened[tap];
      NYBBLE_UNROLL
      for (int j = 0; j < Octet::kSize; ++j)
        sums[i - tap].values[j] = fmaf(weight.values[j], input.values[j], sums[i - tap].values[j]);
    }
  }
  NYBBLE_UNROLL
  for (int place = 0; place < kKept; ++place) {
    if (first == 0) last[place] = load(rows.count - kKept + place);
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kConvolvedRun; ++i) {
    if (first + i >= rows.count) break;
    ActivateEach<Math>(op.activation, sums[i]);
    StoreVectors<Math>(VectorAddress(op.y, rows.first + first + i, column), op.y.dtype, sums[i]);
  }
  NYBBLE_UNROLL
  for (int place = 0; place < kKept && first == 0; ++place) {
    StoreVectors<Math>(in_state(rows.destination, place), DType::kF32,
                       Widen<Math>(last[place], type_of(rows.count - kKept + place)));
  }
}

// The same bits, for the usual taps and whole vectors. A sequence's runs are numbered from
// offset / run + sequence, which needs no sum over the sequences, and leaves some numbers unused.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 2)
    ConvolveRuns(const RecurrentArguments<CausalConvolution> arguments) {
  Math::FollowPrevious();
  const RecurrentBatch& batch = arguments.batch;
  const RaggedBatch ragged = {.offsets = batch.offsets, .sequences = batch.sequences};
  const std::int64_t octets = arguments.op.y.columns / Octet::kSize;
  const auto first_run = [](int sequence, int offset) {
    return std::int64_t{offset / kConvolvedRun} + sequence;
  };
  ForEachIndex(ConvolvedRuns(batch) * octets, [&](std::int64_t index) {
    const std::int64_t run = index / octets;
    const int sequence =
        ragged.LastWhere([&](int each, int offset) { return first_run(each, offset) <= run; });
    const RecurrentRows rows = batch.RowsOf(sequence);
    const std::int64_t first = (run - first_run(sequence, rows.first)) * kConvolvedRun;
    if (first < 0 || first >= rows.count) return;
    ConvolveRun<Math>(arguments.op, rows, static_cast<int>(first),
                      static_cast<int>(index - run * octets) * Octet::kSize);
  });
  ReportBadSequences(arguments);
}

template <typename Math>
RecurrentKernels MakeRecurrentKernels() {
  return {.convolve = &ConvolveTokens<Math>,
          .convolve_runs = &ConvolveRuns<Math>,
          .delta_rule = &ApplyDeltaRule<Math, false, false>,
          .delta_rule_whole = &ApplyDeltaRule<Math, true, false>,
          .delta_rule_long = &ApplyDeltaRule<Math, true, true>,
          .sigmoid_gate = &GateBySigmoid<Math>};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_RECURRENT_KERNELS_CUH_
