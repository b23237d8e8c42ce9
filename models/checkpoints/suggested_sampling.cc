#include "models/checkpoints/suggested_sampling.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>
#include <system_error>

#include "base/status.h"
#include "models/checkpoints/folder.h"
#include "models/keys.h"

namespace nybble::models {
namespace {

std::optional<float> NumberWithin(Keys& keys, std::string_view name, float least, float most) {
  const std::vector<double> numbers = keys.Numbers(name);
  if (numbers.empty()) return std::nullopt;
  if (numbers.size() == 1 && numbers.front() >= least && numbers.front() <= most) {
    return static_cast<float>(numbers.front());
  }
  keys.Fail(DataLoss("%s is not a number from %g to %g", keys.WholeKey(name), least, most));
  return std::nullopt;
}

absl::StatusOr<SuggestedSampling> ReadSuggestions(Keys keys, std::string_view temperature_key,
                                                  std::string_view penalty_key) {
  constexpr float kPenalty = Sampling::kLargestPenalty;
  SuggestedSampling suggested = {
      .temperature = NumberWithin(keys, temperature_key, 0, std::numeric_limits<float>::max()),
      .top_p = NumberWithin(keys, "top_p", 0, 1),
      .min_p = NumberWithin(keys, "min_p", 0, 1),
      .repeat_penalty = NumberWithin(keys, penalty_key, 1 / kPenalty, kPenalty)};
  // Files that are meant for vLLM have -1 for no limit.
  if (keys.Has("top_k")) suggested.top_k = std::max(0, keys.Size("top_k", {}, -1));
  if (keys.Has("do_sample")) {
    suggested.temperature = keys.Flag("do_sample", true) ? suggested.temperature.value_or(1) : 0;
  }
  NYBBLE_RETURN_IF_ERROR(keys.status());
  return suggested;
}

}  // namespace

absl::StatusOr<SuggestedSampling> SuggestedSampling::Read(const ModelFile& file) {
  if (file.container() == "GGUF") {
    return ReadSuggestions(Keys(file.metadata(), "general.sampling."), "temp", "penalty_repeat");
  }
  constexpr std::string_view kName = "generation_config.json";
  const std::string path = std::filesystem::path(FolderOf(file)) / kName;
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return SuggestedSampling();
  NYBBLE_ASSIGN_OR_RETURN(const Metadata json, ReadJsonMetadata(path));
  return WithContext(kName, ReadSuggestions(Keys(json, ""), "temperature", "repetition_penalty"));
}

Sampling SuggestedSampling::Over(Sampling otherwise) const {
  otherwise.temperature = temperature.value_or(otherwise.temperature);
  otherwise.top_k = top_k.value_or(otherwise.top_k);
  otherwise.top_p = top_p.value_or(otherwise.top_p);
  otherwise.min_p = min_p.value_or(otherwise.min_p);
  otherwise.repeat_penalty = repeat_penalty.value_or(otherwise.repeat_penalty);
  return otherwise;
}

}  // namespace nybble::models
