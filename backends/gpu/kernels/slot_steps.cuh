// The first and last steps for a slot, in the kernels that work in f32, and the loop around them.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_SLOT_STEPS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_SLOT_STEPS_CUH_

#include <cstdint>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/kernels/prologue.cuh"
#include "backends/gpu/kernels/routing.cuh"
#include "base/arithmetic.h"

namespace nybble::gpu {

// The row of x that a batch's `slot` reads, or kNoRow.
NYBBLE_DEVICE int RowOfSlot(const Product& product, const Batch& batch, int slot) {
  return slot < batch.count ? SourceRow(product.routing, batch.first_slot + slot) : kNoRow;
}

// What that row multiplies the weights' columns by, from `column` on: zero for kNoRow. Adds x's
// squares to `squares`.
template <typename Math>
NYBBLE_DEVICE Octet LoadRowInputs(const Product& product, int row, int column, float& squares) {
  if (row == kNoRow) return {};
  Octet inputs = {};
  if (!product.reads_whole_inputs) {
    inputs = LoadColumns<Math>(product, product.x, row, column);
  } else if (column < static_cast<int>(product.x.columns)) {
    inputs = LoadVectors<Math>(VectorAddress(product.x, row, column), product.x.dtype);
  }
  if (product.ScalesInputs()) {
    squares += SumOfSquares(inputs);
    MultiplyEach(inputs, InputFactors<Math>(product, column));
  }
  return inputs;
}

// For a product with no gate.
template <typename Math>
NYBBLE_DEVICE void FinishOutputs(const Product& product, const Batch& batch, int slot, int output,
                                 Octet sums, float norm_scale) {
  const int row = DestinationRow(product, batch.first_slot + slot);
  if (row == kNoRow) return;
  ScaleEach(sums, norm_scale);
  AddBias<Math>(product, batch.expert, output, sums);
  ActivateEach<Math>(product.activation, sums);
  StoreOutputs<Math>(product, row, output, sums);
}

// A `Block` for each batch and run of strips. Those that share weights are neighbours in the grid.
template <typename Block, int kSlots>
__global__ void __launch_bounds__(kBlockThreads, 2) BlockProduct(const Product product) {
  __shared__ typename Block::Shared shared;
  if (blockIdx.x == 0) ReportBadOffsets(product.routing);
  const int batches = product.routing.BatchCount(kSlots);
  const std::int64_t jobs =
      std::int64_t{batches} * CeilDiv(product.weights.strips, product.block_strips);
  for (std::int64_t job = blockIdx.x; job < jobs; job += gridDim.x) {
    const Batch batch = FindBatch(product.routing, kSlots, static_cast<int>(job % batches));
    if (batch.count <= 0) continue;
    Block(product, shared, batch, static_cast<int>(job / batches) * product.block_strips).Run();
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_SLOT_STEPS_CUH_
