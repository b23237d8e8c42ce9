#ifndef NYBBLE_MODELS_BLOCKS_KV_CACHE_H_
#define NYBBLE_MODELS_BLOCKS_KV_CACHE_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "models/blocks/matrices.h"
#include "models/checkpoints/config.h"
#include "nybble/operations.h"

namespace nybble::models {

inline constexpr int kPageTokens = PagedAttention::kMinPageSize;

// The tokens that a cache has room for: in each global layer, and in each layer with a window.
struct CacheTokens {
  std::int64_t global = 0;
  std::int64_t local = 0;
};

// Every layer's keys and values. A page has the same number in all the layers of its kind.
class KvCache {
 public:
  static std::int64_t TokenBytes(const LayerConfig& layer, DType dtype);

  // Adds the next layer's, in whole pages. A layer that reads another's cache takes no memory.
  absl::Status AddLayer(ComputeBackend& backend, const LayerConfig& layer, DType dtype,
                        CacheTokens tokens);

  // Sets the members that describe that layer's caches.
  void Lend(int layer, PagedAttention& attention) const;

 private:
  std::vector<Matrices> memory_;
  std::vector<PagedAttention> layers_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_KV_CACHE_H_
