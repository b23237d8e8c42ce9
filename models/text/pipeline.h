#ifndef NYBBLE_MODELS_TEXT_PIPELINE_H_
#define NYBBLE_MODELS_TEXT_PIPELINE_H_

#include <vector>

#include "models/keys.h"
#include "models/text/normalizer.h"
#include "models/text/splitter.h"
#include "nybble/token.h"

namespace nybble::models {

// What the files of a folder say of a tokenizer, and GGUF has no keys for.
struct Pipeline {
  NormalizerSteps normalizer = {};
  bool is_byte_level = false;  // Otherwise it merges characters, with "▁" for a space.
  std::vector<SplittingPattern> patterns = {};
  bool takes_whole_pieces = false;  // A piece that is a token is not merged from its bytes.
  // Added tokens that take the white space on that side with them.
  std::vector<Token> strip_before = {};
  std::vector<Token> strip_after = {};
  std::vector<Token> ends = {};
};

// The steps that a tokenizer.json lists before and around its model. It leaves the tokens empty.
Pipeline ReadPipeline(Keys& json);

// A step of tokenizer.json, or those that it lists under `list` if it is a "Sequence".
std::vector<Keys> StepsOf(Keys step, const char* list);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_PIPELINE_H_
