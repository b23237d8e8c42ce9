// `RmsNorm`, `GatedActivation`, `ClampedGate` and `Add`.

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "ops/reference/layers.h"
#include "ops/reference/reference.h"
#include "tests/conformance/random_rows.h"

namespace nybble::testing::conformance {
namespace {

using ::testing::Each;
using ::testing::IsNan;

// Around the widths of vectors, warps and blocks.
constexpr std::array kWidths = {1,   2,   7,   8,    9,    31,   33,   64,   100,
                                255, 257, 512, 1000, 1024, 2056, 4099, 8200, 33000};

// A model's number of rows, where the backend is fast enough.
std::int64_t ModelRows(const Harness& harness, std::int64_t rows) {
  return harness.target().large_cases ? rows : std::min<std::int64_t>(rows, 3);
}

struct NormCase {
  std::int64_t rows = 3;
  std::int64_t columns = 136;
  Storage x = {};
  Storage weight = x;
  Storage y = x;
  std::optional<Storage> residual = {};
  bool in_place = false;
  float epsilon = 1e-5F;
  float magnitude = 1;
};

void Check(Harness& harness, const NormCase& test) {
  RandomRows x(harness, test.x, test.rows, test.columns, {.seed = 1, .magnitude = test.magnitude});
  const RandomRows weight(harness, test.weight, 1, test.columns, {.seed = 2});
  Tensor separate(harness, test.y.dtype, test.rows, test.columns, test.y.layout);
  Tensor& y = test.in_place ? x.tensor() : separate;
  RmsNorm norm = {.x = x.view(), .weight = weight.view(), .y = y.view(), .epsilon = test.epsilon};
  if (!test.residual) {
    Must(harness.stream().Run(norm));
    return ExpectRows(y, [&](std::int64_t row) {
      return reference::Normalize(x.Row(row), weight.Row(0), test.epsilon);
    });
  }
  RandomRows residual(harness, *test.residual, test.rows, test.columns, {.seed = 3});
  norm.residual = residual.view();
  Must(harness.stream().Run(norm));
  std::vector<float> sums(test.rows * test.columns);
  for (std::int64_t row = 0; row < test.rows; ++row) {
    std::ranges::transform(x.Row(row), residual.Row(row), &sums[row * test.columns], std::plus());
  }
  sums = reference::RoundTo(test.residual->dtype, sums);
  EXPECT_TRUE(SameValues(residual.tensor().Read(), sums)) << residual.tensor().ToString();
  ExpectRows(y, [&](std::int64_t row) {
    return reference::Normalize(std::span(sums).subspan(row * test.columns, test.columns),
                                weight.Row(0), test.epsilon);
  });
}

CONFORMANCE_TEST(RmsNorm, ModelSizes) {
  for (const DType dtype : kFloatTypes) {
    for (const auto& [rows, columns] :
         {std::pair{4, 512}, {32, 2048}, {7, 4096}, {128, 5120}, {3, 8192}, {2 * 17, 2048}}) {
      Check(harness, {.rows = ModelRows(harness, rows), .columns = columns, .x = {dtype}});
    }
    Check(harness, {.rows = ModelRows(harness, 64),
                    .columns = 2048,
                    .x = {dtype, {.transposed = true}},
                    .weight = {dtype},
                    .y = {dtype}});
  }
}

CONFORMANCE_TEST(RmsNorm, AnyWidth) {
  for (const int columns : kWidths) {
    for (const Storage& x : {Storage{DType::kF16}, Storage{DType::kF32}}) {
      Check(harness, {.rows = 2, .columns = columns, .x = x});
      Check(harness, {.rows = 2, .columns = columns, .x = x, .residual = x, .in_place = true});
    }
  }
  Check(harness, {.rows = 65537, .columns = 8, .x = {DType::kF16}});
}

CONFORMANCE_TEST(RmsNorm, EveryTypeAndLayout) {
  ForEachStorage(2, [&](std::span<const Storage> of) {
    Check(harness, {.x = of[0], .weight = of[1], .y = of[2]});
  });
  ForEachStorage(1, [&](std::span<const Storage> of) {
    Check(harness, {.x = of[0], .weight = {of[0].dtype}, .y = {of[0].dtype}, .residual = of[1]});
  });
  ForEachStorage(0, [&](std::span<const Storage> of) {
    Check(harness, NormCase{.x = of[0], .in_place = true});
  });
}

// Epsilon rules the small rows, and the large ones have squares far beyond f16.
CONFORMANCE_TEST(RmsNorm, AnyMagnitude) {
  for (const float magnitude : {0.0F, 1e-12F, 1e-3F, 1e4F, 1e12F}) {
    for (const float epsilon : {1e-30F, 1e-6F, 0.5F}) {
      for (const DType dtype : kFloatTypes) {
        if (dtype == DType::kF16 && magnitude > 1e4F) continue;
        Check(harness, {.x = {dtype}, .epsilon = epsilon, .magnitude = magnitude});
      }
    }
  }
}

CONFORMANCE_TEST(RmsNorm, NanStaysInItsRow) {
  Tensor x(harness, DType::kF16, 3, 2), weight(harness, DType::kF16, 1, 2);
  x.Write(std::vector<float>{3, -3, NAN, 1, 0, 0});
  weight.Write(std::vector<float>{1, 2});
  Must(harness.stream().Run(RmsNorm{.x = x.view(), .weight = weight.view(), .y = x.view()}));
  EXPECT_TRUE(SameValues(x.Read(), std::vector<float>{1, -2, NAN, NAN, 0, 0}));
}

// Over 2^31 elements, in place.
CONFORMANCE_TEST(RmsNorm, HugeTensor) {
  if (!harness.target().large_cases) GTEST_SKIP() << "needs the memory of a GPU";
  constexpr std::int64_t kRows = 4194305;
  constexpr std::int64_t kColumns = 512;
  RandomRows ends(harness, {DType::kF16}, 2, kColumns, {.seed = 1});
  const RandomRows weight(harness, {DType::kF16}, 1, kColumns, {.seed = 2});
  const Buffer buffer = Must(harness.backend().Allocate(kRows * kColumns * SizeOf(DType::kF16)));
  const TensorView x = buffer.View(DType::kF16, kRows, kColumns);
  const TensorView first_and_last = {x.data, x.dtype, 2, kColumns, (kRows - 1) * kColumns};
  Stream& stream = harness.stream();
  Must(stream.Run(Fill{.to = x}));
  Must(stream.Run(Copy{.from = ends.view(), .to = first_and_last}));
  Must(stream.Run(RmsNorm{.x = x, .weight = weight.view(), .y = x}));
  Must(stream.Run(Copy{.from = first_and_last, .to = ends.view()}));
  ExpectRows(ends.tensor(), [&](std::int64_t row) {
    return reference::Normalize(ends.Row(row), weight.Row(0), 1e-5F);
  });
}

CONFORMANCE_TEST(RmsNorm, WrongCallsAreRefusedAndNoRowsIsANoOp) {
  Tensor x(harness, DType::kF32, 3, 8), weight(harness, DType::kF32, 1, 9);
  Tensor y(harness, DType::kF32, 3, 8);
  x.WriteRandom(1);
  weight.WriteRandom(2);
  const RmsNorm right = {.x = x.view(), .weight = weight.view().Columns(0, 8), .y = y.view()};
  std::vector<RmsNorm> calls(9, right);
  calls[0].weight = weight.view();
  calls[1].weight = weight.view().Columns(0, 7);
  calls[2].y = y.view().Rows(0, 2);
  calls[3] = {.x = x.view().Rows(0, 2), .weight = right.weight, .y = x.view().Rows(1, 2)};
  calls[4].epsilon = 0;
  calls[5].epsilon = NAN;
  calls[6].residual = x.view();
  calls[7].residual = y.view();
  calls[8].weight = y.view().Rows(1, 1);
  ExpectRefused(harness, calls);
  Must(harness.stream().Run(
      RmsNorm{.x = x.view().Rows(0, 0), .weight = right.weight, .y = y.view().Rows(0, 0)}));
  EXPECT_THAT(y.Read(), Each(IsNan()));
}

struct GatedCase {
  std::int64_t rows = 3;
  std::int64_t columns = 136;  // Of y.
  Storage gate = {};
  std::optional<Storage> up = gate;
  Storage y = gate;
  std::vector<Activation> activations = {Activation::kSilu};
};

std::vector<double> Gate(Activation activation, std::span<const float> gate,
                         std::span<const float> up) {
  std::vector<double> y(up.size());
  for (std::size_t i = 0; i < y.size(); ++i)
    y[i] = reference::Activate(activation, gate[i]) * up[i];
  return y;
}

void Check(Harness& harness, const GatedCase& test) {
  const RandomRows gate(harness, test.gate, test.rows, test.columns * (test.up ? 1 : 2),
                        {.seed = 1});
  std::optional<RandomRows> up;
  if (test.up) up.emplace(harness, *test.up, test.rows, test.columns, RandomOptions{.seed = 2});
  Tensor y(harness, test.y.dtype, test.rows, test.columns, test.y.layout);
  for (const Activation activation : test.activations) {
    SCOPED_TRACE(
        absl::StrFormat("activation %d%s", static_cast<int>(activation), up ? "" : ", on halves"));
    Must(harness.stream().Run(GatedActivation{.gate = gate.view(),
                                              .up = up ? std::optional(up->view()) : std::nullopt,
                                              .y = y.view(),
                                              .activation = activation}));
    ExpectRows(y, [&](std::int64_t row) {
      return Gate(activation, gate.Row(row), (up ? *up : gate).Row(row).last(test.columns));
    });
  }
}

CONFORMANCE_TEST(GatedActivation, ModelSizes) {
  const std::vector all = {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh};
  for (const DType dtype : kFloatTypes) {
    for (const auto& [rows, columns] : {std::pair{8, 4096}, {1024, 3072}, {1024, 8192}}) {
      Check(harness, {.rows = ModelRows(harness, rows),
                      .columns = columns,
                      .gate = {dtype},
                      .activations = all});
    }
    Check(harness, {.rows = ModelRows(harness, 2048),
                    .columns = 6144 / 2,
                    .gate = {dtype},
                    .up = std::nullopt,
                    .activations = all});
  }
}

CONFORMANCE_TEST(GatedActivation, AnyWidth) {
  for (const int columns : kWidths) {
    for (const Storage& gate : {Storage{DType::kF16}, Storage{DType::kF32}}) {
      Check(harness, {.rows = 2, .columns = columns, .gate = gate});
      Check(harness, {.rows = 2, .columns = columns, .gate = gate, .up = std::nullopt});
    }
  }
  Check(harness, {.rows = 65537, .columns = 8, .gate = {DType::kF16}});
}

CONFORMANCE_TEST(GatedActivation, EveryTypeAndLayout) {
  ForEachStorage(2, [&](std::span<const Storage> of) {
    Check(harness, {.gate = of[0], .up = of[1], .y = of[2]});
  });
  ForEachStorage(1, [&](std::span<const Storage> of) {
    Check(harness, {.gate = of[0], .up = std::nullopt, .y = of[1]});
  });
  Check(harness, GatedCase{.activations = {Activation::kNone, Activation::kRelu}});
}

CONFORMANCE_TEST(GatedActivation, InPlaceInEitherHalf) {
  constexpr std::int64_t kColumns = 520;
  for (const std::int64_t first : {std::int64_t{0}, kColumns}) {
    RandomRows halves(harness, {DType::kF16}, 3, 2 * kColumns, {});
    Must(harness.stream().Run(
        GatedActivation{.gate = halves.view(), .y = halves.view().Columns(first, kColumns)}));
    ExpectRows(halves.tensor(), [&](std::int64_t row) {
      const std::span<const float> before = halves.Row(row);
      std::vector<double> after(before.begin(), before.end());
      std::ranges::copy(Gate(Activation::kSilu, before, before.last(kColumns)), &after[first]);
      return after;
    });
  }
}

// Where a careless exponential overflows or a sum with one cancels.
CONFORMANCE_TEST(GatedActivation, FarFromZero) {
  std::vector<float> values = {-40, -1e4F, -200, 200, 1e4F, -8, -6, -5, -4, 0, NAN};
  for (int half = 16; half <= 31; ++half) values.push_back(static_cast<float>(half) / 2);
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    Tensor gate(harness, dtype, 1, std::ssize(values)), up(harness, dtype, 1, std::ssize(values));
    Tensor y(harness, dtype, 1, std::ssize(values));
    const std::vector<float> gates = gate.Write(values);
    const std::vector<float> ones = up.Write(std::vector<float>(values.size(), 1));
    for (const Activation activation :
         {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
      SCOPED_TRACE(static_cast<int>(activation));
      Must(harness.stream().Run(GatedActivation{
          .gate = gate.view(), .up = up.view(), .y = y.view(), .activation = activation}));
      ExpectRows(y, [&](std::int64_t /*row*/) { return Gate(activation, gates, ones); });
    }
  }
}

std::vector<double> Clamped(const ClampedGate& op, std::span<const float> gates,
                            std::span<const float> ups) {
  std::vector<double> y(ups.size());
  for (std::size_t i = 0; i < y.size(); ++i) {
    const double gate = gates[i] > op.limit ? op.limit : gates[i];
    const double up = std::abs(ups[i]) > op.limit ? std::copysign(op.limit, ups[i]) : ups[i];
    y[i] = gate / (1 + std::exp(-op.slope * gate)) * (up + 1);
  }
  return y;
}

CONFORMANCE_TEST(ClampedGate, AnyWidthTypeAndLayout) {
  const auto check = [&](std::span<const Storage> of, int columns) {
    const RandomRows gate(harness, of[0], 3, columns, {.seed = 1});
    const RandomRows up(harness, of[1], 3, columns, {.seed = 2});
    Tensor y(harness, of[2].dtype, 3, columns, of[2].layout);
    const ClampedGate op = {gate.view(), up.view(), y.view(), /*limit=*/0.6F, /*slope=*/2.5F};
    Must(harness.stream().Run(op));
    ExpectRows(y, [&](std::int64_t row) { return Clamped(op, gate.Row(row), up.Row(row)); });
  };
  for (const int columns : kWidths) check(std::vector<Storage>(3), columns);
  ForEachStorage(2, [&](std::span<const Storage> of) { check(of, 24); });
}

// The slope times the gate, or a quotient by the slope, would pass f32's range.
CONFORMANCE_TEST(ClampedGate, ExtremeGatesAndSlopes) {
  Tensor gate(harness, DType::kF32, 1, 3), up(harness, DType::kF32, 1, 3);
  Tensor y(harness, DType::kF32, 1, 3);
  const std::vector<float> gates = gate.Write(std::vector<float>{-3e38F, 1, 7});
  const std::vector<float> ups = up.Write(std::vector<float>{0, 7, 0});
  for (const float slope : {2e-38F, 1.702F, 1e38F}) {
    const ClampedGate op = {.gate = gate.view(), .up = up.view(), .y = y.view(), .slope = slope};
    Must(harness.stream().Run(op));
    ExpectRows(y, [&](std::int64_t /*row*/) { return Clamped(op, gates, ups); });
  }
}

CONFORMANCE_TEST(ClampedGate, InPlaceAndFarFromZero) {
  Tensor gate(harness, DType::kF32, 1, 8), up(harness, DType::kF32, 1, 8);
  const std::vector<float> gates =
      gate.Write(std::vector<float>{INFINITY, 1e30F, 7, -1e4F, -8, 2, NAN, 1});
  const std::vector<float> ups =
      up.Write(std::vector<float>{1, -INFINITY, 1e30F, 3, -9, -1, 1, NAN});
  const ClampedGate op = {.gate = gate.view(), .up = up.view(), .y = gate.view()};
  Must(harness.stream().Run(op));
  ExpectRows(gate, [&](std::int64_t /*row*/) { return Clamped(op, gates, ups); });
  std::vector<ClampedGate> calls(4, op);
  calls[0].limit = 0;
  calls[1].slope = NAN;
  calls[2].up.columns = 7;
  calls[3].y = up.view().Columns(1, 7);
  ExpectRefused(harness, calls);
}

CONFORMANCE_TEST(GatedActivation, WrongCallsAreRefusedAndNoRowsIsANoOp) {
  Tensor x(harness, DType::kF32, 3, 9), y(harness, DType::kF32, 3, 4);
  x.WriteRandom(1);
  const GatedActivation right = {.gate = x.view().Columns(0, 8), .y = y.view()};
  std::vector<GatedActivation> calls(6, right);
  calls[0].gate = x.view();
  calls[1].up = x.view().Columns(0, 4);
  calls[2] = {.gate = x.view().Columns(0, 4), .up = x.view().Columns(4, 5), .y = y.view()};
  calls[3].y = x.view().Columns(2, 4);
  calls[4].activation = static_cast<Activation>(99);  // NOLINT(*EnumCastOutOfRange)
  calls[5].gate.dtype = DType::kI32;
  ExpectRefused(harness, calls);
  Must(harness.stream().Run(
      GatedActivation{.gate = right.gate.Rows(0, 0), .y = right.y.Rows(0, 0)}));
  EXPECT_THAT(y.Read(), Each(IsNan()));
}

struct AddCase {
  std::int64_t rows = 3;
  std::int64_t columns = 136;
  Storage a = {};
  Storage b = a;
  Storage y = a;
};

// With b whole and then one row. A sum has one right value.
void Check(Harness& harness, const AddCase& test) {
  const RandomRows a(harness, test.a, test.rows, test.columns, {.seed = 1});
  const RandomRows b(harness, test.b, test.rows, test.columns, {.seed = 2});
  Tensor y(harness, test.y.dtype, test.rows, test.columns, test.y.layout);
  for (const std::int64_t b_rows : {test.rows, std::int64_t{1}}) {
    Must(harness.stream().Run(Add{.a = a.view(), .b = b.view().Rows(0, b_rows), .y = y.view()}));
    std::vector<float> sums(test.rows * test.columns);
    for (std::int64_t row = 0; row < test.rows; ++row) {
      std::ranges::transform(a.Row(row), b.Row(row % b_rows), &sums[row * test.columns],
                             std::plus());
    }
    EXPECT_TRUE(SameValues(y.Read(), reference::RoundTo(test.y.dtype, sums)))
        << y.ToString() << ", rows of b: " << b_rows;
  }
}

CONFORMANCE_TEST(Add, AnyWidth) {
  for (const int columns : kWidths) {
    Check(harness, {.rows = 2, .columns = columns, .a = {DType::kF16}});
  }
  Check(harness, {.rows = 65537, .columns = 8, .a = {DType::kF16}});
}

CONFORMANCE_TEST(Add, EveryTypeAndLayout) {
  ForEachStorage(2, [&](std::span<const Storage> of) {
    Check(harness, {.a = of[0], .b = of[1], .y = of[2]});
  });
}

CONFORMANCE_TEST(Add, InPlaceButNotAcrossRows) {
  Tensor a(harness, DType::kF32, 2, 2), b(harness, DType::kF16, 2, 2);
  a.Write(std::vector<float>{1, 2, 3, 4});
  b.Write(std::vector<float>{10, 20, 30, 40});
  ExpectRefused<Add>(harness, {{.a = a.view(), .b = a.view().Rows(0, 1), .y = a.view()},
                               {.a = a.view(), .b = b.view(), .y = a.view().Transposed()},
                               {.a = a.view(), .b = b.view().Columns(0, 1), .y = a.view()},
                               {.a = a.view().Rows(0, 1), .b = b.view(), .y = b.view()}});
  Must(harness.stream().Run(Add{.a = a.view(), .b = b.view(), .y = a.view()}));
  Must(harness.stream().Run(Add{.a = a.view(), .b = b.view(), .y = b.view()}));
  EXPECT_THAT(b.Read(), ::testing::ElementsAre(21, 42, 63, 84));
}

CONFORMANCE_TEST(Racecheck, RmsNorm) {
  for (const int columns : {77, 512, 4096, 9000}) {
    const Storage x = {DType::kF16, kExact};
    Check(harness, {.rows = 5, .columns = columns, .x = x});
    Check(harness, {.rows = 5, .columns = columns, .x = x, .residual = x, .in_place = true});
  }
}

CONFORMANCE_TEST(Racecheck, GatedActivationAndAdd) {
  for (const int columns : {77, 1032}) {
    const Storage x = {DType::kF16, kExact};
    Check(harness, {.columns = columns, .gate = x});
    Check(harness, {.columns = columns, .gate = x, .up = std::nullopt});
    Check(harness, {.columns = columns, .a = x});
  }
}

}  // namespace
}  // namespace nybble::testing::conformance
