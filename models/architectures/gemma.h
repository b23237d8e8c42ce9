// What Gemma 3 and Gemma 4 share.

#ifndef NYBBLE_MODELS_ARCHITECTURES_GEMMA_H_
#define NYBBLE_MODELS_ARCHITECTURES_GEMMA_H_

#include <cmath>
#include <string>

#include "models/checkpoints/config_keys.h"
#include "models/checkpoints/rope_keys.h"

namespace nybble::models {

// The last layer of each period is global, and the others have a window.
inline constexpr int kGemmaPeriod = 6;

inline void ReadGemmaScales(Keys& keys, Config& config) {
  config.embedding_scale = std::sqrt(static_cast<float>(config.width));
  config.logit_cap = keys.Positive("final_logit_softcapping", 0);
}

// RoPE is still that of the global layers in them all.
inline Config ReadGemmaGguf(Keys& keys) {
  keys.Assume("rope.freq_base", {1e6});
  Config config = ReadGgufKeys(keys);
  ReadGgufWindows(keys, config, kGemmaPeriod);
  ReadGemmaScales(keys, config);
  return config;
}

// Windows and RoPE are left to the caller. Published files leave out what equals these defaults.
inline Config ReadGemmaJson(Keys& keys) {
  keys.AssumeSizes({{"hidden_size", 2304},
                    {"intermediate_size", 9216},
                    {"head_dim", 256},
                    {"num_attention_heads", 8},
                    {"num_key_value_heads", 4},
                    {"max_position_embeddings", 131072}});
  keys.Assume("rms_norm_eps", {1e-6});
  keys.Assume("rope_theta", {1e6});
  keys.Assume("tie_word_embeddings", {true});
  keys.Assume("hidden_activation", {std::string("gelu_pytorch_tanh")});
  RequireActivation(keys, "hidden_activation", "gelu_pytorch_tanh");
  Config config = ReadJsonKeys(keys);
  ReadGemmaScales(keys, config);
  return config;
}

inline void ReadGemmaJsonRopes(Keys& keys, Config& config) {
  for (LayerConfig& layer : config.layers) {
    layer.rope = ReadJsonRope(keys, layer.head_size, config.trained_context,
                              layer.window != 0 ? "sliding_attention" : "full_attention");
  }
}

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_GEMMA_H_
