// Qwen3.5: a gated delta net in three layers of four, and gated attention in the other. With
// experts, the MLP is one more that every token takes, with a gate of its own.

#include "models/architectures/architecture.h"
#include "models/architectures/qwen35_files.h"
#include "models/blocks/attention.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/experts.h"
#include "models/blocks/feed_forward.h"

namespace nybble::models {
namespace {

template <typename Block>
Layer Adding(const Block& block) {
  return [block](Flow& flow) { block.AddTo(flow); };
}

Layer SharedAndRoutedExperts(const Tensors& tensors) {
  const FeedForward shared(tensors);
  const Norm norm = tensors.LoadNorm("ffn_norm");
  const Matrix voter = tensors.LoadMatrix("ffn_gate_inp_shexp", 1, tensors.config().width);
  const Flow::Branch routed = WithExperts(tensors, PlainExperts);
  return [=](Flow& flow) {
    const TensorView votes = flow.New(DType::kF32, flow.x().rows, 1);
    flow.Multiply(voter, flow.x(), votes, norm.get());
    const TensorView result = shared(flow);
    routed(flow, flow.x());
    flow.Run(SigmoidGate{.gate = votes, .x = result, .y = flow.x(), .accumulate = true});
  };
}

Layer Qwen35Layer(const Tensors& tensors) {
  const Layer mix = tensors.layer().delta_net
                        ? Adding(DeltaNet(tensors))
                        : Adding(SelfAttention(tensors, {.head_norms = true, .gate = true}));
  const Layer feed =
      tensors.layer().has_experts ? SharedAndRoutedExperts(tensors) : Adding(FeedForward(tensors));
  return [=](Flow& flow) {
    mix(flow);
    feed(flow);
  };
}

constexpr std::string_view kQwen35Types[] = {"qwen3_5_text"};
constexpr std::string_view kQwen35MoeTypes[] = {"qwen3_5_moe_text"};
constexpr TensorName kQwen35Names[] = {
    {"layers.#.linear_attn.in_proj_qkv", "blk.#.attn_qkv"},
    {"layers.#.linear_attn.in_proj_z", "blk.#.attn_gate"},
    {"layers.#.linear_attn.in_proj_b", "blk.#.ssm_beta"},
    {"layers.#.linear_attn.in_proj_a", "blk.#.ssm_alpha"},
    {"layers.#.linear_attn.conv1d", "blk.#.ssm_conv1d"},
    {"layers.#.linear_attn.A_log", "blk.#.ssm_a"},
    {"layers.#.linear_attn.dt_bias", "blk.#.ssm_dt"},
    {"layers.#.linear_attn.norm", "blk.#.ssm_norm"},
    {"layers.#.linear_attn.out_proj", "blk.#.ssm_out"},
    {"layers.#.mlp.shared_expert.gate_proj", "blk.#.ffn_gate_shexp"},
    {"layers.#.mlp.shared_expert.up_proj", "blk.#.ffn_up_shexp"},
    {"layers.#.mlp.shared_expert.down_proj", "blk.#.ffn_down_shexp"},
    {"layers.#.mlp.shared_expert_gate", "blk.#.ffn_gate_inp_shexp"}};

constexpr Architecture Qwen35Named(std::string_view name, std::span<const std::string_view> types) {
  return {.name = name,
          .model_types = types,
          .read_gguf = ReadQwen35Gguf,
          .read_json = ReadQwen35Json,
          .load_layer = Qwen35Layer,
          .names = kQwen35Names,
          .convert = ConvertQwen35,
          .arrange = ArrangeQwen35};
}

}  // namespace

constexpr Architecture kQwen35 = Qwen35Named("qwen35", kQwen35Types);
constexpr Architecture kQwen35Moe = Qwen35Named("qwen35moe", kQwen35MoeTypes);

}  // namespace nybble::models
