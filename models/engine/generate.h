#ifndef NYBBLE_MODELS_ENGINE_GENERATE_H_
#define NYBBLE_MODELS_ENGINE_GENERATE_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "models/architectures/loader.h"
#include "models/engine/sampler.h"
#include "models/engine/sequence.h"
#include "models/text/token.h"
#include "models/text/tokenizer.h"

namespace nybble::models {

struct GenerateOptions {
  std::int64_t most_tokens = 0;
  SamplerOptions sampler = {};
  bool stop_at_end = true;  // At a token that ends a text or a turn.
  ProgressFunction prompt_progress = {};
  // Is handed the text after each token, in whole characters. Returning false stops the generation.
  std::function<bool(std::string_view text)> on_text = {};
};

struct Generation {
  enum class Stop : std::uint8_t { kLength, kEnd, kFullContext, kCaller };

  std::vector<Token> tokens = {};  // With the one that ended the text, if one did.
  std::string text = {};           // Valid UTF-8.
  Stop stop = Stop::kLength;
  double prompt_seconds = 0;  // Until the first token, which the prompt's pass gives.
  double step_seconds = 0;    // For all the others, without the time in `on_text`.
};

// Appends the prompt to the sequence, and continues it.
absl::StatusOr<Generation> Generate(Sequence& sequence, const Tokenizer& tokenizer,
                                    std::span<const Token> prompt, const GenerateOptions& options);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_GENERATE_H_
