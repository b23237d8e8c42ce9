// The one place that decodes UTF-8. It needs only ICU's headers.

#ifndef NYBBLE_BASE_UTF8_H_
#define NYBBLE_BASE_UTF8_H_

#include <unicode/utf8.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace nybble {

// The first character of some text, or else the longest start of one, or else one stray byte.
struct Character {
  enum class Kind { kWhole, kCutShort, kInvalid };  // The end of the text cuts a character short.

  Kind kind;
  std::size_t bytes;
  UChar32 code;  // Negative unless it is whole.
};

// `text` is not empty.
inline Character FirstCharacter(std::string_view text) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(text.data());
  const auto length = static_cast<std::int32_t>(std::min<std::size_t>(text.size(), U8_MAX_LENGTH));
  std::int32_t taken = 0;
  UChar32 code = 0;
  U8_NEXT(bytes, taken, length, code);  // NOLINT(bugprone-inc-dec-in-conditions): ICU's macro.
  using enum Character::Kind;
  const bool is_cut_short = U8_IS_LEAD(bytes[0]) && taken == std::ssize(text);
  return {code >= 0      ? kWhole
          : is_cut_short ? kCutShort
                         : kInvalid,
          static_cast<std::size_t>(taken), code};
}

}  // namespace nybble

#endif  // NYBBLE_BASE_UTF8_H_
