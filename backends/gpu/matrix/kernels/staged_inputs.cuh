// One warp's stretch of a batch's rows of x, a tile deep, in shared memory.
//
// x and what multiplies it are whole vectors. 16-bit values with no factors keep their bits. Others
// become f16: each stretch of each row gets its own power of two, and the norm is left for the
// sums, so nothing needs the whole row first.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_STAGED_INPUTS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_STAGED_INPUTS_CUH_

#include <bit>
#include <cstdint>

#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/prologue.cuh"
#include "backends/gpu/kernels/routing.cuh"
#include "backends/gpu/matrix/kernels/copies.cuh"
#include "backends/gpu/matrix/tiles.h"

namespace nybble::gpu {

// What follows a row that was converted.
struct RowNotes {
  float scale;    // Of this stretch.
  float squares;  // Of all this warp's stretches.
  // For a single slot, so that they take no registers.
  int expert;
  int y_row;
};

// What a multiplier is given of them.
struct StagedRows {
  const std::uint8_t* first;
  int row_bytes;
  int count;
  int warp_pitch;  // From one warp's rows to the next's.
  bool is_bf16;

  // Slots past the last repeat it.
  NYBBLE_DEVICE const std::uint8_t* Of(int slot) const {
    return first + min(slot, count - 1) * row_bytes;
  }
};

// What it gives back. Lane 4r + c has rows r and r + 8 of slots 2c and 2c + 1. Of a single slot it
// has a part of them.
template <int kSlots>
struct alignas(8 * kSlots) LaneSums {
  static constexpr int kOwnSlots = kSlots;
  static constexpr int kCount = 2 * kSlots;
  float values[kCount];  // By row, then slot.
};

template <typename Math, int kDepth, int kSlots>
class StagedInputs {
  // The lanes that stage one row, and so the rows that a warp stages in one pass.
  static constexpr int kRowLanes = kDepth / Octet::kSize;
  static constexpr int kPassRows = kLanes / kRowLanes;
  static constexpr int kPasses = CeilDiv(kSlots, kPassRows);

 public:
  static constexpr int kRowBytes = FewRowsMemory::InputRowBytes(kDepth);

  NYBBLE_DEVICE StagedInputs(const Product& product, const Batch& batch, std::uint8_t* rows,
                             int lane)
      : product_(product), rows_(rows), count_(kSlots == 1 ? 1 : batch.count), lane_(lane) {
    const int index = kSlots == 1 ? 0 : lane;
    if (index >= count_) return;
    const int slot = batch.first_slot + index;
    source_row_ = product.slot_scales != nullptr ? slot : gpu::SourceRow(product.routing, slot);
  }

  // For a single slot.
  NYBBLE_DEVICE void set_source_row(int row) { source_row_ = row; }

  NYBBLE_DEVICE const std::uint8_t* rows() const { return rows_; }
  NYBBLE_DEVICE int count() const { return count_; }

  // Slots past the last repeat it.
  NYBBLE_DEVICE RowNotes& NotesOf(int slot) const {
    return *reinterpret_cast<RowNotes*>(rows_ + min(slot, count_ - 1) * kRowBytes + kDepth * 2);
  }

  // Of a slot's `RowNotes::squares`, from the first row.
  NYBBLE_DEVICE int SquaresAt(int slot) const {
    return static_cast<int>(reinterpret_cast<std::uint8_t*>(&NotesOf(slot).squares) - rows_);
  }

  // Starts copying 16-bit values. A dense product's slots are its rows, which is quicker.
  NYBBLE_DEVICE void Request(int tile, bool is_grouped) const {
    const TensorView& x = product_.x;
    const auto* column =
        static_cast<const std::uint16_t*>(x.data) + static_cast<unsigned>(Column(tile));
    const auto pitch = static_cast<int>(x.row_stride);
    if (kSlots > 1 && !is_grouped) {
      const std::uint16_t* from = column + std::int64_t{Slot(0)} * pitch;
      const bool exists = Exists(0, tile);
      auto* to = reinterpret_cast<std::uint8_t*>(Place(0));
      NYBBLE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass, from += kPassRows * pitch) {
        if (Slot(pass) < count_)
          StartVectorCopy<Math, /*kIsCached=*/true>(to + pass * kPassRows * kRowBytes, from,
                                                    exists);
      }
      return;
    }
    NYBBLE_ROLLED
    for (int pass = 0; pass * kPassRows < count_; ++pass) {
      const int row = SourceRow(pass);
      if (Slot(pass) >= count_) continue;
      StartVectorCopy<Math, /*kIsCached=*/true>(Place(pass), column + std::int64_t{row} * pitch,
                                                Exists(row, tile));
    }
  }

  // The whole block starts copying a row of 16-bit values, for `Gather`.
  NYBBLE_DEVICE void RequestWholeRow(std::uint8_t* to) const {
    ForEachColumn(product_.x.columns, [&](std::int64_t column) {
      StartVectorCopy<Math>(to + 2 * column,
                            static_cast<const std::uint16_t*>(product_.x.data) + column,
                            /*reads=*/true);
    });
  }

  NYBBLE_DEVICE void PrefetchOrder(int tile) const {
    if (Column(tile) < static_cast<int>(product_.weights.info.reordered_columns))
      Math::Prefetch(product_.input_order + Column(tile));
  }
  NYBBLE_DEVICE ColumnInputs OrderOf(int tile) const { return {product_, Column(tile)}; }

  NYBBLE_DEVICE void Gather(const std::uint8_t* whole_row, const ColumnInputs& order) const {
    if (Slot(0) == 0) *Place(0) = order.Gather(reinterpret_cast<const std::uint16_t*>(whole_row));
  }

  NYBBLE_DEVICE void Convert(int tile, bool is_first) const {
    const TensorView& x = product_.x;
    StoredOctet stored[kPasses] = {};
    NYBBLE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = SourceRow(pass);
      if (Exists(row, tile)) stored[pass].Load(VectorAddress(x, row, Column(tile)), x.dtype);
    }
    Octet factors = {};
    if (product_.ScalesInputs())
      factors = InputFactors<Math, /*kAreWhole=*/true>(product_, Column(tile));
    NYBBLE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kPassRows >= count_) break;
      Octet inputs = Widen<Math>(stored[pass], x.dtype);
      float squares = 0;
      if (product_.ScalesInputs()) {
        squares = Math::SumAmongLanes(SumOfSquares(inputs), kRowLanes);
        MultiplyEach(inputs, factors);
      }
      const auto range = RangeScale::For(Math::LargestAmongLanes(
          std::bit_cast<std::uint32_t>(LargestMagnitude(inputs)), kRowLanes));
      if (Slot(pass) >= count_) continue;
      *Place(pass) = ToHalves<Math>(inputs, range.forward);
      if (lane_ % kRowLanes != 0) continue;
      RowNotes& notes = NotesOf(Slot(pass));
      notes.scale = range.inverse;
      notes.squares = squares + (is_first ? 0 : notes.squares);
    }
  }

  // The same with no branches, for `Staging::kFloats`. It returns the stretch's scale.
  NYBBLE_DEVICE float ConvertFloats(int tile, bool is_first) const {
    const auto column = static_cast<unsigned>(Column(tile));
    const auto* row = static_cast<const float*>(product_.x.data) +
                      std::int64_t{source_row_} * static_cast<int>(product_.x.row_stride);
    const auto* weight = static_cast<const float*>(product_.norm_weight.data);
    const bool exists = Exists(source_row_, tile) && Slot(0) == 0;
    Octet inputs = {};
    Octet factors = {1, 1, 1, 1, 1, 1, 1, 1};
    if (exists) inputs = LoadVectors<Math>(row + column, DType::kF32);
    if (exists && weight != nullptr) factors = LoadVectors<Math>(weight + column, DType::kF32);
    const float squares = Math::SumAmongLanes(SumOfSquares(inputs));
    MultiplyEach(inputs, factors);
    const auto range = RangeScale::For(
        Math::LargestAmongLanes(std::bit_cast<std::uint32_t>(LargestMagnitude(inputs))));
    if (Slot(0) == 0) *Place(0) = ToHalves<Math>(inputs, range.forward);
    if (lane_ == 0) NotesOf(0).squares = squares + (is_first ? 0 : NotesOf(0).squares);
    return range.inverse;
  }

  // It belongs to the model, and so is probably in no cache.
  NYBBLE_DEVICE void PrefetchNormWeight(int tile) const {
    if (!product_.IsNormalized() || Column(tile) >= static_cast<int>(product_.x.columns)) return;
    Math::Prefetch(VectorAddress(product_.norm_weight, 0, Column(tile)));
  }

 private:
  // These say where this lane's octet lies.
  NYBBLE_DEVICE int Column(int tile) const {
    return tile * kDepth + (lane_ & (kRowLanes - 1)) * Octet::kSize;
  }
  NYBBLE_DEVICE int Slot(int pass) const {
    return pass * kPassRows + static_cast<int>(static_cast<unsigned>(lane_) / kRowLanes);
  }
  NYBBLE_DEVICE Vector* Place(int pass) const {
    return reinterpret_cast<Vector*>(rows_ + Slot(pass) * kRowBytes) + (lane_ & (kRowLanes - 1));
  }
  NYBBLE_DEVICE int SourceRow(int pass) const {
    return kSlots == 1 ? source_row_ : Math::FromLane(source_row_, Slot(pass));
  }
  NYBBLE_DEVICE bool Exists(int row, int tile) const {
    return row != kNoRow && Column(tile) < static_cast<int>(product_.x.columns);
  }

  const Product& product_;
  std::uint8_t* const rows_;
  const int count_;
  const int lane_;
  int source_row_ = kNoRow;  // Of the only slot, or else of the one with this lane's number.
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_STAGED_INPUTS_CUH_
