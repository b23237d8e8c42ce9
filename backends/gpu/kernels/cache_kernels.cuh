// Attention's caches: finding a row, reading it, and storing new keys and values.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_CACHE_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_CACHE_KERNELS_CUH_

#include <bit>
#include <cstdint>

#include "backend/cache_range.h"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"

namespace nybble::gpu {

// So many positions from a multiple of it are neighbours in the caches.
inline constexpr int kKeyGroup = PagedAttention::kMinPageSize;

// It reports a page out of range.
NYBBLE_DEVICE int CacheRow(const AttentionArguments& arguments, int page, int position) {
  if (!arguments.pages.Has(page)) arguments.faults->bad_id = 1;
  return arguments.pages.RowIn(page, position);
}

// The grid's first block looks at them all, since a sequence out of range has no block of its own.
NYBBLE_DEVICE void ReportBadSequences(const AttentionArguments& arguments) {
  if (blockIdx.x != 0) return;
  NYBBLE_ROLLED
  for (unsigned i = threadIdx.x; i < static_cast<unsigned>(arguments.batch.sequences);
       i += blockDim.x) {
    if (arguments.batch.RowsOf(static_cast<int>(i)).count < 0) arguments.faults->bad_id = 1;
  }
}

struct alignas(8) CachedBytes {
  std::uint32_t words[2];
};

// 8 values of a cache as they lie: 16-bit floats, or bytes in two words and their scale in a third.
struct CachedOctet {
  std::uint32_t words[4];

  NYBBLE_DEVICE void LoadFloats(const void* from) {
    const Vector& vector = *static_cast<const Vector*>(from);
    *this = {vector.words[0], vector.words[1], vector.words[2], vector.words[3]};
  }
  // `column` is of the row.
  NYBBLE_DEVICE void LoadBytes(const AttentionCall::Cache& cache, int row, int kv_head,
                               int column) {
    const auto& bytes = *reinterpret_cast<const CachedBytes*>(
        static_cast<const std::uint8_t*>(cache.heads.data) + row * cache.heads.row_stride + column);
    const auto* scales = static_cast<const std::uint32_t*>(cache.scales.data);
    *this = {bytes.words[0], bytes.words[1],
             scales[row * cache.scales.row_stride + kv_head * cache.scales.column_stride], 0};
  }

  template <typename Math>
  NYBBLE_DEVICE Octet WidenBytes() const {
    constexpr float kWholeNumbers = 0x1p23F;  // A byte in its low bits is added to it.
    Octet octet;
    NYBBLE_UNROLL
    for (int i = 0; i < Octet::kSize; ++i) {
      const std::uint32_t bits = Math::PermuteBytes(
          words[i / 4], std::bit_cast<std::uint32_t>(kWholeNumbers), 0x7650 + i % 4);
      octet.values[i] = (std::bit_cast<float>(bits) - (kWholeNumbers + AttentionCall::kZeroByte)) *
                        std::bit_cast<float>(words[2]);
    }
    return octet;
  }
  template <typename Math>
  NYBBLE_DEVICE Octet Widen(DType dtype) const {
    if (dtype == DType::kU8) return WidenBytes<Math>();
    return gpu::Widen<Math>({{words[0], words[1], words[2], words[3]}, {}},
                            dtype == DType::kF16 ? DType::kF16 : DType::kBF16);
  }
  template <typename Math>
  NYBBLE_DEVICE void TurnBytesToHalves() {
    const Vector halves = ToHalves<Math>(WidenBytes<Math>());
    *this = {halves.words[0], halves.words[1], halves.words[2], halves.words[3]};
  }
};

// In a cache of 16-bit floats.
NYBBLE_DEVICE std::uint16_t* FloatsAt(const TensorView& view, int row, int column) {
  return static_cast<std::uint16_t*>(view.data) + row * view.row_stride + column;
}

// All 32 lanes call it.
template <typename Math>
NYBBLE_DEVICE void StoreHead(const AttentionArguments& arguments, const TensorView& from, int row,
                             int kv_head, const AttentionCall::Cache& cache, int cache_row) {
  constexpr int kOwnOctets = PagedAttention::kMaxHeadSize / kMaxWholeHeadSize;
  const auto column_of = [](int own) {
    return own * kMaxWholeHeadSize + static_cast<int>(threadIdx.x % kLanes) * Octet::kSize;
  };
  const TensorView head = arguments.HeadOf(from, kv_head);
  Octet octets[kOwnOctets];
  std::uint32_t magnitude = 0;  // A NaN stays, and so reaches whatever reads the head.
  NYBBLE_UNROLL
  for (int own = 0; own < kOwnOctets; ++own) {
    octets[own] = LoadOctet<Math>(head, row, column_of(own));
    NYBBLE_UNROLL
    for (const float value : octets[own].values) magnitude = max(magnitude, MagnitudeBits(value));
  }
  const auto largest = std::bit_cast<float>(Math::LargestAmongLanes(magnitude));
  const DType dtype = arguments.cache_type();
  if (dtype == DType::kU8 && column_of(0) == 0) {
    *static_cast<float*>(cache.scales.Address(cache_row, kv_head)) =
        largest / AttentionCall::kLargestCode;
  }
  NYBBLE_UNROLL
  for (int own = 0; own < kOwnOctets; ++own) {
    if (column_of(own) >= arguments.head_size) continue;
    void* to = cache.heads.Address(cache_row, kv_head * arguments.stored_size() + column_of(own));
    if (dtype != DType::kU8) {
      StoreVectors<Math>(to, dtype, octets[own]);
      continue;
    }
    CachedBytes bytes = {};
    NYBBLE_UNROLL
    for (int i = 0; i < Octet::kSize; ++i) {
      const std::uint32_t byte = AttentionCall::ByteOf(octets[own].values[i], largest);
      bytes.words[i / 4] |= byte << 8 * (i % 4);
    }
    *static_cast<CachedBytes*>(to) = bytes;
  }
}

// A group of lanes takes one head of a token's key and value. Those come into the cache while it
// looks for their place.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 4)
    AppendToCaches(const AttentionArguments arguments) {
  const auto heads = static_cast<unsigned>(arguments.kv_heads);
  Math::FollowPrevious();
  ReportBadSequences(arguments);
  ForEachIndex(std::int64_t{arguments.batch.rows} * heads * kLanes, [&](std::int64_t i) {
    const auto job = static_cast<unsigned>(i / kLanes);
    const auto row = static_cast<int>(job / heads);
    const auto head = static_cast<int>(job % heads);
    if (const int column = static_cast<int>(i % kLanes) * Octet::kSize;
        column < arguments.head_size) {
      Math::PrefetchNear(arguments.HeadOf(arguments.k, head).Address(row, column));
      Math::PrefetchNear(arguments.HeadOf(arguments.v, head).Address(row, column));
    }
    const SequenceRows rows = arguments.batch.RowsAround(row);
    if (!rows.Has(row)) return;
    const int page = arguments.pages.PageOf(rows.sequence, rows.PositionOf(row));
    const int cache_row = CacheRow(arguments, page, rows.PositionOf(row));
    if (!arguments.pages.Has(page)) return;
    StoreHead<Math>(arguments, arguments.k, row, head, arguments.keys, cache_row);
    StoreHead<Math>(arguments, arguments.v, row, head, arguments.values, cache_row);
  });
}

// A block takes a token, once its result is known.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 2)
    CheckCacheRange(const AttentionArguments arguments) {
  Math::FollowPrevious();
  NYBBLE_ROLLED
  for (auto row = static_cast<int>(blockIdx.x); row < arguments.batch.rows;
       row += static_cast<int>(gridDim.x)) {
    if (!arguments.batch.RowsAround(row).Has(row)) continue;
    const auto largest_in = [&](const TensorView& view) {
      float largest = 0;
      ForEachColumn(view.columns, [&](std::int64_t column) {
        largest = fmaxf(largest, LargestMagnitude(LoadOctet<Math>(view, row, column)));
      });
      __syncthreads();
      return std::bit_cast<float>(ReduceInBlock(MagnitudeBits(largest), [](std::uint32_t bits) {
        return Math::LargestAmongLanes(bits);
      }));
    };
    const TokenMagnitudes magnitudes = {largest_in(arguments.q) * fabsf(arguments.scale),
                                        largest_in(arguments.k), largest_in(arguments.v),
                                        arguments.attends() ? largest_in(arguments.y) : INFINITY};
    if (threadIdx.x == 0 && magnitudes.LeaveCacheRange()) arguments.faults->cache_range = 1;
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_CACHE_KERNELS_CUH_
