#include "backends/gpu/packed_matrix.h"

#include <algorithm>

#include "backends/gpu/tile_formats.h"
#include "backends/gpu/tile_packer.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

PackedMatrix LayOut(const WeightsInfo& info) {
  PackedMatrix matrix = {.info = info,
                         .strips = static_cast<int>(CeilDiv(info.outputs, kStripRows))};
  VisitFormat(info.format, [&]<Format kFormat>() {
    matrix.tile_depth = Tiles<kFormat>::kDepth;
    matrix.tiles_per_strip = static_cast<int>(CeilDiv(info.columns(), Tiles<kFormat>::kDepth));
    matrix.tile_bytes = Tiles<kFormat>::kScalesAt + Tiles<kFormat>::Describe(matrix);
  });
  matrix.expert_bytes = matrix.TileOffset(matrix.strips, 0);
  return matrix;
}

PackedMatrix MatrixOf(const Weights& weights) {
  PackedMatrix matrix = LayOut(weights.info());
  matrix.experts = reinterpret_cast<const std::uint8_t*>(weights.storage().experts);
  matrix.expert_bytes = weights.storage().expert_bytes;
  return matrix;
}

void UnpackExpert(const PackedMatrix& matrix, const std::uint8_t* expert, std::uint8_t* rows) {
  const std::int64_t row_bytes = RowBytes(matrix.info);
  const auto outputs = static_cast<int>(matrix.info.outputs);
  std::fill_n(rows, outputs * row_bytes, 0);
  VisitFormat(matrix.info.format, [&]<Format kFormat>() {
    for (int strip = 0; strip < matrix.strips; ++strip) {
      const int first = strip * kStripRows;
      for (int tile = 0; tile < matrix.tiles_per_strip; ++tile) {
        UnpackTile<Tiles<kFormat>>(
            matrix, expert + matrix.TileOffset(strip, tile), tile,
            {rows + first * row_bytes, row_bytes, std::min(kStripRows, outputs - first)});
      }
    }
  });
}

}  // namespace nybble::gpu
