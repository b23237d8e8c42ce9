// `Sample`. A block or a cluster takes a row, and passes over it as often as backend/row_sampler.h
// asks.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_SAMPLE_KERNEL_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_SAMPLE_KERNEL_CUH_

#include <bit>
#include <cstdint>

#include "backend/rank_key.h"
#include "backend/row_sampler.h"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"

namespace nybble::gpu {

template <typename Math>
class BlockTeam {
 public:
  using Sum = float;

  explicit NYBBLE_DEVICE BlockTeam(int blocks) : blocks_(HasClusters<Math> ? blocks : 1) {}

  template <typename Visitor>
  NYBBLE_DEVICE void ForEach(const TensorView& view, std::int64_t row, const Visitor& visit) const {
    NYBBLE_ROLLED
    for (std::int64_t column = std::int64_t{member()} * Octet::kSize; column < view.columns;
         column += std::int64_t{members()} * Octet::kSize) {
      const Octet values = LoadOctet<Math>(view, row, column);
      const auto left = static_cast<int>(view.columns - column);
      NYBBLE_UNROLL
      for (int i = 0; i < Octet::kSize; ++i) {
        if (i < left) visit(static_cast<int>(column) + i, values.values[i]);
      }
    }
  }
  template <typename Visitor>
  NYBBLE_DEVICE void ForEachIndex(int count, const Visitor& visit) const {
    NYBBLE_ROLLED
    for (unsigned i = member(); i < static_cast<unsigned>(count); i += members())
      visit(static_cast<int>(i));
  }

  NYBBLE_DEVICE Ranked Best(Ranked own) const {
    const std::uint32_t key = Largest(RankKey::Of(own.value));
    const bool has_best = key == RankKey::Of(own.value);
    const std::uint32_t column = ~Largest(has_best ? ~static_cast<std::uint32_t>(own.column) : 0U);
    return {RankKey::Value(key), static_cast<int>(column)};
  }
  NYBBLE_DEVICE float Total(float own) const {
    return Reduce(own, [](float part) { return Math::SumAmongLanes(part); });
  }
  // They may be in the host's memory, which would answer each warp in turn.
  NYBBLE_DEVICE SampleSettings Read(const SampleSettings& settings) const {
    __syncthreads();
    if (threadIdx.x < SampleSettings::kWords) {
      reinterpret_cast<std::uint32_t*>(&memory_.settings)[threadIdx.x] =
          reinterpret_cast<const std::uint32_t*>(&settings)[threadIdx.x];
    }
    __syncthreads();
    return memory_.settings;
  }
  static NYBBLE_DEVICE float At(const TensorView& view, std::int64_t row, int column) {
    return LoadElement<Math>(view, row, column);
  }
  NYBBLE_DEVICE void Sync() const {
    if constexpr (HasClusters<Math>) {
      if (blocks_ > 1) return Math::SyncCluster();
    }
    __syncthreads();
  }
  NYBBLE_DEVICE bool IsLeader() const { return member() == 0; }

  NYBBLE_DEVICE float KthLargest(const TensorView& view, std::int64_t row, int k) const {
    DigitSearch search = {.rank = k};
    NYBBLE_ROLLED
    while (!search.IsDone()) {
      ForEachDigit([&](int digit) { memory_.own_counts[digit] = 0; });
      __syncthreads();
      ForEach(view, row, [&](int /*column*/, float value) {
        const int digit = search.DigitOf(value);
        if (digit >= 0) atomicAdd(&memory_.own_counts[digit], 1U);
      });
      Sync();
      ForEachDigit([&](int digit) {
        std::uint32_t count = 0;
        NYBBLE_UNROLL
        for (int block = 0; block < kSampleBlocks; ++block)
          count += block < blocks_ ? FromBlock(memory_.own_counts[digit], block) : 0;
        memory_.counts[digit] = count;
      });
      Sync();
      search.Narrow(memory_.counts);
    }
    return RankKey::Value(search.key);
  }

 private:
  NYBBLE_DEVICE unsigned member() const {
    return (blockIdx.x & (blocks_ - 1)) * blockDim.x + threadIdx.x;
  }
  NYBBLE_DEVICE unsigned members() const { return blocks_ * blockDim.x; }

  template <typename Work>
  static NYBBLE_DEVICE void ForEachDigit(const Work& work) {
    NYBBLE_ROLLED
    for (unsigned digit = threadIdx.x; digit < DigitSearch::kDigits; digit += blockDim.x)
      work(static_cast<int>(digit));
  }

  NYBBLE_DEVICE std::uint32_t FromBlock(const std::uint32_t& own, int block) const {
    if constexpr (HasClusters<Math>) {
      if (blocks_ > 1) return Math::FromBlock(own, block);
    }
    return own;
  }

  // As `ReduceInBlock`, for the whole team.
  template <typename T, typename AmongLanes>
  NYBBLE_DEVICE T Reduce(T own, const AmongLanes& among_lanes) const {
    __syncthreads();
    own = ReduceInBlock(own, among_lanes);
    if (blocks_ == 1) return own;
    turn_ ^= 1;
    if (threadIdx.x == 0) memory_.parts[turn_] = std::bit_cast<std::uint32_t>(own);
    Sync();
    const auto lane = static_cast<int>(threadIdx.x % kLanes);
    return among_lanes(
        std::bit_cast<T>(lane < blocks_ ? FromBlock(memory_.parts[turn_], lane) : 0U));
  }
  NYBBLE_DEVICE std::uint32_t Largest(std::uint32_t own) const {
    return Reduce(own, [](std::uint32_t value) { return Math::LargestAmongLanes(value); });
  }

  const int blocks_;
  SampleMemory& memory_ = *reinterpret_cast<SampleMemory*>(Math::SharedMemory());
  mutable int turn_ = 0;
};

template <typename Math>
__global__ void __launch_bounds__(kArgMaxThreads, 1) SampleRows(const SampleArguments arguments) {
  const BlockTeam<Math> team(arguments.blocks);
  Math::FollowPrevious();
  NYBBLE_ROLLED
  for (std::int64_t row = blockIdx.x / arguments.blocks; row < arguments.call.logits.rows;
       row += gridDim.x / arguments.blocks) {
    if (!RowSampler<BlockTeam<Math>>(arguments.call, row, team).Run()) arguments.faults->bad_id = 1;
  }
  team.Sync();  // Other blocks may still be reading this one's memory.
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_SAMPLE_KERNEL_CUH_
