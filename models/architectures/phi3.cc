// Phi-3, Phi-3.5 and Phi-4: Llama's layers with joined matrices, and perhaps LongRoPE on a part of
// each head.

#include "models/architectures/architecture.h"
#include "models/blocks/attention.h"
#include "models/blocks/feed_forward.h"
#include "models/checkpoints/config_keys.h"

namespace nybble::models {
namespace {

Layer Phi3Layer(const Tensors& tensors) {
  const SelfAttention attention(tensors);
  const FeedForward feed_forward(tensors, {.is_joined = true});
  return [=](Flow& flow) {
    attention.AddTo(flow);
    feed_forward.AddTo(flow);
  };
}

// Phi-4-mini states a window that is longer than its context.
Config WithPhi3Window(Config config, int window) {
  if (window < config.trained_context) SetWindows(config, window, EveryLayer);
  return config;
}

Config ReadPhi3Gguf(Keys& keys) {
  const int window = keys.Size("attention.sliding_window", 0, 0);
  return WithPhi3Window(ReadGgufKeys(keys), window);
}

Config ReadPhi3Json(Keys& keys) {
  keys.Assume("rms_norm_eps", {1e-5});
  keys.AssumeSizes({{"num_hidden_layers", 32},
                    {"hidden_size", 3072},
                    {"intermediate_size", 8192},
                    {"num_attention_heads", 32},
                    {"max_position_embeddings", 4096},
                    {"original_max_position_embeddings", 4096}});
  const int window = keys.Size("sliding_window", 0, 0);
  return WithPhi3Window(ReadJsonKeys(keys), window);
}

constexpr std::string_view kPhi3Types[] = {"phi3"};
constexpr TensorName kPhi3Names[] = {{"layers.#.self_attn.qkv_proj", "blk.#.attn_qkv"},
                                     {"layers.#.mlp.gate_up_proj", "blk.#.ffn_up"}};

}  // namespace

constexpr Architecture kPhi3 = {"phi3",       kPhi3Types, ReadPhi3Gguf,
                                ReadPhi3Json, Phi3Layer,  kPhi3Names};

}  // namespace nybble::models
