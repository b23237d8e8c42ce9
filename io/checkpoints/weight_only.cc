// TensorRT-LLM's weight-only checkpoints.

#include "base/status.h"
#include "io/checkpoints/methods.h"

namespace nybble {
namespace {

bool IsKnownToWeightOnly(const Setting& setting) {
  return IsOneOf(setting.key, {// Read here, or told by the tensors.
                               "quant_algo", "quant_method", "group_size", "has_zero_point",
                               "pre_quant_scale", "exclude_modules",
                               // For other algorithms, and for the KV cache.
                               "smoothquant_val", "use_meta_recipe", "kv_cache_quant_algo"});
}

}  // namespace

absl::Status ConfigureWeightOnly(const Settings& settings, QuantizationConfig& config) {
  NYBBLE_ASSIGN_OR_RETURN(const auto has_zeros, settings.Flag("has_zero_point"));
  NYBBLE_ASSIGN_OR_RETURN(const auto has_input_scale, settings.Flag("pre_quant_scale"));
  config.needs_zeros = has_zeros == true;
  config.needs_input_scale = has_input_scale == true;
  config.refusal = settings.RefuseUnknown(IsKnownToWeightOnly);
  return absl::OkStatus();
}

absl::StatusOr<GroupedArrays> DescribeWeightOnly(const QuantizationConfig& config, Parts& parts) {
  const StoredTensor* weight = parts.Find(".weight");
  const StoredTensor* scale = parts.Find(".weights_scaling_factor");
  const StoredTensor* zero = parts.Find(".zero");
  const int bits = config.bit_widths.contains(4) ? 4 : 8;
  const auto [experts, lines, inputs] = ExtentsOf(weight);
  const std::int64_t outputs = lines * 8 / bits;
  Extents scales = ExtentsOf(scale);
  if (scales == Extents{1, experts, outputs})
    scales = {experts, outputs, 1};  // One for each output.
  if (!HasType(weight, "I8") || !FloatType(scale) || experts == 0 ||
      scales != Extents{experts, outputs, scales.columns} ||
      (zero != nullptr &&
       (!HasType(zero, scale->info.type) || zero->info.shape != scale->info.shape))) {
    return parts.Misfit(
        "a TensorRT-LLM layer stored as (out, in), before its kernels rearrange it");
  }
  if (config.needs_zeros && zero == nullptr) {
    return DataLoss("the configuration sets has_zero_point, but it has no zero");
  }
  if (config.needs_input_scale && !parts.Has(".prequant_scaling_factor")) {
    return DataLoss(
        "the configuration sets pre_quant_scale, but it has no prequant_scaling_factor");
  }
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t group_size,
                          ChooseGroupSize(config, inputs, scales.columns));
  return GroupedArrays{.packing = Packing::kWeightOnlyTransposed,
                       .shape = {outputs, inputs, experts, bits, group_size, *FloatType(scale)},
                       .codes = weight->data,
                       .scales = scale->data,
                       .zeros = DataOf(zero)};
}

}  // namespace nybble
