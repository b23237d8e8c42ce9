#ifndef NYBBLE_TOKEN_H_
#define NYBBLE_TOKEN_H_

#include <cstdint>
#include <string>

namespace nybble {

// An index into a model's vocabulary.
using Token = std::int32_t;

// A part of a prompt. Only a template's text can spell special tokens, such as <|im_end|>, so a
// user's text cannot end a turn.
struct TextPiece {
  std::string text = {};
  bool is_template = false;
};

// What a grammar or a chat template needs to know of a token.
struct TokenInfo {
  std::string spelling = {};  // As the file has it.
  std::string bytes = {};     // What it adds to an output's text, which may be part of a character.
  bool is_special = false;    // Only a template's text can spell it.
  bool is_end = false;        // It ends a text or a turn.
};

}  // namespace nybble

#endif  // NYBBLE_TOKEN_H_
