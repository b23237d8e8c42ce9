// Every kernel with every format, at and around the edges of its tiles: 8 to 256 activation rows by
// 16 to 256 outputs, in steps of 64 to 256 inputs.

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "nybble/extensions.h"
#include "tests/conformance/product.h"

namespace nybble::testing::conformance {
namespace {

struct Shapes {
  std::int64_t outputs;
  std::int64_t inputs;
  std::vector<std::int64_t> rows;
};

// The type of x alternates, since kernels take plain f16 by a shorter path.
void CheckShapes(Harness& harness, const TestFormat& format, const std::vector<Shapes>& all_shapes,
                 bool guarded = true) {
  int turn = 0;
  for (const Shapes& shapes : all_shapes) {
    const TestWeights weights = MakeWeights(harness, format.Shape(shapes.outputs, shapes.inputs));
    for (const std::int64_t rows : shapes.rows) {
      ++turn;
      Product(harness, weights,
              {.rows = rows,
               .x_type = turn % 3 == 0 ? DType::kF32 : DType::kF16,
               .y_type = turn % 2 == 0 ? DType::kF32 : DType::kF16,
               .x_layout = {.guarded = guarded},
               .y_layout = {.guarded = guarded}})
          .CheckEveryKernel();
    }
  }
}

CONFORMANCE_FORMAT_TEST(Kernels, SmallTiles) {
  CheckShapes(harness, format,
              {{1, 1, {1, 9}},
               {15, 63, {1, 8, 33}},
               {16, 64, {2, 7, 16, 32}},
               {17, 65, {1, 3, 9, 17, 65}},
               {33, 520, {1, 4, 5, 6, 15, 31}},
               {65, 160, {1, 8, 130}}});
}

// Other tests pass over what a forced kernel refuses, so one that refused all would go untested.
CONFORMANCE_TEST(Kernels, EachTakesSomeProduct) {
  std::vector<Product> products;
  for (const TestFormat& format : {kQ4K, TestFormat{Format::kF16}}) {
    for (const int rows : {1, 8, 300}) {
      products.emplace_back(harness, MakeWeights(harness, format.Shape(256, 512)),
                            ProductOptions{rows});
    }
  }
  harness.ForEachKernel([&] { EXPECT_TRUE(std::ranges::any_of(products, &Product::Check)); });
}

CONFORMANCE_FORMAT_TEST(Kernels, LargeTiles) {
  if (!harness.target().large_cases) {
    return CheckShapes(harness, format,
                       {{257, 256, {1, 12}}, {20, 256, {257}}, {18, 4352, {1, 9}}});
  }
  CheckShapes(
      harness, format,
      {{63, 127, {2, 7, 17, 63}},
       {64, 128, {1, 8, 16, 64}},
       {65, 129, {3, 9, 33, 65}},
       {127, 255, {1, 15, 31, 127}},
       {128, 256, {8, 16, 32, 128}},
       {129, 257, {4, 17, 65, 129}},
       {191, 320, {5, 32, 255}},
       {192, 384, {6, 64, 256}},
       {193, 511, {7, 33, 257}},
       {255, 512, {1, 63, 128}},
       {256, 192, {8, 64, 256}},
       {257, 768, {1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 513}},
       // Few tiles and many steps, in numbers that no split of K divides evenly.
       {72, 2304, {1, 8, 16, 33, 130}},
       {40, 4352, {2, 12, 32, 64}},
       {24, 8480, {1, 8, 70, 260}},
       // More tiles than a GPU has multiprocessors.
       {4400, 512, {1, 8, 16, 32}}});
}

CONFORMANCE_FORMAT_TEST(Kernels, Experts) {
  const TestWeights weights = MakeWeights(harness, format.Shape(33, 288, 4));
  Product(harness, weights, {.rows = 7, .routing = InOrder({1, 3, 0, 3})}).CheckEveryKernel();
  Product(harness, weights, {.rows = 11, .routing = Shuffled({0, 17, 8, 9}, 11)})
      .CheckEveryKernel();
}

CONFORMANCE_FORMAT_TEST(Kernels, HighPrecision) {
  const TestWeights weights = MakeWeights(harness, format.Shape(35, 700));
  for (const std::int64_t rows : {1, 19}) {
    Product(harness, weights, {.rows = rows, .x_type = DType::kF32, .precision = Precision::kHigh})
        .CheckEveryKernel();
  }
}

CONFORMANCE_TEST(Kernels, EveryGrouping) {
  for (const Format format : {Format::kInt4, Format::kInt8}) {
    for (const Zeros zeros : {Zeros::kNone, Zeros::kInteger, Zeros::kReal}) {
      for (const DType scale_type : kFloatTypes) {
        // Every size but the whole row leaves a short last group.
        for (const std::int64_t size : {0, 8, 16, 32, 40, 64, 96, 128, 256, 512}) {
          CheckShapes(harness, {format, {size, scale_type, zeros}}, {{19, 332, {3, 20}}});
        }
      }
    }
  }
}

// One row may be gathered inside the product, from as much of x as shared memory holds.
CONFORMANCE_TEST(Kernels, OneRowInAnotherOrder) {
  TestFormat eight_bits = kActOrderGptq;
  eight_bits.format = Format::kInt8;
  for (const TestFormat& format : {kActOrderGptq, eight_bits}) {
    for (const std::int64_t inputs : {8, 328, 4360, 16384, 16392}) {
      const TestWeights weights = MakeWeights(harness, format.Shape(32, inputs));
      for (const DType type : {DType::kF16, DType::kBF16}) {
        Product(harness, weights, {.x_type = type}).Check();
        Product(harness, weights,
                {.x_type = type, .gating = Gating::kHalves, .activation = Activation::kSilu})
            .Check();
      }
    }
  }
}

CONFORMANCE_TEST(Kernels, ExpertsAtTileEdges) {
  const std::vector<std::int32_t> counts = {7,  8,  9,  0,   15,  16,  17,  31,  32,  33,
                                            63, 64, 65, 127, 128, 129, 255, 256, 257, 1};
  const std::int64_t slots = InOrder(counts).offsets.back();
  const std::int64_t outputs = harness.target().large_cases ? 257 : 17;
  for (const TestFormat& format : {kQ4K, kQ80, kActOrderGptq}) {
    const TestWeights weights =
        MakeWeights(harness, format.Shape(outputs, 224, std::ssize(counts)));
    Product(harness, weights, {.rows = slots, .routing = InOrder(counts)}).CheckEveryKernel();
    Product(harness, weights,
            {.rows = 200, .routing = Shuffled(counts, 200), .x_type = DType::kBF16})
        .CheckEveryKernel();
  }
  const TestWeights deep = MakeWeights(harness, kQ4K.Shape(40, 4352, 3));
  Product(harness, deep, {.rows = 5, .routing = Shuffled({2, 0, 3}, 5)}).CheckEveryKernel();
  Product(harness, deep, {.rows = 45, .routing = InOrder({33, 1, 11})}).CheckEveryKernel();
}

// A block of a persistent grid then computes several tiles in turn.
CONFORMANCE_TEST(Kernels, ManyTiles) {
  if (!harness.target().large_cases) GTEST_SKIP() << "needs the speed of a GPU";
  CheckShapes(harness, kQ4K, {{34100, 512, {1, 8, 16, 32, 64}}, {1100, 768, {7000}}});
  CheckShapes(harness, kGptq, {{34100, 200, {3, 40}}, {300, 200, {17500}}});
  CheckShapes(harness, kQ4K, {{1000, 1280, {4400}}});
  Product(harness, MakeWeights(harness, kQ4K.Shape(2 * 17008, 512)),
          {.rows = 130, .gating = Gating::kHalves, .activation = Activation::kSilu})
      .CheckEveryKernel();
  std::vector<std::int32_t> counts(150);
  for (int expert = 0; expert < std::ssize(counts); ++expert) counts[expert] = expert * 7 % 23;
  counts[77] = 300;
  Product(harness, MakeWeights(harness, kQ4K.Shape(272, 512, std::ssize(counts))),
          {.rows = 100, .routing = Shuffled(counts, 100), .bias = DType::kF16, .accumulate = true})
      .CheckEveryKernel();
}

// Without this, the tests above could pass by skipping a kernel.
CONFORMANCE_TEST(Kernels, EachOneCanBeForced) {
  auto* control = harness.backend().FindExtension<KernelControl>();
  if (control == nullptr) GTEST_SKIP() << "the backend has no KernelControl";
  EXPECT_THAT(control->Force("no such kernel"), StatusIs(Code::kNotFound));
  std::set<std::string> ran;
  for (const TestFormat& format : {kQ4K, kQ80, kGptq, TestFormat{Format::kF16}}) {
    const TestWeights weights = MakeWeights(harness, format.Shape(65, 256));
    for (const std::int64_t rows : {1, 8, 16, 130}) {
      Product product(harness, weights, {.rows = rows});
      harness.ForEachKernel([&] {
        if (!product.Check()) return;
        EXPECT_THAT(Must(control->KernelFor(product.operation())),
                    ::testing::StartsWith(harness.forced_kernel()));
        ran.insert(harness.forced_kernel());
      });
    }
  }
  EXPECT_THAT(ran, ::testing::IsSupersetOf(control->KernelNames()));
}

// Small enough for compute-sanitizer's racecheck, in buffers of the exact size for its memcheck.
CONFORMANCE_TEST(Racecheck, FewRows) {
  CheckShapes(harness, kQ4K, {{72, 1280, {1, 8, 3}}}, /*guarded=*/false);
}

CONFORMANCE_TEST(Racecheck, ManyRows) {
  CheckShapes(harness, kQ4K, {{72, 1280, {13, 70}}}, /*guarded=*/false);
}

CONFORMANCE_TEST(Racecheck, TwoPlanes) {
  CheckShapes(harness, {Format::kQ6_K}, {{72, 1280, {1, 8, 13, 70}}}, /*guarded=*/false);
}

// A block's warps copy the book together, and each reads all of it.
CONFORMANCE_TEST(Racecheck, Codebooks) {
  for (const Format format : {Format::kIQ1_M, Format::kIQ3_S}) {
    CheckShapes(harness, {format}, {{40, 768, {1, 8, 13}}}, /*guarded=*/false);
  }
}

CONFORMANCE_TEST(Racecheck, ActOrder) {
  CheckShapes(harness, kActOrderGptq, {{72, 1280, {1, 8, 13, 70}}}, /*guarded=*/false);
}

CONFORMANCE_TEST(Racecheck, SeveralLapsOfARing) {
  CheckShapes(harness, kQ4K, {{17, 4352, {2, 9}}, {17, 20480, {1}}}, /*guarded=*/false);
}

CONFORMANCE_TEST(Racecheck, Experts) {
  Product(harness, MakeWeights(harness, kQ80.Shape(33, 288, 3)),
          {.rows = 9,
           .routing = Shuffled({3, 0, 18}, 9),
           .x_layout = {.guarded = false},
           .y_layout = {.guarded = false},
           .bias = DType::kF16,
           .accumulate = true})
      .CheckEveryKernel();
}

CONFORMANCE_TEST(Racecheck, SeveralTilesInABlock) {
  CheckShapes(harness, kQ80, {{8600, 128, {8}}}, /*guarded=*/false);
}

}  // namespace
}  // namespace nybble::testing::conformance
