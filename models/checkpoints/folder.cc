#include "models/checkpoints/folder.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "models/architectures/architecture.h"
#include "models/checkpoints/sources.h"

namespace nybble::models {
namespace {

constexpr auto kUsualNames = std::to_array<TensorName>({
    {"embed_tokens", "token_embd"},
    {"norm", "output_norm"},
    {"lm_head", "output"},
    {"layers.#.input_layernorm", "blk.#.attn_norm"},
    {"layers.#.self_attn.q_proj", "blk.#.attn_q"},
    {"layers.#.self_attn.k_proj", "blk.#.attn_k"},
    {"layers.#.self_attn.v_proj", "blk.#.attn_v"},
    {"layers.#.self_attn.o_proj", "blk.#.attn_output"},
    {"layers.#.self_attn.q_norm", "blk.#.attn_q_norm"},
    {"layers.#.self_attn.k_norm", "blk.#.attn_k_norm"},
    {"layers.#.post_attention_layernorm", "blk.#.ffn_norm"},
    {"layers.#.mlp.gate_proj", "blk.#.ffn_gate"},
    {"layers.#.mlp.up_proj", "blk.#.ffn_up"},
    {"layers.#.mlp.down_proj", "blk.#.ffn_down"},
    {"layers.#.mlp.gate", "blk.#.ffn_gate_inp"},
    {"layers.#.mlp.experts.gate_up_proj", "blk.#.ffn_gate_up_exps"},
    {"layers.#.mlp.experts.down_proj", "blk.#.ffn_down_exps"},
    {"layers.#.mlp.experts.#.gate_proj", "blk.#.ffn_gate.#"},
    {"layers.#.mlp.experts.#.up_proj", "blk.#.ffn_up.#"},
    {"layers.#.mlp.experts.#.down_proj", "blk.#.ffn_down.#"},
});

// Models that see or hear, and whose `text_config` is a whole language model.
constexpr std::array<std::string_view, 5> kWrappers = {"gemma3", "gemma4", "mistral3", "qwen3_5",
                                                       "qwen3_5_moe"};
// Encoders of sound and images, and layers that draft tokens.
constexpr std::array<std::string_view, 7> kUnusedParts = {
    "audio_tower",           "embed_audio",  "embed_vision", "mtp",
    "multi_modal_projector", "vision_tower", "visual"};

// GPTQ writes zeros where a model has no bias, and those would only slow its layer.
absl::StatusOr<bool> IsBiasOfZeros(const std::string& name, const WeightsSource& source) {
  if (!name.ends_with(".bias") || source.info().rows() != 1) return false;
  NYBBLE_ASSIGN_OR_RETURN(const std::vector<float> values, DecodeAll(source));
  return std::ranges::count(values, 0.0F) == std::ssize(values);
}

absl::Status ReadFolderTensors(const ModelFile& file, Checkpoint& checkpoint) {
  const Architecture& architecture = *checkpoint.architecture;
  for (const TensorInfo& tensor : file.tensors()) {
    const std::string name = GgufNameOf(tensor.name, architecture);
    if (name.empty()) continue;
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source, file.Source(tensor.name));
    NYBBLE_ASSIGN_OR_RETURN(const bool is_idle, IsBiasOfZeros(name, source));
    if (is_idle) continue;
    // Gemma 3's norms are stored less one, and so may be zero.
    if (name.ends_with(".weight") && source.info().rows() > 1) {
      NYBBLE_RETURN_IF_ERROR(CheckWritten(source));
    }
    if (const auto [entry, is_new] = checkpoint.tensors.emplace(name, source); !is_new) {
      return DataLoss("%s and %s are the same tensor", Quoted(entry->second.name()),
                      Quoted(tensor.name));
    }
  }
  if (architecture.convert == nullptr) return absl::OkStatus();
  return architecture.convert(checkpoint.tensors);
}

}  // namespace

std::string FolderOf(const ModelFile& file) {
  const std::span<const std::string> companions = file.companion_files();
  return std::filesystem::path((companions.empty() ? file.files() : companions).front())
      .parent_path();
}

std::string GgufNameOf(std::string_view name, const Architecture& architecture) {
  std::vector<std::string> parts = absl::StrSplit(std::string(name), '.');
  parts.erase(parts.begin(), std::ranges::find_if(parts, [](const std::string& part) {
                return part != "model" && part != "language_model";
              }));
  if (parts.empty()) return std::string(name);
  if (std::ranges::count(kUnusedParts, parts.front()) != 0 ||
      name.ends_with("rotary_emb.inv_freq")) {
    return "";
  }
  std::string ending = ".weight";
  if (parts.back() == "weight" || parts.back() == "bias") {
    ending = "." + parts.back();
    parts.pop_back();
  }
  std::vector<std::string> numbers;
  for (std::string& part : parts) {
    if (LeadingNumber(part)) numbers.push_back(std::exchange(part, "#"));
  }
  const std::string pattern = absl::StrJoin(parts, ".");
  for (const std::span<const TensorName> names :
       {architecture.names, std::span<const TensorName>(kUsualNames)}) {
    const auto found = std::ranges::find(names, pattern, &TensorName::in_folder);
    if (found == names.end()) continue;
    std::string renamed(found->in_gguf);
    for (const std::string& number : numbers) renamed.replace(renamed.find('#'), 1, number);
    return renamed.ends_with(".bias") || renamed.ends_with(".scale") ? renamed : renamed + ending;
  }
  return std::string(name);
}

absl::Status AddOneToNorms(TensorMap& tensors) {
  for (auto& [name, source] : tensors) {
    if (!name.ends_with("norm.weight") || name.ends_with("ssm_norm.weight") ||
        source.info().rows() != 1)
      continue;
    NYBBLE_ASSIGN_OR_RETURN(std::vector<float> weight, DecodeAll(source));
    for (float& value : weight) value += 1;
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource raised, FromFloats(weight, 1));
    source = raised.Named(source.name());
  }
  return absl::OkStatus();
}

absl::StatusOr<Checkpoint> ReadFolder(const ModelFile& file) {
  // `ModelFile` passes over a damaged configuration if the tensors can be read without it.
  const std::string path = std::filesystem::path(FolderOf(file)) / "config.json";
  std::vector<std::string> null_keys;
  NYBBLE_ASSIGN_OR_RETURN(const Metadata json, ReadJsonMetadata(path, &null_keys));
  Keys outer(json, "", std::move(null_keys));
  const bool is_wrapped = std::ranges::count(kWrappers, outer.Text("model_type")) != 0;
  Keys keys = is_wrapped ? outer.Within("text_config") : outer;
  const std::string type = keys.Text("model_type");
  NYBBLE_RETURN_IF_ERROR(WithContext("config.json", keys.status()));
  NYBBLE_ASSIGN_OR_RETURN(const Architecture* architecture, FindModelType(type));
  Checkpoint checkpoint = {architecture, architecture->read_json(keys)};
  const bool is_tied = outer.Flag("tie_word_embeddings", is_wrapped && !type.starts_with("qwen")) ||
                       keys.Flag("tie_word_embeddings", false);
  NYBBLE_RETURN_IF_ERROR(WithContext("config.json", keys.status()));
  NYBBLE_RETURN_IF_ERROR(ReadFolderTensors(file, checkpoint));
  if (!is_tied && !checkpoint.tensors.contains("output.weight")) {
    return NotFound(
        "the model has no tensor \"lm_head.weight\", and does not set tie_word_embeddings");
  }
  return checkpoint;
}

}  // namespace nybble::models
