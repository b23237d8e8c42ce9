#include "nybble/models.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <string>
#include <vector>

#include "bindings/c/boundary.h"
#include "nybble/c_models.h"

struct NybbleLanguageModel {
  nybble::LanguageModel value;
};
struct NybbleEngine {
  nybble::Engine value;
  nybble::LanguageModel model;
};
struct NybbleOutputList {
  explicit NybbleOutputList(std::vector<nybble::Output> given) : outputs(std::move(given)) {
    for (const nybble::Output& output : outputs) messages.emplace_back(output.status.message());
  }

  std::vector<nybble::Output> outputs;
  std::vector<std::string> messages;
};

namespace nybble::c_api {
namespace {

static_assert(sizeof(NybbleTokenValue) == sizeof(ScoredToken) &&
              offsetof(NybbleTokenValue, value) == offsetof(ScoredToken, log_probability));
static_assert(NYBBLE_FINISH_FAILED == static_cast<int>(Finish::kFailed));

template <typename Result, typename T>
absl::Status CopyIfItFits(const absl::StatusOr<Result>& result, T* to, std::size_t capacity,
                          std::size_t* size) {
  NYBBLE_RETURN_IF_ERROR(SpanOf(to, capacity, "the result").status());
  NYBBLE_RETURN_IF_ERROR(result.status());
  if (result->size() <= capacity) std::ranges::copy(*result, to);
  *size = result->size();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Token>> TokensAt(const Token* tokens, std::size_t count,
                                            std::string_view name) {
  NYBBLE_ASSIGN_OR_RETURN(const auto given, SpanOf(tokens, count, name));
  return std::vector(given.begin(), given.end());
}

absl::StatusOr<std::vector<TextPiece>> PiecesAt(const NybbleTextPiece* pieces, std::size_t count) {
  NYBBLE_ASSIGN_OR_RETURN(const auto given, SpanOf(pieces, count, "pieces"));
  std::vector<TextPiece> converted;
  for (const NybbleTextPiece& piece : given) {
    NYBBLE_ASSIGN_OR_RETURN(const auto text, SpanOf(piece.text, piece.size, "text"));
    converted.push_back({{text.begin(), text.end()}, piece.is_template != 0});
  }
  return converted;
}

absl::StatusOr<Sampling> ReadSampling(const NybbleRequest& given, Narrower& narrower) {
  Sampling sampling = {.temperature = static_cast<float>(given.temperature),
                       .top_k = narrower.To<int>(given.top_k, "top_k"),
                       .top_p = Or(given.top_p, 1),
                       .min_p = static_cast<float>(given.min_p),
                       .repeat_penalty = Or(given.repeat_penalty, 1),
                       .frequency_penalty = static_cast<float>(given.frequency_penalty),
                       .presence_penalty = static_cast<float>(given.presence_penalty)};
  if (given.has_seed != 0 || given.seed != 0) sampling.seed = given.seed;
  NYBBLE_ASSIGN_OR_RETURN(const auto biases, SpanOf(given.bias, given.bias_count, "bias"));
  for (const auto& [token, bias] : biases) sampling.bias[token] += bias;
  return sampling;
}

MaskFunction MaskOf(const NybbleRequest& given) {
  if (given.mask == nullptr) return {};
  return [mask = given.mask, context = given.mask_context](std::span<const Token> generated,
                                                           std::span<std::uint32_t> allowed) {
    const NybbleCode code =
        mask(context, generated.data(), generated.size(), allowed.data(), allowed.size());
    const bool is_known = code >= NYBBLE_OK && code <= NYBBLE_DATA_LOSS;
    return absl::Status(is_known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kUnknown,
                        "the mask function failed");
  };
}

absl::StatusOr<Request> ReadRequest(const NybbleRequest* theirs, const LanguageModel& model) {
  NYBBLE_ASSIGN_OR_RETURN(const NybbleRequest given, Read(theirs));
  if (given.text != nullptr && given.token_count != 0) {
    return InvalidArgument("the prompt is given both as text and as tokens");
  }
  Narrower narrower;
  Request request = {.stop_at_end = given.ignore_end == 0,
                     .mask = MaskOf(given),
                     .log_probabilities = given.log_probabilities != 0,
                     .likeliest = narrower.To<int>(given.likeliest, "likeliest"),
                     .logits = given.logits != 0};
  NYBBLE_ASSIGN_OR_RETURN(
      request.prompt, given.text != nullptr ? model.Tokenize(given.text)
                                            : TokensAt(given.tokens, given.token_count, "tokens"));
  NYBBLE_ASSIGN_OR_RETURN(request.forced, TokensAt(given.forced, given.forced_count, "forced"));
  NYBBLE_ASSIGN_OR_RETURN(request.sampling, ReadSampling(given, narrower));
  if (given.most_tokens != 0) request.most_tokens = given.most_tokens == -1 ? 0 : given.most_tokens;
  if (given.predict_from != 0) request.predict_from = given.predict_from;
  NYBBLE_ASSIGN_OR_RETURN(const auto stops, SpanOf(given.stop, given.stop_count, "stop"));
  for (const char* stop : stops) {
    NYBBLE_RETURN_IF_ERROR(CheckPresent({NYBBLE_REQUIRED(stop)}));
    request.stop.emplace_back(stop);
  }
  NYBBLE_RETURN_IF_ERROR(narrower.status());
  return request;
}

absl::StatusOr<EngineOptions> ReadOptions(const NybbleEngineOptions* theirs) {
  NYBBLE_ASSIGN_OR_RETURN(const NybbleEngineOptions given, Read(theirs));
  Narrower narrower;
  EngineOptions options = {.context = given.context,
                           .cache_tokens = given.cache_tokens,
                           .reuse_prefixes = given.forget_prefixes == 0,
                           .batch_invariant = given.batch_invariant != 0,
                           .activations = narrower.To<DType>(given.activations, "activations"),
                           .precision = narrower.To<Precision>(given.precision, "precision"),
                           .draft_tokens = given.draft_tokens};
  if (given.draft_model != nullptr) options.draft_model = given.draft_model->value;
  if (given.sequences != 0) options.sequences = given.sequences;
  if (given.batch != 0) options.batch = given.batch;
  if (given.cache_type != 0)
    options.cache_type = narrower.To<DType>(given.cache_type, "cache_type");
  NYBBLE_RETURN_IF_ERROR(narrower.status());
  return options;
}

absl::Status CheckIndex(std::size_t index, std::size_t count, std::string_view what) {
  if (index < count) return absl::OkStatus();
  return InvalidArgument("there is no %s %d among %d", what, index, count);
}

}  // namespace

extern "C" {

NYBBLE_API NybbleStatus* nybble_language_model_load(NybbleBackend* backend, const char* path,
                                                    const NybbleLanguageModelOptions* options,
                                                    NybbleLanguageModel** model) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(path), NYBBLE_REQUIRED(model)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const NybbleLanguageModelOptions given, Read(options));
    const LanguageModelOptions loading = {
        .splitting_rule = given.splitting_rule != nullptr ? given.splitting_rule : "",
        .lora = given.lora != nullptr ? given.lora : "",
        .gpu_memory = given.gpu_memory,
        .context = given.context,
        .draft_model = given.draft_model != nullptr ? &given.draft_model->value : nullptr};
    return NewHandle(LanguageModel::Load(*backend->value, path, loading), model);
  });
}

NYBBLE_API NybbleStatus* nybble_language_model_describe(const NybbleLanguageModel* model,
                                                        NybbleLanguageModelInfo* info) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(info)}, [&] {
    const LanguageModel& ours = model->value;
    return Write({.struct_size = 0,
                  .vocabulary_size = ours.vocabulary_size(),
                  .trained_context = ours.trained_context(),
                  .bos = ours.bos().value_or(-1),
                  .eos = ours.eos().value_or(-1)},
                 info);
  });
}

NYBBLE_API void nybble_language_model_destroy(NybbleLanguageModel* model) { delete model; }

NYBBLE_API NybbleStatus* nybble_tokenize(const NybbleLanguageModel* model,
                                         const NybbleTextPiece* pieces, size_t piece_count,
                                         NybbleToken* tokens, size_t capacity, size_t* size) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(size)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const std::vector<TextPiece> given, PiecesAt(pieces, piece_count));
    return CopyIfItFits(model->value.Tokenize(given), tokens, capacity, size);
  });
}

NYBBLE_API NybbleStatus* nybble_tokenize_exactly(const NybbleLanguageModel* model,
                                                 const NybbleTextPiece* pieces, size_t piece_count,
                                                 size_t most_tokens, NybbleToken* tokens,
                                                 size_t capacity, size_t* size) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(size)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const std::vector<TextPiece> given, PiecesAt(pieces, piece_count));
    const std::size_t most =
        most_tokens != 0 ? most_tokens : std::numeric_limits<std::size_t>::max();
    return CopyIfItFits(model->value.TokenizeExactly(given, most), tokens, capacity, size);
  });
}

NYBBLE_API NybbleStatus* nybble_detokenize(const NybbleLanguageModel* model,
                                           const NybbleToken* tokens, size_t token_count,
                                           char* text, size_t capacity, size_t* size) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(size)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto given, SpanOf(tokens, token_count, "tokens"));
    return CopyIfItFits(model->value.Detokenize(given), text, capacity, size);
  });
}

NYBBLE_API NybbleStatus* nybble_token_describe(const NybbleLanguageModel* model, NybbleToken token,
                                               NybbleTokenInfo* info) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(info)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const TokenInfo ours, model->value.Describe(token));
    return Write({0, ours.is_special ? 1 : 0, ours.is_end ? 1 : 0}, info);
  });
}

NYBBLE_API NybbleStatus* nybble_token_spelling(const NybbleLanguageModel* model, NybbleToken token,
                                               char* text, size_t capacity, size_t* size) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(size)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const TokenInfo ours, model->value.Describe(token));
    return CopyIfItFits<std::string_view>(ours.spelling, text, capacity, size);
  });
}

NYBBLE_API NybbleStatus* nybble_token_bytes(const NybbleLanguageModel* model, NybbleToken token,
                                            char* bytes, size_t capacity, size_t* size) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(size)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const TokenInfo ours, model->value.Describe(token));
    return CopyIfItFits<std::string_view>(ours.bytes, bytes, capacity, size);
  });
}

NYBBLE_API NybbleStatus* nybble_chat_template(const NybbleLanguageModel* model, const char* name,
                                              char* text, size_t capacity, size_t* size) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(size)}, [&] {
    return CopyIfItFits<std::string_view>(model->value.chat_template(name != nullptr ? name : ""),
                                          text, capacity, size);
  });
}

NYBBLE_API NybbleStatus* nybble_suggest_sampling(const NybbleLanguageModel* model,
                                                 NybbleRequest* request) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(request)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(NybbleRequest given, Read(request));
    const Sampling none = {
        .temperature = -1, .top_k = -1, .top_p = -1, .min_p = -1, .repeat_penalty = -1};
    NYBBLE_ASSIGN_OR_RETURN(const Sampling suggested, model->value.SuggestSampling(none));
    if (suggested.temperature >= 0) given.temperature = suggested.temperature;
    if (suggested.top_k >= 0) given.top_k = suggested.top_k;
    // Zero would mean 1.
    if (suggested.top_p >= 0)
      given.top_p = std::max(suggested.top_p, std::numeric_limits<float>::min());
    if (suggested.min_p >= 0) given.min_p = suggested.min_p;
    if (suggested.repeat_penalty >= 0) given.repeat_penalty = suggested.repeat_penalty;
    return Write(given, request);
  });
}

NYBBLE_API size_t nybble_output_list_size(const NybbleOutputList* list) {
  return list != nullptr ? list->outputs.size() : 0;
}

NYBBLE_API NybbleStatus* nybble_output_list_get(const NybbleOutputList* list, size_t index,
                                                NybbleOutput* output) {
  return Call({NYBBLE_REQUIRED(list), NYBBLE_REQUIRED(output)}, [&] {
    NYBBLE_RETURN_IF_ERROR(CheckIndex(index, list->outputs.size(), "output"));
    const Output& ours = list->outputs[index];
    return Write({.struct_size = 0,
                  .id = ours.id,
                  .tokens = ours.tokens.data(),
                  .token_count = ours.tokens.size(),
                  .text = ours.text.c_str(),
                  .text_size = ours.text.size(),
                  .prediction_count = ours.predictions.size(),
                  .read_tokens = ours.read_tokens,
                  .reused_tokens = ours.reused_tokens,
                  .finish = static_cast<NybbleFinish>(ours.finish),
                  .code = static_cast<NybbleCode>(ours.status.code()),
                  .message = list->messages[index].c_str(),
                  .drafted_tokens = ours.drafted_tokens,
                  .accepted_tokens = ours.accepted_tokens},
                 output);
  });
}

NYBBLE_API NybbleStatus* nybble_output_list_get_prediction(const NybbleOutputList* list,
                                                           size_t index, size_t prediction_index,
                                                           NybblePrediction* prediction) {
  return Call({NYBBLE_REQUIRED(list), NYBBLE_REQUIRED(prediction)}, [&] {
    NYBBLE_RETURN_IF_ERROR(CheckIndex(index, list->outputs.size(), "output"));
    const std::vector<Prediction>& all = list->outputs[index].predictions;
    NYBBLE_RETURN_IF_ERROR(CheckIndex(prediction_index, all.size(), "prediction"));
    const Prediction& ours = all[prediction_index];
    return Write({.struct_size = 0,
                  .position = ours.position,
                  .actual = {ours.actual.token, ours.actual.log_probability},
                  .likeliest = reinterpret_cast<const NybbleTokenValue*>(ours.likeliest.data()),
                  .likeliest_count = ours.likeliest.size(),
                  .logits = ours.logits.data(),
                  .logit_count = ours.logits.size()},
                 prediction);
  });
}

NYBBLE_API void nybble_output_list_destroy(NybbleOutputList* list) { delete list; }

NYBBLE_API NybbleStatus* nybble_engine_create(const NybbleLanguageModel* model,
                                              const NybbleEngineOptions* options,
                                              NybbleEngine** engine) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(engine)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const EngineOptions given, ReadOptions(options));
    NYBBLE_ASSIGN_OR_RETURN(Engine created, Engine::Create(model->value, given));
    *engine = new NybbleEngine{std::move(created), model->value};
    return absl::OkStatus();
  });
}

NYBBLE_API NybbleStatus* nybble_engine_describe(const NybbleEngine* engine,
                                                NybbleEngineInfo* info) {
  return Call({NYBBLE_REQUIRED(engine), NYBBLE_REQUIRED(info)}, [&] {
    const EngineUsage usage = engine->value.Usage();
    return Write({.struct_size = 0,
                  .context = engine->value.options().context,
                  .cache_tokens = engine->value.options().cache_tokens,
                  .waiting = usage.waiting,
                  .running = usage.running,
                  .held_tokens = usage.held_tokens,
                  .preemptions = usage.preemptions,
                  .is_idle = engine->value.IsIdle() ? 1 : 0,
                  .drafted_tokens = usage.drafted_tokens,
                  .accepted_tokens = usage.accepted_tokens},
                 info);
  });
}

NYBBLE_API NybbleStatus* nybble_engine_submit(NybbleEngine* engine, const NybbleRequest* request,
                                              int64_t* id) {
  return Call({NYBBLE_REQUIRED(engine), NYBBLE_REQUIRED(request), NYBBLE_REQUIRED(id)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(Request given, ReadRequest(request, engine->model));
    return Store(engine->value.Submit(std::move(given)), id);
  });
}

NYBBLE_API void nybble_engine_cancel(NybbleEngine* engine, int64_t id) {
  if (engine != nullptr) engine->value.Cancel(id);
}

NYBBLE_API NybbleStatus* nybble_engine_step(NybbleEngine* engine, NybbleOutputList** outputs) {
  return Call({NYBBLE_REQUIRED(engine), NYBBLE_REQUIRED(outputs)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(std::vector<Output> stepped, engine->value.Step());
    *outputs = new NybbleOutputList(std::move(stepped));
    return absl::OkStatus();
  });
}

NYBBLE_API NybbleStatus* nybble_engine_generate(NybbleEngine* engine, const NybbleRequest* request,
                                                NybbleOutputList** outputs) {
  return Call({NYBBLE_REQUIRED(engine), NYBBLE_REQUIRED(request), NYBBLE_REQUIRED(outputs)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(Request given, ReadRequest(request, engine->model));
    std::vector<Output> whole(1);
    NYBBLE_ASSIGN_OR_RETURN(whole.front(), engine->value.Generate(std::move(given)));
    *outputs = new NybbleOutputList(std::move(whole));
    return absl::OkStatus();
  });
}

NYBBLE_API void nybble_engine_destroy(NybbleEngine* engine) { delete engine; }

}  // extern "C"
}  // namespace nybble::c_api
