#include "models/blocks/kv_cache.h"

#include "base/status.h"

namespace nybble::models {

std::int64_t KvCache::TokenBytes(const LayerConfig& layer, DType dtype) {
  const int head_bytes = PagedAttention::StoredSize(layer.head_size) * SizeOf(dtype) +
                         (dtype == DType::kU8 ? SizeOf(DType::kF32) : 0);
  return layer.cache_owner || layer.delta_net ? 0 : 2 * layer.kv_heads * head_bytes;
}

std::int64_t KvCache::StateBytes(const LayerConfig& layer) {
  const std::optional<DeltaNetConfig>& net = layer.delta_net;
  if (!net) return 0;
  return ((net->taps - 1) * net->channels() + net->value_width() * net->head_size) *
         SizeOf(DType::kF32);
}

absl::Status KvCache::AddLayer(ComputeBackend& backend, const LayerConfig& layer, DType dtype,
                               CacheTokens tokens) {
  States& states = states_.emplace_back();
  if (layer.cache_owner) {
    layers_.push_back(layers_[*layer.cache_owner]);
    return absl::OkStatus();
  }
  Matrices& memory = memory_.emplace_back(backend);
  PagedAttention& kept = layers_.emplace_back(PagedAttention{.head_size = layer.head_size});
  if (const auto& net = layer.delta_net) {
    NYBBLE_ASSIGN_OR_RETURN(
        states.inputs, memory.New(DType::kF32, tokens.states, (net->taps - 1) * net->channels()));
    NYBBLE_ASSIGN_OR_RETURN(
        states.heads, memory.New(DType::kF32, tokens.states, net->value_width() * net->head_size));
    return absl::OkStatus();
  }
  const std::int64_t rows = layer.window != 0 ? tokens.local : tokens.global;
  const std::int64_t columns = layer.kv_heads * PagedAttention::StoredSize(layer.head_size);
  for (TensorView* heads : {&kept.key_cache, &kept.value_cache}) {
    NYBBLE_ASSIGN_OR_RETURN(*heads, memory.New(dtype, rows, columns));
  }
  if (dtype != DType::kU8) return absl::OkStatus();
  for (std::optional<TensorView>* scales : {&kept.key_scales, &kept.value_scales}) {
    NYBBLE_ASSIGN_OR_RETURN(*scales, memory.New(DType::kF32, rows, layer.kv_heads));
  }
  return absl::OkStatus();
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
