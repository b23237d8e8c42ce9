// How an engine divides its memory.

#ifndef NYBBLE_MODELS_ENGINE_CACHE_SIZE_H_
#define NYBBLE_MODELS_ENGINE_CACHE_SIZE_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "models/blocks/kv_cache.h"
#include "models/blocks/model.h"
#include "nybble/models.h"

namespace nybble::models {

// Enough rows to repay reading the output's weights, and few enough to keep their logits small.
inline constexpr std::int64_t kScoredRows = 128;

// What a token takes in some layers' caches, and what one state of theirs takes.
struct TokenBytes {
  std::int64_t global = 0;
  std::int64_t local = 0;
  std::int64_t state = 0;

  static TokenBytes Of(const Config& config, std::int64_t first_layer, std::int64_t end_layer,
                       DType dtype);
  // A double, because a size that is asked for may be absurd.
  double Times(CacheTokens tokens) const {
    return static_cast<double>(global) * static_cast<double>(tokens.global) +
           static_cast<double>(local) * static_cast<double>(tokens.local) +
           static_cast<double>(state) * static_cast<double>(tokens.states);
  }
};

double Mebibytes(auto bytes) { return static_cast<double>(bytes) / (1 << 20); }
absl::StatusOr<std::int64_t> FreeBytesOf(const ComputeBackend& backend);

// The least that lets an engine have the context or the cache that its options name.
CacheTokens LeastCache(const Config& config, const EngineOptions& options);
// More than an engine takes on its device beside the weights and the cache.
std::int64_t WorkingBytes(const Config& config, std::int64_t vocabulary_size,
                          const EngineOptions& options);

// The options' `context` and `cache_tokens` are zero where free memory is to decide. `local` is at
// most `global`. If it is less, layers with a window have a pool of pages of their own. It leaves
// room for `draft` to have `global` tokens in each of its layers.
absl::StatusOr<CacheTokens> ChooseCacheSize(const ComputeBackend& backend, const Model& model,
                                            const EngineOptions& options,
                                            const Model* draft = nullptr);

// As many of the options' sequences as there are states for.
std::int64_t SequencesFor(CacheTokens tokens, const EngineOptions& options);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_CACHE_SIZE_H_
