#ifndef NYBBLE_MODELS_ENGINE_OPTIONS_H_
#define NYBBLE_MODELS_ENGINE_OPTIONS_H_

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "absl/status/status.h"
#include "base/status.h"
#include "nybble/models.h"

namespace nybble::models {

// A step that checks guesses has at most so many tokens. More would cost a GPU much more than one
// for each request does.
inline constexpr std::int64_t kMostCheckedTokens = 32;
inline constexpr std::int64_t kMostDraftTokens = 15;

inline absl::Status CheckOptions(const EngineOptions& options) {
  constexpr std::int64_t kMost = std::int64_t{1} << 30;
  for (const auto& [name, value, least] : {std::tuple("context", options.context, 0),
                                           {"sequences", options.sequences, 1},
                                           {"batch", options.batch, 1},
                                           {"cache_tokens", options.cache_tokens, 0}}) {
    if (value >= least && value <= kMost) continue;
    return InvalidArgument("%s is %d, but must be from %d to 2^30", name, value, least);
  }
  if (options.draft_tokens < 0 || options.draft_tokens > kMostDraftTokens) {
    return InvalidArgument("draft_tokens is %d, but must be from 0 to %d", options.draft_tokens,
                           kMostDraftTokens);
  }
  const DType cache = options.cache_type;
  if (cache != DType::kF16 && cache != DType::kBF16 && cache != DType::kU8) {
    return InvalidArgument("cache_type must be f16, bf16 or u8");
  }
  if (!IsFloat(options.activations)) return InvalidArgument("activations must be f32, f16 or bf16");
  if (options.precision > Precision::kHigh) return InvalidArgument("precision is not a precision");
  return absl::OkStatus();
}

// No step can have more tokens than its requests, or more requests than tokens. The options are
// valid.
inline EngineOptions AsUsed(EngineOptions options, std::int64_t trained_context) {
  const std::int64_t context = options.context != 0 ? options.context : trained_context;
  options.sequences = std::min(options.sequences, options.batch);
  options.batch = std::min(options.batch, options.sequences * std::min(context, options.batch));
  constexpr std::int64_t kUsualDraftTokens = 4;
  if (options.draft_model && options.draft_tokens == 0) options.draft_tokens = kUsualDraftTokens;
  return options;
}

// The most tokens of a step in which every request generates.
inline std::int64_t MostDecodedTokens(const EngineOptions& options) {
  const std::int64_t checked = options.sequences * (options.draft_tokens + 1);
  return std::max(options.sequences, std::min({checked, kMostCheckedTokens, options.batch}));
}

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_OPTIONS_H_
