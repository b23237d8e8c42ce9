#include "models/text/utf8_stream.h"

#include <utility>

#include "base/utf8.h"

namespace nybble::models {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

}  // namespace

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
