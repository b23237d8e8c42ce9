// Byte-level BPE: text is split into pieces, whose bytes are joined by a ranked list of merges.

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "base/utf8.h"
#include "models/optional_key.h"
#include "models/text/encoding.h"
#include "models/text/merging.h"
#include "models/text/ranked_merges.h"
#include "models/text/splitter.h"

namespace nybble::models {
namespace {

class BytePairs final : public Encoding {
 public:
  BytePairs(const Vocabulary& vocabulary, Splitter splitter, RankedMerges merges)
      : vocabulary_(vocabulary), splitter_(std::move(splitter)), merges_(std::move(merges)) {
    // A byte is spelled as its character in Latin-1 if that is visible, and else from U+0100 on.
    int next_stand_in = 0x100;
    for (int byte = 0; byte < std::ssize(spellings_); ++byte) {
      const bool visible = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
      const int code = visible ? byte : next_stand_in++;
      std::string& spelling = spellings_[byte];
      if (code >= 0x80) spelling += static_cast<char>(0xC0 | code >> 6);
      spelling += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
      bytes_[spelling] = static_cast<char>(byte);
      byte_tokens_[byte] = vocabulary.Find(spelling);
    }
  }

  // A byte that the vocabulary lacks becomes `unknown`, or is gone before anything is merged.
  void ReplaceMissingBytes(std::optional<Token> unknown) {
    for (std::optional<Token>& token : byte_tokens_) token = token ? token : unknown;
    merges_across_missing_ = true;
  }

  Defaults defaults() const override { return {.add_bos = splitter_.is_like_llama3()}; }

  absl::Status Encode(std::string_view text, std::size_t enough,
                      std::vector<Token>& tokens) const override {
    absl::Status status;
    NYBBLE_RETURN_IF_ERROR(splitter_.Split(text, [&](std::string_view piece) {
      status = CheckWordLength(piece.size());
      if (status.ok()) EncodePiece(piece, tokens);
      return status.ok() && tokens.size() < enough;
    }));
    return status;
  }

  std::string Decode(std::string_view spelling) const override {
    std::string text;
    for (std::string_view rest = spelling; !rest.empty();) {
      const std::string character(rest.substr(0, FirstCharacter(rest).bytes));
      const auto byte = bytes_.find(character);
      // Command R spells its emoji as themselves.
      if (byte == bytes_.end()) return std::string(spelling);
      text += byte->second;
      rest.remove_prefix(character.size());
    }
    return text;
  }

 private:
  void EncodePiece(std::string_view piece, std::vector<Token>& tokens) const {
    if (splitter_.is_like_llama3()) {
      std::string spelling;
      for (const char byte : piece) spelling += spellings_[static_cast<std::uint8_t>(byte)];
      if (const auto whole = vocabulary_.Find(spelling)) return tokens.push_back(*whole);
    }
    std::vector<Symbol> symbols;
    symbols.reserve(piece.size());
    for (const char& byte : piece) {
      const std::optional<Token> token = byte_tokens_[static_cast<std::uint8_t>(byte)];
      if (token || !merges_across_missing_) symbols.push_back({{&byte, 1}, token});
    }
    MergeSymbols(merges_, symbols);
    // Some vocabularies lack a few control characters, and their models were trained without them.
    for (const Symbol& symbol : symbols) {
      if (symbol.token) tokens.push_back(*symbol.token);
    }
  }

  const Vocabulary& vocabulary_;
  Splitter splitter_;
  RankedMerges merges_;
  std::array<std::string, 256> spellings_;
  std::array<std::optional<Token>, 256> byte_tokens_;
  absl::flat_hash_map<std::string, char> bytes_;  // The inverse of `spellings_`.
  bool merges_across_missing_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Encoding>> ReadBytePairs(const Metadata& metadata,
                                                        const Vocabulary& vocabulary,
                                                        std::string_view rule) {
  if (rule.empty()) {
    NYBBLE_ASSIGN_OR_RETURN(rule, OrElse(metadata.Text("tokenizer.ggml.pre"), ""));
  }
  if (rule.empty()) {
    return FailedPrecondition(
        "it has no tokenizer.ggml.pre to say how text is split; choose a splitting rule from %s",
        Splitter::Names());
  }
  NYBBLE_ASSIGN_OR_RETURN(Splitter splitter, Splitter::Create(rule));
  NYBBLE_ASSIGN_OR_RETURN(RankedMerges merges, RankedMerges::Read(metadata, vocabulary));
  return std::make_unique<BytePairs>(vocabulary, std::move(splitter), std::move(merges));
}

absl::StatusOr<std::unique_ptr<Encoding>> ReadJsonBytePairs(const Metadata& metadata,
                                                            const Vocabulary& vocabulary,
                                                            Splitter splitter) {
  NYBBLE_ASSIGN_OR_RETURN(RankedMerges merges, RankedMerges::Read(metadata, vocabulary));
  auto encoding = std::make_unique<BytePairs>(vocabulary, std::move(splitter), std::move(merges));
  encoding->ReplaceMissingBytes(vocabulary.FindUnknown());
  return encoding;
}

}  // namespace nybble::models
