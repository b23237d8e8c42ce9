#include "tools/cli/sampling_options.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <tuple>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tools/cli/output.h"

namespace nybble::cli {

void SamplingOptions::AddArguments(std::vector<Argument>& arguments) {
  arguments.insert(
      arguments.end(),
      {{"--greedy", "Always take the likeliest token", &greedy_},
       {"--temperature", "Higher is more varied; 0 is greedy", &temperature_},
       Within(0, kMostTokens,
              {"--top-k", "Draw from this many of the likeliest; 0 is all", &top_k_}),
       {"--top-p", "Draw from the fewest tokens that together are this likely", &top_p_},
       {"--min-p", "Draw from those at least this share as likely as the likeliest", &min_p_},
       {"--repeat-penalty", "Divides the logit of any token so far", &repeat_penalty_},
       {"--frequency-penalty", "Lowers a logit for each time its token was generated",
        &frequency_penalty_},
       {"--presence-penalty", "Lowers a logit once its token was generated", &presence_penalty_},
       {"--bias", "Adds to tokens' logits, as in 15=2.5,16=-inf", &biases_},
       {"--seed", "Makes the draws repeatable (default: a random one)", &seed_}});
}

absl::StatusOr<Sampling> SamplingOptions::Read() const {
  if (!std::isfinite(temperature_) || temperature_ < 0) {
    return BadUsage("--temperature: %g is not a number from 0 up", temperature_);
  }
  constexpr double kMost = Sampling::kLargestPenalty;
  for (const auto& [name, value, least, most] :
       {std::tuple("--top-p", top_p_, 0.0, 1.0),
        {"--min-p", min_p_, 0.0, 1.0},
        {"--repeat-penalty", repeat_penalty_, 1 / kMost, kMost},
        {"--frequency-penalty", frequency_penalty_, -kMost, kMost},
        {"--presence-penalty", presence_penalty_, -kMost, kMost}}) {
    if (value >= least && value <= most) continue;
    return BadUsage("%s: %g is not from %g to %g", name, value, least, most);
  }
  const double temperature = std::min<double>(temperature_, std::numeric_limits<float>::max());
  Sampling sampling = {.temperature = greedy_ ? 0 : static_cast<float>(temperature),
                       .top_k = static_cast<int>(top_k_),
                       .top_p = static_cast<float>(top_p_),
                       .min_p = static_cast<float>(min_p_),
                       .seed = seed_ ? *seed_ : std::random_device()(),
                       .repeat_penalty = static_cast<float>(repeat_penalty_),
                       .frequency_penalty = static_cast<float>(frequency_penalty_),
                       .presence_penalty = static_cast<float>(presence_penalty_)};
  for (const std::string& text : biases_) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits('=', 1));
    Token token = 0;
    float bias = 0;
    if (!absl::SimpleAtoi(parts.first, &token) || !absl::SimpleAtof(parts.second, &bias)) {
      return BadUsage("--bias: %s is not a token's id and a number, as in 15=2.5", text);
    }
    sampling.bias[token] += bias;
  }
  return sampling;
}

void SamplingOptions::RemarkOn(const models::SuggestedSampling& suggested) const {
  const SamplingOptions usual;
  const auto chosen = [](const SamplingOptions& each) {
    return std::tie(each.greedy_, each.temperature_, each.top_k_, each.top_p_, each.min_p_,
                    each.repeat_penalty_);
  };
  if (chosen(*this) != chosen(usual)) return;
  std::string options;
  const auto add = [&](const char* name, auto value, double ours) {
    if (value && static_cast<float>(*value) != static_cast<float>(ours)) {
      absl::StrAppend(&options, " ", name, " ", *value);
    }
  };
  add("--temperature", suggested.temperature, temperature_);
  add("--top-k", suggested.top_k, static_cast<double>(top_k_));
  add("--top-p", suggested.top_p, top_p_);
  add("--min-p", suggested.min_p, min_p_);
  add("--repeat-penalty", suggested.repeat_penalty, repeat_penalty_);
  if (!options.empty()) Remark("the model suggests" + options);
}

}  // namespace nybble::cli
