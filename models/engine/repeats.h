#ifndef NYBBLE_MODELS_ENGINE_REPEATS_H_
#define NYBBLE_MODELS_ENGINE_REPEATS_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "nybble/token.h"

namespace nybble::models {

// Guesses how a text goes on, from the earlier place that ends most as it does now. Each call takes
// a bounded time, however long the text is.
class Repeats {
 public:
  std::int64_t size() const { return std::ssize(text_); }
  void Add(Token token);

  // At most `most` tokens, and no more than the two places share, since a short match is often
  // chance. None if they share fewer than two.
  std::vector<Token> Guess(std::int64_t most);

 private:
  // How many tokens before `end` are as the text's last.
  std::int64_t SharedBefore(std::int64_t end) const;

  std::vector<Token> text_;
  // A place is a number of tokens. For each pair, the latest place that it ends.
  absl::flat_hash_map<std::pair<Token, Token>, std::int32_t> latest_;
  // For each token, the previous place with the pair that it ends, or zero.
  std::vector<std::int32_t> earlier_;
  std::int64_t distance_ = 0;  // From the text's end back to the last guess's place.
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_REPEATS_H_
