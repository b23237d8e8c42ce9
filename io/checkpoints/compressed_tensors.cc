// compressed-tensors' integers, as llm-compressor writes them.

#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "io/checkpoints/methods.h"

namespace nybble {
namespace {

// What a key is about: "weights.num_bits" for "config_groups.NAME.weights.num_bits".
std::string GroupSubject(std::string_view key) {
  const std::vector<std::string> names = absl::StrSplit(std::string(key), absl::MaxSplits('.', 4));
  if (names[0] == "sparsity_config" && names.size() > 1) return "sparsity." + names[1];
  if (names[0] != "config_groups") return names[0];
  if (names.size() < 3) return "targets";  // A preset's name, with its modules.
  return names[2] == "weights" && names.size() > 3 ? "weights." + names[3] : names[2];
}

bool IsKnownToCompressedTensors(const Setting& setting) {
  const std::string subject = GroupSubject(setting.key);
  if (subject == "sparsity.format") return setting.text == "dense";
  return subject.starts_with("sparsity.") ||
         IsOneOf(subject,
                 {// Read here, or told by the tensors.
                  "quant_method", "format", "transform_config", "bits", "group_size", "targets",
                  "ignore", "weights.num_bits", "weights.type", "weights.symmetric",
                  "weights.group_size", "weights.strategy", "weights.block_structure",
                  "weights.actorder", "weights.scale_dtype", "weights.zp_dtype",
                  // How it was made or is loaded.
                  "version", "quantization_status", "global_compression_ratio", "provider",
                  "weights.observer", "weights.observer_kwargs", "run_compressed", "dequantize",
                  "use_optimized_inference",
                  // For runtimes that round activations or the KV cache.
                  "input_activations", "output_activations", "attention_input_activations",
                  "kv_cache_scheme"});
}

// A transform of the weights has been folded into them. Any other happens at run time.
absl::Status CheckTransforms(const Settings& settings) {
  for (const Setting& setting : settings.all()) {
    if (setting.key.starts_with("transform_config.") && setting.key.ends_with(".location") &&
        !IsOneOf(setting.text, {"weight_input", "weight_output"})) {
      return Unimplemented("%s: transform_config rotates %s at run time, which Nybble does not",
                           Printable(*setting.path), Quoted(setting.text));
    }
  }
  return absl::OkStatus();
}

// Whether there are groups, and each gives its weights one of these values.
bool EveryGroupHas(const Settings& settings, const std::string& name, Spellings values) {
  std::int64_t groups = 0;
  std::int64_t matches = 0;
  for (const Setting& setting : settings.all()) {
    const std::string subject = GroupSubject(setting.key);
    groups += subject == "weights.num_bits" ? 1 : 0;
    matches += subject == "weights." + name && IsOneOf(setting.text, values) ? 1 : 0;
  }
  return groups != 0 && matches == groups;
}

// The last element of `weight_shape`, or zero.
absl::StatusOr<std::int64_t> ReadInputs(const StoredTensor* shape) {
  const int size = HasType(shape, "I64") ? 8 : HasType(shape, "I32") ? 4 : 0;
  std::int64_t inputs = 0;
  if (size == 0 || shape->data.size() < size) return inputs;
  const auto bytes = std::as_writable_bytes(std::span(&inputs, 1)).first(size);
  NYBBLE_RETURN_IF_ERROR(shape->data.Read(shape->data.size() - size, bytes));
  return inputs > 0 && inputs <= 1 << 30 ? inputs : 0;
}

}  // namespace

absl::Status ConfigureCompressedTensors(const Settings& settings, QuantizationConfig& config) {
  config.needs_zeros = EveryGroupHas(settings, "symmetric", {"false"});
  config.needs_group_index = EveryGroupHas(settings, "actorder", {"group", "dynamic", "true"});
  config.refusal = CheckTransforms(settings);
  config.refuses_float_matrices = !config.refusal.ok();
  config.holds_floats = EveryGroupHas(settings, "type", {"float"});
  config.refusal.Update(settings.RefuseUnknown(IsKnownToCompressedTensors));
  return ConfigureBlockSizes(settings, config);
}

absl::StatusOr<GroupedArrays> DescribeCompressedTensors(const QuantizationConfig& config,
                                                        Parts& parts) {
  constexpr std::string_view kLayout = "compressed-tensors' pack-quantized integers";
  const StoredTensor* packed = parts.Find(".weight_packed");
  const StoredTensor* scale = parts.Find(".weight_scale");
  const StoredTensor* zero_point = parts.Find(".weight_zero_point");
  const StoredTensor* g_idx = parts.Find(".weight_g_idx");
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t inputs, ReadInputs(parts.Find(".weight_shape")));
  if (config.holds_floats) {
    return Unimplemented("its weights have the type float, but are packed as integers are");
  }
  const auto [experts, outputs, words] = ExtentsOf(packed);
  const Extents scales = ExtentsOf(scale);
  const bool one_scale = scales == Extents{experts, 1, 1} && zero_point == nullptr;
  if (!HasType(packed, "I32") || !FloatType(scale) || inputs == 0 || experts == 0 ||
      (!one_scale && scales != Extents{experts, outputs, scales.columns}) ||
      (g_idx != nullptr && !HasType(g_idx, "I32"))) {
    return parts.Misfit(kLayout);
  }
  for (const std::int64_t bits : config.bit_widths) {
    const bool may_differ = bits > 0 && bits < 8 && 32 % bits != 0 && inputs > 32 / bits;
    if (may_differ && CeilDiv(inputs, 32 / bits) == words && words != CeilDiv(inputs, 8) &&
        words != CeilDiv(inputs, 4)) {
      return Unimplemented("its %d-bit codes may be in compressed-tensors' old, padded words",
                           bits);
    }
  }
  NYBBLE_ASSIGN_OR_RETURN(const int bits, ChooseBits(config, inputs, words));
  if (!config.bit_widths.contains(bits) && (!config.bit_widths.empty() || 32 % bits != 0)) {
    return parts.Misfit(absl::StrFormat("%s of a configured num_bits", kLayout));
  }
  if (config.needs_zeros && zero_point == nullptr) {
    return DataLoss(
        "the configuration says that it is not symmetric, but it has no weight_zero_point");
  }
  if (config.needs_group_index && g_idx == nullptr && scales.columns > 1) {
    return DataLoss("the configuration's actorder needs a weight_g_idx, but it has none");
  }
  const bool unpacked = HasType(zero_point, "I8") && ExtentsOf(zero_point) == scales;
  const Extents packed_zeros = {experts, CeilDiv(outputs * bits, 32), scales.columns};
  if (zero_point != nullptr && !unpacked &&
      (!HasType(zero_point, "I32") || ExtentsOf(zero_point) != packed_zeros)) {
    return parts.Misfit(kLayout);
  }
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t group_size,
                          ChooseGroupSize(config, inputs, scales.columns));
  return GroupedArrays{.packing = Packing::kCompressedTensors,
                       .shape = {outputs, inputs, experts, bits, group_size, *FloatType(scale)},
                       .codes = packed->data,
                       .scales = scale->data,
                       .zeros = DataOf(zero_point),
                       .group_index = DataOf(g_idx),
                       .one_scale = one_scale,
                       .unpacked_zeros = unpacked};
}

}  // namespace nybble
