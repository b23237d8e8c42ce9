#ifndef NYBBLE_MODELS_TEXT_PATTERN_SYNTAX_H_
#define NYBBLE_MODELS_TEXT_PATTERN_SYNTAX_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace nybble::models {

// Spells a pattern of the tokenizers package, which is in Oniguruma's syntax, so that PCRE2 matches
// the same texts. Unimplemented for the syntax that the two read differently.
absl::StatusOr<std::string> ForPcre2(std::string_view pattern);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_PATTERN_SYNTAX_H_
