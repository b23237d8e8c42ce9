// The product for a few rows, whose time is that of reading the weights.
//
// A block owns a batch and a run of strips, and its warps take turns along K, a tile's depth at a
// time. A warp works alone: it stages its stretch of x, multiplies that by a tile of each strip,
// and keeps a ring of tiles on their way to shared memory. The warps meet once, to add up their
// sums. With act-order they also meet at the start, to share a copy of x, and so they do to share a
// codebook.
//
// A dense product fills its rings while the previous kernel is ending, which keeps memory busy from
// one product to the next. That kernel's last loads and stores would queue behind a flood of
// requests, so each ring fills a tile at a time.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_FEW_ROWS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_FEW_ROWS_CUH_

#include <cstdint>
#include <type_traits>

#include "backends/gpu/matrix/kernels/code_product.cuh"
#include "backends/gpu/matrix/kernels/decoded_product.cuh"
#include "backends/gpu/matrix/kernels/dot_product.cuh"
#include "backends/gpu/matrix/kernels/few_rows_sums.cuh"
#include "backends/gpu/matrix/kernels/one_row_sums.cuh"
#include "backends/gpu/matrix/kernels/staged_inputs.cuh"
#include "backends/gpu/matrix/kernels/tile_ring.cuh"
#include "backends/gpu/matrix/kernels/tile_sums.cuh"
#include "backends/gpu/matrix/kernels/token_choices.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {

// What a kernel knows of its product when it is compiled.
enum class FewRowsCase : std::uint8_t { kAny, kPlain, kRouted };

template <typename Tiles, typename Math, int kSlots, FewRowsCase kCase = FewRowsCase::kAny>
class FewRowsWarp {
  static constexpr bool kIsPlain = kCase == FewRowsCase::kPlain;
  static constexpr bool kRoutes = kCase == FewRowsCase::kRouted;
  using Multiplier = std::conditional_t<
      Math::kUnit.multiplies_codes, CodeProduct<Tiles, Math, kSlots>,
      std::conditional_t<kSlots == 1, DotProduct<Tiles, Math>, DecodedProduct<Tiles, Math>>>;
  using Sums = typename Multiplier::Sums;
  static constexpr int kOwnSlots = Sums::kOwnSlots;
  using Inputs = StagedInputs<Math, Tiles::kDepth, kSlots>;
  using Totals =
      std::conditional_t<kSlots == 1, OneRowSums<Math, Inputs, kRoutes>, FewRowsSums<Math, Inputs>>;
  static constexpr bool kTakesFloats = kSlots == 1 && Math::kUnit.multiplies_codes;
  static constexpr bool kCopiesAhead = Math::kUnit.copies_ahead;
  static constexpr bool kIsWholeWave = Math::kUnit.wave_warps() == 1;
  static constexpr int kBookBytes = FewRowsMemory::BookBytes<Tiles>(Math::kUnit);
  static constexpr bool kCopiesBook = kBookBytes != 0;
  // Only the grouped formats have an order of their own.
  static constexpr bool kCanGather = Math::kUnit.multiplies_codes && kSlots == 1 && !kRoutes &&
                                     requires { Tiles::kMinFastSpanShift; };

 public:
  NYBBLE_DEVICE FewRowsWarp(const FewRowsArguments& arguments, std::uint8_t* shared,
                            const Batch& batch, int block)
      : arguments_(arguments), shared_(shared + kBookBytes), batch_(batch), block_(block) {}

  NYBBLE_DEVICE void Run() {
    bool has_first_inputs = false;
    if constexpr (kRoutes) {
      ClearSums();
      has_first_inputs = !arguments_.own_routing.is_settled;
      if (!FindOwnBatch()) return;
    }
    if constexpr (kCopiesBook) RequestBook();
    ColumnInputs order = OrderOf(warp_);
    NYBBLE_ROLLED
    for (int stage = 0; stage < memory_.stages; ++stage) {
      if (!is_grouped_ && stage > 0 && requests_left_ > 0) ring_.WaitForFirstTile(stage - 1);
      RequestNextTile(stage);
      if (!kRoutes && stage == 0) ClearSums();
    }
    // Odd lanes have the gate's.
    std::uint32_t magnitude = 0;
    if constexpr (Multiplier::kTakesRange) {
      magnitude =
          WeightMagnitude((lane_ & gates_) != 0 ? product_.gate : product_.weights, batch_.place);
    }
    inputs_.PrefetchNormWeight(warp_);
    if (arguments_.releases_early) Math::ReleaseDependents();
    if constexpr (kCopiesBook) {
      ring_.WaitForOtherCopies(0);
      __syncthreads();
    }
    Math::WaitForPrerequisites();
    // A small product ends before the next one could otherwise be ready.
    if (!kRoutes && requests_left_ <= 0) Math::ReleaseDependents();
    if (kCopiesAhead && copies_ && !has_first_inputs) inputs_.Request(warp_, is_grouped_);
    if (gathers_) inputs_.RequestWholeRow(whole_row());
    if (!takes_floats_) LoadSlotScales();
    sums_.FindOutputs(batch_);
    if (gathers_) {
      ring_.WaitForOtherCopies(0);
      __syncthreads();
    }
    NYBBLE_ROLLED
    for (int tile = warp_; FirstInWave<Math>(tile) < product_.weights.tiles_per_strip;
         tile += warps_) {
      if (takes_floats_) {
        if (!has_first_inputs || tile != warp_)
          scales_[0] = inputs_.ConvertFloats(tile, tile == warp_);
      } else if (copies_) {
        if (!kCopiesAhead) inputs_.Request(tile, is_grouped_);
        ring_.WaitForOtherCopies(tile == warp_ ? 0 : tiles_per_turn_);
      } else if (gathers_) {
        inputs_.Gather(whole_row(), order);
      } else {
        inputs_.Convert(tile, tile == warp_);
      }
      Math::SyncLanes();
      if (gathers_) inputs_.PrefetchOrder(tile + warps_);
      TakeTurn(tile, magnitude);
      order = OrderOf(tile + warps_);
    }
    sums_.Finish();
  }

 private:
  NYBBLE_DEVICE std::uint8_t* whole_row() const { return shared_ + warps_ * memory_.warp_bytes; }

  NYBBLE_DEVICE void ClearSums() const {
    NYBBLE_ROLLED
    for (int i = 0; i < tiles_per_turn_; ++i) sums_.OwnOf(i) = {};
  }

  // Returns whether the block has work. The one after the product's last only stores the routing.
  // If it must wait, x is the token's, and gets its turn before memory is busy with the weights.
  NYBBLE_DEVICE bool FindOwnBatch() {
    const OwnRouting& own = arguments_.own_routing;
    OwnChoice& choice = ChoiceIn<Math>(own);
    if constexpr (HasClusters<Math>) {
      if (own.combines()) typename Math::Inbox(&choice.inbox).Open();
    }
    inputs_.PrefetchNormWeight(warp_);
    if (own.is_settled) {
      Math::ForgetCachedReads();
    } else {
      Math::WaitForPrerequisites();
    }
    const bool has_work = block_ < arguments_.blocks;
    TokenChoices<Math> choices(own.route);
    if (warp_ == 0) choices.Load();
    if (!own.is_settled && has_work) {
      if (takes_floats_) scales_[0] = inputs_.ConvertFloats(warp_, /*is_first=*/true);
      if (copies_) inputs_.Request(warp_, /*is_grouped=*/true);
    }
    if (warp_ == 0) {
      choices.Choose();
      if (has_work) choices.Tell(own.RankOf(blockIdx.x), choice);
      if (!has_work) choices.Store();
    }
    if (!has_work) return false;
    __syncthreads();
    batch_ = UniformBatch<Math>(choice.batch);
    inputs_.set_source_row(batch_.first_slot);
    first_tile_ += batch_.place * product_.weights.expert_bytes;
    first_gate_tile_ += batch_.place * product_.gate.expert_bytes;
    if (batch_.count > 0) return true;
    if (copies_) FinishCopies<Math>();
    Math::WaitForPrerequisites();  // The next kernel waits only for this one.
    return false;
  }

  NYBBLE_DEVICE void RequestBook() const {
    const auto& book = spread_book<typename Tiles::BlockFormat>;
    constexpr int kVectorBytes = sizeof(Vector);
    NYBBLE_ROLLED
    for (int at = static_cast<int>(threadIdx.x) * kVectorBytes; at < kBookBytes;
         at += warps_ * kLanes * kVectorBytes) {
      StartVectorCopy<Math>(Math::SharedMemory() + at,
                            reinterpret_cast<const std::uint8_t*>(&book) + at,
                            /*reads=*/true);
    }
  }

  NYBBLE_DEVICE ColumnInputs OrderOf(int tile) const {
    return gathers_ ? inputs_.OrderOf(tile) : ColumnInputs();
  }

  NYBBLE_DEVICE void LoadSlotScales() {
    NYBBLE_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) {
      scales_[i] = 1;
      if (product_.slot_scales != nullptr && (kSlots == 1 || SlotOf(i) < batch_.count)) {
        scales_[i] = product_.slot_scales[batch_.first_slot + (kSlots == 1 ? 0 : SlotOf(i))];
      }
    }
  }

  NYBBLE_DEVICE void TakeTurn(int tile, std::uint32_t magnitude) {
    const Multiplier multiplier({inputs_.rows(), Inputs::kRowBytes, inputs_.count(),
                                 memory_.warp_bytes, !kIsPlain && arguments_.stages_bf16},
                                scales_);
    // A wave's second warp may only be keeping the first company.
    const bool is_needed = kIsWholeWave || tile < product_.weights.tiles_per_strip;
    if (staging_ == Staging::kConvert) {
      NYBBLE_UNROLL
      for (int i = 0; i < kOwnSlots; ++i) scales_[i] = inputs_.NotesOf(SlotOf(i)).scale;
    }
    Math::SyncLanes();
    if (kCopiesAhead && copies_ && tile + warps_ < product_.weights.tiles_per_strip)
      inputs_.Request(tile + warps_, is_grouped_);
    NYBBLE_ROLLED
    for (int i = 0; i < tiles_per_turn_; ++i) {
      // The next kernel then fills its rings as these run dry.
      if (requests_left_ <= 2) Math::ReleaseDependents();
      RangeScale range = {1, 1};
      if constexpr (Multiplier::kTakesRange)
        range = RangeScale::For(Math::FromLane(magnitude, i & 1));
      const int stage = ring_.Take();
      if (!kCopiesAhead) RequestNextTile(stage);
      const Sums parts =
          multiplier.Multiply(product_.weights, own_ + stage * tile_bytes_, range.forward);
      Sums sums = sums_.OwnOf(i);
      NYBBLE_UNROLL
      for (int j = 0; j < Sums::kCount; ++j) {
        sums.values[j] = fmaf(is_needed ? parts.values[j] : 0,
                              scales_[j % kOwnSlots] * range.inverse, sums.values[j]);
      }
      sums_.OwnOf(i) = sums;
      Math::SyncLanes();
      if (kCopiesAhead) RequestNextTile(stage);
    }
  }

  // In a turn, each strip's tile is followed by the gate's.
  NYBBLE_DEVICE void RequestNextTile(int stage) {
    const unsigned index =
        (next_in_turn_ >> gates_) * product_.weights.tiles_per_strip + next_tile_;
    const std::uint8_t* first = (next_in_turn_ & gates_) != 0 ? first_gate_tile_ : first_tile_;
    ring_.Request(stage, first + std::uint64_t{index} * static_cast<unsigned>(tile_bytes_),
                  requests_left_-- > 0);
    if (++next_in_turn_ == tiles_per_turn_) {
      next_in_turn_ = 0;
      next_tile_ += warps_;
    }
  }

  NYBBLE_DEVICE int SlotOf(int own_slot) const { return 2 * (lane_ & 3) + own_slot; }

  const FewRowsArguments& arguments_;
  std::uint8_t* const shared_;
  Batch batch_;
  const int block_;
  const Product& product_ = arguments_.product;
  const FewRowsMemory& memory_ = arguments_.memory;
  const int tile_bytes_ = Tiles::Bytes(product_.weights);
  const int warps_ = arguments_.warps;
  const int warp_ = WarpIndex<Math>();
  const int lane_ = LaneIndex();
  std::uint8_t* const own_ = shared_ + warp_ * memory_.warp_bytes;
  Inputs inputs_{product_, batch_, own_ + memory_.inputs_at, lane_};
  typename RingChoice<Math, Tiles::kMaxBytes>::Type ring_{own_, memory_, tile_bytes_};

  const int first_strip_ = block_ * arguments_.block_strips + min(block_, arguments_.longer_blocks);
  const int strips_ = arguments_.block_strips + (block_ < arguments_.longer_blocks ? 1 : 0);
  const bool is_grouped_ = kRoutes || (!kIsPlain && arguments_.is_grouped);
  const Staging staging_ = kIsPlain ? Staging::kCopy : arguments_.staging;
  const bool copies_ = staging_ == Staging::kCopy;
  const bool takes_floats_ = kTakesFloats && staging_ == Staging::kFloats;
  const bool gathers_ = kCanGather && staging_ == Staging::kGather;
  const int gates_ = arguments_.gates;
  const int tiles_per_turn_ = strips_ << gates_;
  const std::uint8_t* first_tile_ = product_.weights.Tile(batch_.place, first_strip_, 0);
  const std::uint8_t* first_gate_tile_ = product_.gate.Tile(batch_.place, first_strip_, 0);
  Totals sums_{arguments_, inputs_, shared_, warp_, first_strip_, strips_};
  float scales_[kOwnSlots] = {};  // What the staged inputs must be multiplied by.
  int next_tile_ = warp_;
  int next_in_turn_ = 0;
  int requests_left_ =
      (arguments_.turns - (warp_ < arguments_.busier_warps ? 0 : 1)) * tiles_per_turn_;
};

// A warp that copies for itself needs more registers, on chips where kernels do not overlap anyway.
template <typename Math, int kIndex>
inline constexpr int kFewRowsResidents =
    requires { typename Math::Ring; } ? kTiles[kIndex].blocks_per_multiprocessor : 1;

template <typename Math, int kIndex>
inline constexpr int kFewRowsThreads = kLanes * kTiles[kIndex].MostWarps(Math::kUnit);

template <typename Tiles, typename Math, int kIndex, int kSlots = kTiles[kIndex].slots>
__global__ void __launch_bounds__((kFewRowsThreads<Math, kIndex>),
                                  (kFewRowsResidents<Math, kIndex>))
    FewRowsProduct(const NYBBLE_GRID_CONSTANT FewRowsArguments arguments) {
  if constexpr (kTiles[kIndex].RunsOn(Math::kUnit, Tiles::kKind)) {
    const Routing& routing = arguments.product.routing;
    Batch batch = {0, 0, 0, routing.slots};
    auto block = static_cast<int>(blockIdx.x);
    if (routing.offsets != nullptr) {
      // There are blocks for every slot, since any might start a batch.
      const auto slot = static_cast<int>(blockIdx.x / arguments.blocks);
      block -= slot * arguments.blocks;
      Math::FollowPrevious();
      batch = FindBatchAt<Math>(routing, kSlots, slot);
      if (blockIdx.x == 0) ReportBadOffsets(routing);
      if (batch.count <= 0) return;
    }
    FewRowsWarp<Tiles, Math, kSlots>(arguments, Math::SharedMemory(), UniformBatch<Math>(batch),
                                     block)
        .Run();
  }
}

// The same for a dense product of f16 with several slots. That is limited by its instructions, and
// so gains by leaving the other cases out.
template <typename Tiles, typename Math, int kIndex, int kSlots = kTiles[kIndex].slots>
__global__ void __launch_bounds__((kFewRowsThreads<Math, kIndex>),
                                  (kFewRowsResidents<Math, kIndex>))
    PlainRowsProduct(const NYBBLE_GRID_CONSTANT FewRowsArguments arguments) {
  if constexpr (Math::kUnit.multiplies_codes) {
    FewRowsWarp<Tiles, Math, kSlots, FewRowsCase::kPlain>(
        arguments, Math::SharedMemory(), {.count = arguments.product.routing.slots},
        static_cast<int>(blockIdx.x))
        .Run();
  }
}

// For `OwnRouting`. Its warps start as those of a dense product, and then find their batch.
template <typename Tiles, typename Math>
__global__ void __launch_bounds__((kLanes * OwnRouting::kMostWarps), 2)
    RoutedProduct(const NYBBLE_GRID_CONSTANT FewRowsArguments arguments) {
  if constexpr (Math::kUnit.FusesSteps()) {
    const auto block = static_cast<int>(blockIdx.x / arguments.own_routing.top);
    FewRowsWarp<Tiles, Math, 1, FewRowsCase::kRouted>(arguments, Math::SharedMemory(), OneRow(),
                                                      block)
        .Run();
  }
}

template <typename FirstTiles, typename SecondTiles, typename Math>
__global__ void __launch_bounds__((kFewRowsThreads<Math, 0>), (kFewRowsResidents<Math, 0>))
    FewRowsProducts(const NYBBLE_GRID_CONSTANT FewRowsPair pair) {
  if constexpr (Math::kUnit.FusesSteps()) {
    const auto block = static_cast<int>(blockIdx.x);
    if (block < pair.first.blocks) {
      FewRowsWarp<FirstTiles, Math, 1>(pair.first, Math::SharedMemory(), OneRow(), block).Run();
    } else {
      FewRowsWarp<SecondTiles, Math, 1>(pair.second, Math::SharedMemory(), OneRow(),
                                        block - pair.first.blocks)
          .Run();
    }
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_FEW_ROWS_CUH_
