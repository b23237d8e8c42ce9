#include "models/text/splitting_rules.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace nybble::models {
namespace {

// DeepSeek LLM lists its letters. They are most of those that have a case, but no Unicode property
// gives exactly these.
constexpr const char* kDeepSeekLetter =
    R"([A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293})"
    R"(\x{295}-\x{2AF}\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A})"
    R"(\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556})"
    R"(\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF})"
    R"(\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D})"
    R"(\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D})"
    R"(\x{1F5F}-\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4})"
    R"(\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4})"
    R"(\x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126})"
    R"(\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149})"
    R"(\x{214E}\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3})"
    R"(\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E})"
    R"(\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A})"
    R"(\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2})"
    R"(\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}])";

// The first alternative that matches wins.
std::string AnyOf(const std::vector<std::string>& alternatives) {
  return absl::StrJoin(alternatives, "|");
}

constexpr const char* kSymbols = R"( ?[^\s\p{L}\p{N}]+)";
// A run of white space leaves its last character to the word after it.
constexpr const char* kSpaces = R"(\s+(?!\S)|\s+)";
constexpr const char* kContraction = "'(?:[stmd]|re|ve|ll)";

}  // namespace

std::string Gpt2Pattern() {
  return AnyOf({kContraction, R"( ?\p{L}+)", R"( ?\p{N}+)", kSymbols, kSpaces});
}

std::vector<SplittingRule> SplittingRules() {
  const std::string digit = R"(\p{N})";
  const std::string digits = R"(\p{N}+)";
  const std::string few_digits = R"(\p{N}{1,3})";
  const std::string three_ascii_digits = "[0-9]{3}";
  const std::string line_end = R"([\r\n])";
  const std::string lines_or_spaces = AnyOf({R"(\s*[\r\n]+)", kSpaces});
  const std::string any_case_contraction = absl::StrCat("(?i:", kContraction, ")");

  const std::string gpt2 = Gpt2Pattern();

  // In later rules a word takes one space or symbol from before it.
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const auto gpt4 = [&](const std::string& letter, const std::string& number) {
    return AnyOf({any_case_contraction, absl::StrCat(lead, "[", letter, "]+"), number,
                  absl::StrCat(R"( ?[^\s\p{N})", letter, R"(]+[\r\n]*)"), lines_or_spaces});
  };
  const std::string llama3 = gpt4(R"(\p{L})", few_digits);

  // These words also end where lower case turns to upper. Letters without case count as both.
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const auto cased = [&](const std::string& suffix, const std::string& number) {
    return AnyOf({absl::StrCat(lead, upper, "*", lower, "+", suffix),
                  absl::StrCat(lead, upper, "+", lower, "*", suffix), number,
                  absl::StrCat(kSymbols, R"([\r\n/]*)"), lines_or_spaces});
  };

  // From the Samaritan script to most of the Han characters, and Hangul.
  const std::string asian = R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)";
  const std::vector<std::string> deepseek_llm = {
      line_end,
      absl::StrCat(R"(\s?)", kDeepSeekLetter, "+"),
      R"(\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+)",
      R"((?<!\s)\s+\z)",  // Looking behind saves a try from every space of a long run.
      asian,
      digits};

  return {
      {{"llama-bpe", "llama3", "llama-v3", "falcon3"}, {llama3}, true},
      {{"smaug-bpe", "dbrx"}, {llama3}},
      {{"qwen2", "deepseek-r1-qwen"}, {gpt4(R"(\p{L})", digit)}},
      {{"qwen35"}, {gpt4(R"(\p{L}\p{M})", digit)}},
      {{"tekken", "pixtral"}, {cased("", digit)}, true},
      {{"gpt-4o"}, {cased(any_case_contraction + "?", few_digits)}},
      {{"gpt-2", "mpt", "olmo"}, {gpt2}},
      {{"smollm", "starcoder", "refact", "command-r"}, {digit, gpt2}},
      {{"deepseek-coder"}, {line_end, R"(\s?\p{L}+)", R"(\s?\p{P}+)", asian, digit}},
      {{"deepseek-llm"}, deepseek_llm},
      {{"falcon"}, {R"([\p{P}$+<=>^~|`]+)", gpt2, three_ascii_digits}},
      {{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2, digits, three_ascii_digits}},
  };
}

}  // namespace nybble::models
