// gpt-oss: attention with sinks, local in every other layer, and experts with a clamped gate.

#include <string>

#include "base/status.h"
#include "models/architectures/architecture.h"
#include "models/blocks/attention.h"
#include "models/blocks/experts.h"
#include "models/checkpoints/config_keys.h"
#include "models/checkpoints/rope_keys.h"
#include "models/checkpoints/sources.h"

namespace nybble::models {
namespace {

constexpr double kGateLimit = 7;
constexpr double kGateSlope = 1.702;

Flow::Branch GptOssExperts(const Tensors& tensors) {
  const Config& config = tensors.config();
  const std::int64_t held = config.experts.held().count;
  const std::int64_t width = config.experts.hidden_width;
  const Norm norm = tensors.LoadNorm("post_attention_norm");
  const Experts experts(tensors);
  if (experts.gate() == nullptr)
    tensors.loader().Fail(Unimplemented("its experts' gate and up are joined"));
  const TensorView* router_bias =
      tensors.Has("ffn_gate_inp.bias")
          ? tensors.Upload(tensors.Floats("ffn_gate_inp.bias", config.experts.count))
          : nullptr;
  const auto load_biases = [&](const std::string& name, std::int64_t columns) {
    return tensors.Upload(tensors.Floats(name + "_exps.bias", columns, held), held);
  };
  const TensorView* gate_bias = load_biases("ffn_gate", width);
  const TensorView* up_bias = load_biases("ffn_up", width);
  const TensorView* down_bias = load_biases("ffn_down", config.width);
  return [=](Flow& flow, const TensorView& y) {
    const TensorView gate = experts.NewSlots(flow, flow.hidden_type(), width);
    const TensorView up = experts.NewSlots(flow, flow.hidden_type(), width);
    const Route route = experts.Choose(flow, norm, router_bias);
    const auto multiply = [&](const Weights& weights, const TensorView& bias,
                              const TensorView& to) {
      GroupedLinear product = experts.FromTokens(flow, route, norm);
      product.weights = weights;
      product.bias = bias;
      product.y = to;
      flow.Run(product);
    };
    multiply(*experts.gate(), *gate_bias, gate);
    multiply(experts.up(), *up_bias, up);
    flow.Run(ClampedGate{.gate = gate,
                         .up = up,
                         .y = gate,
                         .limit = kGateLimit,
                         .slope = static_cast<float>(kGateSlope)});
    experts.Finish(flow, route, gate, y, down_bias);
  };
}

Layer GptOssLayer(const Tensors& tensors) {
  const SelfAttention attention(tensors, {.sinks = true});
  const Flow::Branch experts = WithExperts(tensors, GptOssExperts);
  return [=](Flow& flow) {
    attention.AddTo(flow);
    experts(flow, flow.x());
  };
}

Config ReadGptOssGguf(Keys& keys) {
  keys.Assume("rope.scaling.yarn_truncate", {false});  // Early files lack the key.
  Config config = ReadGgufKeys(keys);
  ReadGgufWindows(keys, config, 2);
  return config;
}

Config ReadGptOssJson(Keys& keys) {
  keys.Assume("rms_norm_eps", {1e-5});
  keys.Assume("rope_theta", {150'000.0});
  keys.AssumeSizes({{"num_hidden_layers", 36},
                    {"hidden_size", 2880},
                    {"intermediate_size", 2880},
                    {"num_attention_heads", 64},
                    {"num_key_value_heads", 8},
                    {"head_dim", 64},
                    {"max_position_embeddings", 131072},
                    {"num_local_experts", 128},
                    {"num_experts_per_tok", 4}});
  keys.Require("swiglu_limit", kGateLimit);
  keys.Require("swiglu_alpha", kGateSlope);
  RequireJsonRope(keys);
  Config config = ReadJsonKeys(keys);
  ReadJsonWindows(keys, config, keys.Size("sliding_window", 128),
                  [](int layer) { return layer % 2 == 0; });
  return config;
}

// A folder has the gate's and up's rows in turn. Its floats, unlike its blocks, are transposed.
absl::Status PartGptOssExperts(TensorMap& tensors) {
  TensorMap converted;
  for (auto [name, source] : tensors) {
    const Format format = source.info().format;
    if (name.ends_with("_exps.weight") &&
        (format == Format::kF32 || format == Format::kF16 || format == Format::kBF16)) {
      NYBBLE_ASSIGN_OR_RETURN(source, TransposeExperts(source));
    }
    const std::size_t at = name.find("gate_up_exps");
    if (at == std::string::npos) converted.emplace(name, source);
    for (int part = 0; part < 2 && at != std::string::npos; ++part) {
      NYBBLE_ASSIGN_OR_RETURN(WeightsSource half, name.ends_with(".bias")
                                                      ? AlternateColumns(source, part)
                                                      : AlternateRows(source, part));
      converted.emplace(std::string(name).replace(at, 7, part == 0 ? "gate" : "up"),
                        std::move(half));
    }
  }
  tensors = std::move(converted);
  return absl::OkStatus();
}

constexpr std::string_view kGptOssTypes[] = {"gpt_oss"};
constexpr TensorName kGptOssNames[] = {
    {"layers.#.self_attn.sinks", "blk.#.attn_sinks"},
    {"layers.#.post_attention_layernorm", "blk.#.post_attention_norm"},
    {"layers.#.mlp.router", "blk.#.ffn_gate_inp"},
    {"layers.#.mlp.experts.gate_up_proj_bias", "blk.#.ffn_gate_up_exps.bias"},
    {"layers.#.mlp.experts.down_proj_bias", "blk.#.ffn_down_exps.bias"}};

}  // namespace

constexpr Architecture kGptOss = {"gpt-oss",   kGptOssTypes, ReadGptOssGguf,   ReadGptOssJson,
                                  GptOssLayer, kGptOssNames, PartGptOssExperts};

}  // namespace nybble::models
