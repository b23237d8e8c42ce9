#ifndef NYBBLE_TOOLS_BENCH_BENCHMARK_H_
#define NYBBLE_TOOLS_BENCH_BENCHMARK_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/compute_backend.h"
#include "nybble/dtype.h"
#include "nybble/operations.h"
#include "nybble/weights_source.h"
#include "tools/bench/results.h"

namespace nybble::bench {

struct Shape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

// Every combination of the first four lists is timed. None is empty.
struct Plan {
  std::vector<WeightsSource> matrices = {};
  std::vector<std::int64_t> rows = {};
  std::vector<DType> activations = {};
  std::vector<std::string> kernels = {};  // To force; an empty name is the backend's own choice.

  int top = 0;  // For `TimeExperts`.
  // For `TimeElementwise`.
  std::vector<Shape> norm_shapes = {};
  std::vector<Shape> activation_shapes = {};

  Precision precision = Precision::kDefault;
  bool batch_invariant = false;
  bool time_read = true;
  bool time_dense = true;
  bool time_ggml = true;

  std::int64_t memory_bytes = 0;  // For the distinct weights of one chain.
  double seconds = 0;             // For one measurement.
};

// Each shows progress on a terminal. The first two leave out the products that a forced kernel
// cannot compute.

// `Linear`, beside the read ceiling, the dense product and ggml.
absl::StatusOr<Report> TimeProducts(ComputeBackend& backend, const Plan& plan);
// `SortByExpert` and `GroupedLinear`, beside the read ceiling and ggml. The matrices are stacks of
// one size, and the rows are tokens.
absl::StatusOr<Report> TimeExperts(ComputeBackend& backend, const Plan& plan);
// The norm and the gated activations beside only moving their bytes, and a product with both fused
// beside the bare one. The matrices come in pairs: gate and up together, and then one of them.
absl::StatusOr<Report> TimeElementwise(ComputeBackend& backend, const Plan& plan);

}  // namespace nybble::bench

#endif  // NYBBLE_TOOLS_BENCH_BENCHMARK_H_
