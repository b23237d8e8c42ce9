// One warp's ring of tiles on their way to shared memory. All 32 lanes make the same calls.
//
//   Request(stage, tile, exists)   once for each stage at first, and again each time it is free
//   Take()                         waits for the oldest tile, and returns its stage
//   WaitForFirstTile(stage)        does not take it, and may do nothing
//   WaitForOtherCopies(requests)   those that this lane started before that many requests
//
// A policy may have a `Ring` of its own.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_TILE_RING_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_TILE_RING_CUH_

#include <cstdint>
#include <type_traits>

#include "backends/gpu/matrix/kernels/copies.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {

// A stage is free once it has been read.
template <typename Math, int kMaxTileBytes>
class CopyingRing {
 public:
  NYBBLE_DEVICE CopyingRing(std::uint8_t* tiles, const FewRowsMemory& memory, int tile_bytes)
      : tiles_(tiles), stages_(memory.stages), tile_bytes_(tile_bytes) {}

  NYBBLE_DEVICE void Request(int stage, const std::uint8_t* tile, bool exists) const {
    if (exists) StartTileCopy<Math, kMaxTileBytes>(tiles_ + stage * tile_bytes_, tile, tile_bytes_);
    Math::CommitCopies();
  }

  NYBBLE_DEVICE int Take() {
    const int stage = stage_;
    WaitForAllBut(min(stages_, FewRowsMemory::kMaxStages) - 1);
    Math::SyncLanes();
    if (++stage_ == stages_) stage_ = 0;
    return stage;
  }

  NYBBLE_DEVICE void WaitForFirstTile(int /*stage*/) const {}

  NYBBLE_DEVICE void WaitForOtherCopies(int requests) const {
    if (requests == 0) return FinishCopies<Math>();
    WaitForAllBut(min(requests, stages_) - 1);
  }

 private:
  // The instruction takes only a constant.
  template <int kLimit = FewRowsMemory::kMaxStages>
  static NYBBLE_DEVICE void WaitForAllBut(int pending) {
    if (pending < kLimit) Math::template WaitForCopies<kLimit - 1>();
    if constexpr (kLimit > 1) WaitForAllBut<kLimit - 1>(pending);
  }

  std::uint8_t* const tiles_;
  const int stages_;
  const int tile_bytes_;
  int stage_ = 0;
};

// It has one stage. The next tile waits in registers, so the stage is free as soon as it is taken.
template <typename Math, int kMaxTileBytes>
class RegisterRing {
 public:
  NYBBLE_DEVICE RegisterRing(std::uint8_t* tiles, const FewRowsMemory& /*memory*/, int tile_bytes)
      : tiles_(tiles), tile_bytes_(tile_bytes) {}

  NYBBLE_DEVICE void Request(int /*stage*/, const std::uint8_t* tile, bool exists) {
    if (exists) next_.Load(tile, tile_bytes_);
  }

  NYBBLE_DEVICE int Take() const {
    next_.Store(tiles_, tile_bytes_);
    Math::SyncLanes();
    return 0;
  }

  NYBBLE_DEVICE void WaitForFirstTile(int /*stage*/) const {}
  NYBBLE_DEVICE void WaitForOtherCopies(int /*requests*/) const {}

 private:
  std::uint8_t* const tiles_;
  const int tile_bytes_;
  HeldTile<kMaxTileBytes> next_;
};

template <typename Math, int kMaxTileBytes>
struct RingChoice {
  using Type = std::conditional_t<Math::kUnit.copies_ahead, CopyingRing<Math, kMaxTileBytes>,
                                  RegisterRing<Math, kMaxTileBytes>>;
};
template <typename Math, int kMaxTileBytes>
  requires requires { typename Math::Ring; }
struct RingChoice<Math, kMaxTileBytes> {
  using Type = typename Math::Ring;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_TILE_RING_CUH_
