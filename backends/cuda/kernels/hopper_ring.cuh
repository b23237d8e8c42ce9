#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_RING_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_RING_CUH_

#include <cstdint>

#include "backends/cuda/kernels/hopper_ptx.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::cuda {

// One thread's place in a ring of stages, each of which has a barrier for full and one for empty.
class Ring {
 public:
  static constexpr int kBarrierBytes = 2 * 8 * gpu::HopperMemory::kMaxStages;

  NYBBLE_DEVICE Ring(std::uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  NYBBLE_DEVICE void Initialize(int stage, int consumers, int producers = 1) const {
    InitializeBarrier(barriers_ + 16 * stage, producers);
    InitializeBarrier(barriers_ + 16 * stage + 8, consumers);
  }

  NYBBLE_DEVICE int stage() const { return stage_; }
  NYBBLE_DEVICE bool IsOnOddLap() const { return parity_ != 0; }
  NYBBLE_DEVICE std::uint32_t full() const { return barriers_ + 16 * stage_; }
  NYBBLE_DEVICE std::uint32_t empty() const { return full() + 8; }
  NYBBLE_DEVICE void WaitUntilFull() const { WaitForPhase(full(), parity_); }
  // Passes at once on the first lap.
  NYBBLE_DEVICE void WaitUntilEmpty() const { WaitForPhase(empty(), parity_ ^ 1); }

  NYBBLE_DEVICE void Advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  const std::uint32_t barriers_;
  const int stages_;
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_RING_CUH_
