// Values that have broken other libraries, and the promises about bits. All on every kernel.

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "tests/conformance/product.h"

namespace nybble::testing::conformance {
namespace {

// Their sum passes f16's largest value, and formats with an offset need that sum.
CONFORMANCE_TEST(Numerics, LargeNeighbouringActivations) {
  for (const Format format :
       {Format::kQ4_1, Format::kQ5_1, Format::kQ2_K, Format::kQ4_K, Format::kQ5_K}) {
    const TestWeights weights = MakeWeights(harness, TestFormat{format}.Shape(48, 512));
    for (const std::int64_t rows : {1, 64}) {
      for (const DType type : {DType::kF16, DType::kF32}) {
        Product(
            harness, weights,
            {.rows = rows,
             .x_type = type,
             .edit_row = [](std::int64_t,
                            std::span<float> x) { std::ranges::fill(x.subspan(64, 32), 3000); }})
            .CheckEveryKernel();
      }
    }
  }
}

CONFORMANCE_TEST(Numerics, OneHugeActivation) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(32, 512));
  for (const std::int64_t rows :
       {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257}) {
    Product(harness, weights,
            {.rows = rows,
             .x_type = DType::kF32,
             .edit_row = [](std::int64_t row,
                            std::span<float> x) { x[(511 + row * 97) % x.size()] = 1e5; }})
        .CheckEveryKernel();
  }
}

// A search for the largest magnitude must not miss a sign or a place.
CONFORMANCE_FORMAT_TEST(Numerics, OneHugeBF16OfEitherSign) {
  const TestWeights weights = MakeWeights(harness, format.Shape(16, 512));
  for (const auto& [rows, first] : {std::pair(1, 0), {1, 511}, {8, 130}}) {
    const auto edit_row = [&, first = first](std::int64_t row, std::span<float> x) {
      x[(first + row * 67) % x.size()] = (first + row) % 3 == 0 ? -1e9F : 1e9F;
    };
    Product(harness, weights, {.rows = rows, .x_type = DType::kBF16, .edit_row = edit_row}).Check();
  }
}

// Each row has a magnitude of its own, so a scale shared between rows fails.
CONFORMANCE_TEST(Numerics, ActivationsBeyondF16) {
  constexpr std::array kMagnitudes = {1e30F, 1e-30F, 1.0F, 7e4F, 3e-8F, 1e12F, 1e-15F};
  const auto edit_row = [&](std::int64_t row, std::span<float> x) {
    for (float& value : x) value *= kMagnitudes[row % kMagnitudes.size()];
  };
  const TestWeights matrix = MakeWeights(harness, kQ4K.Shape(40, 1280));
  const TestWeights experts = MakeWeights(harness, kQ80.Shape(40, 256, 2));
  for (const DType type : {DType::kF32, DType::kBF16}) {
    for (const std::int64_t rows : {1, 2, 7, 40}) {
      ProductOptions options = {.rows = rows, .x_type = type, .y_type = type, .edit_row = edit_row};
      Product(harness, matrix, options).CheckEveryKernel();
      options.routing = Shuffled({3, 11}, rows);
      Product(harness, experts, options).CheckEveryKernel();
    }
  }
}

// A kernel that scales sums, and not weights, must not overflow on the way.
CONFORMANCE_TEST(Numerics, OperandsAtTheEndOfF32) {
  const auto check = [&](const TestFormat& format, float gain, float magnitude) {
    const auto edit_row = [&](std::int64_t /*row*/, std::span<float> x) {
      for (float& value : x) value = std::copysign(magnitude, value);
    };
    Product(harness, MakeWeights(harness, format.Shape(32, 256), gain),
            {.x_type = DType::kF32, .precision = Precision::kHigh, .edit_row = edit_row})
        .CheckEveryKernel();
  };
  check(kQ80, 1e-2F, 3e38F);
  check(kQ4K, 1e-2F, 3e38F);
  check({Format::kMXFP4}, 2e38F, 1e-10F);
}

// Neither the product with input_scale nor the sums fit in f16.
CONFORMANCE_TEST(Numerics, ActivationsAtTheEndsOfF16) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(40, 512));
  ProductOptions options = {.edit_row = [](std::int64_t row, std::span<float> x) {
    for (float& value : x) value *= row % 2 == 0 ? 18000.0F : 1e-6F;
  }};
  for (const std::int64_t rows : {2, 40}) {
    options.rows = rows;
    for (const std::optional<DType> scale : {std::optional<DType>(), {DType::kF16}}) {
      options.input_scale = scale;
      Product(harness, weights, options).CheckEveryKernel();
    }
  }
}

CONFORMANCE_FORMAT_TEST(Numerics, WeightsBeyondF16) {
  const bool wide_scales = format.HasGrouping()
                               ? format.grouping.scale_type != DType::kF16
                               : format.format == Format::kF32 || format.format == Format::kBF16 ||
                                     format.format == Format::kMXFP4;
  std::vector<float> magnitudes = {2e5F, 1e-4F, 2e-6F};
  // Without scales beside them, these reach no further.
  if (!format.HasGrouping() &&
      (format.format == Format::kF8_E4M3 || format.format == Format::kNVFP4)) {
    magnitudes = {16, 1e-3F};
  }
  if (wide_scales) magnitudes.insert(magnitudes.end(), {1e25F, 1e-25F});
  for (const float magnitude : magnitudes) {
    SCOPED_TRACE(absl::StrFormat("weights near %g", magnitude));
    const TestWeights weights = MakeWeights(harness, format.Shape(32, 256), 16 * magnitude);
    for (const std::int64_t rows : {2, 17}) {
      Product(harness, weights, {.rows = rows}).CheckEveryKernel();
    }
  }
}

// E4M3 is the only code that can be NaN. It must spoil its own output, and no other.
CONFORMANCE_TEST(Numerics, EveryE4M3Code) {
  const WeightsInfo info = {Format::kF8_E4M3, 256, 128};
  std::vector<std::byte> codes(info.outputs * info.inputs);
  for (int row = 0; row < info.outputs; ++row)
    codes[row * info.inputs + row % 128] = std::byte(row);
  const WeightsSource source = Must(WeightsSource::Own(info, std::move(codes)));
  const TestWeights weights = {source, Must(harness.backend().Pack(source))};
  for (const std::int64_t rows : {1, 5, 20})
    Product(harness, weights, {.rows = rows}).CheckEveryKernel();
}

CONFORMANCE_TEST(Numerics, ExpertsOfDifferentMagnitudes) {
  const WeightsInfo info = TestFormat{Format::kBF16}.Shape(32, 128, 3);
  std::vector<float> values(info.rows() * info.inputs);
  Must(MakeWeights(harness, info).source.DecodeRows(0, values));
  constexpr std::array kMagnitudes = {1e12F, 1.0F, 1e-12F};
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= kMagnitudes[i * 3 / values.size()];
  const WeightsSource source = Must(WeightsSource::Own(info, EncodeFloats(values, DType::kBF16)));
  Product(harness, {source, Must(harness.backend().Pack(source))},
          {.rows = 7, .routing = InOrder({2, 2, 3})})
      .CheckEveryKernel();
}

// Row 0 has a mean, row 1 is zero, row 2 has a zero block, row 3 holds a NaN, and row 4 is plain.
CONFORMANCE_FORMAT_TEST(Numerics, MeansZerosAndNan) {
  const TestWeights weights = MakeWeights(harness, format.Shape(33, 512));
  const auto edit_row = [](std::int64_t row, std::span<float> x) {
    for (float& value : x) value += row % 5 == 0 ? 4.0F : 0.0F;
    if (row % 5 == 1) std::ranges::fill(x, 0);
    if (row % 5 == 2) std::ranges::fill(x.first(256), 0);
    if (row % 5 == 3) x[row * 37 % x.size()] = NAN;
  };
  for (const DType type : kFloatTypes) {
    for (const std::int64_t rows : {5, 20}) {
      Product(harness, weights, {.rows = rows, .x_type = type, .edit_row = edit_row})
          .CheckEveryKernel();
    }
  }
}

CONFORMANCE_TEST(Numerics, ZeroRowAndNanRowAmongExperts) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(33, 256, 3));
  for (const DType type : kFloatTypes) {
    Product(harness, weights,
            {.rows = 4,
             .routing = Shuffled({1, 3, 17}, 4),
             .x_type = type,
             .y_type = type,
             .edit_row =
                 [](std::int64_t row, std::span<float> x) {
                   if (row == 1) std::ranges::fill(x, 0);
                   if (row == 2) x.back() = NAN;
                 }})
        .CheckEveryKernel();
  }
}

// Other weights under the zeros must not change one bit.
CONFORMANCE_TEST(Numerics, ZeroBlockAddsExactlyZero) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(32, 512));
  const WeightsInfo& info = weights.source.info();
  std::vector<std::byte> bytes(info.outputs * RowBytes(info));
  Must(weights.source.ReadRows(0, bytes));
  const std::int64_t block = RowBytes(info) / 2;
  for (std::int64_t row = 0; row < info.outputs; ++row) {
    std::copy_n(&bytes[(2 * row + 1) * block], block, &bytes[2 * row * block]);
  }
  const WeightsSource source = Must(WeightsSource::Borrow(info, bytes));
  const TestWeights other = {source, Must(harness.backend().Pack(source))};
  for (const std::int64_t rows : {1, 40}) {
    const ProductOptions options = {
        .rows = rows, .x_type = DType::kF32, .edit_row = [](std::int64_t, std::span<float> x) {
          std::ranges::fill(x.first(256), 0);
        }};
    Product first(harness, weights, options);
    Product second(harness, other, options);
    harness.ForEachKernel([&] {
      if (!first.Check() || !second.Check()) return;
      EXPECT_TRUE(SameValues(first.y().Read(), second.y().Read()));
    });
  }
}

CONFORMANCE_TEST(Numerics, OutlierChannels) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(64, 1024));
  for (const std::int64_t rows : {1, 33}) {
    Product(harness, weights,
            {.rows = rows,
             .edit_row =
                 [](std::int64_t, std::span<float> x) {
                   for (std::size_t i = 5; i < x.size(); i += 83) x[i] *= 100;
                 }})
        .CheckEveryKernel();
  }
}

// Any lane that takes another's codes moves a one.
CONFORMANCE_TEST(Numerics, IdentityInFourBits) {
  constexpr std::int64_t kSize = 256;
  const WeightsInfo info =
      TestFormat{Format::kInt4, {.scale_type = DType::kF32}}.Shape(kSize, kSize);
  const std::vector<std::byte> scale = EncodeFloats(std::vector<float>{1}, DType::kF32);
  std::vector<std::byte> bytes;
  for (std::int64_t row = 0; row < kSize; ++row) {
    std::vector<std::byte> codes(kSize / 2, std::byte{0x88});
    codes[row / 2] = row % 2 == 0 ? std::byte{0x89} : std::byte{0x98};
    bytes.insert(bytes.end(), codes.begin(), codes.end());
    bytes.insert(bytes.end(), scale.begin(), scale.end());
  }
  const WeightsSource source = Must(WeightsSource::Borrow(info, bytes));
  const TestWeights weights = {source, Must(harness.backend().Pack(source))};
  for (const std::int64_t rows : {1, 8, 65}) {
    Product(harness, weights, {.rows = rows}).CheckEveryKernel();
  }
}

CONFORMANCE_TEST(Numerics, SameBitsEveryTime) {
  const TestWeights wide = MakeWeights(harness, kGptq.Shape(512, 256));
  const TestWeights deep = MakeWeights(harness, kQ4K.Shape(32, 4352));
  for (const auto& [weights, rows] : {std::pair{&wide, 8}, {&deep, 1}, {&deep, 33}}) {
    Product product(harness, *weights, {.rows = rows});
    harness.ForEachKernel([&] {
      if (!product.Check()) return;
      const std::vector<float> first = product.y().Read();
      for (int repeat = 0; repeat < 5; ++repeat) {
        product.Check();
        ASSERT_TRUE(SameValues(product.y().Read(), first));
      }
    });
  }
}

// Row r of x is the same in every batch, and again at r + kDistinctRows.
void ExpectBatchInvariance(Harness& harness, const WeightsInfo& info, ProductOptions options,
                           std::vector<std::int64_t> batches = {}) {
  const TestWeights weights = MakeWeights(harness, info);
  if (batches.empty()) {
    batches = {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 64, 513};
    if (harness.target().large_cases) batches.insert(batches.end(), {33, 128, 4096});
  }
  options.batch_invariant = true;
  std::vector<Product> products;
  for (const std::int64_t rows : batches) {
    options.rows = rows;
    if (options.routing) options.routing = InOrder({0, static_cast<std::int32_t>(rows)});
    products.emplace_back(harness, weights, options);
  }
  harness.ForEachKernel([&] {
    std::vector<std::vector<float>> first_seen(Product::kDistinctRows);
    for (Product& product : products) {
      if (!product.Check()) continue;
      const std::vector<float> y = product.y().Read();
      const TensorView& view = product.y().view();
      for (std::int64_t row = 0; row < view.rows; ++row) {
        const std::span<const float> values(&y[row * view.columns], view.columns);
        std::vector<float>& first = first_seen[row % Product::kDistinctRows];
        if (first.empty()) first.assign(values.begin(), values.end());
        ASSERT_TRUE(SameValues(values, first)) << "row " << row << " of " << product.x().ToString();
      }
    }
  });
}

CONFORMANCE_TEST(Numerics, BatchInvariance) {
  const std::int64_t inputs = harness.target().large_cases ? 4352 : 768;
  ExpectBatchInvariance(harness, kQ4K.Shape(40, inputs), {});
  ExpectBatchInvariance(harness, kGptq.Shape(17, inputs + 8), {.x_type = DType::kF32});
  ExpectBatchInvariance(harness, TestFormat{Format::kF16}.Shape(17, 300), {.x_type = DType::kBF16});
  ExpectBatchInvariance(harness, kQ80.Shape(17, 288), {.precision = Precision::kHigh});
}

// A GPU has a kernel of its own for one row.
CONFORMANCE_FORMAT_TEST(Invariance, OfOneRow) {
  ExpectBatchInvariance(harness, format.Shape(17, 768), {}, {1, 2});
}

CONFORMANCE_TEST(Numerics, BatchInvarianceOfOneRowInALayer) {
  const bool large = harness.target().large_cases;
  // Blocks take several strips, or splits longer than their rings.
  for (const auto& [outputs, inputs] :
       {std::pair(large ? 8608 : 608, 512), {96, large ? 20480 : 4352}}) {
    ExpectBatchInvariance(harness, kQ4K.Shape(outputs, inputs),
                          {.x_type = DType::kF32,
                           .norm = DType::kF32,
                           .gating = Gating::kHalves,
                           .activation = Activation::kSilu},
                          {1, 2});
    ExpectBatchInvariance(harness, kActOrderGptq.Shape(outputs + 1, inputs),
                          {.y_type = DType::kF16, .bias = DType::kF32}, {1, 2});
  }
}

CONFORMANCE_TEST(Numerics, BatchInvarianceAmongExperts) {
  ExpectBatchInvariance(harness, kQ4K.Shape(17, 1280, 2), {.routing = Routing{}});
}

}  // namespace
}  // namespace nybble::testing::conformance
