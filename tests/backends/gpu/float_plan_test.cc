#include "backends/gpu/float_plan.h"

#include <gtest/gtest.h>

#include <string_view>

#include "backends/gpu/float_tiles.h"
#include "backends/gpu/packed_matrix.h"

namespace nybble::gpu {
namespace {

constexpr int kMultiprocessors = 96;

ProductRequest Request(int rows, const WeightsInfo& info = {Format::kQ4_K, 14336, 4096}) {
  return {.product = {.weights = LayOut(info), .routing = {.slots = rows}}};
}

std::string_view Chosen(const ProductRequest& request) {
  const std::optional<FloatPlan> plan = ChooseFloatPlan(request, kMultiprocessors);
  return plan ? kFloatTiles[plan->tile].name : "none";
}

TEST(FloatPlanTest, TilesGrowWithTheRows) {
  EXPECT_EQ(Chosen(Request(1)), "vector/1");
  EXPECT_EQ(Chosen(Request(8)), "vector/4");
  EXPECT_EQ(Chosen(Request(512)), "tiled");
  EXPECT_EQ(ChooseFloatPlan(Request(512), kMultiprocessors).value().blocks, 512 / 64 * 14336 / 128);
}

TEST(FloatPlanTest, TallMatricesGetLongerBlocksWhateverTheRows) {
  for (const int rows : {1, 8}) {
    for (const auto& [outputs, strips] : {std::pair(2048, 1), {14336, 2}, {128256, 4}}) {
      const ProductRequest request = Request(rows, {Format::kQ4_K, outputs, 4096});
      EXPECT_EQ(ChooseFloatPlan(request, kMultiprocessors).value().block_strips, strips);
    }
  }
}

TEST(FloatPlanTest, BatchInvarianceKeepsToOneTile) {
  for (const int rows : {1, 8, 512}) {
    ProductRequest request = Request(rows);
    request.batch_invariant = true;
    EXPECT_EQ(Chosen(request), "vector/4");
    request.forced = "tiled";
    EXPECT_EQ(Chosen(request), "none");
  }
}

TEST(FloatPlanTest, LeavesShortGroupsToThePortableKernel) {
  EXPECT_EQ(Chosen(Request(1, {Format::kInt4, 64, 960, 1, {.size = 24}})), "none");
  EXPECT_EQ(Chosen(Request(1, {Format::kInt4, 64, 960, 1, {.size = 32}})), "vector/1");
}

}  // namespace
}  // namespace nybble::gpu
