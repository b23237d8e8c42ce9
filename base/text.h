// Makes text from a file safe to show.

#ifndef NYBBLE_BASE_TEXT_H_
#define NYBBLE_BASE_TEXT_H_

#include <cstddef>
#include <string>
#include <string_view>

#include "base/utf8.h"

namespace nybble {

// The bytes of the first character of `text`, or zero unless that is valid UTF-8, is allowed in
// XML, and neither controls a terminal nor reorders a line.
inline std::size_t PrintableLength(std::string_view text) {
  const auto [kind, bytes, code] = FirstCharacter(text);
  const bool controls = code < 0x20 || (code >= 0x7F && code < 0xA0);
  const bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return controls || reorders || U_IS_UNICODE_NONCHAR(code) ? 0 : bytes;
}

// Writes every other byte as \xNN, and ends in "..." once `limit` bytes are written.
inline std::string Printable(std::string_view text, std::size_t limit = std::string::npos) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  while (!text.empty() && shown.size() < limit) {
    if (const std::size_t length = PrintableLength(text); length != 0) {
      shown += text.substr(0, length);
      text.remove_prefix(length);
    } else {
      shown += {'\\', 'x', kDigits[text.front() >> 4 & 15], kDigits[text.front() & 15]};
      text.remove_prefix(1);
    }
  }
  return text.empty() ? shown : shown + "...";
}

// A name as messages give it.
inline std::string Quoted(std::string_view name) { return '"' + Printable(name, 200) + '"'; }

}  // namespace nybble

#endif  // NYBBLE_BASE_TEXT_H_
