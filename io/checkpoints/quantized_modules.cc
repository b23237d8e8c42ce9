#include "io/checkpoints/quantized_modules.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "base/arithmetic.h"
#include "io/checkpoints/grouped_arrays.h"
#include "formats/rows.h"
#include "base/status.h"
#include "base/text.h"

namespace nybble {
namespace {

using Method = QuantizationConfig::Method;
using Shape = std::vector<std::int64_t>;
using Index = absl::flat_hash_map<std::string_view, const StoredTensor*>;

// The tensors of one module. It remembers those that were asked for.
class Parts {
 public:
  Parts(const Index& index, std::string_view module) : index_(index), module_(module) {}

  const std::vector<const StoredTensor*>& found() const { return found_; }

  const StoredTensor* Find(std::string_view suffix) {
    const auto entry = index_.find(std::string(module_).append(suffix));
    if (entry == index_.end()) return nullptr;
    found_.push_back(entry->second);
    return entry->second;
  }

  absl::Status Misfit(std::string_view layout) const {
    std::vector<std::string> parts;
    parts.reserve(found_.size());
    for (const StoredTensor* part : found_) {
      parts.push_back(absl::StrFormat("%s %s %s", part->info.name.substr(module_.size() + 1),
                                      Printable(part->info.type, 32), ShapeText(part->info.shape)));
    }
    return Unimplemented("its tensors (%s) are not %s", absl::StrJoin(parts, ", "), layout);
  }

 private:
  const Index& index_;
  std::string_view module_;
  std::vector<const StoredTensor*> found_;
};

// A matrix, or a stack of them, within the limits that weights have.
struct Extents {
  std::int64_t experts = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  friend bool operator==(const Extents&, const Extents&) = default;
};

// All zero for a tensor that is missing or no such thing.
Extents ExtentsOf(const StoredTensor* tensor) {
  if (tensor == nullptr) return {};
  const Shape& shape = tensor->info.shape;
  const auto in_range = [](std::int64_t extent) { return extent > 0 && extent <= 1 << 30; };
  if (shape.size() > 3 || !std::ranges::all_of(shape, in_range)) return {};
  if (shape.size() < 2) return {1, shape.empty() ? 1 : shape[0], 1};
  return {shape.size() == 3 ? shape[0] : 1, shape[shape.size() - 2], shape.back()};
}

bool HasType(const StoredTensor* tensor, std::string_view type) {
  return tensor != nullptr && tensor->info.type == type;
}

std::optional<DType> FloatType(const StoredTensor* tensor) {
  return tensor != nullptr && tensor->info.format ? DenseType(*tensor->info.format) : std::nullopt;
}

ByteRange DataOf(const StoredTensor* tensor) {
  return tensor != nullptr ? tensor->data : ByteRange();
}

// The one width that packs `fields` into `words`, and that is configured if several do.
absl::StatusOr<int> ChooseBits(const QuantizationConfig& config, std::int64_t fields,
                               std::int64_t words) {
  std::vector<int> widths;
  for (int bits = 1; bits <= 8; ++bits) {
    if (CeilDiv(fields * bits, 32) == words) widths.push_back(bits);
  }
  if (widths.size() > 1)
    std::erase_if(widths, [&](int b) { return !config.bit_widths.contains(b); });
  if (widths.size() == 1) return widths[0];
  return Unimplemented("neither its shapes nor the configuration tell the width of its codes");
}

// A short last group hides the size, so the shapes decide only if no configured size fits.
absl::StatusOr<std::int64_t> ChooseGroupSize(const QuantizationConfig& config, std::int64_t inputs,
                                             std::int64_t groups) {
  if (groups == 1) return inputs;
  std::set<std::int64_t> sizes = config.group_sizes;
  std::erase_if(sizes, [&](std::int64_t g) { return g <= 0 || CeilDiv(inputs, g) != groups; });
  if (sizes.size() == 1) return *sizes.begin();
  if (sizes.empty() && inputs % groups == 0) return inputs / groups;
  return Unimplemented(
      "the configuration gives no one group_size that makes %d groups of %d inputs", groups,
      inputs);
}

// With `g_idx`, any size that makes the right number of groups will do.
absl::StatusOr<std::int64_t> NominalGroupSize(std::int64_t inputs, std::int64_t groups) {
  const std::int64_t size = CeilDiv(inputs, groups);
  if (CeilDiv(inputs, size) == groups) return size;
  return DataLoss("%d inputs cannot make %d groups", inputs, groups);
}

absl::StatusOr<GroupedArrays> DescribeGptqOrAwq(const QuantizationConfig& config, Parts& parts) {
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
                          .zeros = qzeros->data};
  GroupedShape& shape = arrays.shape;
  if (agree && config.method != Method::kAwq && codes.columns == outputs) {
    NYBBLE_ASSIGN_OR_RETURN(shape.bits, ChooseBits(config, outputs, zeros.columns));
    if (shape.bits == 1 || (shape.bits > 4 && shape.bits < 8)) {
      return Unimplemented("Nybble does not read GPTQ of %d bits", shape.bits);
    }
    shape.inputs = g_idx != nullptr ? ExtentsOf(g_idx).rows : 32 * codes.rows / shape.bits;
    if (CeilDiv(shape.inputs * shape.bits, 32) != codes.rows) return parts.Misfit("GPTQ's");
    arrays.group_index = DataOf(g_idx);
    arrays.gptq_zeros = config.gptq_zeros;
  } else if (agree && config.method != Method::kGptq && 8 * codes.columns == outputs &&
             zeros.columns == codes.columns && g_idx == nullptr) {
    arrays.packing = Packing::kAwq;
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

// The last element of `weight_shape`, or zero.
absl::StatusOr<std::int64_t> ReadInputs(const StoredTensor* shape) {
  const int size = HasType(shape, "I64") ? 8 : HasType(shape, "I32") ? 4 : 0;
  std::int64_t inputs = 0;
  if (size == 0 || shape->data.size() < size) return inputs;
  const auto bytes = std::as_writable_bytes(std::span(&inputs, 1)).first(size);
  NYBBLE_RETURN_IF_ERROR(shape->data.Read(shape->data.size() - size, bytes));
  return inputs > 0 && inputs <= 1 << 30 ? inputs : 0;
}

absl::StatusOr<GroupedArrays> DescribeCompressed(const QuantizationConfig& config, Parts& parts) {
  constexpr std::string_view kLayout = "compressed-tensors' pack-quantized integers";
  const StoredTensor* packed = parts.Find(".weight_packed");
  const StoredTensor* scale = parts.Find(".weight_scale");
  const StoredTensor* zero_point = parts.Find(".weight_zero_point");
  const StoredTensor* g_idx = parts.Find(".weight_g_idx");
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t inputs, ReadInputs(parts.Find(".weight_shape")));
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
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t group_size,
                          ChooseGroupSize(config, inputs, scales.columns));
  return GroupedArrays{.packing = Packing::kWeightOnlyTransposed,
                       .shape = {outputs, inputs, experts, bits, group_size, *FloatType(scale)},
                       .codes = weight->data,
                       .scales = scale->data,
                       .zeros = DataOf(zero)};
}

struct ModuleKind {
  std::string_view marker;  // The suffix of a tensor that every such module has.
  absl::StatusOr<GroupedArrays> (*describe)(const QuantizationConfig&, Parts&);
};

constexpr auto kModuleKinds = std::to_array<ModuleKind>({
    {".qweight", DescribeGptqOrAwq},
    {".weight_packed", DescribeCompressed},
    {".weights_scaling_factor", DescribeWeightOnly},
});

StoredTensor MakeModule(std::string_view name, const absl::StatusOr<GroupedArrays>& arrays,
                        const Parts& parts) {
  constexpr std::array kTypeNames = {"GPTQ", "AWQ", "INT", "INT", "INT"};
  StoredTensor module = {.info = {.name = std::string(name)}, .refusal = arrays.status()};
  for (const StoredTensor* part : parts.found()) module.info.bytes += part->info.bytes;
  if (!arrays.ok()) {
    module.info.type = "unknown";
    module.info.shape = parts.found().front()->info.shape;
    return module;
  }
  const GroupedShape& shape = arrays->shape;
  module.info.type = kTypeNames[static_cast<int>(arrays->packing)] + std::to_string(shape.bits);
  module.info.shape = {shape.outputs, shape.inputs};
  if (parts.found().front()->info.shape.size() == 3) {
    module.info.shape.insert(module.info.shape.begin(), shape.experts);
  }
  module.info.format = WidenedFormat(shape.bits);
  module.module = std::make_shared<GroupedArrays>(*arrays);
  return module;
}

// For layouts whose codes pose as floats, or that come with no configuration.
std::string RecognizeUnreadLayout(const Container& model, const Index& index) {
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
void HideDisguisedCodes(Container& model, const Index& index) {
  for (StoredTensor& tensor : model.tensors) {
    const std::string_view name = tensor.info.name;
    if (!name.ends_with(".weight")) continue;
    Parts parts(index, name.substr(0, name.rfind('.')));
    for (const char* suffix : {".weight.absmax", ".per_channel_scale", ".weights_scaling_factor"}) {
      if (parts.Find(suffix) != nullptr) tensor.info.format = std::nullopt;
    }
  }
}

}  // namespace

absl::Status GatherModules(const QuantizationConfig& config, Container& model) {
  Index index;
  index.reserve(model.tensors.size());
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

  std::vector<std::pair<std::size_t, StoredTensor>> modules;
  std::vector<bool> absorbed(model.tensors.size());
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    const std::string_view name = model.tensors[i].info.name;
    for (const ModuleKind& kind : kModuleKinds) {
      if (!name.ends_with(kind.marker)) continue;
      if (kind.describe == DescribeWeightOnly && config.method != Method::kWeightOnly) continue;
      const std::string_view module = name.substr(0, name.size() - kind.marker.size());
      Parts parts(index, module);
      const absl::StatusOr<GroupedArrays> arrays = kind.describe(config, parts);
      modules.emplace_back(i, MakeModule(module, arrays, parts));
      for (const StoredTensor* part : parts.found()) absorbed[part - model.tensors.data()] = true;
    }
  }
  for (auto& [position, module] : modules) {
    model.tensors[position] = std::move(module);
    absorbed[position] = false;
  }
  std::size_t kept = 0;
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    if (!absorbed[i]) std::swap(model.tensors[kept++], model.tensors[i]);
  }
  model.tensors.resize(kept);
  return absl::OkStatus();
}

}  // namespace nybble
