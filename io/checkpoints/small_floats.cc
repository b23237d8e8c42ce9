// FP8, NVFP4 and MXFP4, as transformers, compressed-tensors, ModelOpt and gpt-oss store them.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "io/checkpoints/methods.h"

namespace nybble {
namespace {

bool IsKnownToSmallFloats(const Setting& setting) {
  if (setting.key == "fmt") return setting.text == "e4m3";
  return IsOneOf(setting.subject(),
                 {// Read here, or told by the tensors.
                  "quant_method", "quant_algo", "config_groups", "quantized_layers", "group_size",
                  "weight_block_size", "weight_per_tensor", "scale_fmt", "expert_dtype",
                  "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore",
                  "exclude_modules", "producer", "dequantize",
                  // For runtimes that round activations or the KV cache.
                  "activation_scheme", "activation_scale_ub", "act_per_tensor", "kv_cache_scheme",
                  "kv_cache_quant_algo", "kv_cache_quantized_layers", "kv_cache_schema_version"});
}

bool HoldsExponents(const StoredTensor* scale) {
  return HasType(scale, "U8") || HasType(scale, "F8_E8M0");
}

// A stack's scales may leave out their last extents, and ModelOpt's blocks once had two more.
Extents ScaleExtents(const StoredTensor& scale, const Extents& weights) {
  const std::vector<std::int64_t>& shape = scale.info.shape;
  if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1) return {1, shape[0], shape[2]};
  const Extents stored = ExtentsOf(&scale);
  if (weights.experts == 1 || shape.size() == 3 || stored.rows == 1) return stored;
  return {stored.rows, stored.columns, 1};
}

absl::StatusOr<FloatArrays> DescribeE4M3(const QuantizationConfig& config, const Parts& parts,
                                         const StoredTensor& codes, const StoredTensor& scale) {
  const Extents weights = ExtentsOf(&codes);
  const Extents scales = ScaleExtents(scale, weights);
  const bool is_shared = scales == Extents{1, 1, 1};
  if ((!FloatType(&scale) && !HoldsExponents(&scale)) || codes.info.shape.size() < 2 ||
      weights.experts == 0 || (scales.experts != weights.experts && !is_shared) ||
      scales.rows <= 0 || scales.columns <= 0) {
    return parts.Misfit("E4M3 with a scale for the tensor, each output or each block");
  }
  FloatArrays arrays = {.info = {Format::kF8_E4M3, weights.rows, weights.columns, weights.experts},
                        .codes = codes.data,
                        .scales = {.data = scale.data,
                                   .lines_per_expert = is_shared ? 0 : scales.rows,
                                   .are_exponents = HoldsExponents(&scale)}};
  arrays.info.grouping.scale_type = FloatType(&scale).value_or(DType::kBF16);
  NYBBLE_ASSIGN_OR_RETURN(arrays.info.grouping.size,
                          ChooseGroupSize(config, weights.columns, scales.columns));
  NYBBLE_ASSIGN_OR_RETURN(arrays.scales.rows_per_line,
                          ChooseGroupSize(config, weights.rows, scales.rows));
  return arrays;
}

// `pairs` are the extents of the codes, in bytes.
absl::StatusOr<FloatArrays> DescribeE2M1(Parts& parts, const StoredTensor& codes, Extents pairs,
                                         const StoredTensor& scale) {
  const bool is_nvfp4 = HasType(&scale, "F8_E4M3");
  const WeightsInfo info = {is_nvfp4 ? Format::kNVFP4 : Format::kMXFP4, pairs.rows,
                            2 * pairs.columns, pairs.experts};
  const int group = is_nvfp4 ? 16 : 32;
  if ((!HasType(&codes, "U8") && !HasType(&codes, "I8")) || pairs.experts == 0 ||
      (!is_nvfp4 && !HoldsExponents(&scale)) || info.inputs % group != 0 ||
      ExtentsOf(&scale) != Extents{pairs.experts, pairs.rows, info.inputs / group}) {
    return parts.Misfit("FP8, NVFP4 or MXFP4");
  }
  FloatArrays arrays = {.info = info, .codes = codes.data, .block_scales = scale.data};
  if (!is_nvfp4) return arrays;

  const StoredTensor* factor = parts.Find(".weight_scale_2");
  const StoredTensor* whole = factor != nullptr ? factor : parts.Find(".weight_global_scale");
  if (whole == nullptr) return DataLoss("it has neither weight_scale_2 nor weight_global_scale");
  const std::optional<std::int64_t> count = CountElements(whole->info.shape);
  if (!HasType(whole, "F32") || (count != 1 && count != info.experts)) {
    return parts.Misfit("NVFP4 with one f32 scale for each matrix");
  }
  arrays.info.grouping = {info.inputs, DType::kF32};
  arrays.scales = {.data = whole->data,
                   .lines_per_expert = count == 1 ? 0 : 1,
                   .are_divisors = factor == nullptr};
  return arrays;
}

}  // namespace

absl::Status ConfigureBlockSizes(const Settings& settings, QuantizationConfig& config) {
  for (const Setting& setting : settings.all()) {
    if (setting.key != "weight_block_size" && !setting.key.ends_with(".weights.block_structure")) {
      continue;
    }
    for (const auto& text : absl::StrSplit(setting.text, absl::ByAnyChar(" x"))) {
      std::int32_t size = 0;
      if (!absl::SimpleAtoi(text, &size) || size <= 0) {
        return DataLoss("%s: %s is %s, not the extents of a block", Printable(*setting.path),
                        Quoted(setting.key), Quoted(setting.text));
      }
      config.group_sizes.insert(size);
    }
  }
  return absl::OkStatus();
}

absl::Status ConfigureSmallFloats(const Settings& settings, QuantizationConfig& config) {
  config.refusal = settings.RefuseUnknown(IsKnownToSmallFloats);
  NYBBLE_RETURN_IF_ERROR(ConfigureBlockSizes(settings, config));
  if (config.group_sizes.empty()) config.group_sizes = {128};  // transformers' default.
  return absl::OkStatus();
}

absl::StatusOr<FloatArrays> DescribeSmallFloats(const QuantizationConfig& config, Parts& parts,
                                                std::string_view codes_suffix,
                                                std::string_view scale_suffix) {
  const StoredTensor* codes = parts.Find(codes_suffix);
  const StoredTensor* scale = parts.Find(scale_suffix);
  if (HasType(codes, "F8_E4M3")) return DescribeE4M3(config, parts, *codes, *scale);
  // gpt-oss gives each block an extent of its own.
  StoredTensor flat = *codes;
  if (std::vector<std::int64_t>& shape = flat.info.shape;
      codes_suffix == "_blocks" && shape.size() > 2 && shape.back() == 16) {
    shape.pop_back();
    shape.back() *= 16;
  }
  return DescribeE2M1(parts, *codes, ExtentsOf(&flat), *scale);
}

}  // namespace nybble
