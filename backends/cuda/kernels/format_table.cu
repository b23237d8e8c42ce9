// Every kernel of one format. The build compiles this once for each.

#include <utility>

#include "backends/cuda/kernel_tables.h"
#include "backends/cuda/kernels/cuda_policy.cuh"
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/gpu/kernels/format_kernels.cuh"
#include "backends/gpu/matrix/kernels/matrix_table.cuh"
#include "backends/gpu/tile_formats.h"

#ifndef NYBBLE_FORMAT
#define NYBBLE_FORMAT kQ4_K
#endif

namespace nybble::cuda {
namespace {

using FormatTiles = gpu::Tiles<Format::NYBBLE_FORMAT>;

template <int kIndex>
gpu::TileKernel KernelAt() {
  if constexpr (gpu::kTiles[kIndex].family == gpu::Family::kHopper) {
    return {.hopper = &HopperProduct<FormatTiles, kIndex>};
  } else {
    return gpu::TileKernelAt<Format::NYBBLE_FORMAT, CudaPolicy, kIndex>();
  }
}

template <int... kIndices>
FormatTable MakeTable(std::integer_sequence<int, kIndices...> /*indices*/) {
  return {gpu::MakeFormatKernels<FormatTiles, CudaMath>(), {KernelAt<kIndices>()...}};
}

}  // namespace

template <>
FormatTable TableFor<Format::NYBBLE_FORMAT>() {
  return MakeTable(std::make_integer_sequence<int, gpu::kTiles.size()>());
}

}  // namespace nybble::cuda
