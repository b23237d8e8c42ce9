#ifndef NYBBLE_MODELS_ARCHITECTURES_CONFIG_H_
#define NYBBLE_MODELS_ARCHITECTURES_CONFIG_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/metadata.h"
#include "nybble/operations.h"

namespace nybble::models {

struct RopeConfig {
  RopePairs pairs = RopePairs::kInterleaved;
  int rotated_size = 0;
  float base = 10000;
  std::vector<float> divisors = {};  // One for each pair, or none if positions are not scaled.
  float magnitude = 1;
};

// A model's sizes and constants. Its tensors tell the rest: its vocabulary's size, and its biases.
struct Config {
  int layers = 0;
  std::int64_t width = 0;
  std::int64_t trained_context = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  int head_size = 0;
  bool has_head_norms = false;
  RopeConfig rope = {};
  float epsilon = 1e-5F;
  std::int64_t hidden_width = 0;  // Of the feed-forward layer, or of each of its experts.
  std::int64_t experts = 0;       // Zero in a dense model.
  int top = 0;                    // The experts that each token takes.

  std::int64_t query_width() const { return heads * head_size; }
  std::int64_t key_width() const { return kv_heads * head_size; }
  std::int64_t qkv_width() const { return query_width() + 2 * key_width(); }
};

// Unimplemented for an architecture or a feature that is not built, and DataLoss for a value that
// no model can have.
absl::StatusOr<Config> ReadConfig(const Metadata& metadata);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_CONFIG_H_
