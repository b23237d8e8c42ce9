// The product for sm_90a: weights decoded in registers are wgmma's A operand, and the activations,
// which the copy engine brings to shared memory, are its B operand.
//
// A job is a batch of slots times a block of strips. One warp copies weights into a ring, and
// another activations into a second ring; the rest multiply, each its own strips. A warp decodes a
// slice while the tensor cores work on the one before.
//
// Without a split of K the grid is persistent, and the copies run on into the next job while the
// warps write out the last. With a split, the blocks of a cluster share one job, and add up their
// sums in the order of their ranks through each other's shared memory. A persistent grid's
// blocks may instead be pairs, with one batch and neighbouring strips, which take turns to copy
// activations to both.
//
// A product that follows a sibling with the same x runs beside it, and waits only before it ends.
//
// x is contiguous, aligned f16.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_CUH_

#include <cstdint>

#include "backends/cuda/kernels/cuda_policy.cuh"
#include "backends/cuda/kernels/hopper_ptx.cuh"
#include "backends/cuda/kernels/hopper_ring.cuh"
#include "backends/cuda/kernels/wgmma.cuh"
#include "backends/gpu/matrix/kernels/tile_sums.cuh"
#include "backends/gpu/matrix/tiles.h"
#include "backends/gpu/tile_decoder.h"
#include "base/arithmetic.h"

namespace nybble::cuda {

// Two warps of a gated product, as `gpu::NoPairing` describes them.
struct Pairing {
  int barrier;  // Zero without a gate.
  bool has_gate;
  float* gate_lines;

  NYBBLE_DEVICE bool is_paired() const { return barrier != 0; }
  NYBBLE_DEVICE bool is_gate() const { return has_gate; }

  NYBBLE_DEVICE void PassGate(gpu::Octet& values) const {
    auto* parcel = reinterpret_cast<std::uint8_t*>(gate_lines);
    __syncwarp();
    if (has_gate) gpu::StoreParcel(parcel, gpu::LaneIndex(), values);
    SyncPair(barrier);
    if (!has_gate) gpu::MultiplyEach(values, gpu::LoadParcel(parcel, gpu::LaneIndex()));
    SyncPair(barrier);
  }
};

// A pass's sums, for a constant `pass`.
NYBBLE_DEVICE gpu::Octet PassOf(const float* sums, int pass) {
  gpu::Octet octet;
  NYBBLE_UNROLL
  for (int i = 0; i < gpu::kSumsPerPass; ++i) octet.values[i] = sums[pass * gpu::kSumsPerPass + i];
  return octet;
}

template <typename Tiles, int kIndex>
class HopperWarp {
  static constexpr int kSlots = gpu::kTiles[kIndex].slots;
  static constexpr int kWarps = gpu::kTiles[kIndex].warps;
  static constexpr int kSliceBytes = gpu::kTiles[kIndex].SliceBytes();
  static constexpr int kStageSlices = gpu::kTiles[kIndex].StageSlices(Tiles::kDepth);
  static constexpr bool kCanPair = gpu::kTiles[kIndex].CanPair();
  static constexpr int kPasses = kSlots / gpu::kSumsPassSlots;
  // The copying warps hand what registers they can spare to the rest.
  static constexpr int kBlocks = gpu::kTiles[kIndex].blocks_per_multiprocessor;
  static constexpr int kLaunchRegisters = 2048 / kBlocks / (kWarps + 4) / 8 * 8;
  static constexpr int kCopyRegisters = kLaunchRegisters > 128 ? 40 : 32;
  static constexpr int kMultiplyRegisters =
      (kLaunchRegisters * (kWarps + 4) - 4 * kCopyRegisters) / kWarps / 8 * 8;
  // Dense values would be loaded straight into operands that are still in use.
  static constexpr bool kFetchesAhead = !Tiles::kIsDense;
  using Decoder = gpu::TileDecoder<Tiles, CudaMath>;
  using Sums = float[kSlots / 2];

 public:
  NYBBLE_DEVICE HopperWarp(const gpu::HopperArguments& arguments, std::uint8_t* shared)
      : arguments_(arguments),
        shared_(shared + (0 - SharedAddress(shared)) % gpu::HopperMemory::kAlignment) {}

  NYBBLE_DEVICE void Run() {
    if (threadIdx.x < gpu::HopperMemory::kMaxStages) {
      inputs_.Initialize(lane_, kWarps * partners_);
      weights_.Initialize(lane_, kWarps * gpu::kLanes);
    }
    if (lane_ == 0 && warp_ < kWarps) InitializeBarrier(inbox_full_, 1);
    if (lane_ == 0 && warp_ == kWarps + 1) PrefetchTensorMap(&arguments_.inputs);
    FenceForCopyEngine();
    __syncthreads();
    if (cluster_blocks_ > 1) ArriveInCluster();
    if (warp_ >= kWarps) {
      GiveUpRegisters<kCopyRegisters>();
      if (warp_ == kWarps) CopyWeights();
      JoinCluster();
      if (warp_ == kWarps + 1 && lane_ == 0) CopyInputs();
    } else {
      TakeRegisters<kMultiplyRegisters>();
      JoinCluster();
      Multiply();
    }
  }

 private:
  struct Job {
    gpu::Batch batch;
    int first_strip;
  };

  // After the first call, the other blocks' barriers may be used.
  NYBBLE_DEVICE void JoinCluster() {
    if (!has_joined_) WaitForCluster();
    has_joined_ = true;
  }

  // What neighbouring blocks share comes from the cache. A matrix is larger than its batches
  // together, and an expert is not.
  template <typename Work>
  NYBBLE_DEVICE void ForEachJob(const Work& work) const {
    const gpu::Batch* const listed = arguments_.batches;
    if (listed != nullptr) CudaMath::WaitForPrerequisites();
    const unsigned batches =
        listed != nullptr ? listed->count : CeilDiv(product_.routing.slots, kSlots);
    const unsigned runs = CeilDiv(product_.weights.strips, job_strips_ * partners_);
    NYBBLE_ROLLED
    for (unsigned job = blockIdx.x / cluster_blocks_; job < batches * runs;
         job += gridDim.x >> (partners_ - 1)) {
      const unsigned divisor = listed != nullptr ? runs : batches;
      const auto major = static_cast<int>(job / divisor);
      const auto minor = static_cast<int>(job % divisor);
      const gpu::Batch batch =
          listed != nullptr ? listed[1 + major]
                            : gpu::PartOf({0, 0, 0, product_.routing.slots},
                                          minor * arguments_.batch_slots, arguments_.batch_slots);
      work(Job{batch, ((listed != nullptr ? minor : major) * partners_ + partner_) * job_strips_});
    }
  }

  // With a gate, the second half of the warps take the same strips of it.
  NYBBLE_DEVICE const gpu::PackedMatrix& MatrixOf(int warp) const {
    return warp < job_strips_ ? product_.weights : product_.gate;
  }
  NYBBLE_DEVICE int StripOf(int warp) const {
    return warp < job_strips_ ? warp : warp - job_strips_;
  }

  NYBBLE_DEVICE std::uint8_t* TileIn(int stage, int strip) const {
    return shared_ + arguments_.memory.weights_at +
           (stage * kWarps + strip) * Tiles::Bytes(product_.weights);
  }
  NYBBLE_DEVICE std::uint32_t InputsIn(int stage) const {
    return SharedAddress(shared_) + stage * kStageSlices * kSliceBytes;
  }

  // Strips past the matrix's edge repeat its last.
  NYBBLE_DEVICE void CopyWeights() {
    const gpu::PackedMatrix& matrix = product_.weights;
    const std::uint64_t policy = arguments_.reads_once ? EvictFirst() : EvictNormally();
    ForEachJob([&](const Job& job) {
      const gpu::PackedMatrix& own = MatrixOf(lane_ % kWarps);
      CudaMath::Prefetch(own.Expert(job.batch.place));
      const std::uint8_t* next =
          own.Tile(job.batch.place,
                   min(job.first_strip + StripOf(lane_ % kWarps), matrix.strips - 1), tiles_.begin);
      NYBBLE_ROLLED
      for (int tile = tiles_.begin; tile < tiles_.end; ++tile) {
        // Under racecheck no warp gets past that wait until all have come to it.
        if (weights_.IsOnOddLap()) JoinCluster();
        weights_.WaitUntilEmpty();
        if (lane_ == 0) ArriveExpecting(weights_.full(), kWarps * Tiles::Bytes(matrix));
        __syncwarp();
        if (lane_ < kWarps) {
          CopyBulk(SharedAddress(TileIn(weights_.stage(), lane_)), next, Tiles::Bytes(matrix),
                   weights_.full(), policy);
        }
        next += Tiles::Bytes(matrix);
        weights_.Advance();
      }
    });
  }

  // Releasing the next kernel any sooner spreads its blocks less evenly.
  NYBBLE_DEVICE void CopyInputs() {
    if (!arguments_.follows_sibling) CudaMath::WaitForPrerequisites();
    CudaMath::ReleaseDependents();
    int copier = 0;
    ForEachJob([&](const Job& job) {
      NYBBLE_ROLLED
      for (int column = tiles_.begin * Tiles::kDepth; column < tiles_.end * Tiles::kDepth;
           column += kStageSlices * gpu::kSliceDepth) {
        inputs_.WaitUntilEmpty();
        ArriveExpecting(inputs_.full(),
                        kStageSlices * arguments_.batch_slots * (kSliceBytes / kSlots));
        NYBBLE_UNROLL
        for (int slice = 0; slice < kStageSlices && copier == partner_; ++slice) {
          const std::uint32_t to = InputsIn(inputs_.stage()) + slice * kSliceBytes;
          const int first = column + slice * gpu::kSliceDepth;
          if (partners_ > 1) {
            CopyBoxToPair(to, &arguments_.inputs, first, job.batch.first_slot, inputs_.full());
          } else {
            CopyBox(to, &arguments_.inputs, first, job.batch.first_slot, inputs_.full());
          }
        }
        copier ^= partners_ - 1;
        inputs_.Advance();
      }
    });
    // The block must outlive its partner's last arrivals.
    NYBBLE_ROLLED
    for (int stage = 0; stage < arguments_.memory.input_stages && partners_ > 1; ++stage) {
      inputs_.WaitUntilEmpty();
      inputs_.Advance();
    }
    // The next kernel waits only for this one, which must therefore outlive its sibling.
    if (blockIdx.x + 1 == gridDim.x) CudaMath::WaitForPrerequisites();
  }

  NYBBLE_DEVICE void Multiply() {
    if (arguments_.follows_sibling) CudaMath::ForgetCachedReads();
    // A dense product's warps decode their first slice before the previous kernel has ended: the
    // activations arrive only after it has.
    ForEachJob([&](const Job& job) {
      const gpu::RangeScale range = gpu::WeightRange(MatrixOf(warp_), job.batch.place);
      Sums sums = {};
      MultiplyJob(CudaMath::Uniform(range.forward), sums);
      if (!arguments_.follows_sibling) CudaMath::WaitForPrerequisites();
      Finish(job, sums, range.inverse);
    });
  }

  NYBBLE_DEVICE void MultiplyJob(float range, Sums& sums) {
    NYBBLE_UNROLL
    for (float& sum : sums) Pin(sum);
    FenceProducts();
    gpu::SliceOperands operands[2];
    std::uint32_t stage_in_use = 0;  // Its barrier for empty.
    int tiles_left = tiles_.end - tiles_.begin;
    NYBBLE_ROLLED
    do {
      weights_.WaitUntilFull();
      const Decoder decoder(product_.weights, TileIn(weights_.stage(), warp_), lane_, range);
      typename Decoder::Slice fetched = decoder.Fetch(0);
      NYBBLE_UNROLL
      for (int slice = 0; slice < Tiles::kSlices; ++slice) {
        gpu::SliceOperands& a = operands[slice % 2];
        if (!kFetchesAhead && slice > 0) fetched = decoder.Fetch(slice);
        a = decoder.Decode(fetched);
        NYBBLE_UNROLL
        for (int i = 0; i < 4 * gpu::SliceOperands::kSteps; ++i) Pin(a.steps[i / 4][i % 4]);
        if (kFetchesAhead && slice + 1 < Tiles::kSlices) fetched = decoder.Fetch(slice + 1);

        // Within a stage this passes at once. Its branch stops ptxas from mixing two slices' work,
        // after which it would run the products one at a time (note C7513).
        inputs_.WaitUntilFull();
        const std::uint64_t b =
            SwizzledRowsDescriptor(InputsIn(inputs_.stage()) + slice % kStageSlices * kSliceBytes);
        FenceProducts();
        NYBBLE_UNROLL
        for (int step = 0; step < gpu::SliceOperands::kSteps; ++step)
          StartProduct<kSlots>(sums, a.steps[step], b + 2 * step);
        CommitProducts();
        // Only now have all the loads from this tile surely been made: an arrival can overtake
        // them. Every lane arrives for itself, or racecheck could not tell that its loads are done.
        if (slice + 1 == Tiles::kSlices) {
          Arrive(weights_.empty());
          weights_.Advance();
        }
        WaitForProducts<1>();
        if (slice % kStageSlices == 0) {
          if (slice > 0 || stage_in_use != 0) ReleaseInputs(stage_in_use);
          stage_in_use = inputs_.empty();
        }
        if (slice % kStageSlices == kStageSlices - 1) inputs_.Advance();
      }
    } while (--tiles_left > 0);
    WaitForProducts<0>();
    NYBBLE_UNROLL
    for (float& sum : sums) Pin(sum);
    ReleaseInputs(stage_in_use);
  }

  NYBBLE_DEVICE void ReleaseInputs(std::uint32_t barrier) const {
    __syncwarp();
    if constexpr (kCanPair) {
      if (lane_ < partners_) ArriveAnywhere(barrier + to_own_block_);
    } else {
      if (lane_ == 0) Arrive(barrier);
    }
  }

  NYBBLE_DEVICE void Finish(const Job& job, const Sums& sums, float weight_scale) const {
    const auto lines_of = [&](int warp) {
      return reinterpret_cast<float*>(shared_ + arguments_.memory.sums_at +
                                      warp * gpu::kSumsPassBytes);
    };
    const int strip = StripOf(warp_);
    const Pairing pairing = {.barrier = job_strips_ == kWarps ? 0 : 1 + strip,
                             .has_gate = warp_ >= job_strips_,
                             .gate_lines = lines_of(strip + kWarps / 2)};
    const gpu::StripWriter<CudaMath, Pairing> writer(product_, job.batch, job.first_strip + strip,
                                                     weight_scale, lane_, lines_of(warp_), pairing);
    if (arguments_.splits == 1) {
      writer.Write<kPasses>(0, [&](int pass) { return PassOf(sums, pass); });
      return;
    }
    const int first_pass = TurnOf(split_) * arguments_.own_passes;
    const int passes = min(arguments_.own_passes, kPasses - first_pass);
    if (lane_ == 0 && passes > 0)
      ArriveExpecting(inbox_full_, passes * arguments_.splits * gpu::kParcelBytes);
    SendParcels(sums);
    if (passes <= 0) return;
    WaitForPhase(inbox_full_, 0);
    NYBBLE_ROLLED
    for (int i = 0; i < passes; ++i) {
      const gpu::Octet total = AddUpParcels(i);
      writer.Write<1>(first_pass + i, [&](int /*pass*/) { return total; });
    }
  }

  // Blocks take runs of a strip's passes in turn, and each strip starts with another block.
  NYBBLE_DEVICE int TurnOf(int rank) const {
    const int turn = rank - first_rank_;
    return turn < 0 ? turn + arguments_.splits : turn;
  }

  NYBBLE_DEVICE std::uint8_t* ParcelAt(int own_pass, int sender) const {
    const int parcel = (warp_ * arguments_.own_passes + own_pass) * arguments_.splits + sender;
    return shared_ + arguments_.memory.sums_at + kWarps * gpu::kSumsPassBytes +
           parcel * gpu::kParcelBytes;
  }

  NYBBLE_DEVICE void SendParcels(const Sums& sums) const {
    int rank = first_rank_;
    int own_pass = 0;
    NYBBLE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const std::uint32_t parcel =
          InBlock(SharedAddress(ParcelAt(own_pass, split_)) + lane_ * 16, rank);
      const std::uint32_t barrier = InBlock(inbox_full_, rank);
      Send(parcel, sums + pass * gpu::kSumsPerPass, barrier);
      Send(parcel + gpu::kParcelBytes / 2, sums + pass * gpu::kSumsPerPass + 4, barrier);
      if (++own_pass < arguments_.own_passes) continue;
      own_pass = 0;
      rank = rank + 1 == arguments_.splits ? 0 : rank + 1;
    }
  }

  NYBBLE_DEVICE gpu::Octet AddUpParcels(int own_pass) const {
    gpu::Octet total = {};
#pragma unroll 2
    for (int sender = 0; sender < arguments_.splits; ++sender) {
      gpu::AddEach(total, gpu::LoadParcel(ParcelAt(own_pass, sender), lane_));
    }
    return total;
  }

  const gpu::HopperArguments& arguments_;
  std::uint8_t* const shared_;
  const gpu::Product& product_ = arguments_.product;
  const int warp_ = gpu::WarpIndex<CudaPolicy>();
  const int lane_ = gpu::LaneIndex();
  const int partners_ = kCanPair ? arguments_.partners : 1;
  const int partner_ = static_cast<int>(blockIdx.x) & (partners_ - 1);
  const int cluster_blocks_ = arguments_.splits * partners_;
  bool has_joined_ = cluster_blocks_ == 1;
  const std::uint32_t base_ = SharedAddress(shared_);
  // In a pair, lanes 0 and 1 each release activations in one of the blocks.
  const std::uint32_t to_own_block_ = partners_ > 1 ? InBlock(base_, lane_ & 1) - base_ : 0;
  const int split_ = static_cast<int>(blockIdx.x % arguments_.splits);
  const gpu::TileRange tiles_ =
      gpu::TileRange::OfSplit(product_.weights, split_, arguments_.splits);
  Ring inputs_{SharedAddress(shared_) + arguments_.memory.barriers_at,
               arguments_.memory.input_stages};
  Ring weights_{SharedAddress(shared_) + arguments_.memory.barriers_at + Ring::kBarrierBytes,
                arguments_.memory.weight_stages};
  const std::uint32_t inbox_full_ =
      SharedAddress(shared_) + arguments_.memory.barriers_at + 2 * Ring::kBarrierBytes + 8 * warp_;
  const int job_strips_ = product_.IsGated() ? kWarps / 2 : kWarps;
  const int first_rank_ =
      static_cast<int>(static_cast<unsigned>(StripOf(warp_)) % arguments_.splits);
};

template <typename Tiles, int kIndex, int kThreads = gpu::kTiles[kIndex].threads(),
          int kBlocks = gpu::kTiles[kIndex].blocks_per_multiprocessor>
__global__ void __launch_bounds__(kThreads, kBlocks)
    HopperProduct(const __grid_constant__ gpu::HopperArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  HopperWarp<Tiles, kIndex>(arguments, CudaMath::SharedMemory()).Run();
#endif
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_CUH_
