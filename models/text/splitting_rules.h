#ifndef NYBBLE_MODELS_TEXT_SPLITTING_RULES_H_
#define NYBBLE_MODELS_TEXT_SPLITTING_RULES_H_

#include <string>
#include <string_view>
#include <vector>

namespace nybble::models {

struct SplittingRule {
  std::vector<std::string_view> names;  // Values of tokenizer.ggml.pre.
  // As `ForPcre2` takes them. Each cuts the pieces that the one before it left, at both ends of
  // every match. None may match empty text, or take more than linear time.
  std::vector<std::string> patterns;
  bool is_like_llama3 = false;  // See Splitter::is_like_llama3.
};

std::vector<SplittingRule> SplittingRules();
// The one that a tokenizer.json means by "ByteLevel".
std::string Gpt2Pattern();

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_SPLITTING_RULES_H_
