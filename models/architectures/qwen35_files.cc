#include "models/architectures/qwen35_files.h"

#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "models/checkpoints/config_keys.h"
#include "models/checkpoints/folder.h"
#include "models/checkpoints/sources.h"
#include "nybble/sharding.h"

namespace nybble::models {
namespace {

constexpr int kAttentionInterval = 4;

void SetDeltaNets(Keys& keys, Config& config, const DeltaNetConfig& net,
                  LayerPredicate is_recurrent) {
  if (net.value_heads % net.key_heads != 0) {
    keys.Fail(DataLoss("%d value heads cannot share %d key heads evenly", net.value_heads,
                       net.key_heads));
  }
  if (net.head_size % 8 != 0 || net.head_size > GatedDeltaRule::kMaxHeadSize) {
    keys.Fail(
        Unimplemented("a delta net's heads have %d values, but must have a multiple of 8, up to %d",
                      net.head_size, GatedDeltaRule::kMaxHeadSize));
  }
  if (net.taps < 2 || net.taps > CausalConvolution::kMostTaps) {
    keys.Fail(Unimplemented("a convolution is over %d tokens, but must be over 2 to %d", net.taps,
                            CausalConvolution::kMostTaps));
  }
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    if (is_recurrent(index)) config.layers[index].delta_net = net;
  }
}

void AssumeQwen35Keys(Keys& keys, bool has_experts) {
  keys.Assume("rms_norm_eps", {1e-6});
  if (!keys.IsNull("partial_rotary_factor")) keys.Assume("partial_rotary_factor", {0.25});
  keys.AssumeSizes({{"num_attention_heads", 16},
                    {"head_dim", 256},
                    {"max_position_embeddings", 32768},
                    {"linear_num_key_heads", 16},
                    {"linear_num_value_heads", 32},
                    {"linear_key_head_dim", 128},
                    {"linear_conv_kernel_dim", 4}});
  if (!has_experts) {
    return keys.AssumeSizes({{"num_hidden_layers", 32},
                             {"hidden_size", 4096},
                             {"intermediate_size", 12288},
                             {"num_key_value_heads", 4}});
  }
  keys.Assume("intermediate_size", {std::int64_t{1}});  // It is not used.
  keys.AssumeSizes({{"num_hidden_layers", 40},
                    {"hidden_size", 2048},
                    {"num_key_value_heads", 2},
                    {"num_local_experts", 256},
                    {"num_experts_per_tok", 8},
                    {"moe_intermediate_size", 512},
                    {"shared_expert_intermediate_size", 512}});
}

// One layer's matrices, each with its bias and its adapter. One that is not there is passed over.
class LayerArranger {
 public:
  using Parts = std::vector<std::pair<std::string, std::int64_t>>;  // Names, and numbers of rows.

  LayerArranger(TensorMap& tensors, int index)
      : tensors_(tensors), prefix_(absl::StrFormat("blk.%d.", index)) {}

  void Rename(const std::string& from, const std::string& to) {
    for (const char* ending : kEndings) {
      if (auto entry = tensors_.extract(prefix_ + from + ending)) Put(to + ending, entry.mapped());
    }
  }

  // The rows of `whole` are those of each part in turn, and all that `repeats` times.
  void Split(const std::string& whole, const Parts& parts, std::int64_t repeats = 1) {
    std::int64_t period = 0;
    for (const auto& [name, rows] : parts) period += rows;
    const std::string stem = prefix_ + whole;
    for (const std::string ending : kEndings) {
      const auto entry = tensors_.extract(stem + ending);
      std::int64_t first = 0;
      for (const auto& [name, rows] : parts) {
        if (!entry) break;
        Put(name + ending, ending == ".weight.lora_a" ? entry.mapped()
                                                      : Cut(entry.mapped(), ending == ".bias",
                                                            {first, rows}, period, repeats));
        first += rows;
      }
    }
  }

  void DropAll() {
    auto each = tensors_.lower_bound(prefix_);
    while (each != tensors_.end() && each->first.starts_with(prefix_)) each = tensors_.erase(each);
  }

  const absl::Status& status() const { return status_; }

 private:
  static constexpr const char* kEndings[] = {".weight", ".bias", ".weight.lora_a",
                                             ".weight.lora_b"};

  static absl::StatusOr<WeightsSource> Cut(WeightsSource whole, bool is_bias, ShardRange first,
                                           std::int64_t period, std::int64_t repeats) {
    const std::string name = whole.name();
    if (is_bias) {
      NYBBLE_ASSIGN_OR_RETURN(const std::vector<float> values, DecodeAll(whole));
      NYBBLE_ASSIGN_OR_RETURN(whole, FromFloats(values, std::ssize(values)));
    }
    if (whole.info().outputs != period * repeats) {
      return DataLoss("tensor %s has %d outputs, but the model's sizes make it %d", Quoted(name),
                      whole.info().outputs, period * repeats);
    }
    std::vector<ShardRange> ranges(repeats, first);
    for (std::int64_t i = 0; i < repeats; ++i) ranges[i].first += i * period;
    NYBBLE_ASSIGN_OR_RETURN(WeightsSource part, TakeOutputs(whole, ranges));
    if (is_bias) {
      NYBBLE_ASSIGN_OR_RETURN(const std::vector<float> values, DecodeAll(part));
      NYBBLE_ASSIGN_OR_RETURN(part, FromFloats(values, 1));
    }
    return part.Named(name);
  }

  void Put(const std::string& name, const absl::StatusOr<WeightsSource>& source) {
    status_.Update(source.status());
    if (!source.ok()) return;
    if (const auto [entry, is_new] = tensors_.emplace(prefix_ + name, *source); !is_new) {
      status_.Update(DataLoss("%s and %s hold the same tensor", Quoted(entry->second.name()),
                              Quoted(source->name())));
    }
  }

  TensorMap& tensors_;
  std::string prefix_;
  absl::Status status_;
};

}  // namespace

Config ReadQwen35Gguf(Keys& keys) {
  Config config = ReadGgufKeys(keys);
  const int stored_layers = static_cast<int>(config.layers.size());
  config.draft_layers = keys.Size("nextn_predict_layers", 0, 0);
  if (config.draft_layers >= stored_layers) {
    keys.Fail(
        DataLoss("it has %d layers, and %d only draft tokens", stored_layers, config.draft_layers));
    return config;
  }
  config.layers.resize(stored_layers - config.draft_layers);
  for (LayerConfig& layer : config.layers) {
    if (layer.has_experts) layer.hidden_width = keys.Size("expert_shared_feed_forward_length");
  }
  const DeltaNetConfig net = {.key_heads = keys.Size("ssm.group_count"),
                              .value_heads = keys.Size("ssm.time_step_rank"),
                              .head_size = keys.Size("ssm.state_size"),
                              .taps = keys.Size("ssm.conv_kernel"),
                              .cycles_keys = true};
  keys.Require("ssm.inner_size", static_cast<double>(net.value_width()));
  const int interval = keys.Size("full_attention_interval", kAttentionInterval);
  constexpr std::string_view kList = "attention.recurrent_layers";
  const std::vector<int> listed =
      keys.Has(kList) ? keys.Sizes(kList, stored_layers, {}, 0) : std::vector<int>();
  SetDeltaNets(keys, config, net, [&](int layer) {
    return listed.empty() ? (layer + 1) % interval != 0 : listed[layer] != 0;
  });
  return config;
}

Config ReadQwen35Json(Keys& keys) {
  keys.Require("attn_output_gate", 1);
  const bool has_experts = keys.Text("model_type") == "qwen3_5_moe_text";
  AssumeQwen35Keys(keys, has_experts);
  Config config = ReadJsonKeys(keys);
  for (LayerConfig& layer : config.layers) {
    if (has_experts) layer.hidden_width = keys.Size("shared_expert_intermediate_size");
  }
  const DeltaNetConfig net = {.key_heads = keys.Size("linear_num_key_heads"),
                              .value_heads = keys.Size("linear_num_value_heads"),
                              .head_size = keys.Size("linear_key_head_dim"),
                              .taps = keys.Size("linear_conv_kernel_dim")};
  keys.Require("linear_value_head_dim", net.head_size);
  const int interval = keys.Size("full_attention_interval", kAttentionInterval);
  const std::vector<std::string> types = keys.Texts("layer_types");
  if (!types.empty() && types.size() != config.layers.size()) {
    keys.Fail(DataLoss("layer_types lists %d of %d layers", types.size(), config.layers.size()));
    return config;
  }
  SetDeltaNets(keys, config, net, [&](int layer) {
    if (types.empty()) return (layer + 1) % interval != 0;
    if (types[layer] == "linear_attention") return true;
    if (types[layer] != "full_attention")
      keys.Fail(Unimplemented("layer_types has %s", Quoted(types[layer])));
    return false;
  });
  return config;
}

absl::Status ConvertQwen35(TensorMap& tensors) {
  TensorMap converted;
  for (auto [stored_name, source] : tensors) {
    std::string name = stored_name;
    const bool is_rate = name.ends_with(".ssm_a.weight");
    if (is_rate || name.ends_with(".ssm_conv1d.weight")) {
      NYBBLE_ASSIGN_OR_RETURN(std::vector<float> values, DecodeAll(source));
      for (float& value : values) value = is_rate ? -std::exp(value) : value;
      // The convolution is stored as a matrix of one row for each channel.
      NYBBLE_ASSIGN_OR_RETURN(const WeightsSource flat, FromFloats(values, source.info().rows()));
      source = flat.Named(source.name());
    }
    if (is_rate) name.erase(name.rfind('.'));
    if (name.ends_with(".ssm_dt.weight")) name = name.substr(0, name.rfind('.')) + ".bias";
    converted.emplace(name, source);
  }
  tensors = std::move(converted);
  return AddOneToNorms(tensors);
}

absl::Status ArrangeQwen35(const Config& config, TensorMap& tensors) {
  const int layers = static_cast<int>(config.layers.size());
  for (int draft = 0; draft < config.draft_layers; ++draft)
    LayerArranger(tensors, layers + draft).DropAll();
  for (int index = 0; index < layers; ++index) {
    const LayerConfig& layer = config.layers[index];
    LayerArranger arranger(tensors, index);
    if (const auto& net = layer.delta_net) {
      arranger.Split("attn_qkv_gate",
                     {{"attn_qkv", net->channels()}, {"attn_gate", net->value_width()}});
      arranger.Split("ssm_beta_alpha",
                     {{"ssm_beta", net->value_heads}, {"ssm_alpha", net->value_heads}});
    } else {
      arranger.Split("attn_qkv", {{"attn_q", 2 * layer.query_width()},
                                  {"attn_k", layer.key_width()},
                                  {"attn_v", layer.key_width()}});
      arranger.Split("attn_q", {{"attn_q", layer.head_size}, {"attn_gate", layer.head_size}},
                     layer.heads);
    }
    arranger.Rename("post_attention_norm", "ffn_norm");
    for (const std::string matrix : {"ffn_gate", "ffn_up", "ffn_down"})
      arranger.Rename(matrix + "_shexp", matrix);
    NYBBLE_RETURN_IF_ERROR(arranger.status());
  }
  return absl::OkStatus();
}

}  // namespace nybble::models
