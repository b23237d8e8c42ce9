// A policy's builds of the matrix kernels.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_MATRIX_TABLE_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_MATRIX_TABLE_CUH_

#include <utility>

#include "backends/gpu/matrix/kernels/few_rows.cuh"
#include "backends/gpu/matrix/kernels/in_order.cuh"
#include "backends/gpu/matrix/kernels/many_rows.cuh"
#include "backends/gpu/matrix/tiles.h"
#include "backends/gpu/tile_formats.h"

namespace nybble::gpu {

template <Format kFormat, typename Math, int kIndex>
TileKernel TileKernelAt() {
  if constexpr (kTiles[kIndex].family == Family::kFewRows) {
    TileKernel kernel = {.few_rows = &FewRowsProduct<Tiles<kFormat>, Math, kIndex>};
    if constexpr (kTiles[kIndex].slots == 1 && CompanionOf(kFormat).has_value()) {
      using Companion = Tiles<CompanionOf(kFormat).value_or(kFormat)>;
      kernel.few_rows_pair = &FewRowsProducts<Tiles<kFormat>, Companion, Math>;
    }
    if constexpr (kTiles[kIndex].slots == 1) {
      kernel.routed = &RoutedProduct<Tiles<kFormat>, Math>;
    } else if constexpr (KindOf(kFormat) == CodeKind::kLinear) {
      // Other kinds of code gain little by it, and some lose.
      kernel.plain = &PlainRowsProduct<Tiles<kFormat>, Math, kIndex>;
    }
    return kernel;
  } else if constexpr (kTiles[kIndex].family == Family::kManyRows) {
    return {.many_rows = &ManyRowsProduct<Tiles<kFormat>, Math, kIndex>};
  } else if constexpr (kTiles[kIndex].family == Family::kInOrder) {
    return {.in_order = &InOrderProduct<Tiles<kFormat>, Math, kIndex>};
  } else {
    return {};
  }
}

// It leaves Hopper's to CUDA.
template <Format kFormat, typename Math>
TileKernels MakeTileKernels() {
  return []<int... kIndices>(std::integer_sequence<int, kIndices...> /*indices*/) {
    return TileKernels{TileKernelAt<kFormat, Math, kIndices>()...};
  }(std::make_integer_sequence<int, kTiles.size()>());
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_MATRIX_TABLE_CUH_
