#include "models/checkpoints/shard.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "models/checkpoints/sources.h"
#include "nybble/sharding.h"

namespace nybble::models {
namespace {

// Cuts the tensors of one layer. A tensor that the layer lacks is passed over.
class LayerCutter {
 public:
  LayerCutter(TensorMap& tensors, int index, int rank, int ranks)
      : tensors_(tensors), prefix_(absl::StrFormat("blk.%d.", index)), rank_(rank), ranks_(ranks) {}

  // Where there are fewer key heads than ranks, several ranks keep the same one.
  absl::Status CutAttention(LayerConfig& layer) {
    if (layer.heads % ranks_ != 0 ||
        (layer.kv_heads % ranks_ != 0 && ranks_ % layer.kv_heads != 0)) {
      return InvalidArgument("%d query heads and %d key heads cannot be shared evenly by %d ranks",
                             layer.heads, layer.kv_heads, ranks_);
    }
    const LayerConfig whole = layer;
    layer.heads /= ranks_;
    layer.kv_heads = std::max<std::int64_t>(1, layer.kv_heads / ranks_);
    const ShardRange queries = {rank_ * layer.query_width(), layer.query_width()};
    const ShardRange keys = {rank_ * whole.kv_heads / ranks_ * layer.head_size, layer.key_width()};
    const ShardRange joined_keys = {whole.query_width() + keys.first, keys.count};
    CutOutputs("attn_q", {queries});
    CutOutputs("attn_gate", {queries});
    CutOutputs("attn_k", {keys});
    CutOutputs("attn_v", {keys});
    CutOutputs("attn_qkv",
               {queries, joined_keys, {joined_keys.first + whole.key_width(), keys.count}});
    CutVector("attn_sinks.weight", {{rank_ * layer.heads, layer.heads}});
    CutInputs("attn_output", queries);
    return status_;
  }

  // A rank takes a run of value heads. It keeps a key head for each, unless its run shares them as
  // the whole does.
  absl::Status CutDeltaNet(DeltaNetConfig& net) {
    if (net.value_heads % ranks_ != 0) {
      return InvalidArgument("%d value heads cannot be shared evenly by %d ranks", net.value_heads,
                             ranks_);
    }
    const DeltaNetConfig whole = net;
    const std::int64_t sharers = whole.value_heads / whole.key_heads;
    net.value_heads /= ranks_;
    net.key_heads = net.value_heads;
    if (net.cycles_keys && net.value_heads % whole.key_heads == 0) net.key_heads = whole.key_heads;
    if (!net.cycles_keys && net.value_heads % sharers == 0) net.key_heads /= sharers;
    const ShardRange heads = {rank_ * net.value_heads, net.value_heads};
    const ShardRange values = {rank_ * net.value_width(), net.value_width()};
    std::vector<ShardRange> channels;
    for (const std::int64_t start : {std::int64_t{0}, whole.key_width()}) {
      for (std::int64_t own = 0; own < net.key_heads; ++own) {
        const std::int64_t key =
            net.cycles_keys ? (heads.first + own) % whole.key_heads
                            : (heads.first + own * (net.value_heads / net.key_heads)) / sharers;
        channels.push_back({start + key * net.head_size, net.head_size});
      }
    }
    channels.push_back({2 * whole.key_width() + values.first, values.count});
    for (const char* matrix : {"attn_qkv", "ssm_conv1d"}) CutOutputs(matrix, channels);
    for (const char* matrix : {"ssm_alpha", "ssm_beta"}) CutOutputs(matrix, {heads});
    for (const char* vector : {"ssm_a", "ssm_dt.bias"}) CutVector(vector, {heads});
    CutOutputs("attn_gate", {values});
    CutInputs("ssm_out", values);
    return status_;
  }

  absl::Status CutFeedForward(LayerConfig& layer) {
    const auto down = tensors_.find(prefix_ + "ffn_down.weight");
    if (down == tensors_.end()) return absl::OkStatus();
    NYBBLE_ASSIGN_OR_RETURN(const ShardRange hidden,
                            RangeOf(down->second.info(), {ShardAxis::kInputs, rank_, ranks_}));
    std::vector<ShardRange> up = {hidden};
    if (!tensors_.contains(prefix_ + "ffn_gate.weight"))
      up.push_back({layer.hidden_width + hidden.first, hidden.count});
    CutOutputs("ffn_gate", {hidden});
    CutOutputs("ffn_up", up);
    CutInputs("ffn_down", hidden);
    layer.hidden_width = hidden.count;
    return status_;
  }

  absl::Status CutExperts(ShardRange held) {
    for (const std::string name :
         {"ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps", "ffn_down_exps"}) {
      Replace(name + ".weight",
              [&](const WeightsSource& whole) { return TakeExperts(whole, held); });
      Replace(name + ".bias",
              [&](const WeightsSource& whole) { return TakeOutputs(whole, {&held, 1}); });
    }
    return status_;
  }

 private:
  template <typename Cut>
  void Replace(const std::string& name, const Cut& cut) {
    const auto entry = tensors_.find(prefix_ + name);
    if (entry == tensors_.end()) return;
    const absl::StatusOr<WeightsSource> part = cut(entry->second);
    status_.Update(part.status());
    if (part.ok()) entry->second = part->Named(entry->second.name());
  }

  void CutVector(const std::string& name, const std::vector<ShardRange>& ranges) {
    Replace(name, [&](const WeightsSource& whole) -> absl::StatusOr<WeightsSource> {
      NYBBLE_ASSIGN_OR_RETURN(const std::vector<float> values, DecodeAll(whole));
      std::vector<float> kept;
      for (const auto& [first, count] : ranges) {
        kept.insert(kept.end(), values.begin() + first, values.begin() + first + count);
      }
      return FromFloats(kept, 1);
    });
  }

  void CutOutputs(const std::string& matrix, const std::vector<ShardRange>& ranges) {
    for (const char* ending : {".weight", ".weight.lora_b"}) {
      Replace(matrix + ending,
              [&](const WeightsSource& whole) { return TakeOutputs(whole, ranges); });
    }
    CutVector(matrix + ".bias", ranges);
  }

  // The ranks' results are added, so only one has the bias.
  void CutInputs(const std::string& matrix, ShardRange range) {
    for (const char* ending : {".weight", ".weight.lora_a"}) {
      Replace(matrix + ending,
              [&](const WeightsSource& whole) { return TakeInputs(whole, range); });
    }
    if (rank_ != 0) tensors_.erase(prefix_ + matrix + ".bias");
  }

  TensorMap& tensors_;
  std::string prefix_;
  int rank_;
  int ranks_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Checkpoint> ShardOf(const Checkpoint& whole, int rank, int ranks) {
  Checkpoint shard = whole;
  ExpertsConfig& experts = shard.config.experts;
  if (experts.count != 0) {
    NYBBLE_ASSIGN_OR_RETURN(experts.share, RangeOf({Format::kF32, 1, 1, experts.count},
                                                   {ShardAxis::kExperts, rank, ranks}));
  }
  for (int index = 0; index < std::ssize(shard.config.layers); ++index) {
    LayerCutter cutter(shard.tensors, index, rank, ranks);
    LayerConfig& layer = shard.config.layers[index];
    NYBBLE_RETURN_IF_ERROR(layer.delta_net ? cutter.CutDeltaNet(*layer.delta_net)
                                           : cutter.CutAttention(layer));
    NYBBLE_RETURN_IF_ERROR(cutter.CutFeedForward(layer));
    NYBBLE_RETURN_IF_ERROR(cutter.CutExperts(experts.held()));
  }
  return shard;
}

}  // namespace nybble::models
