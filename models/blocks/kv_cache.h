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
  std::int64_t states = 0;  // Not tokens, but whole states of the layers with a delta net.
};

// Every layer's keys and values, or its states. A page or a state has the same number in all the
// layers of its kind.
class KvCache {
 public:
  static std::int64_t TokenBytes(const LayerConfig& layer, DType dtype);
  static std::int64_t StateBytes(const LayerConfig& layer);

  // Adds the next layer's, in whole pages. A layer that reads another's cache takes no memory.
  absl::Status AddLayer(ComputeBackend& backend, const LayerConfig& layer, DType dtype,
                        CacheTokens tokens);

  // Sets the members that describe that layer's caches.
  void Lend(int layer, PagedAttention& attention) const;
  void Lend(int layer, CausalConvolution& convolution) const {
    convolution.states = states_[layer].inputs;
  }
  void Lend(int layer, GatedDeltaRule& rule) const { rule.states = states_[layer].heads; }

 private:
  struct States {
    TensorView inputs;
    TensorView heads;
  };

  std::vector<Matrices> memory_;
  std::vector<PagedAttention> layers_;
  std::vector<States> states_;  // Also by layer.
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_KV_CACHE_H_
