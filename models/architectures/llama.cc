// Llama 1 to 3, Mistral and Mixtral.

#include "models/architectures/llama.h"

#include <string>

#include "models/blocks/experts.h"
#include "models/blocks/feed_forward.h"
#include "models/checkpoints/config_keys.h"

namespace nybble::models {

Layer PreNormLayer(const Tensors& tensors, AttentionFeatures features) {
  const SelfAttention attention(tensors, features);
  if (!tensors.layer().has_experts) {
    return [attention, feed_forward = FeedForward(tensors)](Flow& flow) {
      attention.AddTo(flow);
      feed_forward.AddTo(flow);
    };
  }
  return [attention, experts = WithExperts(tensors, PlainExperts)](Flow& flow) {
    attention.AddTo(flow);
    experts(flow, flow.x());
  };
}

// The converter reorders the rows of q and k, so that RoPE pairs neighbours.
Config ReadLlamaGguf(Keys& keys) { return ReadGgufKeys(keys, RopePairs::kInterleaved); }

namespace {

Config ReadLlamaJson(Keys& keys) {
  const std::string type = keys.Text("model_type");
  keys.Assume("rms_norm_eps", {type == "mixtral" ? 1e-5 : 1e-6});
  keys.AssumeSizes({{"num_hidden_layers", 32}, {"hidden_size", 4096}, {"num_attention_heads", 32}});
  if (type == "llama") {
    keys.AssumeSizes({{"intermediate_size", 11008}, {"max_position_embeddings", 2048}});
    return ReadJsonKeys(keys);
  }
  keys.AssumeSizes({{"intermediate_size", 14336},
                    {"max_position_embeddings", 131072},
                    {"num_key_value_heads", 8}});
  if (type == "mixtral") {
    keys.Assume("rope_theta", {1e6});
    keys.AssumeSizes({{"num_local_experts", 8}, {"num_experts_per_tok", 2}});
    Config config = ReadJsonKeys(keys);
    SetWindows(config, keys.Size("sliding_window", 0, 0), EveryLayer);
    return config;
  }
  keys.AssumeSizes({{"sliding_window", 4096}});
  Config config = ReadJsonKeys(keys);
  ReadJsonWindows(keys, config, keys.Size("sliding_window", 0, 0), EveryLayer);
  return config;
}

constexpr std::string_view kLlamaTypes[] = {"llama", "ministral", "mistral", "mixtral"};
constexpr TensorName kMixtralNames[] = {
    {"layers.#.block_sparse_moe.gate", "blk.#.ffn_gate_inp"},
    {"layers.#.block_sparse_moe.experts.#.w1", "blk.#.ffn_gate.#"},
    {"layers.#.block_sparse_moe.experts.#.w2", "blk.#.ffn_down.#"},
    {"layers.#.block_sparse_moe.experts.#.w3", "blk.#.ffn_up.#"}};

}  // namespace

constexpr Architecture kLlama = {"llama",       kLlamaTypes, ReadLlamaGguf,
                                 ReadLlamaJson, LlamaLayer,  kMixtralNames};

}  // namespace nybble::models
