// The norm before a product, gating after it, and `MultiLinear`, on every kernel.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "nybble/testing/random_weights.h"
#include "tests/conformance/product.h"

namespace nybble::testing::conformance {
namespace {

using ::testing::Each;
using ::testing::IsNan;

constexpr std::array kGatings = {Gating::kMatrix, Gating::kHalves};

auto Times(float factor) {
  return [=](std::int64_t /*row*/, std::span<float> x) {
    for (float& value : x) value *= factor;
  };
}

// Gives `options` a gate if its gating needs one. `outputs` are y's.
Product Gated(Harness& harness, const TestFormat& format, std::int64_t outputs, std::int64_t inputs,
              ProductOptions options) {
  const std::int64_t experts = options.routing ? std::ssize(options.routing->offsets) - 1 : 1;
  const WeightsInfo info =
      format.Shape(options.gating == Gating::kHalves ? 2 * outputs : outputs, inputs, experts);
  if (options.gating == Gating::kMatrix) options.gate = MakeWeights(harness, info, 1, /*seed=*/2);
  return {harness, MakeWeights(harness, info), std::move(options)};
}

CONFORMANCE_TEST(Fusions, Norm) {
  for (const TestFormat& format : {kQ4K, kActOrderGptq}) {
    EveryPath paths(harness, format);
    for (const DType type : kFloatTypes) {
      paths.Check({.x_type = type, .norm = type, .edit_row = Times(7)});
    }
    // The scale must not change the mean square, and padding must not count in it.
    paths.Check({.norm = DType::kF32, .input_scale = DType::kF16, .edit_row = Times(7)});
    Product(harness, MakeWeights(harness, format.Shape(33, 300)),
            {.rows = 3, .norm = DType::kF32, .precision = Precision::kHigh})
        .CheckEveryKernel();
  }
}

CONFORMANCE_TEST(Fusions, NormInEveryLayout) {
  EveryPath paths(harness);
  for (const Layout& layout : InputLayouts()) {
    paths.Check({.x_layout = layout, .norm = DType::kF16, .edit_row = Times(7)});
    paths.Check({.norm = DType::kF16, .vector_layout = layout});
  }
}

CONFORMANCE_TEST(Fusions, NormOfAnyMagnitude) {
  EveryPath paths(harness);
  for (const float magnitude : {1e-12F, 1e-3F, 1e12F}) {
    for (const float epsilon : {1e-30F, 1e-5F}) {
      paths.Check({.x_type = DType::kF32,
                   .norm = DType::kF32,
                   .epsilon = epsilon,
                   .edit_row = Times(magnitude)});
    }
  }
  paths.Check({.norm = DType::kF16, .edit_row = Times(1e4F)});
}

CONFORMANCE_TEST(Fusions, GatingWithEveryActivationAndType) {
  for (const Gating gating : kGatings) {
    EveryPath paths(harness, kQ4K, gating);
    for (const Activation activation : {Activation::kNone, Activation::kRelu, Activation::kSilu,
                                        Activation::kGelu, Activation::kGeluTanh}) {
      paths.Check({.activation = activation});
      paths.Check({.activation = activation, .precision = Precision::kHigh});
    }
    for (const DType type : kFloatTypes) {
      paths.Check({.x_type = type, .y_type = type, .activation = Activation::kSilu});
    }
    // Both factors are beyond f16.
    paths.Check({.x_type = DType::kF32, .activation = Activation::kSilu, .edit_row = Times(1e6F)});
  }
}

CONFORMANCE_TEST(Fusions, GatingInEveryLayoutOfY) {
  for (const Gating gating : kGatings) {
    EveryPath paths(harness, kQ4K, gating);
    for (const Layout& layout : OutputLayouts()) {
      paths.Check({.y_type = DType::kF16, .y_layout = layout, .activation = Activation::kSilu});
    }
  }
}

// Two act-order matrices have different orders.
CONFORMANCE_TEST(Fusions, GateInAnotherFormat) {
  constexpr TestFormat kF16 = {Format::kF16};
  for (const auto& [up, gate] : {std::pair{kQ4K, kQ80},
                                 {kQ80, kF16},
                                 {kF16, kQ4K},
                                 {kGptq, kActOrderGptq},
                                 {kActOrderGptq, kActOrderGptq}}) {
    EveryPath paths(harness, up, Gating::kMatrix, gate);
    paths.Check({.activation = Activation::kSilu});
    paths.Check({.x_type = DType::kF32, .norm = DType::kF32, .activation = Activation::kSilu});
  }
}

// A backend may keep a power of two for each matrix.
CONFORMANCE_TEST(Fusions, GateOfAnotherMagnitude) {
  const WeightsInfo info = TestFormat{Format::kBF16}.Shape(40, 256);
  for (const std::int64_t rows : {1, 35}) {
    Product(harness, MakeWeights(harness, info, 1e-9F),
            {.rows = rows,
             .gating = Gating::kMatrix,
             .gate = MakeWeights(harness, info, 1e9F, /*seed=*/2),
             .activation = Activation::kSilu})
        .CheckEveryKernel();
  }
}

CONFORMANCE_FORMAT_TEST(Fusions, NormAndGating) {
  for (const Gating gating : kGatings) {
    for (const auto& [outputs, rows] : {std::pair{32, 1}, {33, 19}}) {
      Gated(harness, format, outputs, 288,
            {.rows = rows, .norm = DType::kF16, .gating = gating, .activation = Activation::kSilu})
          .CheckEveryKernel();
    }
  }
}

// The second half starts at, before and after the edges of tiles.
CONFORMANCE_TEST(Fusions, GatingAtTileEdges) {
  struct Shape {
    std::int64_t outputs, inputs, rows;
  };
  std::vector<Shape> shapes = {{1, 256, 2},    {8, 256, 9},    {16, 256, 73},  {63, 256, 17},
                               {64, 512, 8},   {65, 256, 150}, {128, 256, 33}, {200, 256, 1},
                               {520, 256, 16}, {48, 4352, 1},  {48, 4352, 20}, {16, 256, 600}};
  if (harness.target().large_cases) {
    shapes.insert(shapes.end(), {{192, 768, 257},
                                 {257, 512, 130},
                                 {640, 2560, 64},
                                 {17056, 512, 1},
                                 {17056, 512, 16},
                                 {576, 768, 3000}});
  }
  for (const Gating gating : kGatings) {
    for (const auto& [outputs, inputs, rows] : shapes) {
      Gated(harness, kQ4K, outputs, inputs,
            {.rows = rows, .gating = gating, .activation = Activation::kSilu})
          .CheckEveryKernel();
    }
    Gated(harness, kQ80, 64, 224,
          {.rows = 200,
           .routing = Shuffled({7, 8, 9, 0, 17, 33, 65, 129, 257, 1}, 200),
           .gating = gating,
           .activation = Activation::kSilu})
        .CheckEveryKernel();
  }
}

CONFORMANCE_TEST(Fusions, EveryFieldAtOnceWithZeroAndNanRows) {
  const auto edit_row = [](std::int64_t row, std::span<float> x) {
    if (row == 2) std::ranges::fill(x, 0.0F);
    if (row == 4) x[100] = NAN;
  };
  for (const Gating gating : kGatings) {
    EveryPath paths(harness, kGptq, gating);
    for (const Precision precision : {Precision::kDefault, Precision::kHigh}) {
      for (const bool accumulate : {false, true}) {
        paths.Check({.x_type = DType::kBF16,
                     .x_layout = {.padding = 8},
                     .y_layout = {.offset = 1, .padding = 3},
                     .norm = DType::kF32,
                     .input_scale = DType::kF16,
                     .activation = Activation::kGelu,
                     .accumulate = accumulate,
                     .precision = precision,
                     .batch_invariant = true,
                     .edit_row = edit_row});
      }
    }
  }
}

CONFORMANCE_TEST(Fusions, BatchInvariance) {
  constexpr std::int64_t kOutputs = 48;
  for (const Gating gating : kGatings) {
    std::vector<float> first_seen;
    for (const std::int64_t rows : {1, 2, 8, 9, 17, 64, 130}) {
      Product product = Gated(harness, kQ4K, kOutputs, 2304,
                              {.rows = rows,
                               .norm = DType::kF32,
                               .gating = gating,
                               .activation = Activation::kSilu,
                               .batch_invariant = true});
      product.Check();
      std::vector<float> y = product.y().Read();
      const std::size_t shared = std::min(y.size(), first_seen.size());
      EXPECT_TRUE(SameValues(std::span(y).first(shared), first_seen)) << rows << " rows";
      first_seen = std::move(y);
    }
  }
}

CONFORMANCE_TEST(Fusions, WrongCallsAreRefusedAndChangeNothing) {
  Product product =
      Gated(harness, kQ80, 33, 64, {.rows = 3, .norm = DType::kF32, .gating = Gating::kMatrix});
  const Linear right = *product.operation().As<Linear>();
  const TensorView weight = right.norm.value_or(Normalization{}).weight;
  const std::unique_ptr<ComputeBackend> other = Must(harness.target().create());
  std::vector<Linear> calls(11, right);
  calls[0].gate = {};
  calls[1].gating = Gating::kNone;
  calls[2].gating = Gating::kHalves;
  calls[3] = {.weights = right.weights,
              .x = right.x,
              .y = right.y.Columns(0, 16),
              .gating = Gating::kHalves};
  calls[4].gate = MakeWeights(harness, kQ80.Shape(32, 64)).packed;
  calls[5].gate = MakeWeights(harness, kQ80.Shape(33, 64, 2)).packed;
  calls[6].gate = Must(other->Pack(MakeWeights(harness, kQ80.Shape(33, 64)).source));
  calls[7].bias = weight.Columns(0, 33);
  calls[8].norm = Normalization{.weight = weight.Columns(0, 63)};
  calls[9].norm = Normalization{.weight = weight, .epsilon = -1};
  calls[10].gating = static_cast<Gating>(9);  // NOLINT(*EnumCastOutOfRange)
  ExpectRefused(harness, calls);
  EXPECT_THAT(product.y().Read(), Each(IsNan()));
  product.Check();
}

// Products with equal inputs, as one `MultiLinear` on the first one's.
class Projections {
 public:
  Projections(Harness& harness, const std::vector<WeightsInfo>& shapes, ProductOptions options)
      : harness_(harness) {
    for (const WeightsInfo& info : shapes) {
      weights_.push_back(MakeWeights(harness, info, 1, /*seed=*/1 + weights_.size()));
      const Linear linear =
          *products_.emplace_back(harness, weights_.back(), options).operation().As<Linear>();
      if (products_.size() == 1) {
        operation_ = {.x = linear.x,
                      .norm = linear.norm,
                      .input_scale = linear.input_scale,
                      .precision = linear.precision,
                      .batch_invariant = linear.batch_invariant};
      }
      operation_.projections.push_back({linear.weights, linear.y, linear.bias});
      // Only the first has a bias, and the third is of another type.
      options.bias.reset();
      if (products_.size() == 2) options.y_type = DType::kF16;
    }
  }

  const MultiLinear& operation() const { return operation_; }

  void ExpectRight() {
    for (Product& product : products_) product.ExpectRight();
  }

  void Check() {
    for (Product& product : products_) product.y().Restore();
    Must(harness_.stream().Run(operation_));
    ExpectRight();
  }

  void CheckEveryKernel() {
    harness_.ForEachKernel([&] {
      if (!harness_.ForcedKernelRefuses(operation_)) Check();
    });
  }

  // The same, on copies of the weights that only the caller holds.
  MultiLinear WithOwnWeights() {
    MultiLinear copy = operation_;
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      copy.projections[i].weights = Must(harness_.backend().Pack(weights_[i].source));
    }
    return copy;
  }

 private:
  Harness& harness_;
  std::vector<TestWeights> weights_;
  std::vector<Product> products_;
  MultiLinear operation_;
};

std::vector<WeightsInfo> QueryKeyAndValue() {
  return {kQ4K.Shape(128, 512), kQ4K.Shape(33, 512), TestFormat{Format::kQ6_K}.Shape(40, 512)};
}

CONFORMANCE_TEST(MultiLinear, AnyRowsAndFormats) {
  const std::vector<WeightsInfo> mixed = {kActOrderGptq.Shape(35, 288), kQ80.Shape(64, 288),
                                          TestFormat{Format::kF16}.Shape(32, 288),
                                          kActOrderGptq.Shape(48, 288), kQ80.Shape(33, 288)};
  for (const std::vector<WeightsInfo>& shapes :
       {QueryKeyAndValue(), mixed, {kQ4K.Shape(33, 256)}}) {
    for (const std::int64_t rows : {1, 8, 35, 150}) {
      Projections(harness, shapes, {.rows = rows}).CheckEveryKernel();
      Projections(harness, shapes, {.rows = rows, .x_type = DType::kF32, .norm = DType::kF32})
          .CheckEveryKernel();
    }
  }
  Projections(harness, {kQ80.Shape(32, 64), kGptq.Shape(32, 64)}, {.rows = 600}).CheckEveryKernel();
}

// A GPU gives these one launch, whose blocks are shared out by the matrices' sizes.
CONFORMANCE_TEST(MultiLinear, FormatsOfOneRecipe) {
  for (const TestFormat& first : {kQ4K, TestFormat{Format::kQ5_K}}) {
    for (const auto& [outputs, inputs] : {std::pair(17, 256), {700, 768}, {2200, 4352}}) {
      if (first.format != kQ4K.format && inputs > 1000) continue;
      const std::vector shapes = {first.Shape(outputs, inputs),
                                  TestFormat{Format::kQ6_K}.Shape(outputs / 3, inputs)};
      for (const std::int64_t rows : {1, 2}) {
        Projections(harness, shapes, {.rows = rows, .x_type = DType::kF32, .norm = DType::kF32})
            .Check();
      }
    }
  }
}

// On a GPU the second runs beside the first, and ends long before it.
CONFORMANCE_TEST(MultiLinear, KeepsItsPlaceInTheStream) {
  const std::int64_t width = harness.target().large_cases ? 4096 : 256;
  const Weights square = MakeWeights(harness, kQ4K.Shape(width, width)).packed;
  const Weights narrow = MakeWeights(harness, TestFormat{Format::kQ6_K}.Shape(32, width)).packed;
  Stream& stream = harness.stream();
  for (const std::int64_t rows : {24, 300}) {
    const auto run = [&](bool waits) {
      Tensor input(harness, DType::kF16, rows, width), x(harness, DType::kF16, rows, width),
          both(harness, DType::kF16, rows, width + 32), sum(harness, DType::kF16, rows, width + 32);
      input.Write(RandomFloats(rows * width, {}));
      const TensorView& y = both.view();
      const std::vector<Operation> steps = {
          Operation(Linear{.weights = square, .x = input.view(), .y = x.view()}).Retain(),
          Operation(MultiLinear{.x = x.view(),
                                .projections = {{square, y.Columns(0, width)},
                                                {narrow, y.Columns(width, 32)}}})
              .Retain(),
          Operation(Add{y, y, sum.view()}).Retain()};
      for (const Operation& step : steps) Must(stream.Reserve(step));
      for (const Operation& step : steps) {
        Must(stream.Run(step));
        if (waits) Must(stream.Synchronize());
      }
      return sum.Read();
    };
    const std::vector<float> expected = run(/*waits=*/true);
    ASSERT_THAT(expected, Each(::testing::Not(IsNan())));
    EXPECT_TRUE(SameValues(run(/*waits=*/false), expected));
  }
}

CONFORMANCE_TEST(MultiLinear, EveryFieldAtOnce) {
  for (const Precision precision : {Precision::kDefault, Precision::kHigh}) {
    for (const std::int64_t rows : {1, 35}) {
      Projections(harness, QueryKeyAndValue(),
                  {.rows = rows,
                   .x_type = DType::kBF16,
                   .x_layout = {.step = 3},
                   .y_layout = {.offset = 1, .padding = 3},
                   .norm = DType::kF16,
                   .input_scale = DType::kF32,
                   .bias = DType::kF32,
                   .precision = precision,
                   .batch_invariant = true,
                   .edit_row = Times(1e6F)})
          .CheckEveryKernel();
    }
  }
}

CONFORMANCE_TEST(MultiLinear, WrongCallsAreRefusedAndNothingToDoIsANoOp) {
  Projections projections(harness, {kQ80.Shape(32, 64), kQ80.Shape(32, 64)},
                          {.rows = 3, .bias = DType::kF32});
  const MultiLinear& right = projections.operation();
  std::vector<MultiLinear> calls(8, right);
  calls[0].projections[1].weights = {};
  calls[1].projections[1].weights = MakeWeights(harness, kQ80.Shape(32, 96)).packed;
  calls[2].projections[1].weights = MakeWeights(harness, kQ80.Shape(32, 64, 2)).packed;
  calls[3].projections[1].y = right.projections[0].y;
  calls[4].projections[1].y = right.x.Columns(0, 32);
  calls[5].projections[1].bias = right.projections[0].y.Rows(0, 1);
  calls[6].projections[0].bias = right.projections[1].y.Rows(0, 1);
  calls[7].x = right.x.Rows(0, 2);
  ExpectRefused(harness, calls);
  Must(harness.stream().Run(MultiLinear{.x = right.x}));
  projections.CheckEveryKernel();
}

// No handle holds the weights when the work runs, and others have had the chance to take their
// memory.
CONFORMANCE_TEST(Fusions, QueuesAndGraphsKeepAllTheirWeights) {
  Stream& stream = harness.stream();
  const WeightsInfo info = kQ4K.Shape(32, 512);
  const TestWeights gate = MakeWeights(harness, info, 1, /*seed=*/2);
  for (const bool captured : {false, true}) {
    Product gated(harness, MakeWeights(harness, info),
                  {.rows = 9, .gating = Gating::kMatrix, .gate = gate});
    Projections projections(harness, {info, info}, {.rows = 9});
    {
      Linear linear = *gated.operation().As<Linear>();
      linear.gate = Must(harness.backend().Pack(gate.source));
      const MultiLinear multi = projections.WithOwnWeights();
      Must(stream.Reserve(linear));
      Must(stream.Reserve(multi));
      if (captured) Must(stream.BeginCapture());
      Must(stream.Run(linear));
      Must(stream.Run(multi));
    }
    const Graph graph = captured ? Must(stream.EndCapture()) : Graph();
    const std::array others = {MakeWeights(harness, info, 100), MakeWeights(harness, info, 100),
                               MakeWeights(harness, info, 100)};
    if (captured) Must(stream.Replay(graph));
    gated.ExpectRight();
    projections.ExpectRight();
  }
}

CONFORMANCE_TEST(Racecheck, NormAndGating) {
  for (const Gating gating : kGatings) {
    ProductOptions options = {.x_layout = kExact,
                              .y_layout = kExact,
                              .norm = DType::kF16,
                              .vector_layout = kExact,
                              .gating = gating,
                              .activation = Activation::kSilu};
    for (const std::int64_t rows : {1, 8, 40}) {
      options.rows = rows;
      Gated(harness, kQ4K, rows == 8 ? 41 : 64, 768, options).CheckEveryKernel();
    }
    options.routing = Shuffled({3, 1, 18}, options.rows);
    options.routing->expert_places = {2, -1, 0};
    Gated(harness, kQ80, 48, 288, options).CheckEveryKernel();
  }
}

CONFORMANCE_TEST(Racecheck, MultiLinear) {
  for (const std::int64_t rows : {1, 40}) {
    Projections(harness, QueryKeyAndValue(),
                {.rows = rows, .x_layout = kExact, .y_layout = kExact, .norm = DType::kF16})
        .CheckEveryKernel();
  }
}

}  // namespace
}  // namespace nybble::testing::conformance
