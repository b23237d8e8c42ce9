// Gemma 4: Gemma 3's layers with a norm on the values, and in some sizes experts beside the MLP, or
// an embedding of each token for each layer.

#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "models/architectures/architecture.h"
#include "models/architectures/gemma4_keys.h"
#include "models/blocks/attention.h"
#include "models/blocks/experts.h"
#include "models/blocks/feed_forward.h"
#include "models/checkpoints/sources.h"

namespace nybble::models {
namespace {

constexpr Activation kGemma4Gate = Activation::kGeluTanh;

// A layer's input is (its own embedding * sqrt(P) + norm(its piece of x M^T / sqrt(W))) / sqrt(2).
Layer Gemma4LayerInputs(const Tensors& tensors) {
  const Config& config = tensors.config();
  const std::int64_t piece = config.layer_input_width;
  if (piece == 0) return {};
  const std::int64_t all = piece * std::ssize(config.layers);
  const Weights* table =
      tensors.LoadWeights("per_layer_token_embd", tensors.vocabulary_size(), all);
  const TensorView* scale = tensors.Constants({std::sqrt(static_cast<float>(piece) / 2)}, all);
  const Matrix mixer = tensors.LoadMatrix("per_layer_model_proj", all, config.width);
  Norm norm = tensors.NormOf(tensors.Floats("per_layer_proj_norm.weight", piece),
                             1 / std::numbers::sqrt2_v<float>);
  norm.epsilon *= static_cast<float>(config.width);  // In place of dividing by sqrt(W).
  return [=](Flow& flow) {
    const TensorView inputs = flow.NewHidden(all);
    flow.Run(Dequantize{.weights = *table, .y = inputs, .rows = flow.pass().tokens});
    flow.Scale(inputs, *scale);
    const TensorView mixed = flow.Product(mixer, flow.x());
    flow.Normed({mixed.data, mixed.dtype, mixed.rows * (all / piece), piece}, norm);
    flow.Shift(inputs, mixed);
    flow.set_layer_inputs(inputs);
  };
}

// x gains norm(projection(GELU(gate(x)) * the layer's input)).
Layer Gemma4InputGate(const Tensors& tensors) {
  const std::int64_t width = tensors.config().width;
  const std::int64_t piece = tensors.config().layer_input_width;
  const Matrix gate = tensors.LoadMatrix("inp_gate", piece, width);
  const Matrix projection = tensors.LoadMatrix("proj", width, piece);
  const Norm after = tensors.LoadNorm("post_norm");
  return [=, first = piece * tensors.index()](Flow& flow) {
    const TensorView gated = flow.Product(gate, flow.x());
    flow.Scale(gated, flow.layer_inputs().Columns(first, piece), kGemma4Gate);
    flow.Gain(flow.Normed(flow.Product(projection, gated), after));
  };
}

// The router has a norm of its own, and each expert a scale for its share.
Flow::Branch Gemma4Experts(const Tensors& tensors) {
  const Config& config = tensors.config();
  const Experts experts(tensors);
  const Norm for_router = tensors.NormOf(tensors.Floats("ffn_gate_inp.scale", config.width),
                                         1 / std::sqrt(static_cast<float>(config.width)));
  const Norm before = tensors.LoadNorm("pre_ffw_norm_2");
  // A matrix of one column, so that `Dequantize` can look an expert's scale up.
  const std::vector<float> values = tensors.Floats("ffn_down_exps.scale", config.experts.count);
  const Weights* scales =
      tensors.Pack(tensors.loader().Check(FromFloats(values, config.experts.count)));
  return [=](Flow& flow, const TensorView& y) {
    const Route route = experts.Choose(flow, for_router);
    const std::int64_t slots = route.source_rows.columns;
    const TensorView chosen = flow.New(DType::kF32, slots, 1);
    flow.Run(Dequantize{.weights = *scales,
                        .y = chosen,
                        .rows = TensorView{route.experts->data, DType::kI32, 1, slots}});
    flow.Scale(route.weights, {chosen.data, DType::kF32, route.weights.rows, route.top});
    experts.Finish(flow, route, experts.Gate(flow, route, before, kGemma4Gate), y);
  };
}

// The MLP, or norm(MLP) + norm(experts).
std::function<TensorView(Flow&)> Gemma4FeedForward(const Tensors& tensors) {
  FeedForward dense(tensors, {.activation = kGemma4Gate});
  if (!tensors.layer().has_experts || !tensors.Has("ffn_gate_inp.weight")) return dense;
  const Flow::Branch experts = WithExperts(tensors, Gemma4Experts);
  const Norm after_dense = tensors.LoadNorm("post_ffw_norm_1");
  const Norm after_experts = tensors.LoadNorm("post_ffw_norm_2");
  return [=](Flow& flow) {
    const TensorView sum = flow.Normed(dense(flow), after_dense);
    const TensorView routed = flow.NewHidden(sum.columns);
    experts(flow, routed);
    flow.Shift(sum, flow.Normed(routed, after_experts));
    return sum;
  };
}

Layer Gemma4Layer(const Tensors& tensors) {
  const SelfAttention attention(tensors, {.head_norms = true, .value_norms = true});
  const Norm after_attention = tensors.LoadNorm("post_attention_norm");
  const auto feed_forward = Gemma4FeedForward(tensors);
  const Norm after_feed_forward = tensors.LoadNorm("post_ffw_norm");
  const Layer gate_input =
      tensors.config().layer_input_width != 0 ? Gemma4InputGate(tensors) : nullptr;
  const TensorView* scale = tensors.Has("layer_output_scale.weight")
                                ? tensors.Constants(tensors.Floats("layer_output_scale.weight", 1),
                                                    tensors.config().width)
                                : nullptr;
  return [=](Flow& flow) {
    flow.Gain(flow.Normed(attention(flow), after_attention));
    flow.Gain(flow.Normed(feed_forward(flow), after_feed_forward));
    if (gate_input) gate_input(flow);
    if (scale != nullptr) flow.Scale(flow.x(), *scale);
  };
}

constexpr std::string_view kGemma4Types[] = {"gemma4_text"};
constexpr TensorName kGemma4Names[] = {
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"},
    {"layers.#.post_attention_layernorm", "blk.#.post_attention_norm"},
    {"layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm"},
    {"layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm"},
    {"layers.#.layer_scalar", "blk.#.layer_output_scale"},
    {"layers.#.per_layer_input_gate", "blk.#.inp_gate"},
    {"layers.#.per_layer_projection", "blk.#.proj"},
    {"layers.#.post_per_layer_input_norm", "blk.#.post_norm"},
    {"layers.#.pre_feedforward_layernorm_2", "blk.#.pre_ffw_norm_2"},
    {"layers.#.post_feedforward_layernorm_1", "blk.#.post_ffw_norm_1"},
    {"layers.#.post_feedforward_layernorm_2", "blk.#.post_ffw_norm_2"},
    {"layers.#.router.proj", "blk.#.ffn_gate_inp"},
    {"layers.#.router.scale", "blk.#.ffn_gate_inp.scale"},
    {"layers.#.router.per_expert_scale", "blk.#.ffn_down_exps.scale"},
    {"layers.#.experts.gate_up_proj", "blk.#.ffn_gate_up_exps"},
    {"layers.#.experts.down_proj", "blk.#.ffn_down_exps"},
    {"layers.#.experts.#.gate_proj", "blk.#.ffn_gate.#"},
    {"layers.#.experts.#.up_proj", "blk.#.ffn_up.#"},
    {"layers.#.experts.#.down_proj", "blk.#.ffn_down.#"}};

}  // namespace

constexpr Architecture kGemma4 = {.name = "gemma4",
                                  .model_types = kGemma4Types,
                                  .read_gguf = ReadGemma4Gguf,
                                  .read_json = ReadGemma4Json,
                                  .load_layer = Gemma4Layer,
                                  .names = kGemma4Names,
                                  .load_input = Gemma4LayerInputs};

}  // namespace nybble::models
