// AMX's loop on any processor, against the loop that conformance checks on the other sets.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "backends/cpu/kernels/integer_products.h"
#include "tests/backends/cpu/amx_stand_in.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

// The bits of the sums, for operands that depend only on their sizes.
template <typename DotType, int kGroupValues>
std::vector<std::uint32_t> Multiply(int rows, int chunks) {
  std::mt19937 random(rows);
  const auto real = [&] { return std::uniform_real_distribution<float>(-1, 1)(random); };
  ByteSlab bytes;
  for (std::byte& byte : std::as_writable_bytes(std::span(&bytes, 1))) {
    byte = static_cast<std::byte>(random());
  }
  std::vector<ByteScales> scales(chunks * kChunkValues / kGroupValues);
  for (ByteScales& group : scales) {
    for (F32& part : group.scale) part = F32{real(), real(), real(), real()};
    for (F32& part : group.offset) part = F32{real(), real(), real(), real()};
  }
  std::vector<QuantizedSlab> x(rows);
  for (QuantizedSlab& row : x) {
    for (QuantizedSlab::Chunk& chunk : row.chunks) {
      chunk = {{}, real(), real(), {real(), real()}};
      for (std::int8_t& code : chunk.codes) code = static_cast<std::int8_t>(127.9F * real());
    }
  }
  std::vector<PanelFloats> sums(rows);
  for (PanelFloats& row : sums) std::ranges::generate(row.rows, real);

  MultiplyBytes<DotType, kGroupValues>(bytes, scales.data(), chunks, x.data(), rows, sums.data(),
                                       {});
  std::vector<std::uint32_t> bits(rows * kPanelRows);
  std::memcpy(bits.data(), sums.data(), rows * sizeof(PanelFloats));
  return bits;
}

TEST(Amx, GivesTheBitsOfTheVectorLoop) {
  for (const int rows : {2, 15, 16, 17, 23, 24, 31, 32, 33, 47, 72, 144}) {
    for (const int chunks : {1, 2, 3, 8}) {
      SCOPED_TRACE(::testing::Message() << rows << " rows, " << chunks << " chunks");
      PlainAmx::configuration = {};
      EXPECT_EQ((Multiply<MatrixDot, 32>(rows, chunks)), (Multiply<PlainDot, 32>(rows, chunks)));
      EXPECT_EQ((Multiply<MatrixDot, 16>(rows, chunks)), (Multiply<PlainDot, 16>(rows, chunks)));
      EXPECT_EQ(PlainAmx::configuration[0] != 0, rows >= kAmxRows);
    }
  }
}

TEST(Amx, SetsItsShapesOnlyWhenTheyChange) {
  PlainAmx::configuration = {};
  PlainAmx::configurations = 0;
  for (int time = 0; time < 3; ++time) Multiply<MatrixDot, 32>(16, 1);
  for (int time = 0; time < 3; ++time) Multiply<MatrixDot, 16>(16, 1);
  EXPECT_EQ(PlainAmx::configurations, 2);
}

TEST(Amx, PutsBackTheShapesOfOtherCode) {
  const TileShapes foreign = {.palette = 1, .row_bytes = {64, 32}, .rows = {8, 16}};
  PlainAmx::Configure(foreign);
  EXPECT_EQ((Multiply<MatrixDot, 32>(32, 8)), (Multiply<PlainDot, 32>(32, 8)));
  EXPECT_EQ(PlainAmx::configuration, As<PlainAmx::Configuration>(foreign));
}

}  // namespace
}  // namespace nybble::cpu::NYBBLE_ISA
