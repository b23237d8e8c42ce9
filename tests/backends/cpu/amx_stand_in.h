// An instruction set for tests: the scalar one, with AMX's instructions in plain C++ as Intel's
// manual defines them. What would fault on the processor fails the test.

#ifndef NYBBLE_TESTS_BACKENDS_CPU_AMX_STAND_IN_H_
#define NYBBLE_TESTS_BACKENDS_CPU_AMX_STAND_IN_H_

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::scalar {
using namespace stand_in;  // NOLINT(google-build-using-namespace): for the vector types.
}

#include "backends/cpu/kernels/isa_scalar.h"

namespace nybble::cpu::scalar::stand_in {

class PlainAmx {
 public:
  using Configuration = std::array<std::uint8_t, 64>;

  template <typename Shapes>
  static void Configure(const Shapes& shapes) {
    configuration = As<Configuration>(shapes);
    ++configurations;
    EXPECT_EQ(configuration[0], 1);
    for (int reserved = 2; reserved < 16; ++reserved) EXPECT_EQ(configuration[reserved], 0);
    for (int tile = 0; tile < 16; ++tile) {
      EXPECT_LE(Rows(tile), tile < 8 ? 16 : 0);
      EXPECT_LE(RowBytes(tile), 64);
      EXPECT_EQ(Rows(tile) == 0, RowBytes(tile) == 0);
    }
    std::memset(tiles, 0, sizeof(tiles));
  }
  template <typename Shapes>
  static void ReadConfiguration(Shapes& shapes) {
    shapes = As<Shapes>(configuration);
  }
  template <int kTile>
  static void Zero() {
    ASSERT_NE(Rows(kTile), 0);
    std::memset(tiles[kTile], 0, sizeof(tiles[kTile]));
  }
  template <int kTile>
  static void LoadTile(const void* from, std::ptrdiff_t stride) {
    Zero<kTile>();
    for (int row = 0; row < Rows(kTile); ++row) {
      std::memcpy(tiles[kTile][row], static_cast<const char*>(from) + row * stride,
                  RowBytes(kTile));
    }
  }
  template <int kTile>
  static void StreamTile(const void* from, std::ptrdiff_t stride) {
    LoadTile<kTile>(from, stride);
  }
  template <int kTile>
  static void StoreTile(void* to, std::ptrdiff_t stride) {
    ASSERT_NE(Rows(kTile), 0);
    for (int row = 0; row < Rows(kTile); ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride, tiles[kTile][row], RowBytes(kTile));
    }
  }
  template <int kSums, int kSigned, int kUnsigned>
  static void AddDots() {
    static_assert(kSums != kSigned && kSums != kUnsigned && kSigned != kUnsigned);
    ASSERT_EQ(Rows(kSums), Rows(kSigned));
    ASSERT_EQ(RowBytes(kSums), RowBytes(kUnsigned));
    ASSERT_EQ(RowBytes(kSigned), 4 * Rows(kUnsigned));
    for (int row = 0; row < Rows(kSums); ++row) {
      for (int at = 0; at < RowBytes(kSums); at += 4) {
        auto sum = Load<std::int32_t>(&tiles[kSums][row][at]);
        for (int k = 0; k < RowBytes(kSigned); ++k) {
          sum += As<std::int8_t>(tiles[kSigned][row][k]) * tiles[kUnsigned][k / 4][at + k % 4];
        }
        Store(sum, &tiles[kSums][row][at]);
      }
    }
  }
  template <int kSums, int kRows, int kPairs>
  static void AddBf16Dots() {
    static_assert(kSums != kRows && kSums != kPairs && kRows != kPairs);
    ASSERT_EQ(Rows(kSums), Rows(kRows));
    ASSERT_EQ(RowBytes(kSums), RowBytes(kPairs));
    ASSERT_EQ(RowBytes(kRows), 4 * Rows(kPairs));
    for (int row = 0; row < Rows(kSums); ++row) {
      for (int at = 0; at < RowBytes(kSums); at += 4) {
        auto sum = Load<float>(&tiles[kSums][row][at]);
        for (int k = 0; k < RowBytes(kRows); k += 2) {
          sum += Bf16At(&tiles[kRows][row][k]) * Bf16At(&tiles[kPairs][k / 4][at + k % 4]);
        }
        Store(sum, &tiles[kSums][row][at]);
      }
    }
  }

  static inline thread_local Configuration configuration = {};
  static inline thread_local int configurations = 0;
  static inline thread_local std::uint8_t tiles[8][16][64];

 private:
  // Subnormal numbers count as zero.
  static float Bf16At(const std::uint8_t* bytes) {
    const std::uint32_t bits = Load<std::uint16_t>(bytes);
    return (bits & 0x7F80) != 0 ? As<float>(bits << 16) : 0;
  }
  static int Rows(int tile) { return configuration[48 + tile]; }
  static int RowBytes(int tile) { return Load<std::uint16_t>(&configuration[16 + 2 * tile]); }
};

inline constexpr int kIntegerTileRows = 2;

struct PlainDot {
  static constexpr bool kSigned = false;
  static constexpr int kSteps = 8;

  static U32 First(U32 codes, U32 x) { return Next(U32{}, codes, x); }
  static U32 Next(U32 partial, U32 codes, U32 x) {
    for (int shift = 0; shift < 32; shift += 8) {
      partial += (codes >> shift & 0xFF) * As<U32>(As<I32>(x << (24 - shift)) >> 24);
    }
    return partial;
  }
  static U32 Finish(U32 partial) { return partial; }
};

struct MatrixDot : PlainDot {
  using MatrixUnit = PlainAmx;

  template <int... kFrom>
  static U32 MoveBytes(U32 from, U32 rest) {
    int shift = 0;
    for (const int place : {kFrom...}) {
      if (place >= 0) rest = (rest & ~(0xFFU << shift)) | (from >> 8 * place & 0xFF) << shift;
      shift += 8;
    }
    return rest;
  }
};

template <unsigned kLargestCode>
using Dot = MatrixDot;

}  // namespace nybble::cpu::scalar::stand_in

#endif  // NYBBLE_TESTS_BACKENDS_CPU_AMX_STAND_IN_H_
