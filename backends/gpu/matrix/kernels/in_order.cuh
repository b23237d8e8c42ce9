// The product for one row with `batch_invariant`. It gives the bits of the many-rows and Hopper
// kernels: the same decoded weights, the same splits of K, and each split's steps in order.
//
// So a warp takes one split of one strip, whose tiles come through a ring of its own. The block
// shares a copy of x.
//
// x is contiguous, aligned f16.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_IN_ORDER_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_IN_ORDER_CUH_

#include <cstdint>

#include "backends/gpu/matrix/kernels/copies.cuh"
#include "backends/gpu/matrix/kernels/staged_inputs.cuh"
#include "backends/gpu/matrix/kernels/tile_ring.cuh"
#include "backends/gpu/matrix/kernels/tile_sums.cuh"
#include "backends/gpu/matrix/tiles.h"
#include "backends/gpu/tile_decoder.h"

namespace nybble::gpu {

// As `NoPairing` describes it, for one warp that writes the gate's strip and then the weights'.
struct OwnPairing {
  bool has_pair;
  bool has_gate;
  Octet* gate;

  NYBBLE_DEVICE bool is_paired() const { return has_pair; }
  NYBBLE_DEVICE bool is_gate() const { return has_gate; }
  NYBBLE_DEVICE void PassGate(Octet& values) const {
    if (!has_gate) MultiplyEach(values, *gate);
    *gate = values;
  }
};

template <typename Tiles, typename Math>
class InOrderWarp {
  using Decoder = TileDecoder<Tiles, Math>;
  using Sums = LaneSums<2>;

 public:
  NYBBLE_DEVICE InOrderWarp(const InOrderArguments& arguments, std::uint8_t* shared)
      : arguments_(arguments), shared_(shared) {}

  NYBBLE_DEVICE void Run() {
    NYBBLE_ROLLED
    for (int stage = 0; stage < memory_.stages; ++stage) RequestNextTile(stage);
    const RangeScale ranges[2] = {WeightRange(product_.weights, 0),
                                  WeightRange(MatrixOf(arguments_.gates), 0)};
    Math::WaitForPrerequisites();
    if (requests_left_ <= 0) Math::ReleaseDependents();
    CopyInputs();
    OwnSumsOf(warp_) = Multiply(part_ == 0 ? ranges[0].forward : ranges[1].forward);
    __syncthreads();
    if (strip_ < product_.weights.strips && in_strip_ == 0) Finish(ranges);
  }

 private:
  NYBBLE_DEVICE const PackedMatrix& MatrixOf(int part) const {
    return part == 0 ? product_.weights : product_.gate;
  }

  NYBBLE_DEVICE Sums& OwnSumsOf(int warp) const {
    return reinterpret_cast<Sums*>(shared_ + warp * memory_.warp_bytes + memory_.sums_at)[lane_];
  }

  NYBBLE_DEVICE void RequestNextTile(int stage) {
    ring_.Request(stage, next_tile_, requests_left_-- > 0);
    next_tile_ += tile_bytes_;
  }

  // With zeros to the end of the last tile.
  NYBBLE_DEVICE void CopyInputs() const {
    const int columns = product_.weights.tiles_per_strip * Tiles::kDepth;
    NYBBLE_ROLLED
    for (int column = static_cast<int>(threadIdx.x) * Octet::kSize; column < columns;
         column += static_cast<int>(blockDim.x) * Octet::kSize) {
      StartVectorCopy<Math>(inputs_ + 2 * column,
                            static_cast<const std::uint16_t*>(product_.x.data) + column,
                            column < static_cast<int>(product_.x.columns));
    }
    FinishCopies<Math>();
    __syncthreads();
  }

  NYBBLE_DEVICE Sums Multiply(float range) {
    // All of the instruction's 8 columns get the row.
    const std::uint8_t* inputs =
        inputs_ + 2 * tiles_.begin * Tiles::kDepth + (lane_ >> 3) * sizeof(Vector);
    Sums sums = {};
    NYBBLE_ROLLED
    for (int left = tiles_.end - tiles_.begin; left > 0; --left, inputs += 2 * Tiles::kDepth) {
      const int stage = ring_.Take();
      const Decoder decoder(product_.weights, own_ + stage * tile_bytes_, lane_, range);
      NYBBLE_UNROLL
      for (int slice = 0; slice < Tiles::kSlices; ++slice)
        MultiplySlice(decoder, slice, inputs + 2 * slice * kSliceDepth, sums);
      Math::SyncLanes();
      RequestNextTile(stage);
      // The next kernel then fills its rings as these run dry.
      if (requests_left_ <= 0) Math::ReleaseDependents();
    }
    return sums;
  }

  static NYBBLE_DEVICE void MultiplySlice(const Decoder& decoder, int slice,
                                          const std::uint8_t* inputs, Sums& sums) {
    const typename Decoder::Slice fetched = decoder.Fetch(slice);
    NYBBLE_UNROLL
    for (int step = 0; step < SliceOperands::kSteps; step += 2) {
      const Vector columns = Math::LoadMatrices(inputs + step * 2 * sizeof(Vector));
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        Vector weights;
        decoder.DecodeStep(fetched, step + i, weights.words);
        Math::MultiplyNarrow(sums.values, weights.words, columns.words + 2 * i);
      }
    }
  }

  // The ring is free by now, so the sums pass through it.
  NYBBLE_DEVICE void Finish(const RangeScale (&ranges)[2]) const {
    Octet gate = {};
    NYBBLE_ROLLED
    for (int part = arguments_.gates; part >= 0; --part) {
      Octet total = {};
      NYBBLE_ROLLED
      for (int split = 0; split < 1 << arguments_.split_shift; ++split) {
        const Sums sums = OwnSumsOf(warp_ + (part << arguments_.split_shift) + split);
        NYBBLE_UNROLL
        for (int i = 0; i < Sums::kCount; ++i) total.values[i] += sums.values[i];
      }
      const StripWriter<Math, OwnPairing> writer(
          product_, OneRow(), strip_, part == 0 ? ranges[0].inverse : ranges[1].inverse, lane_,
          reinterpret_cast<float*>(own_),
          {.has_pair = arguments_.gates != 0, .has_gate = part != 0, .gate = &gate});
      writer.template Write<1>(0, [&](int /*pass*/) { return total; });
    }
  }

  const InOrderArguments& arguments_;
  std::uint8_t* const shared_;
  const Product& product_ = arguments_.product;
  const FewRowsMemory& memory_ = arguments_.memory;
  const int tile_bytes_ = Tiles::Bytes(product_.weights);
  const int warp_ = WarpIndex<Math>();
  const int lane_ = LaneIndex();
  std::uint8_t* const own_ = shared_ + warp_ * memory_.warp_bytes;
  std::uint8_t* const inputs_ = shared_ + arguments_.inputs_at;
  typename RingChoice<Math, Tiles::kMaxBytes>::Type ring_{own_, memory_, tile_bytes_};

  // A strip's warps take the splits of the weights, and then those of any gate.
  const int strip_shift_ = arguments_.split_shift + arguments_.gates;
  const int strip_ =
      static_cast<int>(blockIdx.x) * arguments_.block_strips + (warp_ >> strip_shift_);
  const int in_strip_ = warp_ & ((1 << strip_shift_) - 1);
  const int part_ = in_strip_ >> arguments_.split_shift;
  const TileRange tiles_ =
      TileRange::OfSplit(product_.weights, in_strip_ & ((1 << arguments_.split_shift) - 1),
                         1U << arguments_.split_shift);
  // Strips past the matrix's edge repeat its last.
  const std::uint8_t* next_tile_ =
      MatrixOf(part_).Tile(0, min(strip_, product_.weights.strips - 1), tiles_.begin);
  int requests_left_ = tiles_.end - tiles_.begin;
};

template <typename Tiles, typename Math, int kIndex, int kThreads = kTiles[kIndex].threads()>
__global__ void __launch_bounds__(kThreads, 2)
    InOrderProduct(const NYBBLE_GRID_CONSTANT InOrderArguments arguments) {
  if constexpr (kTiles[kIndex].RunsOn(Math::kUnit, Tiles::kKind))
    InOrderWarp<Tiles, Math>(arguments, Math::SharedMemory()).Run();
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_IN_ORDER_CUH_
