// The kernels of a delta net.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_RECURRENT_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_RECURRENT_KERNELS_CUH_

#include <cstdint>

#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/recurrent_arguments.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

NYBBLE_DEVICE float Logistic(float x) { return 1 / (1 + expf(-x)); }

template <typename Math>
NYBBLE_DEVICE void StoreElement(const TensorView& view, std::int64_t row, std::int64_t column,
                                float value) {
  Math::Store(view.Address(row, column), view.dtype, value);
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads) GateBySigmoid(const SigmoidGate op) {
  Math::FollowPrevious();
  ForEachIndex(op.y.rows * op.y.columns, [&](std::int64_t index) {
    const std::int64_t row = index / op.y.columns;
    const std::int64_t column = index - row * op.y.columns;
    const float gate = LoadElement<Math>(op.gate, row, column);
    const float x = LoadElement<Math>(op.x, row, column);
    const float earlier = op.accumulate ? LoadElement<Math>(op.y, row, column) : -0.0F;
    StoreElement<Math>(op.y, row, column, earlier + Logistic(gate) * x);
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
  ForEachIndex(batch.sequences, [&](std::int64_t sequence) {
    if (batch.RowsOf(static_cast<int>(sequence)).count == RecurrentRows::kOutOfRange)
      arguments.faults->bad_id = 1;
  });
}

// Neighbours in a row of a state, or in q or k, which one instruction moves.
struct alignas(16) Quartet {
  static constexpr int kSize = 4;
  float values[kSize];
};

// A run of one head's tokens in shared memory. q and k are scaled, and padded with zeros.
struct DeltaTile {
  static constexpr int kTokens = 32;
  static constexpr int kQuartets = GatedDeltaRule::kMaxHeadSize / Quartet::kSize;
  static_assert(kQuartets == kLanes && kBlockStateRows == kLanes && kTokens <= kBlockThreads);

  Quartet q[kTokens][kQuartets];
  Quartet k[kTokens][kQuartets];
  float v[kTokens][kBlockStateRows];  // The block's parts of these two.
  float y[kTokens][kBlockStateRows];
  float decays[kTokens];
  float strengths[kTokens];
};

// The rows of one head's state that a block has, from `first_value` on.
struct DeltaPart {
  std::int64_t head;
  std::int64_t key_column;
  int first_value;
};

// A group of lanes takes a token at a time.
template <typename Math>
NYBBLE_DEVICE void LoadDeltaTile(const GatedDeltaRule& op, const DeltaPart& part, int first_row,
                                 int count, DeltaTile& tile) {
  const auto thread = static_cast<int>(threadIdx.x);
  const int lane = thread % kLanes;
  const int size = op.head_size;
  const auto load = [&](const TensorView& view, int row) {
    Quartet quartet = {};
    if (lane * Quartet::kSize >= size) return quartet;
    NYBBLE_UNROLL
    for (int i = 0; i < Quartet::kSize; ++i)
      quartet.values[i] =
          LoadElement<Math>(view, row, part.key_column + (lane * Quartet::kSize + i));
    return quartet;
  };
  const auto at_length = [&](Quartet quartet, float length) {
    float squares = 0;
    NYBBLE_UNROLL
    for (const float value : quartet.values) squares = fmaf(value, value, squares);
    const float scale = length * rsqrtf(Math::SumAmongLanes(squares) + op.epsilon);
    NYBBLE_UNROLL
    for (float& value : quartet.values) value *= scale;
    return quartet;
  };
  // The last threads do this, since a short tile gives them nothing else.
  if (const int token = kBlockThreads - 1 - thread; token < count) {
    const float a = LoadElement<Math>(op.a, first_row + token, part.head) +
                    LoadElement<Math>(op.a_bias, 0, part.head);
    const float b = LoadElement<Math>(op.b, first_row + token, part.head);
    const float rate = LoadElement<Math>(op.rates, 0, part.head);
    tile.decays[token] = expf(rate * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
    tile.strengths[token] = Logistic(b);
  }
  NYBBLE_ROLLED
  for (int token = thread / kLanes; token < count; token += kBlockThreads / kLanes) {
    const int row = first_row + token;
    const int value = part.first_value + lane;
    const Quartet q = load(op.q, row);
    const Quartet k = load(op.k, row);
    tile.v[token][lane] = value < size ? LoadElement<Math>(op.v, row, part.head * size + value) : 0;
    tile.q[token][lane] = at_length(q, rsqrtf(static_cast<float>(size)));
    tile.k[token][lane] = at_length(k, 1);
  }
}

// A thread's part of one row of a state: every `kStateRowLanes`th quartet.
template <typename Math>
class HeldState {
 public:
  // Calls `visit(quartet, its column)` for those that a head of that size has.
  template <typename Visit>
  NYBBLE_DEVICE void ForEach(int size, const Visit& visit) {
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (Place(i) * Quartet::kSize < size) visit(held_[i], Place(i) * Quartet::kSize);
    }
  }

  // Takes one token in, and returns the row's element of y.
  NYBBLE_DEVICE float Step(const DeltaTile& tile, int token, float v) {
    const float decay = tile.decays[token];
    const float change = tile.strengths[token] * fmaf(-decay, Dot(tile.k[token]), v);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const Quartet k = tile.k[token][Place(i)];
      NYBBLE_UNROLL
      for (int j = 0; j < Quartet::kSize; ++j)
        held_[i].values[j] = fmaf(change, k.values[j], decay * held_[i].values[j]);
    }
    return Dot(tile.q[token]);
  }

 private:
  static constexpr int kHeld = DeltaTile::kQuartets / kStateRowLanes;

  static NYBBLE_DEVICE int Place(int i) {
    return i * kStateRowLanes + static_cast<int>(threadIdx.x) % kStateRowLanes;
  }

  NYBBLE_DEVICE float Dot(const Quartet* other) const {
    float sums[Quartet::kSize] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const Quartet factors = other[Place(i)];
      NYBBLE_UNROLL
      for (int j = 0; j < Quartet::kSize; ++j)
        sums[j] = fmaf(held_[i].values[j], factors.values[j], sums[j]);
    }
    return Math::SumAmongLanes((sums[0] + sums[1]) + (sums[2] + sums[3]), kStateRowLanes);
  }

  Quartet held_[kHeld] = {};
};

// The rows of a state do not depend on each other. A block holds 32 of one head's in registers, and
// takes them through all of one sequence's tokens, a tile at a time.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads)
    ApplyDeltaRule(const RecurrentArguments<GatedDeltaRule> arguments) {
  __shared__ DeltaTile tile;
  Math::FollowPrevious();
  const GatedDeltaRule& op = arguments.op;
  const int size = op.head_size;
  const auto thread = static_cast<int>(threadIdx.x);
  const int own = thread / kStateRowLanes;
  const auto head_parts = static_cast<int>(CeilDiv(size, kBlockStateRows));
  const std::int64_t parts = op.value_heads() * head_parts;
  NYBBLE_ROLLED
  for (std::int64_t index = blockIdx.x; index < arguments.batch.sequences * parts;
       index += gridDim.x) {
    const RecurrentRows rows = arguments.batch.RowsOf(static_cast<int>(index / parts));
    if (rows.count == RecurrentRows::kOutOfRange) arguments.faults->bad_id = 1;
    if (rows.count <= 0) continue;
    const auto within = static_cast<int>(index % parts);
    const int head = within / head_parts;
    const DeltaPart part = {head, op.KeyHeadOf(head) * size, within % head_parts * kBlockStateRows};
    const int held_size = part.first_value + own < size ? size : 0;
    const auto in_state = [&](int state, int column) {
      return reinterpret_cast<Quartet*>(
          static_cast<float*>(op.states.data) + state * op.states.row_stride +
          (part.head * size + part.first_value + own) * size + column);
    };
    HeldState<Math> state;
    state.ForEach(rows.source == kZeroState ? 0 : held_size,
                  [&](Quartet& held, int column) { held = *in_state(rows.source, column); });
    NYBBLE_ROLLED
    for (int left = rows.count; left > 0; left -= DeltaTile::kTokens) {
      const int first_row = rows.first + (rows.count - left);
      const int count = left < DeltaTile::kTokens ? left : DeltaTile::kTokens;
      LoadDeltaTile<Math>(op, part, first_row, count, tile);
      __syncthreads();
      for (int token = 0; token < count; ++token) {
        const float y = state.Step(tile, token, tile.v[token][own]);
        if (thread % kStateRowLanes == 0) tile.y[token][own] = y;
      }
      __syncthreads();
      const int value = part.first_value + thread % kLanes;
      for (int token = thread / kLanes; token < count && value < size;
           token += kBlockThreads / kLanes) {
        StoreElement<Math>(op.y, first_row + token, part.head * size + value,
                           tile.y[token][thread % kLanes]);
      }
    }
    state.ForEach(held_size, [&](const Quartet& held, int column) {
      *in_state(rows.destination, column) = held;
    });
  }
}

template <typename Math>
RecurrentKernels MakeRecurrentKernels() {
  return {.convolve = &ConvolveTokens<Math>,
          .delta_rule = &ApplyDeltaRule<Math>,
          .sigmoid_gate = &GateBySigmoid<Math>};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_RECURRENT_KERNELS_CUH_
