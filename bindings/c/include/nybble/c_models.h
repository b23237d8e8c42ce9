// Whole language models for C, in libnybble-models. The rules at the top of <nybble/c_api.h> hold
// here too, and <nybble/models.h> and <nybble/request.h> say what each field means.

#ifndef NYBBLE_C_MODELS_H_
#define NYBBLE_C_MODELS_H_

#include "nybble/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

// Models ------------------------------------------------------------------------------------------

typedef struct NybbleLanguageModel NybbleLanguageModel;
typedef int32_t NybbleToken;

typedef struct NybbleLanguageModelOptions {
  size_t struct_size;
  const char* splitting_rule;
  const char* lora;
  int64_t gpu_memory;
  int64_t context;
  const NybbleLanguageModel* draft_model;
} NybbleLanguageModelOptions;

typedef struct NybbleLanguageModelInfo {
  size_t struct_size;
  int64_t vocabulary_size;
  int64_t trained_context;
  int64_t bos;  // These two are -1 if the file names none.
  int64_t eos;
} NybbleLanguageModelInfo;

typedef struct NybbleTokenInfo {
  size_t struct_size;
  NybbleBool is_special;
  NybbleBool is_end;
} NybbleTokenInfo;

// It is an element of an array, and never grows.
typedef struct NybbleTextPiece {
  const char* text;
  size_t size;
  NybbleBool is_template;
} NybbleTextPiece;

NYBBLE_API NybbleStatus* nybble_language_model_load(NybbleBackend* backend, const char* path,
                                                    const NybbleLanguageModelOptions* options,
                                                    NybbleLanguageModel** model);
NYBBLE_API NybbleStatus* nybble_language_model_describe(const NybbleLanguageModel* model,
                                                        NybbleLanguageModelInfo* info);
NYBBLE_API void nybble_language_model_destroy(NybbleLanguageModel* model);

NYBBLE_API NybbleStatus* nybble_token_describe(const NybbleLanguageModel* model, NybbleToken token,
                                               NybbleTokenInfo* info);

// These give the whole result's size, and write the result only if it fits the capacity. Text
// gets no terminating zero.
NYBBLE_API NybbleStatus* nybble_tokenize(const NybbleLanguageModel* model,
                                         const NybbleTextPiece* pieces, size_t piece_count,
                                         NybbleToken* tokens, size_t capacity, size_t* size);
// Adds no token at either end. It stops once it has `most_tokens`, where zero means no limit.
NYBBLE_API NybbleStatus* nybble_tokenize_exactly(const NybbleLanguageModel* model,
                                                 const NybbleTextPiece* pieces, size_t piece_count,
                                                 size_t most_tokens, NybbleToken* tokens,
                                                 size_t capacity, size_t* size);
NYBBLE_API NybbleStatus* nybble_detokenize(const NybbleLanguageModel* model,
                                           const NybbleToken* tokens, size_t token_count,
                                           char* text, size_t capacity, size_t* size);
NYBBLE_API NybbleStatus* nybble_token_spelling(const NybbleLanguageModel* model, NybbleToken token,
                                               char* text, size_t capacity, size_t* size);
NYBBLE_API NybbleStatus* nybble_token_bytes(const NybbleLanguageModel* model, NybbleToken token,
                                            char* bytes, size_t capacity, size_t* size);
// A null name means the usual template. The size is zero if there is none.
NYBBLE_API NybbleStatus* nybble_chat_template(const NybbleLanguageModel* model, const char* name,
                                              char* text, size_t capacity, size_t* size);

// Requests ----------------------------------------------------------------------------------------

// A token's bias or its log probability. It is an element of an array, and never grows.
typedef struct NybbleTokenValue {
  NybbleToken token;
  float value;
} NybbleTokenValue;

typedef struct NybbleRequest {
  size_t struct_size;
  // The prompt: plain text, or else tokens.
  const char* text;
  const NybbleToken* tokens;
  size_t token_count;
  int64_t most_tokens;  // Zero means no limit, and -1 that it only reads the prompt.

  double temperature;
  int64_t top_k;
  double top_p;  // Zero means 1.
  double min_p;
  NybbleBool has_seed;  // It is needed only for a seed of zero.
  uint64_t seed;
  double repeat_penalty;  // Zero means 1.
  double frequency_penalty;
  double presence_penalty;
  const NybbleTokenValue* bias;
  size_t bias_count;

  const char* const* stop;
  size_t stop_count;
  NybbleBool ignore_end;
  // Any code but NYBBLE_OK ends the request with that code. `mask_context` must outlive the
  // request.
  NybbleCode (*mask)(void* mask_context, const NybbleToken* generated, size_t generated_count,
                     uint32_t* allowed, size_t allowed_words);
  void* mask_context;
  const NybbleToken* forced;
  size_t forced_count;

  NybbleBool log_probabilities;
  int64_t likeliest;
  NybbleBool logits;
  int64_t predict_from;
} NybbleRequest;

// Sets those of the request's fields for sampling that the model's files suggest.
NYBBLE_API NybbleStatus* nybble_suggest_sampling(const NybbleLanguageModel* model,
                                                 NybbleRequest* request);

typedef int64_t NybbleFinish;
enum {
  NYBBLE_FINISH_NOT_YET = 0,
  NYBBLE_FINISH_END = 1,
  NYBBLE_FINISH_STOP = 2,
  NYBBLE_FINISH_LENGTH = 3,
  NYBBLE_FINISH_CONTEXT = 4,
  NYBBLE_FINISH_CANCELLED = 5,
  NYBBLE_FINISH_FAILED = 6,
};

// These two point into their list.
typedef struct NybbleOutput {
  size_t struct_size;
  int64_t id;
  const NybbleToken* tokens;
  size_t token_count;
  const char* text;  // It ends with a zero, but may hold others.
  size_t text_size;
  size_t prediction_count;
  int64_t read_tokens;
  int64_t reused_tokens;
  NybbleFinish finish;
  NybbleCode code;
  const char* message;
  int64_t drafted_tokens;
  int64_t accepted_tokens;
} NybbleOutput;

typedef struct NybblePrediction {
  size_t struct_size;
  int64_t position;
  NybbleTokenValue actual;
  const NybbleTokenValue* likeliest;
  size_t likeliest_count;
  const float* logits;
  size_t logit_count;
} NybblePrediction;

typedef struct NybbleOutputList NybbleOutputList;

NYBBLE_API size_t nybble_output_list_size(const NybbleOutputList* list);
NYBBLE_API NybbleStatus* nybble_output_list_get(const NybbleOutputList* list, size_t index,
                                                NybbleOutput* output);
NYBBLE_API NybbleStatus* nybble_output_list_get_prediction(const NybbleOutputList* list,
                                                           size_t index, size_t prediction_index,
                                                           NybblePrediction* prediction);
NYBBLE_API void nybble_output_list_destroy(NybbleOutputList* list);

// Engines -----------------------------------------------------------------------------------------

typedef struct NybbleEngine NybbleEngine;

typedef struct NybbleEngineOptions {
  size_t struct_size;
  int64_t context;
  int64_t sequences;  // Zero means 64.
  int64_t batch;      // Zero means 512.
  int64_t cache_tokens;
  NybbleDType cache_type;  // Zero means NYBBLE_F16.
  NybbleBool forget_prefixes;
  NybbleBool batch_invariant;
  NybbleDType activations;
  NybblePrecision precision;
  int64_t draft_tokens;
  const NybbleLanguageModel* draft_model;  // The engine keeps what it needs of it.
} NybbleEngineOptions;

typedef struct NybbleEngineInfo {
  size_t struct_size;
  int64_t context;
  int64_t cache_tokens;
  int64_t waiting;
  int64_t running;
  int64_t held_tokens;
  int64_t preemptions;
  NybbleBool is_idle;
  int64_t drafted_tokens;
  int64_t accepted_tokens;
} NybbleEngineInfo;

NYBBLE_API NybbleStatus* nybble_engine_create(const NybbleLanguageModel* model,
                                              const NybbleEngineOptions* options,
                                              NybbleEngine** engine);
NYBBLE_API NybbleStatus* nybble_engine_describe(const NybbleEngine* engine, NybbleEngineInfo* info);
NYBBLE_API NybbleStatus* nybble_engine_submit(NybbleEngine* engine, const NybbleRequest* request,
                                              int64_t* id);
NYBBLE_API void nybble_engine_cancel(NybbleEngine* engine, int64_t id);
NYBBLE_API NybbleStatus* nybble_engine_step(NybbleEngine* engine, NybbleOutputList** outputs);
// The list has one output, which is the whole of that request's.
NYBBLE_API NybbleStatus* nybble_engine_generate(NybbleEngine* engine, const NybbleRequest* request,
                                                NybbleOutputList** outputs);
NYBBLE_API void nybble_engine_destroy(NybbleEngine* engine);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // NYBBLE_C_MODELS_H_
