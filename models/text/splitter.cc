#include "models/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "base/utf8.h"
#include "models/text/pattern_syntax.h"
#include "models/text/splitting_rules.h"

namespace nybble::models {
namespace {

std::string ErrorText(int error) {
  std::array<PCRE2_UCHAR, 256> text = {};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

template <typename T>
using Owner = std::unique_ptr<T, void (*)(T*)>;

}  // namespace

class Splitter::Pattern {
 public:
  absl::Status Compile(const SplittingPattern& pattern) {
    NYBBLE_ASSIGN_OR_RETURN(const std::string exact, ForPcre2(pattern.text));
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(exact.data()), exact.size(),
                              PCRE2_UTF | PCRE2_MULTILINE, &error, &offset, nullptr));
    if (code_ == nullptr) return Unimplemented("PCRE2 refuses a pattern: %s", ErrorText(error));
    std::uint32_t matches_empty = 0;
    pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty != 0) {
      return Unimplemented("the splitting pattern %s can match empty text", Quoted(pattern.text));
    }
    drops_rest_ = pattern.drops_rest;
    return absl::OkStatus();
  }

  bool drops_rest() const { return drops_rest_; }

  // The first match from `start` on in `text`, which is valid UTF-8. If there is none, it is empty
  // and at the end.
  absl::StatusOr<std::string_view> Find(std::string_view text, std::size_t start,
                                        pcre2_match_data* match,
                                        pcre2_match_context* limits) const {
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match, limits);
    if (result == PCRE2_ERROR_NOMATCH) return text.substr(text.size());
    if (result < 0) return ResourceExhausted("cannot split the text: %s", ErrorText(result));
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match);
    return text.substr(ends[0], ends[1] - ends[0]);
  }

 private:
  Owner<pcre2_code> code_ = {nullptr, pcre2_code_free};
  bool drops_rest_ = false;
};

class Splitter::Cutter {
 public:
  Cutter(const Splitter& splitter, Visitor visit) : patterns_(splitter.patterns_), visit_(visit) {}

  // Real patterns take linear time. This stops one from a file that would take far more.
  absl::Status LimitSteps(std::size_t bytes) {
    if (match_ == nullptr || limits_ == nullptr) return ResourceExhausted("out of host memory");
    const std::size_t steps = 10'000 + 64 * bytes;
    pcre2_set_match_limit(limits_.get(),
                          std::min<std::size_t>(steps, std::numeric_limits<std::uint32_t>::max()));
    return absl::OkStatus();
  }

  bool wants_more() const { return wants_more_; }

  // Hands the matches of pattern `index`, and what lies between them, to the next.
  absl::Status Cut(std::string_view text, std::size_t index) {
    if (index == patterns_.size()) {
      if (wants_more_ && !text.empty()) wants_more_ = visit_(text);
      return absl::OkStatus();
    }
    const Pattern& pattern = *patterns_[index];
    for (std::size_t start = 0; wants_more_ && start < text.size();) {
      NYBBLE_ASSIGN_OR_RETURN(const auto found,
                              pattern.Find(text, start, match_.get(), limits_.get()));
      const std::size_t at = found.data() - text.data();
      if (!pattern.drops_rest()) {
        NYBBLE_RETURN_IF_ERROR(Cut(text.substr(start, at - start), index + 1));
      }
      NYBBLE_RETURN_IF_ERROR(Cut(found, index + 1));
      start = at + found.size();
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<std::shared_ptr<const Pattern>>& patterns_;
  Visitor visit_;
  bool wants_more_ = true;
  Owner<pcre2_match_data> match_ = {pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owner<pcre2_match_context> limits_ = {pcre2_match_context_create(nullptr),
                                        pcre2_match_context_free};
};

std::string Splitter::Names() {
  std::string names;
  for (const SplittingRule& rule : SplittingRules()) {
    names.append(names.empty() ? "" : ", ").append(rule.names.front());
  }
  return names;
}

absl::StatusOr<Splitter> Splitter::Create(std::string_view name) {
  for (const SplittingRule& rule : SplittingRules()) {
    if (std::ranges::find(rule.names, name) == rule.names.end()) continue;
    std::vector<SplittingPattern> patterns;
    patterns.reserve(rule.patterns.size());
    for (const std::string& text : rule.patterns) patterns.push_back({text});
    return Create(patterns, rule.is_like_llama3);
  }
  return Unimplemented("the tokenizer's splitting rule %s is not one of %s", Quoted(name), Names());
}

absl::StatusOr<Splitter> Splitter::Create(std::span<const SplittingPattern> patterns,
                                          bool is_like_llama3) {
  constexpr std::size_t kMostPatterns = 32;  // Each takes a level of recursion.
  if (patterns.size() > kMostPatterns) {
    return Unimplemented("%d splitting patterns pass the limit of %d", patterns.size(),
                         kMostPatterns);
  }
  Splitter splitter;
  splitter.is_like_llama3_ = is_like_llama3;
  for (const SplittingPattern& each : patterns) {
    auto pattern = std::make_shared<Pattern>();
    NYBBLE_RETURN_IF_ERROR(pattern->Compile(each));
    splitter.patterns_.push_back(std::move(pattern));
  }
  return splitter;
}

absl::Status Splitter::Split(std::string_view text, Visitor visit) const {
  Cutter cutter(*this, visit);
  NYBBLE_RETURN_IF_ERROR(cutter.LimitSteps(text.size()));
  while (cutter.wants_more() && !text.empty()) {
    std::size_t valid = 0;
    std::size_t stray = 0;
    while (valid < text.size() && stray == 0) {
      const Character character = FirstCharacter(text.substr(valid));
      (character.kind == Character::Kind::kWhole ? valid : stray) += character.bytes;
    }
    NYBBLE_RETURN_IF_ERROR(cutter.Cut(text.substr(0, valid), 0));
    NYBBLE_RETURN_IF_ERROR(cutter.Cut(text.substr(valid, stray), patterns_.size()));
    text.remove_prefix(valid + stray);
  }
  return absl::OkStatus();
}

}  // namespace nybble::models
