#include "models/engine/perplexity.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/status.h"
#include "models/engine/sampler.h"

namespace nybble::models {
namespace {

// The running sums of minus the logarithm of each token's probability.
class Surprise {
 public:
  absl::Status Add(std::span<const float> logits, Token token) {
    if (token < 0 || token >= std::ssize(logits)) {
      return InvalidArgument("token %d is not among the model's %d", token, logits.size());
    }
    NYBBLE_ASSIGN_OR_RETURN(const float largest, LargestLogit(logits));
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - largest);
    const double surprise = std::log(total) + largest - logits[token];
    sum_ += surprise;
    squares_ += surprise * surprise;
    ++count_;
    return absl::OkStatus();
  }

  Perplexity After(std::int64_t windows) const {
    const auto count = static_cast<double>(count_);
    const double mean = sum_ / count;
    const double variance = std::max(0.0, squares_ / count - mean * mean);
    const double value = std::exp(mean);
    return {value, value * std::sqrt(variance / std::max(1.0, count - 1)), windows, count_};
  }

 private:
  double sum_ = 0;
  double squares_ = 0;
  std::int64_t count_ = 0;
};

}  // namespace

absl::StatusOr<Perplexity> MeasurePerplexity(
    Sequence& sequence, std::span<const Token> tokens, std::optional<Token> bos,
    const std::function<void(const Perplexity&)>& progress) {
  const std::int64_t length = sequence.capacity();
  const std::int64_t windows = std::ssize(tokens) / length;
  if (length < kShortestWindow || windows == 0) {
    return InvalidArgument("%d tokens cannot be scored in windows of %d", tokens.size(), length);
  }
  Surprise surprise;
  for (std::int64_t index = 0; index < windows; ++index) {
    const std::span<const Token> window = tokens.subspan(index * length, length);
    std::vector<Token> inputs(window.begin(), window.end() - 1);  // The last predicts nothing.
    inputs.front() = bos.value_or(inputs.front());
    sequence.Truncate(0);
    absl::Status scored;
    const auto score = [&](std::int64_t position, std::span<const float> logits) {
      scored.Update(surprise.Add(logits, window[position + 1]));
    };
    NYBBLE_RETURN_IF_ERROR(sequence.AppendAndVisit(inputs, length / 2, score));
    NYBBLE_RETURN_IF_ERROR(scored);
    if (progress) progress(surprise.After(index + 1));
  }
  return surprise.After(windows);
}

}  // namespace nybble::models
