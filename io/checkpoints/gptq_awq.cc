// GPTQ and AWQ, as AutoGPTQ, GPTQModel, AutoAWQ, AutoRound, Quark and transformers write them.

#include <algorithm>
#include <string>

#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "io/checkpoints/methods.h"

namespace nybble {
namespace {

bool IsKnownToGptqOrAwq(const Setting& setting) {
  const std::string_view subject = setting.subject();
  // A module that is left as floats has a type of its own.
  if (subject == "data_type")
    return setting.text.starts_with("int") || setting.is_for_some_modules();
  return subject.starts_with("act_") ||  // For runtimes that round activations.
         IsOneOf(subject,
                 {// Read here, or told by the tensors.
                  "quant_method", "method", "checkpoint_format", "format", "version", "bits",
                  "w_bit", "wbits", "group_size", "q_group_size", "sym", "zero_point", "desc_act",
                  "static_groups", "packing_format", "pack_method", "pack_dtype", "scale_dtype",
                  "meta", "lm_head", "block_name_to_quantize", "modules_in_block_to_quantize",
                  "modules_to_not_convert", "quant_block_list", "to_quant_block_names",
                  "supported_types",
                  // How it was made.
                  "amp", "autoround_version", "batch_size", "cache_block_outputs", "damp",
                  "damp_auto_increment", "damp_percent", "dataset", "enable_minmax_tuning",
                  "enable_norm_bias_tuning", "enable_quanted_input", "gradient_accumulate_steps",
                  "iters", "low_gpu_mem_usage", "lr", "minmax_lr", "model_file_base_name",
                  "model_free", "model_name_or_path", "model_seqlen",
                  "module_name_preceding_first_block", "mse", "n_samples", "nsamples",
                  "pad_token_id", "provider", "seqlen", "tokenizer", "train_bs",
                  "transformers_version", "true_sequential", "use_quant_input", "disable_opt_rtn",
                  // Which kernels to run it with.
                  "activation", "backend", "disable_exllama", "do_fuse", "exllama_config",
                  "fuse_max_seq_len", "max_input_length", "modules_to_fuse", "use_cuda_fp16",
                  "use_exllama", "static_kv_dtype", "static_kv_granularity",
                  "static_attention_dtype", "static_attention_granularity"});
}

// What holds for every module: empty if it is not given, or if some modules have their own.
absl::StatusOr<std::optional<bool>> CommonFlag(const Settings& settings, std::string_view key) {
  NYBBLE_ASSIGN_OR_RETURN(const std::optional<bool> flag, settings.Flag(key));
  const auto differs = [&](const Setting& each) {
    return each.subject() == key && each.is_on() != flag;
  };
  return std::ranges::any_of(settings.all(), differs) ? std::nullopt : flag;
}

// With `g_idx`, any size that makes the right number of groups will do.
absl::StatusOr<std::int64_t> NominalGroupSize(std::int64_t inputs, std::int64_t groups) {
  const std::int64_t size = CeilDiv(inputs, groups);
  if (CeilDiv(inputs, size) == groups) return size;
  return DataLoss("%d inputs cannot make %d groups", inputs, groups);
}

absl::Status ConfigureZeros(const Settings& settings, QuantizationConfig& config) {
  NYBBLE_ASSIGN_OR_RETURN(const auto symmetric, CommonFlag(settings, "sym"));
  NYBBLE_ASSIGN_OR_RETURN(const auto has_zeros, CommonFlag(settings, "zero_point"));
  // transformers gives every AWQ checkpoint GPTQ's default for `sym`.
  const bool is_awq = config.method == QuantizationConfig::Method::kAwq;
  config.is_symmetric = is_awq ? std::nullopt : symmetric;
  if (has_zeros) config.is_symmetric = !*has_zeros;

  // Only Quark writes a pack_method, and only its symmetric codes are signed.
  NYBBLE_ASSIGN_OR_RETURN(const std::string pack_method, settings.Find({"pack_method"}));
  config.awq = {.is_in_order = pack_method == "order",
                .is_signed = !pack_method.empty() && has_zeros == false};
  if (!pack_method.empty() && (!is_awq || !IsOneOf(pack_method, {"order", "reorder"}))) {
    config.refusal = Unimplemented("Nybble does not read the pack_method %s", Quoted(pack_method));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ConfigureGptqOrAwq(const Settings& settings, QuantizationConfig& config) {
  NYBBLE_RETURN_IF_ERROR(ConfigureZeros(settings, config));
  NYBBLE_ASSIGN_OR_RETURN(const auto act_order, CommonFlag(settings, "desc_act"));
  NYBBLE_ASSIGN_OR_RETURN(const auto static_groups, settings.Flag("static_groups"));
  NYBBLE_ASSIGN_OR_RETURN(const auto static_in_meta, settings.Flag("meta.static_groups"));
  config.needs_group_index = act_order == true && static_groups != true && static_in_meta != true;
  config.refusal.Update(settings.RefuseUnknown(IsKnownToGptqOrAwq));
  return absl::OkStatus();
}

absl::StatusOr<GroupedArrays> DescribeGptqOrAwq(const QuantizationConfig& config, Parts& parts) {
  using Method = QuantizationConfig::Method;
  const StoredTensor* qweight = parts.Find(".qweight");
  const StoredTensor* qzeros = parts.Find(".qzeros");
  const StoredTensor* scales = parts.Find(".scales");
  const StoredTensor* g_idx = parts.Find(".g_idx");
  if (qzeros == nullptr || scales == nullptr) {
    return DataLoss("it has qweight but no %s", qzeros == nullptr ? "qzeros" : "scales");
  }
  const Extents codes = ExtentsOf(qweight);
  const Extents zeros = ExtentsOf(qzeros);
  const auto [experts, groups, outputs] = ExtentsOf(scales);
  const bool agree = HasType(qweight, "I32") && HasType(qzeros, "I32") && FloatType(scales) &&
                     (g_idx == nullptr || HasType(g_idx, "I32")) && experts > 0 &&
                     codes.experts == experts && zeros.experts == experts && zeros.rows == groups;
  GroupedArrays arrays = {.shape = {.outputs = outputs,
                                    .experts = experts,
                                    .scale_type = FloatType(scales).value_or(DType::kF16)},
                          .codes = qweight->data,
                          .scales = scales->data,
                          .zeros = qzeros->data,
                          .is_symmetric = config.is_symmetric};
  GroupedShape& shape = arrays.shape;
  if (agree && config.method != Method::kAwq && codes.columns == outputs) {
    NYBBLE_ASSIGN_OR_RETURN(shape.bits, ChooseBits(config, outputs, zeros.columns));
    if (shape.bits == 1 || (shape.bits > 4 && shape.bits < 8)) {
      return Unimplemented("Nybble does not read GPTQ of %d bits", shape.bits);
    }
    shape.inputs = g_idx != nullptr ? ExtentsOf(g_idx).rows : 32 * codes.rows / shape.bits;
    if (CeilDiv(shape.inputs * shape.bits, 32) != codes.rows) return parts.Misfit("GPTQ's");
    if (config.needs_group_index && g_idx == nullptr && groups > 1) {
      return DataLoss("the configuration sets desc_act, but it has no g_idx");
    }
    arrays.group_index = DataOf(g_idx);
    arrays.gptq_zeros = config.gptq_zeros;
  } else if (agree && config.method != Method::kGptq && 8 * codes.columns == outputs &&
             zeros.columns == codes.columns && g_idx == nullptr) {
    arrays.packing = Packing::kAwq;
    arrays.awq = config.awq;
    shape.inputs = codes.rows;
  } else if (config.method == Method::kGptq) {
    return parts.Misfit("GPTQ's, with pack_dtype int32");
  } else {
    return parts.Misfit(config.method == Method::kAwq
                            ? "in AWQ's gemm layout; Nybble does not read gemv or gemv_fast"
                            : "in GPTQ's layout or AWQ's gemm; Nybble does not read AWQ's gemv");
  }
  NYBBLE_ASSIGN_OR_RETURN(shape.group_size, g_idx != nullptr
                                                ? NominalGroupSize(shape.inputs, groups)
                                                : ChooseGroupSize(config, shape.inputs, groups));
  return arrays;
}

}  // namespace nybble
