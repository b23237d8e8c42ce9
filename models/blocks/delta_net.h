#ifndef NYBBLE_MODELS_BLOCKS_DELTA_NET_H_
#define NYBBLE_MODELS_BLOCKS_DELTA_NET_H_

#include <vector>

#include "models/blocks/flow.h"
#include "models/blocks/head_norm.h"
#include "models/blocks/tensors.h"

namespace nybble::models {

// A norm, the products that make q, k, v and the gates, a short convolution, the gated delta rule,
// a gated norm on each head, and the product of its results.
class DeltaNet {
 public:
  // The layer must have one.
  explicit DeltaNet(const Tensors& tensors);

  // x gains the result.
  void AddTo(Flow& flow) const;

 private:
  int index_;
  DeltaNetConfig net_;
  Norm norm_;
  std::vector<Matrix> inputs_;  // q, k and v, then the results' gate, then b and a.
  const TensorView* taps_;
  const TensorView* rates_;
  const TensorView* a_bias_;
  HeadNorm head_norm_;
  Matrix output_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_DELTA_NET_H_
