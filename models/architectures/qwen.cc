// Qwen2 is Llama with biases on q, k and v. Qwen3 has a norm on each head of q and k instead.

#include <algorithm>
#include <vector>

#include "models/architectures/llama.h"
#include "models/checkpoints/config_keys.h"

namespace nybble::models {
namespace {

Layer Qwen3Layer(const Tensors& tensors) { return PreNormLayer(tensors, {.head_norms = true}); }

Config ReadQwenGguf(Keys& keys) { return ReadGgufKeys(keys); }

Config ReadQwen3MoeGguf(Keys& keys) {
  keys.Size("expert_count");
  Config config = ReadGgufKeys(keys);
  // Early files give only the width of a token's experts together.
  if (keys.Size("expert_feed_forward_length", 0, 0) == 0) {
    config.experts.hidden_width /= std::max(1, config.experts.top);
  }
  return config;
}

int ReadQwenWindow(Keys& keys) {
  return keys.Flag("use_sliding_window", false) ? keys.Size("sliding_window", 0, 0) : 0;
}

void AssumeQwenKeys(Keys& keys) {
  keys.Assume("rms_norm_eps", {1e-6});
  keys.AssumeSizes(
      {{"num_attention_heads", 32}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}});
}

Config ReadQwenJson(Keys& keys) {
  AssumeQwenKeys(keys);
  keys.AssumeSizes({{"num_hidden_layers", 32},
                    {"hidden_size", 4096},
                    {"intermediate_size", 22016},
                    {"num_key_value_heads", 32}});
  if (keys.Text("model_type") == "qwen3") keys.AssumeSizes({{"head_dim", 128}});
  Config config = ReadJsonKeys(keys);
  const int global_layers = keys.Size("max_window_layers", 28, 0);
  ReadJsonWindows(keys, config, ReadQwenWindow(keys),
                  [&](int layer) { return layer >= global_layers; });
  return config;
}

Config ReadQwen3MoeJson(Keys& keys) {
  AssumeQwenKeys(keys);
  keys.AssumeSizes({{"num_hidden_layers", 24},
                    {"hidden_size", 2048},
                    {"intermediate_size", 6144},
                    {"num_key_value_heads", 4},
                    {"num_local_experts", 128},
                    {"num_experts_per_tok", 8},
                    {"moe_intermediate_size", 768}});
  Config config = ReadJsonKeys(keys);
  config.experts.renormalize = keys.Flag("norm_topk_prob", false);
  SetWindows(config, ReadQwenWindow(keys), EveryLayer);
  const int step = keys.Size("decoder_sparse_step", 1);
  const std::vector<double> dense = keys.Numbers("mlp_only_layers");
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    if ((layer + 1) % step != 0 || std::ranges::count(dense, layer) != 0) {
      config.layers[layer].has_experts = false;
    }
  }
  return config;
}

constexpr std::string_view kQwen2Types[] = {"qwen2"};
constexpr std::string_view kQwen3Types[] = {"qwen3"};
constexpr std::string_view kQwen3MoeTypes[] = {"qwen3_moe"};

}  // namespace

constexpr Architecture kQwen2 = {"qwen2", kQwen2Types, ReadQwenGguf, ReadQwenJson, LlamaLayer};
constexpr Architecture kQwen3 = {"qwen3", kQwen3Types, ReadQwenGguf, ReadQwenJson, Qwen3Layer};
constexpr Architecture kQwen3Moe = {"qwen3moe", kQwen3MoeTypes, ReadQwen3MoeGguf, ReadQwen3MoeJson,
                                    Qwen3Layer};

}  // namespace nybble::models
