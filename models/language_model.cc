#include "models/language_model.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "models/checkpoints/adapter.h"
#include "models/checkpoints/folder.h"
#include "models/checkpoints/shard.h"
#include "models/engine/lockstep.h"
#include "models/engine/options.h"
#include "models/engine/placement.h"
#include "models/text/tokenizer_files.h"
#include "models/text/utf8_stream.h"
#include "nybble/model_file.h"
#include "nybble/registry.h"

namespace nybble {
namespace models {

namespace {

constexpr std::int64_t kUsualContext = 4096;

absl::StatusOr<Model> LoadRank(ComputeBackend& backend, Checkpoint checkpoint,
                               const LanguageModelOptions& options, const EngineOptions& engine) {
  if (options.gpu_memory < 0 || options.host_threads < 0) {
    return InvalidArgument("gpu_memory and host_threads cannot be negative");
  }
  NYBBLE_RETURN_IF_ERROR(CheckOptions(engine));
  NYBBLE_RETURN_IF_ERROR(CheckTensors(checkpoint));
  const Communicator& ranks = options.communicator;
  if (ranks.ranks() > 1) {
    NYBBLE_ASSIGN_OR_RETURN(checkpoint, ShardOf(checkpoint, ranks.rank(), ranks.ranks()));
  }
  const bool is_gpu = backend.Describe().backend != "cpu";
  std::unique_ptr<ComputeBackend> host;
  if (is_gpu && ranks.ranks() <= 1) {
    NYBBLE_ASSIGN_OR_RETURN(host, CreateBackend("cpu", {.threads = options.host_threads}));
  }
  const Model* draft = engine.draft_model ? &engine.draft_model->state()->model : nullptr;
  NYBBLE_ASSIGN_OR_RETURN(const Placement placement,
                          Place(backend, host.get(), checkpoint, is_gpu ? options.gpu_memory : 0,
                                AsUsed(engine, engine.context), draft));
  if (placement.host_bytes == 0) host.reset();
  return Load(backend, checkpoint, placement, std::move(host), options.progress);
}

absl::StatusOr<Tokenizer> ReadTokenizerOf(const ModelFile& file, std::string_view splitting_rule) {
  if (file.container() == "GGUF") return Tokenizer::Read(file.metadata(), splitting_rule);
  if (!splitting_rule.empty()) {
    return InvalidArgument(
        "a folder takes no splitting rule, since its tokenizer.json has its own");
  }
  NYBBLE_ASSIGN_OR_RETURN(const TokenizerFiles files, TokenizerFiles::Read(FolderOf(file)));
  return WithContext("tokenizer.json", Tokenizer::Read(files.metadata, files.pipeline));
}

}  // namespace

absl::StatusOr<OpenModel> OpenModel::Open(std::string_view path,
                                          const LanguageModelOptions& options) {
  NYBBLE_ASSIGN_OR_RETURN(const ModelFile file, ModelFile::Open(path));
  NYBBLE_ASSIGN_OR_RETURN(Checkpoint checkpoint, WithContext(path, ReadCheckpoint(file)));
  if (!options.lora.empty()) NYBBLE_RETURN_IF_ERROR(AddAdapter(options.lora, checkpoint));
  NYBBLE_ASSIGN_OR_RETURN(Tokenizer tokenizer,
                          WithContext(path, ReadTokenizerOf(file, options.splitting_rule)));
  return OpenModel{std::move(checkpoint), std::make_shared<Tokenizer>(std::move(tokenizer)),
                   WithContext(path, SuggestedSampling::Read(file))};
}

absl::StatusOr<LanguageModel> OpenModel::Load(ComputeBackend& backend,
                                              const LanguageModelOptions& options,
                                              EngineOptions engine) const {
  if (engine.context == 0)
    engine.context = std::min(kUsualContext, checkpoint.config.trained_context);
  absl::StatusOr<Model> loaded =
      CatchOutOfMemory([&] { return LoadRank(backend, checkpoint, options, engine); });
  NYBBLE_RETURN_IF_ERROR(AgreeOn(options.communicator, loaded.status()));
  Model& model = *loaded;
  model.ranks = options.communicator;
  return LanguageModel(std::make_shared<LanguageModel::State>(
      LanguageModel::State{MakeBackend(backend.device()), std::move(model), tokenizer, suggested}));
}

}  // namespace models

absl::StatusOr<LanguageModel> LanguageModel::Load(ComputeBackend& backend, std::string_view path,
                                                  const LanguageModelOptions& options) {
  return CatchOutOfMemory([&]() -> absl::StatusOr<LanguageModel> {
    const absl::StatusOr<models::OpenModel> open =
        CatchOutOfMemory([&] { return models::OpenModel::Open(path, options); });
    NYBBLE_RETURN_IF_ERROR(models::AgreeOn(options.communicator, open.status()));
    EngineOptions engine = {.context = options.context};
    if (options.draft_model != nullptr) engine.draft_model = *options.draft_model;
    return open->Load(backend, options, engine);
  });
}

LanguageModel::LanguageModel(std::shared_ptr<const State> state) : state_(std::move(state)) {}

const Placement& LanguageModel::placement() const { return state_->model.placement; }
std::int64_t LanguageModel::vocabulary_size() const { return state_->model.vocabulary_size(); }
std::int64_t LanguageModel::trained_context() const { return state_->model.config.trained_context; }

absl::StatusOr<Sampling> LanguageModel::SuggestSampling(const Sampling& otherwise) const {
  NYBBLE_RETURN_IF_ERROR(state_->suggested.status());
  return CatchOutOfMemory(
      [&]() -> absl::StatusOr<Sampling> { return state_->suggested->Over(otherwise); });
}

absl::StatusOr<std::vector<Token>> LanguageModel::Tokenize(std::string_view text) const {
  return CatchOutOfMemory([&] {
    const TextPiece piece = {std::string(text)};
    return Tokenize({&piece, 1});
  });
}

absl::StatusOr<std::vector<Token>> LanguageModel::Tokenize(
    std::span<const TextPiece> pieces) const {
  return CatchOutOfMemory([&] { return state_->tokenizer->EncodePrompt(pieces); });
}

absl::StatusOr<std::string> LanguageModel::Detokenize(std::span<const Token> tokens) const {
  return CatchOutOfMemory([&]() -> absl::StatusOr<std::string> {
    NYBBLE_RETURN_IF_ERROR(state_->model.CheckTokens(tokens));
    models::Utf8Stream characters;
    std::string text;
    for (const Token token : tokens) text += characters.Push(state_->tokenizer->Decode(token));
    return text + characters.Finish();
  });
}

}  // namespace nybble
