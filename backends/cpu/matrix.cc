#include "backends/cpu/matrix.h"

#include <algorithm>
#include <span>

#include "backends/cpu/packing.h"
#include "backends/cpu/views.h"

namespace nybble::cpu {
namespace {

// Up to this many rows, converting 16-bit weights in each tile beats storing them as f32.
constexpr int kFewDenseRows = 24;

}  // namespace

Matrix::Matrix(const Weights::Storage* weights, const TensorView& plain, const Choice& choice)
    : weights_(weights),
      plain_(plain),
      kernels_(*choice.isa.kernels),
      is_forced_(choice.is_forced),
      slabs_(form().slabs()) {
  if (weights == nullptr) return;
  loop_ = choice.LoopFor(weights->info);
  layout_.emplace(weights->info);
  format_ = kernels_.for_format(weights->info.format);
}

InputForm Matrix::form() const {
  using enum InputForm::Values;
  if (weights_ == nullptr) return {.columns = plain_.columns};
  InputForm::Values values = kBytes;
  if (loop_ == Loop::kFloat) values = kFloats;
  if (loop_ == Loop::kBf16) values = kBf16;
  if (loop_ == Loop::kWords) values = kWords;
  return {weights_->input_order, weights_->info.columns(), values};
}

void Matrix::Multiply(const PreparedInput& x, const Tile& tile, PanelFloats* sums) const {
  std::fill_n(sums, tile.panels * tile.rows, PanelFloats{});
  // The panels take turns, which reuses each slab of x while it is near. Several streams also
  // come from memory faster than one.
  for (std::int64_t slab = 0; slab < slabs_; ++slab) {
    for (int index = 0; index < tile.panels; ++index) {
      MultiplySlab(x, tile, index, slab, &sums[std::ptrdiff_t{index} * tile.rows]);
    }
    if (loop_ != Loop::kFloat) MultiplyOutliers(x, tile, slab, sums);
  }
}

// Two decoded panels stay in the first cache while all the rows pass. A slab of those rows stays in
// the second while all the panels do, and meanwhile each step fetches a part of the next.
void Matrix::MultiplyInBf16(const PreparedInput& x, const Tile& tile, PanelFloats* sums,
                            std::int64_t sums_stride) const {
  constexpr int kPanels = Bf16Step::kPanels;
  const int steps = CeilDiv(tile.panels, kPanels);
  const std::ptrdiff_t step_rows = CeilDiv(tile.rows, steps);
  Bf16Panel decoded[kPanels];
  for (std::int64_t slab = 0; slab < slabs_; ++slab) {
    const int columns = SlabColumns(x.form.columns, slab * kSlabValues);
    for (int step = 0; step < steps; ++step) {
      for (int i = 0; i < kPanels; ++i) {
        // An odd panel is taken twice.
        DecodeToBf16(tile, std::min(step * kPanels + i, tile.panels - 1), slab, decoded[i]);
      }
      const Bf16Slab* next_rows =
          x.At<Bf16Slab>(tile.first_row, (slab + 1) % slabs_) + step * step_rows;
      format_.multiply_bf16({.weights = decoded,
                             .chunks = CeilDiv(columns, kChunkValues),
                             .x = x.At<Bf16Slab>(tile.first_row, slab),
                             .rows = tile.rows,
                             .sums = sums + std::ptrdiff_t{step} * kPanels,
                             .sums_stride = sums_stride,
                             .is_first = slab == 0,
                             .ahead = reinterpret_cast<const std::uint8_t*>(next_rows),
                             .ahead_lines = CeilDiv(2 * Bf16Step::kBandRows, steps)});
    }
  }
}

// Meanwhile it fetches the panel that the next step will have in its place.
void Matrix::DecodeToBf16(const Tile& tile, int index, std::int64_t slab, Bf16Panel& to) const {
  const std::uint8_t* packed = ExpertBytes(*weights_, tile.place);
  std::int64_t next_index = index + Bf16Step::kPanels;
  std::int64_t next_slab = slab;
  if (next_index >= tile.panels) {
    // After the last slab comes the next tile, if this thread gets it.
    const bool is_last = slab + 1 == slabs_;
    next_index = index % Bf16Step::kPanels + (is_last ? tile.panels : 0);
    next_slab = is_last ? 0 : slab + 1;
  }
  const PackedSlab next = layout_->Slab(packed, tile.first_panel + next_index, next_slab);
  PrefetchScales(next);
  format_.decode_to_bf16(
      layout_->Slab(packed, tile.first_panel + index, slab), to,
      {.next = next.codes, .stream_stride = layout_->slab_code_bytes() / Lookahead::kStreams});
}

void Matrix::PrefetchScales(const PackedSlab& slab) const {
  for (std::int64_t at = 0; at < layout_->slab_scale_bytes(); at += kLineBytes) {
    __builtin_prefetch(slab.scales + at);
    asm volatile("");  // GCC deletes calls to a function that only prefetches.
  }
}

void Matrix::MultiplyOutliers(const PreparedInput& x, const Tile& tile, std::int64_t slab,
                              PanelFloats* sums) const {
  const OutlierRows rows = {x.OutliersAt(tile.first_row, slab),
                            x.OutlierCountAt(tile.first_row, slab), tile.rows};
  if (std::count(rows.counts, rows.counts + tile.rows, 0) == tile.rows) return;
  const std::uint8_t* packed = ExpertBytes(*weights_, tile.place);
  for (std::ptrdiff_t index = 0; index < tile.panels; ++index) {
    format_.multiply_outliers(layout_->Slab(packed, tile.first_panel + index, slab), rows,
                              &sums[index * tile.rows]);
  }
}

void Matrix::MultiplySlab(const PreparedInput& x, const Tile& tile, int index, std::int64_t slab,
                          PanelFloats* sums) const {
  const std::int64_t panel = tile.first_panel + index;
  PanelFloats decoded[kSlabValues];
  if (!layout_) {
    ReadPlainSlab(panel, slab, decoded);
    kernels_.multiply_float_rows(decoded, SlabColumns(plain_.columns, slab * kSlabValues),
                                 x.At<FloatSlab>(tile.first_row, slab), tile.rows, sums, {});
    return;
  }
  const std::uint8_t* packed = ExpertBytes(*weights_, tile.place);
  const PackedSlab weights = layout_->Slab(packed, panel, slab);
  const Lookahead next = LookAhead(packed, tile, index, slab);
  if (loop_ == Loop::kWords) {
    format_.multiply_word_rows(weights, x.At<WordSlab>(tile.first_row, slab), tile.rows, sums,
                               next);
    return;
  }
  if (loop_ == Loop::kFloat) {
    const auto* rows = x.At<FloatSlab>(tile.first_row, slab);
    if (tile.rows == 1 && format_.multiply_float_row != nullptr) {
      format_.multiply_float_row(weights, *rows, *sums, next);
    } else if (tile.rows <= kFewDenseRows && format_.multiply_dense_rows != nullptr) {
      format_.multiply_dense_rows(weights, rows, tile.rows, sums, next);
    } else {
      kernels_.multiply_float_rows(format_.decode(weights, decoded), weights.columns, rows,
                                   tile.rows, sums, next);
    }
    return;
  }
  // An expert with one slot takes the faster loop too. It gives the same bits.
  const auto* rows = x.At<QuantizedSlab>(tile.first_row, slab);
  if (loop_ == Loop::kOneRow || (tile.rows == 1 && !is_forced_)) {
    for (int row = 0; row < tile.rows; ++row) {
      format_.multiply_quantized_row(weights, rows[row], sums[row], next);
    }
  } else {
    format_.multiply_quantized_rows(weights, rows, tile.rows, sums, next);
  }
}

// While a tile's panels take their turns at one slab, each fetches a part of all their next ones.
// After the last slab, those are the first of the next tile, which this thread is likely to get.
Lookahead Matrix::LookAhead(const std::uint8_t* packed, const Tile& tile, int index,
                            std::int64_t slab) const {
  const bool last = slab + 1 == slabs_;
  const PackedSlab next = layout_->Slab(packed, tile.first_panel + index + (last ? tile.panels : 0),
                                        last ? 0 : slab + 1);
  PrefetchScales(next);
  const auto part = static_cast<int>(layout_->slab_code_bytes() / Lookahead::kStreams);
  if (tile.panels < Tile::kMostPanels) {
    return {.next = next.codes, .stream_stride = part, .bytes = part};
  }
  const std::int64_t stride = layout_->CodesAt(1);
  return {.next = next.codes + index * (part - stride), .stream_stride = stride, .bytes = part};
}

void Matrix::ReadPlainSlab(std::int64_t panel, std::int64_t slab, PanelFloats* to) const {
  const std::int64_t first_row = panel * kPanelRows;
  const auto rows = static_cast<int>(std::min<std::int64_t>(kPanelRows, plain_.rows - first_row));
  const int columns = SlabColumns(plain_.columns, slab * kSlabValues);
  const std::uint8_t* from = BytesAt(plain_, first_row, slab * kSlabValues);
  const int size = SizeOf(plain_.dtype);
  if (rows == kPanelRows && plain_.row_stride == 1) {
    kernels_.copy_panel(from, plain_.dtype, plain_.column_stride * size, columns, to);
  } else if (rows == kPanelRows && plain_.column_stride == 1) {
    kernels_.transpose_panel(from, plain_.dtype, plain_.row_stride * size, columns, to);
  } else {
    for (int column = 0; column < columns; ++column) {
      to[column] = {};
      ReadRow(kernels_, plain_.Transposed(), slab * kSlabValues + column, first_row,
              std::span(to[column].rows, rows));
    }
  }
}

}  // namespace nybble::cpu
