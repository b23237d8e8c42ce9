// The kernels between a layer's products, whose time is that of moving their bytes.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_LAYER_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_LAYER_KERNELS_CUH_

#include <cstdint>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/epilogue.cuh"
#include "backends/gpu/kernels/prologue.cuh"
#include "backends/gpu/kernels/routing.cuh"
#include "base/arithmetic.h"

namespace nybble::gpu {

// A block takes a row of any layout, and reads it twice.
template <typename Math>
__global__ void __launch_bounds__(kMaxRowThreads) NormalizeRows(const NormArguments arguments) {
  Math::FollowPrevious();
  const TensorView& residual = arguments.residual;
  const TensorView& y = arguments.y;
  NYBBLE_ROLLED
  for (std::int64_t row = blockIdx.x; row < y.rows; row += gridDim.x) {
    float squares = 0;
    ForEachColumn(y.columns, [&](std::int64_t column) {
      Octet values = LoadOctet<Math>(arguments.x, row, column);
      if (residual.data != nullptr) {
        AddEach(values, LoadOctet<Math>(residual, row, column));
        values = RoundTo<Math>(residual.dtype, values);
        StoreOctet<Math>(residual, row, column, values);
      }
      squares += SumOfSquares(values);
    });
    const float scale =
        InverseRms(SumInBlock<Math>(squares), y.columns, arguments.epsilon, arguments.faults);
    ForEachColumn(y.columns, [&](std::int64_t column) {
      Octet values =
          LoadOctet<Math>(residual.data != nullptr ? residual : arguments.x, row, column);
      ScaleEach(values, scale);
      MultiplyEach(values, LoadOctet<Math>(arguments.weight, 0, column));
      StoreOctet<Math>(y, row, column, values);
    });
    __syncthreads();
  }
}

// The same for rows that a block can hold. The grid has a block for each.
template <typename Math, int kHeldOctets>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    NormalizeHeldRows(const NormArguments arguments) {
  // Weights are sent for while there is other work to do, as far ahead as registers allow.
  constexpr int kAhead = kMostHeldOctets / kHeldOctets;
  const TensorView& weight = arguments.weight;
  const TensorView& residual = arguments.residual;
  const TensorView& y = arguments.y;
  const auto row = static_cast<int>(blockIdx.x);
  StoredOctet weights[kAhead] = {};
  const auto request = [&](int i) {
    const auto column = static_cast<int>((threadIdx.x + i * blockDim.x) * Octet::kSize);
    if (i >= kHeldOctets || column >= static_cast<int>(weight.columns)) return;
    weights[i % kAhead].Load(VectorAddress(weight, 0, column), weight.dtype);
  };
  Math::FollowPrevious();
  NYBBLE_UNROLL
  for (int i = 0; i < kAhead; ++i) request(i);
  Octet held[kHeldOctets];
  LoadHeld<Math>(arguments.x, row, held);
  if (residual.data != nullptr) {
    ForEachHeld<kHeldOctets>(y.columns, [&](int i, int column) {
      const DType type = residual.dtype;
      void* address = VectorAddress(residual, row, column);
      AddEach(held[i], LoadVectors<Math>(address, type));
      held[i] = RoundTo<Math>(type, held[i]);
      StoreVectors<Math>(address, type, held[i]);
    });
  }
  float squares = 0;
  NYBBLE_UNROLL
  for (const Octet& values : held) squares += SumOfSquares(values);
  const float scale =
      InverseRms(SumInBlock<Math>(squares), y.columns, arguments.epsilon, arguments.faults);
  ForEachHeld<kHeldOctets>(y.columns, [&](int i, int column) {
    ScaleEach(held[i], scale);
    MultiplyEach(held[i], Widen<Math>(weights[i % kAhead], weight.dtype));
    request(i + kAhead);
    StoreVectors<Math>(VectorAddress(y, row, column), y.dtype, held[i]);
  });
}

template <typename Math>
NYBBLE_DEVICE Octet Merge(const PairArguments& arguments, Octet a, Octet b) {
  if (arguments.adds) {
    AddEach(a, b);
    return a;
  }
  if (const float limit = arguments.limit; limit != 0) {
    NYBBLE_UNROLL
    for (int i = 0; i < Octet::kSize; ++i) {
      // Comparisons keep a NaN, as fminf would not.
      const float gate = a.values[i] > limit ? limit : a.values[i];
      const float up = fabsf(b.values[i]) > limit ? copysignf(limit, b.values[i]) : b.values[i];
      a.values[i] = gate * Logistic<Math>(gate * arguments.slope);
      b.values[i] = up + 1;
    }
  } else {
    ActivateEach<Math>(arguments.activation, a);
  }
  MultiplyEach(a, b);
  return a;
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 4) MergePairs(const PairArguments arguments) {
  Math::FollowPrevious();
  ForEachOctet(arguments.y, [&](std::int64_t row, std::int64_t column) {
    const OctetLoad<Math> a(arguments.a, row, column);
    const OctetLoad<Math> b(arguments.b, row, column);
    StoreOctet<Math>(arguments.y, row, column, Merge<Math>(arguments, a.Get(), b.Get()));
  });
}

// The same for whole vectors, with a grid that covers them.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 6) MergeWholePairs(const PairArguments arguments) {
  const TensorView& y = arguments.y;
  const auto octets = static_cast<unsigned>(y.columns) / Octet::kSize;
  const unsigned index = blockIdx.x * kBlockThreads + threadIdx.x;
  const auto row = static_cast<int>(index / octets);
  const auto column = static_cast<int>(index % octets * Octet::kSize);
  Math::FollowPrevious();
  if (row >= static_cast<int>(y.rows)) return;
  StoredOctet a = {};
  StoredOctet b = {};
  a.Load(VectorAddress(arguments.a, row, column), arguments.a.dtype);
  b.Load(VectorAddress(arguments.b, row, column), arguments.b.dtype);
  StoreVectors<Math>(
      VectorAddress(y, row, column), y.dtype,
      Merge<Math>(arguments, Widen<Math>(a, arguments.a.dtype), Widen<Math>(b, arguments.b.dtype)));
}

template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 2) CombineRows(const CombineArguments arguments) {
  constexpr int kAtOnce = 4;
  Math::FollowPrevious();
  const std::int64_t top = arguments.weights.columns;
  ForEachOctet(arguments.y, [&](std::int64_t token, std::int64_t column) {
    Octet sums = {};
    const auto start = [&](std::int64_t rank) {
      return OctetLoad<Math>(arguments.x, token * top + (rank < top ? rank : 0), column);
    };
    NYBBLE_ROLLED
    for (std::int64_t first = 0; first < top; first += kAtOnce) {
      const OctetLoad<Math> loads[kAtOnce] = {start(first), start(first + 1), start(first + 2),
                                              start(first + 3)};
      const Octet weights = LoadOctet<Math>(arguments.weights, token, first);
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        Octet values = loads[i].Get();
        ScaleEach(values, weights.values[i]);
        if (first + i < top) AddEach(sums, values);
      }
    }
    if (arguments.accumulate) AddEach(sums, LoadOctet<Math>(arguments.y, token, column));
    StoreOctet<Math>(arguments.y, token, column, sums);
  });
}

// A block takes a batch, and each group of lanes one of its slots.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 3) GateSums(const GateArguments arguments) {
  static_assert(kPortableBatch == kBlockThreads / kLanes);
  Math::FollowPrevious();
  const Product& product = arguments.product;
  const std::int64_t runs = CeilDiv(product.y.columns, kGateOutputs);
  const auto index = static_cast<int>(threadIdx.x / kLanes);
  NYBBLE_ROLLED
  for (std::int64_t job = blockIdx.x; job < runs * product.routing.BatchCount(kPortableBatch);
       job += gridDim.x) {
    const Batch batch = FindBatch(product.routing, kPortableBatch, static_cast<int>(job / runs));
    const int row =
        index < batch.count ? DestinationRow(product, batch.first_slot + index) : kNoRow;
    if (row == kNoRow) continue;
    const auto output =
        static_cast<int>(job % runs * kGateOutputs + threadIdx.x % kLanes * Octet::kSize);
    const OctetLoad<Math> up(arguments.up_sums, batch.first_slot + index, output);
    Octet values = LoadOctet<Math>(arguments.gate_sums, batch.first_slot + index, output);
    ActivateEach<Math>(product.activation, values);
    MultiplyEach(values, up.Get());
    StoreOutputs<Math>(product, row, output, values);
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_LAYER_KERNELS_CUH_
