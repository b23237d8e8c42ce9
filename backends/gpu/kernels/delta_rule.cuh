// The gated delta rule, a token at a time, so that no bit depends on where a sequence is cut.
//
// The rows of a state do not depend on each other. A block holds 32 of one head's in registers, and
// takes them through all of one sequence's tokens, a tile at a time. The next tile's inputs are on
// their way meanwhile.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_DELTA_RULE_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_DELTA_RULE_CUH_

#include <cstdint>

#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/recurrent_arguments.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

// Neighbours in a row of a state, or in q or k, which one instruction moves.
struct alignas(16) Quartet {
  static constexpr int kSize = 4;
  float values[kSize];
};

// A run of one head's tokens in shared memory. q and k are scaled, and padded with zeros.
struct DeltaTile {
  static constexpr int kTokens = 16;
  static constexpr int kQuartets = GatedDeltaRule::kMaxHeadSize / Quartet::kSize;
  struct alignas(8) Gates {
    float decay;
    float strength;
  };

  Quartet q[kTokens][kQuartets];
  Quartet k[kTokens][kQuartets];
  float v[kTokens][kBlockStateRows];  // The block's parts of these two.
  float y[kTokens][kBlockStateRows];
  Gates gates[kTokens];
};

// A block's job: one sequence, and the rows of one head's state from `first_value` on.
struct DeltaJob {
  RecurrentRows rows;
  int head;
  int key_head;
  int first_value;

  NYBBLE_DEVICE int tiles() const { return (rows.count - 1) / DeltaTile::kTokens + 1; }
  NYBBLE_DEVICE int FirstRowOf(int tile) const { return rows.first + tile * DeltaTile::kTokens; }
  NYBBLE_DEVICE int TokensOf(int tile) const {
    const int left = rows.count - tile * DeltaTile::kTokens;
    return left < DeltaTile::kTokens ? left : DeltaTile::kTokens;
  }
};

// A thread's share of moving tiles. `kIsWhole` says that q, k, v and y are whole vectors.
template <typename Math, bool kIsWhole>
class DeltaMover {
 public:
  NYBBLE_DEVICE DeltaMover(const GatedDeltaRule& op, const DeltaJob& job) : op_(op), job_(job) {
    if (gate_token_ >= DeltaTile::kTokens) return;
    a_bias_.Load(op.a_bias.Address(0, job.head), op.a_bias.dtype);
    rate_.Load(op.rates.Address(0, job.head), op.rates.dtype);
  }

  NYBBLE_DEVICE void StartLoading(int index) {
    const int first_row = job_.FirstRowOf(index);
    const int count = job_.TokensOf(index);
    NYBBLE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      loaded_vectors_[turn] = Start(vectors_, first_row + TokenIn(turn), job_.key_head,
                                    vector_column_, TokenIn(turn) < count);
    }
    loaded_values_ =
        Start(op_.v, first_row + value_token_, job_.head, value_column_, value_token_ < count);
    if (gate_token_ >= count) return;
    a_.Load(op_.a.Address(first_row + gate_token_, job_.head), op_.a.dtype);
    b_.Load(op_.b.Address(first_row + gate_token_, job_.head), op_.b.dtype);
  }

  NYBBLE_DEVICE void FinishLoading(DeltaTile& tile) const {
    Octet octets[kTurns];
    NYBBLE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) octets[turn] = Get(vectors_, loaded_vectors_[turn]);
    NYBBLE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const float squares = Math::SumAmongLanes(SumOfSquares(octets[turn]), kLanes / 2);
      ScaleEach(octets[turn], length_ * rsqrtf(squares + op_.epsilon));
      StoreVectors<Math>(
          &(has_keys_ ? tile.k : tile.q)[TokenIn(turn)][vector_column_ / Quartet::kSize],
          DType::kF32, octets[turn]);
    }
    if (value_token_ < DeltaTile::kTokens) {
      StoreVectors<Math>(&tile.v[value_token_][own_value_], DType::kF32,
                         Get(op_.v, loaded_values_));
    }
    if (gate_token_ >= DeltaTile::kTokens) return;
    const float a = a_.Widen<Math>(op_.a.dtype) + a_bias_.Widen<Math>(op_.a_bias.dtype);
    const float softplus = fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
    tile.gates[gate_token_] = {expf(rate_.Widen<Math>(op_.rates.dtype) * softplus),
                               Logistic<Math>(b_.Widen<Math>(op_.b.dtype))};
  }

  NYBBLE_DEVICE void Store(int index, const DeltaTile& tile) const {
    if (value_token_ >= job_.TokensOf(index) || value_column_ >= op_.head_size) return;
    const int row = job_.FirstRowOf(index) + value_token_;
    const Octet y = LoadVectors<Math>(&tile.y[value_token_][own_value_], DType::kF32);
    if constexpr (kIsWhole) {
      StoreVectors<Math>(VectorAddress(op_.y, row, job_.head * op_.head_size + value_column_),
                         op_.y.dtype, y);
    } else {
      StoreOctet<Math>(op_.y, row, std::int64_t{job_.head} * op_.head_size + value_column_, y);
    }
  }

 private:
  static constexpr int kGroups = kBlockThreads / kLanes;
  static constexpr int kTurns = DeltaTile::kTokens / kGroups;
  static constexpr int kValueOctets = kBlockStateRows / Octet::kSize;
  static_assert(DeltaTile::kQuartets == kLanes);

  NYBBLE_DEVICE int TokenIn(int turn) const { return turn * kGroups + thread_ / kLanes; }

  // What does not exist is zero.
  NYBBLE_DEVICE StoredOctet Start(const TensorView& view, int row, int head, int column,
                                  bool has_row) const {
    StoredOctet stored = {};
    if (!has_row || column >= op_.head_size) return stored;
    if constexpr (kIsWhole) {
      stored.Load(VectorAddress(view, row, head * op_.head_size + column), view.dtype);
    } else {
      StoreVectors<Math>(&stored, DType::kF32,
                         LoadOctet<Math>(view, row, std::int64_t{head} * op_.head_size + column));
    }
    return stored;
  }
  static NYBBLE_DEVICE Octet Get(const TensorView& view, const StoredOctet& stored) {
    return Widen<Math>(stored, kIsWhole ? view.dtype : DType::kF32);
  }

  const GatedDeltaRule& op_;
  const DeltaJob job_;
  const int thread_ = static_cast<int>(threadIdx.x);
  // A group of lanes takes a token at a time, half of them its q and half its k.
  const bool has_keys_ = thread_ % kLanes >= kLanes / 2;
  const TensorView& vectors_ = has_keys_ ? op_.k : op_.q;
  const int vector_column_ = thread_ % (kLanes / 2) * Octet::kSize;
  const float length_ = has_keys_ ? 1 : rsqrtf(static_cast<float>(op_.head_size));
  // Each of the first threads takes an octet of v and of y, and each of the last a token's gates.
  const int value_token_ = thread_ / kValueOctets;
  const int own_value_ = thread_ % kValueOctets * Octet::kSize;
  const int value_column_ = job_.first_value + own_value_;
  const int gate_token_ = kBlockThreads - 1 - thread_;

  StoredOctet loaded_vectors_[kTurns];
  StoredOctet loaded_values_;
  StoredValue a_, b_, a_bias_, rate_;
};

// A thread's share of the state: every eighth quartet of one row. Neighbouring lanes have the same
// columns, so that shared memory serves them together.
template <typename Math, int kAtOnce>
class DeltaState {
 public:
  NYBBLE_DEVICE DeltaState(const GatedDeltaRule& op, const DeltaJob& job) : op_(op), job_(job) {
    ForEachIn(job.rows.source, [](Quartet& held, const Quartet& stored) { held = stored; });
  }

  NYBBLE_DEVICE void Store() {
    ForEachIn(job_.rows.destination, [](const Quartet& held, Quartet& stored) { stored = held; });
  }

  // The sums for y are left until several tokens have them, since no token waits for those.
  NYBBLE_DEVICE void TakeIn(DeltaTile& tile, int count) {
    int token = 0;
    NYBBLE_ROLLED
    for (; token + kAtOnce <= count; token += kAtOnce) TakeIn<kAtOnce>(tile, token);
    NYBBLE_ROLLED
    for (; token < count; ++token) TakeIn<1>(tile, token);
  }

 private:
  static constexpr int kRowLanes = kBlockThreads / kBlockStateRows;
  static constexpr int kApart = kLanes / kRowLanes;  // Of the lanes that share a row.
  static constexpr int kHeld = DeltaTile::kQuartets / kRowLanes;
  using Quartets = Quartet[kHeld];

  template <int kTokens>
  NYBBLE_DEVICE void TakeIn(DeltaTile& tile, int first) {
    float y[kTokens];
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      Step(tile, first + i);
      Quartets q;
      LoadOwn(tile.q[first + i], q);
      y[i] = Dot(held_, q);
    }
    SumAlongRow(y);
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      if (in_row_ == 0) tile.y[first + i][row_] = y[i];
    }
  }

  NYBBLE_DEVICE void Step(const DeltaTile& tile, int token) {
    const DeltaTile::Gates gates = tile.gates[token];
    Quartets k;
    LoadOwn(tile.k[token], k);
    float recalled[] = {Dot(held_, k)};
    SumAlongRow(recalled);
    const float change = gates.strength * fmaf(-gates.decay, recalled[0], tile.v[token][row_]);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld * Quartet::kSize; ++i) {
      float& held = held_[i / 4].values[i % 4];
      held = fmaf(change, k[i / 4].values[i % 4], gates.decay * held);
    }
  }

  NYBBLE_DEVICE int Place(int i) const { return i * kRowLanes + in_row_; }

  NYBBLE_DEVICE void LoadOwn(const Quartet* all, Quartets& own) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) own[i] = all[Place(i)];
  }

  static NYBBLE_DEVICE float Dot(const Quartets& a, const Quartets& b) {
    float sums[2] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld * Quartet::kSize; ++i)
      sums[i % 2] = fmaf(a[i / 4].values[i % 4], b[i / 4].values[i % 4], sums[i % 2]);
    return sums[0] + sums[1];
  }

  template <int kCount>
  static NYBBLE_DEVICE void SumAlongRow(float (&parts)[kCount]) {
    NYBBLE_UNROLL
    for (int apart = kApart; apart < kLanes; apart *= 2) {
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) parts[i] += Math::FromLaneApart(parts[i], apart);
    }
  }

  // Calls `visit(held, stored)` for the quartets that such a head has.
  template <typename Visit>
  NYBBLE_DEVICE void ForEachIn(int state, const Visit& visit) {
    const int size = op_.head_size;
    const int row = job_.first_value + row_;
    if (state == kZeroState || row >= size) return;
    float* const stored = static_cast<float*>(op_.states.data) + state * op_.states.row_stride +
                          (std::int64_t{job_.head} * size + row) * size;
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int column = Place(i) * Quartet::kSize;
      if (column < size) visit(held_[i], *reinterpret_cast<Quartet*>(stored + column));
    }
  }

  const GatedDeltaRule& op_;
  const DeltaJob job_;
  const int in_row_ = static_cast<int>(threadIdx.x % kLanes / kApart);
  const int row_ = static_cast<int>(threadIdx.x / kLanes * kApart + threadIdx.x % kApart);
  Quartets held_ = {};
};

// A batch of single tokens is bound by moving its states, and so needs many blocks at once. One
// that `kIsLong` spends the registers on overlapping its tokens instead. All give the same bits.
template <typename Math, bool kIsWhole, bool kIsLong>
__global__ void __launch_bounds__(kBlockThreads,
                                  Math::kSharesMoreThan64KiB ? 2 + int{kIsWhole && !kIsLong} : 1)
    ApplyDeltaRule(const NYBBLE_GRID_CONSTANT DeltaArguments arguments) {
  __shared__ DeltaTile tiles[2];
  const GatedDeltaRule& op = arguments.op;
  const auto head_parts = static_cast<int>(CeilDiv(op.head_size, kBlockStateRows));
  const std::int64_t parts = op.value_heads() * head_parts;
  const std::int64_t index = arguments.first_job + blockIdx.x;
  const auto sequence = static_cast<int>(index / parts);
  const auto within = static_cast<int>(index - sequence * parts);
  const int head = within / head_parts;
  const int key_head = Math::Uniform(static_cast<int>(op.KeyHeadOf(head)));
  Math::FollowPrevious();
  DeltaJob job = {arguments.batch.RowsOf(sequence), head, key_head,
                  within % head_parts * kBlockStateRows};
  job.rows.count = Math::Uniform(job.rows.count);
  if (job.rows.count == RecurrentRows::kOutOfRange) arguments.faults->bad_id = 1;
  if (job.rows.count <= 0) return;
  DeltaState<Math, kIsLong ? 4 : 1> state(op, job);
  DeltaMover<Math, kIsWhole> mover(op, job);
  if (kIsLong) mover.StartLoading(0);
  NYBBLE_ROLLED
  for (int tile = 0; tile < job.tiles(); ++tile) {
    if (!kIsLong) mover.StartLoading(tile);
    mover.FinishLoading(tiles[tile % 2]);
    if (kIsLong && tile + 1 < job.tiles()) mover.StartLoading(tile + 1);
    __syncthreads();
    if (tile > 0) mover.Store(tile - 1, tiles[1 - tile % 2]);
    state.TakeIn(tiles[tile % 2], job.TokensOf(tile));
  }
  state.Store();
  __syncthreads();
  mover.Store(job.tiles() - 1, tiles[(job.tiles() - 1) % 2]);
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_DELTA_RULE_CUH_
