// `nybble bench --model`: times a whole model, as llama-bench does.

#ifndef NYBBLE_TOOLS_BENCH_WHOLE_MODEL_H_
#define NYBBLE_TOOLS_BENCH_WHOLE_MODEL_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tools/bench/options.h"
#include "tools/cli/command.h"

namespace nybble::bench {

class WholeModel {
 public:
  void AddArguments(std::vector<cli::Argument>& arguments);
  bool is_chosen() const { return !model_.empty(); }
  absl::Status CheckArguments() const;

  absl::Status Run(const Options& given) const;

 private:
  std::string model_;
  std::optional<std::int64_t> prompt_tokens_;
  std::optional<std::int64_t> generated_tokens_;
  std::vector<std::int64_t> depths_;
  std::optional<std::int64_t> repetitions_;
  std::optional<std::int64_t> batch_;
};

}  // namespace nybble::bench

#endif  // NYBBLE_TOOLS_BENCH_WHOLE_MODEL_H_
