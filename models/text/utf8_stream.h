#ifndef NYBBLE_MODELS_TEXT_UTF8_STREAM_H_
#define NYBBLE_MODELS_TEXT_UTF8_STREAM_H_

#include <string>
#include <string_view>

namespace nybble::models {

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

#endif  // NYBBLE_MODELS_TEXT_UTF8_STREAM_H_
