#include "models/blocks/delta_net.h"

#include <cstdint>

namespace nybble::models {
namespace {

// A file has a row for each channel, and the operation one for each tap.
const TensorView* LoadTaps(const Tensors& tensors, const DeltaNetConfig& net) {
  const std::vector<float> stored = tensors.Floats("ssm_conv1d.weight", net.taps, net.channels());
  std::vector<float> taps(stored.size());
  for (std::int64_t i = 0; i < std::ssize(stored); ++i)
    taps[i % net.taps * net.channels() + i / net.taps] = stored[i];
  return tensors.Upload(taps, net.taps);
}

}  // namespace

DeltaNet::DeltaNet(const Tensors& tensors)
    : index_(tensors.index()),
      net_(tensors.layer().delta_net.value_or(DeltaNetConfig())),
      norm_(tensors.LoadNorm("attn_norm")),
      inputs_(tensors.LoadSideBySide({{"attn_qkv", net_.channels()},
                                      {"attn_gate", net_.value_width()},
                                      {"ssm_beta", net_.value_heads},
                                      {"ssm_alpha", net_.value_heads}},
                                     tensors.config().width)),
      taps_(LoadTaps(tensors, net_)),
      rates_(tensors.Upload(tensors.Floats("ssm_a", net_.value_heads))),
      a_bias_(tensors.Upload(tensors.Floats("ssm_dt.bias", net_.value_heads))),
      head_norm_(tensors, tensors.Upload(tensors.Floats("ssm_norm.weight", net_.head_size))),
      output_(tensors.LoadMatrix("ssm_out", tensors.config().width, net_.value_width())) {}

void DeltaNet::AddTo(Flow& flow) const {
  const std::int64_t keys = net_.key_width();
  const std::int64_t values = net_.value_width();
  const std::int64_t gates = net_.channels() + values;
  const TensorView inputs = flow.NewHidden(gates + 2 * net_.value_heads);
  const TensorView mixed = flow.NewHidden(net_.channels());
  // The results replace v, so that rows of no sequence hold finite values too.
  const TensorView heads = inputs.Columns(2 * keys, values);
  flow.MultiplyEach(inputs_, norm_, inputs);
  flow.Recur(index_, CausalConvolution{.x = inputs.Columns(0, net_.channels()),
                                       .weights = *taps_,
                                       .y = mixed,
                                       .activation = Activation::kSilu});
  flow.Recur(index_, GatedDeltaRule{.q = mixed.Columns(0, keys),
                                    .k = mixed.Columns(keys, keys),
                                    .v = mixed.Columns(2 * keys, values),
                                    .a = inputs.Columns(gates + net_.value_heads, net_.value_heads),
                                    .b = inputs.Columns(gates, net_.value_heads),
                                    .rates = *rates_,
                                    .a_bias = *a_bias_,
                                    .y = heads,
                                    .head_size = net_.head_size,
                                    .cycles_keys = net_.cycles_keys});
  head_norm_(flow, heads, heads);
  flow.Run(
      GatedActivation{.gate = inputs.Columns(net_.channels(), values), .up = heads, .y = heads});
  const TensorView wanted = flow.Narrow(heads);
  flow.SumOverRanks(flow.x(), [&](const TensorView& to, bool accumulate) {
    flow.Multiply(output_, wanted, to, {}, accumulate);
  });
}

}  // namespace nybble::models
