// What a token's spelling says of it. Converters often give a control token another type, and name
// only one of the tokens that a model ends with.

#ifndef NYBBLE_MODELS_TEXT_SPECIAL_SPELLINGS_H_
#define NYBBLE_MODELS_TEXT_SPECIAL_SPELLINGS_H_

#include <algorithm>
#include <string_view>

namespace nybble::models {

// "<tool_call>" and "[INST]", but not a run of spaces.
constexpr bool IsBracketed(std::string_view spelling) {
  if (spelling.starts_with("▁")) spelling.remove_prefix(std::string_view("▁").size());
  return spelling.size() > 2 && ((spelling.front() == '<' && spelling.back() == '>') ||
                                 (spelling.front() == '[' && spelling.back() == ']'));
}

// No vocabulary has learnt such a token from text, whatever type the file gives it.
constexpr bool IsSurelyControl(std::string_view spelling) {
  constexpr std::string_view kOthers[] = {"<start_of_turn>",
                                          "<end_of_turn>",
                                          "<end_of_utterance>",
                                          "<turn|>",
                                          "<|tool_response>",
                                          "<eos>",
                                          "<EOT>",
                                          "▁<EOT>"};
  const bool has_bars = (spelling.starts_with("<|") && spelling.ends_with("|>")) ||
                        (spelling.starts_with("<｜") && spelling.ends_with("｜>"));
  // "<|>" and its like are operators in some programming languages.
  const auto is_letter = [](char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; };
  return (has_bars && std::ranges::any_of(spelling, is_letter)) ||
         std::ranges::count(kOthers, spelling) != 0;
}

// These end a text, a turn, an infill or a file, if they are special. Qwen2 has an ordinary "</s>".
inline constexpr std::string_view kEndSpellings[] = {"</s>",
                                                     "<eos>",
                                                     "[EOS]",
                                                     "<|endoftext|>",
                                                     "<|end_of_text|>",
                                                     "<｜end▁of▁sentence｜>",
                                                     "<|im_end|>",
                                                     "<|eot_id|>",
                                                     "<|eom_id|>",
                                                     "<|eot|>",
                                                     "<|end|>",
                                                     "<end_of_turn>",
                                                     "<turn|>",
                                                     "<|tool_response>",
                                                     "<end_of_utterance>",
                                                     "<|return|>",
                                                     "<|call|>",
                                                     "<EOT>",
                                                     "▁<EOT>",
                                                     "[EOT]",
                                                     "<|fim_pad|>",
                                                     "<fim_pad>",
                                                     "<fim-pad>",
                                                     "<|fim_repo|>",
                                                     "<fim-repo>",
                                                     "<|repo_name|>",
                                                     "<reponame>",
                                                     "<|file_sep|>"};

// These frame the messages of a gpt-oss reply. Unless they are shown, its reasoning runs into its
// answer.
inline constexpr std::string_view kFrameSpellings[] = {"<|start|>", "<|channel|>", "<|constrain|>",
                                                       "<|message|>", "<|end|>"};

// Gemma 4's tokenizer.json calls these special. They part its reasoning and its calls from its
// answer, so they are shown, as they are from a GGUF file.
inline constexpr std::string_view kShownSpellings[] = {
    "<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
    "<|tool_response>", "<tool_response|>", "<|\"|>"};

// Phi-3 drops the white space after every special token but these.
inline constexpr std::string_view kSpaceKeepingSpellings[] = {"<unk>", "<s>", "<|endoftext|>"};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_SPECIAL_SPELLINGS_H_
