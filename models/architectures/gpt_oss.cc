// gpt-oss: attention with sinks, local in every other layer, and experts with a clamped gate.

#include <string>
#include <vector>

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

// An expert's hidden values are g * sigmoid(slope * g) * (u + 1), where g is at most the limit and
// u is within it on both sides. No operation clamps, but ReLU does it:
//
//   min(v, limit) = limit - relu(limit - v)        max(v, -limit) = relu(v + limit) - limit
//
// The products give relu(limit - v), from a negated norm and bias. SiLU of slope * g is too large
// by the slope, so u + 1 is divided by that.
class ClampedGate {
 public:
  ClampedGate(const Tensors& tensors, const std::vector<float>& norm)
      : width_(tensors.config().experts.hidden_width),
        negated_norm_(tensors.NormOf(norm, -1)),
        gate_bias_(LimitLess(tensors, "ffn_gate_exps.bias")),
        up_bias_(LimitLess(tensors, "ffn_up_exps.bias")),
        slopes_(tensors.Constants({-kGateSlope, -1}, width_)),
        limits_(tensors.Constants({kGateSlope * kGateLimit, 2 * kGateLimit}, width_)),
        up_slope_(tensors.Constants({1 / kGateSlope}, width_)),
        up_floor_(tensors.Constants({(1 - kGateLimit) / kGateSlope}, width_)) {}

  TensorView operator()(Flow& flow, const Experts& experts, const Route& route) const {
    GroupedLinear product = experts.FromTokens(flow, route, negated_norm_);
    product.activation = Activation::kRelu;
    const TensorView both = experts.NewSlots(flow, DType::kF32, 2 * width_);
    const TensorView gate = both.Columns(0, width_);
    const TensorView up = both.Columns(width_, width_);
    const auto multiply = [&](const Weights& weights, const TensorView& bias, const TensorView& y) {
      product.weights = weights;
      product.bias = bias;
      product.y = y;
      flow.Run(product);
    };
    multiply(*experts.gate(), *gate_bias_, gate);
    multiply(experts.up(), *up_bias_, up);
    flow.Scale(both, *slopes_);
    flow.Shift(both, *limits_);  // Now they are slope * g, and min(u, limit) + limit.
    flow.Scale(up, *up_slope_, Activation::kRelu);
    flow.Shift(up, *up_floor_);
    const TensorView hidden = flow.New(flow.hidden_type(), both.rows, width_);
    flow.Run(GatedActivation{.gate = both, .y = hidden});
    return hidden;
  }

 private:
  static const TensorView* LimitLess(const Tensors& tensors, const std::string& name) {
    const ExpertsConfig& experts = tensors.config().experts;
    std::vector<float> bias = tensors.Floats(name, experts.hidden_width, experts.held().count);
    for (float& value : bias) value = static_cast<float>(kGateLimit - value);
    return tensors.Upload(bias, experts.held().count);
  }

  std::int64_t width_;
  Norm negated_norm_;
  const TensorView* gate_bias_;
  const TensorView* up_bias_;
  const TensorView* slopes_;
  const TensorView* limits_;
  const TensorView* up_slope_;
  const TensorView* up_floor_;
};

Flow::Branch GptOssExperts(const Tensors& tensors) {
  const Config& config = tensors.config();
  const std::int64_t held = config.experts.held().count;
  const std::vector<float> norm_weight = tensors.Floats("post_attention_norm.weight", config.width);
  const Norm norm = tensors.NormOf(norm_weight);
  const Experts experts(tensors);
  if (experts.gate() == nullptr)
    tensors.loader().Fail(Unimplemented("its experts' gate and up are joined"));
  const ClampedGate gate(tensors, norm_weight);
  const TensorView* router_bias =
      tensors.Has("ffn_gate_inp.bias")
          ? tensors.Upload(tensors.Floats("ffn_gate_inp.bias", config.experts.count))
          : nullptr;
  const TensorView* down_bias =
      tensors.Upload(tensors.Floats("ffn_down_exps.bias", config.width, held), held);
  return [=](Flow& flow, const TensorView& y) {
    const Route route = experts.Choose(flow, norm, router_bias);
    experts.Finish(flow, route, gate(flow, experts, route), y, down_bias);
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
