// The conformance suite shows that fusing changes no result. This shows that it happens.

#include <string>

#include "tests/backends/gpu/emulator/grid.h"
#include "tests/conformance/product.h"
#include "tests/conformance/sequences.h"

namespace nybble::testing::conformance {
namespace {

std::int64_t CountLaunches(Sequence& sequence) {
  const Graph graph = sequence.Capture();
  const std::int64_t before = gpu::emulator::GridsRun();
  Must(sequence.harness().stream().Replay(graph));
  return gpu::emulator::GridsRun() - before;
}

// For a chip with clusters, one without, and one that fuses nothing.
int ByChip(const Harness& harness, int hopper, int ampere, int others) {
  const std::string& name = harness.target().name;
  return name == "hopper" ? hopper : name == "ampere" ? ampere : others;
}

CONFORMANCE_TEST(Launches, OfDecoding) {
  Sequence sequence(harness);
  AddDecode({}, sequence);
  const bool has_matrices = harness.target().name != "rdna2" && harness.target().name != "cdna2";
  EXPECT_EQ(CountLaunches(sequence), ByChip(harness, 1, 2, has_matrices ? 3 : 4));
}

CONFORMANCE_TEST(Launches, OfExperts) {
  if (ByChip(harness, 1, 1, 0) == 0) GTEST_SKIP() << "this chip fuses nothing";
  Sequence sequence(harness);
  AddExperts({}, sequence);
  EXPECT_EQ(CountLaunches(sequence), ByChip(harness, 2, 3, 0));
  // The application could now launch kernels of its own between any two operations.
  harness.stream().native_handle();
  EXPECT_EQ(CountLaunches(sequence), 4);
}

CONFORMANCE_TEST(Launches, OfProjectionsInTwoFormats) {
  if (ByChip(harness, 1, 1, 0) == 0) GTEST_SKIP() << "this chip fuses nothing";
  Sequence sequence(harness);
  MultiLinear products = {.x = sequence.Floats({}, 1, 256)};
  for (const TestFormat& format : {kQ4K, TestFormat{Format::kQ6_K}}) {
    products.projections.push_back(
        {MakeWeights(harness, format.Shape(32, 256)).packed, sequence.Floats({}, 1, 32)});
  }
  sequence.Add(products);
  EXPECT_EQ(CountLaunches(sequence), 1);
}

}  // namespace
}  // namespace nybble::testing::conformance
