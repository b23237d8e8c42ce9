// `PagedAttention`.

#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <tuple>
#include <vector>

#include "tests/conformance/operation_checks.h"
#include "tests/conformance/paged_call.h"

namespace nybble::testing::conformance {
namespace {

using Batch = std::vector<PagedCase::Sequence>;

constexpr std::array kCacheTypes = {DType::kF16, DType::kBF16, DType::kU8};

// Each takes other kernels: single tokens, a few, a prompt alone, and a mixture.
std::vector<Batch> KindsOfBatch() {
  return {{{37, 1}, {0, 1}, {130, 1}},
          {{14, 3}, {5, 1}},
          {{27, 18}},
          {{16, 1}, {3, 17}, {9, 0}, {30, 2}}};
}

void CheckPaged(Harness& harness, const PagedCase& test) {
  PagedCall call(harness, test);
  Must(harness.stream().Run(call.op()));
  call.ExpectResults();
}

void CheckEachKind(Harness& harness, PagedCase test) {
  for (const Batch& batch : KindsOfBatch()) {
    test.sequences = batch;
    CheckPaged(harness, test);
  }
}

// So many sequences with no tokens make a batch that fills a GPU, whose blocks then take more rows.
Batch AmongMany(Batch batch) {
  batch.resize(batch.size() + 150, {0, 0});
  return batch;
}

CONFORMANCE_TEST(PagedAttention, AnyHeadSizeInAnyCache) {
  ForEachInstructionSet(harness, [&] {
    for (const DType cache : kCacheTypes) {
      for (const int size : {2, 6, 20, 64, 70, 128, 250, 256, 258, 512}) {
        for (const Batch& batch : {Batch{{20, 1}}, {{17, 1}, {2, 16}}}) {
          CheckPaged(harness, {.sequences = batch,
                               .heads = 2,
                               .kv_heads = 2,
                               .head_size = size,
                               .cache = cache,
                               .q = {DType::kF32, kExact},
                               .pool = kExact});
        }
      }
    }
  });
}

CONFORMANCE_TEST(PagedAttention, GroupedQueries) {
  for (const auto& [heads, kv_heads] : {std::pair{1, 1}, {6, 2}, {9, 1}}) {
    CheckEachKind(harness, {.heads = heads, .kv_heads = kv_heads, .sinks = true});
  }
  CheckPaged(harness, {.sequences = {{70, 1}}, .heads = 3, .head_size = 300, .sinks = true});
}

CONFORMANCE_TEST(PagedAttention, AroundTheEdgesOfPages) {
  for (const int page_size : {16, 64}) {
    Batch singles;
    Batch prompts;
    for (const int earlier : {0, 15, 16, 17, 63, 64, 127, 128}) {
      singles.push_back({earlier, 1});
      prompts.push_back({earlier, earlier % 2 == 0 ? 16 : 2 + earlier % 64});
    }
    CheckPaged(harness, {.sequences = singles, .page_size = page_size, .y = {}});
    CheckPaged(harness, {.sequences = prompts, .heads = 1, .page_size = page_size, .y = {}});
  }
}

CONFORMANCE_TEST(PagedAttention, AroundTheEdgesOfWindows) {
  for (const int window : {1, 2, 16, 17, 64, 65, 129}) {
    for (const bool causal : {true, false}) {
      for (const Batch& batch : {Batch{{window + 14, 1}, {window + 15, 1}, {window - 1, 1}},
                                 {{window + 126, 3}},
                                 {{window + 62, 67}, {200, 1}}}) {
        CheckPaged(harness,
                   {.sequences = batch, .heads = 1, .window = window, .causal = causal, .y = {}});
      }
    }
  }
}

// A GPU's block takes 64 or 128 queries, and keys in tiles. The longest go round its ring of them.
CONFORMANCE_TEST(PagedAttention, AroundTheEdgesOfAPromptsTiles) {
  if (harness.backend().Describe().arithmetic != Arithmetic::kF16 || !harness.target().large_cases)
    GTEST_SKIP() << "these are the edges of a GPU's kernels, and need its speed";
  for (const auto& [size, keys] : {std::pair{64, 128}, {128, 128}, {256, 64}, {512, 32}}) {
    for (const int sharers : {1, 3, 8}) {
      Batch batch = {{7 * keys + 5, 17}};
      for (const int beyond : {-1, 0, 1}) {
        batch.push_back({keys + beyond - 16, 16});
        batch.push_back({keys + beyond, 64 / sharers + beyond});
        batch.push_back({0, 128 / sharers + beyond});
      }
      PagedCase test = {.heads = 2 * sharers, .kv_heads = 2, .head_size = size};
      if (sharers == 1) test.y = {};
      for (const Batch& each : {batch, AmongMany(batch)}) {
        test.sequences = each;
        test.window = 0;
        test.causal = true;
        test.sinks = false;
        CheckPaged(harness, test);
        test.window = keys + sharers - 2;
        test.causal = sharers != 3;
        test.sinks = true;
        CheckPaged(harness, test);
      }
    }
  }
  CheckPaged(harness, {.sequences = AmongMany({{300, 70}}), .scale = -1});
  for (const int sharers : {64, 65})
    CheckPaged(harness, {.sequences = {{9, 17}}, .heads = sharers});
}

CONFORMANCE_TEST(PagedAttention, EachOptionAndAllTogether) {
  CheckEachKind(harness, {.causal = false, .y = {}});
  CheckEachKind(harness, {.soft_cap = 1.5, .scale = 1, .y = {}});
  CheckEachKind(harness, {.tells_longest = false, .spare_rows = 17, .spare_pages = 300});
  for (const DType cache : kCacheTypes) {
    CheckEachKind(harness, {.head_size = 34,
                            .cache = cache,
                            .window = 20,
                            .causal = false,
                            .soft_cap = 2,
                            .sinks = true,
                            .spare_rows = 2,
                            .y = {}});
  }
}

// One key takes all the weight, though f32 can hardly tell its score from the next number.
CONFORMANCE_TEST(PagedAttention, HugeScores) {
  for (const float scale : {3e5F, 1e7F, 3e12F, -7e20F})
    CheckPaged(harness, {.sequences = {{250, 17}}, .sinks = true, .scale = scale});
}

// With a score of 0 and a sink of ln 3, the one value has a quarter of the weight.
CONFORMANCE_TEST(PagedAttention, ASinkTakesItsShare) {
  Tensor row(harness, DType::kF32, 1, 7), y(harness, DType::kF32, 1, 2);
  row.Write(std::array{0.0F, 0.0F, 1.0F, 1.0F, 4.0F, 8.0F, std::log(3.0F)});
  const Tensor ids = Tensor::OfIds(harness, std::array{0, 1});
  const Tensor keys(harness, DType::kF16, 16, 8), values(harness, DType::kF16, 16, 8);
  Must(harness.stream().Run(PagedAttention{.q = row.view().Columns(0, 2),
                                           .k = row.view().Columns(2, 2),
                                           .v = row.view().Columns(4, 2),
                                           .y = y.view(),
                                           .offsets = ids.view(),
                                           .lengths = ids.view().Columns(1, 1),
                                           .pages = ids.view().Columns(0, 1),
                                           .key_cache = keys.view(),
                                           .value_cache = values.view(),
                                           .head_size = 2,
                                           .sinks = row.view().Columns(6, 1)}));
  EXPECT_THAT(y.Read(), ::testing::Pointwise(::testing::FloatNear(2e-3F), {1.0F, 2.0F}));
}

CONFORMANCE_TEST(PagedAttention, RandomBatches) {
  std::mt19937 random(7);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int round = 0; round < (harness.target().large_cases ? 300 : 12); ++round) {
    SCOPED_TRACE(round);
    const int longest = std::array{1, 5, 70}[below(3)];
    PagedCase test = {.sequences = Batch(1 + below(5)),
                      .heads = 2 * (1 + below(2)),
                      .kv_heads = 2,
                      .head_size = 2 * (1 + below(round % 4 == 3 ? 140 : 32)),
                      .cache = kCacheTypes[below(3)],
                      .page_size = 16 << below(3),
                      .window = below(2) * below(100),
                      .causal = below(4) != 0,
                      .soft_cap = static_cast<float>(below(2)),
                      .sinks = below(2) == 0,
                      .batch_invariant = below(4) == 0,
                      .spare_rows = below(3),
                      .y = {}};
    for (PagedCase::Sequence& each : test.sequences) each = {below(150), 1 + below(longest)};
    CheckPaged(harness, test);
  }
}

// The batch fills a chip, so only the long sequence is split.
CONFORMANCE_TEST(PagedAttention, OneLongSequenceAmongMany) {
  Batch batch(harness.target().large_cases ? 300 : 12, {20, 1});
  batch[5] = {4200, 1};
  CheckPaged(harness, {.sequences = batch, .sinks = true, .y = {}});
}

CONFORMANCE_TEST(PagedAttention, ModelSizes) {
  const bool large = harness.target().large_cases;
  for (const DType cache : kCacheTypes) {
    Batch batch(large ? 64 : 2, {large ? 300 : 5, 1});
    CheckPaged(harness,
               {.sequences = batch, .heads = 32, .kv_heads = 8, .head_size = 128, .cache = cache});
    if (!large) continue;
    batch = {{2000, 1}, {100, 200}, {0, 100}};
    CheckPaged(harness,
               {.sequences = batch, .heads = 32, .kv_heads = 8, .head_size = 128, .cache = cache});
  }
}

CONFORMANCE_TEST(PagedAttention, EveryTypeAndLayout) {
  ForEachStorage(3, [&](std::span<const Storage> of) {
    CheckPaged(harness, {.sequences = {{2, 1}, {17, 1}},
                         .head_size = 10,
                         .q = of[0],
                         .k = of[1],
                         .v = of[2],
                         .y = of[3]});
  });
  for (const DType cache : {DType::kF16, DType::kU8}) {
    CheckEachKind(
        harness,
        {.cache = cache, .table = {.transposed = true}, .pool = {.offset = 8, .padding = 24}});
    CheckEachKind(
        harness,
        {.cache = cache, .table = {.step = 3, .row_direction = -1}, .pool = {.row_direction = -1}});
  }
}

CONFORMANCE_TEST(PagedAttention, WithBatchInvarianceATokenKeepsItsBits) {
  for (const auto& [cache, size, window] : {std::tuple{DType::kF16, 32, 0},
                                            {DType::kBF16, 32, 0},
                                            {DType::kU8, 32, 100},
                                            {DType::kF16, 264, 40}}) {
    PagedCall call(harness, {.sequences = AmongMany({{5, 3}, {120, 70}, {9, 1}}),
                             .head_size = size,
                             .cache = cache,
                             .window = window,
                             .sinks = true,
                             .batch_invariant = true,
                             .y = {}});
    Must(harness.stream().Run(call.op()));
    call.ExpectResults();
    const std::vector<float> all = call.Results();
    for (const auto& [end, tokens] : {std::pair{70, 1}, {9, 1}, {12, 5}, {66, 33}}) {
      const std::size_t columns = std::size_t{2} * size;
      EXPECT_TRUE(
          SameValues(call.AttendAgain(1, end, tokens),
                     std::span(all).subspan((3 + end - tokens) * columns, tokens * columns)))
          << tokens << " tokens up to " << end << " in " << DTypeName(cache);
    }
  }
}

CONFORMANCE_TEST(PagedAttention, SkipsAndReportsWhatIsOutOfRange) {
  for (const int tokens : {1, 3, 16}) {
    const auto check = [&](const auto& spoil, bool has_bad_page = false) {
      PagedCall call(harness, {.sequences = {{4, tokens}, {16, tokens}}, .spare_rows = 1});
      spoil(call);
      Must(harness.stream().Run(call.op()));
      EXPECT_THAT(harness.stream().Synchronize(), StatusIs(Code::kInvalidArgument, "out of range"));
      call.ExpectResults(/*skipped=*/1, has_bad_page);
    };
    for (const std::int32_t length : {33, tokens - 1, INT32_MAX, INT32_MIN}) {
      check([&](PagedCall& call) { call.SetLength(1, length); });
    }
    // The first is only more than `longest`.
    for (const std::int32_t end : {2 * tokens + 1, tokens - 1, INT32_MAX, INT32_MIN}) {
      check([&](PagedCall& call) { call.SetOffset(2, end); });
    }
    for (const std::int32_t page : {-1, 5, INT32_MAX}) {
      check([&](PagedCall& call) { call.SetLastPage(1, page); }, /*has_bad_page=*/true);
    }
  }
}

CONFORMANCE_TEST(PagedAttention, AReplayReadsTheNewLengths) {
  PagedCall call(harness, {.sequences = {{140, 1}, {3, 1}}});
  call.SetLength(0, 1);
  Must(harness.stream().Reserve(call.op()));
  Must(harness.stream().BeginCapture());
  Must(harness.stream().Run(call.op()));
  const Graph graph = Must(harness.stream().EndCapture());
  call.SetLength(0, 141);
  Must(harness.stream().Replay(graph));
  call.ExpectResults();
}

CONFORMANCE_TEST(PagedAttention, OnlyBF16HoldsValuesBeyondF16) {
  for (const DType cache : kCacheTypes) {
    const PagedCall call(harness, {.cache = cache, .q = {}});
    Must(harness.stream().Run(Fill{.to = *call.op().v, .value = 0x1p20}));
    Must(harness.stream().Run(call.op()));
    const absl::Status status = harness.stream().Synchronize();
    EXPECT_THAT(status, StatusIs(cache == DType::kBF16 ? Code::kOk : Code::kInvalidArgument));
  }
}

CONFORMANCE_TEST(Racecheck, PagedAttention) {
  for (const DType cache : kCacheTypes) {
    CheckPaged(harness, {.sequences = {{140, 1}, {30, 17}},
                         .head_size = cache == DType::kBF16 ? 260 : 70,
                         .cache = cache,
                         .window = 100,
                         .sinks = true,
                         .q = {DType::kF16, kExact},
                         .table = kExact,
                         .pool = kExact});
  }
}

// Each goes round the ring of Hopper's kernel, with both warpgroups at work.
CONFORMANCE_TEST(Racecheck, LongPrompts) {
  for (const auto& [size, earlier] : {std::pair{8, 400}, {72, 400}, {136, 140}, {264, 70}}) {
    CheckPaged(harness, {.sequences = AmongMany({{earlier, 17}}),
                         .heads = 4,
                         .head_size = size,
                         .q = {DType::kF16, kExact},
                         .table = kExact,
                         .pool = kExact});
  }
}

CONFORMANCE_TEST(PagedAttention, RefusesBadCalls) {
  const PagedCall call(harness, {.sequences = {{0, 2}, {0, 1}}, .heads = 4, .kv_heads = 2});
  const auto expect = [&](const char* message, void (*change)(PagedAttention&)) {
    ExpectMessage(harness, call.op(), message, change);
  };
  expect("head_size is 15", [](PagedAttention& op) { op.head_size = 15; });
  expect("head_size is 514", [](PagedAttention& op) { op.head_size = 514; });
  expect("page_size is 24", [](PagedAttention& op) { op.page_size = 24; });
  expect("not whole pages of 32", [](PagedAttention& op) { op.page_size = 32; });
  expect("window is -1", [](PagedAttention& op) { op.window = -1; });
  expect("longest is -1", [](PagedAttention& op) { op.longest = -1; });
  expect("soft_cap is", [](PagedAttention& op) { op.soft_cap = NAN; });
  expect("q and y, or k and v", [](PagedAttention& op) { op.v = std::nullopt; });
  expect("3 query heads", [](PagedAttention& op) { op.q->columns = 48; });
  expect("offsets", [](PagedAttention& op) { op.offsets.columns = 2; });
  expect("pages", [](PagedAttention& op) { op.pages.rows = 1; });
  expect("sinks", [](PagedAttention& op) { op.sinks = op.q->Rows(0, 1); });
  expect("value_cache", [](PagedAttention& op) { op.value_cache.dtype = DType::kBF16; });
  expect("need key_scales",
         [](PagedAttention& op) { op.key_cache.dtype = op.value_cache.dtype = DType::kU8; });
  expect("overlap", [](PagedAttention& op) { op.value_cache = op.key_cache; });
}

}  // namespace
}  // namespace nybble::testing::conformance
