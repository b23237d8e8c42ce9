#include "backends/cuda/targets.h"

#include "tests/support/status_matchers.h"

namespace nybble::cuda {
namespace {

// The rules are those of "Binary Compatibility" in the CUDA C++ Programming Guide.
TEST(CudaTargets, RunOnTheChipsThatNvidiaPromises) {
  EXPECT_TRUE(RunsOn("sm_80", 89));
  EXPECT_FALSE(RunsOn("sm_86", 80));
  EXPECT_FALSE(RunsOn("sm_80", 90));
  EXPECT_TRUE(RunsOn("compute_80", 120));
  EXPECT_FALSE(RunsOn("compute_80", 75));
  EXPECT_TRUE(RunsOn("sm_90a", 90));
  EXPECT_FALSE(RunsOn("compute_100a", 103));
  EXPECT_TRUE(RunsOn("sm_100f", 103));
  EXPECT_FALSE(RunsOn("compute_100f", 120));
}

TEST(CudaTargets, NameAMissingChipAndTheOption) {
  EXPECT_OK(CheckCompiledFor(86, "sm_90a,sm_80"));
  EXPECT_THAT(CheckCompiledFor(75, "sm_80,sm_90a"),
              testing::StatusIs(absl::StatusCode::kUnavailable, "-Dnvidia_targets=sm_75"));
}

}  // namespace
}  // namespace nybble::cuda
