#include "models/text/pattern_syntax.h"

#include <cstddef>
#include <optional>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/text.h"

namespace nybble::models {
namespace {

// `escape` starts with its backslash.
std::optional<std::string> EscapeForPcre2(std::string_view escape, bool is_in_class) {
  // PCRE2's \s also takes U+180E, which Unicode no longer counts as white space.
  const std::string spaces = R"(\t-\r\x85\p{Z})";
  const char letter = escape.size() > 1 ? escape[1] : '0';
  if (letter == 's') return is_in_class ? spaces : "[" + spaces + "]";
  if (letter == 'S' && !is_in_class) return "[^" + spaces + "]";
  if (letter == 'd') return R"(\p{Nd})";
  const bool is_alike = !absl::ascii_isalnum(letter) ||
                        std::string_view("AfnPprtxz").find(letter) != std::string_view::npos;
  return is_alike ? std::optional(std::string(escape)) : std::nullopt;
}

}  // namespace

absl::StatusOr<std::string> ForPcre2(std::string_view pattern) {
  std::string spelled;
  bool is_in_class = false;
  while (!pattern.empty()) {
    std::size_t length = 1;
    std::optional<std::string> next = std::string(1, pattern.front());
    if (pattern.front() == '\\') {
      const bool has_braces = pattern.starts_with(R"(\p{)") || pattern.starts_with(R"(\P{)") ||
                              pattern.starts_with(R"(\x{)");
      length = has_braces ? std::min(pattern.find('}'), pattern.size() - 1) + 1 : 2;
      next = EscapeForPcre2(pattern.substr(0, length), is_in_class);
    } else if (is_in_class) {
      if (pattern.starts_with('[') || pattern.starts_with("&&")) next.reset();
      is_in_class = pattern.front() != ']';
    } else {
      for (const std::string_view unlike : {"}+", "{,", "(*", "(?m", "[]", "[^]"}) {
        if (pattern.starts_with(unlike)) next.reset();
      }
      is_in_class = pattern.front() == '[';
    }
    if (!next) {
      return Unimplemented("Nybble does not read a splitting pattern with %s",
                           Quoted(pattern.substr(0, 3)));
    }
    spelled += *next;
    pattern.remove_prefix(length);
  }
  return spelled;
}

}  // namespace nybble::models
