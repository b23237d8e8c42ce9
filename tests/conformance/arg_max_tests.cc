// `ArgMax`.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/conformance/operation_checks.h"
#include "tests/conformance/random_rows.h"

namespace nybble::testing::conformance {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<std::int32_t>;

// Returns the ids, and then what the tensor really held.
std::pair<Ids, std::vector<float>> RunArgMax(Harness& harness, const Storage& storage,
                                             std::int64_t rows, const std::vector<float>& values,
                                             bool require_finite = false) {
  Tensor x(harness, storage.dtype, rows, std::ssize(values) / rows, storage.layout);
  std::vector<float> held = x.Write(values);
  Tensor ids(harness, DType::kI32, 1, rows);
  Must(harness.stream().Run(ArgMax{x.view(), ids.view(), require_finite}));
  Ids result(rows);
  std::memcpy(result.data(), ids.ReadBytes().data(), rows * sizeof(std::int32_t));
  return {result, held};
}

void CheckArgMax(Harness& harness, const Storage& storage, int rows, std::int64_t columns) {
  std::vector<float> values = RandomFloats(rows * columns, {.seed = 7});
  values.back() = 100;
  const auto [ids, held] = RunArgMax(harness, storage, rows, values);
  for (int row = 0; row < rows; ++row) {
    const std::span x = std::span(held).subspan(row * columns, columns);
    ASSERT_EQ(ids[row], std::ranges::max_element(x) - x.begin()) << row << " of " << columns;
  }
}

CONFORMANCE_TEST(ArgMax, AnyShapeTypeAndLayout) {
  ForEachInstructionSet(harness, [&] {
    for (const int columns : {1, 2, 7, 31, 32, 33, 255, 256, 257, 1025, 5000}) {
      CheckArgMax(harness, {DType::kBF16, kExact}, 3, columns);
    }
  });
  CheckArgMax(harness, {}, 2, 128256);
  CheckArgMax(harness, kHalfStorage, 70, 9);
  for (const DType dtype : kFloatTypes) {
    for (const Layout& layout : InputLayouts()) CheckArgMax(harness, {dtype, layout}, 2, 41);
  }
}

CONFORMANCE_TEST(Racecheck, ArgMax) { CheckArgMax(harness, {DType::kF32, kExact}, 2, 600); }

CONFORMANCE_TEST(ArgMax, TiesGoLowAndNanRanksLast) {
  constexpr int kColumns = 3000;
  std::vector<float> values;
  const auto add_row = [&](float rest, const std::vector<std::pair<int, float>>& some) {
    values.resize(values.size() + kColumns, rest);
    for (const auto& [column, value] : some) values[values.size() - kColumns + column] = value;
  };
  add_row(-1, {{2999, 2}, {1030, 2}, {1029, 2}});
  add_row(NAN, {});
  add_row(NAN, {{700, -INFINITY}, {2000, -INFINITY}});
  add_row(-INFINITY, {});
  add_row(-5, {{0, NAN}, {1, -NAN}, {2998, -4}});
  add_row(-1, {{5, -0.0F}, {6, 0.0F}, {900, 0.0F}});
  add_row(1, {{77, INFINITY}, {76, NAN}});
  add_row(1, {{77, INFINITY}});
  add_row(-INFINITY, {{8, -3}});
  for (const DType dtype : kFloatTypes) {
    EXPECT_THAT(RunArgMax(harness, {dtype}, 9, values).first,
                ElementsAre(1029, 0, 700, 0, 2998, 5, 77, 77, 8));
    constexpr int kNone = ArgMax::kNotFinite;
    EXPECT_THAT(RunArgMax(harness, {dtype}, 9, values, /*require_finite=*/true).first,
                ElementsAre(1029, kNone, kNone, kNone, kNone, 5, kNone, kNone, 8));
  }
}

CONFORMANCE_TEST(ArgMax, RefusesBadCalls) {
  const Tensor x(harness, DType::kF32, 2, 8);
  const Tensor ids(harness, DType::kI32, 1, 2);
  const auto expect = [&](const char* message, void (*change)(ArgMax&)) {
    ExpectMessage(harness, ArgMax{.x = x.view(), .ids = ids.view()}, message, change);
  };
  expect("one of 0 columns", [](ArgMax& op) { op.x.columns = 0; });
  expect("x ", [](ArgMax& op) { op.x.dtype = DType::kI32; });
  expect("ids", [](ArgMax& op) { op.ids.columns = 1; });
  expect("overlap", [](ArgMax& op) { op.ids.data = op.x.data; });
}

}  // namespace
}  // namespace nybble::testing::conformance
