#include "models/engine/step_shape.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/arithmetic.h"
#include "models/engine/options.h"

namespace nybble::models {
namespace {

// Up to here every batch size has a graph. Beyond it, sizes go up by a third or a half.
constexpr std::int64_t kExactSizes = 8;
// The number of guesses changes with every step, and a GPU takes 8 rows almost as quickly as 2.
constexpr std::int64_t kCheckedMultiple = 8;
// Attention launches work for the longest context that it may meet, so those of up to so many
// tokens have their own graphs.
constexpr std::array<std::int64_t, 2> kShortContexts = {512, 2048};

std::int64_t PaddedSize(std::int64_t size) {
  if (size <= kExactSizes) return size;
  const auto power = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(size)));
  return RoundUp(size, power / 2);
}

}  // namespace

StepShape StepShape::Of(std::span<const Chunk> chunks) {
  StepShape shape = {.sequences = std::ssize(chunks)};
  for (const Chunk& chunk : chunks) {
    shape.tokens += std::ssize(chunk.tokens);
    shape.longest = std::max(shape.longest, std::ssize(chunk.tokens));
    shape.draws += chunk.wanted;
    shape.pages = std::max(shape.pages, CeilDiv(chunk.end(), kPageTokens));
  }
  return shape;
}

StepShape StepShape::ForGraph(const EngineOptions& options, bool may_pad) const {
  const std::int64_t most_tokens = MostDecodedTokens(options);
  if (longest > options.draft_tokens + 1 || draws != tokens || tokens > most_tokens) return *this;
  StepShape padded = {.sequences = std::min(PaddedSize(sequences), options.sequences),
                      .has_graph = true};
  padded.tokens =
      longest == 1 ? padded.sequences : std::min(RoundUp(tokens, kCheckedMultiple), most_tokens);
  padded.longest = longest == 1 ? 1 : std::min(options.draft_tokens + 1, padded.tokens);
  if (padded.tokens != tokens && !may_pad) return *this;
  padded.draws = padded.tokens;
  std::int64_t context = options.context;
  for (const std::int64_t each : kShortContexts) {
    if (pages * kPageTokens <= each) context = std::min(context, each);
  }
  padded.pages = CeilDiv(context, kPageTokens);
  return padded;
}

}  // namespace nybble::models
