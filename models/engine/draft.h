#ifndef NYBBLE_MODELS_ENGINE_DRAFT_H_
#define NYBBLE_MODELS_ENGINE_DRAFT_H_

#include <cstdint>
#include <span>
#include <vector>

#include "models/engine/reply.h"
#include "models/engine/scheduler.h"

namespace nybble::models {

// One request's part of a step that checks guesses.
//
// The step draws after each token just as it would with no guess, and keeps its draws up to the
// first that differs from the next guess. So the guesses decide only how many tokens it gives.
struct Draft {
  Chunk chunk;  // Of one token, with the pages for `room` more.
  Reply* reply;
  std::int64_t room = 0;
  std::vector<Token> tokens = {};  // The chunk's, and then the guesses.

  std::int64_t guesses() const { return std::ssize(tokens) - 1; }
  // The chunk that reads some of the tokens, and wants all their logits.
  Chunk ChunkOf(std::int64_t first, std::int64_t count) const {
    Chunk part = chunk;
    part.start += first;
    part.tokens = std::span(tokens).subspan(first, count);
    part.wanted = count;
    return part;
  }
  // The draw after the token of that index.
  absl::StatusOr<Draw> DrawAfter(std::int64_t index) const {
    return reply->DrawAfter(chunk.start + index, std::span(tokens).subspan(1, index));
  }
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_DRAFT_H_
