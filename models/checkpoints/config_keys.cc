#include "models/checkpoints/config_keys.h"

#include <array>
#include <string>

#include "base/status.h"
#include "base/text.h"
#include "models/checkpoints/rope_keys.h"

namespace nybble::models {
namespace {

// Converters write these, and none changes what an architecture computes on text unless it reads
// the key itself. A shared expert or a classifier has tensors, which the loader refuses.
constexpr std::array kHarmlessKeys = {"attention.layer_norm_epsilon",
                                      "attention.sliding_window",
                                      "classifier.output_labels",
                                      "expert_feed_forward_length",
                                      "expert_shared_count",
                                      "expert_shared_feed_forward_length",
                                      "expert_used_count",
                                      "pooling_type",
                                      "rope.dimension_sections",
                                      "rope.freq_base_swa",
                                      "rope.scaling.finetuned",
                                      "tensor_data_layout",
                                      "vocab_size",
                                      "vocab_size_unpadded"};

// These mean nothing new while they are one, or true.
constexpr std::array kKeysOfOne = {
    "attention.causal",   "attention.rope_pattern",  "embedding_scale",     "expert_gating_func",
    "expert_group_count", "expert_group_used_count", "expert_weights_norm", "expert_weights_scale",
    "logit_scale",        "residual_scale"};

int ReadLayerCount(Keys& keys, std::string_view name) {
  constexpr int kMostLayers = 4096;
  const int count = keys.Size(name);
  if (count <= kMostLayers) return count;
  keys.Fail(
      Unimplemented("%s is %d, past the limit of %d", keys.WholeKey(name), count, kMostLayers));
  return 1;
}

ExpertsConfig ReadExperts(Keys& keys, std::string_view count_key, std::string_view top_key,
                          std::string_view width_key) {
  ExpertsConfig experts = {.count = keys.Size(count_key, 0, 0)};
  if (experts.count == 0) return experts;
  experts.top = keys.Size(top_key);
  experts.hidden_width = keys.Size(width_key, 0, 0);
  if (experts.top > experts.count) {
    keys.Fail(DataLoss("a token cannot take %d of %d experts", experts.top, experts.count));
  }
  return experts;
}

}  // namespace

Config ReadGgufKeys(Keys& keys, RopePairs pairs) {
  const int layers = ReadLayerCount(keys, "block_count");
  Config config = {.width = keys.Size("embedding_length"),
                   .trained_context = keys.Size("context_length"),
                   .epsilon = keys.Positive("attention.layer_norm_rms_epsilon"),
                   .experts = ReadExperts(keys, "expert_count", "expert_used_count",
                                          "expert_feed_forward_length")};
  const int heads = keys.Size("attention.head_count");
  const std::vector<int> kv_heads = keys.Sizes("attention.head_count_kv", layers, heads);
  const int head_size = keys.Size("attention.key_length", config.width / heads);
  if (const int value_size = keys.Size("attention.value_length", head_size);
      value_size != head_size) {
    keys.Fail(Unimplemented("heads have keys of %d and values of %d, but the two must be equal",
                            head_size, value_size));
  }
  const bool needs_widths = config.experts.hidden_width == 0;
  const std::vector<int> widths = needs_widths ? keys.Sizes("feed_forward_length", layers)
                                               : keys.Sizes("feed_forward_length", layers, 0, 0);
  if (needs_widths) config.experts.hidden_width = widths.front();
  for (int index = 0; index < layers; ++index) {
    config.layers.push_back({.heads = heads,
                             .kv_heads = kv_heads[index],
                             .head_size = head_size,
                             .hidden_width = widths[index],
                             .has_experts = config.experts.count != 0});
    CheckHeads(keys, config.layers.back());
  }
  RopeConfig rope = ReadGgufRope(keys, head_size, config.trained_context);
  rope.pairs = pairs;
  for (LayerConfig& layer : config.layers) layer.rope = rope;
  for (const char* key : kHarmlessKeys) keys.Ignore(key);
  for (const char* key : kKeysOfOne) keys.Require(key, 1);
  return config;
}

Config ReadJsonKeys(Keys& keys) {
  const int layers = ReadLayerCount(keys, "num_hidden_layers");
  Config config = {
      .width = keys.Size("hidden_size"),
      .trained_context = keys.Size("max_position_embeddings"),
      .epsilon = keys.Positive("rms_norm_eps"),
      .experts = ReadExperts(keys, keys.Has("num_experts") ? "num_experts" : "num_local_experts",
                             keys.Has("top_k_experts") ? "top_k_experts" : "num_experts_per_tok",
                             "moe_intermediate_size")};
  LayerConfig layer = {.heads = keys.Size("num_attention_heads"),
                       .hidden_width = keys.Size("intermediate_size"),
                       .has_experts = config.experts.count != 0};
  layer.kv_heads = keys.Size("num_key_value_heads", layer.heads);
  layer.head_size = keys.Size("head_dim", config.width / layer.heads);
  CheckHeads(keys, layer);
  layer.rope = ReadJsonRope(keys, layer.head_size, config.trained_context);
  config.layers.assign(layers, layer);
  if (config.experts.hidden_width == 0) config.experts.hidden_width = layer.hidden_width;
  if (!keys.Has("hidden_activation")) RequireActivation(keys, "hidden_act", "silu");
  keys.Require("is_causal", 1);
  return config;
}

void CheckHeads(Keys& keys, const LayerConfig& layer) {
  if (layer.heads % layer.kv_heads != 0) {
    keys.Fail(
        DataLoss("%d query heads cannot share %d key heads evenly", layer.heads, layer.kv_heads));
  }
  if (layer.head_size % 2 != 0 || layer.head_size > PagedAttention::kMaxHeadSize) {
    keys.Fail(Unimplemented("heads have %d values, but must have an even number, up to %d",
                            layer.head_size, PagedAttention::kMaxHeadSize));
  }
}

void RequireActivation(Keys& keys, std::string_view key, std::string_view activation) {
  const std::string stored = keys.Text(key, activation);
  if (stored == activation) return;
  keys.Fail(Unimplemented("%s is %s, and Nybble runs this architecture only with %s",
                          keys.WholeKey(key), Quoted(stored), activation));
}

void SetWindows(Config& config, int window, LayerPredicate is_local) {
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    config.layers[index].window = is_local(index) ? window : 0;
  }
}

void ReadJsonWindows(Keys& keys, Config& config, int window, LayerPredicate is_local) {
  const std::vector<std::string> types = keys.Texts("layer_types");
  if (!types.empty() && types.size() != config.layers.size()) {
    return keys.Fail(
        DataLoss("layer_types lists %d of %d layers", types.size(), config.layers.size()));
  }
  SetWindows(config, window, [&](int layer) {
    if (types.empty()) return is_local(layer);
    if (types[layer] == "full_attention") return false;
    if (types[layer] != "sliding_attention" || window == 0) {
      keys.Fail(
          Unimplemented("layer_types has %s, with a window of %d", Quoted(types[layer]), window));
    }
    return true;
  });
  if (config.widest_window() != 0 && keys.IsNull("sliding_window")) {
    keys.Fail(DataLoss("sliding_window is null, but some layers have a window"));
  }
}

void ReadGgufWindows(Keys& keys, Config& config, int usual_period) {
  const int window = keys.Size("attention.sliding_window", 0, 0);
  constexpr std::string_view kKey = "attention.sliding_window_pattern";
  const MetadataValue* pattern = keys.Find(kKey);
  if (pattern != nullptr && std::holds_alternative<std::vector<std::int64_t>>(pattern->value)) {
    const std::vector<int> flags = keys.Sizes(kKey, std::ssize(config.layers), {}, 0);
    return SetWindows(config, window, [&](int layer) { return flags[layer] != 0; });
  }
  const int period = keys.Size(kKey, usual_period, 0);
  SetWindows(config, window, [&](int layer) { return period == 0 || (layer + 1) % period != 0; });
}

}  // namespace nybble::models
