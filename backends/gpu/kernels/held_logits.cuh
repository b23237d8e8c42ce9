// Chooses one token's experts, where they are few enough for a warp's registers.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_HELD_LOGITS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_HELD_LOGITS_CUH_

#include <cstdint>

#include "backend/rank_key.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/epilogue.cuh"

namespace nybble::gpu {

// Of the softmax, before it is divided by the total.
NYBBLE_DEVICE float ShareOf(std::uint32_t key, float largest) {
  return exp2f((RankKey::Value(key) - largest) * kLog2E);
}

// For `RouteArguments::CanHoldLogits`. All 32 lanes make each call, and each has every 32nd expert.
template <typename Math>
class HeldLogits {
 public:
  // Lane r gets that of rank r.
  struct Choice {
    int expert;
    float weight;
  };

  // It only starts the loads.
  NYBBLE_DEVICE void Load(const RouteArguments& route, std::int64_t token) {
    const TensorView& logits = route.logits;
    const auto* first = static_cast<const std::uint8_t*>(logits.Address(token, Lane()));
    const std::int64_t pitch = logits.column_stride * SizeOf(logits.dtype) * kLanes;
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (Lane() + i * kLanes < route.experts) stored_[i].Load(first + i * pitch, logits.dtype);
    }
  }

  NYBBLE_DEVICE Choice Choose(const RouteArguments& route) const {
    return route.experts <= kHeld / 2 * kLanes ? ChooseAmong<kHeld / 2>(route)
                                               : ChooseAmong<kHeld>(route);
  }

 private:
  static constexpr int kHeld = RouteArguments::kMostHeldLogits / kLanes;
  static constexpr std::uint32_t kNoKey = 0;  // Lower than a NaN's.

  static NYBBLE_DEVICE int Lane() { return static_cast<int>(threadIdx.x % kLanes); }

  template <int kCount>
  NYBBLE_DEVICE Choice ChooseAmong(const RouteArguments& route) const {
    const auto top = static_cast<int>(route.weights.columns);
    std::uint32_t keys[kCount];
    NYBBLE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const std::uint32_t key = RankKey::Of(stored_[i].template Widen<Math>(route.logits.dtype));
      keys[i] = Lane() + i * kLanes < route.experts ? key : kNoKey;
    }
    std::uint32_t own_key = kNoKey;
    int own_expert = 0;
    NYBBLE_ROLLED
    for (int rank = 0; rank < top; ++rank) {
      std::uint32_t best = keys[0];
      NYBBLE_UNROLL
      for (const std::uint32_t key : keys) best = max(best, key);
      best = Math::LargestAmongLanes(best);
      // Experts are inverted, so that the lowest is the largest.
      std::uint32_t lowest = 0;
      NYBBLE_UNROLL
      for (int i = kCount - 1; i >= 0; --i) lowest = keys[i] == best ? Inverted(i) : lowest;
      lowest = Math::LargestAmongLanes(lowest);
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) keys[i] = lowest == Inverted(i) ? kNoKey : keys[i];
      own_key = rank == Lane() ? best : own_key;
      own_expert = rank == Lane() ? static_cast<int>(~lowest) : own_expert;
    }
    const float largest = RankKey::Value(Math::FromLane(own_key, 0));
    const float share = own_key != kNoKey ? ShareOf(own_key, largest) : 0;
    float total = share;
    NYBBLE_UNROLL
    for (int i = 0; i < kCount && !route.renormalize; ++i) {
      if (keys[i] != kNoKey) total += ShareOf(keys[i], largest);
    }
    return {own_expert, __fdividef(share, Math::SumAmongLanes(total))};
  }

  static NYBBLE_DEVICE std::uint32_t Inverted(int i) {
    return ~static_cast<std::uint32_t>(Lane() + i * kLanes);
  }

  StoredValue stored_[kHeld];
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_HELD_LOGITS_CUH_
