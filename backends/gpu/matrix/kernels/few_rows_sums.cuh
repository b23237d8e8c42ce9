// Where the warps of a few-rows block with several slots keep their sums, and how those become y.
//
// A warp finishes a piece at a time, and each lane one sum of it. A piece is two slots of a strip.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_FEW_ROWS_SUMS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_FEW_ROWS_SUMS_CUH_

#include <cstdint>

#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/kernels/prologue.cuh"
#include "backends/gpu/kernels/routing.cuh"
#include "backends/gpu/matrix/kernels/policy.cuh"
#include "backends/gpu/matrix/kernels/staged_inputs.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {

template <typename Math, typename Inputs>
class FewRowsSums {
  using Sums = LaneSums<2>;
  static constexpr int kTileBytes = kLanes * sizeof(Sums);

 public:
  NYBBLE_DEVICE FewRowsSums(const FewRowsArguments& arguments, const Inputs& inputs,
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

  // Left to the end, this load would queue behind the next kernel's weights.
  NYBBLE_DEVICE void FindOutputs(const Batch& batch) {
    batch_ = batch;
    if (outputs_.accumulate) LoadAddend(FindOutput(warp_));
  }

  // The next kernel is waiting, so the first outputs are found while other warps are still at work.
  NYBBLE_DEVICE void Finish() {
    const int pieces = strips_ << PieceShift();
    int piece = warp_;
    Output output = FindOutput(piece);
    __syncthreads();
    NYBBLE_ROLLED
    while (piece < pieces) {
      FinishOutput(piece, output);
      piece += arguments_.warps;
      if (piece >= pieces) return;
      output = FindOutput(piece);
      if (outputs_.accumulate) LoadAddend(output);
    }
  }

 private:
  struct Output {
    int slot;
    int column;
    std::uint8_t* address;  // Null if there is nothing to write.
  };

  // Those of two slots lie together, shuffled so that neither writers nor readers share a bank.
  NYBBLE_DEVICE int FindOwn() const {
    const int place = (lane_ & 3) * 8 + ((lane_ >> 2) ^ (lane_ & 3) * 2);
    const int offset = warp_ * memory_.warp_bytes + memory_.sums_at + place * int{sizeof(Sums)};
    return Math::FromLane(offset, lane_);  // Or ptxas works it out again for every tile.
  }

  // A strip has a power of two of pieces.
  NYBBLE_DEVICE int PieceShift() const {
    return (inputs_.count() > 2 ? 1 : 0) + (inputs_.count() > 4 ? 1 : 0);
  }
  // Of this lane's sum, among its strip's.
  NYBBLE_DEVICE int IndexIn(int piece) const {
    return (piece & ((1 << PieceShift()) - 1)) * kLanes + lane_;
  }

  NYBBLE_DEVICE Output FindOutput(int piece) const {
    const unsigned index = IndexIn(piece);
    const unsigned place = index / Sums::kCount;
    const unsigned row = (place % 8) ^ (place / 8 * 2);
    const unsigned in_strip = row + index / Sums::kOwnSlots % 2 * 8;
    const int strip = piece >> PieceShift();
    Output output = {.slot = static_cast<int>(place / 8 * 2 + index % 2),
                     .column = (first_strip_ + strip) * kStripRows + static_cast<int>(in_strip),
                     .address = nullptr};
    if (strip >= strips_ || output.slot >= inputs_.count() || output.column >= outputs_.columns) {
      return output;
    }
    const int slot = batch_.first_slot + output.slot;
    const int y_row = arguments_.is_grouped ? DestinationRow(product_, slot) : slot;
    if (y_row == kNoRow) return output;
    output.address =
        outputs_.data + y_row * outputs_.row_bytes + output.column * outputs_.column_bytes;
    return output;
  }

  NYBBLE_DEVICE void LoadAddend(const Output& output) {
    if (output.address != nullptr) addend_.Load(output.address, outputs_.dtype);
  }

  // The total of what every warp has at one place in its memory.
  NYBBLE_DEVICE float AddUpWarps(int offset) const {
    const auto part = [&](int warp) {
      return *reinterpret_cast<const float*>(shared_ + offset + warp * memory_.warp_bytes);
    };
    float total = 0;
    int warp = 0;
    NYBBLE_ROLLED
    for (; warp + 4 <= arguments_.warps; warp += 4) {
      total += (part(warp) + part(warp + 1)) + (part(warp + 2) + part(warp + 3));
    }
    NYBBLE_ROLLED
    for (; warp < arguments_.warps; ++warp) total += part(warp);
    return total;
  }

  NYBBLE_DEVICE float Total(int in_turn, int piece) const {
    return AddUpWarps(memory_.sums_at + in_turn * kTileBytes + IndexIn(piece) * 4);
  }

  NYBBLE_DEVICE void FinishOutput(int piece, const Output& output) const {
    StoredValue bias;
    if (outputs_.has_bias && output.address != nullptr) {
      bias.Load(product_.bias.Address(batch_.expert, output.column), product_.bias.dtype);
    }
    const bool is_gated = arguments_.gates != 0;
    const int in_turn = piece >> PieceShift() << arguments_.gates;
    float value = Total(in_turn, piece);
    float scale = 1;
    float squares = 0;
    if (outputs_.is_normalized) {
      squares = AddUpWarps(memory_.inputs_at + inputs_.SquaresAt(output.slot));
      scale = UncheckedInverseRms(squares, product_.x.columns, product_.epsilon);
      value *= scale;
    }
    if (outputs_.has_bias) value += bias.Widen<Math>(product_.bias.dtype);
    if (is_gated || outputs_.activation != Activation::kNone) {
      const float argument = is_gated ? Total(in_turn + 1, piece) * scale : value;
      value = Activate<Math>(outputs_.activation, argument) * (is_gated ? value : 1);
    }
    if (outputs_.accumulate) value += addend_.Widen<Math>(outputs_.dtype);
    if (output.address != nullptr) Math::Store(output.address, outputs_.dtype, value);
    // Last, so that the result does not wait for it.
    ReportOverflow(squares, product_.routing.faults);
  }

  const FewRowsArguments& arguments_;
  Batch batch_ = {};
  const Inputs inputs_;
  std::uint8_t* const shared_;
  const int warp_;
  const int first_strip_;
  const int strips_;
  const Product& product_ = arguments_.product;
  const FewRowsMemory& memory_ = arguments_.memory;
  const FewRowsOutputs& outputs_ = arguments_.outputs;
  const int lane_ = LaneIndex();
  const int own_at_ = FindOwn();
  StoredValue addend_;  // What y holds, if the product is added to it.
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_FEW_ROWS_SUMS_CUH_
