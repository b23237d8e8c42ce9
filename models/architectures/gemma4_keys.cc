#include "models/architectures/gemma4_keys.h"

#include <optional>
#include <string>

#include "base/status.h"
#include "models/architectures/gemma.h"

namespace nybble::models {
namespace {

// Each of the last `sharing` layers reads the cache of the last layer of its kind that has one.
void ShareCaches(Keys& keys, Config& config, int sharing) {
  std::optional<int> last_local;
  std::optional<int> last_global;
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    LayerConfig& layer = config.layers[index];
    CheckHeads(keys, layer);
    std::optional<int>& owner = layer.window != 0 ? last_local : last_global;
    if (index < std::ssize(config.layers) - sharing) {
      owner = index;
    } else if (owner && config.layers[*owner].head_size == layer.head_size) {
      layer.cache_owner = owner;
      layer.kv_heads = config.layers[*owner].kv_heads;
    } else {
      keys.Fail(DataLoss("layer %d has no cache, and no earlier layer of its kind has one", index));
    }
  }
}

// transformers 5 lists what differs in each layer. Published files have keys for global layers.
void ReadGemma4Heads(Keys& keys, Config& config) {
  Keys listed = keys.Within("per_layer_config");
  for (LayerConfig& layer : config.layers) {
    if (layer.window != 0 || listed.HasAny() || keys.IsNull("per_layer_config")) continue;
    layer.head_size = keys.Size("global_head_dim", 512);
    if (keys.Flag("attention_k_eq_v", false)) {
      layer.kv_heads = keys.Size("num_global_key_value_heads", layer.kv_heads);
    }
  }
  for (const std::string& name : listed.Names()) {
    const int index = LeadingNumber(name).value_or(-1);
    const bool is_layer = index >= 0 && index < std::ssize(config.layers);
    if (is_layer && name.ends_with(".head_dim")) {
      config.layers[index].head_size = listed.Size(name);
    } else if (is_layer && name.ends_with(".num_key_value_heads")) {
      config.layers[index].kv_heads = listed.Size(name);
    } else {
      listed.Refuse(name);
    }
  }
}

}  // namespace

Config ReadGemma4Gguf(Keys& keys) {
  Config config = ReadGemmaGguf(keys);
  const int local_size = keys.Size("attention.key_length_swa");
  keys.Require("attention.value_length_swa", local_size);
  keys.Ignore("rope.dimension_count_swa");
  for (LayerConfig& layer : config.layers) {
    if (layer.window == 0) continue;
    layer.head_size = local_size;
    layer.rope = ReadGgufLocalRope(keys, local_size);
  }
  ShareCaches(keys, config, keys.Size("attention.shared_kv_layers", 0, 0));
  config.layer_input_width = keys.Size("embedding_length_per_layer_input", 0, 0);
  config.score_scale = 1;
  return config;
}

Config ReadGemma4Json(Keys& keys) {
  keys.AssumeSizes({{"num_hidden_layers", 30}});
  Config config = ReadGemmaJson(keys);
  if (keys.Text("use_bidirectional_attention", "") != "vision") {
    keys.Refuse("use_bidirectional_attention");
  }
  ReadJsonWindows(keys, config, keys.Size("sliding_window", 512),
                  [](int layer) { return (layer + 1) % kGemmaPeriod != 0; });
  config.layers.back().window = 0;  // transformers overrules the file.
  ReadGemma4Heads(keys, config);
  ShareCaches(keys, config, keys.Size("num_kv_shared_layers", 0, 0));
  RequireJsonRope(keys, "full_attention");
  ReadGemmaJsonRopes(keys, config);
  for (LayerConfig& layer : config.layers) {
    layer.has_experts = layer.has_experts && keys.Flag("enable_moe_block", false);
    if (layer.cache_owner && keys.Flag("use_double_wide_mlp", false)) layer.hidden_width *= 2;
  }
  config.layer_input_width = keys.Size("hidden_size_per_layer_input", 256, 0);
  config.score_scale = 1;
  return config;
}

}  // namespace nybble::models
