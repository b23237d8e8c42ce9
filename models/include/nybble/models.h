// Whole language models, for any number of sequences at once. Link libnybble-models. See
// docs/engine.md.

#ifndef NYBBLE_MODELS_H_
#define NYBBLE_MODELS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/communicator.h"
#include "nybble/compute_backend.h"
#include "nybble/export.h"
#include "nybble/request.h"
#include "nybble/token.h"

namespace nybble {

class LanguageModel;

struct LanguageModelOptions {
  std::string splitting_rule = {};  // For a file whose tokenizer names none, or the wrong one.
  // Is told how much is loaded, on the calling thread.
  std::function<void(std::int64_t done, std::int64_t total)> progress = {};
  std::string lora = {};  // An adapter to apply: a peft folder or a GGUF file.

  // What does not fit on a GPU runs on the CPU. This caps the bytes that the model and one engine
  // take there; zero leaves it to free memory.
  std::int64_t gpu_memory = 0;
  // The placement leaves room for a cache of so many tokens. Zero means 4096, or the trained
  // context.
  std::int64_t context = 0;
  // One that its engine will have, and whose cache needs room too. It is used only while loading.
  const LanguageModel* draft_model = nullptr;
  int host_threads = 0;  // For what runs on the CPU. Zero means every core.
  // Splits the heads, hidden values and experts between its ranks. Each must then make the same
  // calls in the same order, on the model and on its engines. See docs/engine.md.
  Communicator communicator = {};
};

// Where a model's weights lie. If any are on the host, the embeddings are.
struct Placement {
  std::int64_t device_bytes = 0;
  std::int64_t host_bytes = 0;
  int host_layers = 0;           // So many of the first layers run on the CPU.
  int host_expert_layers = 0;    // And the experts of so many.
  std::int64_t limit_bytes = 0;  // `gpu_memory`, less the driver's share.
};

// A shared handle to a model's weights on a device, and its tokenizer. They never change, so any
// number of threads and engines may use it. It may outlive its backend.
class NYBBLE_API LanguageModel {
 public:
  struct State;

  // `path` is a GGUF file, any shard of one, or a Hugging Face folder.
  static absl::StatusOr<LanguageModel> Load(ComputeBackend& backend, std::string_view path,
                                            const LanguageModelOptions& options = {});
  explicit LanguageModel(std::shared_ptr<const State> state);
  // There is no empty handle, so moving copies.
  LanguageModel(const LanguageModel&) = default;
  LanguageModel& operator=(const LanguageModel&) = default;

  const Placement& placement() const;
  std::int64_t vocabulary_size() const;
  std::int64_t trained_context() const;
  // `otherwise`, with those of temperature, top_k, top_p, min_p and repeat_penalty that the model's
  // files suggest. It fails if they are damaged. A request gets none of them unless it is given
  // this.
  absl::StatusOr<Sampling> SuggestSampling(const Sampling& otherwise = Sampling()) const;

  // A prompt's tokens, with the one that the model starts a text with. The first takes plain text.
  absl::StatusOr<std::vector<Token>> Tokenize(std::string_view text) const;
  absl::StatusOr<std::vector<Token>> Tokenize(std::span<const TextPiece> pieces) const;
  // Adds no token at either end, as a chat template needs. It stops once it has `most_tokens`.
  absl::StatusOr<std::vector<Token>> TokenizeExactly(std::span<const TextPiece> pieces,
                                                     std::size_t most_tokens) const;
  // Valid UTF-8. Control tokens have no text.
  absl::StatusOr<std::string> Detokenize(std::span<const Token> tokens) const;

  absl::StatusOr<TokenInfo> Describe(Token token) const;
  // The tokens that the file names for the start and the end of a text.
  std::optional<Token> bos() const;
  std::optional<Token> eos() const;
  // The file's template in Jinja, or its further one of that name. Empty if it has none.
  std::string_view chat_template(std::string_view name = {}) const;

  // For Nybble's own use, as the constructor is.
  const std::shared_ptr<const State>& state() const { return state_; }

 private:
  std::shared_ptr<const State> state_;
};

struct EngineOptions {
  // The most tokens of one request. By default it is what the model was trained on, or as many as
  // the cache holds.
  std::int64_t context = 0;
  // The most requests in one step. The others wait. It is lowered if their recurrent states do not
  // fit.
  std::int64_t sequences = 64;
  std::int64_t batch = 512;  // The most tokens in one step.
  // The tokens that the KV cache holds, for all requests together. By default free memory decides.
  std::int64_t cache_tokens = 0;
  DType cache_type = DType::kF16;  // Or kBF16, or kU8 for 8 bits with a scale for each head.
  // A prompt that starts as an earlier one did takes its keys and values from the cache.
  bool reuse_prefixes = true;
  // A request's logits do not depend on the others, on `batch`, or on what was in the cache.
  bool batch_invariant = false;
  // Of the values that pass from layer to layer. Some models' pass f16's range.
  DType activations = DType::kF32;
  Precision precision = Precision::kDefault;

  // Speculative decoding: a step checks up to so many guesses of each request's next tokens, and
  // gives all that are right. That changes no token's probability. Zero means none, or 4 with a
  // draft model. The most is 15.
  std::int64_t draft_tokens = 0;
  // A smaller model of the same vocabulary, which guesses. Without it the guesses come from where
  // the request's text repeats itself.
  std::optional<LanguageModel> draft_model = {};
};

// As of the last step, but `waiting` counts what has been submitted since.
struct EngineUsage {
  std::int64_t waiting = 0;
  std::int64_t running = 0;
  std::int64_t held_tokens = 0;     // Of the cache, in whole pages, by running requests.
  std::int64_t preemptions = 0;     // How often a request has had to give its pages up.
  std::int64_t drafted_tokens = 0;  // As in `Output`, for all requests so far.
  std::int64_t accepted_tokens = 0;
};

// Runs requests together, first come first served. It starts no thread: the application calls
// `Step`. Any thread may call anything, and steps take turns.
class NYBBLE_API Engine {
 public:
  static absl::StatusOr<Engine> Create(const LanguageModel& model,
                                       const EngineOptions& options = {});
  // What it was moved from can only be assigned to or destroyed.
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // With `context`, `cache_tokens` and `draft_tokens` filled in.
  const EngineOptions& options() const;
  EngineUsage Usage() const;
  // Whether every request has had its last output.
  bool IsIdle() const;

  // ResourceExhausted if the prompt is longer than the context.
  absl::StatusOr<RequestId> Submit(Request request);
  // The request ends in the next step, unless it has ended already.
  void Cancel(RequestId id);

  // Computes one batch, and returns an output for each request that was in it or has ended. A
  // request's failure is in its own output. A lost device ends them all, and `Submit` then refuses.
  // The call itself fails only if the host has no memory, after which the engine is of no use.
  absl::StatusOr<std::vector<Output>> Step();

  // Submits, and steps until that request ends. It fails if the request fails or is cancelled. The
  // outputs of other requests are kept for `Step`.
  absl::StatusOr<Output> Generate(Request request);

 private:
  class State;
  explicit Engine(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace nybble

#endif  // NYBBLE_MODELS_H_
