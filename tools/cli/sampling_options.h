#ifndef NYBBLE_TOOLS_CLI_SAMPLING_OPTIONS_H_
#define NYBBLE_TOOLS_CLI_SAMPLING_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/checkpoints/suggested_sampling.h"
#include "nybble/request.h"
#include "tools/cli/command.h"

namespace nybble::cli {

class SamplingOptions {
 public:
  void AddArguments(std::vector<Argument>& arguments);
  // The result has a seed.
  absl::StatusOr<Sampling> Read() const;
  // Names the options that the model suggests, if the user has left all of their kind alone.
  void RemarkOn(const models::SuggestedSampling& suggested) const;

 private:
  bool greedy_ = false;
  double temperature_ = 0.8;
  std::int64_t top_k_ = 0;
  double top_p_ = 0.95;
  double min_p_ = 0;
  double repeat_penalty_ = 1;
  double frequency_penalty_ = 0;
  double presence_penalty_ = 0;
  std::vector<std::string> biases_;
  std::optional<std::int64_t> seed_;
};

}  // namespace nybble::cli

#endif  // NYBBLE_TOOLS_CLI_SAMPLING_OPTIONS_H_
