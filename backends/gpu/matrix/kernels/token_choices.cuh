// Routing for a single token, inside the few-rows kernel. It needs no sort: every block finds the
// token's experts for itself, and works for one of them.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_TOKEN_CHOICES_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_TOKEN_CHOICES_CUH_

#include <cstdint>

#include "backends/gpu/kernels/route_kernels.cuh"
#include "backends/gpu/matrix/kernels/policy.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {

// All the lanes of a warp make each call. Lane r holds the choice of rank r.
template <typename Math>
class TokenChoices {
 public:
  explicit NYBBLE_DEVICE TokenChoices(const RouteArguments& route) : route_(route) {}

  // These two come first. Other work can hide the wait between them.
  NYBBLE_DEVICE void Load() {
    if (route_.logits.data != nullptr) {
      logits_.Load(route_, 0);
    } else if (lane_ < top_) {
      expert_ = ChosenExpert(route_, lane_);
    }
  }
  NYBBLE_DEVICE void Choose() {
    if (route_.logits.data == nullptr) return;
    const auto [expert, weight] = logits_.Choose(route_);
    if (lane_ < top_) expert_ = expert;
    weight_ = weight;
  }

  // The batch is empty for a choice out of range.
  NYBBLE_DEVICE void Tell(int rank, OwnChoice& choice) const {
    const int slot = SlotOf(rank);
    if (lane_ != rank) return;
    choice.batch = {expert_, expert_, slot, expert_ < route_.experts ? 1 : 0};
    choice.weight = weight_;
  }

  // All that `RouteFew` would.
  NYBBLE_DEVICE void Store() const {
    NYBBLE_ROLLED
    for (int rank = 0; rank < top_; ++rank) {
      const int slot = SlotOf(rank);
      if (lane_ == rank) GiveSlot(route_, rank, expert_, slot);
    }
    if (route_.logits.data != nullptr && lane_ < top_) {
      *static_cast<float*>(route_.weights.Address(0, lane_)) = weight_;
      if (route_.choices.data != nullptr) ChoiceAt(route_, 0, lane_) = expert_;
    }
    NYBBLE_ROLLED
    for (int first = 0; first <= route_.experts; first += kLanes) {
      int offset = 0;
      NYBBLE_ROLLED
      for (int rank = 0; rank < top_; ++rank)
        offset += Math::FromLane(expert_, rank) < first + lane_ ? 1 : 0;
      if (first + lane_ <= route_.experts) route_.offsets[first + lane_] = offset;
    }
  }

 private:
  NYBBLE_DEVICE int SlotOf(int rank) const {
    const int expert = Math::FromLane(expert_, rank);
    return __popc(Math::LanesWhere(expert_ < expert || (expert_ == expert && lane_ < rank)));
  }

  const RouteArguments& route_;
  const int lane_ = LaneIndex();
  const int top_ = static_cast<int>(route_.choices.columns);
  int expert_ = route_.experts + 1;  // In the other lanes it sorts last.
  float weight_ = 0;
  HeldLogits<Math> logits_;
};

template <typename Math>
NYBBLE_DEVICE OwnChoice& ChoiceIn(const OwnRouting& own) {
  return *reinterpret_cast<OwnChoice*>(Math::SharedMemory() + own.choice_at);
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_TOKEN_CHOICES_CUH_
