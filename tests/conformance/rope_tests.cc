// `Rope`.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "ops/reference/attention.h"
#include "ops/reference/layers.h"
#include "tests/conformance/operation_checks.h"
#include "tests/conformance/random_rows.h"

namespace nybble::testing::conformance {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;
using Ids = std::vector<std::int32_t>;

struct RopeCase {
  Ids positions = {0, 5, 37};
  int heads = 3;
  int head_size = 16;
  int rotated_size = 0;
  RopePairs pairs = RopePairs::kInterleaved;
  float base = 10000;
  float magnitude = 1;
  Storage x = {};
  Storage y = x;
  std::optional<Storage> divisors = {};
  std::optional<Storage> norm = {};
  bool heads_share_norm = true;
  bool in_place = false;
};

void Check(Harness& harness, const RopeCase& test) {
  SCOPED_TRACE(absl::StrFormat("%d heads of %d, %d rotated, pairs %d", test.heads, test.head_size,
                               test.rotated_size, static_cast<int>(test.pairs)));
  const std::int64_t tokens = std::ssize(test.positions);
  const int columns = test.heads * test.head_size;
  const int pairs = (test.rotated_size != 0 ? test.rotated_size : test.head_size) / 2;
  RandomRows x(harness, test.x, tokens, columns, {.seed = 1});
  Tensor separate(harness, test.y.dtype, tokens, columns, test.y.layout);
  Tensor& y = test.in_place ? x.tensor() : separate;
  const Tensor positions = Tensor::OfIds(harness, test.positions);
  const int weights = test.heads_share_norm ? test.head_size : columns;
  const RandomRows weight(harness, test.norm.value_or(Storage()), 1, weights, {.seed = 2});
  const Storage of_divisors = test.divisors.value_or(Storage());
  Tensor divisors(harness, of_divisors.dtype, 1, pairs, of_divisors.layout);
  std::vector<float> divisor_values(pairs, 1);
  Rope rope = {.x = x.view(),
               .y = y.view(),
               .positions = positions.view(),
               .head_size = test.head_size,
               .rotated_size = test.rotated_size,
               .pairs = test.pairs,
               .base = test.base,
               .magnitude = test.magnitude};
  if (test.norm) rope.head_norm = Normalization{.weight = weight.view(), .epsilon = 0.25F};
  if (test.divisors) {
    for (int j = 0; j < pairs; ++j) divisor_values[j] += static_cast<float>(j % 7) * 0.75F;
    divisor_values = divisors.Write(divisor_values);
    rope.divisors = divisors.view();
  }
  Must(harness.stream().Run(rope));

  const std::vector<float> actual = y.Read();
  for (std::int64_t at = 0; at < std::ssize(actual); at += test.head_size) {
    const std::int64_t position = test.positions[at / columns];
    const std::span<const float> input = x.Row(at / columns).subspan(at % columns, test.head_size);
    const std::vector<double> right = reference::Rotate(
        test.norm
            ? reference::Normalize(input, weight.Row(0).subspan(at % weights, test.head_size), 0.25)
            : std::vector<double>(input.begin(), input.end()),
        position, {test.pairs, test.base, divisor_values, test.magnitude});
    // An angle in f32 is wrong by a few units in its last place.
    const double largest = std::max(std::ranges::max(right), -std::ranges::min(right));
    const double slack = largest * (2e-6 + 5e-7 * static_cast<double>(std::abs(position)));
    for (int i = 0; i < test.head_size; ++i) {
      ASSERT_NEAR(actual[at + i], right[i],
                  reference::ElementTolerance(y.view().dtype, right[i]) + slack)
          << "position " << position << ", column " << at % columns + i << " of " << y.ToString();
    }
  }
}

// The angles are 1 and 1 / 10, so this also checks the reference's reading of the definition.
CONFORMANCE_TEST(Rope, TurnsThePairsThatItNames) {
  Tensor x(harness, DType::kF32, 1, 5);
  const Tensor positions = Tensor::OfIds(harness, Ids{1});
  for (const auto& [pairs, right] :
       {std::pair{RopePairs::kInterleaved,
                  std::vector{-1.14264F, 1.92208F, 2.58568F, 4.27952F, 5.F}},
        {RopePairs::kHalves, {-1.98411F, 1.59067F, 2.46238F, 4.17968F, 5.F}}}) {
    x.Write(std::vector<float>{1, 2, 3, 4, 5});
    Must(harness.stream().Run(Rope{.x = x.view(),
                                   .y = x.view(),
                                   .positions = positions.view(),
                                   .head_size = 5,
                                   .rotated_size = 4,
                                   .pairs = pairs,
                                   .base = 100}));
    EXPECT_THAT(x.Read(), Pointwise(FloatNear(2e-5F), right));
  }
}

CONFORMANCE_TEST(Rope, AnyHeadSize) {
  ForEachInstructionSet(harness, [&] {
    for (const RopePairs pairs : {RopePairs::kInterleaved, RopePairs::kHalves}) {
      for (const int size : {2, 8, 34, 64, 128, 256, 600}) {
        Check(harness, {.head_size = size, .pairs = pairs, .x = {DType::kF32, kExact}});
        Check(harness, {.head_size = size + 3,
                        .rotated_size = size / 4 * 2 + 2,
                        .pairs = pairs,
                        .magnitude = 1.25F,
                        .x = kHalfStorage,
                        .divisors = Storage(),
                        .norm = Storage(),
                        .in_place = true});
      }
    }
  });
}

CONFORMANCE_TEST(Rope, EachHeadMayHaveItsOwnWeights) {
  for (const int size : {34, 96, 128}) {
    Check(harness, {.heads = 19, .head_size = size, .norm = Storage(), .heads_share_norm = false});
  }
}

// Models' heads are whole vectors, for which a backend may have a kernel of its own.
CONFORMANCE_TEST(Rope, HeadsOfWholeVectors) {
  for (const RopePairs pairs : {RopePairs::kInterleaved, RopePairs::kHalves}) {
    for (const auto& [size, rotated] :
         {std::pair{8, 8}, {16, 8}, {24, 16}, {80, 32}, {96, 96}, {128, 128}, {256, 64}}) {
      Check(harness, {.heads = 19,
                      .head_size = size,
                      .rotated_size = rotated,
                      .pairs = pairs,
                      .magnitude = 1.25F,
                      .x = {DType::kF16, kExact},
                      .divisors = Storage(),
                      .norm = Storage(),
                      .in_place = true});
    }
  }
}

// Once they fill a GPU, a thread takes several heads.
CONFORMANCE_TEST(Racecheck, RopeOfAPrompt) {
  Ids positions(harness.target().large_cases ? 300 : 133);
  std::iota(positions.begin(), positions.end(), 7);
  Check(harness,
        {.positions = positions, .heads = 17, .head_size = 128, .x = {DType::kF32, kExact}});
  Check(harness, {.positions = positions,
                  .heads = 67,
                  .head_size = 80,
                  .rotated_size = 32,
                  .pairs = RopePairs::kHalves,
                  .x = {DType::kF16, kExact},
                  .norm = Storage(),
                  .heads_share_norm = false,
                  .in_place = true});
}

CONFORMANCE_TEST(Racecheck, Rope) { Check(harness, {.x = {DType::kF32, kExact}}); }

CONFORMANCE_TEST(Rope, AnyPosition) {
  Ids positions = {4095, -3, 131071, 0, 8191};
  for (int i = 0; i < 70; ++i) positions.push_back(i);
  Check(harness, {.positions = positions, .heads = 2, .head_size = 64, .base = 500000});
  Check(harness,
        {.positions = {9}, .heads = 40, .head_size = 128, .x = kHalfStorage, .in_place = true});
}

CONFORMANCE_TEST(Rope, EveryTypeAndLayout) {
  ForEachStorage(3, [&](std::span<const Storage> of) {
    Check(harness, {.heads = 2, .x = of[0], .y = of[3], .divisors = of[1], .norm = of[2]});
  });
  ForEachStorage(0, [&](std::span<const Storage> of) {
    Check(harness, {.pairs = RopePairs::kHalves, .x = of[0], .in_place = true});
  });
}

CONFORMANCE_TEST(Rope, RefusesBadCalls) {
  const Tensor x(harness, DType::kF32, 2, 32);
  const Tensor other(harness, DType::kF32, 1, 16);
  const Tensor positions = Tensor::OfIds(harness, Ids{0, 1});
  const Rope valid = {.x = x.view(), .y = x.view(), .positions = positions.view(), .head_size = 16};
  const auto expect = [&](const char* message, const std::function<void(Rope&)>& change) {
    ExpectMessage(harness, valid, message, change);
  };
  expect("not whole heads of 0", [](Rope& op) { op.head_size = 0; });
  expect("32 columns of x are not whole heads of 12", [](Rope& op) { op.head_size = 12; });
  expect("7 of a head's 16", [](Rope& op) { op.rotated_size = 7; });
  expect("18 of a head's 16", [](Rope& op) { op.rotated_size = 18; });
  expect("base is 0", [](Rope& op) { op.base = 0; });
  expect("magnitude inf", [](Rope& op) { op.magnitude = INFINITY; });
  expect("positions", [](Rope& op) { op.positions.columns = 1; });
  expect("positions", [](Rope& op) { op.positions.dtype = DType::kF32; });
  expect("overlap", [](Rope& op) { op.y.dtype = DType::kF16; });
  expect("divisors", [&](Rope& op) { op.divisors = other.view(); });
  expect("head_norm", [&](Rope& op) { op.head_norm = {.weight = other.view().Columns(0, 8)}; });
  expect("epsilon", [&](Rope& op) { op.head_norm = {.weight = other.view(), .epsilon = 0}; });
}

}  // namespace
}  // namespace nybble::testing::conformance
