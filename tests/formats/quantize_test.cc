#include "nybble/quantize.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "nybble/testing/random_weights.h"
#include "tests/formats/every_backend.h"

#ifdef NYBBLE_HAS_GGML
#include <ggml.h>
#endif

namespace nybble::testing {
namespace {

using Code = absl::StatusCode;

constexpr std::int64_t kRows = 8;
constexpr std::int64_t kColumns = 1024;
constexpr Format kBlockFormats[] = {Format::kQ4_0, Format::kQ5_0, Format::kQ8_0,
                                    Format::kQ4_K, Format::kQ5_K, Format::kQ6_K};

std::vector<std::pair<std::string, std::vector<float>>> Samples() {
  const auto sample = [](const char* name, float (*shape)(float, std::size_t)) {
    std::vector<float> values = RandomFloats(kRows * kColumns);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = shape(values[i], i);
    return std::pair(std::string(name), values);
  };
  return {
      sample("bell", [](float v, std::size_t) { return v / 50; }),
      sample("heavy tails", [](float v, std::size_t) { return v * v * v; }),
      sample("outliers", [](float v, std::size_t i) { return i % 97 == 0 ? 30 * v : v; }),
      sample("positive", [](float v, std::size_t) { return v + 6; }),
      sample("negative", [](float v, std::size_t) { return v - 6; }),
      sample("uneven", [](float v, std::size_t i) { return v * static_cast<float>(i / 32 % 7); }),
      sample("tiny", [](float v, std::size_t) { return v * 1e-4F; })};
}

double RootMeanSquareError(const std::vector<float>& values, const std::vector<float>& decoded) {
  double squares = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    squares += std::pow(static_cast<double>(values[i]) - decoded[i], 2);
  }
  return std::sqrt(squares / static_cast<double>(values.size()));
}

std::vector<float> RoundTrip(const std::vector<float>& values, const WeightsInfo& info) {
  std::vector<float> decoded(values.size(), NAN);
  const absl::StatusOr<WeightsSource> source = Quantize(values, info);
  EXPECT_OK(source.ok() ? source->DecodeRows(0, decoded) : source.status());
  return decoded;
}

// The textbook quantizer, with exact scales: levels that span each group's range.
std::vector<float> RoundToNearest(std::vector<float> values, int bits, const Grouping& grouping) {
  const auto levels = static_cast<float>((1 << bits) - 1);
  for (std::int64_t at = 0, size = 0; at < std::ssize(values); at += size) {
    size = std::min(grouping.size, kColumns - at % kColumns);
    const auto group = std::span(values).subspan(at, size);
    float least = std::ranges::min(group);
    float most = std::ranges::max(group);
    if (grouping.zeros != Zeros::kReal) least = std::min(least, 0.0F), most = std::max(most, 0.0F);
    const float step = grouping.zeros == Zeros::kNone
                           ? std::max(-least, most) / std::floor(levels / 2)
                           : (most - least) / levels;
    const float origin = grouping.zeros == Zeros::kReal ? least : 0;
    if (step == 0) continue;
    for (float& value : group) value = origin + step * std::round((value - origin) / step);
  }
  return values;
}

TEST(Quantize, GroupsAreAsGoodAsRoundingToNearest) {
  for (const auto& [name, values] : Samples()) {
    for (const auto& [format, bits] : {std::pair(Format::kInt4, 4), std::pair(Format::kInt8, 8)}) {
      for (const Zeros zeros : {Zeros::kNone, Zeros::kInteger, Zeros::kReal}) {
        const Grouping grouping = {bits == 4 ? 32 : 384, DType::kF16, zeros};
        EXPECT_LE(
            RootMeanSquareError(values, RoundTrip(values, {format, kRows, kColumns, 1, grouping})),
            1.1 * RootMeanSquareError(values, RoundToNearest(values, bits, grouping)))
            << name << ", " << bits << " bits, zeros " << static_cast<int>(zeros);
      }
    }
  }
}

// A uniform quantizer of b bits loses about 2^(1 - b) of bell-shaped values.
TEST(Quantize, BlocksLoseWhatTheirWidthAllows) {
  const std::vector<float> values = RandomFloats(kRows * kColumns);
  for (const Format format : kBlockFormats) {
    const int bits = FormatName(format)[1] - '0';
    EXPECT_LE(RootMeanSquareError(values, RoundTrip(values, {format, kRows / 2, kColumns, 2})),
              1.5 / (1 << bits))
        << FormatName(format);
  }
}

TEST(Quantize, KeepsZerosAndConstantsAndAnySizeThatItsScalesHold) {
  std::vector<WeightsInfo> kinds;
  for (const Format format : kBlockFormats) kinds.push_back({format, 1, 256});
  for (const Zeros zeros : {Zeros::kNone, Zeros::kInteger, Zeros::kReal}) {
    kinds.push_back({Format::kInt4, 1, 256, 1, {64, DType::kF16, zeros}});
    for (const float size : {1e-30F, 1e30F}) {
      const std::vector<float> values = RandomFloats(77, {.magnitude = size});
      EXPECT_LT(
          RootMeanSquareError(
              values, RoundTrip(values, {Format::kInt4, 1, 77, 1, {77, DType::kBF16, zeros}})),
          0.13 * size);
    }
  }
  for (const WeightsInfo& info : kinds) {
    SCOPED_TRACE(FormatName(info.format));
    for (const float constant : {0.0F, 3.0F, -3.0F}) {
      EXPECT_THAT(RoundTrip(std::vector(256, constant), info),
                  ::testing::Each(::testing::FloatNear(constant, std::abs(constant) / 200)));
    }
    for (const float size : {1e12F, std::numeric_limits<float>::max() / 4}) {
      EXPECT_THAT(Quantize(RandomFloats(256, {.magnitude = size}), info),
                  StatusIs(Code::kInvalidArgument, "too large"));
    }
  }
}

TEST(Quantize, RefusesWhatItCannotMake) {
  std::vector<float> values(256);
  EXPECT_THAT(Quantize(values, {Format::kQ2_K, 1, 256}), StatusIs(Code::kUnimplemented, "Q2_K"));
  EXPECT_THAT(Quantize(values, {Format::kQ4_K, 2, 256}),
              StatusIs(Code::kInvalidArgument, "512", "256"));
  EXPECT_THAT(Quantize(values, {Format::kQ4_K, 2, 128}), StatusIs(Code::kInvalidArgument, "128"));
  EXPECT_THAT(Quantize(values, {Format::kInt4, 1, 256, 1, {32}, 256}),
              StatusIs(Code::kInvalidArgument, "reorder"));
  values[9] = NAN;
  EXPECT_THAT(Quantize(values, {Format::kQ8_0, 1, 256}),
              StatusIs(Code::kInvalidArgument, "value 9"));
}

using Ggml = OnEveryBackend;
INSTANTIATE_ON_EVERY_BACKEND(Ggml);

#ifdef NYBBLE_HAS_GGML

std::vector<std::byte> GgmlQuantize(Format format, const std::vector<float>& values) {
  const auto type = static_cast<ggml_type>(format);
  std::vector<std::byte> bytes(kRows * ggml_row_size(type, kColumns));
  const std::vector<float> importance(kColumns, 1);
  ggml_quantize_chunk(type, values.data(), bytes.data(), 0, kRows, kColumns,
                      ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
  return bytes;
}

std::vector<float> GgmlDecode(Format format, const std::vector<std::byte>& bytes) {
  if (format == Format::kF32) return DecodeFloats(bytes, DType::kF32);
  std::vector<float> values(kRows * kColumns);
  ggml_get_type_traits(static_cast<ggml_type>(format))
      ->to_float(bytes.data(), values.data(), std::ssize(values));
  return values;
}

TEST_P(Ggml, ItsQuantizersWeightsDequantizeAsItDecodesThem) {
  for (const auto& [name, values] : Samples()) {
    for (const Format format : AllFormats()) {
      if (static_cast<int>(format) >= GGML_TYPE_COUNT) continue;
      SCOPED_TRACE(name + " " + std::string(FormatName(format)));
      const std::vector<std::byte> bytes = GgmlQuantize(format, values);
      ASSERT_OK_AND_ASSIGN(const auto source,
                           WeightsSource::Borrow({format, kRows, kColumns}, bytes));
      ASSERT_OK_AND_ASSIGN(const Weights weights, backend_->Pack(source));
      ExpectDequantizes(weights, GgmlDecode(format, bytes));
    }
  }
}

TEST(Quantize, IsWithinATenthOfGgmlsError) {
  for (const auto& [name, values] : Samples()) {
    for (const Format format : kBlockFormats) {
      ASSERT_OK_AND_ASSIGN(const WeightsSource ours, Quantize(values, {format, kRows, kColumns}));
      std::vector<std::byte> bytes(kRows * RowBytes(ours.info()));
      ASSERT_OK(ours.ReadRows(0, bytes));
      const double ratio =
          RootMeanSquareError(values, GgmlDecode(format, bytes)) /
          RootMeanSquareError(values, GgmlDecode(format, GgmlQuantize(format, values)));
      const std::string label = std::string(FormatName(format)) + " " + name;
      RecordProperty(label, std::to_string(ratio));
      EXPECT_LE(ratio, 1.1) << label;
    }
  }
}

#else

TEST_P(Ggml, ItsQuantizersWeightsDequantizeAsItDecodesThem) {
  GTEST_SKIP() << "built without ggml";
}
TEST(Quantize, IsWithinATenthOfGgmlsError) { GTEST_SKIP() << "built without ggml"; }

#endif

}  // namespace
}  // namespace nybble::testing
