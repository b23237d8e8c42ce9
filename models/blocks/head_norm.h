#ifndef NYBBLE_MODELS_BLOCKS_HEAD_NORM_H_
#define NYBBLE_MODELS_BLOCKS_HEAD_NORM_H_

#include "models/blocks/flow.h"
#include "models/blocks/tensors.h"

namespace nybble::models {

// A norm on each head of a row. Only `Rope` has that, and here it turns nothing. It is given 8
// values to leave still, since a GPU's fast kernel takes no fewer.
class HeadNorm {
 public:
  HeadNorm(const Tensors& tensors, const TensorView* weight)
      : norm_{weight, tensors.config().epsilon},
        still_pairs_(
            tensors.Constants({kStillPair}, weight != nullptr && weight->columns >= 8 ? 4 : 1)) {}

  void operator()(Flow& flow, const TensorView& x, const TensorView& y) const {
    flow.Run(Rope{.x = x,
                  .y = y,
                  .positions = flow.pass().positions,
                  .head_size = static_cast<int>(norm_.weight->columns),
                  .rotated_size = 2 * static_cast<int>(still_pairs_->columns),
                  .pairs = RopePairs::kInterleaved,
                  .divisors = *still_pairs_,
                  .head_norm = norm_.get()});
  }

 private:
  Norm norm_;
  const TensorView* still_pairs_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_HEAD_NORM_H_
