#include "tools/cli/model_options.h"

#include <utility>

#include "tools/cli/open_backend.h"
#include "tools/cli/output.h"

namespace nybble::cli {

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
  NYBBLE_ASSIGN_OR_RETURN(auto backend, OpenBackend(options.backend, options.threads));
  Progress progress;
  const auto show = [&](std::int64_t done, std::int64_t total) {
    progress.Show(done, total, "loading the weights");
  };
  NYBBLE_ASSIGN_OR_RETURN(const LanguageModel loaded, model.Load(*backend, show));
  sizes.batch = options.batch;
  sizes.cache_type = options.cache == "8-bit" ? DType::kU8 : FloatType(options.cache);
  sizes.batch_invariant = options.batch_invariant;
  sizes.activations = FloatType(options.activations);
  sizes.precision = PrecisionNamed(options.precision);
  NYBBLE_ASSIGN_OR_RETURN(Engine engine, Engine::Create(loaded, sizes));
  return RunningModel{std::move(backend), loaded, std::move(engine)};
}

}  // namespace nybble::cli
