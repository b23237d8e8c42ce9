#ifndef NYBBLE_MODELS_TEXT_TOKENIZER_H_
#define NYBBLE_MODELS_TEXT_TOKENIZER_H_

#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/text/encoding.h"
#include "models/text/normalizer.h"
#include "models/text/pipeline.h"
#include "models/text/vocabulary.h"
#include "nybble/metadata.h"
#include "nybble/token.h"

namespace nybble::models {

struct EncodeOptions {
  bool add_ends = true;  // BOS and EOS, if the model takes them.
  Specials specials = Specials::kMarkup;
  // Only this many of the first tokens are wanted, and the rest of the text is left alone.
  std::size_t most_tokens = std::numeric_limits<std::size_t>::max();
};

// Turns text into tokens and back, as a GGUF file's metadata or a tokenizer.json describes.
class Tokenizer {
 public:
  // `splitting_rule` replaces the file's tokenizer.ggml.pre. FailedPrecondition if the tokenizer
  // needs one, and there is neither.
  static absl::StatusOr<Tokenizer> Read(const Metadata& metadata,
                                        std::string_view splitting_rule = {});
  // The same for what `TokenizerFiles` has read.
  static absl::StatusOr<Tokenizer> Read(const Metadata& metadata, const Pipeline& pipeline);

  // The text need not be valid UTF-8.
  absl::StatusOr<std::vector<Token>> Encode(std::string_view text,
                                            const EncodeOptions& options = {}) const;
  // Encodes the pieces as one text, in which only a template's can spell a special token. BOS is
  // not doubled where that spells it, and it stands for an empty text.
  absl::StatusOr<std::vector<Token>> EncodePrompt(
      std::span<const TextPiece> pieces,
      std::size_t most_tokens = std::numeric_limits<std::size_t>::max(),
      bool add_ends = true) const;
  // The token's bytes, which may end inside a character. A control token has none, unless it parts
  // the messages of a reply. Nor does an id past the vocabulary, since models pad theirs.
  std::string Decode(Token token) const;

  Token size() const { return vocabulary_->size(); }
  std::optional<Token> bos() const { return bos_; }
  bool adds_bos() const { return adds_bos_; }
  // Whether the token ends a text or a turn.
  bool IsEnd(Token token) const;
  std::optional<Token> eos() const { return eos_; }
  // Empty for an id past the vocabulary.
  std::string Spelling(Token token) const;
  // Whether only a template's text can spell it.
  bool IsSpecial(Token token) const;
  // The usual one has no name. Empty if there is none.
  std::string_view chat_template(std::string_view name = {}) const;

 private:
  // `match` gives the special token that the rest of the text starts with, and is called in order.
  absl::StatusOr<std::vector<Token>> EncodeAround(
      std::string_view text, const EncodeOptions& options,
      absl::FunctionRef<std::optional<Token>(std::string_view rest)> match) const;
  absl::Status ReadVocabulary(const Metadata& metadata);
  absl::Status ReadSpecialTokens(const Metadata& metadata);
  absl::Status ReadEnds(const Metadata& metadata);
  std::optional<Token> FindSpecial(std::string_view spelling) const;

  std::unique_ptr<const Vocabulary> vocabulary_;  // On the heap, because `encoding_` borrows it.
  std::unique_ptr<const Encoding> encoding_;
  Normalizer normalizer_ = Normalizer({});
  std::optional<Token> bos_;
  std::optional<Token> eos_;
  std::map<std::string, std::string, std::less<>> chat_templates_;
  std::vector<Token> ends_;
  std::vector<Token> shown_;  // Control tokens that decode to their spelling.
  bool adds_bos_ = false;
  bool adds_eos_ = false;
  // Tokens that drop the white space on that side.
  absl::flat_hash_set<Token> strip_before_;
  absl::flat_hash_set<Token> strip_after_;
  bool decodes_added_ = false;  // Added tokens spell a space as the encoding does.
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_TOKENIZER_H_
