#include "tools/bench/options.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "nybble/extensions.h"
#include "nybble/testing/random_weights.h"
#include "tools/cli/model_options.h"
#include "tools/cli/output.h"

namespace nybble::bench {
namespace {

using cli::BadUsage;
using cli::kMostTokens;
using cli::Within;

constexpr std::int64_t kMostExperts = std::int64_t{1} << 16;
constexpr std::int64_t kMostRequests = std::int64_t{1} << 16;
constexpr std::int64_t kMostRepetitions = 1000;

// Keeps the first of each value.
template <typename T>
void RemoveRepeats(std::vector<T>& values) {
  std::vector<T> distinct;
  for (const T& value : values) {
    if (std::ranges::find(distinct, value) == distinct.end()) distinct.push_back(value);
  }
  values = std::move(distinct);
}

absl::StatusOr<std::vector<std::string>> ChooseKernels(const ComputeBackend& backend,
                                                       const std::vector<std::string>& names) {
  auto* control = backend.FindExtension<KernelControl>();
  const std::vector<std::string> known =
      control != nullptr ? control->KernelNames() : std::vector<std::string>();
  std::vector<std::string> kernels(names.empty() ? 1 : 0);
  for (const std::string& name : names) {
    if (name == "auto" || name == "all") {
      kernels.emplace_back();
      if (name == "all") kernels.insert(kernels.end(), known.begin(), known.end());
    } else if (control != nullptr && control->Force(name).ok()) {
      NYBBLE_RETURN_IF_ERROR(control->Force(""));
      kernels.push_back(name);
    } else {
      return BadUsage("--kernel: %s is not one of auto all %s", name, absl::StrJoin(known, " "));
    }
  }
  RemoveRepeats(kernels);
  return kernels;
}

absl::StatusOr<std::vector<Format>> ParseFormats(const std::vector<std::string>& formats) {
  if (formats.empty()) return std::vector{Format::kQ4_K};
  std::vector<Format> parsed;
  for (const std::string& name : formats) {
    if (name == "all") {
      parsed.insert(parsed.end(), AllFormats().begin(), AllFormats().end());
    } else if (const std::optional<Format> format = ParseFormat(name)) {
      parsed.push_back(*format);
    } else {
      std::string known;
      for (const Format each : AllFormats()) absl::StrAppendFormat(&known, " %s", FormatName(each));
      return BadUsage("--format: %s is not one of%s", name, known);
    }
  }
  RemoveRepeats(parsed);
  return parsed;
}

}  // namespace

std::vector<cli::Argument> Options::Arguments() {
  const std::vector<std::string> floats = {"f16", "bf16", "f32"};
  return {
      cli::ModelArgument(&model, /*required=*/false),
      cli::BackendArgument(&backend),
      cli::ThreadsArgument(&threads),
      {"--format", "Formats of random weights, or all (default: Q4_K)", &formats},
      {"--shape", "Their shapes, as NxK (default: a layer of Llama-3-8B)", &shapes},
      Within(1, kMostRows, {"--rows", "Rows of activations, as in 1,8,512", &rows}),
      Within(1, kMostExperts,
             {"--experts", "Time stacks of this many experts; the rows are then tokens", &experts}),
      {"--top", "The experts that each token takes (default: 8)", &top},
      {"--elementwise", "Time the norm, gated activations, and a product that fuses them",
       &elementwise},
      {"--activations", "Types of x and y (default: f16, or f32 on the CPU)", &activations, false,
       floats},
      cli::PrecisionArgument(&precision),
      {"--batch-invariant", "Keep a row's bits the same in every batch", &batch_invariant},
      {"--group-size", "For INT4 and INT8; 0 is one group a row", &group_size},
      {"--scale-type", "For INT4 and INT8", &scale_type, false, floats},
      {"--zeros", "For INT4 and INT8", &zeros, false, {"none", "integer", "real"}},
      {"--act-order", "For INT4 and INT8: store the columns in a random order", &act_order},
      {"--kernel", "Kernels or families to force; auto is the backend's choice; or all", &kernels},
      {"--skip",
       "What not to time beside the products",
       &skipped,
       false,
       {"read", "dense", "ggml", "all"}},
      Within(0, INT64_MAX,
             {"--milliseconds", "For each measurement (default: 20, or 300 on the CPU)",
              &milliseconds}),
      {"--quick", "Time a few products briefly", &quick},
      {"--plot", "Also draw time against rows in this SVG file", &plot},
      cli::JsonArgument(&json),
      {"--model",
       "Time a whole model: a file or folder, or llama3-8b, gemma4-31b, gpt-oss-20b or "
       "qwen3.5-35b-a3b for random "
       "weights",
       &whole_model},
      Within(0, kMostTokens,
             {"--prompt-tokens", "For --model; 0 skips the prompt (default: 512)", &prompt_tokens}),
      Within(0, kMostTokens,
             {"--generated-tokens", "For --model; 0 skips generating (default: 128)",
              &generated_tokens}),
      Within(0, kMostTokens,
             {"--depth", "For --model: tokens already in the context, as in 0,4096", &depths}),
      Within(1, kMostRequests,
             {"--sequences",
              "For --model: generate this many at once, after their prompts, as in 1,16,64",
              &sequences}),
      Within(0, kMostRequests,
             {"--waiting", "For --model: more requests that only wait while those generate",
              &waiting}),
      cli::CacheArgument(&cache),
      cli::GpuMemoryArgument(&gpu_memory),
      Within(1, kMostRepetitions, {"--repetitions", "For --model (default: 5)", &repetitions}),
      Within(1, kMostTokens,
             {"--batch", "For --model: the most tokens in one pass (default: 512)", &batch})};
}

absl::StatusOr<Plan> Options::StartPlan(const ComputeBackend& device,
                                        const std::vector<std::int64_t>& default_rows) const {
  const auto wanted = [&](std::string_view name) {
    return std::ranges::none_of(skipped, [&](auto& s) { return s == name || s == "all"; });
  };
  const bool gpu = IsGpu(device);
  // Several times the largest caches of each kind.
  const std::int64_t memory = gpu ? 1'200'000'000 : quick ? 300'000'000 : 600'000'000;
  Plan plan = {
      .rows = rows.empty() ? default_rows : rows,
      .precision = cli::PrecisionNamed(precision),
      .batch_invariant = batch_invariant,
      .time_read = wanted("read"),
      .time_dense = wanted("dense"),
      .time_ggml = wanted("ggml"),
      .memory_bytes = std::min(memory, device.Describe().memory_bytes / 8),
      .seconds = static_cast<double>(milliseconds.value_or(gpu     ? 20
                                                           : quick ? 100
                                                                   : 300)) /
                 1000,
  };
  for (const std::string& name : activations) plan.activations.push_back(cli::FloatType(name));
  if (activations.empty()) plan.activations = {gpu ? DType::kF16 : DType::kF32};
  RemoveRepeats(plan.rows);
  RemoveRepeats(plan.activations);
  NYBBLE_ASSIGN_OR_RETURN(plan.kernels, ChooseKernels(device, kernels));
  return plan;
}

absl::StatusOr<std::vector<Shape>> Options::ShapesOr(std::vector<Shape> defaults) const {
  if (shapes.empty()) return defaults;
  std::vector<Shape> parsed;
  for (const std::string& text : shapes) {
    Shape& shape = parsed.emplace_back();
    const std::vector<std::string> extents = absl::StrSplit(absl::AsciiStrToLower(text), 'x');
    if (extents.size() != 2 || !absl::SimpleAtoi(extents[0], &shape.rows) ||
        !absl::SimpleAtoi(extents[1], &shape.columns)) {
      return BadUsage("--shape: %s is not NxK, as in 4096x14336", text);
    }
  }
  return parsed;
}

absl::StatusOr<WeightsSource> Options::RandomMatrix(Format format, Shape shape) const {
  WeightsInfo info = {format, shape.rows, shape.columns, experts.value_or(1)};
  if (IsGrouped(format)) {
    info.grouping.size = group_size != 0 ? group_size : info.inputs;
    info.grouping.scale_type = cli::FloatType(scale_type);
    if (zeros != "none") info.grouping.zeros = zeros == "real" ? Zeros::kReal : Zeros::kInteger;
    if (act_order) info.reordered_columns = info.inputs;
  }
  if (const absl::Status valid = ValidateWeightsInfo(info); !valid.ok()) {
    return BadUsage("%s at %dx%d: %s", FormatName(format), shape.rows, shape.columns,
                    cli::MessageOf(valid));
  }
  // As small as real weights, so that f16 outputs stay finite.
  return testing::RandomWeights(info, {.magnitude = 0.02F});
}

absl::StatusOr<std::vector<WeightsSource>> Options::RandomMatrices(
    const std::vector<Shape>& wanted) const {
  NYBBLE_ASSIGN_OR_RETURN(const std::vector<Format> parsed, ParseFormats(formats));
  std::vector<WeightsSource> matrices;
  for (const Format format : parsed) {
    for (const Shape shape : wanted) {
      NYBBLE_ASSIGN_OR_RETURN(WeightsSource matrix, RandomMatrix(format, shape));
      matrices.push_back(std::move(matrix));
    }
  }
  return matrices;
}

absl::Status Options::CheckReported(const Report& report) const {
  if (!report.results.empty()) return absl::OkStatus();
  return Unimplemented("%s can compute none of these products", absl::StrJoin(kernels, ", "));
}

}  // namespace nybble::bench
