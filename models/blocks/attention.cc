#include "models/blocks/attention.h"

#include <cmath>
#include <string>
#include <utility>

#include "base/status.h"

namespace nybble::models {

SelfAttention::SelfAttention(const Tensors& tensors, AttentionFeatures features)
    : index_(tensors.index()),
      layer_(tensors.layer()),
      score_scale_(tensors.config().score_scale),
      norm_(tensors.LoadNorm("attn_norm")) {
  LoadProjections(tensors, features);
  if (features.head_norms) LoadHeadNorms(tensors);
  LoadDivisors(tensors);
  if (features.value_norms) value_norm_.emplace(tensors, tensors.Constants({1}, layer_.head_size));
  if (features.sinks) sinks_ = tensors.Upload(tensors.Floats("attn_sinks.weight", layer_.heads));
  output_ = tensors.LoadMatrix("attn_output", tensors.config().width, layer_.query_width());
}

void SelfAttention::LoadProjections(const Tensors& tensors, AttentionFeatures features) {
  std::vector<std::pair<std::string, std::int64_t>> matrices = {{"attn_q", layer_.query_width()},
                                                                {"attn_k", layer_.key_width()},
                                                                {"attn_v", layer_.key_width()}};
  if (tensors.Has("attn_qkv.weight")) {
    matrices = {{"attn_qkv", layer_.query_width() + 2 * layer_.key_width()}};
  } else if (layer_.cache_owner) {
    matrices.resize(1);
  } else if (features.value_norms && !tensors.Has("attn_v.weight")) {
    matrices.pop_back();
    values_are_keys_ = true;
  }
  has_gate_ = features.gate;
  if (has_gate_) matrices.emplace_back("attn_gate", layer_.query_width());
  qkv_ = tensors.LoadSideBySide(matrices, tensors.config().width);
  if (!layer_.cache_owner) return;
  for (const char* unused : {"attn_k.weight", "attn_v.weight", "attn_k_norm.weight"}) {
    tensors.loader().Skip(tensors.WholeName(unused));
  }
}

// Each head gets a copy, so that one operation can turn q and k.
void SelfAttention::LoadHeadNorms(const Tensors& tensors) {
  std::vector<float> all;
  const auto add = [&](const char* name, std::int64_t heads) {
    const std::vector<float> weight = tensors.Floats(name, layer_.head_size);
    for (; heads > 0 && !weight.empty(); --heads)
      all.insert(all.end(), weight.begin(), weight.end());
  };
  add("attn_q_norm.weight", layer_.heads);
  if (!layer_.cache_owner) add("attn_k_norm.weight", layer_.kv_heads);
  head_norms_ = tensors.NormOf(all);
}

// The file's own tables, as in Llama 3.1 and Phi-3, multiply the divisors of the configuration.
void SelfAttention::LoadDivisors(const Tensors& tensors) {
  Loader& loader = tensors.loader();
  const RopeConfig& rope = layer_.rope;
  const auto has = [&](const char* table) {
    return rope.takes_tables && loader.Find(table) != nullptr;
  };
  const auto upload = [&](std::vector<float> divisors, const char* table) {
    if (table != nullptr) {
      const std::vector<float> stored = loader.TakeFloats(table, 1, rope.rotated_size / 2);
      divisors.resize(stored.size(), 1);
      for (std::size_t i = 0; i < stored.size(); ++i) divisors[i] *= stored[i];
    }
    for (const float divisor : divisors) {
      if (!std::isnormal(divisor)) loader.Fail(DataLoss("RoPE has a divisor of %g", divisor));
    }
    return tensors.Upload(divisors);
  };
  if (has("rope_factors_long.weight") || has("rope_factors_short.weight")) {
    divisors_ = upload(rope.divisors, "rope_factors_short.weight");
    long_divisors_ = upload(rope.divisors, "rope_factors_long.weight");
  } else {
    divisors_ = upload(rope.divisors, has("rope_freqs.weight") ? "rope_freqs.weight" : nullptr);
    long_divisors_ = upload(rope.long_divisors, nullptr);
  }
}

TensorView SelfAttention::operator()(Flow& flow) const {
  const TensorView heads = Heads(flow);
  const TensorView y = flow.NewHidden(output_.outputs());
  Project(flow, heads, y);
  return y;
}

void SelfAttention::AddTo(Flow& flow) const {
  const TensorView heads = Heads(flow);
  Project(flow, heads, flow.x());
}

void SelfAttention::Project(Flow& flow, const TensorView& heads, const TensorView& y) const {
  flow.SumOverRanks(y, [&](const TensorView& to, bool accumulate) {
    flow.Multiply(output_, heads, to, {}, accumulate);
  });
}

TensorView SelfAttention::Heads(Flow& flow) const {
  const std::int64_t queries = layer_.query_width();
  const std::int64_t keys = layer_.key_width();
  const TensorView qkv = flow.NewForAttention((has_gate_ ? 2 : 1) * queries + 2 * keys);
  flow.MultiplyEach(qkv_, norm_, qkv);
  PagedAttention attention = {
      .scale = score_scale_, .window = layer_.window, .sinks = IfAny(sinks_)};
  if (!layer_.cache_owner) {
    attention.k = qkv.Columns(queries, keys);
    attention.v = qkv.Columns(queries + keys, keys);
  }
  if (value_norm_ && attention.v) {
    (*value_norm_)(flow, values_are_keys_ ? *attention.k : *attention.v, *attention.v);
  }
  const TensorView turned = Rotated(flow, qkv.Columns(0, attention.k ? queries + keys : queries));
  attention.q = turned.Columns(0, queries);
  if (attention.k) attention.k = turned.Columns(queries, keys);
  if (flow.pass().query_scales) flow.Scale(*attention.q, *flow.pass().query_scales);
  const TensorView heads = flow.Attend(index_, attention);
  if (has_gate_) flow.Run(SigmoidGate{qkv.Columns(queries + 2 * keys, queries), heads, heads});
  return flow.Narrow(heads);
}

// It is not in place, so that a GPU can turn the heads inside attention.
TensorView SelfAttention::Rotated(Flow& flow, const TensorView& heads) const {
  const TensorView turned = flow.NewForAttention(heads.columns);
  const RopeConfig& rope = layer_.rope;
  // Cached keys belong to one table, so the engine's context chooses it, and not the text's length.
  const bool is_long = long_divisors_ != nullptr && flow.pass().context > rope.original_context;
  flow.Run(Rope{.x = heads,
                .y = turned,
                .positions = flow.pass().positions,
                .head_size = layer_.head_size,
                .rotated_size = rope.rotated_size,
                .pairs = rope.pairs,
                .base = rope.base,
                .divisors = IfAny(is_long ? long_divisors_ : divisors_),
                .magnitude = rope.magnitude,
                .head_norm = head_norms_ ? std::optional(head_norms_->get()) : std::nullopt});
  return turned;
}

}  // namespace nybble::models
