#ifndef NYBBLE_MODELS_BLOCKS_HEAD_NORM_H_
#define NYBBLE_MODELS_BLOCKS_HEAD_NORM_H_

#include "models/blocks/flow.h"
#include "models/blocks/tensors.h"

namespace nybble::models {

// A norm on each head of a row. Only `Rope` has that, and here it turns nothing.
class HeadNorm {
 public:
  HeadNorm(const Tensors& tensors, const TensorView* weight)
      : norm_{weight, tensors.config().epsilon}, still_pair_(tensors.Constants({kStillPair}, 1)) {}

  void operator()(Flow& flow, const TensorView& x, const TensorView& y) const {
    flow.Run(Rope{.x = x,
                  .y = y,
                  .positions = flow.pass().positions,
                  .head_size = static_cast<int>(norm_.weight->columns),
                  .rotated_size = 2,
                  .divisors = *still_pair_,
                  .head_norm = norm_.get()});
  }

 private:
  Norm norm_;
  const TensorView* still_pair_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_HEAD_NORM_H_
