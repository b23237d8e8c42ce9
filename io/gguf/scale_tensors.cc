// The tensors that scale a GGUF file's NVFP4 and FP8 weights.

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "base/text.h"
#include "io/checkpoints/float_arrays.h"
#include "io/gguf/gguf.h"

namespace nybble {
namespace {

void ApplyScale(const StoredTensor& scale, StoredTensor& tensor) {
  tensor.info.bytes += scale.info.bytes;
  WeightsInfo info = AsWeights(tensor.info.format.value_or(Format::kF32), tensor.info.shape);
  const std::optional<std::int64_t> count = CountElements(scale.info.shape);
  if (scale.info.format != Format::kF32 || (count != 1 && count != info.experts)) {
    tensor.info.format = std::nullopt;
    tensor.refusal =
        Unimplemented("%s is not one F32 scale for each matrix", Quoted(scale.info.name));
    return;
  }
  info.grouping = {info.inputs, DType::kF32};
  const FloatArrays arrays = {
      .info = info,
      .codes = tensor.data,
      .scales = {.data = scale.data, .lines_per_expert = count == 1 ? 0 : 1}};
  tensor.transcode = [arrays] { return Transcode(arrays); };
}

}  // namespace

void GatherScales(Container& model) {
  absl::flat_hash_map<std::string, StoredTensor*> scalable;  // By the name before ".weight".
  for (StoredTensor& tensor : model.tensors) {
    const std::string& name = tensor.info.name;
    if ((tensor.info.format == Format::kNVFP4 || tensor.info.format == Format::kF8_E4M3) &&
        name.ends_with(".weight")) {
      scalable.emplace(name.substr(0, name.rfind('.')), &tensor);
    }
  }
  if (scalable.empty()) return;
  std::vector<bool> absorbed(model.tensors.size());
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    const std::string& name = model.tensors[i].info.name;
    const auto owner = scalable.find(name.substr(0, name.rfind('.')));
    if (owner == scalable.end()) continue;
    // A second scale stays, for its name to be refused.
    const bool scales = name.ends_with(".scale") && !owner->second->transcode;
    if (scales) ApplyScale(model.tensors[i], *owner->second);
    // Only a runtime that rounds activations needs the other.
    absorbed[i] = scales || name.ends_with(".input_scale");
  }
  model.Remove(absorbed);
}

}  // namespace nybble
