// `nybble bench`: turns its arguments into a plan.

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "nybble/extensions.h"
#include "nybble/model_file.h"
#include "nybble/testing/random_weights.h"
#include "tools/bench/benchmark.h"
#include "tools/bench/whole_model.h"
#include "tools/cli/command.h"
#include "tools/cli/open_backend.h"
#include "tools/cli/output.h"

namespace nybble::cli {
namespace {

// Llama-3-8B's four products: q, k and v; the attention's output; gate and up; down.
constexpr std::array kLayerShapes = {"6144x4096", "4096x4096", "28672x4096", "4096x14336"};
constexpr const char* kGateAndUpShape = kLayerShapes[2];
// Gate and up, and then down, of a model with many small experts.
constexpr auto kExpertMatrices =
    std::to_array<std::pair<Format, const char*>>({{Format::kQ4_K, "1280x2560"},
                                                   {Format::kQ5_K, "1280x2560"},
                                                   {Format::kQ5_1, "2560x640"},
                                                   {Format::kQ8_0, "2560x640"}});
constexpr auto kNormShapes =
    std::to_array<bench::Shape>({{512, 4096}, {2048, 4096}, {4096, 5120}, {8192, 2048}});
constexpr auto kActivationShapes =
    std::to_array<bench::Shape>({{512, 8192}, {2048, 8192}, {4096, 4096}});
constexpr std::int64_t kMostExperts = std::int64_t{1} << 16;
constexpr std::int64_t kDefaultTop = 8;
constexpr std::int64_t kMostRows = std::int64_t{1} << 24;

absl::StatusOr<bench::Shape> ParseShape(const std::string& text) {
  bench::Shape shape;
  const std::vector<std::string> extents = absl::StrSplit(absl::AsciiStrToLower(text), 'x');
  if (extents.size() == 2 && absl::SimpleAtoi(extents[0], &shape.rows) &&
      absl::SimpleAtoi(extents[1], &shape.columns)) {
    return shape;
  }
  return BadUsage("--shape: %s is not NxK, as in 4096x14336", text);
}

// Keeps the first of each value.
template <typename T>
void RemoveRepeats(std::vector<T>& values) {
  std::vector<T> distinct;
  for (const T& value : values) {
    if (std::ranges::find(distinct, value) == distinct.end()) distinct.push_back(value);
  }
  values = std::move(distinct);
}

// One matrix of each format and shape that the model has. A stack stands for one of its experts.
absl::StatusOr<std::vector<WeightsSource>> SourcesOfModel(const ModelFile& model) {
  std::vector<WeightsSource> matrices;
  for (const TensorInfo& tensor : model.tensors()) {
    if (!tensor.format || tensor.shape.size() < 2 || tensor.bytes == 0) continue;
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource stack, model.Source(tensor.name));
    WeightsInfo info = stack.info();
    info.experts = 1;
    if (std::ranges::find(matrices, info, &WeightsSource::info) != matrices.end()) continue;
    const auto read = [stack](std::int64_t row, std::span<std::byte> bytes) {
      return stack.ReadRows(row, bytes);
    };
    const std::span<const std::int32_t> order = stack.input_order();
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource matrix,
                            WeightsSource::FromReader(info, read, {order.begin(), order.end()}));
    matrices.push_back(matrix.Named(tensor.name));
  }
  if (matrices.empty())
    return NotFound("%s has no matrix that Nybble can read", model.files().front());
  return matrices;
}

class BenchCommand final : public Command {
 public:
  Usage Describe() override {
    const std::vector<std::string> floats = {"f16", "bf16", "f32"};
    Usage usage = {
        "bench",
        "Time products beside the machine's ceilings and ggml, or a whole model",
        {ModelArgument(&model_, /*required=*/false),
         BackendArgument(&backend_),
         ThreadsArgument(&threads_),
         {"--format", "Formats of random weights, or all (default: Q4_K)", &formats_},
         {"--shape", "Their shapes, as NxK (default: a layer of Llama-3-8B)", &shapes_},
         {"--rows", "Rows of activations, as in 1,8,512", &rows_},
         {"--experts", "Time stacks of this many experts; the rows are then tokens", &experts_},
         {"--top", "The experts that each token takes (default: 8)", &top_},
         {"--elementwise", "Time the norm, gated activations, and a product that fuses them",
          &elementwise_},
         {"--activations", "Types of x and y (default: f16, or f32 on the CPU)", &activations_,
          false, floats},
         PrecisionArgument(&precision_),
         {"--batch-invariant", "Keep a row's bits the same in every batch", &batch_invariant_},
         {"--group-size", "For INT4 and INT8; 0 is one group a row", &group_size_},
         {"--scale-type", "For INT4 and INT8", &scale_type_, false, floats},
         {"--zeros", "For INT4 and INT8", &zeros_, false, {"none", "integer", "real"}},
         {"--act-order", "For INT4 and INT8: store the columns in a random order", &act_order_},
         {"--kernel", "Kernels or families to force; auto is the backend's choice; or all",
          &kernels_},
         {"--skip",
          "What not to time beside the products",
          &skipped_,
          false,
          {"read", "dense", "ggml", "all"}},
         {"--milliseconds", "For each measurement (default: 20, or 300 on the CPU)",
          &milliseconds_},
         {"--quick", "Time a few products briefly", &quick_},
         {"--plot", "Also draw time against rows in this SVG file", &plot_},
         JsonArgument(&json_)}};
    whole_model_.AddArguments(usage.arguments);
    return usage;
  }

  absl::Status Run() override {
    NYBBLE_RETURN_IF_ERROR(whole_model_.CheckArguments());
    if (whole_model_.is_chosen()) return TimeWholeModel();
    NYBBLE_RETURN_IF_ERROR(CheckArguments());
    if (!model_.empty()) {
      NYBBLE_ASSIGN_OR_RETURN(file_, ModelFile::Open(model_));
    }
    std::optional<OutputFile> plot;
    if (!plot_.empty()) {
      NYBBLE_ASSIGN_OR_RETURN(plot, PrepareOutput(plot_, file_ ? &*file_ : nullptr));
    }
    NYBBLE_ASSIGN_OR_RETURN(const auto backend, OpenBackend(backend_, threads_));
    ApplyDefaults(backend->Describe());
    NYBBLE_ASSIGN_OR_RETURN(const bench::Plan plan, MakePlan(*backend));
    const auto time = elementwise_ ? bench::TimeElementwise
                      : experts_   ? bench::TimeExperts
                                   : bench::TimeProducts;
    NYBBLE_ASSIGN_OR_RETURN(bench::Report report,
                            CatchOutOfMemory([&] { return time(*backend, plan); }));
    if (report.results.empty() && !elementwise_) {
      return Unimplemented("%s can compute none of these products", absl::StrJoin(kernels_, ", "));
    }
    if (model_.empty() && std::ranges::equal(shapes_, kLayerShapes)) {
      report.layer = bench::SumOverShapes(report.results, kLayerShapes.size());
    }
    // A picture on standard output has that to itself.
    if (!plot || !plot->is_standard_output())
      (json_ ? bench::PrintAsJson : bench::PrintAsTable)(report);
    return plot ? plot->Write(bench::Plot(report)) : absl::OkStatus();
  }

 private:
  static bool IsGpu(const DeviceDescription& device) {
    return device.backend == "cuda" || device.backend == "hip";
  }

  absl::Status TimeWholeModel() const {
    if (!model_.empty() || !formats_.empty() || !shapes_.empty() || !rows_.empty() || experts_ ||
        top_ || elementwise_ || batch_invariant_ || act_order_ || !kernels_.empty() ||
        !skipped_.empty() || milliseconds_ || !plot_.empty()) {
      return BadUsage("--model cannot go with MODEL or the options for single products");
    }
    if (activations_.size() > 1) return BadUsage("--model takes one type of --activations");
    ModelOptions options = {.backend = backend_, .threads = threads_, .precision = precision_};
    if (!activations_.empty()) options.activations = activations_.front();
    return whole_model_.Run(options, quick_, json_);
  }

  std::int64_t top() const { return top_.value_or(std::min(kDefaultTop, experts_.value_or(0))); }

  absl::Status CheckMode() const {
    if (top_ && !experts_) return BadUsage("--top needs --experts");
    if (experts_ && elementwise_) return BadUsage("--experts cannot go with --elementwise");
    if ((experts_ || elementwise_) && !(model_.empty() && plot_.empty())) {
      return BadUsage("--experts and --elementwise cannot go with a model or --plot");
    }
    if (elementwise_ && !kernels_.empty()) return BadUsage("--elementwise cannot go with --kernel");
    if (!experts_) return absl::OkStatus();
    NYBBLE_RETURN_IF_ERROR(CheckRange("--experts", *experts_, 1, kMostExperts));
    NYBBLE_RETURN_IF_ERROR(CheckRange("--top", top(), 1, *experts_));
    for (const std::int64_t tokens : rows_) {
      if (tokens * top() <= kMostRows) continue;
      return BadUsage("--rows: %d tokens of %d experts are over %d slots", tokens, top(),
                      kMostRows);
    }
    return absl::OkStatus();
  }

  absl::Status CheckArguments() const {
    if (!model_.empty() && !(formats_.empty() && shapes_.empty())) {
      return BadUsage("--format and --shape describe random weights, and cannot go with a model");
    }
    for (const std::int64_t m : rows_) {
      NYBBLE_RETURN_IF_ERROR(CheckRange("--rows", m, 1, kMostRows));
    }
    NYBBLE_RETURN_IF_ERROR(CheckMode());
    NYBBLE_RETURN_IF_ERROR(CheckRange("--threads", threads_, 0, kMostThreads));
    if (milliseconds_ && *milliseconds_ < 0) {
      return BadUsage("--milliseconds: %d is negative", *milliseconds_);
    }
    return absl::OkStatus();
  }

  void ApplyDefaults(const DeviceDescription& device) {
    using Rows = std::vector<std::int64_t>;
    const bool gpu = IsGpu(device);
    if (rows_.empty() && experts_) rows_ = quick_ ? Rows{1, 16} : Rows{1, 16, 512, 2048};
    if (rows_.empty() && elementwise_) rows_ = {1};
    // These two modes have their own default matrices.
    if (experts_ && shapes_.empty() && !formats_.empty()) shapes_ = {kExpertMatrices[0].second};
    if (formats_.empty()) formats_ = {"Q4_K"};
    if (!experts_ && !elementwise_) {
      if (shapes_.empty() && quick_ && !gpu) shapes_ = {"4096x4096"};
      if (shapes_.empty()) shapes_.assign(kLayerShapes.begin(), kLayerShapes.end());
    }
    if (rows_.empty() && !gpu) rows_ = quick_ ? Rows{1, 8, 64} : Rows{1, 8, 128};
    if (rows_.empty()) rows_ = quick_ ? Rows{1, 8, 512} : Rows{1, 8, 16, 32, 64, 128, 512, 2048};
    if (activations_.empty()) activations_ = {gpu ? "f16" : "f32"};
    if (kernels_.empty()) kernels_ = {"auto"};
    if (!milliseconds_) milliseconds_ = gpu ? 20 : quick_ ? 100 : 300;
  }

  absl::StatusOr<std::vector<Format>> ParseFormats() const {
    std::vector<Format> formats;
    for (const std::string& name : formats_) {
      if (name == "all") {
        formats.insert(formats.end(), AllFormats().begin(), AllFormats().end());
      } else if (const std::optional<Format> format = ParseFormat(name)) {
        formats.push_back(*format);
      } else {
        std::string known;
        for (const Format each : AllFormats())
          absl::StrAppendFormat(&known, " %s", FormatName(each));
        return BadUsage("--format: %s is not one of%s", name, known);
      }
    }
    RemoveRepeats(formats);
    return formats;
  }

  absl::StatusOr<WeightsSource> RandomMatrix(Format format, bench::Shape shape) const {
    WeightsInfo info = {format, shape.rows, shape.columns, experts_.value_or(1)};
    if (IsGrouped(format)) {
      info.grouping.size = group_size_ != 0 ? group_size_ : info.inputs;
      info.grouping.scale_type = FloatType(scale_type_);
      if (zeros_ != "none") info.grouping.zeros = zeros_ == "real" ? Zeros::kReal : Zeros::kInteger;
      if (act_order_) info.reordered_columns = info.inputs;
    }
    if (const absl::Status valid = ValidateWeightsInfo(info); !valid.ok()) {
      return BadUsage("%s at %dx%d: %s", FormatName(format), shape.rows, shape.columns,
                      MessageOf(valid));
    }
    // As small as real weights, so that f16 outputs stay finite.
    return testing::RandomWeights(info, {.magnitude = 0.02F});
  }

  absl::StatusOr<std::vector<WeightsSource>> Matrices() const {
    if (!model_.empty()) return SourcesOfModel(*file_);
    NYBBLE_ASSIGN_OR_RETURN(const std::vector<Format> formats, ParseFormats());
    std::vector<std::pair<Format, std::string>> wanted;
    for (const Format format : formats) {
      for (const std::string& shape : shapes_) wanted.emplace_back(format, shape);
      if (elementwise_ && shapes_.empty()) wanted.emplace_back(format, kGateAndUpShape);
    }
    if (wanted.empty()) wanted.assign(kExpertMatrices.begin(), kExpertMatrices.end());
    std::vector<WeightsSource> matrices;
    for (const auto& [format, text] : wanted) {
      NYBBLE_ASSIGN_OR_RETURN(const bench::Shape shape, ParseShape(text));
      NYBBLE_ASSIGN_OR_RETURN(const WeightsSource matrix, RandomMatrix(format, shape));
      matrices.push_back(matrix);
      if (!elementwise_) continue;
      if (shape.rows % 2 != 0) return BadUsage("--shape: %s has no halves for gate and up", text);
      NYBBLE_ASSIGN_OR_RETURN(const WeightsSource half,
                              RandomMatrix(format, {shape.rows / 2, shape.columns}));
      matrices.push_back(half);
    }
    return matrices;
  }

  absl::Status AddTensorShapes(bench::Plan& plan) const {
    for (const std::string& text : shapes_) {
      NYBBLE_ASSIGN_OR_RETURN(const bench::Shape shape, ParseShape(text));
      plan.norm_shapes.push_back(shape);
      plan.activation_shapes.push_back(shape);
    }
    if (!shapes_.empty()) return absl::OkStatus();
    plan.norm_shapes.assign(kNormShapes.begin(), kNormShapes.end());
    plan.activation_shapes.assign(kActivationShapes.begin(), kActivationShapes.end());
    if (quick_) {
      plan.norm_shapes.resize(1);
      plan.activation_shapes.resize(1);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> Kernels(const ComputeBackend& backend) const {
    auto* control = backend.FindExtension<KernelControl>();
    const std::vector<std::string> known =
        control != nullptr ? control->KernelNames() : std::vector<std::string>();
    std::vector<std::string> kernels;
    for (const std::string& name : kernels_) {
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

  absl::StatusOr<bench::Plan> MakePlan(const ComputeBackend& backend) const {
    const auto wanted = [&](std::string_view name) {
      return std::ranges::none_of(skipped_, [&](auto& s) { return s == name || s == "all"; });
    };
    // Several times the largest caches of each kind.
    const DeviceDescription& device = backend.Describe();
    const std::int64_t memory = IsGpu(device) ? 1'200'000'000 : quick_ ? 300'000'000 : 600'000'000;
    bench::Plan plan = {
        .rows = rows_,
        .top = static_cast<int>(top()),
        .precision = PrecisionNamed(precision_),
        .batch_invariant = batch_invariant_,
        .time_read = wanted("read"),
        .time_dense = wanted("dense"),
        .time_ggml = wanted("ggml") && !elementwise_,
        .memory_bytes = std::min(memory, device.memory_bytes / 8),
        .seconds = static_cast<double>(milliseconds_.value_or(0)) / 1000,
    };
    for (const std::string& name : activations_) plan.activations.push_back(FloatType(name));
    RemoveRepeats(plan.rows);
    RemoveRepeats(plan.activations);
    NYBBLE_ASSIGN_OR_RETURN(plan.kernels, Kernels(backend));
    NYBBLE_ASSIGN_OR_RETURN(plan.matrices, Matrices());
    if (elementwise_) NYBBLE_RETURN_IF_ERROR(AddTensorShapes(plan));
    return plan;
  }

  std::string model_;
  std::string backend_ = "auto";
  std::int64_t threads_ = 0;
  std::vector<std::string> formats_;
  std::vector<std::string> shapes_;
  std::vector<std::int64_t> rows_;
  std::optional<std::int64_t> experts_;
  std::optional<std::int64_t> top_;
  bool elementwise_ = false;
  std::vector<std::string> activations_;
  std::string precision_ = "default";
  bool batch_invariant_ = false;
  std::int64_t group_size_ = 128;
  std::string scale_type_ = "f16";
  std::string zeros_ = "integer";
  bool act_order_ = false;
  std::vector<std::string> kernels_;
  std::vector<std::string> skipped_;
  std::optional<std::int64_t> milliseconds_;
  bool quick_ = false;
  std::optional<ModelFile> file_;
  std::string plot_;
  bool json_ = false;
  bench::WholeModel whole_model_;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace nybble::cli
