#ifndef NYBBLE_MODELS_CHECKPOINTS_CONFIG_H_
#define NYBBLE_MODELS_CHECKPOINTS_CONFIG_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "nybble/operations.h"
#include "nybble/sharding.h"

namespace nybble::models {

// A divisor that keeps its pair from turning.
inline constexpr float kStillPair = 1e30F;

struct RopeConfig {
  RopePairs pairs = RopePairs::kHalves;
  int rotated_size = 0;
  float base = 10000;
  std::vector<float> divisors = {};  // One for each pair, or none if positions are not scaled.
  // LongRoPE's, which replace those in an engine whose context is longer than `original_context`.
  std::vector<float> long_divisors = {};
  std::int64_t original_context = 0;
  float magnitude = 1;
  bool takes_tables = true;  // The divisors that a GGUF file holds as tensors apply too.
};

// A layer that has a state of a fixed size in place of attention. See `GatedDeltaRule`.
struct DeltaNetConfig {
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  int head_size = 0;
  int taps = 0;  // Of the convolution.
  bool cycles_keys = false;

  std::int64_t key_width() const { return key_heads * head_size; }
  std::int64_t value_width() const { return value_heads * head_size; }
  // Those of q, k and v, which are convolved.
  std::int64_t channels() const { return 2 * key_width() + value_width(); }
};

struct LayerConfig {
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  int head_size = 0;
  int window = 0;  // As in `PagedAttention`.
  RopeConfig rope = {};
  std::optional<int> cache_owner = {};  // An earlier layer, whose keys and values it reads.
  std::int64_t hidden_width = 0;        // Of the dense feed-forward layer.
  bool has_experts = false;
  std::optional<DeltaNetConfig> delta_net = {};  // With it, attention's sizes mean nothing.

  std::int64_t query_width() const { return heads * head_size; }
  std::int64_t key_width() const { return kv_heads * head_size; }
};

struct ExpertsConfig {
  std::int64_t count = 0;
  int top = 0;  // The experts that each token takes.
  std::int64_t hidden_width = 0;
  bool renormalize = true;
  std::optional<ShardRange> share = {};  // One rank's, if there are several.

  ShardRange held() const { return share.value_or(ShardRange{0, count}); }
};

// A query is multiplied by a factor that grows with its position, a span at a time.
struct QueryTemperature {
  float scale = 0;
  std::int64_t span = 0;

  float At(std::int64_t position) const {
    const std::int64_t spans = position / span;
    return 1 + scale * std::log1p(static_cast<float>(spans));
  }
};

// A model's sizes and constants. Its tensors tell the rest: its vocabulary's size, and its biases.
struct Config {
  std::int64_t width = 0;
  std::int64_t trained_context = 0;
  float epsilon = 1e-5F;
  std::vector<LayerConfig> layers = {};
  int draft_layers = 0;  // A file has their tensors after those of the layers, and none is used.
  ExpertsConfig experts = {};
  float embedding_scale = 1;
  std::optional<float> score_scale = {};  // As `PagedAttention::scale`.
  std::optional<QueryTemperature> temperature = {};
  std::int64_t layer_input_width = 0;  // Of the embedding that a token has for each layer.
  float logit_cap = 0;                 // If it is not zero, a logit y becomes cap * tanh(y / cap).

  int widest_window() const {
    return std::ranges::max_element(layers, {}, &LayerConfig::window)->window;
  }
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_CONFIG_H_
