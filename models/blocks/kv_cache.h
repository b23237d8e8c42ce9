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

// Every layer's keys and values. A page has the same number in them all.
class KvCache {
 public:
  static std::int64_t TokenBytes(const Config& config, DType dtype);
  static absl::StatusOr<KvCache> Create(ComputeBackend& backend, const Config& config, DType dtype,
                                        std::int64_t pages);

  // Sets the members that describe that layer's caches.
  void Lend(int layer, PagedAttention& attention) const;

 private:
  explicit KvCache(ComputeBackend& backend) : memory_(backend) {}

  Matrices memory_;
  std::vector<PagedAttention> layers_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_KV_CACHE_H_
