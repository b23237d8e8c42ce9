#include "io/checkpoints/quantization_config.h"

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "io/checkpoints/methods.h"
#include "io/checkpoints/settings.h"
#include "io/json.h"

namespace nybble {
namespace {

using Method = QuantizationConfig::Method;

QuantizationConfig Unread(std::string layout) {
  return {.method = Method::kUnread, .unread_layout = std::move(layout)};
}

GptqZeros ZerosOfVersionOne(const Settings& settings) {
  const bool borrows = std::ranges::any_of(settings.all(), [](const Setting& each) {
    return each.key == "meta.quantizer" && each.text.find("gptqmodel") != std::string::npos;
  });
  return borrows ? GptqZeros::kV1GptqModel : GptqZeros::kV1;
}

// With no packing_format, the zero points are as unknown as with no configuration.
absl::StatusOr<QuantizationConfig> ChooseAutoRoundPacking(const Settings& settings) {
  NYBBLE_ASSIGN_OR_RETURN(const std::string packing, settings.Find({"packing_format"}));
  const auto gptq = [](GptqZeros zeros) {
    return QuantizationConfig{.method = Method::kGptq, .gptq_zeros = zeros};
  };
  if (packing.empty()) return QuantizationConfig{};
  if (IsOneOf(packing, {"auto_round:auto_awq", "auto_round:awq"})) {
    return QuantizationConfig{.method = Method::kAwq};
  }
  if (IsOneOf(packing, {"auto_round:auto_gptq", "auto_round:gptq", "auto"})) {
    return gptq(GptqZeros::kV1);
  }
  if (IsOneOf(packing, {"auto_round", "auto_round:gptqmodel"})) return gptq(GptqZeros::kV2);
  return Unread(packing);
}

QuantizationConfig ChooseByAlgorithm(const std::string& algorithm) {
  if (IsOneOf(algorithm, {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "nvfp4",
                          "w4a16_nvfp4", "mixed_precision"})) {
    return {.method = Method::kSmallFloats};
  }
  if (algorithm.starts_with("w4a16") || algorithm.starts_with("w8a16")) {
    return {.method = Method::kWeightOnly, .bit_widths = {algorithm[1] - '0'}};
  }
  return Unread(absl::AsciiStrToUpper(algorithm));
}

absl::StatusOr<QuantizationConfig> ChooseMethod(const Settings& settings) {
  NYBBLE_ASSIGN_OR_RETURN(std::string method, settings.Find({"quant_method", "method"}));
  NYBBLE_ASSIGN_OR_RETURN(const std::string layout,
                          settings.Find({"checkpoint_format", "format", "version"}));
  NYBBLE_ASSIGN_OR_RETURN(const std::string algorithm, settings.Find({"quant_algo"}));
  NYBBLE_ASSIGN_OR_RETURN(const auto is_marlin, settings.Flag("is_marlin_format"));
  if (is_marlin == true) return Unread("marlin");
  if (!algorithm.empty()) return ChooseByAlgorithm(algorithm);
  if (IsOneOf(method, {"fp8", "mxfp4"})) return QuantizationConfig{.method = Method::kSmallFloats};
  if (IsOneOf(method, {"auto-round", "intel/auto-round"})) return ChooseAutoRoundPacking(settings);
  if (method.empty() && layout.starts_with("gptq")) method = "gptq";
  if (method.empty() && layout.starts_with("gem")) method = "awq";
  if (method.empty() && layout == "pack-quantized") method = "compressed-tensors";
  const auto unless_other = [&](Method known, Spellings layouts) {
    if (layout.empty() || IsOneOf(layout, layouts)) return QuantizationConfig{.method = known};
    return Unread(method.empty() ? layout : method + " " + layout);
  };
  if (IsOneOf(method, {"compressed-tensors", "compressed_tensors"})) {
    return unless_other(
        Method::kCompressedTensors,
        {"pack-quantized", "pack_quantized", "mixed-precision", "dense", "float-quantized",
         "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"});
  }
  if (method == "awq") return unless_other(Method::kAwq, {"gemm"});
  if (!method.empty() && method != "gptq") return Unread(method);
  QuantizationConfig config = method.empty() ? unless_other(Method::kUnstated, {})
                                             : unless_other(Method::kGptq, {"gptq", "gptq_v2"});
  const auto gives_bits = [](const Setting& each) {
    return IsOneOf(each.key, {"bits", "w_bit", "wbits"});
  };
  if (!method.empty() || std::ranges::any_of(settings.all(), gives_bits)) {
    config.gptq_zeros = layout == "gptq_v2" ? GptqZeros::kV2 : ZerosOfVersionOne(settings);
  }
  return config;
}

absl::Status Configure(const Settings& settings, QuantizationConfig& config) {
  if (config.method == Method::kUnread) return absl::OkStatus();
  NYBBLE_ASSIGN_OR_RETURN(config.group_sizes, settings.Numbers({"group_size", "q_group_size"}));
  if (config.method == Method::kSmallFloats) return ConfigureSmallFloats(settings, config);
  if (config.method == Method::kWeightOnly) return ConfigureWeightOnly(settings, config);
  NYBBLE_ASSIGN_OR_RETURN(config.bit_widths,
                          settings.Numbers({"bits", "w_bit", "wbits", "num_bits"}));
  return config.method == Method::kCompressedTensors ? ConfigureCompressedTensors(settings, config)
                                                     : ConfigureGptqOrAwq(settings, config);
}

}  // namespace

absl::StatusOr<Configuration> ReadConfiguration(const std::string& folder) {
  Configuration configuration;
  Settings settings;
  for (const std::string_view name : kConfigurationFiles) {
    const std::string path = std::filesystem::path(folder) / name;
    std::error_code ignored;
    if (!std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) continue;
    NYBBLE_ASSIGN_OR_RETURN(Metadata::Entries entries, ReadJsonEntries(path));
    const std::size_t earlier = settings.all().size();
    for (const std::string_view prefix :
         {"quantization_config.", "text_config.quantization_config.", "compression_config.",
          "quantization."}) {
      settings.Add(path, entries, prefix);
    }
    if (name.starts_with("quant") && settings.all().size() == earlier)
      settings.Add(path, entries, "");
    if (name == "config.json") configuration.metadata = std::move(entries);
  }
  NYBBLE_ASSIGN_OR_RETURN(configuration.quantization, ChooseMethod(settings));
  NYBBLE_RETURN_IF_ERROR(Configure(settings, configuration.quantization));
  return configuration;
}

}  // namespace nybble
