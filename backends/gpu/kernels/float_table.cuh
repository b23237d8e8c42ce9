#ifndef NYBBLE_BACKENDS_GPU_KERNELS_FLOAT_TABLE_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_FLOAT_TABLE_CUH_

#include "backends/gpu/float_tiles.h"
#include "backends/gpu/kernels/format_kernels.cuh"
#include "backends/gpu/kernels/slot_steps.cuh"
#include "backends/gpu/kernels/tiled_product.cuh"
#include "backends/gpu/kernels/vector_product.cuh"
#include "backends/gpu/tile_formats.h"

namespace nybble::gpu {

template <typename Tiles, typename Math, int kSlots>
Kernel<Product> VectorKernel() {
  return &BlockProduct<VectorBlock<Tiles, Math, kSlots>, kSlots>;
}

template <Format kFormat, typename Math>
FloatTable MakeFloatTable() {
  using Own = Tiles<kFormat>;
  return {
      MakeFormatKernels<Own, Math>(),
      {VectorKernel<Own, Math, kOneRowTile.slots>(), VectorKernel<Own, Math, kFewRowsTile.slots>(),
       &BlockProduct<TiledBlock<Own, Math>, kManyRowsTile.slots>}};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_FLOAT_TABLE_CUH_
