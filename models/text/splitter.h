#ifndef NYBBLE_MODELS_TEXT_SPLITTER_H_
#define NYBBLE_MODELS_TEXT_SPLITTER_H_

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace nybble::models {

struct SplittingPattern {
  std::string text = {};    // As `ForPcre2` takes it.
  bool drops_rest = false;  // What lies between its matches is left out.
};

// Cuts text into the pieces that byte-level BPE merges within. A GGUF file only names its rule.
class Splitter {
 public:
  // `name` is a value of tokenizer.ggml.pre.
  static absl::StatusOr<Splitter> Create(std::string_view name);
  // Each cuts the pieces of the one before it, at both ends of every match.
  static absl::StatusOr<Splitter> Create(std::span<const SplittingPattern> patterns,
                                         bool is_like_llama3);

  // One for each rule, with commas between them.
  static std::string Names();

  // Is handed each piece in turn. Returning false ends the splitting.
  using Visitor = absl::FunctionRef<bool(std::string_view piece)>;
  // A named rule's pieces add up to the text. Bytes that are not UTF-8 are pieces of their own.
  absl::Status Split(std::string_view text, Visitor visit) const;

  // Whether a piece that is a token is taken whole, and a text starts with BOS unless the file says
  // otherwise. The two go together in the families that have them.
  bool is_like_llama3() const { return is_like_llama3_; }

 private:
  class Pattern;
  class Cutter;

  std::vector<std::shared_ptr<const Pattern>> patterns_;  // Each cuts the pieces of the last.
  bool is_like_llama3_ = false;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_SPLITTER_H_
