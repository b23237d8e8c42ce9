#include "models/text/utf8.h"

#include <cstdint>
#include <utility>

namespace nybble::models {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

}  // namespace

Character FirstCharacter(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text.front());
  if (lead < 0x80) return {};
  if (lead < 0xC2 || lead > 0xF4) return {Character::Kind::kInvalid};
  const std::size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (std::size_t i = 1; i < length; ++i) {
    if (i == text.size()) return {Character::Kind::kCutShort, i};
    const auto next = static_cast<std::uint8_t>(text[i]);
    if (next < lowest || next > highest) return {Character::Kind::kInvalid, i};
    lowest = 0x80;
    highest = 0xBF;
  }
  return {Character::Kind::kWhole, length};
}

std::string Utf8Stream::Push(std::string_view bytes) {
  const std::string joined = std::exchange(unfinished_, {}).append(bytes);
  std::string text;
  for (std::string_view rest = joined; !rest.empty();) {
    const Character character = FirstCharacter(rest);
    if (character.kind == Character::Kind::kCutShort) {
      unfinished_ = rest;
    } else {
      text += character.kind == Character::Kind::kWhole ? rest.substr(0, character.bytes)
                                                        : kReplacement;
    }
    rest.remove_prefix(character.bytes);
  }
  return text;
}

std::string Utf8Stream::Finish() {
  return std::string(std::exchange(unfinished_, {}).empty() ? "" : kReplacement);
}

}  // namespace nybble::models
