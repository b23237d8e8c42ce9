// Rope and ArgMax.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_TOKEN_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_TOKEN_KERNELS_CUH_

#include <cfloat>
#include <cstdint>

#include "backend/rank_key.h"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/prologue.cuh"

namespace nybble::gpu {

// In turns for each position, before its divisor.
NYBBLE_DEVICE double Frequency(const RopeArguments& arguments, int pair) {
  constexpr double kTurnsInRadian = 0.15915494309189535;
  double turns = kTurnsInRadian;
  double factor = arguments.ratio;
  for (int rest = pair; rest != 0; rest >>= 1, factor *= factor) {
    if ((rest & 1) != 0) turns *= factor;
  }
  return turns;
}

// Both include the magnitude.
struct Turn {
  float sine;
  float cosine;
};

// In f32, whole turns would take most of an angle's digits.
template <typename Math>
NYBBLE_DEVICE Turn TurnOf(const RopeArguments& arguments, std::int64_t token, int pair,
                          double frequency) {
  double turns = arguments.positions[token] * frequency;
  if (arguments.divisors.data != nullptr) turns /= LoadElement<Math>(arguments.divisors, 0, pair);
  Turn turn = {};
  sincospif(2 * static_cast<float>(turns - rint(turns)), &turn.sine, &turn.cosine);
  return {turn.sine * arguments.magnitude, turn.cosine * arguments.magnitude};
}

// All 32 lanes call it. Each reads the values that it writes, so y may be x.
template <typename Math>
NYBBLE_DEVICE void RotateHead(const RopeArguments& arguments, std::int64_t token,
                              std::int64_t first) {
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  const bool is_normalized = arguments.norm_weight.data != nullptr;
  float scale = 1;
  if (is_normalized) {
    float squares = 0;
    for (int i = lane; i < arguments.head_size; i += kLanes) {
      const float value = LoadElement<Math>(arguments.x, token, first + i);
      squares = fmaf(value, value, squares);
    }
    scale = InverseRms(Math::SumAmongLanes(squares), arguments.head_size, arguments.epsilon,
                       arguments.faults);
    Math::SyncLanes();
  }
  const auto load = [&](int i) {
    const float value = LoadElement<Math>(arguments.x, token, first + i);
    if (!is_normalized) return value;
    const std::int64_t column = arguments.HeadsShareWeights() ? i : first + i;
    return value * scale * LoadElement<Math>(arguments.norm_weight, 0, column);
  };
  const auto store = [&](int i, float value) {
    Math::Store(arguments.y.Address(token, first + i), arguments.y.dtype, value);
  };
  NYBBLE_ROLLED
  for (int pair = lane; pair < arguments.pairs; pair += kLanes) {
    const int a_at = arguments.is_interleaved ? 2 * pair : pair;
    const int b_at = a_at + (arguments.is_interleaved ? 1 : arguments.pairs);
    const float a = load(a_at);
    const float b = load(b_at);
    const auto [sine, cosine] = TurnOf<Math>(arguments, token, pair, Frequency(arguments, pair));
    store(a_at, a * cosine - b * sine);
    store(b_at, a * sine + b * cosine);
  }
  NYBBLE_ROLLED
  for (int i = 2 * arguments.pairs + lane; i < arguments.head_size; i += kLanes) store(i, load(i));
}

// A group of lanes takes a head.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 2) RotateHeads(const RopeArguments arguments) {
  Math::FollowPrevious();
  const std::int64_t heads = arguments.y.columns / arguments.head_size;
  ForEachIndex(arguments.y.rows * heads * kLanes, [&](std::int64_t i) {
    RotateHead<Math>(arguments, i / kLanes / heads, i / kLanes % heads * arguments.head_size);
  });
}

// The rest of Rope is for whole vectors, where an octet's partners lie in itself or a power of two
// away. A thread takes whole octets, and the heads of one token share a table of turns, by column.

NYBBLE_DEVICE int PairOf(const RopeArguments& arguments, int column) {
  return arguments.is_interleaved ? column / 2 : column & (arguments.pairs - 1);
}

// Its sine has the sign that the column's partner gets.
template <typename Math>
NYBBLE_DEVICE Turn ColumnTurn(const RopeArguments& arguments, int token, int column,
                              double frequency) {
  const bool is_first = arguments.is_interleaved ? column % 2 == 0 : column < arguments.pairs;
  const Turn turn = TurnOf<Math>(arguments, token, PairOf(arguments, column), frequency);
  return {is_first ? -turn.sine : turn.sine, turn.cosine};
}

// All 32 lanes call these two.
template <typename Math>
NYBBLE_DEVICE void NormalizeHead(const RopeArguments& arguments, const Octet& weights,
                                 int head_lanes, Octet& values) {
  if (arguments.norm_weight.data == nullptr) return;
  const float squares = Math::SumAmongLanes(SumOfSquares(values), head_lanes);
  ScaleEach(values, InverseRms(squares, arguments.head_size, arguments.epsilon, arguments.faults));
  MultiplyEach(values, weights);
}
template <typename Math>
NYBBLE_DEVICE void TurnOctet(const RopeArguments& arguments, const Turn* turns, int in_head,
                             Octet& values) {
  Octet partners;
  NYBBLE_UNROLL
  for (int i = 0; i < Octet::kSize; ++i) {
    partners.values[i] =
        arguments.is_interleaved
            ? values.values[i ^ 1]
            : Math::FromLaneApart(values.values[i], arguments.pairs / Octet::kSize);
  }
  if (in_head >= 2 * arguments.pairs) return;
  NYBBLE_UNROLL
  for (int i = 0; i < Octet::kSize; ++i) {
    const Turn turn = turns[in_head + i];
    values.values[i] = values.values[i] * turn.cosine + partners.values[i] * turn.sine;
  }
}

// What one block of `kThreads` does, from its start. `turns` is in shared memory.
template <typename Math, int kThreads, int kMostOctets = 1>
NYBBLE_DEVICE void RotateRunOfHeads(const RopeArguments& arguments, unsigned block, Turn* turns) {
  constexpr int kOwnTurns = CeilDiv(kMaxWholeHeadSize, kThreads);
  const auto thread = static_cast<int>(threadIdx.x);
  double frequencies[kOwnTurns];
  NYBBLE_UNROLL
  for (int i = 0; i < kOwnTurns; ++i)
    frequencies[i] = Frequency(arguments, PairOf(arguments, i * kThreads + thread));
  const auto token = static_cast<int>(block / arguments.token_blocks);
  const int first_run = static_cast<int>(block % arguments.token_blocks) * arguments.own_octets;
  const int head_lanes = 1 << arguments.head_shift;
  const int in_head = (thread & (head_lanes - 1)) * Octet::kSize;
  const auto for_each_octet = [&](const auto& work) {
    NYBBLE_UNROLL
    for (int i = 0; i < kMostOctets; ++i) {
      if (i > 0 && i >= arguments.own_octets) break;
      const int head = ((first_run + i) * kThreads + thread) >> arguments.head_shift;
      const int column = head * arguments.head_size + in_head;
      work(i, column, in_head < arguments.head_size && column < arguments.x.columns);
    }
  };
  Math::FollowPrevious();

  StoredOctet stored[kMostOctets] = {};
  for_each_octet([&](int i, int column, bool exists) {
    if (exists) stored[i].Load(VectorAddress(arguments.x, token, column), arguments.x.dtype);
  });
  NYBBLE_UNROLL
  for (int i = 0; i < kOwnTurns; ++i) {
    const int own = i * kThreads + thread;
    if (own < 2 * arguments.pairs)
      turns[own] = ColumnTurn<Math>(arguments, token, own, frequencies[i]);
  }
  for_each_octet([&](int i, int column, bool exists) {
    Octet values = Widen<Math>(stored[i], arguments.x.dtype);
    if (arguments.norm_weight.data != nullptr) {
      const Octet weights = LoadOctet<Math>(arguments.norm_weight, 0,
                                            arguments.HeadsShareWeights() ? in_head : column);
      NormalizeHead<Math>(arguments, weights, head_lanes, values);
    }
    if (i == 0) __syncthreads();
    TurnOctet<Math>(arguments, turns, in_head, values);
    if (exists)
      StoreVectors<Math>(VectorAddress(arguments.y, token, column), arguments.y.dtype, values);
  });
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 4)
    RotateWholeHeads(const RopeArguments arguments) {
  alignas(16) __shared__ Turn turns[kMaxWholeHeadSize];
  RotateRunOfHeads<Math, kBlockThreads, kMostRopeOctets>(arguments, blockIdx.x, turns);
}

// A block takes a row.
template <typename Math>
__global__ void __launch_bounds__(kArgMaxThreads, 1) FindLargest(const ArgMaxArguments arguments) {
  const auto largest = [](std::uint32_t value) { return Math::LargestAmongLanes(value); };
  const TensorView& x = arguments.x;
  Math::FollowPrevious();
  for (std::int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    float best = NAN;
    std::uint32_t best_column = threadIdx.x * Octet::kSize;
    bool has_nan = false;
    ForEachColumn(x.columns, [&](std::int64_t column) {
      const Octet values = LoadOctet<Math>(x, row, column);
      const auto left = static_cast<int>(x.columns - column);
      NYBBLE_UNROLL
      for (int i = 0; i < Octet::kSize; ++i) {
        const float value = values.values[i];
        has_nan |= isnan(value);
        const bool is_better = !(value <= best) && !isnan(value) && i < left;
        best = is_better ? value : best;
        best_column = is_better ? static_cast<std::uint32_t>(column) + i : best_column;
      }
    });
    const std::uint32_t best_key =
        RankKey::Of(arguments.require_finite && has_nan ? INFINITY : best);
    const bool has_best = ReduceInBlock(best_key, largest) == best_key;
    __syncthreads();
    const std::uint32_t lowest = ~ReduceInBlock(has_best ? ~best_column : 0U, largest);
    if (has_best && best_column == lowest) {
      const bool is_refused = arguments.require_finite && fabsf(RankKey::Value(best_key)) > FLT_MAX;
      arguments.ids[row] = is_refused ? ArgMax::kNotFinite : static_cast<std::int32_t>(lowest);
    }
    __syncthreads();
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_TOKEN_KERNELS_CUH_
