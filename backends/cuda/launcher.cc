#include "backends/cuda/launcher.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cuda/cuda_status.h"
#include "backends/gpu/tile_formats.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::cuda {
namespace {

// Holds what the configuration points to.
class LaunchConfig {
 public:
  LaunchConfig(const gpu::Launch& launch, bool has_dependent_launch, void* stream) {
    config_.gridDim = dim3(static_cast<unsigned>(launch.blocks));
    config_.blockDim = dim3(launch.threads);
    config_.dynamicSmemBytes = launch.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(stream);
    config_.attrs = attributes_.data();
    if (launch.is_dependent && has_dependent_launch) {
      Add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    // Kernels overlap on a multiprocessor only if they agree on how it divides its memory.
    if (launch.is_brief && has_dependent_launch) {
      Add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
    }
    if (launch.cluster_blocks > 1) {
      Add(cudaLaunchAttributeClusterDimension).clusterDim = {
          static_cast<unsigned>(launch.cluster_blocks), 1, 1};
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& Add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  std::array<cudaLaunchAttribute, 3> attributes_ = {};
  cudaLaunchConfig_t config_ = {};
};

bool IsSimple(const gpu::Product& product) {
  return !product.IsGated() && product.activation == Activation::kNone &&
         gpu::IsWholeVectors(product.y);
}

Staging StagingOf(const gpu::Product& product) {
  if (product.input_order != nullptr) return Staging::kGather;
  return FewRowsCopiesInputs(product) ? Staging::kCopy : Staging::kConvert;
}

PrepareArguments PrepareArgumentsOf(const Plan& plan, const gpu::Product& product,
                                    std::span<std::byte> scratch) {
  const Tile& tile = kTiles[plan.tile];
  const bool lists_batches = tile.family == Family::kHopper && product.IsGrouped();
  return {
      .product = product,
      .rows = {scratch.data(), DType::kF16, product.routing.slots,
               PreparedColumns(product.weights)},
      .slot_scales = reinterpret_cast<float*>(&scratch[plan.slot_scales_at]),
      .batches = lists_batches ? reinterpret_cast<gpu::Batch*>(&scratch[plan.rest_at]) : nullptr,
      .batch_slots = tile.slots};
}

// How a row's squares are summed depends on the kernel and its threads, which `batch_invariant`
// therefore must not choose by the rows.
std::pair<gpu::Kernel<PrepareArguments>, gpu::Launch> PrepareLaunch(
    const gpu::ProductRequest& request, const Chip& chip) {
  const gpu::Product& product = request.product;
  const int columns = PreparedColumns(product.weights);
  const int blocks = product.routing.slots + (product.IsGrouped() ? 1 : 0);
  const bool is_spread = blocks <= chip.multiprocessors && !request.batch_invariant;
  const CommonTable table = MakeCommonTable();
  gpu::Launch launch = {.blocks = blocks,
                        .threads = gpu::RowThreads(columns, is_spread ? 1 : gpu::kMostHeldOctets),
                        .is_dependent = !request.weights_may_change,
                        .is_brief = blocks <= 4 * chip.multiprocessors};
  if (!product.HasWholeInputs() || !gpu::CanHold(columns, gpu::kMostHeldOctets)) {
    return {table.prepare, launch};
  }
  const CommonTable::Held held =
      is_spread && gpu::CanHold(columns, 1) ? table.prepare_one : table.prepare_most;
  if (product.input_order == nullptr) return {held.in_order, launch};
  if (request.batch_invariant && product.IsNormalized()) return {table.prepare, launch};
  launch.shared_bytes = columns * SizeOf(DType::kF16);
  return {held.reordered, launch};
}

// The same product, once that pass has run.
gpu::Product Prepared(const PrepareArguments& arguments) {
  gpu::Product product = arguments.product;
  product.x = arguments.rows;
  product.norm_weight = product.input_scale = {};
  product.input_order = nullptr;
  product.slot_scales = arguments.slot_scales;
  return product;
}

// Describes x to the copy engine, in boxes of one slice by `slots` rows.
absl::Status MapInputs(const TensorView& x, int slots, HopperArguments::TensorMap& map) {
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

FormatTable TableOf(Format format) {
  FormatTable table = {};
  gpu::VisitFormat(format, [&]<Format kFormat>() { table = TableFor<kFormat>(); });
  return table;
}

absl::Status Launcher::Open(int device) {
  int major = 0;
  int minor = 0;
  for (const auto& [value, attribute] :
       {std::pair(&major, cudaDevAttrComputeCapabilityMajor),
        std::pair(&minor, cudaDevAttrComputeCapabilityMinor),
        std::pair(&chip_.multiprocessors, cudaDevAttrMultiProcessorCount),
        std::pair(&chip_.shared_bytes_per_multiprocessor,
                  cudaDevAttrMaxSharedMemoryPerMultiprocessor)}) {
    NYBBLE_RETURN_IF_ERROR(
        Check(cudaDeviceGetAttribute(value, attribute, device), "describing the device"));
  }
  // What counts is what the code was compiled for: a new chip may be running old PTX.
  cudaFuncAttributes compiled = {};
  NYBBLE_RETURN_IF_ERROR(
      Check(cudaFuncGetAttributes(&compiled, reinterpret_cast<void*>(MakeCommonTable().prepare)),
            "loading kernels"));
  chip_.has_mma = compiled.ptxVersion >= 80;
  has_dependent_launch_ = compiled.ptxVersion >= 90;
  chip_.has_wgmma = NYBBLE_HAS_SM_90A && major == 9 && minor == 0 && compiled.ptxVersion == 90;
  return chip_.has_wgmma ? MeasureClusters() : absl::OkStatus();
}

absl::Status Launcher::MeasureClusters() {
  const auto* kernel = reinterpret_cast<void*>(MakeCommonTable().add_splits);
  NYBBLE_RETURN_IF_ERROR(Configure(kernel));
  chip_.clustered_multiprocessors[1] = chip_.multiprocessors;
  for (int size = 2; size <= kMaxSplits; ++size) {
    const LaunchConfig config({.blocks = size,
                               .threads = gpu::kLanes,
                               .shared_bytes = chip_.shared_bytes_per_multiprocessor * 3 / 4,
                               .cluster_blocks = size},
                              /*has_dependent_launch=*/false, nullptr);
    int clusters = 0;
    NYBBLE_RETURN_IF_ERROR(Check(cudaOccupancyMaxActiveClusters(&clusters, kernel, config.get()),
                                 "counting clusters"));
    chip_.clustered_multiprocessors[size] = clusters * size;
  }
  return absl::OkStatus();
}

absl::Status Launcher::Configure(const void* kernel) {
  const std::lock_guard lock(mutex_);
  if (!chip_.has_mma || configured_.contains(kernel)) return absl::OkStatus();
  cudaFuncAttributes attributes = {};
  NYBBLE_RETURN_IF_ERROR(Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel"));
  const int most = chip_.shared_bytes_per_multiprocessor - kReservedSharedBytes -
                   static_cast<int>(attributes.sharedSizeBytes);
  NYBBLE_RETURN_IF_ERROR(
      Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
            "raising a kernel's shared memory"));
  NYBBLE_RETURN_IF_ERROR(
      Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared),
            "preferring shared memory"));
  configured_.insert(kernel);
  return absl::OkStatus();
}

absl::Status Launcher::Launch(const gpu::KernelCall& call, const gpu::Launch& launch,
                              void* stream) {
  if (launch.shared_bytes > 0) NYBBLE_RETURN_IF_ERROR(Configure(call.kernel()));
  void* parameters[] = {const_cast<std::byte*>(call.arguments().data())};
  return Check(cudaLaunchKernelExC(LaunchConfig(launch, has_dependent_launch_, stream).get(),
                                   call.kernel(), parameters),
               "launching a kernel");
}

absl::Status Launcher::Run(const Plan& plan, const gpu::ProductRequest& request,
                           std::span<std::byte> scratch, void* stream) {
  gpu::Product product = request.product;
  const gpu::Batch* batches = nullptr;
  if (plan.prepares) {
    const PrepareArguments arguments = PrepareArgumentsOf(plan, product, scratch);
    const auto [kernel, launch] = PrepareLaunch(request, chip_);
    if (!request.is_prepared) NYBBLE_RETURN_IF_ERROR(Launch({kernel, arguments}, launch, stream));
    product = Prepared(arguments);
    batches = arguments.batches;
  }
  product.is_simple = IsSimple(product);
  const Tile& tile = kTiles[plan.tile];
  const FormatTable::TileKernel kernel = TableOf(product.weights.info.format).tiles[plan.tile];
  gpu::Launch launch = {
      .blocks = plan.blocks,
      .threads = tile.threads(),
      .shared_bytes = plan.shared_bytes,
      // The pass over x has then waited for the weights.
      .is_dependent = !request.weights_may_change || (plan.prepares && !request.is_prepared)};
  if (tile.family == Family::kFewRows) {
    const FewRowsArguments arguments = {
        .outputs = FewRowsOutputs::Of(product),
        .warps = plan.splits,
        .gates = product.IsGated() ? 1 : 0,
        .staging = StagingOf(product),
        .stages_bf16 = FewRowsCopiesInputs(product) && product.x.dtype == DType::kBF16,
        .is_grouped = product.IsGrouped(),
        .memory = plan.few_rows,
        .blocks = plan.batch_blocks,
        .block_strips = product.weights.strips / plan.batch_blocks,
        .longer_blocks = product.weights.strips % plan.batch_blocks,
        .turns = CeilDiv(product.weights.tiles_per_strip, plan.splits),
        .busier_warps = (product.weights.tiles_per_strip - 1) % plan.splits + 1,
        .product = product};
    launch.threads = plan.splits * gpu::kLanes;
    return Launch({kernel.few_rows, arguments}, launch, stream);
  }
  if (tile.family == Family::kHopper) {
    const int slots = product.routing.slots;
    const int batch_slots = product.IsGrouped() ? std::min(tile.slots, slots)
                                                : CeilDiv(slots, CeilDiv(slots, tile.slots));
    HopperArguments arguments = {
        .inputs = {},
        .product = product,
        .memory = plan.hopper,
        .batches = batches,
        .batch_slots = batch_slots,
        .splits = plan.splits,
        .partners = plan.partners,
        .own_passes = HopperMemory::OwnPasses(tile.slots, plan.splits),
        .reads_once = product.IsGrouped() || product.routing.slots <= tile.slots};
    NYBBLE_RETURN_IF_ERROR(MapInputs(product.x, batch_slots, arguments.inputs));
    launch.cluster_blocks = plan.splits * plan.partners;
    return Launch({kernel.hopper, arguments}, launch, stream);
  }
  const ManyRowsArguments arguments = {
      product, tile.slots, plan.splits,
      reinterpret_cast<std::uint8_t*>(scratch.data() + plan.rest_at)};
  NYBBLE_RETURN_IF_ERROR(Launch({kernel.many_rows, arguments}, launch, stream));
  if (plan.splits == 1) return absl::OkStatus();
  launch = {.blocks = std::int64_t{product.routing.BatchCount(tile.slots)} *
                      (tile.slots / kSumsPassSlots) *
                      CeilDiv(product.weights.strips, kAddSplitsStrips),
            .threads = kAddSplitsStrips * gpu::kLanes,
            .is_dependent = true,
            .is_brief = true};
  return Launch({MakeCommonTable().add_splits, arguments}, launch, stream);
}

}  // namespace nybble::cuda
