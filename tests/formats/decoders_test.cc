#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "base/half.h"
#include "base/text.h"
#include "nybble/testing/random_weights.h"
#include "nybble/weights_source.h"
#include "tests/formats/test_files.h"
#include "tests/support/status_matchers.h"
#include "tests/support/test_data.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;
constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<float> Decode(const absl::StatusOr<WeightsSource>& source) {
  EXPECT_OK(source);
  if (!source.ok()) return {};
  std::vector<float> values(source->info().rows() * source->info().inputs);
  EXPECT_OK(source->DecodeRows(0, values));
  return values;
}

// What ggml decodes from the bytes (37 t + 11) % 256, with scales of 0.5 and 0.25.
TEST(Decoders, MatchTheKnownVectors) {
  struct Vector {
    Format format;
    int scale_at, second_scale_at;
    float first, second, past_middle, last;
    double weighted_sum;
  };
  const Vector vectors[] = {
      {Format::kQ4_0, 0, -1, -1.5, 1, -0.5, 0, -259},
      {Format::kQ4_1, 0, 2, 7.75, 2.25, 6.25, 6.25, 2123.5},
      {Format::kQ5_0, 0, -1, 4.5, -1, 0, 0.5, 56},
      {Format::kQ5_1, 0, 2, 9.75, 12.25, 2.75, 2.75, 4082.5},
      {Format::kQ8_0, 0, -1, 42.5, 61, -27, -24, -4040},
      {Format::kQ2_K, 80, 82, 16.5, 0, -0.75, 2.25, 121565},
      {Format::kQ3_K, 108, -1, 40.5, -54, 0, 21, 88572.5},
      {Format::kQ4_K, 0, 2, 157.75, -12.75, -3, 24.25, 3786420},
      {Format::kQ5_K, 0, 2, 405.75, -12.75, -3, 54.25, 8013724},
      {Format::kQ6_K, 208, -1, -715.5, 848, 208, -30, 392210},
      {Format::kIQ4_NL, 0, -1, -17.5, 12.5, -5, 0.5, -3459.5},
      {Format::kIQ4_XS, 0, -1, 32.5, -0.5, 4.5, -8, -1045567},
      {Format::kMXFP4, -1, -1, 0, 6, 6, 6, 638},
      {Format::kNVFP4, -1, -1, -6, 2, 1.5, 2.5, 728.875},
      {Format::kQ1_0, 0, -1, 0.5, -0.5, -0.5, 0.5, -266},
      {Format::kQ2_0, 0, -1, 0, 0, 1, 0.5, 406.5},
  };
  for (const Vector& known : vectors) {
    SCOPED_TRACE(FormatName(known.format));
    const BlockSize size = *BlockSizeOf(known.format);
    std::string block(size.bytes, 0);
    for (int t = 0; t < size.bytes; ++t) block[t] = static_cast<char>(37 * t + 11);
    if (known.scale_at >= 0) block.replace(known.scale_at, 2, LittleEndian(0x3800, 2));
    if (known.second_scale_at >= 0)
      block.replace(known.second_scale_at, 2, LittleEndian(0x3400, 2));
    if (known.format == Format::kMXFP4) block[0] = static_cast<char>(128);
    if (known.format == Format::kNVFP4) block.replace(0, 4, LittleEndian(0x4A344038, 4));
    const std::vector<float> v =
        Decode(WeightsSource::Borrow({known.format, 1, size.values}, SpanOf(block)));
    ASSERT_EQ(v.size(), size.values);
    double sum = 0;
    for (int i = 0; i < size.values; ++i) sum += (i + 1.0) * v[i];
    EXPECT_THAT(
        (std::vector<double>{v[0], v[1], v[size.values / 2 + 1], v.back(), sum}),
        ElementsAre(known.first, known.second, known.past_middle, known.last, known.weighted_sum));
  }
}

TEST(Decoders, Mxfp4MatchesAPublicSample) {
  TEST_DATA_OR_SKIP(blocks, "blocks/ggufy/mxfp4_gguf_test_blocks.bin");
  TEST_DATA_OR_SKIP(expected, "blocks/ggufy/mxfp4_gguf_test_expected.f32");
  EXPECT_EQ(Decode(WeightsSource::Borrow({Format::kMXFP4, 1, 128}, SpanOf(ReadFile(blocks)))),
            DecodeFloats(SpanOf(ReadFile(expected)), DType::kF32));
}

TEST(Decoders, E4M3MatchesAPublicTable) {
  TEST_DATA_OR_SKIP(table, "blocks/ggufy/fp8_e4m3fn_decode.f32");
  std::string bytes(256, 0);
  std::iota(bytes.begin(), bytes.end(), 0);
  EXPECT_THAT(Decode(WeightsSource::Borrow({Format::kF8_E4M3, 1, 256}, SpanOf(bytes))),
              ::testing::Pointwise(::testing::NanSensitiveFloatNear(0),
                                   DecodeFloats(SpanOf(ReadFile(table)), DType::kF32)));
}

TEST(Decoders, Mxfp4CoversEveryExponent) {
  for (int exponent = 0; exponent < 256; ++exponent) {
    std::string block(17, 0x21);  // One half in the low nibbles, and one in the high.
    block[0] = static_cast<char>(exponent);
    const auto values = Decode(WeightsSource::Borrow({Format::kMXFP4, 1, 32}, SpanOf(block)));
    EXPECT_EQ(values.at(0), std::ldexp(0.5F, exponent - 127));
    EXPECT_EQ(values.at(16), std::ldexp(1.0F, exponent - 127));
  }
}

TEST(Decoders, GroupedRowsFollowTheirLayout) {
  const std::string codes = LittleEndian(0x8F76543210, 5);  // A group of eight, and one of two.
  const std::string scales = LittleEndian(0x4000, 2) + LittleEndian(0xB800, 2);  // 2 and -0.5
  const auto decode = [&](Zeros zeros, const std::string& bytes) {
    return Decode(WeightsSource::Borrow({Format::kInt4, 1, 10, 1, {8, DType::kF16, zeros}},
                                        SpanOf(codes + scales + bytes)));
  };
  EXPECT_THAT(decode(Zeros::kNone, ""), ElementsAre(-16, -14, -12, -10, -8, -6, -4, -2, -3.5, 0));
  EXPECT_THAT(decode(Zeros::kInteger, "\1\2"), ElementsAre(-2, 0, 2, 4, 6, 8, 10, 12, -6.5, -3));
  EXPECT_THAT(decode(Zeros::kReal, scales),
              ElementsAre(-14, -12, -10, -8, -6, -4, -2, 0, -4, -0.5));
}

// Every value against the definition, and the rounding on both sides of every midpoint.
void CheckHalfType(int mantissa_bits, float (*widen)(std::uint16_t),
                   std::uint16_t (*narrow)(float)) {
  const int bias = (1 << (14 - mantissa_bits)) - 1;
  const int infinity = (2 * bias + 1) << mantissa_bits;
  const auto value_of = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa =
        (bits & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto middle = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_TRUE(widen(bits) == value && widen(bits | 0x8000) == -value && narrow(value) == bits &&
                narrow(-value) == (bits | 0x8000) && narrow(middle) == bits + bits % 2 &&
                narrow(std::nextafter(middle, 0.0F)) == bits &&
                narrow(std::nextafter(middle, kInfinity)) == bits + 1)
        << bits;
  }
  EXPECT_EQ(widen(infinity), kInfinity);
  EXPECT_EQ(narrow(-kInfinity), infinity | 0x8000);
  EXPECT_EQ(narrow(std::numeric_limits<float>::max()), infinity);
  for (int bits = infinity + 1; bits < 0x8000; ++bits) ASSERT_TRUE(std::isnan(widen(bits)));
  for (const std::uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_GT(narrow(std::bit_cast<float>(nan)) & 0x7FFF, infinity);
  }
}

TEST(Half, F16IsExactAndRoundsToNearestEven) { CheckHalfType(10, F16ToFloat, FloatToF16); }
TEST(Half, Bf16IsExactAndRoundsToNearestEven) { CheckHalfType(7, BF16ToFloat, FloatToBF16); }

TEST(Half, EncodesOnlyFloatTypes) {
  const std::vector<float> values = {1, -2.5};
  EXPECT_EQ(BytesOf(EncodeFloats(values, DType::kF16)), LittleEndian(0xC1003C00, 4));
  EXPECT_EQ(BytesOf(EncodeFloats(values, DType::kBF16)), LittleEndian(0xC0203F80, 4));
  EXPECT_EQ(BytesOf(EncodeFloats(values, DType::kF32)), BytesOf(values));
  EXPECT_TRUE(EncodeFloats(values, DType::kI32).empty());
  EXPECT_TRUE(DecodeFloats(SpanOf("abcd"), DType::kU8).empty());
}

TEST(Format, NamesParseInAnyCase) {
  for (const Format format : AllFormats()) EXPECT_EQ(ParseFormat(FormatName(format)), format);
  EXPECT_EQ(ParseFormat("q4_k"), Format::kQ4_K);
  EXPECT_EQ(ParseFormat("Q4"), std::nullopt);
  EXPECT_EQ(static_cast<int>(Format::kQ4_K), 12);
}

TEST(WeightsSource, RefusesWeightsThatCannotExist) {
  const auto refuses = [](const WeightsInfo& info, const char* cause) {
    EXPECT_THAT(ValidateWeightsInfo(info), StatusIs(kInvalid, cause));
  };
  refuses({Format::kF32, 0, 4}, "0 outputs");
  refuses({Format::kF32, 4, -1}, "-1 inputs");
  refuses({Format::kQ4_K, 4, 100}, "k = 100");
  refuses({Format::kF32, 1, 1, 65537}, "65536 experts");
  refuses({Format::kF32, std::int64_t{1} << 62, std::int64_t{1} << 62}, "limit");
  refuses({Format::kF32, 1, 8, 1, {8}}, "no grouping");
  refuses({Format::kInt4, 1, 24, 1, {12}}, "12 values");
  refuses({Format::kInt4, 1, 24, 1, {8, DType::kI32}}, "i32");
  refuses({Format::kInt4, 1, 24, 1, {8}, 16}, "16 reordered");
  refuses({static_cast<Format>(15), 1, 256}, "15 is not");
  EXPECT_THAT(WeightsSource::Borrow({Format::kF32, 2, 2}, SpanOf("abc")),
              StatusIs(kInvalid, "16 bytes", "3 were"));
  EXPECT_THAT(WeightsSource::FromReader({Format::kF32, 2, 2}, nullptr),
              StatusIs(kInvalid, "empty"));
}

TEST(WeightsSource, UndoesTheInputOrder) {
  const WeightsInfo info = {Format::kInt8, 1, 3, 1, {8}, 4};
  const std::string row = "\x81\x82\x83\x84" + LittleEndian(0x3C00, 2);
  EXPECT_THAT(Decode(WeightsSource::Borrow(info, SpanOf(row), {2, -1, 0, 1})),
              ElementsAre(3, 4, 1));
  EXPECT_THAT(WeightsSource::Borrow(info, SpanOf(row), {0, 1, 2}), StatusIs(kInvalid, "3 entries"));
  EXPECT_THAT(WeightsSource::Borrow(info, SpanOf(row), {0, 1, 1, 2}), StatusIs(kInvalid, "twice"));
  EXPECT_THAT(WeightsSource::Borrow(info, SpanOf(row), {0, 1, 2, 3}),
              StatusIs(kInvalid, "input 3"));
  EXPECT_THAT(WeightsSource::Borrow(info, SpanOf(row), {0, -1, -1, 2}),
              StatusIs(kInvalid, "lacks"));
}

TEST(WeightsSource, ReadsOnlyWholeRowsThatExist) {
  std::vector<float> values(700 * 200);  // More than one batch of decoding.
  std::iota(values.begin(), values.end(), 0.0F);
  ASSERT_OK_AND_ASSIGN(
      const WeightsSource source,
      WeightsSource::Own({Format::kF32, 350, 200, 2}, EncodeFloats(values, DType::kF32)));
  EXPECT_TRUE(Decode(source) == values);
  std::vector<float> rows(400);
  EXPECT_OK(source.DecodeRows(698, rows));
  EXPECT_EQ(rows.back(), values.back());
  EXPECT_OK(source.DecodeRows(700, {}));
  EXPECT_THAT(source.DecodeRows(699, rows), StatusIs(kInvalid, "row 699"));
  EXPECT_THAT(source.DecodeRows(-1, rows), StatusIs(kInvalid, "row -1"));
  EXPECT_THAT(source.DecodeRows(0, std::span(rows).first(7)), StatusIs(kInvalid, "length of 7"));
  EXPECT_EQ(source.Named("w").name(), "w");
}

TEST(RandomWeights, AreSeededFiniteAndOfTheSizeAsked) {
  for (const Format format : AllFormats()) {
    for (const float magnitude : {0.02F, 30.0F}) {
      SCOPED_TRACE(::testing::Message() << FormatName(format) << " " << magnitude);
      WeightsInfo info = {format, 8, 1024, 2};
      if (IsGrouped(format)) info = {format, 8, 1024, 2, {32, DType::kBF16, Zeros::kInteger}, 1056};
      const auto source = RandomWeights(info, {.seed = 7, .magnitude = magnitude});
      const std::vector<float> values = Decode(source);
      const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
      EXPECT_NEAR(std::log2(std::sqrt(squares / (16 * 1024)) / magnitude), 0, 1);
      EXPECT_TRUE(values == Decode(RandomWeights(info, {.seed = 7, .magnitude = magnitude})));
      EXPECT_FALSE(values == Decode(RandomWeights(info, {.seed = 8, .magnitude = magnitude})));
      std::vector<float> last(1024);
      ASSERT_OK(source->DecodeRows(15, last));
      EXPECT_TRUE(std::equal(last.begin(), last.end(), values.end() - 1024));
      EXPECT_FALSE(std::equal(last.begin(), last.end(), values.begin()));
    }
  }
  EXPECT_THAT(RandomWeights({Format::kF32, 1, 1}, {.magnitude = kInfinity}),
              StatusIs(kInvalid, "inf"));
}

TEST(RandomFloats, HaveAMeanOfZeroAndAVarianceOfOne) {
  const std::vector<float> values = RandomFloats(40000);
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 40000, 0, 0.02);
  EXPECT_NEAR(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 40000, 1,
              0.03);
}

TEST(Printable, EscapesWhatATerminalWouldObey) {
  EXPECT_EQ(Printable("modèle 模型 🙂"), "modèle 模型 🙂");
  EXPECT_EQ(Printable("a\x1b[2J\n\x7f"), R"(a\x1b[2J\x0a\x7f)");
  EXPECT_EQ(Printable("\xC2\x9B \xC0\x80 \xFF \xE6\xA8"), R"(\xc2\x9b \xc0\x80 \xff \xe6\xa8)");
  EXPECT_EQ(Printable(LittleEndian(0xAE80E2, 3)), R"(\xe2\x80\xae)");  // Right-to-left override.
  EXPECT_EQ(Printable("abcdef", 3), "abc...");
}

}  // namespace
}  // namespace nybble::testing
