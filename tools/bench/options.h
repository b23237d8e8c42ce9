// What the user asked `nybble bench` for, and the parts of a plan that follow from it in any mode.

#ifndef NYBBLE_TOOLS_BENCH_OPTIONS_H_
#define NYBBLE_TOOLS_BENCH_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/compute_backend.h"
#include "tools/bench/rig.h"
#include "tools/cli/command.h"

namespace nybble::bench {

inline constexpr std::int64_t kMostRows = std::int64_t{1} << 24;

// A list is empty, and an optional has no value, if the option was not given.
struct Options {
  std::vector<cli::Argument> Arguments();

  // A plan with all but its matrices. `default_rows` serve without --rows.
  absl::StatusOr<Plan> StartPlan(const ComputeBackend& device,
                                 const std::vector<std::int64_t>& default_rows) const;
  absl::StatusOr<std::vector<Shape>> ShapesOr(std::vector<Shape> defaults) const;
  absl::StatusOr<WeightsSource> RandomMatrix(Format format, Shape shape) const;
  // One for each format and shape.
  absl::StatusOr<std::vector<WeightsSource>> RandomMatrices(const std::vector<Shape>& wanted) const;

  // Fails if a forced kernel left nothing to report.
  absl::Status CheckReported(const Report& report) const;
  void Print(const Report& report) const { (json ? PrintAsJson : PrintAsTable)(report); }

  std::string model;
  std::string backend = "auto";
  std::int64_t threads = 0;
  std::vector<std::string> formats;
  std::vector<std::string> shapes;
  std::vector<std::int64_t> rows;
  std::optional<std::int64_t> experts;
  std::optional<std::int64_t> top;
  bool elementwise = false;
  std::vector<std::string> activations;
  std::string precision = "default";
  bool batch_invariant = false;
  std::int64_t group_size = 128;
  std::string scale_type = "f16";
  std::string zeros = "integer";
  bool act_order = false;
  std::vector<std::string> kernels;
  std::vector<std::string> skipped;
  std::optional<std::int64_t> milliseconds;
  bool quick = false;
  std::string plot;
  bool json = false;

  // For --model.
  std::string whole_model;
  std::optional<std::int64_t> prompt_tokens;
  std::optional<std::int64_t> generated_tokens;
  std::vector<std::int64_t> depths;
  std::vector<std::int64_t> sequences;
  std::optional<std::int64_t> waiting;
  std::string cache;
  std::string gpu_memory;
  std::optional<std::int64_t> repetitions;
  std::optional<std::int64_t> batch;
};

inline bool IsGpu(const ComputeBackend& backend) {
  return backend.Describe().backend == "cuda" || backend.Describe().backend == "hip";
}

// Each mode checks the options that are its own, measures, and prints.

// `Linear`, beside the read ceiling, the dense product and ggml.
absl::Status BenchProducts(const Options& options);
// `SortByExpert` and `GroupedLinear`, beside the read ceiling and ggml. The rows are tokens.
absl::Status BenchExperts(const Options& options);
// The norm and the gated activations beside only moving their bytes, and a product with both fused
// beside the bare one.
absl::Status BenchElementwise(const Options& options);

// A whole model, as llama-bench times it, or with --sequences as llama-batched-bench does.
absl::Status BenchWholeModel(const Options& given);

}  // namespace nybble::bench

#endif  // NYBBLE_TOOLS_BENCH_OPTIONS_H_
