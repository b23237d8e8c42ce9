#ifndef NYBBLE_MODELS_TEXT_TOKENIZER_H_
#define NYBBLE_MODELS_TEXT_TOKENIZER_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/metadata.h"
#include "models/text/encoding.h"
#include "models/text/token.h"
#include "models/text/vocabulary.h"

namespace nybble::models {

struct EncodeOptions {
  bool add_ends = true;         // BOS and EOS, if the model takes them.
  bool parse_controls = false;  // "<|im_start|>" and its like are tokens, and not text.
};

// Turns text into tokens and back, as a GGUF file's metadata describes.
class Tokenizer {
 public:
  static absl::StatusOr<Tokenizer> Read(const Metadata& metadata);

  // The text need not be valid UTF-8.
  absl::StatusOr<std::vector<Token>> Encode(std::string_view text,
                                            const EncodeOptions& options = {}) const;
  // The token's bytes, which may end inside a character. A control token has none, and nor does an
  // id past the vocabulary, since models pad theirs.
  std::string Decode(Token token) const;

  Token size() const { return vocabulary_->size(); }
  std::optional<Token> bos() const { return bos_; }
  bool adds_bos() const { return adds_bos_; }
  // Whether the token ends a text or a turn.
  bool IsEnd(Token token) const;

 private:
  absl::Status ReadSpecialTokens(const Metadata& metadata);

  std::unique_ptr<const Vocabulary> vocabulary_;  // On the heap, because `encoding_` borrows it.
  std::unique_ptr<const Encoding> encoding_;
  std::optional<Token> bos_;
  std::optional<Token> eos_;
  std::vector<Token> ends_;
  bool adds_bos_ = false;
  bool adds_eos_ = false;
  bool adds_space_ = false;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_TOKENIZER_H_
