#include "tools/cli/model_options.h"

#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/text.h"
#include "tools/cli/open_backend.h"
#include "tools/cli/output.h"

namespace nybble::cli {
namespace {

// A bare number is refused, since "8" could mean bytes or gibibytes.
absl::StatusOr<std::int64_t> ParseGpuMemory(const std::string& text) {
  if (text.empty()) return 0;
  const std::string lowered = absl::AsciiStrToLower(text);
  for (const auto& [unit, bytes] : {std::pair<std::string_view, double>("gib", 0x1p30),
                                    {"gb", 1e9},
                                    {"g", 0x1p30},
                                    {"mib", 0x1p20},
                                    {"mb", 1e6},
                                    {"m", 0x1p20},
                                    {"kib", 0x1p10},
                                    {"kb", 1e3},
                                    {"k", 0x1p10}}) {
    double count = 0;
    if (lowered.ends_with(unit) &&
        absl::SimpleAtod(lowered.substr(0, lowered.size() - unit.size()), &count) &&
        count * bytes >= 1 && count * bytes < 0x1p60) {
      return static_cast<std::int64_t>(count * bytes);
    }
  }
  return BadUsage("--gpu-memory: %s is not a size such as 8GiB or 500MB", Quoted(text));
}

void RemarkOnPlacement(const Placement& placement, std::int64_t layers) {
  if (placement.host_bytes == 0) return;
  std::string parts = "the embeddings";
  if (placement.host_expert_layers != 0) {
    absl::StrAppendFormat(&parts, ", the experts of %d of %d layers", placement.host_expert_layers,
                          layers);
  }
  if (placement.host_layers != 0)
    absl::StrAppendFormat(&parts, ", %d of %d layers whole", placement.host_layers, layers);
  Remark(absl::StrFormat("%s of weights are on the GPU, and %s on the CPU: %s",
                         HumanBytes(placement.device_bytes), HumanBytes(placement.host_bytes),
                         parts));
}

}  // namespace

void ModelOptions::AddArguments(std::vector<Argument>& arguments) {
  arguments.insert(
      arguments.end(),
      {BackendArgument(&backend),
       ThreadsArgument(&threads),
       PrecisionArgument(&precision),
       {.name = "--activations",
        .help = "The type of the values between products; f16 may overflow",
        .target = &activations,
        .choices = {"f32", "f16", "bf16"}},
       CacheArgument(&cache),
       GpuMemoryArgument(&gpu_memory),
       Within(1, kMostTokens, {"--batch", "The most tokens in one pass", &batch}),
       {"--batch-invariant", "Keep the logits' bits the same for any --batch", &batch_invariant}});
}

absl::StatusOr<models::OpenModel> OpenModel(const std::string& path,
                                            const LanguageModelOptions& options) {
  absl::StatusOr<models::OpenModel> model = models::OpenModel::Open(path, options);
  if (!absl::IsFailedPrecondition(model.status())) return model;
  return FailedPrecondition("%s, and give it as --splitting-rule", model.status().message());
}

void RemarkOnContext(const models::OpenModel& model, std::int64_t context) {
  const std::int64_t trained = model.checkpoint.config.trained_context;
  if (context <= trained) return;
  Remark(
      absl::StrFormat("--context is %d, but the model was trained on %d tokens, and may make no "
                      "sense beyond them",
                      context, trained));
}

absl::StatusOr<RunningModel> RunningModel::Start(const models::OpenModel& model,
                                                 const ModelOptions& options, EngineOptions sizes) {
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t gpu_memory, ParseGpuMemory(options.gpu_memory));
  NYBBLE_ASSIGN_OR_RETURN(auto backend, OpenBackend(options.backend, options.threads));
  Progress progress;
  const auto show = [&](std::int64_t done, std::int64_t total) {
    progress.Show(done, total, "loading the weights");
  };
  sizes.batch = options.batch;
  sizes.cache_type = options.cache == "8-bit" ? DType::kU8 : FloatType(options.cache);
  sizes.batch_invariant = options.batch_invariant;
  sizes.activations = FloatType(options.activations);
  sizes.precision = PrecisionNamed(options.precision);
  sizes.draft_tokens = options.draft_tokens;
  // It comes first, so that the model is placed in the memory that it leaves.
  if (options.draft_model) {
    NYBBLE_ASSIGN_OR_RETURN(
        sizes.draft_model,
        WithContext("--draft-model",
                    options.draft_model->Load(
                        *backend, {.host_threads = static_cast<int>(options.threads)}, sizes)));
  }
  const LanguageModelOptions loading = {.progress = show,
                                        .gpu_memory = gpu_memory,
                                        .host_threads = static_cast<int>(options.threads)};
  NYBBLE_ASSIGN_OR_RETURN(const LanguageModel loaded, model.Load(*backend, loading, sizes));
  progress.Erase();
  RemarkOnPlacement(loaded.placement(), std::ssize(model.checkpoint.config.layers));
  NYBBLE_ASSIGN_OR_RETURN(Engine engine, Engine::Create(loaded, sizes));
  return RunningModel{std::move(backend), loaded, std::move(engine)};
}

}  // namespace nybble::cli
