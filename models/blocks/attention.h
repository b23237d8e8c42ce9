#ifndef NYBBLE_MODELS_BLOCKS_ATTENTION_H_
#define NYBBLE_MODELS_BLOCKS_ATTENTION_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "models/blocks/flow.h"
#include "models/blocks/head_norm.h"
#include "models/blocks/tensors.h"

namespace nybble::models {

struct AttentionFeatures {
  bool head_norms = false;  // On each head of q and k, before RoPE.
  // Each head of v gets a norm without weights. With no matrix of its own, v is made as k is.
  bool value_norms = false;
  bool sinks = false;
  bool gate = false;  // The sigmoid of a product with "attn_gate" multiplies the heads' results.
};

// A norm, the products that make q, k and v, RoPE, attention, and the product of its results.
class SelfAttention {
 public:
  explicit SelfAttention(const Tensors& tensors, AttentionFeatures features = {});

  TensorView operator()(Flow& flow) const;
  // x gains the result, with no operation of its own for that.
  void AddTo(Flow& flow) const;

 private:
  void LoadProjections(const Tensors& tensors, AttentionFeatures features);
  void LoadHeadNorms(const Tensors& tensors);
  void LoadDivisors(const Tensors& tensors);
  TensorView Heads(Flow& flow) const;
  void Project(Flow& flow, const TensorView& heads, const TensorView& y) const;
  TensorView Rotated(Flow& flow, const TensorView& heads) const;

  int index_;
  LayerConfig layer_;
  std::optional<float> score_scale_;
  Norm norm_;
  std::vector<Matrix> qkv_;
  bool values_are_keys_ = false;
  bool has_gate_ = false;           // Its matrix follows those of `qkv_`.
  std::optional<Norm> head_norms_;  // A weight for each column of q and then of k.
  std::optional<HeadNorm> value_norm_;
  const TensorView* divisors_ = nullptr;
  const TensorView* long_divisors_ = nullptr;
  const TensorView* sinks_ = nullptr;
  Matrix output_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_ATTENTION_H_
