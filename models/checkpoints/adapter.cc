#include "models/checkpoints/adapter.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "models/architectures/architecture.h"
#include "models/checkpoints/folder.h"
#include "models/checkpoints/sources.h"

namespace nybble::models {
namespace {

struct AdapterFile {
  TensorMap tensors = {};  // As `AddAdapter` names them.
  float alpha = 0;         // B is multiplied by this over the rank. Zero leaves it as it is.
  bool is_rank_stabilized = false;       // Over the rank's square root instead.
  RopePairs pairs = RopePairs::kHalves;  // What the order of the rows of q and k is for.
};

absl::StatusOr<AdapterFile> ReadGgufAdapter(const ModelFile& file,
                                            const Architecture& architecture) {
  Keys keys(file.metadata(), "");
  if (keys.Text("adapter.type", "") != "lora") return InvalidArgument("it is not a LoRA adapter");
  if (const std::string name = keys.Text("general.architecture"); name != architecture.name) {
    keys.Fail(
        InvalidArgument("it is for %s, but the model is %s", Quoted(name), architecture.name));
  }
  keys.Refuse("adapter.alora.invocation_tokens");
  AdapterFile adapter = {.alpha = keys.Positive("adapter.lora.alpha", 0)};
  if (&architecture == &kLlama || &architecture == &kMistral3)
    adapter.pairs = RopePairs::kInterleaved;
  NYBBLE_RETURN_IF_ERROR(keys.status());
  for (const TensorInfo& tensor : file.tensors()) {
    NYBBLE_ASSIGN_OR_RETURN(WeightsSource source, file.Source(tensor.name));
    adapter.tensors.emplace(tensor.name, std::move(source));
  }
  return adapter;
}

absl::StatusOr<AdapterFile> ReadPeftFolder(const ModelFile& file,
                                           const Architecture& architecture) {
  const std::string path = std::filesystem::path(FolderOf(file)) / "adapter_config.json";
  NYBBLE_ASSIGN_OR_RETURN(const Metadata json, ReadJsonMetadata(path));
  Keys keys(json, "");
  if (const std::string type = keys.Text("peft_type"); type != "LORA") {
    keys.Fail(Unimplemented("its peft_type is %s, and not LORA", Quoted(type)));
  }
  for (const char* key :
       {"use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication"}) {
    keys.Refuse(key);
  }
  for (const char* list : {"alpha_pattern", "arrow_config"}) {
    for (const std::string& name : keys.Within(list).Names()) keys.Within(list).Refuse(name);
  }
  // Some ways to start an adapter take its first value out of the base's own weights.
  if (const auto start = json.Text("init_lora_weights");
      start.ok() && *start != "gaussian" && *start != "eva" && *start != "orthogonal") {
    keys.Fail(Unimplemented("it was started by %s, which also changes the model's own weights",
                            Quoted(*start)));
  }
  AdapterFile adapter = {.alpha = keys.Positive("lora_alpha"),
                         .is_rank_stabilized = keys.Flag("use_rslora", false)};
  NYBBLE_RETURN_IF_ERROR(WithContext("adapter_config.json", keys.status()));
  constexpr std::string_view kWrapper = "base_model.";
  constexpr std::size_t kEnding = std::string_view(".lora_A.weight").size();
  for (const TensorInfo& tensor : file.tensors()) {
    std::string name = tensor.name;
    const bool is_a = name.ends_with(".lora_A.weight");
    if (is_a || name.ends_with(".lora_B.weight")) {
      name.resize(name.size() - kEnding);
      name =
          GgufNameOf(name.substr(name.starts_with(kWrapper) ? kWrapper.size() : 0), architecture);
      if (name.empty()) continue;
      name += is_a ? ".lora_a" : ".lora_b";
    }
    NYBBLE_ASSIGN_OR_RETURN(WeightsSource source, file.Source(tensor.name));
    adapter.tensors.emplace(name, std::move(source));
  }
  return adapter;
}

// The rows of q or k, moved from the order of one kind of RoPE's pairs to that of the other.
std::vector<float> Repaired(const std::vector<float>& values, std::int64_t columns, int head_size,
                            RopePairs wanted) {
  std::vector<float> moved(values.size());
  for (std::int64_t row = 0; row < std::ssize(values) / columns; ++row) {
    const std::int64_t within = row % head_size;
    const std::int64_t in_halves = row - within + within / 2 + within % 2 * (head_size / 2);
    const auto [from, to] =
        wanted == RopePairs::kHalves ? std::pair(row, in_halves) : std::pair(in_halves, row);
    std::copy_n(&values[from * columns], columns, &moved[to * columns]);
  }
  return moved;
}

absl::StatusOr<WeightsSource> Prepare(const std::string& name, const WeightsSource& source,
                                      const AdapterFile& adapter, const LayerConfig& layer) {
  const WeightsInfo& info = source.info();
  if ((!name.ends_with(".lora_a") && !name.ends_with(".lora_b")) || info.experts != 1) {
    return Unimplemented("tensor %s is not LoRA's A or B of one matrix", Quoted(source.name()));
  }
  NYBBLE_ASSIGN_OR_RETURN(std::vector<float> values, DecodeAll(source));
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    return DataLoss("tensor %s holds NaN or infinity", Quoted(source.name()));
  }
  if (name.ends_with(".lora_a")) return source;
  const auto rank = static_cast<float>(info.inputs);
  const float scale = adapter.alpha == 0
                          ? 1
                          : adapter.alpha / (adapter.is_rank_stabilized ? std::sqrt(rank) : rank);
  for (float& value : values) value *= scale;
  const bool is_turned =
      name.ends_with(".attn_q.weight.lora_b") || name.ends_with(".attn_k.weight.lora_b");
  if (is_turned && adapter.pairs != layer.rope.pairs && info.outputs % layer.head_size == 0) {
    values = Repaired(values, info.inputs, layer.head_size, layer.rope.pairs);
  }
  NYBBLE_ASSIGN_OR_RETURN(const WeightsSource scaled, FromFloats(values, info.outputs));
  return scaled.Named(source.name());
}

// GGUF has a delta net's value heads in another order than a folder.
absl::Status CheckValueHeads(const AdapterFile& adapter, bool is_gguf, const Config& config) {
  for (std::size_t index = 0; index < config.layers.size(); ++index) {
    const std::optional<DeltaNetConfig>& net = config.layers[index].delta_net;
    if (!net || net->cycles_keys == is_gguf || net->key_heads == net->value_heads) continue;
    for (const char* matrix : {"attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"}) {
      if (!adapter.tensors.contains(absl::StrFormat("blk.%d.%s.weight.lora_a", index, matrix)))
        continue;
      return Unimplemented(
          "it adapts a delta net, whose heads GGUF reorders, so it and the model must both be GGUF "
          "files or both be folders");
    }
  }
  return absl::OkStatus();
}

absl::Status AddAdapterFile(const ModelFile& file, Checkpoint& checkpoint) {
  NYBBLE_ASSIGN_OR_RETURN(AdapterFile adapter,
                          file.container() == "GGUF"
                              ? ReadGgufAdapter(file, *checkpoint.architecture)
                              : ReadPeftFolder(file, *checkpoint.architecture));
  if (adapter.tensors.empty()) return InvalidArgument("it adapts nothing that text passes through");
  NYBBLE_RETURN_IF_ERROR(CheckValueHeads(adapter, file.container() == "GGUF", checkpoint.config));
  if (const auto arrange = checkpoint.architecture->arrange) {
    NYBBLE_RETURN_IF_ERROR(arrange(checkpoint.config, adapter.tensors));
  }
  for (const auto& [name, source] : adapter.tensors) {
    // Where the orders can differ, all layers have the same heads.
    NYBBLE_ASSIGN_OR_RETURN(WeightsSource ready,
                            Prepare(name, source, adapter, checkpoint.config.layers.front()));
    checkpoint.tensors.insert_or_assign(name, std::move(ready));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AddAdapter(std::string_view path, Checkpoint& checkpoint) {
  NYBBLE_ASSIGN_OR_RETURN(const ModelFile file, ModelFile::Open(path));
  return WithContext(Printable(path), AddAdapterFile(file, checkpoint));
}

}  // namespace nybble::models
