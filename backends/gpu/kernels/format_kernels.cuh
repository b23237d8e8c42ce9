// The kernels that every vendor compiles for each format.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_FORMAT_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_FORMAT_KERNELS_CUH_

#include <cstdint>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/portable_product.cuh"
#include "backends/gpu/tile_packer.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

// A block packs a tile at a time, and raises the expert's magnitude, which starts at zero.
template <typename Tiles>
__global__ void __launch_bounds__(kBlockThreads, 2) PackTiles(const PackArguments arguments) {
  const PackedMatrix& matrix = arguments.matrix;
  const Share share = {static_cast<int>(threadIdx.x), kBlockThreads};
  __shared__ std::uint32_t block_magnitude;
  if (threadIdx.x == 0) block_magnitude = 0;
  __syncthreads();
  std::uint32_t magnitude = 0;
  const unsigned tiles = CeilDiv(arguments.row_count, kStripRows) * matrix.tiles_per_strip;
  for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int strip = static_cast<int>(index) / matrix.tiles_per_strip;
    const int tile = static_cast<int>(index) % matrix.tiles_per_strip;
    const StripRows<const std::uint8_t> rows = {
        arguments.rows + strip * arguments.row_bytes * kStripRows, arguments.row_bytes,
        min(kStripRows, arguments.row_count - strip * kStripRows)};
    std::uint8_t* packed =
        arguments.expert + matrix.TileOffset(arguments.first_strip + strip, tile);
    PackTile<Tiles>(matrix, rows, tile, share, packed);
    __syncthreads();
    magnitude = max(magnitude, MagnitudeBits(TileMagnitude<Tiles>(matrix, packed, share)));
  }
  atomicMax(&block_magnitude, magnitude);
  __syncthreads();
  if (threadIdx.x == 0)
    atomicMax(reinterpret_cast<std::uint32_t*>(arguments.expert), block_magnitude);
}

// The exact weights of a tile's row, from a column that is a multiple of eight, as every group is.
template <typename Tiles>
NYBBLE_DEVICE Octet DecodeOctet(const PackedMatrix& weights, const std::uint8_t* tile, int row,
                                int column) {
  const auto decode = Tiles::DecoderOf(weights, tile + Tiles::kScalesAt, row, column);
  const LaneValue first = LaneValue::At(row, column);
  Octet octet = {};
  NYBBLE_UNROLL
  for (int i = 0; i < Octet::kSize; ++i) {
    octet.values[i] = decode(Tiles::WholeCode(tile, {first.lane + i / 2, first.index | i % 2}));
  }
  return octet;
}

// A block decodes a row at a time. A thread's octets lie at the same place in each of its tiles.
template <typename Tiles, typename Math>
__global__ void __launch_bounds__(kBlockThreads, 3)
    DequantizeRows(const DequantizeArguments arguments) {
  static_assert(kLanes * Octet::kSize % Tiles::kDepth == 0);
  const PackedMatrix& weights = arguments.weights;
  const auto columns = static_cast<unsigned>(weights.info.columns());
  const auto outputs = static_cast<unsigned>(weights.info.outputs);
  const int in_tile = threadIdx.x * Octet::kSize % Tiles::kDepth;
  Math::ReleaseDependents();
  NYBBLE_ROLLED
  for (std::int64_t y_row = blockIdx.x; y_row < arguments.y.rows; y_row += gridDim.x) {
    const int id = arguments.rows != nullptr ? arguments.rows[y_row] : static_cast<int>(y_row);
    if (id < 0 || id >= weights.info.rows()) {
      arguments.faults->bad_id = 1;
      continue;
    }
    const unsigned row = id % outputs;
    const std::uint8_t* strip = weights.Tile(id / outputs, row / kStripRows, 0);
    NYBBLE_ROLLED
    for (unsigned first = threadIdx.x * Octet::kSize; first < columns;
         first += blockDim.x * Octet::kSize) {
      const std::uint8_t* tile = strip + std::int64_t{first / Tiles::kDepth} * weights.tile_bytes;
      Octet values = DecodeOctet<Tiles>(weights, tile, row % kStripRows, in_tile);
      if (arguments.input_order == nullptr) {
        StoreOctet<Math>(arguments.y, y_row, first, values);
        continue;
      }
      ChangeEach(values, [&](int i, float value) {
        const int input = first + i < columns ? arguments.input_order[first + i] : -1;
        if (input >= 0) Math::Store(arguments.y.Address(y_row, input), arguments.y.dtype, value);
        return value;
      });
    }
  }
}

template <typename Tiles, typename Math>
FormatKernels MakeFormatKernels() {
  return {.pack = &PackTiles<Tiles>,
          .dequantize = &DequantizeRows<Tiles, Math>,
          .product = &BlockProduct<PortableBlock<Tiles, Math>, kPortableBatch>};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_FORMAT_KERNELS_CUH_
