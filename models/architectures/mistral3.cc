// Ministral 3, Devstral 2 and their kin: Llama's layers, with YaRN, and with queries that grow once
// a text passes the original context.

#include "models/architectures/llama.h"
#include "models/checkpoints/config_keys.h"
#include "models/checkpoints/rope_keys.h"

namespace nybble::models {
namespace {

void SetTemperature(Config& config, float scale) {
  if (scale != 0) config.temperature = {scale, config.layers.front().rope.original_context};
}

Config ReadMistral3Gguf(Keys& keys) {
  Config config = ReadLlamaGguf(keys);
  SetTemperature(config, keys.Positive("attention.temperature_scale", 0));
  return config;
}

Config ReadMistral3Json(Keys& keys) {
  keys.Assume("rms_norm_eps", {1e-5});
  keys.AssumeSizes({{"num_hidden_layers", 34},
                    {"hidden_size", 4096},
                    {"intermediate_size", 14336},
                    {"num_attention_heads", 32},
                    {"num_key_value_heads", 8},
                    {"head_dim", 128},
                    {"max_position_embeddings", 262144}});
  RequireJsonRope(keys);
  Config config = ReadJsonKeys(keys);
  SetTemperature(config, JsonRopeKeys(keys).Positive("llama_4_scaling_beta", 0));
  SetWindows(config, keys.Size("sliding_window", 0, 0), EveryLayer);
  return config;
}

constexpr std::string_view kMistral3Types[] = {"ministral3"};

}  // namespace

constexpr Architecture kMistral3 = {"mistral3", kMistral3Types, ReadMistral3Gguf, ReadMistral3Json,
                                    LlamaLayer};

}  // namespace nybble::models
