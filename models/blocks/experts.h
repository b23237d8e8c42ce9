#ifndef NYBBLE_MODELS_BLOCKS_EXPERTS_H_
#define NYBBLE_MODELS_BLOCKS_EXPERTS_H_

#include <cstdint>
#include <optional>

#include "models/blocks/flow.h"
#include "models/blocks/tensors.h"

namespace nybble::models {

// A router and its stacks of gated MLPs.
class Experts {
 public:
  explicit Experts(const Tensors& tensors);

  // The usual layer, with SiLU: x gains the weighted sum of each token's experts.
  void AddTo(Flow& flow, const Norm& norm) const;

  // Its steps, for the layers that vary them. A slot is one token's visit to one expert.
  Route Choose(Flow& flow, const Norm& norm, const TensorView* bias = nullptr) const;
  // A product from x to a row for each slot. Its weights and its y are left to the caller.
  static GroupedLinear FromTokens(Flow& flow, const Route& route, const Norm& norm);
  // activation(x G^T) * (x U^T), with a row for each slot.
  TensorView Gate(Flow& flow, const Route& route, const Norm& norm, Activation activation) const;
  // y is, or gains, the weighted sum of hidden D^T + bias.
  void Finish(Flow& flow, const Route& route, const TensorView& hidden, const TensorView& y,
              bool accumulate, const TensorView* bias = nullptr) const;

  const Weights* gate() const { return gate_; }  // Null if `up` has its rows first.
  const Weights& up() const { return *up_; }

 private:
  ExpertsConfig config_;
  const Weights* router_;
  const Weights* gate_ = nullptr;
  const Weights* up_ = nullptr;
  const Weights* down_ = nullptr;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_EXPERTS_H_
