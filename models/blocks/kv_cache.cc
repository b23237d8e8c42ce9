#include "models/blocks/kv_cache.h"

#include "base/status.h"

namespace nybble::models {

std::int64_t KvCache::TokenBytes(const Config& config, DType dtype) {
  std::int64_t bytes = 0;
  for (const LayerConfig& layer : config.layers) {
    const int head_bytes = PagedAttention::StoredSize(layer.head_size) * SizeOf(dtype) +
                           (dtype == DType::kU8 ? SizeOf(DType::kF32) : 0);
    if (!layer.cache_owner) bytes += 2 * layer.kv_heads * head_bytes;
  }
  return bytes;
}

absl::StatusOr<KvCache> KvCache::Create(ComputeBackend& backend, const Config& config, DType dtype,
                                        std::int64_t pages) {
  KvCache cache(backend);
  const std::int64_t rows = pages * kPageTokens;
  for (const LayerConfig& layer : config.layers) {
    if (layer.cache_owner) {
      cache.layers_.push_back(cache.layers_[*layer.cache_owner]);
      continue;
    }
    PagedAttention& kept = cache.layers_.emplace_back();
    kept.head_size = layer.head_size;
    const std::int64_t columns = layer.kv_heads * PagedAttention::StoredSize(layer.head_size);
    for (TensorView* heads : {&kept.key_cache, &kept.value_cache}) {
      NYBBLE_ASSIGN_OR_RETURN(*heads, cache.memory_.New(dtype, rows, columns));
    }
    if (dtype != DType::kU8) continue;
    for (std::optional<TensorView>* scales : {&kept.key_scales, &kept.value_scales}) {
      NYBBLE_ASSIGN_OR_RETURN(*scales, cache.memory_.New(DType::kF32, rows, layer.kv_heads));
    }
  }
  return cache;
}

void KvCache::Lend(int layer, PagedAttention& attention) const {
  const PagedAttention& kept = layers_[layer];
  attention.key_cache = kept.key_cache;
  attention.value_cache = kept.value_cache;
  attention.key_scales = kept.key_scales;
  attention.value_scales = kept.value_scales;
  attention.page_size = kPageTokens;
  attention.head_size = kept.head_size;
}

}  // namespace nybble::models
