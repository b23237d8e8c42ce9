#include "models/architectures/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"
#include "base/text.h"
#include "models/optional_key.h"

namespace nybble::models {
namespace {

struct Architecture {
  std::string_view name;
  RopePairs pairs;
  bool has_head_norms;
};

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"llama", RopePairs::kInterleaved, false},
    {"qwen2", RopePairs::kHalves, false},
    {"qwen3", RopePairs::kHalves, true},
    {"qwen3moe", RopePairs::kHalves, true},
});

// The keys of one architecture. One with no fallback is required.
class Keys {
 public:
  Keys(const Metadata& metadata, std::string_view architecture)
      : metadata_(metadata), prefix_(std::string(architecture) + ".") {}

  // It fits an int, so that the product of two cannot overflow.
  absl::StatusOr<int> Size(const char* name, std::optional<std::int64_t> fallback = {},
                           int least = 1) const {
    const auto stored = metadata_.Integer(prefix_ + name);
    NYBBLE_ASSIGN_OR_RETURN(const std::int64_t size, fallback ? OrElse(stored, *fallback) : stored);
    if (size >= least && size <= std::numeric_limits<int>::max()) return static_cast<int>(size);
    return DataLoss("%s%s is %d", prefix_, name, size);
  }

  // A stored zero also means the fallback, if there is one.
  absl::StatusOr<float> Positive(const char* name, std::optional<float> fallback = {}) const {
    const auto stored = metadata_.Real(prefix_ + name);
    NYBBLE_ASSIGN_OR_RETURN(const double value, fallback ? OrElse(stored, 0) : stored);
    if (value == 0 && fallback) return *fallback;
    using Limits = std::numeric_limits<float>;
    if (value >= Limits::min() && value <= Limits::max()) return static_cast<float>(value);
    return DataLoss("%s%s is %g", prefix_, name, value);
  }

  absl::StatusOr<std::string_view> Text(const char* name, std::string_view fallback) const {
    return OrElse(metadata_.Text(prefix_ + name), fallback);
  }

 private:
  const Metadata& metadata_;
  std::string prefix_;
};

// YaRN leaves pairs that turn over 32 times in the original context alone, slows those that turn
// less than once by the whole factor, and blends those between.
void ApplyYarn(double factor, double original_context, RopeConfig& rope) {
  const auto pair_that_turns = [&](double times) {
    return rope.rotated_size * std::log(original_context / (2 * std::numbers::pi * times)) /
           (2 * std::log(rope.base));
  };
  const double first = std::max(0.0, std::floor(pair_that_turns(32)));
  const double last = std::min(rope.rotated_size - 1.0, std::ceil(pair_that_turns(1)));
  for (int pair = 0; pair < std::ssize(rope.divisors); ++pair) {
    const double slowed = std::clamp((pair - first) / std::max(0.001, last - first), 0.0, 1.0);
    rope.divisors[pair] = static_cast<float>(1 / (1 - slowed + slowed / factor));
  }
  rope.magnitude *= static_cast<float>(1 + 0.1 * std::log(factor));
}

absl::Status ReadRope(const Keys& keys, Config& config) {
  RopeConfig& rope = config.rope;
  NYBBLE_ASSIGN_OR_RETURN(rope.rotated_size, keys.Size("rope.dimension_count", config.head_size));
  if (rope.rotated_size > config.head_size || rope.rotated_size % 2 != 0) {
    return DataLoss("%d of a head's %d values cannot be rotated in pairs", rope.rotated_size,
                    config.head_size);
  }
  NYBBLE_ASSIGN_OR_RETURN(rope.base, keys.Positive("rope.freq_base", rope.base));
  NYBBLE_ASSIGN_OR_RETURN(rope.magnitude, keys.Positive("rope.scaling.attn_factor", 1));

  NYBBLE_ASSIGN_OR_RETURN(const auto scaling, keys.Text("rope.scaling.type", "linear"));
  if (scaling != "none" && scaling != "linear" && scaling != "yarn") {
    return Unimplemented("the RoPE scaling %s is not none, linear or yarn", Quoted(scaling));
  }
  NYBBLE_ASSIGN_OR_RETURN(const float older_factor, keys.Positive("rope.scale_linear", 1));
  NYBBLE_ASSIGN_OR_RETURN(const float factor, keys.Positive("rope.scaling.factor", older_factor));
  if (scaling == "none" || factor == 1) return absl::OkStatus();
  rope.divisors.assign(rope.rotated_size / 2, factor);
  if (scaling == "yarn") {
    NYBBLE_ASSIGN_OR_RETURN(
        const int original_context,
        keys.Size("rope.scaling.original_context_length", config.trained_context));
    ApplyYarn(factor, original_context, rope);
  }
  return absl::OkStatus();
}

absl::Status ReadAttention(const Keys& keys, Config& config) {
  NYBBLE_ASSIGN_OR_RETURN(config.heads, keys.Size("attention.head_count"));
  NYBBLE_ASSIGN_OR_RETURN(config.kv_heads, keys.Size("attention.head_count_kv", config.heads));
  if (config.heads % config.kv_heads != 0) {
    return DataLoss("%d query heads cannot share %d key heads evenly", config.heads,
                    config.kv_heads);
  }
  NYBBLE_ASSIGN_OR_RETURN(config.head_size,
                          keys.Size("attention.key_length", config.width / config.heads));
  NYBBLE_ASSIGN_OR_RETURN(const int value_size,
                          keys.Size("attention.value_length", config.head_size));
  if (value_size != config.head_size || value_size % 8 != 0 ||
      value_size > Attention::kMaxHeadSize) {
    return Unimplemented(
        "heads have keys of %d and values of %d, but the two must be one multiple of 8, up to %d",
        config.head_size, value_size, Attention::kMaxHeadSize);
  }
  return ReadRope(keys, config);
}

absl::Status ReadFeedForward(const Keys& keys, bool has_small_experts, Config& config) {
  NYBBLE_ASSIGN_OR_RETURN(config.experts, keys.Size("expert_count", 0, has_small_experts ? 1 : 0));
  if (config.experts != 0) {
    NYBBLE_ASSIGN_OR_RETURN(config.top, keys.Size("expert_used_count"));
    if (config.top > config.experts) {
      return DataLoss("a token cannot take %d of %d experts", config.top, config.experts);
    }
  }
  if (has_small_experts) {
    NYBBLE_ASSIGN_OR_RETURN(config.hidden_width, keys.Size("expert_feed_forward_length", 0, 0));
    if (config.hidden_width != 0) return absl::OkStatus();
  }
  NYBBLE_ASSIGN_OR_RETURN(config.hidden_width, keys.Size("feed_forward_length"));
  if (has_small_experts) config.hidden_width /= config.top;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Config> ReadConfig(const Metadata& metadata) {
  NYBBLE_ASSIGN_OR_RETURN(const std::string_view name, metadata.Text("general.architecture"));
  const auto* architecture = std::ranges::find(kArchitectures, name, &Architecture::name);
  if (architecture == kArchitectures.end()) {
    return Unimplemented("the architecture %s is not llama, qwen2, qwen3 or qwen3moe",
                         Quoted(name));
  }
  const Keys keys(metadata, name);
  Config config = {.has_head_norms = architecture->has_head_norms,
                   .rope = {.pairs = architecture->pairs}};
  NYBBLE_ASSIGN_OR_RETURN(config.layers, keys.Size("block_count"));
  NYBBLE_ASSIGN_OR_RETURN(config.width, keys.Size("embedding_length"));
  NYBBLE_ASSIGN_OR_RETURN(config.trained_context, keys.Size("context_length"));
  NYBBLE_ASSIGN_OR_RETURN(config.epsilon, keys.Positive("attention.layer_norm_rms_epsilon"));
  NYBBLE_RETURN_IF_ERROR(ReadAttention(keys, config));
  NYBBLE_RETURN_IF_ERROR(ReadFeedForward(keys, name == "qwen3moe", config));
  return config;
}

}  // namespace nybble::models
