// The packers and decoders that the kernels are built from, run on the host.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backends/gpu/kernels/portable_math.cuh"
#include "backends/gpu/packed_matrix.h"
#include "backends/gpu/tile_decoder.h"
#include "backends/gpu/tile_formats.h"
#include "backends/gpu/tile_packer.h"
#include "base/half.h"
#include "nybble/testing/random_weights.h"

namespace nybble::gpu {
namespace {

// The instructions that a decoder uses. Lanes run one after another, several times over. In each
// round they use what the others offered in the last, and no value passes more than two exchanges.
struct EmulatedMath : PortableMath<EmulatedMath> {
  static constexpr int kRounds = 3;
  static inline std::uint32_t offered[kLanes][256];
  static inline int lane = 0;
  static inline std::size_t exchange = 0;

  static std::uint32_t FromLane(std::uint32_t value, int other) {
    offered[lane][exchange] = value;
    return offered[other][exchange++];
  }
  static std::uint32_t FromQuadLane(std::uint32_t value, int owner) {
    return FromLane(value, lane / 4 * 4 + owner);
  }
  static std::uint32_t FromLaneApart(std::uint32_t value, int apart) {
    return FromLane(value, lane ^ apart);
  }

  static float Half(std::uint32_t word, int index) { return F16ToFloat(word >> (16 * index)); }
  static std::uint32_t RoundToHalves(float low, float high) {
    return FloatToF16(low) | std::uint32_t{FloatToF16(high)} << 16;
  }
  static std::uint32_t SpreadLow(std::uint32_t word) { return (word & 0xFFFF) * 0x10001; }
  static std::uint32_t SpreadHigh(std::uint32_t word) { return (word >> 16) * 0x10001; }
  static std::uint32_t MultiplyAddHalves(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
    return RoundToHalves(Half(a, 0) * Half(b, 0) + Half(c, 0),
                         Half(a, 1) * Half(b, 1) + Half(c, 1));
  }
  static std::uint32_t MultiplyHalves(std::uint32_t a, std::uint32_t b) {
    return MultiplyAddHalves(a, b, 0);
  }
  static std::uint32_t SubtractHalves(std::uint32_t a, std::uint32_t b) {
    return RoundToHalves(Half(a, 0) - Half(b, 0), Half(a, 1) - Half(b, 1));
  }
  static float LowHalf(std::uint32_t word) { return Half(word, 0); }
  static float HighHalf(std::uint32_t word) { return Half(word, 1); }
};

// A matrix packed on the host, beside its reference decoding.
struct Packed {
  PackedMatrix matrix;
  std::vector<std::uint8_t> rows;
  std::vector<float> expected;
  std::vector<std::uint8_t> bytes;
  float magnitude = 0;
  std::vector<float> exact;      // Through `Tiles::Weight`.
  std::vector<float> in_halves;  // Through `TileDecoder`.

  void Set(std::vector<float>& values, int row, int column, float value) const {
    if (row < matrix.info.outputs && column < matrix.info.inputs)
      values[row * matrix.info.inputs + column] = value;
  }
};

// The operand's layout is restated here from PTX's description of mma.m16n8k16.
template <typename Tiles>
void DecodeTile(Packed& packed, int strip, int tile) {
  const RangeScale range = RangeScale::For(std::bit_cast<std::uint32_t>(packed.magnitude));
  for (int run = 0; run < EmulatedMath::kRounds * kLanes; ++run) {
    const int lane = EmulatedMath::lane = run % kLanes;
    EmulatedMath::exchange = 0;
    const TileDecoder<Tiles, EmulatedMath> decoder(
        packed.matrix, packed.matrix.Tile(0, strip, tile), lane, range.forward);
    for (int slice = 0; slice < Tiles::kSlices; ++slice) {
      const SliceOperands operands = decoder.Decode(decoder.Fetch(slice));
      for (int i = 0; i < kSliceValues; ++i) {
        const int step = i / 8;
        const int element = i % 8;
        packed.Set(
            packed.in_halves, strip * 16 + lane / 4 + (element / 2 % 2) * 8,
            tile * Tiles::kDepth + slice * 64 + step * 16 + lane % 4 * 2 + element % 2 +
                element / 4 * 8,
            EmulatedMath::Half(operands.steps[step][element / 2], element % 2) * range.inverse);
      }
    }
  }
}

template <typename Tiles>
void PackAndDecode(Packed& packed) {
  const PackedMatrix& matrix = packed.matrix;
  const std::int64_t row_bytes = RowBytes(matrix.info);
  const auto for_each_tile = [&](const std::function<void(int, int)>& work) {
    for (int i = 0; i < matrix.strips * matrix.tiles_per_strip; ++i)
      work(i % matrix.strips, i / matrix.strips);
  };
  for_each_tile([&](int strip, int tile) {
    std::uint8_t* bytes = &packed.bytes[matrix.TileOffset(strip, tile)];
    const int count = std::min<int>(kStripRows, matrix.info.outputs - strip * kStripRows);
    constexpr int kShares = 3;
    for (int share = 0; share < kShares; ++share) {
      PackTile<Tiles>(matrix, {&packed.rows[strip * kStripRows * row_bytes], row_bytes, count},
                      tile, {share, kShares}, bytes);
    }
    packed.magnitude = std::max(packed.magnitude, TileMagnitude<Tiles>(matrix, bytes, {}));
    for (int i = 0; i < kStripRows * Tiles::kDepth; ++i) {
      const int row = i % kStripRows;
      const int column = i / kStripRows;
      packed.Set(packed.exact, strip * kStripRows + row, tile * Tiles::kDepth + column,
                 Tiles::Weight(matrix, bytes, LaneValue::At(row, column)));
    }
  });
  for_each_tile([&](int strip, int tile) { DecodeTile<Tiles>(packed, strip, tile); });
}

Packed Pack(const WeightsInfo& info, float magnitude) {
  const WeightsSource source = testing::RandomWeights(info, {.magnitude = magnitude}).value();
  Packed packed;
  packed.matrix = LayOut(info);
  packed.rows.resize(info.outputs * RowBytes(info));
  packed.expected.resize(info.outputs * info.inputs);
  packed.exact = packed.in_halves = packed.expected;
  EXPECT_TRUE(source.ReadRows(0, std::as_writable_bytes(std::span(packed.rows))).ok());
  EXPECT_TRUE(source.DecodeRows(0, packed.expected).ok());
  packed.bytes.resize(packed.matrix.expert_bytes, 0xFF);
  packed.matrix.experts = packed.bytes.data();
  VisitFormat(info.format, [&]<Format kFormat>() { PackAndDecode<Tiles<kFormat>>(packed); });
  return packed;
}

double RelativeError(std::span<const float> values, std::span<const float> expected) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    error += std::pow(double{values[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / norm);
}

// Shapes that end inside a strip and, where the format allows, inside a tile.
std::vector<WeightsInfo> Cases() {
  std::vector<WeightsInfo> cases;
  for (const Format format : AllFormats()) {
    if (!IsGrouped(format)) {
      const int block = BlockSizeOf(format)->values;
      cases.push_back({.format = format, .outputs = 19, .inputs = 256 + block});
      if (format == Format::kF8_E4M3) cases.push_back({format, 19, 333, 1, {128, DType::kF32}});
      if (format == Format::kNVFP4) cases.push_back({format, 19, 320, 1, {320, DType::kF32}});
      continue;
    }
    for (const Grouping grouping :
         {Grouping{8}, Grouping{32, DType::kF32, Zeros::kReal},
          Grouping{96, DType::kBF16, Zeros::kInteger}, Grouping{64, DType::kBF16, Zeros::kReal},
          Grouping{128, DType::kF16, Zeros::kInteger}, Grouping{333}}) {
      cases.push_back({.format = format, .outputs = 19, .inputs = 333, .grouping = grouping});
    }
  }
  return cases;
}

class TilesTest : public ::testing::TestWithParam<WeightsInfo> {};

TEST_P(TilesTest, HoldTheExactWeightsAndUnpackToTheSameBytes) {
  const Packed packed = Pack(GetParam(), 1);
  EXPECT_EQ(packed.exact, packed.expected);
  std::vector<std::uint8_t> rows(packed.rows.size(), 0xFF);
  UnpackExpert(packed.matrix, packed.bytes.data(), rows.data());
  EXPECT_EQ(rows, packed.rows);
}

TEST_P(TilesTest, DecodeToHalvesAtAnyMagnitude) {
  if (GetParam().grouping.size == 8) GTEST_SKIP() << "groups under 32 use only the portable kernel";
  for (const float magnitude : {1e-4F, 1.0F, 1e6F, 1e30F}) {
    const Packed packed = Pack(GetParam(), magnitude);
    // A scale, an offset and the result are each rounded to 11 bits.
    EXPECT_LT(RelativeError(packed.in_halves, packed.expected), 0x1p-11) << magnitude;
  }
}

TEST_P(TilesTest, TakeLittleMoreThanTheFile) {
  WeightsInfo info = GetParam();
  if (info.grouping.size == info.inputs) info.grouping.size = 6144;
  info.outputs = info.inputs = 6144;
  if (info.grouping.size == 96) GTEST_SKIP() << "a group that is no power of two repeats its scale";
  // A codebook's tiles store the signs that the file derives, or round an index up to whole bits.
  double most = 1.05;
  VisitFormat(info.format,
              [&]<Format kFormat>() { most = Tiles<kFormat>::kHasCodebook ? 1.08 : most; });
  EXPECT_LE(LayOut(info).expert_bytes, most * info.outputs * RowBytes(info));
}

INSTANTIATE_TEST_SUITE_P(Formats, TilesTest, ::testing::ValuesIn(Cases()), [](const auto& test) {
  return std::string(FormatName(test.param.format)) + "_" +
         std::to_string(test.param.grouping.size);
});

TEST(RangeScaleTest, IsAPairOfNormalInversesForEveryExponent) {
  for (std::uint32_t exponent = 0; exponent < 256; ++exponent) {
    const std::uint32_t bits = exponent << 23 | 0x7FFFFF;
    const RangeScale range = RangeScale::For(bits);
    EXPECT_TRUE(std::isnormal(range.forward) && std::isnormal(range.inverse)) << exponent;
    EXPECT_EQ(range.forward * range.inverse, 1);
    if (exponent < 255) {
      EXPECT_LT(std::bit_cast<float>(bits) * range.forward, 1024);
    }
  }
  EXPECT_EQ(RangeScale::For(std::bit_cast<std::uint32_t>(kUnscaledMagnitude)).forward, 1);
}

}  // namespace
}  // namespace nybble::gpu
