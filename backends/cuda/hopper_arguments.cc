#include "backends/cuda/hopper_arguments.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>

#include "backends/cuda/cuda_status.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::cuda {
namespace {

// Describes x to the copy engine, in boxes of one slice by `slots` rows.
absl::Status MapInputs(const TensorView& x, int slots, gpu::HopperArguments::TensorMap& map) {
  static_assert(sizeof(map) == sizeof(CUtensorMap));
  static const auto* const encode =
      new auto(FindInDriver<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled"));
  NYBBLE_RETURN_IF_ERROR(encode->status());
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(x.columns),
                                static_cast<cuuint64_t>(x.rows)};
  const cuuint64_t row_bytes = (x.rows == 1 ? x.columns : x.row_stride) * SizeOf(x.dtype);
  const cuuint32_t box[] = {gpu::kSliceDepth, static_cast<cuuint32_t>(slots)};
  const cuuint32_t steps[] = {1, 1};
  const CUresult result = (**encode)(
      reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, x.data, extents,
      &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  // The driver and the runtime number their errors alike.
  return Check(static_cast<cudaError_t>(result), "describing x to the copy engine");
}

}  // namespace

absl::StatusOr<gpu::HopperArguments> HopperArgumentsOf(const gpu::Plan& plan,
                                                       const gpu::Product& product,
                                                       const gpu::Batch* batches) {
  const gpu::Tile& tile = gpu::kTiles[plan.tile];
  const int slots = product.routing.slots;
  const int batch_slots = product.IsGrouped() ? std::min(tile.slots, slots)
                                              : CeilDiv(slots, CeilDiv(slots, tile.slots));
  gpu::HopperArguments arguments = {
      .inputs = {},
      .product = product,
      .memory = plan.hopper,
      .batches = batches,
      .batch_slots = batch_slots,
      .splits = plan.splits,
      .partners = plan.partners,
      .own_passes = gpu::HopperMemory::OwnPasses(tile.slots, plan.splits),
      .reads_once = product.IsGrouped() || product.routing.slots <= tile.slots,
      .follows_sibling = plan.follows_sibling};
  NYBBLE_RETURN_IF_ERROR(MapInputs(product.x, batch_slots, arguments.inputs));
  return arguments;
}

}  // namespace nybble::cuda
