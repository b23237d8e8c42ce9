// Gemma 3: a norm on both sides of attention and of the MLP, and five local layers to a global one.

#include <cmath>
#include <vector>

#include "base/status.h"
#include "models/architectures/architecture.h"
#include "models/architectures/gemma.h"
#include "models/blocks/attention.h"
#include "models/blocks/feed_forward.h"
#include "models/checkpoints/folder.h"

namespace nybble::models {
namespace {

Layer Gemma3Layer(const Tensors& tensors) {
  const SelfAttention attention(tensors, {.head_norms = true});
  const Norm after_attention = tensors.LoadNorm("post_attention_norm");
  const FeedForward feed_forward(tensors, {.activation = Activation::kGeluTanh});
  const Norm after_feed_forward = tensors.LoadNorm("post_ffw_norm");
  return [=](Flow& flow) {
    flow.Gain(flow.Normed(attention(flow), after_attention));
    flow.Gain(flow.Normed(feed_forward(flow), after_feed_forward));
  };
}

Config ReadGemma3Gguf(Keys& keys) {
  Config config = ReadGemmaGguf(keys);
  for (LayerConfig& layer : config.layers) {
    if (layer.window != 0) layer.rope = ReadGgufLocalRope(keys, layer.head_size);
  }
  // No key says that the 27B scales its scores by width / heads, but only it has 62 layers.
  if (config.layers.size() == 62) {
    const std::int64_t size = config.width / config.layers.front().heads;
    config.score_scale = 1 / std::sqrt(static_cast<float>(size));
  }
  return config;
}

Config ReadGemma3Json(Keys& keys) {
  keys.AssumeSizes({{"num_hidden_layers", 26}});
  Config config = ReadGemmaJson(keys);
  keys.Refuse("use_bidirectional_attention");
  const int period = keys.Size("sliding_window_pattern", kGemmaPeriod);
  ReadJsonWindows(keys, config, keys.Size("sliding_window", 4096),
                  [&](int layer) { return (layer + 1) % period != 0; });
  ReadGemmaJsonRopes(keys, config);
  config.score_scale = 1 / std::sqrt(keys.Positive("query_pre_attn_scalar", 256));
  return config;
}

constexpr std::string_view kGemma3Types[] = {"gemma3_text"};
constexpr TensorName kGemma3Names[] = {
    {"layers.#.post_attention_layernorm", "blk.#.post_attention_norm"},
    {"layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm"},
    {"layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm"}};

}  // namespace

constexpr Architecture kGemma3 = {"gemma3",    kGemma3Types, ReadGemma3Gguf, ReadGemma3Json,
                                  Gemma3Layer, kGemma3Names, AddOneToNorms};

}  // namespace nybble::models
