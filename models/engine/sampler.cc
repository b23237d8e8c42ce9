#include "models/engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <tuple>

#include "base/status.h"

namespace nybble::models {

absl::Status NotFiniteLogits() {
  return DataLoss(
      "the model's logits are not finite: its weights are damaged, or its activations overflow");
}

absl::StatusOr<float> LargestLogit(std::span<const float> logits) {
  float largest = -std::numeric_limits<float>::infinity();
  bool has_nan = false;
  for (const float logit : logits) {
    largest = std::max(largest, logit);
    has_nan |= std::isnan(logit);
  }
  if (!has_nan && std::isfinite(largest)) return largest;
  return NotFiniteLogits();
}

absl::StatusOr<Token> Sampler::Sample(std::span<const float> logits) {
  NYBBLE_ASSIGN_OR_RETURN(const float largest, LargestLogit(logits));
  if (is_greedy()) return static_cast<Token>(std::ranges::find(logits, largest) - logits.begin());

  candidates_.clear();
  double total = 0;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    const double exponent = (logits[token] - largest) / options_.temperature;
    if (exponent < -80) continue;  // No draw is that fine.
    candidates_.push_back({token, std::exp(static_cast<float>(exponent))});
    total += candidates_.back().weight;
  }
  if (options_.top_p < 1) total = KeepLikeliest(total);

  // The standard's distributions differ between platforms, but its engines do not.
  double left = static_cast<double>(random_() >> 11) * 0x1p-53 * total;
  for (const Candidate& candidate : candidates_) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return candidates_.back().token;
}

double Sampler::KeepLikeliest(double total) {
  // Tokens below this add up to less than the share that is cut, so they need no sorting.
  const double negligible =
      std::min(1.0, (1 - options_.top_p) * total / static_cast<double>(candidates_.size()));
  std::erase_if(candidates_, [&](const Candidate& each) { return each.weight < negligible; });
  std::ranges::sort(candidates_, [](const Candidate& a, const Candidate& b) {
    return std::tie(b.weight, a.token) < std::tie(a.weight, b.token);
  });
  double kept = 0;
  std::size_t count = 0;
  do {
    kept += candidates_[count++].weight;
  } while (count < candidates_.size() && kept < options_.top_p * total);
  candidates_.resize(count);
  return kept;
}

}  // namespace nybble::models
