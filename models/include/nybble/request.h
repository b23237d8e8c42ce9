// What an `Engine` is asked for, and what it answers.

#ifndef NYBBLE_REQUEST_H_
#define NYBBLE_REQUEST_H_

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "nybble/export.h"
#include "nybble/token.h"

namespace nybble {

// The penalties and the bias apply first, and then the rest in this order.
struct Sampling {
  static constexpr float kLargestPenalty = 1e6;  // And the largest bias.

  float temperature = 0;  // Zero takes the likeliest token.
  int top_k = 0;          // Keeps that many of the likeliest; zero keeps all.
  float top_p = 1;        // Keeps the fewest of those that have this share of their probability.
  float min_p = 0;        // Keeps those that are at least this share as likely as the likeliest.
  std::optional<std::uint64_t> seed = {};  // By default a random one.

  // For each token in the prompt or generated: divides a positive logit, or multiplies a negative
  // one.
  float repeat_penalty = 1;
  // Subtracted from a generated token's logit: for each time that it came, and once.
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::map<Token, float> bias = {};  // Added to the logits. Minus infinity rules a token out.
};

// Is called once before each draw, with every bit set. Clearing bit t % 32 of word t / 32 rules
// token t out. A failure ends the request. It must not throw, or call `Step` or `Generate`.
using MaskFunction =
    std::function<absl::Status(std::span<const Token> generated, std::span<std::uint32_t> allowed)>;

struct Request {
  std::vector<Token> prompt = {};
  std::int64_t most_tokens = std::numeric_limits<std::int64_t>::max();
  Sampling sampling = Sampling();      // With braces, GCC 12 gives a false warning.
  std::vector<std::string> stop = {};  // The text ends just before the first of these.
  bool stop_at_end = true;             // At a token that ends a text or a turn.
  MaskFunction mask = {};
  std::vector<Token> forced = {};  // The first tokens to generate, in place of drawing them.

  // Any of the next three asks for a `Prediction` of each generated token.
  bool log_probabilities = false;
  int likeliest = 0;  // Up to 20.
  bool logits = false;
  // Asks for one of each of the prompt's tokens from this position on. The first has none.
  std::optional<std::int64_t> predict_from = {};

  // Control tokens that appear in the text as they are spelled, such as the mark of a tool call.
  std::vector<Token> spelled = {};
};

// Log probabilities are the model's own, before anything in `Sampling`.
struct ScoredToken {
  Token token = 0;
  float log_probability = 0;
};

// What the model expected at a position, and the token that stands there.
struct Prediction {
  std::int64_t position = 0;  // From the prompt's start.
  ScoredToken actual = {};
  std::vector<ScoredToken> likeliest = {};
  std::vector<float> logits = {};
};

enum class Finish : std::uint8_t {
  kNotYet,
  kEnd,      // The model ended the text.
  kStop,     // A stop string came.
  kLength,   // It has `most_tokens`.
  kContext,  // The context is full.
  kCancelled,
  kFailed,
};

using RequestId = std::int64_t;

// What is new in one request. Each has exactly one output that is finished, which is its last.
struct Output {
  RequestId id = 0;
  std::vector<Token> tokens = {};  // With any that ended the text or held a stop string.
  // Whole characters of UTF-8. What may be the start of a stop string is held back.
  std::string text = {};
  std::vector<Prediction> predictions = {};

  // Of the prompt's tokens: those read so far, and those among them that were in the cache already.
  std::int64_t read_tokens = 0;
  std::int64_t reused_tokens = 0;
  // The guesses that were checked so far, and those among them that saved a step.
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_tokens = 0;
  Finish finish = Finish::kNotYet;
  absl::Status status = {};  // Not OK if it was cancelled or failed.

  bool is_finished() const { return finish != Finish::kNotYet; }
  // Adds the same request's next output.
  NYBBLE_API void Append(Output next);
};

}  // namespace nybble

#endif  // NYBBLE_REQUEST_H_
