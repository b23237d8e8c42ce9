#include "models/checkpoints/random_models.h"

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "models/checkpoints/sources.h"
#include "nybble/testing/random_weights.h"

namespace nybble::models {
namespace {

using Shapes = std::vector<std::pair<std::string, WeightsInfo>>;
using Sizes = std::vector<std::pair<std::string, std::int64_t>>;

absl::StatusOr<Checkpoint> OutlineOf(const std::string& architecture, const Sizes& sizes,
                                     const Metadata::Entries& others) {
  Metadata::Entries keys = {{"general.architecture", {architecture}}};
  const std::string prefix = architecture + ".";
  for (const auto& [name, size] : sizes) keys[prefix + name] = {size};
  for (const auto& [name, value] : others) keys[prefix + name] = value;
  return ReadGgufOutline(Metadata(std::move(keys)));
}

// Names lack their ".weight". Vectors but for biases are as large as norms' weights are.
absl::Status AddRandom(const std::string& prefix, const Shapes& shapes, Checkpoint& checkpoint) {
  for (const auto& [stem, info] : shapes) {
    const bool is_bias = stem.ends_with(".bias");
    const std::string name = prefix + stem + (is_bias ? "" : ".weight");
    // As large as real weights, so that activations stay in f16's range.
    const testing::RandomOptions options = {
        .seed = checkpoint.tensors.size(),
        .magnitude = info.outputs == 1 && !is_bias ? 1.0F : 0.02F};
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source, testing::RandomWeights(info, options));
    checkpoint.tensors.emplace(name, source.Named(name));
  }
  return absl::OkStatus();
}

template <typename ShapesOfLayer>
absl::Status AddRandomLayers(Checkpoint& checkpoint, const ShapesOfLayer& shapes_of) {
  const std::vector<LayerConfig>& layers = checkpoint.config.layers;
  for (int index = 0; index < std::ssize(layers); ++index) {
    NYBBLE_RETURN_IF_ERROR(
        AddRandom(absl::StrFormat("blk.%d.", index), shapes_of(index, layers[index]), checkpoint));
  }
  return absl::OkStatus();
}

WeightsInfo VectorOf(std::int64_t count) { return {Format::kF32, 1, count}; }

// In llama.cpp's Q4_K_M, some matrices get more bits in the first and last eighths of the layers,
// and every third between.
Format MixedFormat(const Config& config, int index) {
  const std::int64_t count = std::ssize(config.layers);
  const bool more_bits =
      index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
  return more_bits ? Format::kQ6_K : Format::kQ4_K;
}

// A dense layer in Q4_K_M.
Shapes MediumLayer(const Config& config, int index, bool has_values = true) {
  const LayerConfig& layer = config.layers[index];
  const Format mixed = MixedFormat(config, index);
  Shapes shapes = {{"attn_norm", VectorOf(config.width)},
                   {"attn_q", {Format::kQ4_K, layer.query_width(), config.width}},
                   {"attn_k", {Format::kQ4_K, layer.key_width(), config.width}},
                   {"attn_v", {mixed, layer.key_width(), config.width}},
                   {"attn_output", {Format::kQ4_K, config.width, layer.query_width()}},
                   {"ffn_norm", VectorOf(config.width)},
                   {"ffn_gate", {Format::kQ4_K, layer.hidden_width, config.width}},
                   {"ffn_up", {Format::kQ4_K, layer.hidden_width, config.width}},
                   {"ffn_down", {mixed, config.width, layer.hidden_width}}};
  std::erase_if(shapes, [&](const auto& shape) { return !has_values && shape.first == "attn_v"; });
  return shapes;
}

absl::StatusOr<Checkpoint> RandomLlama3() {
  constexpr std::int64_t kTokens = 128'256;
  constexpr std::int64_t kWidth = 4096;
  NYBBLE_ASSIGN_OR_RETURN(Checkpoint model,
                          OutlineOf("llama",
                                    {{"block_count", 32},
                                     {"embedding_length", kWidth},
                                     {"context_length", 8192},
                                     {"attention.head_count", 32},
                                     {"attention.head_count_kv", 8},
                                     {"feed_forward_length", 14'336},
                                     {"rope.freq_base", 500'000}},
                                    {{"attention.layer_norm_rms_epsilon", {1e-5}}}));
  NYBBLE_RETURN_IF_ERROR(AddRandom("",
                                   {{"token_embd", {Format::kQ4_K, kTokens, kWidth}},
                                    {"output_norm", VectorOf(kWidth)},
                                    {"output", {Format::kQ6_K, kTokens, kWidth}}},
                                   model));
  NYBBLE_RETURN_IF_ERROR(AddRandomLayers(model, [&](int index, const LayerConfig& /*layer*/) {
    return MediumLayer(model.config, index);
  }));
  return model;
}

absl::StatusOr<Checkpoint> RandomGemma4() {
  constexpr std::int64_t kWidth = 5376;
  std::vector<std::int64_t> kv_heads(60, 16);
  for (std::size_t global = 5; global < kv_heads.size(); global += 6) kv_heads[global] = 4;
  NYBBLE_ASSIGN_OR_RETURN(Checkpoint model, OutlineOf("gemma4",
                                                      {{"block_count", 60},
                                                       {"embedding_length", kWidth},
                                                       {"context_length", 262'144},
                                                       {"attention.head_count", 32},
                                                       {"attention.key_length", 512},
                                                       {"attention.key_length_swa", 256},
                                                       {"attention.sliding_window", 1024},
                                                       {"feed_forward_length", 21'504},
                                                       {"final_logit_softcapping", 30}},
                                                      {{"attention.layer_norm_rms_epsilon", {1e-6}},
                                                       {"attention.head_count_kv", {kv_heads}}}));
  NYBBLE_RETURN_IF_ERROR(AddRandom(
      "", {{"token_embd", {Format::kQ6_K, 262'144, kWidth}}, {"output_norm", VectorOf(kWidth)}},
      model));
  NYBBLE_RETURN_IF_ERROR(AddRandomLayers(model, [&](int index, const LayerConfig& layer) {
    Shapes shapes = MediumLayer(model.config, index, /*has_values=*/layer.window != 0);
    shapes.insert(shapes.end(), {{"attn_q_norm", VectorOf(layer.head_size)},
                                 {"attn_k_norm", VectorOf(layer.head_size)},
                                 {"post_attention_norm", VectorOf(kWidth)},
                                 {"post_ffw_norm", VectorOf(kWidth)},
                                 {"layer_output_scale", VectorOf(1)}});
    return shapes;
  }));
  return model;
}

// Its experts are MXFP4, and its other matrices Q8_0.
absl::StatusOr<Checkpoint> RandomGptOss() {
  constexpr std::int64_t kTokens = 201'088;
  constexpr std::int64_t kWidth = 2880;  // An expert's too.
  constexpr std::int64_t kExperts = 32;
  NYBBLE_ASSIGN_OR_RETURN(Checkpoint model,
                          OutlineOf("gpt-oss",
                                    {{"block_count", 24},
                                     {"embedding_length", kWidth},
                                     {"context_length", 131'072},
                                     {"attention.head_count", 64},
                                     {"attention.head_count_kv", 8},
                                     {"attention.key_length", 64},
                                     {"attention.sliding_window", 128},
                                     {"feed_forward_length", kWidth},
                                     {"expert_count", kExperts},
                                     {"expert_used_count", 4},
                                     {"rope.freq_base", 150'000},
                                     {"rope.scaling.factor", 32},
                                     {"rope.scaling.original_context_length", 4096}},
                                    {{"attention.layer_norm_rms_epsilon", {1e-5}},
                                     {"rope.scaling.type", {std::string("yarn")}}}));
  NYBBLE_RETURN_IF_ERROR(AddRandom("",
                                   {{"token_embd", {Format::kQ8_0, kTokens, kWidth}},
                                    {"output_norm", VectorOf(kWidth)},
                                    {"output", {Format::kQ8_0, kTokens, kWidth}}},
                                   model));
  NYBBLE_RETURN_IF_ERROR(AddRandomLayers(model, [&](int /*index*/, const LayerConfig& layer) {
    const WeightsInfo stack = {Format::kMXFP4, kWidth, kWidth, kExperts};
    Shapes shapes = {{"attn_norm", VectorOf(kWidth)},
                     {"attn_sinks", VectorOf(layer.heads)},
                     {"post_attention_norm", VectorOf(kWidth)}};
    for (const auto& [name, info] :
         Shapes{{"attn_q", {Format::kQ8_0, layer.query_width(), kWidth}},
                {"attn_k", {Format::kQ8_0, layer.key_width(), kWidth}},
                {"attn_v", {Format::kQ8_0, layer.key_width(), kWidth}},
                {"attn_output", {Format::kQ8_0, kWidth, layer.query_width()}},
                {"ffn_gate_inp", {Format::kF32, kExperts, kWidth}},
                {"ffn_gate_exps", stack},
                {"ffn_up_exps", stack},
                {"ffn_down_exps", stack}}) {
      shapes.insert(shapes.end(),
                    {{name, info}, {name + ".bias", {Format::kF32, info.experts, info.outputs}}});
    }
    return shapes;
  }));
  return model;
}

// In Q4_K_M, with its tensors as `ArrangeQwen35` leaves them.
absl::StatusOr<Checkpoint> RandomQwen35() {
  constexpr std::int64_t kTokens = 248'320;
  constexpr std::int64_t kWidth = 2048;
  constexpr std::int64_t kExperts = 256;
  constexpr std::int64_t kHidden = 512;
  NYBBLE_ASSIGN_OR_RETURN(Checkpoint model,
                          OutlineOf("qwen35moe",
                                    {{"block_count", 40},
                                     {"embedding_length", kWidth},
                                     {"context_length", 262'144},
                                     {"attention.head_count", 16},
                                     {"attention.head_count_kv", 2},
                                     {"attention.key_length", 256},
                                     {"expert_count", kExperts},
                                     {"expert_used_count", 8},
                                     {"expert_feed_forward_length", kHidden},
                                     {"expert_shared_feed_forward_length", kHidden},
                                     {"rope.dimension_count", 64},
                                     {"rope.freq_base", 10'000'000},
                                     {"ssm.conv_kernel", 4},
                                     {"ssm.group_count", 16},
                                     {"ssm.state_size", 128},
                                     {"ssm.time_step_rank", 32}},
                                    {{"attention.layer_norm_rms_epsilon", {1e-6}}}));
  NYBBLE_RETURN_IF_ERROR(AddRandom("",
                                   {{"token_embd", {Format::kQ4_K, kTokens, kWidth}},
                                    {"output_norm", VectorOf(kWidth)},
                                    {"output", {Format::kQ6_K, kTokens, kWidth}}},
                                   model));
  NYBBLE_RETURN_IF_ERROR(AddRandomLayers(model, [&](int index, const LayerConfig& layer) {
    const Format mixed = MixedFormat(model.config, index);
    Shapes shapes = MediumLayer(model.config, index);
    shapes.insert(shapes.end(), {{"ffn_gate_inp", {Format::kF32, kExperts, kWidth}},
                                 {"ffn_gate_inp_shexp", VectorOf(kWidth)},
                                 {"ffn_gate_exps", {Format::kQ4_K, kHidden, kWidth, kExperts}},
                                 {"ffn_up_exps", {Format::kQ4_K, kHidden, kWidth, kExperts}},
                                 {"ffn_down_exps", {mixed, kWidth, kHidden, kExperts}}});
    if (!layer.delta_net) {
      shapes.insert(shapes.end(), {{"attn_gate", {Format::kQ4_K, layer.query_width(), kWidth}},
                                   {"attn_q_norm", VectorOf(layer.head_size)},
                                   {"attn_k_norm", VectorOf(layer.head_size)}});
      return shapes;
    }
    const DeltaNetConfig& net = *layer.delta_net;
    std::erase_if(shapes, [](const auto& shape) {
      return shape.first.starts_with("attn_") && shape.first != "attn_norm";
    });
    shapes.insert(shapes.end(), {{"attn_qkv", {mixed, net.channels(), kWidth}},
                                 {"attn_gate", {Format::kQ4_K, net.value_width(), kWidth}},
                                 {"ssm_beta", {Format::kQ4_K, net.value_heads, kWidth}},
                                 {"ssm_alpha", {Format::kQ4_K, net.value_heads, kWidth}},
                                 {"ssm_conv1d", {Format::kF32, net.channels(), net.taps}},
                                 {"ssm_dt.bias", VectorOf(net.value_heads)},
                                 {"ssm_norm", VectorOf(net.head_size)},
                                 {"ssm_out", {Format::kQ4_K, kWidth, net.value_width()}}});
    return shapes;
  }));
  // A random rate could be positive, and the state would then grow without bound.
  for (int index = 0; index < std::ssize(model.config.layers); ++index) {
    const std::optional<DeltaNetConfig>& net = model.config.layers[index].delta_net;
    if (!net) continue;
    NYBBLE_ASSIGN_OR_RETURN(WeightsSource rates,
                            FromFloats(std::vector<float>(net->value_heads, -0.1F), 1));
    model.tensors.emplace(absl::StrFormat("blk.%d.ssm_a", index), std::move(rates));
  }
  return model;
}

constexpr std::array kRandomModels = {
    std::pair("llama3-8b", &RandomLlama3), std::pair("gemma4-31b", &RandomGemma4),
    std::pair("gpt-oss-20b", &RandomGptOss), std::pair("qwen3.5-35b-a3b", &RandomQwen35)};

}  // namespace

absl::StatusOr<Checkpoint> RandomCheckpoint(std::string_view name) {
  for (const auto& [known, make] : kRandomModels) {
    if (name == known) return make();
  }
  return NotFound("%s is not one of %s", Quoted(name), RandomModelNames());
}

std::string RandomModelNames() {
  std::string names;
  for (const auto& [name, make] : kRandomModels)
    names.append(names.empty() ? "" : ", ").append(name);
  return names;
}

}  // namespace nybble::models
