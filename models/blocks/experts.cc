#include "models/blocks/experts.h"

namespace nybble::models {

Experts::Experts(const Tensors& tensors)
    : config_(tensors.config().experts),
      router_(tensors.LoadWeights("ffn_gate_inp", config_.count, tensors.config().width)) {
  const std::int64_t width = tensors.config().width;
  const std::int64_t hidden = config_.hidden_width;
  if (tensors.Has("ffn_gate_up_exps.weight")) {
    up_ = tensors.LoadWeights("ffn_gate_up_exps", 2 * hidden, width, config_.held().count);
  } else {
    gate_ = tensors.LoadWeights("ffn_gate_exps", hidden, width, config_.held().count);
    up_ = tensors.LoadWeights("ffn_up_exps", hidden, width, config_.held().count);
  }
  down_ = tensors.LoadWeights("ffn_down_exps", width, hidden, config_.held().count);
}

void Experts::AddTo(Flow& flow, const Norm& norm) const {
  if (flow.has_ranks()) {
    const Route route = Choose(flow, norm);
    return Finish(flow, route, Gate(flow, route, norm, Activation::kSilu), flow.x());
  }
  flow.Run(MixtureOfExperts{.router = *router_,
                            .top = config_.top,
                            .renormalize = config_.renormalize,
                            .experts = {.gate = gate_ != nullptr ? *gate_ : Weights(),
                                        .up = *up_,
                                        .down = *down_,
                                        .x = flow.x(),
                                        .y = flow.x(),
                                        .norm = norm.get(),
                                        .accumulate = true}});
}

Route Experts::Choose(Flow& flow, const Norm& norm, const TensorView* bias) const {
  const std::int64_t tokens = flow.x().rows;
  const Route route = {.logits = flow.New(DType::kF32, tokens, config_.count),
                       .top = config_.top,
                       .renormalize = config_.renormalize,
                       .weights = flow.New(DType::kF32, tokens, config_.top),
                       .offsets = flow.New(DType::kI32, 1, config_.count + 1),
                       .source_rows = flow.New(DType::kI32, 1, tokens * config_.top),
                       .destination_rows = flow.New(DType::kI32, 1, tokens * config_.top),
                       .experts = flow.New(DType::kI32, tokens, config_.top)};
  flow.Multiply({router_, bias}, flow.x(), route.logits, norm.get());
  flow.Run(route);
  return route;
}

GroupedLinear Experts::FromTokens(Flow& flow, const Route& route, const Norm& norm) const {
  return {.x = flow.x(),
          .offsets = HeldOffsets(route),
          .source_rows = route.source_rows,
          .norm = norm.get()};
}

TensorView Experts::NewSlots(Flow& flow, DType dtype, std::int64_t columns) const {
  const TensorView slots = flow.New(dtype, flow.x().rows * config_.top, columns);
  if (config_.share) flow.Run(Fill{.to = slots});
  return slots;
}

TensorView Experts::Gate(Flow& flow, const Route& route, const Norm& norm,
                         Activation activation) const {
  GroupedLinear product = FromTokens(flow, route, norm);
  product.weights = *up_;
  product.y = NewSlots(flow, flow.hidden_type(), config_.hidden_width);
  product.gating = gate_ != nullptr ? Gating::kMatrix : Gating::kHalves;
  if (gate_ != nullptr) product.gate = *gate_;
  product.activation = activation;
  flow.Run(product);
  return product.y;
}

void Experts::Finish(Flow& flow, const Route& route, const TensorView& hidden, const TensorView& y,
                     const TensorView* bias) const {
  const TensorView results = NewSlots(flow, flow.hidden_type(), y.columns);
  flow.Run(GroupedLinear{.weights = *down_,
                         .x = hidden,
                         .y = results,
                         .offsets = HeldOffsets(route),
                         .destination_rows = route.destination_rows,
                         .bias = IfAny(bias)});
  flow.SumOverRanks(y, [&](const TensorView& to, bool accumulate) {
    flow.Run(Combine{.x = results, .weights = route.weights, .y = to, .accumulate = accumulate});
  });
}

Flow::Branch PlainExperts(const Tensors& tensors) {
  const Norm norm = tensors.LoadNorm("ffn_norm");
  return [norm, experts = Experts(tensors)](Flow& flow, const TensorView& /*x*/) {
    experts.AddTo(flow, norm);
  };
}

Flow::Branch WithExperts(const Tensors& tensors, Flow::Branch (*load)(const Tensors& tensors)) {
  const Tensors there = tensors.OfExperts();
  if (there.side() == tensors.side()) return load(tensors);
  return [branch = load(there)](Flow& flow, const TensorView& y) { flow.RunOnHost(branch, y); };
}

}  // namespace nybble::models
