#include "models/text/normalizer.h"

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/unistr.h>

#include <cstdint>
#include <map>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "base/utf8.h"
#include "models/optional_key.h"

namespace nybble::models {
namespace {

// The same text, with each run of combining marks decomposed and in canonical order. ICU sorts them
// by insertion, which takes quadratic time.
std::string SortMarks(const icu::Normalizer2& nfd, std::string_view text) {
  std::string sorted;
  std::map<std::uint8_t, icu::UnicodeString> marks;  // Of this run, by combining class.
  const auto end_run = [&] {
    for (const auto& [combining_class, alike] : marks) alike.toUTF8String(sorted);
    marks.clear();
  };
  while (!text.empty()) {
    const Character character = FirstCharacter(text);
    if (character.code < 0 || nfd.hasBoundaryBefore(character.code)) {
      if (!marks.empty()) end_run();
      sorted += text.substr(0, character.bytes);
    } else {
      icu::UnicodeString parts;
      if (!nfd.getDecomposition(character.code, parts)) parts = character.code;
      for (std::int32_t i = 0; i < parts.length(); i = parts.moveIndex32(i, 1)) {
        const UChar32 mark = parts.char32At(i);
        marks[nfd.getCombiningClass(mark)].append(mark);
      }
    }
    text.remove_prefix(character.bytes);
  }
  end_run();
  return sorted;
}

// Returns ICU's verdict.
UErrorCode AppendComposed(std::string_view plain, std::string& text) {
  UErrorCode error = U_ZERO_ERROR;
  const icu::Normalizer2* nfd = icu::Normalizer2::getNFDInstance(error);
  const icu::Normalizer2* nfc = icu::Normalizer2::getNFCInstance(error);
  if (U_FAILURE(error)) return error;
  const std::string sorted = SortMarks(*nfd, plain);
  if (!std::in_range<std::int32_t>(sorted.size())) return U_INPUT_TOO_LONG_ERROR;
  icu::StringByteSink<std::string> sink(&text);
  nfc->normalizeUTF8(0, sorted, sink, nullptr, error);
  return error;
}

}  // namespace

absl::StatusOr<Normalizer> Normalizer::Read(const Metadata& metadata, bool adds_space) {
  for (const char* key :
       {"tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents",
        "tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.precompiled_charsmap",
        "tokenizer.ggml.suppress_tokens"}) {
    const auto entry = metadata.entries().find(key);
    if (entry != metadata.entries().end() && IsSwitchedOn(entry->second)) {
      return Unimplemented("it sets %s, which Nybble does not apply", key);
    }
  }
  NormalizerSteps steps;
  NYBBLE_ASSIGN_OR_RETURN(steps.composes,
                          OrElse(metadata.Boolean("tokenizer.ggml.normalizer.nfc"), false));

  constexpr const char* kSchemeKey = "tokenizer.ggml.metaspace.prepend_scheme";
  NYBBLE_ASSIGN_OR_RETURN(const std::string_view scheme,
                          OrElse(metadata.Text(kSchemeKey), "always"));
  // An encoding that has no space by default gets one from a scheme only where the text has none.
  const bool is_applied = !metadata.Has(kSchemeKey) || scheme == "never" ||
                          (adds_space && (scheme == "first" || scheme == "always"));
  if (!is_applied) {
    return Unimplemented("it sets %s to %s, which Nybble does not apply to this tokenizer",
                         kSchemeKey, Quoted(scheme));
  }
  NYBBLE_ASSIGN_OR_RETURN(adds_space,
                          OrElse(metadata.Boolean("tokenizer.ggml.add_space_prefix"), adds_space));
  steps.adds_first_space = adds_space && scheme != "never";
  steps.adds_later_spaces = adds_space && scheme == "always";
  return Normalizer(steps);
}

absl::StatusOr<std::string> Normalizer::Normalize(std::string_view plain, bool is_first) const {
  const bool is_spared =
      steps_.spares_spaced_text && (plain.starts_with(' ') || plain.starts_with("\u2581"));
  const bool adds_space = is_first ? steps_.adds_first_space : steps_.adds_later_spaces;
  std::string text = adds_space && !is_spared ? " " : "";
  if (!steps_.composes) return std::move(text.append(plain));
  const UErrorCode error = AppendComposed(plain, text);
  if (U_FAILURE(error)) return Unavailable("ICU cannot normalise the text: %s", u_errorName(error));
  return text;
}

}  // namespace nybble::models
