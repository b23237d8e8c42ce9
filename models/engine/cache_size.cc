#include "models/engine/cache_size.h"

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/status.h"
#include "models/blocks/kv_cache.h"
#include "nybble/extensions.h"

namespace nybble::models {
namespace {

constexpr std::int64_t kMostCacheTokens = std::int64_t{1} << 30;
// The host's memory is shared with everything else, and a CPU reads few requests at once anyway.
constexpr std::int64_t kMostHostTokens = 1 << 16;

double Mebibytes(std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

}  // namespace

absl::Status ChooseCacheSize(const ComputeBackend& backend, const Config& config,
                             EngineOptions& options) {
  const std::int64_t given_context = options.context;
  const std::int64_t context =
      given_context != 0 ? given_context : std::min(config.trained_context, kMostCacheTokens);
  const std::int64_t least = RoundUp(std::max<std::int64_t>(given_context, 1), kPageTokens);
  std::int64_t tokens = RoundUp(options.cache_tokens, kPageTokens);
  if (tokens == 0) {
    std::int64_t free_bytes = backend.Describe().memory_bytes / 2;
    if (const auto* gauge = backend.FindExtension<MemoryGauge>()) {
      NYBBLE_ASSIGN_OR_RETURN(free_bytes, gauge->FreeBytes());
    }
    const std::int64_t token_bytes = KvCache::TokenBytes(config, options.cache_type);
    const std::int64_t fitting = free_bytes / token_bytes;
    if (fitting < least) {
      return ResourceExhausted(
          "the cache for a context of %d tokens takes %.1f MiB, but %.1f are free", least,
          Mebibytes(token_bytes) * static_cast<double>(least), Mebibytes(free_bytes));
    }
    // The rest is for scratch and graphs.
    const std::int64_t share = backend.Describe().backend == "cpu"
                                   ? std::min(fitting / 2, std::max(context, kMostHostTokens))
                                   : fitting / 10 * 9;
    const std::int64_t usable = options.sequences * RoundUp(context, kPageTokens);
    tokens = std::min({share / kPageTokens * kPageTokens, usable, kMostCacheTokens});
    tokens = std::max(tokens, least);
  }
  if (tokens < least) {
    return InvalidArgument("a cache of %d tokens cannot hold a context of %d", tokens, context);
  }
  options.context = std::min(context, tokens);
  options.cache_tokens = tokens;
  return absl::OkStatus();
}

}  // namespace nybble::models
