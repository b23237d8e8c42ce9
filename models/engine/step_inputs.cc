#include "models/engine/step_inputs.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::models {

absl::Status StepInputs::Allocate(ComputeBackend& backend, const EngineOptions& options,
                                  const Features& features) {
  features_ = features;
  context_ = options.context;
  const std::int64_t sequence_words =
      5 + (features.has_window_pages ? 2 : 1) * CeilDiv(options.context, kPageTokens);
  // One more sequence covers a waypoint, and the ends of the two lists of offsets.
  NYBBLE_RETURN_IF_ERROR(
      words_.Reset(backend, 3 * options.batch + (options.sequences + 1) * sequence_words));
  return words_.AddSpare(backend);
}

Pass StepInputs::Stage(const StepShape& shape, std::span<const Chunk> chunks) {
  words_.ResetToSpare();
  const Staging::Place tokens = words_.Add(1, shape.tokens);
  const Staging::Place positions = words_.Add(1, shape.tokens);
  const Staging::Place offsets = words_.Add(1, shape.sequences + 1);
  const Staging::Place lengths = words_.Add(1, shape.sequences);
  const std::array<StateRun, 2> state_runs = StageStates(shape, chunks);
  // Contexts that are too short for it to matter have graphs without it.
  const std::optional<QueryTemperature>& temperature = features_.temperature;
  const bool scales_queries = temperature && shape.pages * kPageTokens > temperature->span;
  const Staging::Place scales = words_.Add(scales_queries ? shape.tokens : 0, 1);
  // The table is last and transposed, so that only as much is sent as the longest context needs.
  const std::int64_t used_pages = StepShape::Of(chunks).pages;
  // That of the layers with a window lies beside it, if they have their own.
  const std::int64_t window_column = features_.has_window_pages ? shape.sequences : 0;
  const Staging::Place pages = words_.Add(used_pages, window_column + shape.sequences);
  const auto table = [&](std::int64_t column) {
    return pages.view.Rows(0, shape.pages).Columns(column, shape.sequences).Transposed();
  };

  wanted_.clear();
  std::int64_t row = 0;
  for (std::int64_t index = 0; index < std::ssize(chunks); ++index) {
    const Chunk& chunk = chunks[index];
    offsets.words[index] = static_cast<std::int32_t>(row);
    lengths.words[index] = static_cast<std::int32_t>(chunk.end());
    for (std::int64_t page = 0; page * kPageTokens < chunk.end(); ++page) {
      std::int32_t* const entry = &pages.words[page * pages.view.columns + index];
      entry[0] = chunk.pages[page];
      if (features_.has_window_pages) entry[window_column] = chunk.window_pages[page];
    }
    std::ranges::copy(chunk.tokens, &tokens.words[row]);
    const std::span own_positions = positions.words.subspan(row, chunk.tokens.size());
    std::iota(own_positions.begin(), own_positions.end(), chunk.start);
    row += std::ssize(chunk.tokens);
    NoteWanted(row - chunk.wanted, chunk.wanted);
  }
  // Padding is empty sequences, and rows that belong to none.
  std::ranges::fill(tokens.words.subspan(row), tokens.words.front());
  std::ranges::fill(positions.words.subspan(row), 0);
  std::ranges::fill(offsets.words.subspan(chunks.size()), row);
  std::ranges::fill(lengths.words.subspan(chunks.size()), 0);
  NoteWanted(row, shape.tokens - row);
  for (std::size_t i = 0; scales_queries && i < scales.words.size(); ++i) {
    scales.words[i] = std::bit_cast<std::int32_t>(temperature->At(positions.words[i]));
  }
  const TensorView scales_view = {scales.view.data, DType::kF32, shape.tokens, 1};
  return {.tokens = tokens.view,
          .positions = positions.view,
          .wanted = wanted_,
          .offsets = offsets.view,
          .lengths = lengths.view,
          .pages = table(0),
          .longest = static_cast<int>(shape.longest),
          .window_pages = table(window_column),
          .state_runs = state_runs,
          .context = context_,
          .query_scales = scales_queries ? std::optional(scales_view) : std::nullopt};
}

// The part of a chunk up to its waypoint is a sequence of its own, and the last of the first run.
std::array<StateRun, 2> StepInputs::StageStates(const StepShape& shape,
                                                std::span<const Chunk> chunks) {
  if (!features_.has_states) return {};
  const auto passing =
      std::ranges::find_if(chunks, [](const Chunk& chunk) { return chunk.waypoint.has_value(); });
  const bool has_waypoint = passing != chunks.end();
  const std::int64_t parts = shape.sequences + (has_waypoint ? 1 : 0);
  const Staging::Place offsets = words_.Add(1, parts + 1);
  const Staging::Place sources = words_.Add(1, parts);
  const Staging::Place destinations = words_.Add(1, parts);
  std::size_t part = 0;
  std::int64_t row = 0;
  const auto add_part = [&](std::int64_t tokens, Page source, Page destination) {
    offsets.words[part] = static_cast<std::int32_t>(std::exchange(row, row + tokens));
    sources.words[part] = source;
    destinations.words[part++] = destination;
  };
  for (const Chunk& chunk : chunks) {
    const auto [position, state] =
        chunk.waypoint.value_or(StatePool::Waypoint{chunk.start, chunk.state_source});
    if (chunk.waypoint) add_part(position - chunk.start, chunk.state_source, state);
    add_part(chunk.end() - position, state, chunk.state_destination);
  }
  std::ranges::fill(offsets.words.subspan(part), row);

  const auto run = [&](std::int64_t first, std::int64_t end) {
    return StateRun{offsets.view.Columns(first, end - first + 1),
                    sources.view.Columns(first, end - first),
                    destinations.view.Columns(first, end - first)};
  };
  if (!has_waypoint) return {run(0, parts)};
  const std::int64_t second = passing - chunks.begin() + 1;
  return {run(0, second), run(second, parts)};
}

void StepInputs::NoteWanted(std::int64_t first, std::int64_t count) {
  if (!wanted_.empty() && wanted_.back().first + wanted_.back().count == first) {
    wanted_.back().count += count;
  } else if (count != 0) {
    wanted_.push_back({first, count});
  }
}

Pass StepInputs::OnHost(Pass pass) const {
  for (TensorView* view : {&pass.tokens, &pass.positions, &pass.offsets, &pass.lengths, &pass.pages,
                           &pass.window_pages}) {
    *view = words_.OnHost(*view);
  }
  for (StateRun& run : pass.state_runs) {
    if (run.sources.empty()) break;
    run = {words_.OnHost(run.offsets), words_.OnHost(run.sources), words_.OnHost(run.destinations)};
  }
  if (pass.query_scales) pass.query_scales = words_.OnHost(*pass.query_scales);
  return pass;
}

}  // namespace nybble::models
