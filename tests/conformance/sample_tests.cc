// `Sample`.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

#include "ops/reference/attention.h"
#include "tests/conformance/operation_checks.h"
#include "tests/conformance/random_rows.h"

namespace nybble::testing::conformance {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Columns = std::vector<std::int32_t>;

// A GPU shares a row of so many among several blocks.
constexpr int kVocabulary = 20'001;

template <typename T>
Tensor RecordsOf(Harness& harness, const std::vector<T>& values, std::int64_t words) {
  const std::span bytes = std::as_bytes(std::span(values));
  Tensor tensor(harness, DType::kI32, std::ssize(bytes) / 4 / words, words, {.padding = 1});
  tensor.WriteBytes(bytes);
  return tensor;
}

Columns ColumnsIn(Tensor& tensor) {
  const std::vector<std::byte> bytes = tensor.ReadBytes();
  Columns columns(bytes.size() / 4);
  std::memcpy(columns.data(), bytes.data(), bytes.size());
  return columns;
}

// Every row has the same logits.
class SampleCase {
 public:
  SampleCase(Harness& harness, const std::vector<float>& logits,
             const std::vector<SampleSettings>& settings, const Storage& storage = {})
      : harness_(harness),
        logits_(harness, storage.dtype, 1, std::ssize(logits), storage.layout),
        settings_(RecordsOf(harness, settings, SampleSettings::kWords)),
        ids_(harness, DType::kI32, 1, std::ssize(settings)),
        held(logits_.Write(logits)),
        op{.logits = logits_.view(), .settings = settings_.view(), .ids = ids_.view()} {
    op.logits.rows = std::ssize(settings);
    op.logits.row_stride = 0;
  }

  Columns Run() {
    Must(harness_.stream().Run(op));
    return ids();
  }
  Columns ids() { return ColumnsIn(ids_); }

 private:
  Harness& harness_;
  Tensor logits_, settings_, ids_;

 public:
  const std::vector<float> held;
  Sample op;
};

// Each count is within five standard deviations, and no column that is ruled out is ever drawn.
void ExpectDistribution(Harness& harness, const std::vector<float>& logits, SampleSettings settings,
                        int draws, const std::vector<double>& probabilities) {
  std::vector<SampleSettings> rows(draws, settings);
  for (int i = 0; i < draws; ++i) {
    rows[i].step = i / 4;
    rows[i].seed_low = i % 2;
    rows[i].seed_high = i / 2 % 2;
  }
  std::vector<int> counts(logits.size());
  for (const std::int32_t id : SampleCase(harness, logits, rows).Run()) ++counts.at(id);
  for (std::size_t column = 0; column < logits.size(); ++column) {
    const double mean = draws * probabilities[column];
    ASSERT_NEAR(counts[column], mean,
                mean == 0 ? 0 : 5 * std::sqrt(mean * (1 - probabilities[column])) + 3)
        << "column " << column << " at a temperature of " << settings.temperature << ", top_k "
        << settings.top_k << ", top_p " << settings.top_p;
  }
}

CONFORMANCE_TEST(Sample, DrawsInProportion) {
  const std::vector<float> logits = {std::log(2.0F), std::log(5.0F), -INFINITY, std::log(3.0F)};
  const auto expect = [&](const SampleSettings& settings, const std::vector<double>& shares) {
    ExpectDistribution(harness, logits, settings, harness.target().large_cases ? 100'000 : 1000,
                       shares);
  };
  expect({}, {0, 1, 0, 0});
  expect({.temperature = 1}, {0.2, 0.5, 0, 0.3});
  expect({.temperature = 0.5}, {4 / 38.0, 25 / 38.0, 0, 9 / 38.0});
  expect({.temperature = 3e38F}, {1 / 3.0, 1 / 3.0, 0, 1 / 3.0});
  expect({.temperature = 2e-38F}, {0, 1, 0, 0});
  expect({.temperature = 1, .top_k = 2}, {0, 0.625, 0, 0.375});
  expect({.temperature = 1, .top_p = 0}, {0, 1, 0, 0});
  expect({.temperature = 1, .top_p = 0.51F}, {0, 0.625, 0, 0.375});
  expect({.temperature = 1, .top_p = 0.81F}, {0.2, 0.5, 0, 0.3});
  // Top-p's share is of what top-k keeps.
  expect({.temperature = 1, .top_k = 2, .top_p = 0.6F}, {0, 1, 0, 0});
  expect({.temperature = 1, .min_p = 0.5F}, {0, 0.625, 0, 0.375});
}

CONFORMANCE_TEST(Sample, CutsAVocabularyAsSortingWould) {
  const bool large = harness.target().large_cases;
  std::vector<float> logits = RandomFloats(large ? 151'936 : 301, {.magnitude = 4});
  // Some tie.
  for (std::size_t i = 0; i < logits.size(); i += 3) logits[i] = std::round(logits[i] * 8) / 8;
  for (const SampleSettings& settings :
       std::vector<SampleSettings>{{.temperature = 0.3F},
                                   {.temperature = 1, .top_k = 7},
                                   {.temperature = 0.2F, .top_p = 0.5F},
                                   {.temperature = 2, .top_k = 40, .top_p = 0.7F, .min_p = 0.8F}}) {
    ExpectDistribution(harness, logits, settings, large ? 2000 : 150,
                       reference::DrawingProbabilities(logits, settings));
  }
}

CONFORMANCE_TEST(Sample, CountsAndWeighsEveryPartOfAVocabulary) {
  std::vector<float> logits(kVocabulary, -30);
  for (int i = 0; i <= 10; ++i)
    logits[i * (kVocabulary - 1) / 10] = 0.01F * static_cast<float>(i * 7 % 11);
  for (const SampleSettings& settings : std::vector<SampleSettings>{
           {.temperature = 1, .top_k = 2}, {.temperature = 1, .top_p = 0.15F}}) {
    ExpectDistribution(harness, logits, settings, harness.target().large_cases ? 2000 : 8,
                       reference::DrawingProbabilities(logits, settings));
  }
}

CONFORMANCE_TEST(Sample, ADrawDependsOnlyOnItsRow) {
  const std::vector<float> logits = RandomFloats(kVocabulary, {});
  const SampleSettings own = {.temperature = 1, .top_p = 0.9F, .seed_low = 5, .step = 3};
  const std::int32_t alone = SampleCase(harness, logits, {own}).Run().front();
  EXPECT_THAT(SampleCase(harness, logits, {{}, own, {.temperature = 2}, own}).Run(),
              ElementsAre(::testing::_, alone, ::testing::_, alone));
}

CONFORMANCE_TEST(Sample, GreedyTakesTheFirstLargestInAnyLayout) {
  ForEachStorage(0, [&](std::span<const Storage> of) {
    for (const int columns : {1, 9, 8200, kVocabulary}) {
      SampleCase test(harness, RandomFloats(columns, {}), {{}}, of[0]);
      EXPECT_THAT(test.Run(), ElementsAre(std::ranges::max_element(test.held) - test.held.begin()));
    }
  });
}

CONFORMANCE_TEST(Sample, EditsAndMasksComeFirst) {
  std::vector<float> logits(40, -9);
  logits[1] = 4;
  logits[2] = 3;
  logits[33] = -1;
  logits[39] = -1.5;
  const Tensor edits = RecordsOf<LogitEdit>(
      harness,
      {{.column = 1, .penalty = 2}, {.column = 2, .bias = -INFINITY}, {33, 2, 0}, {39, 2, 8}},
      LogitEdit::kWords);
  const Tensor masks = RecordsOf<std::uint32_t>(harness, {0, 0x82, 0, 0xFFFFFF00, 4, 0}, 2);
  SampleCase test(harness, logits,
                  {{},
                   {.edit_count = 1},
                   {.edit_count = 2},
                   {.edit_count = 4},
                   {.mask = 0},
                   {.first_edit = 2, .edit_count = 1, .mask = 0},
                   {.mask = 1},
                   {.temperature = 1, .edit_count = 2, .mask = 2},
                   {.temperature = 100, .mask = 2},
                   {.forced = 7, .mask = 1}});
  test.op.edits = edits.view();
  test.op.masks = masks.view();
  EXPECT_THAT(test.Run(),
              ElementsAre(1, 2, 1, 39, 33, 39, Sample::kNoneAllowed, Sample::kNoneAllowed, 2, 7));
}

CONFORMANCE_TEST(Sample, ScoresAreTheLogSoftmaxBeforeEdits) {
  for (const int columns : {2, 700, kVocabulary}) {
    std::vector<float> logits = RandomFloats(columns, {.magnitude = 9});
    logits.back() = 10;
    logits[0] = logits[1] = 100 - static_cast<float>(std::min(columns, 700)) / 8;
    const Tensor edits =
        RecordsOf<LogitEdit>(harness, {{.column = 1, .bias = 500}}, LogitEdit::kWords);
    SampleCase test(
        harness, logits,
        {{.edit_count = 1, .likeliest = 5}, {}, {.forced = columns - 1, .likeliest = 0}});
    Tensor scores(harness, DType::kF32, 3, 6), likeliest(harness, DType::kI32, 3, 5);
    test.op.edits = edits.view();
    test.op.scores = scores.view();
    test.op.likeliest = likeliest.view();
    test.Run();

    const std::vector<double> probabilities =
        reference::DrawingProbabilities(logits, {.temperature = 1});
    Columns order(columns);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int column) { return logits[column]; });
    order.resize(5, -1);
    std::vector<float> right(18, NAN);
    const auto score_of = [&](int column) {
      return column < 0 ? -INFINITY : static_cast<float>(std::log(probabilities[column]));
    };
    right[0] = score_of(1);
    std::ranges::transform(order, &right[1], score_of);
    right[12] = score_of(columns - 1);
    EXPECT_THAT(scores.Read(),
                ::testing::Pointwise(::testing::NanSensitiveFloatNear(1e-5F), right));
    order.resize(15, -1);
    EXPECT_EQ(ColumnsIn(likeliest), order);
  }
}

CONFORMANCE_TEST(Sample, LogitsThatAreNotFiniteGiveNoColumn) {
  for (const std::vector<float>& logits :
       {std::vector{1.0F, NAN, 2.0F}, {INFINITY, 1.0F}, {-INFINITY, -INFINITY}}) {
    EXPECT_THAT(SampleCase(harness, logits, {{}, {.temperature = 1}, {.forced = 0}}).Run(),
                Each(Sample::kNotFinite));
  }
}

CONFORMANCE_TEST(Sample, ReportsASettingOutOfRange) {
  const Tensor edits = RecordsOf<LogitEdit>(
      harness, {{1}, {1}, {2}, {-1}, {.penalty = 0}, {.bias = NAN}}, LogitEdit::kWords);
  for (const SampleSettings& bad :
       std::vector<SampleSettings>{{.temperature = -1},
                                   {.temperature = NAN},
                                   {.top_k = -1},
                                   {.top_p = 1.5},
                                   {.min_p = NAN},
                                   {.forced = 2},
                                   {.forced = -2},
                                   {.mask = 0},
                                   {.likeliest = 0},
                                   {.edit_count = 2},
                                   {.first_edit = 2, .edit_count = 1},
                                   {.first_edit = 3, .edit_count = 1},
                                   {.first_edit = 4, .edit_count = 1},
                                   {.first_edit = 5, .edit_count = 1},
                                   {.first_edit = INT32_MAX, .edit_count = INT32_MAX}}) {
    SampleCase test(harness, {1, 2}, {bad, {}});
    test.op.edits = edits.view();
    Must(harness.stream().Run(test.op));
    EXPECT_THAT(harness.stream().Synchronize(), StatusIs(Code::kInvalidArgument, "out of range"));
    EXPECT_THAT(test.ids(), ElementsAre(Sample::kNotFinite, 1));
  }
}

CONFORMANCE_TEST(Racecheck, Sample) {
  const SampleSettings settings = {
      .temperature = 1, .top_k = 9, .top_p = 0.5, .edit_count = 1, .likeliest = 0};
  const Tensor edits = RecordsOf<LogitEdit>(harness, {{.column = 1000}}, LogitEdit::kWords);
  const Tensor scores(harness, DType::kF32, 1, 1, kExact);
  for (const int columns : {1001, kVocabulary}) {
    const std::vector<float> logits = RandomFloats(columns, {.magnitude = 4});
    SampleCase test(harness, logits, {settings}, {DType::kF32, kExact});
    test.op.edits = edits.view();
    test.op.scores = scores.view();
    EXPECT_GT(reference::DrawingProbabilities(logits, settings).at(test.Run().front()), 0);
  }
}

CONFORMANCE_TEST(Sample, RefusesBadCalls) {
  const SampleCase test(harness, {1, 2}, {{}, {}});
  const auto expect = [&](const char* message, void (*change)(Sample&)) {
    ExpectMessage(harness, test.op, message, change);
  };
  expect("one of 0 columns", [](Sample& op) { op.logits.columns = 0; });
  expect("settings", [](Sample& op) { op.settings.columns = 11; });
  expect("contiguous", [](Sample& op) { op.settings.column_stride = 0; });
  expect("edits", [](Sample& op) { op.edits = op.settings; });
  expect("masks", [](Sample& op) { op.masks = op.settings; });
  expect("likeliest needs scores", [](Sample& op) { op.likeliest = op.settings; });
  expect("ids", [](Sample& op) { op.ids.columns = 1; });
}

}  // namespace
}  // namespace nybble::testing::conformance
