#ifndef NYBBLE_MODELS_BLOCKS_FEED_FORWARD_H_
#define NYBBLE_MODELS_BLOCKS_FEED_FORWARD_H_

#include <vector>

#include "models/blocks/flow.h"
#include "models/blocks/tensors.h"

namespace nybble::models {

struct FeedForwardFeatures {
  Activation activation = Activation::kSilu;
  bool is_joined = false;  // "ffn_up" has the gate's rows, and then its own.
};

// A norm and a gated MLP.
class FeedForward {
 public:
  explicit FeedForward(const Tensors& tensors, FeedForwardFeatures features = {});

  TensorView operator()(Flow& flow) const;
  // x gains the result, with no operation of its own for that.
  void AddTo(Flow& flow) const { Run(flow, flow.x()); }

 private:
  void Run(Flow& flow, const TensorView& y) const;
  void RunPart(Flow& flow, const TensorView& y, bool accumulate) const;

  Activation activation_;
  Norm norm_;
  std::vector<Matrix> gate_and_up_;  // One or two.
  Matrix down_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_FEED_FORWARD_H_
