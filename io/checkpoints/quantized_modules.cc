#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "io/checkpoints/methods.h"

namespace nybble {
namespace {

using Method = QuantizationConfig::Method;

// The suffixes of the tensors that hold small floats, and of their scales.
struct FloatNames {
  std::string_view codes, scale;
};
constexpr auto kFloatNames = std::to_array<FloatNames>({
    {".weight", ".weight_scale"},
    {".weight", ".weight_scale_inv"},
    {".weight_packed", ".weight_scale"},
    {"_blocks", "_scales"},  // These two are stacks of experts, with no module around them.
    {"", "_scale_inv"},
});

// A module's other tensors must leave its product alone, or else be the application's to pass on.
absl::Status CheckOtherTensors(const Parts& parts) {
  constexpr std::string_view kKnown[] = {"bias", "prequant_scaling_factor",
                                         "expected",  // A decoded copy, to check readers against.
                                         // For runtimes that round activations or the KV cache.
                                         "input_scale", "input_zero_point", "output_scale",
                                         "output_zero_point", "input_global_scale",
                                         "activation_scale", "k_scale", "v_scale"};
  for (const std::string_view name : parts.Others()) {
    if (std::ranges::count(kKnown, name) != 0) continue;
    return Unimplemented("it has a tensor %s, which Nybble does not apply", Quoted(name));
  }
  return absl::OkStatus();
}

void SetWeights(const GroupedArrays& arrays, StoredTensor& module) {
  constexpr std::array kTypeNames = {"GPTQ", "AWQ", "INT", "INT", "INT"};
  const GroupedShape& shape = arrays.shape;
  module.info.type = kTypeNames[static_cast<int>(arrays.packing)] + std::to_string(shape.bits);
  module.info.shape = {shape.experts, shape.outputs, shape.inputs};
  module.info.format = WidenedFormat(shape.bits);
}

void SetWeights(const FloatArrays& arrays, StoredTensor& module) {
  module.info.type = FormatName(arrays.info.format);
  module.info.shape = {arrays.info.experts, arrays.info.outputs, arrays.info.inputs};
  module.info.format = arrays.info.format;
}

// Finds the module, if any, whose codes a tensor holds.
class ModuleFinder {
 public:
  ModuleFinder(const QuantizationConfig& config, const TensorIndex& index,
               const StoredTensor& tensor)
      : config_(config), index_(index), tensor_(tensor) {}

  std::optional<StoredTensor> Find() {
    if (IsNamed(".qweight")) return Make(DescribeGptqOrAwq(config_, parts_));
    if (config_.method == Method::kWeightOnly && IsNamed(".weights_scaling_factor")) {
      return Make(DescribeWeightOnly(config_, parts_));
    }
    const bool holds_bytes = IsOneOf(tensor_.info.type, {"F8_E4M3", "U8", "I8"});
    for (const auto& [codes, scale] : kFloatNames) {
      if (holds_bytes && IsNamed(codes) && parts_.Has(scale)) {
        return Make(DescribeSmallFloats(config_, parts_, codes, scale));
      }
    }
    if (IsNamed(".weight_packed")) return Make(DescribeCompressedTensors(config_, parts_));
    return std::nullopt;
  }

  const Parts& parts() const { return parts_; }

 private:
  // If so, the parts are those of the name before the suffix.
  bool IsNamed(std::string_view suffix) {
    const std::string_view name = tensor_.info.name;
    if (!name.ends_with(suffix)) return false;
    parts_ = Parts(index_, name.substr(0, name.size() - suffix.size()));
    return true;
  }

  template <typename Arrays>
  StoredTensor Make(const absl::StatusOr<Arrays>& arrays) const {
    StoredTensor module = {.info = {.name = std::string(parts_.module())},
                           .refusal = config_.refusal};
    module.refusal.Update(arrays.status());
    module.refusal.Update(CheckOtherTensors(parts_));
    for (const StoredTensor* part : parts_.found()) module.info.bytes += part->info.bytes;
    const std::vector<std::int64_t>& stored_shape = parts_.found().front()->info.shape;
    if (!module.refusal.ok()) {
      module.info.type = "unknown";
      module.info.shape = stored_shape;
      return module;
    }
    SetWeights(*arrays, module);
    if (module.info.shape[0] == 1 && stored_shape.size() < 3) {
      module.info.shape.erase(module.info.shape.begin());
    }
    module.transcode = [described = *arrays] { return Transcode(described); };
    return module;
  }

  const QuantizationConfig& config_;
  const TensorIndex& index_;
  const StoredTensor& tensor_;
  Parts parts_{index_, ""};
};

// For layouts whose codes pose as floats, or that come with no configuration.
std::string RecognizeUnreadLayout(const Container& model, const TensorIndex& index) {
  struct Sign {
    std::string_view suffix, companion, layout;
  };
  constexpr auto kSigns = std::to_array<Sign>({
      {".B", ".s", "marlin"},
      {".trellis", ".suh", "exl3"},
      {".q_weight", ".q_scale", "exl2"},
      {".weight.absmax", ".weight", "bitsandbytes"},
      {".per_channel_scale", ".weight", "TensorRT-LLM's rearranged weights"},
  });
  for (const StoredTensor& tensor : model.tensors) {
    const std::string_view name = tensor.info.name;
    for (const Sign& sign : kSigns) {
      if (!name.ends_with(sign.suffix)) continue;
      Parts parts(index, name.substr(0, name.size() - sign.suffix.size()));
      if (parts.Find(sign.companion) != nullptr) return std::string(sign.layout);
    }
  }
  return "";
}

// A `.weight` with scales beside it is codes, whatever its type.
void HideDisguisedCodes(Container& model, const TensorIndex& index) {
  for (StoredTensor& tensor : model.tensors) {
    const std::string_view name = tensor.info.name;
    if (!name.ends_with(".weight")) continue;
    Parts parts(index, name.substr(0, name.rfind('.')));
    for (const char* suffix : {".weight.absmax", ".per_channel_scale", ".weights_scaling_factor"}) {
      if (parts.Find(suffix) != nullptr) tensor.info.format = std::nullopt;
    }
  }
}

void RefuseFloatMatrices(const absl::Status& refusal, Container& model) {
  for (StoredTensor& tensor : model.tensors) {
    if (tensor.info.name.ends_with(".weight") && tensor.info.shape.size() > 1) {
      tensor.refusal = refusal;
    }
  }
}

}  // namespace

absl::Status GatherModules(const QuantizationConfig& config, Container& model) {
  TensorIndex index;
  for (const StoredTensor& tensor : model.tensors) {
    if (!index.emplace(tensor.info.name, &tensor).second) {
      return DataLoss("%s: two tensors are named %s", Printable(model.files.front()),
                      Quoted(tensor.info.name));
    }
  }
  model.unread_layout =
      config.method == Method::kUnread ? config.unread_layout : RecognizeUnreadLayout(model, index);
  HideDisguisedCodes(model, index);
  if (!model.unread_layout.empty()) return absl::OkStatus();
  if (config.refuses_float_matrices) RefuseFloatMatrices(config.refusal, model);

  std::vector<std::pair<std::size_t, StoredTensor>> modules;
  std::vector<bool> absorbed(model.tensors.size());
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    ModuleFinder finder(config, index, model.tensors[i]);
    std::optional<StoredTensor> module = finder.Find();
    if (!module) continue;
    modules.emplace_back(i, *std::move(module));
    for (const StoredTensor* part : finder.parts().found()) {
      absorbed[part - model.tensors.data()] = true;
    }
  }
  for (auto& [position, module] : modules) {
    model.tensors[position] = std::move(module);
    absorbed[position] = false;
  }
  model.Remove(absorbed);
  return absl::OkStatus();
}

}  // namespace nybble
