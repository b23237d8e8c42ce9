#include "models/engine/cache_size.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/arithmetic.h"
#include "base/status.h"
#include "models/engine/logit_cap.h"
#include "models/engine/options.h"
#include "nybble/extensions.h"

namespace nybble::models {
namespace {

constexpr std::int64_t kMostCacheTokens = std::int64_t{1} << 30;
// The host's memory is shared with everything else, and a CPU reads few requests at once anyway.
constexpr std::int64_t kMostHostTokens = 1 << 16;

// Room for so many windows, each with the two pages that it may have a part of, and for a batch.
std::int64_t WindowTokens(const Config& config, const EngineOptions& options,
                          std::int64_t windows) {
  const std::int64_t window = std::min<std::int64_t>(config.widest_window(), kMostCacheTokens);
  return windows * (RoundUp(window, kPageTokens) + 2 * kPageTokens) +
         RoundUp(options.batch, kPageTokens);
}

// A second window for each sequence keeps the ends of finished texts, for prompts that go on with
// them.
CacheTokens WithWindows(const Config& config, const EngineOptions& options, std::int64_t tokens) {
  if (config.widest_window() == 0) return {tokens, tokens};
  return {tokens, std::min(tokens, WindowTokens(config, options, 2 * options.sequences))};
}

// A step reads one and writes another.
constexpr std::int64_t kStepStates = 2;

// A third for each sequence keeps a prefix that others may go on from.
std::int64_t StatesEach(const EngineOptions& options) {
  return kStepStates + (options.reuse_prefixes ? 1 : 0);
}

// Beyond the least, states take at most a quarter of the memory that is left.
absl::StatusOr<std::int64_t> FitStates(const ComputeBackend& backend, std::int64_t allowed,
                                       TokenBytes bytes, CacheTokens least,
                                       const EngineOptions& options) {
  // A lone sequence keeps two landmarks and its latest state.
  const std::int64_t most =
      StatesEach(options) * options.sequences + (options.reuse_prefixes ? 2 : 0);
  if (bytes.state == 0) return most;
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t free_bytes, FreeBytesOf(backend));
  const double left = static_cast<double>(std::min(free_bytes, allowed)) - bytes.Times(least);
  const auto more = static_cast<std::int64_t>(std::max(0.0, left) / 4) / bytes.state;
  return std::min(most, least.states + more);
}

struct CacheLimits {
  CacheTokens least;
  CacheTokens most;
  std::int64_t context;
};

// Both kinds of layer get as many tokens, as far as the windows can use them. But windows take more
// than half of the memory only if a whole context fits in the rest.
CacheTokens Divide(double memory, TokenBytes bytes, const CacheLimits& limits) {
  memory -= bytes.Times({.states = limits.least.states});
  const auto tokens_in = [](double room, std::int64_t each, std::int64_t least, std::int64_t most) {
    const double count = each != 0 ? room / static_cast<double>(each) : static_cast<double>(most);
    const auto whole = static_cast<std::int64_t>(std::clamp(count, 0.0, static_cast<double>(most)));
    return std::max(least, whole / kPageTokens * kPageTokens);
  };
  const auto beside = [&](std::int64_t global) { return memory - bytes.Times({global, 0}); };
  const double for_windows =
      std::min(beside(limits.least.global), std::max(memory / 2, beside(limits.context)));
  const std::int64_t even = tokens_in(memory, bytes.global + bytes.local, 0, limits.most.local);
  const std::int64_t local = tokens_in(for_windows, bytes.local, limits.least.local, even);
  const std::int64_t global = tokens_in(memory - bytes.Times({0, local}), bytes.global,
                                        limits.least.global, limits.most.global);
  return {global, bytes.local != 0 ? local : limits.most.local};
}

absl::StatusOr<CacheTokens> FitCache(const ComputeBackend& backend, std::int64_t allowed,
                                     TokenBytes bytes, CacheLimits limits) {
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t free_bytes, FreeBytesOf(backend));
  const auto room = static_cast<double>(std::min(free_bytes, allowed));
  if (bytes.Times(limits.least) > room) {
    return ResourceExhausted(
        "the cache for a context of %d tokens takes %.1f MiB, but %.1f are free",
        limits.least.global, Mebibytes(bytes.Times(limits.least)), Mebibytes(room));
  }
  // The rest is for scratch and graphs.
  if (backend.Describe().backend != "cpu") return Divide(room * 0.9, bytes, limits);
  limits.most.global = std::min(limits.most.global, std::max(limits.context, kMostHostTokens));
  limits.most.local = std::min(limits.most.local, limits.most.global);
  return Divide(room / 2, bytes, limits);
}

// The draft may be on another device, and then this leaves more room than it needs.
absl::StatusOr<CacheTokens> FitBesideDraft(const ComputeBackend& backend, const Model& draft,
                                           const EngineOptions& options, TokenBytes bytes,
                                           const CacheLimits& limits) {
  const TokenBytes own =
      TokenBytes::Of(draft.config, 0, std::ssize(draft.layers), options.cache_type);
  bytes.global += own.global + own.local;
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t free_bytes, FreeBytesOf(backend));
  const std::int64_t room =
      free_bytes - WorkingBytes(draft.config, draft.vocabulary_size(), options);
  return WithContext("with the draft model",
                     FitCache(backend, std::max<std::int64_t>(0, room), bytes, limits));
}

}  // namespace

absl::StatusOr<std::int64_t> FreeBytesOf(const ComputeBackend& backend) {
  const auto* gauge = backend.FindExtension<MemoryGauge>();
  return gauge != nullptr ? gauge->FreeBytes() : backend.Describe().memory_bytes / 2;
}

TokenBytes TokenBytes::Of(const Config& config, std::int64_t first_layer, std::int64_t end_layer,
                          DType dtype) {
  TokenBytes bytes;
  for (std::int64_t index = first_layer; index < end_layer; ++index) {
    const LayerConfig& layer = config.layers[index];
    (layer.window != 0 ? bytes.local : bytes.global) += KvCache::TokenBytes(layer, dtype);
    bytes.state += KvCache::StateBytes(layer);
  }
  return bytes;
}

CacheTokens LeastCache(const Config& config, const EngineOptions& options) {
  const std::int64_t tokens = RoundUp(std::max<std::int64_t>(options.context, 1), kPageTokens);
  CacheTokens least = options.cache_tokens != 0
                          ? WithWindows(config, options, RoundUp(options.cache_tokens, kPageTokens))
                          : CacheTokens{tokens, std::min(tokens, WindowTokens(config, options, 1))};
  if (std::ranges::any_of(config.layers, KvCache::StateBytes)) least.states = kStepStates;
  return least;
}

std::int64_t WorkingBytes(const Config& config, std::int64_t vocabulary_size,
                          const EngineOptions& options) {
  // A row of each matrix that the busiest layer has at once.
  double values = 0;
  for (const LayerConfig& layer : config.layers) {
    const ExpertsConfig& experts = config.experts;
    const double routed = static_cast<double>(experts.top) *
                          static_cast<double>(3 * experts.hidden_width + config.width);
    const std::int64_t mixed =
        layer.delta_net ? layer.delta_net->channels() : layer.query_width() + layer.key_width();
    values =
        std::max(values, 3 * static_cast<double>(mixed + layer.hidden_width) +
                             (layer.has_experts ? routed + static_cast<double>(experts.count) : 0));
  }
  values += static_cast<double>(6 * config.width +
                                3 * config.layer_input_width * std::ssize(config.layers));
  // As much again is for the backend's scratch.
  values *= 2 * static_cast<double>(options.batch);
  // The logits are allocated anew when a prompt is first scored.
  values += static_cast<double>((MostDecodedTokens(options) + kScoredRows) * vocabulary_size);
  if (config.logit_cap != 0) values += static_cast<double>(LogitCap::kRows * vocabulary_size);
  return static_cast<std::int64_t>(std::min(values * sizeof(float), 0x1p60));
}

absl::StatusOr<CacheTokens> ChooseCacheSize(const ComputeBackend& backend, const Model& model,
                                            const EngineOptions& options, const Model* draft) {
  const Config& config = model.config;
  const std::int64_t context = RoundUp(
      options.context != 0 ? options.context : std::min(config.trained_context, kMostCacheTokens),
      kPageTokens);
  CacheTokens least = LeastCache(config, options);
  if (least.global < options.context) {
    return InvalidArgument("a cache of %d tokens cannot hold a context of %d", least.global,
                           options.context);
  }
  const Placement& placement = model.placement;
  const TokenBytes on_device =
      TokenBytes::Of(config, placement.host_layers, std::ssize(config.layers), options.cache_type);
  const std::int64_t allowed =
      placement.limit_bytes == 0
          ? std::numeric_limits<std::int64_t>::max()
          : std::max<std::int64_t>(0, placement.limit_bytes - placement.device_bytes -
                                          WorkingBytes(config, model.vocabulary_size(), options));
  const TokenBytes on_host = TokenBytes::Of(config, 0, placement.host_layers, options.cache_type);
  if (least.states != 0) {
    NYBBLE_ASSIGN_OR_RETURN(const std::int64_t here,
                            FitStates(backend, allowed, on_device, least, options));
    NYBBLE_ASSIGN_OR_RETURN(
        const std::int64_t there,
        FitStates(model.host ? *model.host : backend, std::numeric_limits<std::int64_t>::max(),
                  on_host, least, options));
    least.states = std::min(here, there);
  }
  if (options.cache_tokens != 0 && placement.limit_bytes == 0) return least;

  const CacheLimits limits = {
      least,
      options.cache_tokens != 0
          ? least
          : WithWindows(config, options, std::min(options.sequences * context, kMostCacheTokens)),
      context};
  NYBBLE_ASSIGN_OR_RETURN(CacheTokens tokens, FitCache(backend, allowed, on_device, limits));
  if (placement.host_layers != 0) {
    NYBBLE_ASSIGN_OR_RETURN(
        const CacheTokens there,
        FitCache(*model.host, std::numeric_limits<std::int64_t>::max(), on_host, limits));
    tokens = {std::min(tokens.global, there.global), std::min(tokens.local, there.local)};
  }
  if (draft != nullptr) {
    NYBBLE_ASSIGN_OR_RETURN(const CacheTokens both,
                            FitBesideDraft(backend, *draft, options, on_device, limits));
    tokens = {std::min(tokens.global, both.global), std::min(tokens.local, both.local)};
  }
  // A pool that cannot hold one window would stall a longer text.
  if (config.widest_window() != 0 && tokens.local < WindowTokens(config, options, 1)) {
    tokens.global = std::min(tokens.global, tokens.local);
  }
  return CacheTokens{tokens.global, std::min(tokens.local, tokens.global), least.states};
}

std::int64_t SequencesFor(CacheTokens tokens, const EngineOptions& options) {
  if (tokens.states == 0) return options.sequences;
  return std::clamp<std::int64_t>(tokens.states / StatesEach(options), 1, options.sequences);
}

}  // namespace nybble::models
