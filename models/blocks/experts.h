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
  GroupedLinear FromTokens(Flow& flow, const Route& route, const Norm& norm) const;
  // A row for each slot. Those of other ranks' experts are zero.
  TensorView NewSlots(Flow& flow, DType dtype, std::int64_t columns) const;
  // activation(x G^T) * (x U^T), with a row for each slot.
  TensorView Gate(Flow& flow, const Route& route, const Norm& norm, Activation activation) const;
  // y is the weighted sum of hidden D^T + bias, or gains that if it is x.
  void Finish(Flow& flow, const Route& route, const TensorView& hidden, const TensorView& y,
              const TensorView* bias = nullptr) const;

  const Weights* gate() const { return gate_; }  // Null if `up` has its rows first.
  const Weights& up() const { return *up_; }

 private:
  TensorView HeldOffsets(const Route& route) const {
    return route.offsets.Columns(config_.held().first, config_.held().count + 1);
  }

  ExpertsConfig config_;
  const Weights* router_;
  const Weights* gate_ = nullptr;
  const Weights* up_ = nullptr;
  const Weights* down_ = nullptr;
};

// A norm and `Experts::AddTo`.
Flow::Branch PlainExperts(const Tensors& tensors);
// Loads what a layer does with its experts, and runs it, wherever those were placed.
Flow::Branch WithExperts(const Tensors& tensors, Flow::Branch (*load)(const Tensors& tensors));

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_EXPERTS_H_
