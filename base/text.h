// Makes text from a file safe to show.

#ifndef NYBBLE_BASE_TEXT_H_
#define NYBBLE_BASE_TEXT_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace nybble {

// The bytes of the first character of `text`, or zero unless that is valid UTF-8 and neither
// controls a terminal nor reorders a line.
constexpr std::size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  const std::size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC0 || lead > 0xF4 || text.size() < length) return 0;
  std::uint32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  const std::uint32_t lowest = length == 2 ? 0xA0 : length == 3 ? 0x800 : 0x10000;
  const bool invalid = code < lowest || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000);
  const bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return invalid || reorders ? 0 : length;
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
