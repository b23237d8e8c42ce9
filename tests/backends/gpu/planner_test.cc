#include "backends/gpu/matrix/planner.h"

#include <gtest/gtest.h>

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "backends/gpu/matrix/plan_cache.h"
#include "backends/gpu/packed_matrix.h"
#include "base/arithmetic.h"

namespace nybble::gpu {
namespace {

constexpr Chip kH100 = {132,  228 << 10, kAmpere,
                        true, true,      {0, 132, 132, 117, 120, 110, 102, 105, 120}};
constexpr Chip kA100 = {108, 164 << 10, kAmpere};
constexpr Chip kRtx4060 = {24, 100 << 10, kAmpere};
constexpr Chip kT4 = {40, 64 << 10, kTuring};
constexpr Chip kV100 = {80, 96 << 10};
constexpr Chip kRx6800 = {30, 64 << 10, kRdna2};
constexpr Chip kRx9070 = {32, 64 << 10, kRdna3};
constexpr Chip kMi250 = {104, 64 << 10, kCdna2};
constexpr Chip kMi300 = {304, 64 << 10, kCdna3};

// The planner never reads x, so any aligned address will do.
ProductRequest Request(Format format, int n, int k, int m, DType dtype = DType::kF16) {
  alignas(16) static char x[16];
  WeightsInfo info = {.format = format, .outputs = n, .inputs = k};
  if (IsGrouped(format)) info.grouping = {32, DType::kF16, Zeros::kInteger};
  return {.product = {.weights = LayOut(info),
                      .routing = {.slots = m},
                      .x = {x, dtype, m, k},
                      .y = {nullptr, dtype, m, n}}};
}

ProductRequest Experts(int experts, int slots) {
  static constexpr std::int32_t kOffsets = 0;
  ProductRequest request = Request(Format::kQ4_K, 1280, 2560, slots);
  request.product.weights.info.experts = experts;
  request.product.routing = {.offsets = &kOffsets, .slots = slots, .experts = experts};
  return request;
}

ProductRequest Gated(ProductRequest request) {
  static constexpr std::uint8_t kWeights = 0;
  request.product.gate = request.product.weights;
  request.product.gate.experts = &kWeights;
  return request;
}

const Tile& Chosen(const ProductRequest& request, const Chip& chip) {
  return kTiles[ChoosePlan(request, chip).value().tile];
}

TEST(PlannerTest, EveryFormatAndShapeHasAFastKernelThatFits) {
  for (const Chip& chip : {kH100, kA100, kRtx4060, kT4, kRx9070, kMi300}) {
    for (const Format format : AllFormats()) {
      for (const auto& [n, k] : {std::pair(1, 256), {4099, 768}, {4096, 14336}, {256000, 12288}}) {
        for (const int m : {1, 8, 9, 33, 513, 65536}) {
          // A ring of f32 tiles for many rows is more than a small chip's shared memory.
          if (format == Format::kF32 && m > 8 &&
              chip.shared_bytes_per_multiprocessor == kRtx4060.shared_bytes_per_multiprocessor)
            continue;
          const std::optional<Plan> plan = ChoosePlan(Request(format, n, k, m), chip);
          ASSERT_TRUE(plan) << FormatName(format) << " " << n << "x" << k << ", m = " << m;
          EXPECT_TRUE(chip.CanRun(kTiles[plan->tile], format));
          EXPECT_LE(plan->shared_bytes + kReservedSharedBytes,
                    chip.shared_bytes_per_multiprocessor);
        }
      }
    }
  }
}

TEST(PlannerTest, PairsBlocksOnlyWhereEachTakesSeveralJobs) {
  const Plan tall = ChoosePlan(Request(Format::kQ4_K, 28672, 4096, 2048), kH100).value();
  EXPECT_EQ(tall.partners, 2);
  EXPECT_EQ(tall.splits, 1);
  EXPECT_EQ(tall.blocks, 132);
  EXPECT_EQ(ChoosePlan(Request(Format::kQ4_K, 4096, 4096, 512), kH100)->partners, 1);
}

// On a GPU, the plans that these avoid took about a fifth longer.
TEST(PlannerTest, AvoidsStarvedRingsAndSeveralWavesOfSplits) {
  EXPECT_EQ(Chosen(Request(Format::kQ4_K, 4096, 14336, 128), kH100).name, "hopper/128x128");
  EXPECT_EQ(ChoosePlan(Request(Format::kQ4_K, 6144, 4096, 513), kH100)->splits, 1);
  EXPECT_EQ(Chosen(Request(Format::kF32, 14336, 4096, 512), kH100).name, "hopper/256x128");
}

TEST(PlannerTest, ALayersSmallProductLeavesNoRoomForASecondOfItsBlocks) {
  ProductRequest request = Request(Format::kQ4_K, 4096, 4096, 1);
  EXPECT_LE(ChoosePlan(request, kH100)->shared_bytes, kH100.SharedBudget(2));
  request.product.accumulate = true;
  EXPECT_GT(ChoosePlan(request, kH100)->shared_bytes, kH100.SharedBudget(2));
}

TEST(PlannerTest, TheCacheTellsApartWhatThePlannerDoes) {
  static constexpr std::int32_t kOrder = 0;
  std::vector<ProductRequest> requests;
  for (const int m : {1, 3, 8, 40, 600}) {
    requests.insert(requests.end(), {Experts(8, m), Experts(64, m)});
    for (const Format format : {Format::kQ4_0, Format::kIQ4_NL, Format::kInt4}) {
      for (const auto& [n, k] : {std::pair(1280, 2560), {9000, 2560}, {1280, 8448}}) {
        requests.insert(requests.end(),
                        {Request(format, n, k, m), Request(format, n, k, m, DType::kBF16),
                         Request(format, n, k, m, DType::kF32)});
      }
    }
  }
  const auto also = [&](const auto& change) {
    for (ProductRequest request : std::vector(requests)) {
      change(request);
      requests.push_back(request);
    }
  };
  also([](auto& request) { request = Gated(request); });
  also([](auto& request) { request.batch_invariant = true; });
  also([](auto& request) { request.product.accumulate = true; });
  also([](auto& request) { request.is_prepared = true; });
  also([](auto& request) { request.product.input_order = &kOrder; });
  also([](auto& request) { request.product.x.column_stride = 2; });
  for (const Sibling sibling : {Sibling{24, 1}, Sibling{24, 90}, Sibling{2, 90}}) {
    for (const bool is_prepared : {false, true}) {
      requests.push_back(Request(Format::kQ6_K, 1024, 4096, 512));
      requests.back().sibling = sibling;
      requests.back().is_prepared = is_prepared;
      requests.back().product.x.row_stride = 4100;
    }
  }
  also([](auto& request) { request.forced = "hopper/32x64"; });
  const auto facts = [](const std::optional<Plan>& found) {
    const Plan plan = found.value_or(Plan{.tile = -1});
    return std::tuple(plan.tile, plan.splits, plan.partners, plan.blocks, plan.shared_bytes,
                      plan.prepares, plan.scratch_bytes, plan.follows_sibling);
  };
  PlanCache cache;
  for (const ProductRequest& request : requests) {
    ASSERT_EQ(facts(cache.Choose(request, kH100)), facts(ChoosePlan(request, kH100)));
  }
}

TEST(PlannerTest, LeavesOldChipsAndShortGroupsToThePortableKernel) {
  EXPECT_FALSE(ChoosePlan(Request(Format::kQ4_K, 4096, 4096, 1), kV100));
  ProductRequest request = Request(Format::kInt4, 4096, 4096, 1);
  request.product.weights = LayOut({Format::kInt4, 4096, 4096, 1, {.size = 16}});
  EXPECT_FALSE(ChoosePlan(request, kH100));
}

TEST(PlannerTest, ChoosesTheFamilyByRowsAndChip) {
  EXPECT_EQ(Chosen(Request(Format::kQ4_K, 4096, 4096, 1), kH100).family, Family::kFewRows);
  EXPECT_EQ(Chosen(Request(Format::kQ4_K, 4096, 4096, 1), kA100).family, Family::kFewRows);
  EXPECT_EQ(Chosen(Request(Format::kQ4_K, 4096, 4096, 512), kH100).family, Family::kHopper);
  EXPECT_EQ(Chosen(Request(Format::kQ4_K, 4096, 4096, 512), kA100).family, Family::kManyRows);
}

TEST(PlannerTest, Rdna2HasOnlyDotProducts) {
  EXPECT_EQ(Chosen(Request(Format::kQ4_K, 4096, 4096, 1), kRx6800).name, "few-rows/1");
  EXPECT_FALSE(ChoosePlan(Request(Format::kQ4_K, 4096, 4096, 2), kRx6800));
  EXPECT_FALSE(ChoosePlan(Request(Format::kF16, 4096, 4096, 1), kRx6800));
}

TEST(PlannerTest, AChipThatFlushesSubnormalsTakesNoF16AsItIs) {
  EXPECT_FALSE(ChoosePlan(Request(Format::kQ4_K, 4096, 4096, 512), kMi300)->prepares);
  EXPECT_TRUE(ChoosePlan(Request(Format::kQ4_K, 4096, 4096, 512), kMi250)->prepares);
  EXPECT_FALSE(ChoosePlan(Request(Format::kF16, 4096, 4096, 512), kMi250));
}

TEST(PlannerTest, OnlyBatchInvarianceKeepsItsKernelPastAChipsLargestGrid) {
  Chip chip = kMi300;
  chip.max_blocks = 1000;
  ProductRequest request = Request(Format::kQ4_K, 4096, 4096, 5000);
  EXPECT_FALSE(ChoosePlan(request, chip));
  request.batch_invariant = true;
  EXPECT_TRUE(ChoosePlan(request, chip));
}

TEST(PlannerTest, WavesOf64AreWhole) {
  for (int tiles = 1; tiles < 40; ++tiles) {
    EXPECT_EQ(ChoosePlan(Request(Format::kQ4_K, 4096, 256 * tiles, 3), kMi300)->splits % 2, 0);
  }
}

TEST(PlannerTest, FitsTheTileToAnExpertsRows) {
  EXPECT_EQ(Chosen(Experts(128, 8), kH100).name, "few-rows/1");
  EXPECT_EQ(Chosen(Experts(128, 128), kH100).name, "few-rows/8");
  for (const int mean : {32, 128}) {
    // Room for the experts that get more than the mean, but not twice what is needed.
    const Tile& tile = Chosen(Experts(128, 128 * mean), kH100);
    EXPECT_GT(tile.slots, mean);
    EXPECT_LT(tile.slots, 2 * mean);
  }
}

TEST(PlannerTest, OneTokensExpertsTakeOneWave) {
  for (const int top : {4, 8, 10}) {
    const Plan plan = ChoosePlan(Experts(128, top), kH100).value();
    EXPECT_LT(plan.blocks, kH100.multiprocessors);
    EXPECT_GE(plan.blocks, kH100.multiprocessors - top);
    // Every tile is asked for at once.
    EXPECT_EQ(plan.few_rows.stages, std::min(CeilDiv(80, plan.batch_blocks), 6));
  }
}

TEST(PlannerTest, OnlyTheManyRowsKernelLacksAGate) {
  EXPECT_TRUE(ChoosePlan(Gated(Request(Format::kQ4_K, 14336, 4096, 512)), kH100));
  EXPECT_TRUE(ChoosePlan(Gated(Request(Format::kQ4_K, 14336, 4096, 8)), kRtx4060));
  EXPECT_FALSE(ChoosePlan(Gated(Request(Format::kQ4_K, 14336, 4096, 9)), kA100));
}

TEST(PlannerTest, FewRowsHaveWorkForEveryBlockAndWarp) {
  for (const Chip& chip : {kH100, kA100, kRtx4060}) {
    for (const Format format : {Format::kQ4_K, Format::kQ4_0, Format::kF32}) {
      for (const int n : {1, 17, 2100, 6400, 151936}) {
        for (const int k : {256, 768, 4352, 53248}) {
          for (const int m : {1, 8}) {
            const ProductRequest request = Request(format, n, k, m);
            const Plan plan = ChoosePlan(request, chip).value();
            ASSERT_EQ(kTiles[plan.tile].family, Family::kFewRows) << n << "x" << k;
            EXPECT_LE(plan.blocks, request.product.weights.strips);
            EXPECT_LE(plan.splits, request.product.weights.tiles_per_strip);
            EXPECT_LE(plan.splits, kTiles[plan.tile].warps);
            EXPECT_LE(plan.few_rows.stages, FewRowsMemory::kMaxStages);
          }
        }
      }
    }
  }
}

TEST(PlannerTest, ForcesEveryTile) {
  ProductRequest request = Request(Format::kQ4_K, 4096, 4096, 1);
  for (const Tile& tile : kTiles) {
    request.forced = tile.name;
    EXPECT_EQ(Chosen(request, kH100).name, tile.name);
  }
  request.forced = "hopper";
  EXPECT_FALSE(ChoosePlan(request, kA100));
}

TEST(PlannerTest, PreparesOnlyWhatAKernelCannotLoad) {
  const auto prepares = [](const ProductRequest& request) {
    return ChoosePlan(request, kH100)->prepares;
  };
  ProductRequest request = Request(Format::kQ4_K, 4096, 4096, 64);
  EXPECT_EQ(ChoosePlan(request, kH100)->scratch_bytes, 0);
  request.product.x.row_stride = 4100;
  EXPECT_TRUE(prepares(request));
  request.product.x.row_stride = -4096;
  EXPECT_TRUE(prepares(request));
  EXPECT_TRUE(prepares(Request(Format::kQ4_K, 4096, 4096, 64, DType::kBF16)));
  EXPECT_FALSE(prepares(Request(Format::kQ4_K, 4096, 4096, 1, DType::kF32)));
}

// The formula is the manual's.
TEST(PlannerTest, FewRowsTakeBF16AndOneRowOfActOrderWithNoPass) {
  static constexpr std::int32_t kOrder = 0;
  EXPECT_FALSE(ChoosePlan(Request(Format::kQ4_K, 4096, 14336, 8, DType::kBF16), kH100)->prepares);
  const auto prepares = [](int k, int m, DType type) {
    ProductRequest request = Request(Format::kInt4, 4096, k, m, type);
    request.product.input_order = &kOrder;
    return ChoosePlan(request, kH100)->prepares;
  };
  EXPECT_FALSE(prepares(14336, 1, DType::kF16));
  EXPECT_FALSE(prepares(14336, 1, DType::kBF16));
  EXPECT_TRUE(prepares(14336, 1, DType::kF32));
  EXPECT_TRUE(prepares(14336, 2, DType::kF16));
  EXPECT_TRUE(prepares(28672, 1, DType::kF16));
}

TEST(PlannerTest, ScratchStaysWithinItsFormula) {
  for (const int m : {1, 7, 100, 5000}) {
    const ProductRequest request = Request(Format::kQ8_0, 1000, 2080, m, DType::kF32);
    const std::int64_t prepared = RoundUp(m * 2 * RoundUp(2080, 256), 256) + RoundUp(4 * m, 256);
    EXPECT_LE(ChoosePlan(request, kH100)->scratch_bytes, prepared);
    EXPECT_LE(ChoosePlan(request, kA100)->scratch_bytes, prepared + (64 << 20));
  }
}

TEST(PlannerTest, AProductTakesTheMultiprocessorsThatItsSiblingLeavesIdle) {
  const Plan first = ChoosePlan(Request(Format::kQ4_K, 5120, 4096, 512), kH100).value();
  ProductRequest request = Request(Format::kQ6_K, 1024, 4096, 512);
  request.sibling = AsSibling(first, kH100);
  EXPECT_TRUE(ChoosePlan(request, kH100)->follows_sibling);
  EXPECT_LE(first.blocks + ChoosePlan(request, kH100)->blocks, kH100.multiprocessors);

  ProductRequest invariant = request;
  invariant.batch_invariant = true;
  const int splits = ChoosePlan(invariant, kH100)->splits;
  invariant.sibling.reset();
  EXPECT_EQ(ChoosePlan(invariant, kH100)->splits, splits);

  request.product.x.dtype = DType::kF32;  // It must wait for a pass of its own.
  EXPECT_FALSE(ChoosePlan(request, kH100)->follows_sibling);
}

TEST(PlannerTest, BatchInvarianceSplitsKTheSameWayForAnyRows) {
  for (const Chip& chip : {kH100, kA100}) {
    for (const int n : {64, 4096, 6144, 28672}) {
      std::set<int> splits;
      for (const int m : {1, 2, 8, 9, 64, 513, 4096}) {
        ProductRequest request = Request(Format::kQ4_K, n, 4096, m);
        request.batch_invariant = true;
        splits.insert(ChoosePlan(request, chip)->splits);
        EXPECT_NE(Chosen(request, chip).family, Family::kFewRows);
        EXPECT_EQ(Chosen(request, chip).family == Family::kInOrder, m == 1);
      }
      EXPECT_EQ(splits.size(), 1) << n;
    }
  }
}

}  // namespace
}  // namespace nybble::gpu
