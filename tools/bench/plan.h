#ifndef NYBBLE_TOOLS_BENCH_PLAN_H_
#define NYBBLE_TOOLS_BENCH_PLAN_H_

#include <cstdint>
#include <string>
#include <vector>

#include "nybble/compute_backend.h"
#include "nybble/dtype.h"
#include "nybble/operations.h"
#include "nybble/weights_source.h"
#include "tools/bench/results.h"

namespace nybble::bench {

struct Shape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  friend bool operator==(const Shape&, const Shape&) = default;
};

// Every combination of the first four lists is timed. None is empty.
struct Plan {
  std::vector<WeightsSource> matrices = {};
  std::vector<std::int64_t> rows = {};
  std::vector<DType> activations = {};
  std::vector<std::string> kernels = {};  // To force; an empty name is the backend's own choice.

  int top = 0;  // For experts.
  Precision precision = Precision::kDefault;
  bool batch_invariant = false;
  bool time_read = true;
  bool time_dense = true;
  bool time_ggml = true;

  std::int64_t memory_bytes = 0;  // For the distinct weights of one chain.
  double seconds = 0;             // For one measurement.
};

}  // namespace nybble::bench

#endif  // NYBBLE_TOOLS_BENCH_PLAN_H_
