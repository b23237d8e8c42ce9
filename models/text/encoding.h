// The ways in which vocabularies spell plain text.

#ifndef NYBBLE_MODELS_TEXT_ENCODING_H_
#define NYBBLE_MODELS_TEXT_ENCODING_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/text/splitter.h"
#include "models/text/vocabulary.h"
#include "nybble/metadata.h"
#include "nybble/token.h"

namespace nybble::models {

class Encoding {
 public:
  // What holds where the file does not say.
  struct Defaults {
    bool add_bos = false;
    bool add_space = false;
    std::optional<Token> bos = {};
    std::optional<Token> eos = {};
  };

  virtual ~Encoding() = default;

  virtual Defaults defaults() const = 0;
  // Appends the tokens of text that has no special token in it. It may stop at the end of any word
  // once there are `enough`.
  virtual absl::Status Encode(std::string_view text, std::size_t enough,
                              std::vector<Token>& tokens) const = 0;
  // The bytes that a normal token's spelling stands for.
  virtual std::string Decode(std::string_view spelling) const = 0;
};

// These borrow the vocabulary. GGUF calls them "llama", "gemma4" and "gpt2".
absl::StatusOr<std::unique_ptr<Encoding>> ReadSentencePiece(const Metadata& metadata,
                                                            const Vocabulary& vocabulary);
absl::StatusOr<std::unique_ptr<Encoding>> ReadRankedPieces(const Metadata& metadata,
                                                           const Vocabulary& vocabulary);
absl::StatusOr<std::unique_ptr<Encoding>> ReadBytePairs(const Metadata& metadata,
                                                        const Vocabulary& vocabulary,
                                                        std::string_view splitting_rule);
// The last two as the tokenizers package has them, for a tokenizer.json.
absl::StatusOr<std::unique_ptr<Encoding>> ReadJsonPieces(const Metadata& metadata,
                                                         const Vocabulary& vocabulary);
absl::StatusOr<std::unique_ptr<Encoding>> ReadJsonBytePairs(const Metadata& metadata,
                                                            const Vocabulary& vocabulary,
                                                            Splitter splitter);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_ENCODING_H_
