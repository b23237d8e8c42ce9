// A chip that is not as its policy says fails the conformance suite, unless it has been checked.

#include "backends/gpu/first_use.h"

#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "backends/gpu/gpu_device.h"
#include "nybble/extensions.h"
#include "tests/backends/gpu/emulator/chips.h"
#include "tests/conformance/product.h"

namespace nybble::gpu::emulator {
namespace {

namespace conformance = testing::conformance;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// The failures of the conformance suite's check of one product.
int CountFailures(const std::shared_ptr<Vendor>& vendor, int rows) {
  const testing::ConformanceTarget target = {};
  ::testing::TestPartResultArray failures;
  const ::testing::ScopedFakeTestPartResultReporter reporter(&failures);
  conformance::Harness harness(target, MakeBackend(MakeGpuDevice(vendor)));
  harness.Contain([&] {
    const auto weights = MakeWeights(harness, conformance::kQ4K.Shape(32, 512));
    conformance::Product(harness, weights, {.rows = rows}).Check();
  });
  return failures.size();
}

class FirstUseTest : public ::testing::TestWithParam<EmulatedChip> {};

TEST_P(FirstUseTest, ASoundChipKeepsEveryFamily) {
  EXPECT_THAT(FindFaultyFamilies(OpenChip(GetParam())).value(), IsEmpty());
}

TEST_P(FirstUseTest, OneWrongLaneCostsSpeedAndNotResults) {
  const bool has_matrices = GetParam().unit.multiplies_matrices;
  const std::vector<int> all_rows = has_matrices ? std::vector{1, 8, 20} : std::vector{1};
  const std::shared_ptr<Vendor> vendor = OpenChip(GetParam(), {.has_wrong_lane = true});
  for (const int rows : all_rows) EXPECT_GT(CountFailures(vendor, rows), 0) << rows;

  vendor->set_withdrawn(FindFaultyFamilies(vendor).value());
  for (const int rows : all_rows) EXPECT_EQ(CountFailures(vendor, rows), 0) << rows;
  EXPECT_EQ(vendor->attention_kernels().tensor[0].halves.prompt, nullptr);

  const auto backend = MakeBackend(MakeGpuDevice(vendor));
  const auto* control = backend->FindExtension<KernelControl>();
  EXPECT_THAT(control->KernelNames(), ElementsAre("vector/1", "vector/4", "tiled", "portable"));
  std::vector<std::string> expected = {"few-rows"};
  if (has_matrices) expected.emplace_back("many-rows");
  if (GetParam().unit.copies_ahead) expected.emplace_back("in-order");
  if (AttendsWithMatrices(GetParam().unit, 64)) expected.emplace_back("attention");
  EXPECT_THAT(control->WithdrawnFamilies(), ::testing::UnorderedElementsAreArray(expected));
}

INSTANTIATE_TEST_SUITE_P(Chips, FirstUseTest, ::testing::ValuesIn(kChips),
                         [](const auto& chip) { return std::string(chip.param.name); });

TEST(FirstUse, FindsAChipThatFlushesSubnormalsUnannounced) {
  const auto vendor = OpenChip(kChips.back(), {.flushes_subnormals = true});
  EXPECT_THAT(FindFaultyFamilies(vendor).value(), ElementsAre("attention", "many-rows"));
}

TEST(FirstUse, TheEmulatorRefusesRdna3InputsWhoseHalvesDiffer) {
  const auto* rdna3 = std::ranges::find(kChips, "rdna3", &EmulatedChip::name);
  const testing::ConformanceTarget target = {};
  conformance::Harness harness(
      target, MakeBackend(MakeGpuDevice(OpenChip(*rdna3, {.has_wrong_lane = true}))));
  const auto weights = MakeWeights(harness, conformance::kQ4K.Shape(32, 512));
  const conformance::Product product(harness, weights, {.rows = 20});
  EXPECT_THAT(harness.stream().Run(product.operation()).ToString(), ::testing::HasSubstr("halves"));
}

}  // namespace
}  // namespace nybble::gpu::emulator
