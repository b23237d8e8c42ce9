// Large and small values: a result is right, or the next wait says that it is not.

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <utility>
#include <vector>

#include "nybble/layers.h"
#include "nybble/testing/random_weights.h"
#include "tests/conformance/product.h"

namespace nybble::testing::conformance {
namespace {

using ::testing::Each;
using ::testing::FloatNear;

Tensor Filled(Harness& harness, DType dtype, std::int64_t rows, std::int64_t columns, float value) {
  Tensor tensor(harness, dtype, rows, columns);
  tensor.Write(std::vector(rows * columns, value));
  return tensor;
}

// The product of the large channels alone is taken away, which leaves what zero weights there
// would.
CONFORMANCE_FORMAT_TEST(Range, LargeChannelsCostTheirNeighboursNothing) {
  const TestWeights weights = MakeWeights(harness, format.Shape(64, 768));
  const std::int64_t inputs = weights.source.info().inputs;
  for (const int rows : {1, 4, 16, 40}) {
    std::vector<float> ordinary = RandomFloats(rows * inputs, {.seed = 3});
    std::vector<float> large(ordinary.size());
    std::vector<float> both = ordinary;
    for (std::int64_t row = 0; row < rows; ++row) {
      for (const auto& [column, value] : {std::pair(5, 2500.0F), {6, -60.0F}, {767, -2500.0F}}) {
        const std::int64_t at = row * inputs + column;
        ordinary[at] = 0;
        large[at] = both[at] = value;
      }
    }
    const reference::Product right = Must(reference::Multiply(weights.source, ordinary));
    Tensor x(harness, DType::kF32, rows, inputs), y(harness, DType::kF32, rows, 64);
    const Linear product = {.weights = weights.packed, .x = x.view(), .y = y.view()};
    const auto multiply = [&](const std::vector<float>& values) {
      x.Write(values);
      Must(harness.stream().Run(product));
      return y.Read();
    };
    harness.ForEachKernel([&] {
      if (harness.ForcedKernelRefuses(product)) return;
      std::vector<float> rest = multiply(both);
      std::ranges::transform(rest, multiply(large), rest.begin(), std::minus());
      EXPECT_LT(reference::RowError(rest, right.values, 0), 1e-2) << rows << " rows";
    });
  }
}

// The result is `right` in every element, unless the wait fails.
void ExpectRightOrReported(Harness& harness, Tensor& y, float right) {
  const absl::Status status = harness.stream().Synchronize();
  if (status.ok()) {
    EXPECT_THAT(y.Read(), Each(FloatNear(right, right * 2e-2F)));
  } else {
    EXPECT_THAT(status, StatusIs(Code::kInvalidArgument));
  }
}

CONFORMANCE_TEST(Range, NormOfValuesWhoseSquaresPassF32) {
  const Tensor ones = Filled(harness, DType::kF32, 1, 256, 1);
  const WeightsInfo info = {Format::kF32, 16, 256};
  const Weights means = Must(harness.backend().Pack(Must(
      WeightsSource::Own(info, EncodeFloats(std::vector(16 * 256, 1.0F / 256), DType::kF32)))));
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const int rows : {1, 40}) {
      const Tensor x = Filled(harness, dtype, rows, 256, 1e25F);
      Tensor y(harness, DType::kF32, rows, 256), product(harness, DType::kF32, rows, 16);
      Must(harness.stream().Run(RmsNorm{.x = x.view(), .weight = ones.view(), .y = y.view()}));
      ExpectRightOrReported(harness, y, 1);
      Must(harness.stream().Run(
          Linear{.weights = means, .x = x.view(), .y = product.view(), .norm = {{ones.view()}}}));
      ExpectRightOrReported(harness, product, 1);
    }
  }
}

// The tokens are alike, so each result is their value.
CONFORMANCE_TEST(Range, KeysAndValuesThatTheCachesCannotHold) {
  for (const int tokens : {1, 20}) {
    const auto attend = [&](float key, float value) {
      const Tensor q = Filled(harness, DType::kF32, tokens, 16, 1);
      const Tensor k = Filled(harness, DType::kF32, tokens, 16, key);
      const Tensor v = Filled(harness, DType::kF32, tokens, 16, value);
      const Tensor start = Tensor::OfIds(harness, std::array{0});
      const Tensor keys(harness, DType::kF16, tokens, 16), values(harness, DType::kF16, tokens, 16);
      const Tensor y(harness, DType::kF32, tokens, 16);
      Must(harness.stream().Run(Attention{q.view(), k.view(), v.view(), y.view(), start.view(),
                                          keys.view(), values.view(), 16}));
      return harness.stream().Synchronize();
    };
    const auto reported = StatusIs(Code::kInvalidArgument, "f16 caches");
    EXPECT_THAT(attend(7e4F, 1), reported);
    EXPECT_THAT(attend(1, -7e4F), reported);
    EXPECT_THAT(attend(1, 1e-9F), reported);
    EXPECT_OK(attend(1e-9F, 65504));
    EXPECT_OK(attend(1, 0));
  }
}

// With weights of `gain` / 256 and x of 1, gate and up are `gain`, and the hidden values its
// square.
CONFORMANCE_TEST(Range, HiddenValuesPassF16) {
  const auto matrix = [&](float value) {
    return Must(harness.backend().Pack(
        Must(WeightsSource::Own({Format::kF32, 256, 256},
                                EncodeFloats(std::vector(256 * 256, value / 256), DType::kF32)))));
  };
  for (const float gain : {1e3F, 1e-4F}) {
    for (const int rows : {1, 40}) {
      const Tensor x = Filled(harness, DType::kF16, rows, 256, 1);
      Tensor y(harness, DType::kF16, rows, 256);
      const GatedMlp layer = {.gate = matrix(gain),
                              .up = matrix(gain),
                              .down = matrix(1 / (gain * gain)),
                              .x = x.view(),
                              .y = y.view(),
                              .activation = Activation::kRelu};
      const Buffer workspace = Must(harness.backend().Allocate(Must(WorkspaceBytes(layer))));
      Must(RunLayer(harness.stream(), layer, workspace.bytes()));
      EXPECT_THAT(y.Read(), Each(FloatNear(1, 1e-2F))) << gain;
    }
  }
}

}  // namespace
}  // namespace nybble::testing::conformance
