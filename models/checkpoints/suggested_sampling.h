#ifndef NYBBLE_MODELS_CHECKPOINTS_SUGGESTED_SAMPLING_H_
#define NYBBLE_MODELS_CHECKPOINTS_SUGGESTED_SAMPLING_H_

#include <optional>

#include "absl/status/statusor.h"
#include "nybble/model_file.h"
#include "nybble/request.h"

namespace nybble::models {

// How a model's makers would have it sampled: generation_config.json, or GGUF's general.sampling.
struct SuggestedSampling {
  static absl::StatusOr<SuggestedSampling> Read(const ModelFile& file);

  Sampling Over(Sampling otherwise) const;

  std::optional<float> temperature = {};
  std::optional<int> top_k = {};
  std::optional<float> top_p = {};
  std::optional<float> min_p = {};
  std::optional<float> repeat_penalty = {};
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_SUGGESTED_SAMPLING_H_
