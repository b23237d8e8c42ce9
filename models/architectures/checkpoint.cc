#include "models/architectures/checkpoint.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "nybble/testing/random_weights.h"

namespace nybble::models {

std::int64_t Checkpoint::bytes() const {
  std::int64_t sum = 0;
  for (const auto& [name, source] : tensors) sum += source.info().rows() * RowBytes(source.info());
  return sum;
}

absl::StatusOr<Checkpoint> ReadCheckpoint(const ModelFile& file) {
  if (file.container() != "GGUF") {
    return Unimplemented("whole models run from GGUF, and this one is %s", file.container());
  }
  Checkpoint checkpoint;
  NYBBLE_ASSIGN_OR_RETURN(checkpoint.config, ReadConfig(file.metadata()));
  for (const TensorInfo& tensor : file.tensors()) {
    NYBBLE_ASSIGN_OR_RETURN(WeightsSource source, file.Source(tensor.name));
    // A bias may well be zero.
    if (tensor.name.ends_with(".weight")) NYBBLE_RETURN_IF_ERROR(CheckWritten(source));
    checkpoint.tensors.emplace(tensor.name, std::move(source));
  }
  return checkpoint;
}

absl::StatusOr<Checkpoint> RandomLlama3() {
  constexpr std::int64_t kVocabulary = 128'256;
  const Config config = {.layers = 32,
                         .width = 4096,
                         .trained_context = 8192,
                         .heads = 32,
                         .kv_heads = 8,
                         .head_size = 128,
                         .rope = {.rotated_size = 128, .base = 500'000},
                         .hidden_width = 14'336};
  const WeightsInfo norm = {Format::kF32, 1, config.width};
  std::vector<std::pair<std::string, WeightsInfo>> tensors = {
      {"token_embd", {Format::kQ4_K, kVocabulary, config.width}},
      {"output_norm", norm},
      {"output", {Format::kQ6_K, kVocabulary, config.width}}};
  for (int layer = 0; layer < config.layers; ++layer) {
    // Two matrices get more bits in the first and last eighths of the layers, and every third
    // between.
    const int eighth = config.layers / 8;
    const bool more_bits = layer < eighth || layer >= 7 * eighth || (layer - eighth) % 3 == 2;
    const Format mixed = more_bits ? Format::kQ6_K : Format::kQ4_K;
    const std::string block = absl::StrFormat("blk.%d.", layer);
    tensors.insert(tensors.end(),
                   {{block + "attn_norm", norm},
                    {block + "attn_q", {Format::kQ4_K, config.query_width(), config.width}},
                    {block + "attn_k", {Format::kQ4_K, config.key_width(), config.width}},
                    {block + "attn_v", {mixed, config.key_width(), config.width}},
                    {block + "attn_output", {Format::kQ4_K, config.width, config.query_width()}},
                    {block + "ffn_norm", norm},
                    {block + "ffn_gate", {Format::kQ4_K, config.hidden_width, config.width}},
                    {block + "ffn_up", {Format::kQ4_K, config.hidden_width, config.width}},
                    {block + "ffn_down", {mixed, config.width, config.hidden_width}}});
  }
  Checkpoint checkpoint = {config};
  for (const auto& [name, info] : tensors) {
    // As large as real weights, so that activations stay in f16's range.
    const testing::RandomOptions options = {.seed = checkpoint.tensors.size(),
                                            .magnitude = info == norm ? 1.0F : 0.02F};
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source, testing::RandomWeights(info, options));
    checkpoint.tensors.emplace(name + ".weight", source.Named(name + ".weight"));
  }
  return checkpoint;
}

}  // namespace nybble::models
