// The expected values follow ggml's definitions of its two products, element by element, in f64.

#include "integrations/ggml/products.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "nybble/registry.h"
#include "nybble/testing/random_weights.h"
#include "tests/support/status_matchers.h"

namespace nybble::ggml {
namespace {

using ::nybble::testing::StatusIs;

class ProductsTest : public ::testing::Test {
 protected:
  static constexpr std::int64_t kK = 256;
  static constexpr std::int64_t kN = 21;
  using Choose = std::function<std::int64_t(std::int64_t i1, std::int64_t i2, std::int64_t i3)>;

  // Returns the weights, and sets `values` to what they mean.
  Weights MakeWeights(std::int64_t stack, std::vector<float>& values, std::uint64_t seed) {
    const WeightsSource source = *testing::RandomWeights(
        {.format = Format::kQ4_K, .outputs = kN, .inputs = kK, .experts = stack}, {.seed = seed});
    values.resize(stack * kN * kK);
    EXPECT_OK(source.DecodeRows(0, values));
    return *backend->Pack(source);
  }

  // The counts are those of dimensions 1 to 3. x has room for wider strides.
  Product Make(std::int64_t stack, std::int64_t count1, std::int64_t count2, std::int64_t count3) {
    x = testing::RandomFloats(2 * kK * count1 * count2 * count3);
    y.assign(kN * count1 * count2 * count3, std::numeric_limits<float>::quiet_NaN());
    return {.weights = MakeWeights(stack, up, 1),
            .x = Tensor::Dense(x.data(), Format::kF32, {kK, count1, count2, count3}),
            .y = Tensor::Dense(y.data(), Format::kF32, {kN, count1, count2, count3}),
            .precision = Precision::kHigh};
  }

  void Check(const Product& product, const Choose& choose) {
    ASSERT_OK(Multiplier(stream).Run(product));
    const auto& [columns, count1, count2, count3] = product.y.counts;
    const Tensor::Dimensions& strides = product.x.strides;
    const float* result = y.data();
    for (std::int64_t i3 = 0; i3 < count3; ++i3) {
      for (std::int64_t i2 = 0; i2 < count2; ++i2) {
        for (std::int64_t i1 = 0; i1 < count1; ++i1) {
          const std::int64_t first =
              i1 % product.x.counts[1] * strides[1] + i2 * strides[2] + i3 * strides[3];
          const std::int64_t matrix = choose(i1, i2, i3);
          for (std::int64_t n = 0; n < columns; ++n) {
            const auto dot = [&](const std::vector<float>& weights) {
              double sum = 0;
              for (std::int64_t k = 0; k < kK && matrix >= 0; ++k) {
                sum +=
                    double{x[(first + k * strides[0]) / 4]} * weights[(matrix * kN + n) * kK + k];
              }
              return sum;
            };
            const double factor = product.gate.empty() ? 1 : std::max(dot(gate), 0.0);
            ASSERT_NEAR(*result++, factor * dot(up), 5e-3) << i1 << ", " << i2 << ", " << i3;
          }
        }
      }
    }
  }

 public:
  std::unique_ptr<ComputeBackend> backend = *CreateBackend("cpu");
  Stream stream = *backend->CreateStream();
  std::vector<float> x;
  std::vector<float> y;
  std::vector<float> up;
  std::vector<float> gate;
};

TEST_F(ProductsTest, OneMatrixServesEveryRowHoweverTheyLie) {
  const std::int64_t row = 4 * kK;
  for (const Tensor::Dimensions& strides : {Tensor::Dimensions{4, row, 3 * row, 12 * row},
                                            {4, row + 4, 3 * row + 12, 12 * row + 48},
                                            {4, 4 * row, row, 12 * row},
                                            {4, row, 3 * row + 20, 13 * row},
                                            {4, row, 0, 0},
                                            {96, 4, 12, 48}}) {
    Product product = Make(1, 3, 4, 2);
    product.x.strides = strides;
    ASSERT_TRUE(CanBeInput(product.x));
    Check(product, [](auto...) { return 0; });
  }
}

TEST_F(ProductsTest, AStackIsStretchedOverBothBatchDimensions) {
  Product product = Make(6, 2, 6, 4);
  product.stack_width = 3;
  Check(product, [](auto, auto i2, auto i3) { return i2 / 2 + i3 / 2 * 3; });
}

TEST_F(ProductsTest, IdsChooseMatricesOrRowsOfZeros) {
  // Two of each three are used. They repeat, skip, and leave a matrix out.
  std::vector<std::int32_t> ids = {3, 0, 99, 1, 1, 99, -1, 3, 99, -1, -1, 99};
  for (const bool is_gated : {false, true}) {
    for (const std::int64_t rows_for_a_token : {1, 2}) {
      Product product = Make(4, 2, 4, 1);
      product.x = Tensor::Dense(x.data(), Format::kF32, {kK, rows_for_a_token, 4, 1});
      product.ids = {ids.data(), DType::kI32, 4, 2, 3};
      if (is_gated) {
        product.gate = MakeWeights(4, gate, 2);
        product.activation = Activation::kRelu;
      }
      Check(product, [&](auto i1, auto i2, auto) { return ids[3 * i2 + i1]; });
    }
  }
}

TEST_F(ProductsTest, AGateScalesOneMatrixToo) {
  Product product = Make(1, 5, 1, 1);
  product.gate = MakeWeights(1, gate, 2);
  product.activation = Activation::kRelu;
  Check(product, [](auto...) { return 0; });
}

TEST_F(ProductsTest, AnIdOutOfRangeIsAnError) {
  std::int32_t id = -1;
  Product product = Make(4, 1, 1, 1);
  product.ids = {&id, DType::kI32, 1, 1};
  Check(product, [](auto...) { return -1; });
  for (const std::int32_t bad : {4, -2}) {
    id = bad;
    EXPECT_THAT(Multiplier(stream).Run(product),
                StatusIs(absl::StatusCode::kInvalidArgument, "expert", std::to_string(bad)));
  }
}

TEST(CanBeInput, NeedsFloatsAtWholeStrides) {
  Tensor x = Tensor::Dense(nullptr, Format::kF16, {32, 2, 2, 1});
  EXPECT_TRUE(CanBeInput(x));
  x.strides[2] += 1;
  EXPECT_FALSE(CanBeInput(x));
  x.strides[2] = (std::int64_t{1} << 33) + 2;  // Its rows could not be numbered in 32 bits.
  EXPECT_FALSE(CanBeInput(x));
  EXPECT_FALSE(CanBeInput(Tensor::Dense(nullptr, Format::kQ8_0, {32, 2, 1, 1})));
}

}  // namespace
}  // namespace nybble::ggml
