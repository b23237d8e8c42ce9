#ifndef NYBBLE_MODELS_ENGINE_SAMPLER_H_
#define NYBBLE_MODELS_ENGINE_SAMPLER_H_

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/text/token.h"

namespace nybble::models {

struct SamplerOptions {
  double temperature = 0;  // Zero takes the likeliest token.
  double top_p = 1;        // Draws from the fewest tokens that together are this likely.
  std::uint64_t seed = 0;
};

absl::Status NotFiniteLogits();

// The largest logit. It fails unless they make a distribution: minus infinity may be among them.
absl::StatusOr<float> LargestLogit(std::span<const float> logits);

// Draws tokens. The temperature applies before top-p.
class Sampler {
 public:
  // The temperature is finite and not negative, and top-p is from 0 to 1.
  explicit Sampler(const SamplerOptions& options) : options_(options), random_(options.seed) {}

  bool is_greedy() const { return options_.temperature == 0; }
  absl::StatusOr<Token> Sample(std::span<const float> logits);

 private:
  struct Candidate {
    Token token;
    float weight;
  };

  // Returns the weight that is left.
  double KeepLikeliest(double total);

  SamplerOptions options_;
  std::mt19937_64 random_;
  std::vector<Candidate> candidates_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_SAMPLER_H_
