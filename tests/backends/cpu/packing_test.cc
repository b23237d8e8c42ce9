// The size of packed weights, and packing on several threads.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "formats/blocks.h"
#include "nybble/registry.h"
#include "nybble/testing/random_weights.h"
#include "tests/backends/cpu/products.h"
#include "tests/support/status_matchers.h"

namespace nybble::cpu {
namespace {

using ::nybble::testing::RandomWeights;

TEST(CpuPacking, AddsLittleOrNothingToWholePanels) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu"));
  for (const Format format : AllFormats()) {
    const WeightsInfo info = InfoFor(format, 4096, 4096);
    ASSERT_OK_AND_ASSIGN(const PackedLayout layout, backend->PackedLayoutOf(info));
    // These store signs that the file derives, whole bits for an index, or a scale for each row.
    double most = 1;
    blocks::Visit(format, [&]<typename Block>(Block) {
      if (Block::kHasCodebook || Block::kHasRowScale) most = 1.08;
    });
    EXPECT_LE(layout.expert_bytes, most * info.outputs * RowBytes(info)) << FormatName(format);
  }
}

TEST(CpuPacking, RoundTripsMoreThanOneBatch) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu", {.threads = 3}));
  const WeightsInfo info = InfoFor(Format::kQ8_0, 2003, 4096);
  ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(info));
  ASSERT_OK_AND_ASSIGN(const Weights weights, backend->Pack(source));
  ASSERT_OK_AND_ASSIGN(const WeightsSource unpacked, backend->Unpack(weights));
  std::vector<std::byte> before(info.outputs * RowBytes(info));
  std::vector<std::byte> after(before.size());
  ASSERT_OK(source.ReadRows(0, before));
  ASSERT_OK(unpacked.ReadRows(0, after));
  EXPECT_TRUE(before == after);
}

}  // namespace
}  // namespace nybble::cpu
