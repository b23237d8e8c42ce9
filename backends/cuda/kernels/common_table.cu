// The kernels that do not depend on a format, among them the passes before and after a product.

#include <cstdint>

#include "backends/cuda/kernels/ampere_ptx.cuh"
#include "backends/cuda/kernels/cuda_math.cuh"
#include "backends/cuda/kernels/tile_sums.cuh"
#include "backends/cuda/tiles.h"
#include "backends/gpu/kernels/common_kernels.cuh"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/prologue.cuh"
#include "backends/gpu/kernels/routing.cuh"

namespace nybble::cuda {
namespace {

// Lists the batches of every expert in order. Bad offsets can make more than there is room for.
NYBBLE_DEVICE void ListBatches(const PrepareArguments& arguments) {
  __shared__ int counts[gpu::kMaxRowThreads];
  const gpu::Routing& routing = arguments.product.routing;
  const int size = arguments.batch_slots;
  const std::int64_t room = routing.BatchCount(size);
  std::int64_t listed = 0;
  for (unsigned first = 0; first < routing.experts; first += blockDim.x) {
    const auto expert = static_cast<int>(first + threadIdx.x);
    const gpu::Batch all = expert < routing.experts ? gpu::SlotsOf(routing, expert) : gpu::Batch{};
    const int count = CeilDiv(max(all.count, 0), size);
    __syncthreads();
    counts[threadIdx.x] = count;
    __syncthreads();
    std::int64_t own = listed;
#pragma unroll 8
    for (unsigned other = 0; other < min(blockDim.x, routing.experts - first); ++other) {
      own += other < threadIdx.x ? counts[other] : 0;
      listed += counts[other];
    }
    for (int part = 0; part < count && own + part < room; ++part) {
      arguments.batches[1 + own + part] = gpu::PartOf(all, part * size, size);
    }
  }
  if (threadIdx.x == 0) arguments.batches->count = static_cast<int>(listed < room ? listed : room);
}

// Finds a row's scale from its octets, which `for_each(work)` offers as `work(column, octet)`.
// Plain f16 keeps its bits, so a row gives the same result whether or not it comes through here.
template <bool kIsHeld, typename ForEach>
NYBBLE_DEVICE float ScaleRow(const PrepareArguments& arguments, int slot, const ForEach& for_each) {
  const gpu::Product& product = arguments.product;
  float squares = 0;
  float magnitude = 0;
  gpu::RangeScale range = {1, 1};
  if (!product.IsPlain()) {
    for_each([&](int column, gpu::Octet& inputs) {
      if (product.ScalesInputs()) {
        squares += gpu::SumOfSquares(inputs);
        gpu::MultiplyEach(inputs, gpu::InputFactors<CudaMath, kIsHeld>(product, column));
      }
      magnitude = fmaxf(magnitude, gpu::LargestMagnitude(inputs));
    });
    range =
        gpu::RangeScale::For(gpu::ReduceInBlock(__float_as_uint(magnitude), [](std::uint32_t bits) {
          return CudaMath::LargestAmongLanes(bits);
        }));
    if (product.IsNormalized()) squares = gpu::SumInBlock<CudaMath>(squares);
  }
  if (threadIdx.x == 0)
    arguments.slot_scales[slot] = range.inverse * gpu::NormScale(product, squares);
  return range.forward;
}

NYBBLE_DEVICE void StoreHalves(const PrepareArguments& arguments, int slot, int column,
                               const gpu::Octet& inputs, float scale) {
  *static_cast<gpu::Vector*>(gpu::VectorAddress(arguments.rows, slot, column)) =
      gpu::ToHalves<CudaMath>(inputs, scale);
}

// Gathers through shared memory, where scattered loads cost a tenth as much.
template <int kOctets>
NYBBLE_DEVICE void StoreReordered(const PrepareArguments& arguments, int slot,
                                  const gpu::Octet* held, float scale) {
  extern __shared__ __align__(16) std::uint8_t shared[];
  const std::int64_t columns = arguments.rows.columns;
  gpu::ColumnInputs inputs[kOctets];
  gpu::ForEachHeld<kOctets>(columns, [&](int i, int column) {
    reinterpret_cast<gpu::Vector*>(shared)[column / gpu::Octet::kSize] =
        gpu::ToHalves<CudaMath>(held[i], scale);
    inputs[i] = gpu::ColumnInputs(arguments.product, column);
  });
  __syncthreads();
  gpu::ForEachHeld<kOctets>(columns, [&](int i, int column) {
    *static_cast<gpu::Vector*>(gpu::VectorAddress(arguments.rows, slot, column)) =
        inputs[i].Gather(reinterpret_cast<const std::uint16_t*>(shared));
  });
}

template <int kOctets, bool kReorders>
NYBBLE_DEVICE void PrepareHeldRow(const PrepareArguments& arguments, int slot, int row) {
  const std::int64_t columns = arguments.rows.columns;
  gpu::Octet held[kOctets];
  gpu::LoadHeld<CudaMath>(arguments.product.x, row, held);
  const float scale = ScaleRow<true>(arguments, slot, [&](const auto& work) {
    gpu::ForEachHeld<kOctets>(columns, [&](int i, int column) { work(column, held[i]); });
  });
  if constexpr (kReorders) {
    StoreReordered<kOctets>(arguments, slot, held, scale);
  } else {
    gpu::ForEachHeld<kOctets>(
        columns, [&](int i, int column) { StoreHalves(arguments, slot, column, held[i], scale); });
  }
}

NYBBLE_DEVICE void PrepareAnyRow(const PrepareArguments& arguments, int slot, int row) {
  const gpu::Product& product = arguments.product;
  const auto for_each = [&](const auto& work) {
    gpu::ForEachColumn(arguments.rows.columns, [&](std::int64_t wide_column) {
      const auto column = static_cast<int>(wide_column);
      gpu::Octet inputs = gpu::LoadColumns<CudaMath>(product, product.x, row, column);
      work(column, inputs);
    });
  };
  const float scale = ScaleRow<false>(arguments, slot, for_each);
  for_each([&](int column, gpu::Octet& inputs) {
    if (product.ScalesInputs())
      gpu::MultiplyEach(inputs, gpu::InputFactors<CudaMath>(product, column));
    StoreHalves(arguments, slot, column, inputs, scale);
  });
}

// A block takes one slot, and each thread holds `kOctets` of it, or with none reads it twice. For a
// grouped product the first block sees to the routing.
template <int kOctets, bool kReorders = false>
__global__ void __launch_bounds__(gpu::kMaxRowThreads, 2)
    PrepareInputs(const __grid_constant__ PrepareArguments arguments) {
  if constexpr (kReorders) {
    gpu::ForEachHeld<kOctets>(
        arguments.product.weights.info.reordered_columns,
        [&](int /*i*/, int column) { CudaMath::Prefetch(arguments.product.input_order + column); });
  }
  CudaMath::FollowPrevious();
  const gpu::Routing& routing = arguments.product.routing;
  const int slot = static_cast<int>(blockIdx.x) - (routing.offsets != nullptr ? 1 : 0);
  if (slot < 0) {
    if (arguments.batches != nullptr) ListBatches(arguments);
    gpu::ReportBadOffsets(routing);
  } else if (const int row = gpu::SourceRow(routing, slot); row == gpu::kNoRow) {
    if (threadIdx.x == 0) arguments.slot_scales[slot] = -1;
  } else if constexpr (kOctets > 0) {
    PrepareHeldRow<kOctets, kReorders>(arguments, slot, row);
  } else {
    PrepareAnyRow(arguments, slot, row);
  }
}

// Adds up the many-rows kernel's splits, in order. A warp takes one pass of one strip.
__global__ void __launch_bounds__(kAddSplitsStrips* gpu::kLanes)
    AddSplits(const __grid_constant__ ManyRowsArguments arguments) {
  __shared__ __align__(16) float lines[kAddSplitsStrips][kSumsPassBytes / sizeof(float)];
  CudaMath::ReleaseDependents();
  const gpu::Product& product = arguments.product;
  const unsigned runs = CeilDiv(product.weights.strips, kAddSplitsStrips);
  const unsigned passes = arguments.slots / kSumsPassSlots;
  const int strip = static_cast<int>(blockIdx.x % runs) * kAddSplitsStrips + WarpIndex();
  const auto pass = static_cast<int>(blockIdx.x / runs % passes);
  const auto index = static_cast<int>(blockIdx.x / runs / passes);
  CudaMath::WaitForPrerequisites();
  const gpu::Batch batch = gpu::FindBatch(product.routing, arguments.slots, index);
  if (pass * kSumsPassSlots >= batch.count || strip >= product.weights.strips) return;
  const float weight_scale = WeightRange(product.weights, batch.place).inverse;
  gpu::Octet total = {};
  NYBBLE_UNROLL
  for (int split = 0; split < kMaxSplits; ++split) {
    const std::uint8_t* parcel = arguments.Parcel(index, pass, strip, split);
    gpu::AddEach(total, split < arguments.splits ? LoadParcel(parcel, LaneIndex()) : gpu::Octet{});
  }
  StripWriter(product, batch, strip, weight_scale, LaneIndex(), lines[WarpIndex()])
      .Write<1>(pass, [&](int /*pass*/) { return total; });
}

template <int kOctets>
CommonTable::Held HeldKernels() {
  return {&PrepareInputs<kOctets>, &PrepareInputs<kOctets, true>};
}

}  // namespace

CommonTable MakeCommonTable() {
  return {.portable = gpu::MakeCommonKernels<CudaMath>(),
          .prepare = &PrepareInputs<0>,
          .prepare_one = HeldKernels<1>(),
          .prepare_most = HeldKernels<gpu::kMostHeldOctets>(),
          .add_splits = &AddSplits};
}

}  // namespace nybble::cuda
