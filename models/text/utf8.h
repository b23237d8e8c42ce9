#ifndef NYBBLE_MODELS_TEXT_UTF8_H_
#define NYBBLE_MODELS_TEXT_UTF8_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace nybble::models {

// The first character of some text, or else the longest start of one, or else one stray byte.
struct Character {
  enum class Kind { kWhole, kCutShort, kInvalid };  // The end of the text cuts a character short.

  Kind kind = Kind::kWhole;
  std::size_t bytes = 1;
};
// `text` is not empty.
Character FirstCharacter(std::string_view text);

// Makes valid UTF-8 of bytes that come in pieces, since a token may end inside a character. What
// can be no character becomes U+FFFD.
class Utf8Stream {
 public:
  // Returns the characters that `bytes` complete.
  std::string Push(std::string_view bytes);
  // Returns what stands for an unfinished character, if there is one.
  std::string Finish();

 private:
  std::string unfinished_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_UTF8_H_
