#include "ops/reference/reference.h"

#include <cmath>
#include <limits>
#include <vector>

#include "tests/support/status_matchers.h"

namespace nybble::reference {
namespace {

using ::nybble::testing::StatusIs;
using ::testing::ElementsAre;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

WeightsSource TwoByThree() {
  return *WeightsSource::Own({.outputs = 2, .inputs = 3},
                             EncodeFloats(Floats{7, 9, 11, 8, 10, 12}, DType::kF32));
}

TEST(ReferenceTest, Multiplies) {
  ASSERT_OK_AND_ASSIGN(const Product product, Multiply(TwoByThree(), Floats{1, 2, 3, 4, 5, 6}));
  EXPECT_THAT(product.values, ElementsAre(58, 64, 139, 154));
  EXPECT_DOUBLE_EQ(product.x_rms[0], std::sqrt(14.0 / 3));
  EXPECT_DOUBLE_EQ(product.WeightNorm(), std::sqrt(559.0));

  const WorstRow worst = Compare(Floats{58, 64, 142, 158}, product);
  EXPECT_EQ(worst.row, 1);
  EXPECT_DOUBLE_EQ(worst.error, 5 / std::hypot(139, 154));
  EXPECT_EQ(Compare(Floats{58, 64}, product).error, kInfinity);
}

TEST(ReferenceTest, MultipliesSomeOutputs) {
  ASSERT_OK_AND_ASSIGN(const Product product,
                       Multiply(TwoByThree(), Floats{1, 2, 3}, OutputRange{1, 1}));
  EXPECT_THAT(product.values, ElementsAre(64));
  EXPECT_THAT(Multiply(TwoByThree(), Floats{1, 2, 3}, OutputRange{1, 2}),
              StatusIs(absl::StatusCode::kInvalidArgument, "2 outputs"));
  EXPECT_THAT(Multiply(TwoByThree(), Floats{1, 2}),
              StatusIs(absl::StatusCode::kInvalidArgument, "rows of 3"));
}

TEST(ReferenceTest, RowErrorHidesNothing) {
  EXPECT_DOUBLE_EQ(RowError(Floats{3, 5}, Doubles{3, 4}, 10), 0.1);
  EXPECT_EQ(RowError(Floats{0}, Doubles{0}, 0), 0);
  EXPECT_EQ(RowError(Floats{1e-30F}, Doubles{0}, 0), kInfinity);
  EXPECT_EQ(RowError(Floats{NAN}, Doubles{1}, 1), kInfinity);
  EXPECT_EQ(RowError(Floats{kInfinity}, Doubles{1}, 1), kInfinity);
  EXPECT_EQ(RowError(Floats{1}, Doubles{NAN}, 1), kInfinity);
  EXPECT_EQ(RowError(Floats{NAN}, Doubles{NAN}, NAN), 0);
}

TEST(ReferenceTest, BoundsAreTheDocumentedOnes) {
  EXPECT_EQ(ErrorBound({}), 1e-5);
  EXPECT_EQ(ErrorBound({.output_type = DType::kF16}), 2e-3);
  EXPECT_EQ(ErrorBound({.arithmetic = Arithmetic::kF16}), 2e-3);
  EXPECT_EQ(ErrorBound({.arithmetic = Arithmetic::kF16, .output_type = DType::kBF16}), 1.5e-2);
  EXPECT_EQ(ErrorBound({.arithmetic = Arithmetic::kInt8, .output_type = DType::kBF16}), 2.5e-2);
  EXPECT_EQ(ErrorBound({.arithmetic = Arithmetic::kInt8, .precision = Precision::kHigh}), 1e-5);
  EXPECT_DOUBLE_EQ(ErrorBound({.outputs = 31}), 3e-5);
}

TEST(ReferenceTest, ActivationsMatchKnownValues) {
  EXPECT_EQ(Activate(Activation::kNone, -2), -2);
  EXPECT_EQ(Activate(Activation::kRelu, -2), 0);
  EXPECT_NEAR(Activate(Activation::kSilu, 1), 0.7310585786, 1e-9);
  EXPECT_NEAR(Activate(Activation::kGelu, 1), 0.8413447461, 1e-9);
  EXPECT_NEAR(Activate(Activation::kGeluTanh, 1), 0.8411919906, 1e-9);
}

}  // namespace
}  // namespace nybble::reference
