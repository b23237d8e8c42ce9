// Where the warps of a few-rows block with one slot keep their sums, and how those become y.
//
// The next kernel is waiting, and a warp that works alone takes several cycles for an instruction
// and dozens for a branch. So the usual cases run straight through.
//
// A warp finishes a strip. Each lane adds up one vector of every warp's sums, which is two parts of
// two rows. Its two halves share out the warps, or else one takes the gate's sums.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ONE_ROW_SUMS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ONE_ROW_SUMS_CUH_

#include <bit>
#include <cstddef>
#include <cstdint>

#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/kernels/prologue.cuh"
#include "backends/gpu/kernels/routing.cuh"
#include "backends/gpu/matrix/kernels/policy.cuh"
#include "backends/gpu/matrix/kernels/staged_inputs.cuh"
#include "backends/gpu/matrix/kernels/token_choices.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {

template <typename Math, typename Inputs, bool kRoutes>
class OneRowSums {
  using Sums = LaneSums<1>;
  static constexpr int kTileBytes = kLanes * sizeof(Sums);
  static constexpr bool kCanCombine = kRoutes && HasClusters<Math>;

 public:
  NYBBLE_DEVICE OneRowSums(const FewRowsArguments& arguments, const Inputs& inputs,
                           std::uint8_t* shared, int warp, int first_strip, int strips)
      : arguments_(arguments),
        inputs_(inputs),
        shared_(shared),
        warp_(warp),
        first_strip_(first_strip),
        strips_(strips) {}

  // This lane's, for one of a turn's tiles.
  NYBBLE_DEVICE Sums& OwnOf(int in_turn) const {
    return *reinterpret_cast<Sums*>(shared_ + own_at_ + in_turn * kTileBytes);
  }

  // Left to the end, its loads would queue behind the next kernel's weights.
  NYBBLE_DEVICE void FindOutputs(const Batch& batch) {
    int row = 0;
    if constexpr (kRoutes) {
      row = own_.scatters ? own_.RankOf(blockIdx.x) : batch.first_slot;
    } else if (arguments_.is_grouped) {
      row = DestinationRow(product_, batch.first_slot);
    }
    if (lane_ == 0) {
      inputs_.NotesOf(0).expert = batch.expert;
      inputs_.NotesOf(0).y_row = row;
    }
    row_ = row;
    LoadAddend(warp_);
  }

  NYBBLE_DEVICE void Finish() {
    // Or ptxas keeps what it has worked out from the lane in registers, all through the product.
    lane_ = Math::FromLane(lane_, lane_);
    row_ = inputs_.NotesOf(0).y_row;
    if (Combines()) ExpectTerms();
    __syncthreads();
    NYBBLE_ROLLED
    for (int strip = warp_; strip < strips_;) {
      FinishStrip(strip);
      strip += arguments_.warps;
      if (strip < strips_) LoadAddend(strip);
    }
  }

 private:
  struct Totals {
    float value;
    float gate;
    float squares;
  };

  NYBBLE_DEVICE int ColumnOf(int strip) const {
    return (first_strip_ + strip) * kStripRows + (lane_ >> 1 & 7) + (lane_ & 1) * 8;
  }
  NYBBLE_DEVICE bool Writes(int strip) const {
    return lane_ < kStripRows && strip < strips_ && ColumnOf(strip) < outputs_.columns &&
           row_ != kNoRow;
  }
  NYBBLE_DEVICE std::uint8_t* OutputAt(int strip) const {
    return outputs_.data + row_ * outputs_.row_bytes + ColumnOf(strip) * outputs_.column_bytes;
  }

  NYBBLE_DEVICE bool Combines() const { return kCanCombine && own_.combines(); }
  NYBBLE_DEVICE std::uint8_t* CombinedAt(int strip) const {
    return own_.combined.data + ColumnOf(strip) * own_.combined.column_bytes;
  }

  NYBBLE_DEVICE void LoadAddend(int strip) {
    if (Combines()) {
      if (own_.combined.accumulate && row_ == 0 && Writes(strip))
        addend_.Load(CombinedAt(strip), own_.combined.dtype);
    } else if (outputs_.accumulate && Writes(strip)) {
      addend_.Load(OutputAt(strip), outputs_.dtype);
    }
  }

  NYBBLE_DEVICE Totals AddUp(int strip) const {
    constexpr int kAtOnce = 4;
    const int gates = arguments_.gates;
    const int half = lane_ >> 4;
    const int step = 2 - gates;
    const int sums_at = memory_.sums_at + ((strip << gates) + (half & gates)) * kTileBytes +
                        (lane_ & 15) * int{sizeof(Vector)};
    const int squares_at = memory_.inputs_at + inputs_.SquaresAt(0);
    float upper = 0;
    float lower = 0;
    float squares = 0;
    int first = 0;
    NYBBLE_ROLLED
    do {
      Vector parts[kAtOnce] = {};
      float own_squares[kAtOnce] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int warp = first + i * step + (half & ~gates);
        if (warp >= arguments_.warps) continue;
        const std::uint8_t* memory = shared_ + warp * memory_.warp_bytes;
        parts[i] = *reinterpret_cast<const Vector*>(memory + sums_at);
        own_squares[i] = *reinterpret_cast<const float*>(memory + squares_at);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const auto part = [&](int word) { return std::bit_cast<float>(parts[i].words[word]); };
        upper += part(0) + part(2);
        lower += part(1) + part(3);
        squares += own_squares[i];
      }
      first += kAtOnce * step;
    } while (first < arguments_.warps);
    const bool is_lower = (lane_ & 1) != 0;
    const float own = (is_lower ? lower : upper) + Math::FromLaneApart(is_lower ? upper : lower, 1);
    const float other = Math::FromLaneApart(own, 16);
    const float other_squares = Math::FromLaneApart(squares, 16);
    if (gates != 0) return {own, other, squares};
    return {own + other, 0, squares + other_squares};
  }

  NYBBLE_DEVICE void FinishStrip(int strip) const {
    const bool writes = Writes(strip);
    StoredValue bias;
    if (outputs_.has_bias && writes)
      bias.Load(product_.bias.Address(inputs_.NotesOf(0).expert, ColumnOf(strip)),
                product_.bias.dtype);
    const Totals totals = AddUp(strip);
    const float squares = outputs_.is_normalized ? totals.squares : 0;
    const float inverse_rms = rsqrtf(squares * outputs_.inverse_inputs + outputs_.epsilon);
    const float scale = outputs_.is_normalized ? inverse_rms : 1;
    float value = totals.value * scale + bias.Widen<Math>(product_.bias.dtype);
    if (arguments_.gates != 0 && outputs_.activation == Activation::kSilu) {
      value *= Activate<Math>(Activation::kSilu, totals.gate * scale);
    } else if (arguments_.gates != 0 || outputs_.activation != Activation::kNone) {
      const bool is_gated = arguments_.gates != 0;
      value = Activate<Math>(outputs_.activation, is_gated ? totals.gate * scale : value) *
              (is_gated ? value : 1);
    }
    if (outputs_.accumulate) value += addend_.Widen<Math>(outputs_.dtype);
    if (Combines()) Combine(strip, value);
    if (writes) Math::Store(OutputAt(strip), outputs_.dtype, value);
    ReportOverflow(squares, product_.routing.faults);
  }

  NYBBLE_DEVICE void ExpectTerms() const {
    if constexpr (kCanCombine) {
      if (row_ != 0) return;
      const int columns = min(strips_ * kStripRows, outputs_.columns - first_strip_ * kStripRows);
      typename Math::Inbox(&ChoiceIn<Math>(own_).inbox)
          .Expect(columns * (own_.top - 1) * int{sizeof(float)});
    }
  }

  // The steps that `CombineRows` would take with what y holds. The row of y is the block's rank.
  NYBBLE_DEVICE void Combine(int strip, float value) const {
    if constexpr (kCanCombine) {
      OwnChoice& choice = ChoiceIn<Math>(own_);
      const typename Math::Inbox inbox(&choice.inbox);
      float* terms = reinterpret_cast<float*>(&choice + 1) +
                     (ColumnOf(strip) - first_strip_ * kStripRows) * own_.top;
      const float term = RoundTo<Math>(outputs_.dtype, value) * choice.weight;
      if (row_ != 0) {
        if (Writes(strip)) inbox.template Send<1>(0, terms + row_, &term);
        return;
      }
      inbox.Wait();
      if (!Writes(strip)) return;
      float sum = 0.0F + term;
      NYBBLE_UNROLL
      for (int rank = 1; rank < kMaxSplits; ++rank) {
        if (rank < own_.top) sum += terms[rank];
      }
      if (own_.combined.accumulate) sum += addend_.Widen<Math>(own_.combined.dtype);
      Math::Store(CombinedAt(strip), own_.combined.dtype, sum);
    }
  }

  const FewRowsArguments& arguments_;
  const Inputs inputs_;
  std::uint8_t* const shared_;
  const int warp_;
  const int first_strip_;
  const int strips_;
  const Product& product_ = arguments_.product;
  const FewRowsMemory& memory_ = arguments_.memory;
  const FewRowsOutputs& outputs_ = arguments_.outputs;
  const OwnRouting& own_ = arguments_.own_routing;
  int lane_ = LaneIndex();
  const int own_at_ = warp_ * memory_.warp_bytes + memory_.sums_at + lane_ * int{sizeof(Sums)};
  int row_ = 0;         // Of y.
  StoredValue addend_;  // What y holds, if the product is added to it.
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ONE_ROW_SUMS_CUH_
