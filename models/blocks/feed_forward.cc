#include "models/blocks/feed_forward.h"

#include <algorithm>

namespace nybble::models {

FeedForward::FeedForward(const Tensors& tensors, FeedForwardFeatures features)
    : activation_(features.activation), norm_(tensors.LoadNorm("ffn_norm")) {
  const std::int64_t width = tensors.config().width;
  const std::int64_t hidden = tensors.layer().hidden_width;
  if (!features.is_joined) gate_and_up_.push_back(tensors.LoadMatrix("ffn_gate", hidden, width));
  gate_and_up_.push_back(
      tensors.LoadMatrix("ffn_up", features.is_joined ? 2 * hidden : hidden, width));
  down_ = tensors.LoadMatrix("ffn_down", width, hidden);
}

TensorView FeedForward::operator()(Flow& flow) const {
  const TensorView y = flow.NewHidden(down_.outputs());
  Run(flow, y);
  return y;
}

void FeedForward::Run(Flow& flow, const TensorView& y) const {
  flow.SumOverRanks(y,
                    [&](const TensorView& to, bool accumulate) { RunPart(flow, to, accumulate); });
}

void FeedForward::RunPart(Flow& flow, const TensorView& y, bool accumulate) const {
  if (down_.is_plain() && std::ranges::all_of(gate_and_up_, &Matrix::is_plain)) {
    return flow.Run(
        GatedMlp{.gate = gate_and_up_.size() == 2 ? *gate_and_up_.front().weights : Weights(),
                 .up = *gate_and_up_.back().weights,
                 .down = *down_.weights,
                 .x = flow.x(),
                 .y = y,
                 .norm = norm_.get(),
                 .activation = activation_,
                 .accumulate = accumulate});
  }
  // A gated product takes no bias or adapter, so the gate is then a pass of its own.
  const std::int64_t width = down_.weights->info().inputs;
  const TensorView both = flow.NewHidden(2 * width);
  const TensorView hidden = flow.NewHidden(width);
  flow.MultiplyEach(gate_and_up_, norm_, both);
  flow.Run(GatedActivation{.gate = both, .y = hidden, .activation = activation_});
  flow.Multiply(down_, hidden, y, {}, accumulate);
}

}  // namespace nybble::models
