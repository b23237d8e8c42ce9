#include "models/checkpoints/rope_keys.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/text.h"

namespace nybble::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Leaves room for no pair if the size is wrong, or if anything before it was.
RopeConfig PlainRope(Keys& keys, int rotated_size, int head_size, float base) {
  if (rotated_size < 2 || rotated_size > head_size || rotated_size % 2 != 0) {
    keys.Fail(
        DataLoss("%d of a head's %d values cannot be rotated in pairs", rotated_size, head_size));
  }
  return {.rotated_size = keys.status().ok() ? rotated_size : 0, .base = base};
}

double YarnMagnitude(double factor, double weight = 1) {
  return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
}

// YaRN leaves pairs that turn often in the original context alone, slows those that turn seldom by
// the whole factor, and blends those between.
struct Yarn {
  double factor;
  float often;
  float seldom;
  bool rounds_pairs;

  void Apply(RopeConfig& rope) const {
    const auto pair_that_turns = [&](double times) {
      return rope.rotated_size *
             std::log(static_cast<double>(rope.original_context) / (kTurn * times)) /
             (2 * std::log(rope.base));
    };
    const double from = pair_that_turns(often);
    const double to = pair_that_turns(seldom);
    const double first = std::max(0.0, rounds_pairs ? std::floor(from) : from);
    const double last = std::min(rope.rotated_size - 1.0, rounds_pairs ? std::ceil(to) : to);
    for (int pair = 0; pair < std::ssize(rope.divisors); ++pair) {
      const double slowed = std::clamp((pair - first) / std::max(0.001, last - first), 0.0, 1.0);
      rope.divisors[pair] = static_cast<float>(1 / (1 - slowed + slowed / factor));
    }
  }
};

void ReadJsonYarn(Keys& scaling, double factor, RopeConfig& rope) {
  Yarn{factor, scaling.Positive("beta_fast", 32), scaling.Positive("beta_slow", 1),
       scaling.Flag("truncate", !scaling.IsNull("truncate"))}
      .Apply(rope);
  const float above = scaling.Positive("mscale", 0);
  const float below = scaling.Positive("mscale_all_dim", 0);
  const double usual = above != 0 && below != 0
                           ? YarnMagnitude(factor, above) / YarnMagnitude(factor, below)
                           : YarnMagnitude(factor);
  rope.magnitude = scaling.Positive("attention_factor", usual);
}

// As YaRN, but the blend is linear in the number of turns.
void ReadJsonLlama3(Keys& scaling, double factor, RopeConfig& rope) {
  const double seldom = scaling.Positive("low_freq_factor");
  const double often = scaling.Positive("high_freq_factor");
  for (int pair = 0; pair < std::ssize(rope.divisors); ++pair) {
    const double turns = static_cast<double>(rope.original_context) / kTurn /
                         std::pow(rope.base, 2.0 * pair / rope.rotated_size);
    const double kept = std::clamp((turns - seldom) / std::max(1e-9, often - seldom), 0.0, 1.0);
    rope.divisors[pair] = static_cast<float>(1 / (kept + (1 - kept) / factor));
  }
}

void ReadJsonLongRope(Keys& scaling, double factor, RopeConfig& rope) {
  const auto table = [&](const char* name) {
    const std::vector<double> divisors = scaling.Numbers(name);
    if (std::ssize(divisors) != rope.rotated_size / 2) {
      scaling.Fail(DataLoss("%s has %d values for %d pairs", scaling.WholeKey(name),
                            divisors.size(), rope.rotated_size / 2));
    }
    return std::vector<float>(divisors.begin(), divisors.end());
  };
  rope.divisors = table("short_factor");
  rope.long_divisors = table("long_factor");
  const double growth = std::log(std::max(factor, 1.0)) / std::log(rope.original_context);
  rope.magnitude = scaling.Positive("attention_factor", std::sqrt(1 + growth));
}

}  // namespace

RopeConfig ReadGgufRope(Keys& keys, int head_size, std::int64_t trained_context) {
  const int rotated_size = keys.Size("rope.dimension_count", head_size);
  RopeConfig rope =
      PlainRope(keys, rotated_size, head_size, keys.Positive("rope.freq_base", 10000));
  Keys scaling = keys.Within("rope.scaling");
  rope.magnitude = scaling.Positive("attn_factor", 1);
  rope.original_context = scaling.Size("original_context_length", trained_context);
  const std::string type = scaling.Text("type", "linear");
  if (type != "none" && type != "linear" && type != "yarn") {
    keys.Fail(Unimplemented("the RoPE scaling %s is not none, linear or yarn", Quoted(type)));
  }
  const float factor = scaling.Positive("factor", keys.Positive("rope.scale_linear", 1));
  if (type != "none" && factor != 1) rope.divisors.assign(rope.rotated_size / 2, factor);

  const Yarn yarn = {factor, scaling.Positive("yarn_beta_fast", 32),
                     scaling.Positive("yarn_beta_slow", 1), scaling.Flag("yarn_truncate", true)};
  const double usual =
      YarnMagnitude(factor) / YarnMagnitude(factor, scaling.Positive("yarn_log_multiplier", 0));
  const double given = scaling.Positive("yarn_attn_factor", usual);
  scaling.Require("yarn_ext_factor", 1);
  if (type != "yarn") return rope;
  yarn.Apply(rope);
  // The converter writes two settings under one key. transformers' `attention_factor` replaces the
  // usual magnitude. vLLM's `attn_factor` multiplies it, and models use that to cancel it.
  if (std::abs(given * usual - 1) >= 1e-4) rope.magnitude *= static_cast<float>(given);
  return rope;
}

RopeConfig ReadGgufLocalRope(Keys& keys, int head_size) {
  const int rotated_size = keys.Size("rope.dimension_count_swa", head_size);
  RopeConfig rope =
      PlainRope(keys, rotated_size, head_size, keys.Positive("rope.freq_base_swa", 10000));
  rope.takes_tables = false;
  return rope;
}

Keys JsonRopeKeys(const Keys& keys, std::string_view layer_type) {
  Keys older = keys.Within("rope_scaling");
  if (older.HasAny() && layer_type != "sliding_attention") return older;
  const Keys newer = keys.Within("rope_parameters");
  return layer_type.empty() ? newer : newer.Within(layer_type);
}

void RequireJsonRope(Keys& keys, std::string_view layer_type) {
  if (!JsonRopeKeys(keys, layer_type).HasAny()) keys.Fail(NotFound("it has no rope_parameters"));
}

RopeConfig ReadJsonRope(Keys& keys, int head_size, std::int64_t trained_context,
                        std::string_view layer_type) {
  Keys scaling = JsonRopeKeys(keys, layer_type);
  std::string type = scaling.Text("rope_type", scaling.Text("type", "default"));
  const bool is_phi3 = keys.Text("model_type", "") == "phi3";
  if (is_phi3 && (type == "su" || type == "yarn")) type = "longrope";  // Its earlier names.
  const float outer_base = keys.Positive(
      layer_type == "sliding_attention" ? "rope_local_base_freq" : "rope_theta", 10000);
  const double share = std::min(
      1.0F, scaling.Positive("partial_rotary_factor", keys.Positive("partial_rotary_factor", 1)));
  // The share was rounded to a float, perhaps downwards.
  const int turned = static_cast<int>(head_size * share + 1e-4);
  const bool turns_a_part = is_phi3 || keys.Text("model_type", "").starts_with("qwen3_5");
  if (turned != head_size && !turns_a_part && type != "proportional") {
    keys.Fail(
        Unimplemented("it sets partial_rotary_factor, which this architecture does not have"));
  }
  RopeConfig rope = PlainRope(keys, turns_a_part ? turned : head_size, head_size,
                              scaling.Positive("rope_theta", outer_base));
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  rope.original_context = keys.Size(kOriginal, scaling.Size(kOriginal, trained_context));
  // Dynamic scaling begins only past the trained context.
  if (type == "default" || type == "dynamic") return rope;

  const double stretch =
      static_cast<double>(trained_context) / static_cast<double>(rope.original_context);
  const float factor = scaling.Positive("factor", type == "proportional" ? 1 : stretch);
  rope.divisors.assign(rope.rotated_size / 2, factor);
  if (type == "yarn") {
    ReadJsonYarn(scaling, factor, rope);
  } else if (type == "llama3") {
    ReadJsonLlama3(scaling, factor, rope);
  } else if (type == "longrope") {
    ReadJsonLongRope(scaling, factor, rope);
  } else if (type == "proportional") {
    rope.divisors.resize(std::min(turned, rope.rotated_size) / 2);
    rope.divisors.resize(rope.rotated_size / 2, kStillPair);
  } else if (type != "linear") {
    keys.Fail(Unimplemented(
        "the RoPE type %s is not default, dynamic, linear, llama3, longrope, proportional or yarn",
        Quoted(type)));
  }
  return rope;
}

}  // namespace nybble::models
