// A ring of tiles, as tile_ring.cuh describes it, that sm_90's copy engine fills. The warp's own
// loads then never queue behind the weights.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_BULK_RING_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_BULK_RING_CUH_

#include <cstdint>

#include "backends/cuda/kernels/hopper_ptx.cuh"
#include "backends/cuda/kernels/tensor_core_math.cuh"
#include "backends/gpu/matrix/kernels/policy.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::cuda {

class BulkRing {
 public:
  NYBBLE_DEVICE BulkRing(std::uint8_t* tiles, const gpu::FewRowsMemory& memory, int tile_bytes)
      : tiles_(SharedAddress(tiles)),
        barriers_(tiles_ + memory.barriers_at),
        stages_(memory.stages),
        tile_bytes_(tile_bytes) {
    if (gpu::LaneIndex() < stages_) InitializeBarrier(barriers_ + 8 * gpu::LaneIndex(), 1);
    FenceForCopyEngine();
    __syncwarp();
  }

  NYBBLE_DEVICE void Request(int stage, const std::uint8_t* tile, bool exists) const {
    if (!exists || !IsElected()) return;
    ArriveExpecting(barriers_ + 8 * stage, tile_bytes_);
    CopyBulk(tiles_ + stage * tile_bytes_, tile, tile_bytes_, barriers_ + 8 * stage, EvictFirst());
  }

  NYBBLE_DEVICE int Take() {
    const int stage = stage_;
    WaitForPhase(barriers_ + 8 * stage, parity_);
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
    return stage;
  }

  NYBBLE_DEVICE void WaitForFirstTile(int stage) const { WaitForPhase(barriers_ + 8 * stage, 0); }

  static NYBBLE_DEVICE void WaitForOtherCopies(int /*requests*/) {
    TensorCoreMath::CommitCopies();
    TensorCoreMath::WaitForCopies<0>();
  }

 private:
  const std::uint32_t tiles_;
  const std::uint32_t barriers_;
  const int stages_;
  const int tile_bytes_;
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_BULK_RING_CUH_
