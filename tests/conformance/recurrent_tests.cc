// `CausalConvolution`, `GatedDeltaRule` and `SigmoidGate`.

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "ops/reference/layers.h"
#include "ops/reference/recurrent.h"
#include "tests/conformance/operation_checks.h"
#include "tests/conformance/random_rows.h"

namespace nybble::testing::conformance {
namespace {

constexpr int kStateCount = 5;

struct Recurrences {
  std::vector<std::int32_t> offsets;
  std::vector<std::int32_t> sources;
  std::vector<std::int32_t> destinations;
  int rows = offsets.back();
};

// A new sequence, an empty one, one in place, two from one source, and rows of none at both ends.
Recurrences MixedSequences(int longest) {
  return {{1, 3, 3, 3 + longest, 4 + longest, 8 + longest},
          {kZeroState, 77, 1, 0, 0},
          {4, -9, 1, 2, 3},
          9 + longest};
}

// The tensors of one recurrent call, with random inputs, beside what the reference makes of them.
template <typename Op>
class RecurrentCall {
 public:
  const Op& op() const { return op_; }

  // y and the states must be right, and unchanged where no sequence writes them.
  void Check(const std::vector<int>& skipped = {}) {
    std::vector<double> y(y_before_.begin(), y_before_.end());
    std::vector<double> states(states_before_.begin(), states_before_.end());
    const std::int64_t size = op_.states.columns;
    for (int sequence = 0; sequence < std::ssize(batch_.sources); ++sequence) {
      const auto [first, end] = std::pair(batch_.offsets[sequence], batch_.offsets[sequence + 1]);
      if (first == end || std::ranges::count(skipped, sequence) != 0) continue;
      std::vector<double> state(size);
      if (const int source = batch_.sources[sequence]; source != kZeroState)
        std::copy_n(&states_before_[source * size], size, state.begin());
      for (int row = first; row < end; ++row)
        std::ranges::copy(step_(row, state), &y[row * op_.y.columns]);
      std::ranges::copy(state, &states[batch_.destinations[sequence] * size]);
    }
    Must(harness_.stream().Run(op_));
    ASSERT_THAT(harness_.stream().Synchronize(),
                StatusIs(skipped.empty() ? Code::kOk : Code::kInvalidArgument));
    for (const auto& [tensor, right] : {std::pair(&y_, &y), {&states_, &states}}) {
      const std::vector<float> actual = tensor->Read();
      for (std::size_t i = 0; i < actual.size(); ++i) {
        // The terms of a sum are near one, and may cancel.
        const double tolerance =
            reference::ElementTolerance(tensor->view().dtype, (*right)[i]) + 2e-6;
        if (std::abs(actual[i] - (*right)[i]) <= tolerance) continue;
        FAIL() << "element " << i << " of " << tensor->ToString() << " is " << actual[i] << ", not "
               << (*right)[i];
      }
    }
  }

  // Of y and of the states.
  std::pair<std::vector<std::byte>, std::vector<std::byte>> Bits() {
    Must(harness_.stream().Run(op_));
    return {y_.ReadBytes(), states_.ReadBytes()};
  }

  // It is one sequence, in place. Ever longer pieces must give the bits of the whole.
  void CheckPiecesRepeatTheBits() {
    const auto [y, states] = Bits();
    y_.Restore();
    states_.Restore();
    for (std::int32_t first = 0, count = 1; first < batch_.rows; first += count++) {
      const std::int32_t offsets[] = {first, std::min(first + count, batch_.rows)};
      ids_.front().WriteBytes(std::as_bytes(std::span(offsets)));
      Must(harness_.stream().Run(op_));
    }
    EXPECT_TRUE(y_.ReadBytes() == y);
    EXPECT_TRUE(states_.ReadBytes() == states);
  }

 protected:
  RecurrentCall(Harness& harness, Recurrences batch, const Storage& output, int columns,
                int state_size)
      : harness_(harness),
        batch_(std::move(batch)),
        y_(harness, output.dtype, batch_.rows, columns, output.layout),
        states_(harness, DType::kF32, kStateCount, state_size, {.guarded = output.layout.guarded}),
        y_before_(y_.WriteRandom(1)),
        states_before_(states_.WriteRandom(2)) {
    op_.y = y_.view();
    op_.states = states_.view();
    op_.offsets = ids_.emplace_back(Tensor::OfIds(harness, batch_.offsets)).view();
    op_.sources = ids_.emplace_back(Tensor::OfIds(harness, batch_.sources)).view();
    op_.destinations = ids_.emplace_back(Tensor::OfIds(harness, batch_.destinations)).view();
  }

  // Sets the view, and returns its values by row.
  auto Input(TensorView& view, const Storage& storage, int rows, int columns,
             float (*change)(float) = nullptr) {
    Tensor& tensor = inputs_.emplace_back(harness_, storage.dtype, rows, columns, storage.layout);
    std::vector<float> values =
        RandomFloats(std::int64_t{rows} * columns, {.seed = 2 + inputs_.size()});
    if (change != nullptr) std::ranges::transform(values, values.begin(), change);
    view = tensor.view();
    return [held = tensor.Write(values), columns](std::int64_t row) {
      return std::span(held).subspan(row * columns);
    };
  }

  Harness& harness_;
  Recurrences batch_;
  Op op_;
  std::function<std::vector<double>(int row, std::span<double> state)> step_;

 private:
  Tensor y_;
  Tensor states_;
  std::vector<float> y_before_;
  std::vector<float> states_before_;
  std::deque<Tensor> ids_;
  std::deque<Tensor> inputs_;
};

struct ConvolutionCall : RecurrentCall<CausalConvolution> {
  ConvolutionCall(Harness& harness, const Recurrences& batch, int columns, int taps = 4,
                  const Storage& in = {}, const Storage& out = {},
                  Activation activation = Activation::kSilu)
      : RecurrentCall(harness, batch, out, columns, (taps - 1) * columns) {
    op_.activation = activation;
    step_ = [=, x = Input(op_.x, in, batch.rows, columns),
             weights = Input(op_.weights, in, taps, columns)](int row, std::span<double> state) {
      return reference::Convolve(x(row).first(columns), weights(0), activation, state);
    };
  }
};

struct DeltaHeads {
  int keys = 2;
  int values = 4;
  int size = 8;
  bool cycles_keys = false;
};

struct DeltaCall : RecurrentCall<GatedDeltaRule> {
  DeltaCall(Harness& harness, const Recurrences& batch, DeltaHeads heads, const Storage& in = {},
            const Storage& out = {}, float (*gates)(float) = nullptr)
      : RecurrentCall(harness, batch, out, heads.values * heads.size,
                      heads.values * heads.size * heads.size) {
    const int size = heads.size;
    op_.head_size = size;
    op_.epsilon = 0.125F;
    op_.cycles_keys = heads.cycles_keys;
    const auto q = Input(op_.q, in, batch.rows, heads.keys * size);
    const auto k = Input(op_.k, in, batch.rows, heads.keys * size);
    const auto v = Input(op_.v, in, batch.rows, heads.values * size);
    const auto a = Input(op_.a, in, batch.rows, heads.values, gates);
    const auto b = Input(op_.b, in, batch.rows, heads.values, gates);
    const auto rates =
        Input(op_.rates, in, 1, heads.values, [](float x) { return -0.01F - x * x / 8; });
    const auto bias = Input(op_.a_bias, in, 1, heads.values);
    step_ = [=](int row, std::span<double> state) {
      std::vector<double> y;
      for (std::int64_t head = 0; head < heads.values; ++head) {
        const std::int64_t key =
            heads.cycles_keys ? head % heads.keys : head * heads.keys / heads.values;
        const std::vector<double> result = reference::ApplyDeltaRule(
            {q(row).subspan(key * size, size), k(row).subspan(key * size, size),
             v(row).subspan(head * size, size), a(row)[head], b(row)[head], rates(0)[head],
             bias(0)[head], 0.125},
            state.subspan(head * size * size).first(std::int64_t{size} * size));
        y.insert(y.end(), result.begin(), result.end());
      }
      return y;
    };
  }
};

// Calls `check(inputs, output)` with every type, and with every layout of each.
void ForEachInAndOut(const std::function<void(const Storage&, const Storage&)>& check) {
  for (const DType dtype : kFloatTypes) {
    check({dtype}, {});
    check({}, {dtype});
  }
  for (const Layout& layout : InputLayouts()) check({DType::kF16, layout}, {});
  for (const Layout& layout : OutputLayouts()) check({}, {DType::kF32, layout});
}

// In each, the second sequence is out of range.
std::vector<Recurrences> SpoiledSequences() {
  return {{{0, 2, 4}, {0, -2}, {0, 1}},   {{0, 2, 4}, {0, kStateCount}, {0, 1}},
          {{0, 2, 4}, {0, 1}, {0, -1}},   {{0, 2, 4}, {0, 1}, {0, kStateCount}},
          {{0, 2, 5}, {0, 1}, {0, 1}, 4}, {{0, 2, 1}, {0, 1}, {0, 1}, 4}};
}

CONFORMANCE_TEST(CausalConvolution, AnyShapeTypeAndLayout) {
  ForEachInstructionSet(harness, [&] {
    for (const auto& [columns, taps] : {std::pair(1, 2), {7, 3}, {257, 4}, {600, 4}, {16, 7}})
      ConvolutionCall(harness, MixedSequences(11), columns, taps).Check();
  });
  ConvolutionCall(harness, MixedSequences(1), 9, 4, {}, {}, Activation::kNone).Check();
  ConvolutionCall(harness, MixedSequences(2), 9, 4, {}, {}, Activation::kRelu).Check();
  ForEachInAndOut([&](const Storage& in, const Storage& out) {
    ConvolutionCall(harness, MixedSequences(5), 19, 4, in, out).Check();
    // A GPU takes a longer batch of whole vectors in runs of tokens.
    ConvolutionCall(harness, MixedSequences(25), 24, 4, in, out).Check();
  });
}

CONFORMANCE_TEST(GatedDeltaRule, AnyHeads) {
  ForEachInstructionSet(harness, [&] {
    for (const DeltaHeads& heads :
         {DeltaHeads{1, 1, 8}, {2, 6, 24, true}, {2, 6, 16}, {2, 2, 40}, {1, 2, 128}})
      DeltaCall(harness, MixedSequences(3), heads).Check();
  });
}

CONFORMANCE_TEST(GatedDeltaRule, AnyLength) {
  for (const int tokens : {1, 15, 16, 17, 32, 33, 200})
    DeltaCall(harness, MixedSequences(tokens), {1, 1, 64}).Check();
}

CONFORMANCE_TEST(GatedDeltaRule, AnyTypeAndLayout) {
  ForEachInAndOut([&](const Storage& in, const Storage& out) {
    for (const int rows : {3, 18}) DeltaCall(harness, {{0, rows}, {1}, {2}}, {}, in, out).Check();
  });
}

// exp of these overflows f32.
CONFORMANCE_TEST(GatedDeltaRule, SaturatedGates) {
  DeltaCall(harness, MixedSequences(9), {}, {}, {}, [](float x) {
    return x < 0 ? -100.0F : 100.0F;
  }).Check();
}

CONFORMANCE_TEST(Racecheck, Recurrences) {
  const Storage exact = {DType::kF32, kExact};
  ConvolutionCall(harness, MixedSequences(29), 40, 4, exact, exact).Check();
  for (const int tokens : {3, 35})
    DeltaCall(harness, MixedSequences(tokens), {1, 1, 40}, exact, exact).Check();
}

CONFORMANCE_TEST(CausalConvolution, PiecesGiveTheSameBits) {
  for (const int columns : {33, 40})
    ConvolutionCall(harness, {{0, 40}, {3}, {3}}, columns).CheckPiecesRepeatTheBits();
}

CONFORMANCE_TEST(GatedDeltaRule, PiecesGiveTheSameBits) {
  DeltaCall(harness, {{0, 40}, {3}, {3}}, {1, 2, 24}).CheckPiecesRepeatTheBits();
}

// A GPU chooses its kernels by the batch's rows for each sequence.
CONFORMANCE_TEST(GatedDeltaRule, EmptySequencesChangeNoBits) {
  const Recurrences alone = {{0, 40}, {3}, {3}};
  Recurrences crowd = alone;
  crowd.offsets.resize(21, 40);
  crowd.sources.resize(20);
  crowd.destinations.resize(20);
  EXPECT_TRUE(DeltaCall(harness, alone, {1, 2, 72}).Bits() ==
              DeltaCall(harness, crowd, {1, 2, 72}).Bits());
  EXPECT_TRUE(ConvolutionCall(harness, alone, 40).Bits() ==
              ConvolutionCall(harness, crowd, 40).Bits());
}

CONFORMANCE_TEST(CausalConvolution, SkipsAndReportsASequenceOutOfRange) {
  for (const Recurrences& batch : SpoiledSequences()) ConvolutionCall(harness, batch, 5).Check({1});
  ConvolutionCall(harness, {{0, 30, 41}, {0, 1}, {0, 1}, 40}, 8).Check({1});
  ConvolutionCall(harness, {{0, 30, 40}, {0, 1}, {0, kStateCount}}, 8).Check({1});
}

CONFORMANCE_TEST(GatedDeltaRule, SkipsAndReportsASequenceOutOfRange) {
  for (const Recurrences& batch : SpoiledSequences()) DeltaCall(harness, batch, {}).Check({1});
}

CONFORMANCE_TEST(CausalConvolution, RefusesBadCalls) {
  const ConvolutionCall call(harness, MixedSequences(1), 8);
  const auto expect = [&](const char* message, void (*change)(CausalConvolution&)) {
    ExpectMessage(harness, call.op(), message, change);
  };
  expect("from 2 to 64 rows", [](CausalConvolution& op) { op.weights.rows = 1; });
  expect("states", [](CausalConvolution& op) { op.states.columns = 8; });
  expect("destinations", [](CausalConvolution& op) { op.destinations.columns = 1; });
  expect("offsets", [](CausalConvolution& op) { op.offsets.columns = 1; });
  expect("overlap", [](CausalConvolution& op) { op.y = op.x; });
}

CONFORMANCE_TEST(GatedDeltaRule, RefusesBadCalls) {
  const DeltaCall call(harness, MixedSequences(1), {});
  const auto expect = [&](const char* message, void (*change)(GatedDeltaRule&)) {
    ExpectMessage(harness, call.op(), message, change);
  };
  expect("head_size is 4", [](GatedDeltaRule& op) { op.head_size = 4; });
  expect("3 value heads", [](GatedDeltaRule& op) { op.v.columns = 24; });
  expect("rates", [](GatedDeltaRule& op) { op.rates.columns = 2; });
  expect("states", [](GatedDeltaRule& op) { op.states.dtype = DType::kF16; });
  expect("32 bytes", [](GatedDeltaRule& op) {
    op.states.row_stride += 1;
    op.states.rows = 2;
  });
  expect("epsilon", [](GatedDeltaRule& op) { op.epsilon = 0; });
}

void CheckSigmoidGate(Harness& harness, std::span<const Storage> storage, int columns,
                      int gate_columns, bool accumulate) {
  const RandomRows gate(harness, storage[0], 3, gate_columns, {.seed = 1, .magnitude = 8});
  const RandomRows x(harness, storage[1], 3, columns, {.seed = 2});
  RandomRows y(harness, storage[2], 3, columns, {.seed = 3});
  Must(harness.stream().Run(SigmoidGate{gate.view(), x.view(), y.view(), accumulate}));
  const auto expected = [&](std::int64_t row) {
    std::vector<double> right(columns);
    for (int i = 0; i < columns; ++i)
      right[i] = reference::Sigmoid(gate.Row(row)[i % gate_columns]) * x.Row(row)[i] +
                 (accumulate ? y.Row(row)[i] : 0);
    return right;
  };
  ExpectRows(y.tensor(), expected, accumulate ? 1e-6 : 0);
}

CONFORMANCE_TEST(SigmoidGate, AnyShapeTypeAndLayout) {
  ForEachInstructionSet(harness, [&] {
    for (const int columns : {1, 17, 700}) {
      CheckSigmoidGate(harness, std::vector<Storage>(3), columns, columns, /*accumulate=*/false);
      CheckSigmoidGate(harness, std::vector<Storage>(3), columns, 1, /*accumulate=*/true);
    }
  });
  ForEachStorage(2, [&](std::span<const Storage> storage) {
    CheckSigmoidGate(harness, storage, 19, 19, /*accumulate=*/true);
  });
}

CONFORMANCE_TEST(SigmoidGate, WorksInPlaceAndSaturates) {
  Tensor gate(harness, DType::kF32, 1, 5);
  Tensor x(harness, DType::kF32, 1, 5);
  gate.Write(std::vector<float>{-INFINITY, -1e30F, 0, 200, INFINITY});
  x.Write(std::vector<float>{1, 2, 3, 4, 5});
  Must(harness.stream().Run(SigmoidGate{gate.view(), x.view(), x.view()}));
  EXPECT_THAT(x.Read(), ::testing::Pointwise(::testing::FloatNear(1e-6F),
                                             std::vector<float>{0, 0, 1.5F, 4, 5}));
  ExpectMessage(harness, SigmoidGate{gate.view(), x.view(), x.view()}, "gate",
                [](SigmoidGate& op) { op.gate.columns = 2; });
}

}  // namespace
}  // namespace nybble::testing::conformance
