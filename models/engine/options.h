#ifndef NYBBLE_MODELS_ENGINE_OPTIONS_H_
#define NYBBLE_MODELS_ENGINE_OPTIONS_H_

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "absl/status/status.h"
#include "base/status.h"
#include "nybble/models.h"

namespace nybble::models {

inline absl::Status CheckOptions(const EngineOptions& options) {
  constexpr std::int64_t kMost = std::int64_t{1} << 30;
  for (const auto& [name, value, least] : {std::tuple("context", options.context, 0),
                                           {"sequences", options.sequences, 1},
                                           {"batch", options.batch, 1},
                                           {"cache_tokens", options.cache_tokens, 0}}) {
    if (value >= least && value <= kMost) continue;
    return InvalidArgument("%s is %d, but must be from %d to 2^30", name, value, least);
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
  return options;
}

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_OPTIONS_H_
