// Every kernel of one format. The build compiles this once for each.

#include <utility>

#include "backends/cuda/kernels/cuda_math.cuh"
#include "backends/cuda/kernels/few_rows.cuh"
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/many_rows.cuh"
#include "backends/cuda/tiles.h"
#include "backends/gpu/kernels/format_kernels.cuh"
#include "backends/gpu/tile_formats.h"

#ifndef NYBBLE_FORMAT
#define NYBBLE_FORMAT kQ4_K
#endif

namespace nybble::cuda {
namespace {

using FormatTiles = gpu::Tiles<Format::NYBBLE_FORMAT>;

template <int kIndex>
FormatTable::TileKernel KernelAt() {
  if constexpr (kTiles[kIndex].family == Family::kFewRows) {
    return {.few_rows = &FewRowsProduct<FormatTiles, kIndex>};
  } else if constexpr (kTiles[kIndex].family == Family::kManyRows) {
    return {.many_rows = &ManyRowsProduct<FormatTiles, kIndex>};
  } else {
    return {.hopper = &HopperProduct<FormatTiles, kIndex>};
  }
}

template <int... kIndices>
FormatTable MakeTable(std::integer_sequence<int, kIndices...> /*indices*/) {
  return {gpu::MakeFormatKernels<FormatTiles, CudaMath>(), {KernelAt<kIndices>()...}};
}

}  // namespace

template <>
FormatTable TableFor<Format::NYBBLE_FORMAT>() {
  return MakeTable(std::make_integer_sequence<int, kTiles.size()>());
}

}  // namespace nybble::cuda
