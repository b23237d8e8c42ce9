// Route and SortByExpert. A choice is one rank of one token, numbered token * top + rank.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_ROUTE_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_ROUTE_KERNELS_CUH_

#include <cstdint>

#include "backend/rank_key.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/held_logits.cuh"

namespace nybble::gpu {

// Chooses one token's experts. All 32 lanes make the same calls, and each has every 32nd expert.
template <typename Math>
class ExpertChooser {
 public:
  NYBBLE_DEVICE ExpertChooser(const RouteArguments& arguments, std::int64_t token)
      : arguments_(arguments), token_(token) {}

  // Writes the weights, and calls `note(rank, expert)` in one lane for each rank.
  template <typename Note>
  NYBBLE_DEVICE void Run(const Note& note) const {
    const auto top = static_cast<int>(arguments_.weights.columns);
    if (arguments_.CanHoldLogits()) {
      HeldLogits<Math> logits;
      logits.Load(arguments_, token_);
      const auto [expert, weight] = logits.Choose(arguments_);
      if (lane_ >= top) return;
      note(lane_, expert);
      Weight(lane_) = weight;
      return;
    }
    Candidate chosen = {~0U, -1};
    float largest = 0;
    float total = 0;
    NYBBLE_ROLLED
    for (int rank = 0; rank < top; ++rank) {
      chosen = BestAfter(chosen);
      if (rank == 0) largest = RankKey::Value(chosen.key);
      const float share = ShareOf(chosen.key, largest);
      total += share;
      if (rank % kLanes != lane_) continue;
      note(rank, chosen.expert);
      Weight(rank) = share;
    }
    if (!arguments_.renormalize) {
      total = 0;
      ForEachExpert([&](Candidate each) { total += ShareOf(each.key, largest); });
      total = Math::SumAmongLanes(total);
    }
    for (int rank = lane_; rank < top; rank += kLanes)
      Weight(rank) = __fdividef(Weight(rank), total);
  }

 private:
  struct Candidate {
    std::uint32_t key;
    int expert;
  };

  NYBBLE_DEVICE float& Weight(int rank) const {
    return *static_cast<float*>(arguments_.weights.Address(token_, rank));
  }

  template <typename Visit>
  NYBBLE_DEVICE void ForEachExpert(const Visit& visit) const {
#pragma unroll 4
    for (int expert = lane_; expert < arguments_.experts; expert += kLanes) {
      visit(Candidate{RankKey::Of(LoadElement<Math>(arguments_.logits, token_, expert)), expert});
    }
  }

  NYBBLE_DEVICE Candidate BestAfter(Candidate last) const {
    Candidate best = {0, 0};
    ForEachExpert([&](Candidate each) {
      const bool is_left =
          each.key < last.key || (each.key == last.key && each.expert > last.expert);
      if (is_left && each.key > best.key) best = each;
    });
    const std::uint32_t key = Math::LargestAmongLanes(best.key);
    return {key, static_cast<int>(~Math::LargestAmongLanes(best.key == key ? ~best.expert : 0))};
  }

  const RouteArguments& arguments_;
  const std::int64_t token_;
  const int lane_ = static_cast<int>(threadIdx.x % kLanes);
};

NYBBLE_DEVICE std::int32_t& ChoiceAt(const RouteArguments& arguments, std::int64_t token,
                                     int rank) {
  return *static_cast<std::int32_t*>(arguments.choices.Address(token, rank));
}

// A choice out of range counts as expert E, and so is sorted last.
template <bool kIsContiguous = false>
NYBBLE_DEVICE int ChosenExpert(const RouteArguments& arguments, unsigned choice) {
  const auto top = static_cast<unsigned>(arguments.choices.columns);
  const unsigned expert = kIsContiguous
                              ? static_cast<const std::int32_t*>(arguments.choices.data)[choice]
                              : ChoiceAt(arguments, choice / top, static_cast<int>(choice % top));
  return static_cast<int>(min(expert, static_cast<unsigned>(arguments.experts)));
}

NYBBLE_DEVICE void GiveSlot(const RouteArguments& arguments, int choice, int expert, int slot) {
  const bool is_valid = expert < arguments.experts;
  if (!is_valid) arguments.faults->bad_id = 1;
  arguments.source_rows[slot] =
      is_valid ? choice / static_cast<int>(arguments.choices.columns) : -1;
  arguments.destination_rows[slot] = is_valid ? choice : -1;
}

// One block does everything. A choice's key is its expert and then its number, and its slot is how
// many keys are lower.
template <typename Math>
__global__ void __launch_bounds__(kRouteThreads, 1) RouteFew(const RouteArguments arguments) {
  __shared__ Vector keys[kMaxFewChoices / 4];
  const auto key = [&](int choice) -> std::uint32_t& { return keys[choice / 4].words[choice % 4]; };
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const auto top = static_cast<int>(arguments.choices.columns);
  const auto choices = static_cast<int>(arguments.choices.rows) * top;
  if (thread >= choices && thread < kMaxFewChoices) key(thread) = ~0U;
  Math::FollowPrevious();
  if (arguments.logits.data == nullptr) {
    if (thread < choices) key(thread) = ChosenExpert(arguments, thread) * kMaxFewChoices + thread;
  } else if (const int token = thread / kLanes; token < arguments.choices.rows) {
    ExpertChooser<Math>(arguments, token).Run([&](int rank, int expert) {
      key(token * top + rank) = expert * kMaxFewChoices + token * top + rank;
      if (arguments.choices.data != nullptr) ChoiceAt(arguments, token, rank) = expert;
    });
  }
  __syncthreads();
  // An expert's offset is the slot that its lowest possible key would get.
  for (int job = thread; job <= choices + arguments.experts; job += threads) {
    const std::uint32_t own = job < choices ? key(job) : (job - choices) * kMaxFewChoices;
    int slot = 0;
#pragma unroll 4
    for (int i = 0; 4 * i < choices; ++i) {
      const Vector others = keys[i];
      NYBBLE_UNROLL
      for (const std::uint32_t other : others.words) slot += other < own ? 1 : 0;
    }
    const auto expert = static_cast<int>(own / kMaxFewChoices);
    if (job < choices) GiveSlot(arguments, job, expert, slot);
    if (job >= choices) arguments.offsets[expert] = slot;
  }
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads) ChooseExperts(const RouteArguments arguments) {
  constexpr int kTokens = kBlockThreads / kLanes;
  Math::FollowPrevious();
  for (std::int64_t token = std::int64_t{blockIdx.x} * kTokens + threadIdx.x / kLanes;
       token < arguments.choices.rows; token += std::int64_t{gridDim.x} * kTokens) {
    ExpertChooser<Math>(arguments, token).Run([&](int rank, int expert) {
      ChoiceAt(arguments, token, rank) = expert;
    });
  }
}

// A block takes an expert, and each group of lanes a run of the choices. They count what comes
// before their own, then go through their run again to give out slots.
template <typename Math, bool kIsContiguous>
NYBBLE_DEVICE void SortExperts(const RouteArguments& arguments) {
  constexpr int kRuns = kRouteThreads / kLanes;
  static_assert(kRuns == kLanes);
  __shared__ std::uint32_t lower_counts[kRuns];
  __shared__ std::uint32_t own_counts[kRuns];
  const unsigned lane = threadIdx.x % kLanes;
  const unsigned run = threadIdx.x / kLanes;
  const auto choices = static_cast<unsigned>(arguments.choices.rows * arguments.choices.columns);
  const unsigned length = CeilDiv(choices, kRouteThreads) * kLanes;
  const auto expert_of = [&](unsigned i) {
    const unsigned choice = run * length + i + lane;
    const int expert = ChosenExpert<kIsContiguous>(arguments, min(choice, choices - 1));
    return choice < choices ? expert : arguments.experts + 1;
  };
  for (auto expert = static_cast<int>(blockIdx.x); expert <= arguments.experts;
       expert += static_cast<int>(gridDim.x)) {
    std::uint32_t lower = 0;
    std::uint32_t own = 0;
#pragma unroll 8
    for (unsigned i = 0; i < length; i += kLanes) {
      const int chosen = expert_of(i);
      lower += chosen < expert ? 1 : 0;
      own += chosen == expert ? 1 : 0;
    }
    lower = Math::CountAmongLanes(lower);
    own = Math::CountAmongLanes(own);
    __syncthreads();
    if (lane == 0) lower_counts[run] = lower;
    if (lane == 0) own_counts[run] = own;
    __syncthreads();
    std::uint32_t slot =
        Math::CountAmongLanes(lower_counts[lane] + (lane < run ? own_counts[lane] : 0));
    if (threadIdx.x == 0) arguments.offsets[expert] = static_cast<int>(slot);
    const std::uint32_t end = slot + own;
    for (unsigned i = 0; i < length && slot < end; i += kLanes) {
      const std::uint32_t matches = Math::LanesWhere(expert_of(i) == expert);
      if ((matches >> lane & 1) != 0) {
        GiveSlot(arguments, static_cast<int>(run * length + i + lane), expert,
                 static_cast<int>(slot + __popc(matches & ((1U << lane) - 1))));
      }
      slot += __popc(matches);
    }
  }
}

template <typename Math>
__global__ void __launch_bounds__(kRouteThreads, 1) SortChoices(const RouteArguments arguments) {
  Math::FollowPrevious();
  const TensorView& choices = arguments.choices;
  if (choices.column_stride == 1 && choices.row_stride == choices.columns) {
    SortExperts<Math, true>(arguments);
  } else {
    SortExperts<Math, false>(arguments);
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_ROUTE_KERNELS_CUH_
