#include "models/engine/runner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <numeric>

#include "absl/hash/hash.h"
#include "base/arithmetic.h"
#include "base/status.h"
#include "models/engine/cache_size.h"

namespace nybble::models {
namespace {

// Up to here every batch size has a graph. Beyond it, sizes go up by a third or a half.
constexpr std::int64_t kExactSizes = 8;
// Attention launches work for the longest context that it may meet, so those of up to so many
// tokens have their own graphs.
constexpr std::array<std::int64_t, 2> kShortContexts = {512, 2048};

std::int64_t PagesOf(const Chunk& chunk) { return CeilDiv(chunk.end(), kPageTokens); }

std::int64_t PaddedSize(std::int64_t size) {
  if (size <= kExactSizes) return size;
  const auto power = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(size)));
  return RoundUp(size, power / 2);
}

std::uint64_t DigestOf(const EngineOptions& options) {
  std::uint64_t digest = 0;
  for (const std::int64_t each :
       {options.context, options.sequences, options.batch, options.cache_tokens,
        std::int64_t{options.reuse_prefixes}, std::int64_t{options.batch_invariant}}) {
    digest = Digest(digest, each);
  }
  return digest;
}

std::uint64_t DigestOf(std::span<const Chunk> chunks) {
  std::uint64_t digest = 0;
  for (const Chunk& chunk : chunks) {
    digest = Digest(Digest(Digest(digest, chunk.start), chunk.end()), chunk.wanted);
    for (const Token token : chunk.tokens) digest = Digest(digest, token);
  }
  return digest;
}

std::uint64_t DigestOf(std::span<const Draw> draws) {
  std::uint64_t digest = 0;
  for (const Draw& draw : draws) digest = Digest(digest, draw.result.actual.token);
  return digest;
}

}  // namespace

absl::StatusOr<Runner> Runner::Create(ComputeBackend& backend, const Model& model,
                                      EngineOptions options) {
  absl::StatusOr<Runner> runner =
      CatchOutOfMemory([&] { return Prepare(backend, model, options); });
  NYBBLE_RETURN_IF_ERROR(AgreeOn(model.ranks, runner.status()));
  Lockstep& lockstep = runner->lockstep_;
  NYBBLE_RETURN_IF_ERROR(lockstep.CheckAlike({}, DigestOf(options), "their engines' options"));
  CacheTokens& tokens = runner->cache_tokens_;
  NYBBLE_ASSIGN_OR_RETURN(tokens.global, lockstep.Least({}, tokens.global));
  NYBBLE_ASSIGN_OR_RETURN(tokens.local, lockstep.Least({}, tokens.local));
  NYBBLE_ASSIGN_OR_RETURN(tokens.states, lockstep.Least({}, tokens.states));
  const std::uint64_t random =
      absl::HashOf(std::chrono::system_clock::now().time_since_epoch().count());
  NYBBLE_ASSIGN_OR_RETURN(runner->entropy_, lockstep.Least({}, static_cast<std::int64_t>(random)));
  NYBBLE_RETURN_IF_ERROR(
      AgreeOn(model.ranks, CatchOutOfMemory([&] { return runner->AllocateCache(); })));
  return runner;
}

absl::StatusOr<Runner> Runner::Prepare(ComputeBackend& backend, const Model& model,
                                       const EngineOptions& options) {
  NYBBLE_ASSIGN_OR_RETURN(Decoder decoder, Decoder::Create(backend, model, options));
  NYBBLE_ASSIGN_OR_RETURN(Sampler sampler, Sampler::Create(backend, options.batch));
  Runner runner(backend, model, options, std::move(decoder), std::move(sampler));
  NYBBLE_ASSIGN_OR_RETURN(runner.stream_, backend.CreateStream());
  NYBBLE_ASSIGN_OR_RETURN(runner.lockstep_, Lockstep::Create(backend, model.ranks));
  NYBBLE_RETURN_IF_ERROR(runner.cap_.Prepare(backend, runner.stream_, model.config.logit_cap,
                                             model.vocabulary_size()));
  NYBBLE_RETURN_IF_ERROR(runner.ReserveLogits(options.sequences));
  NYBBLE_ASSIGN_OR_RETURN(runner.cache_tokens_, ChooseCacheSize(backend, model, options));
  return runner;
}

absl::Status Runner::AllocateCache() {
  const Config& config = model_->config;
  options_.cache_tokens = cache_tokens_.global;
  options_.sequences = SequencesFor(cache_tokens_, options_);
  options_.context = std::min(options_.context != 0 ? options_.context : config.trained_context,
                              options_.cache_tokens);
  // Graphs know where the inputs lie, so these never move.
  const std::int64_t sequence_words =
      4 + (window() != 0 ? 2 : 1) * CeilDiv(options_.context, kPageTokens);
  NYBBLE_RETURN_IF_ERROR(inputs_.Reset(*backend_, options_.batch * (3 + SampleSettings::kWords) +
                                                      options_.sequences * sequence_words + 1));
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    ComputeBackend& backend = index < model_->placement.host_layers ? *model_->host : *backend_;
    NYBBLE_RETURN_IF_ERROR(WithContext(
        absl::StrFormat("the cache for %d tokens", options_.cache_tokens),
        cache_.AddLayer(backend, config.layers[index], options_.cache_type, cache_tokens_)));
  }
  return absl::OkStatus();
}

absl::Status Runner::ReserveLogits(std::int64_t rows) {
  const std::int64_t bytes = rows * model_->vocabulary_size() * SizeOf(DType::kF32);
  if (bytes <= logits_.size()) return absl::OkStatus();
  NYBBLE_ASSIGN_OR_RETURN(logits_, backend_->Allocate(bytes));
  graphs_.clear();  // They wrote to the old ones.
  return absl::OkStatus();
}

absl::Status Runner::Run(std::span<const Chunk> chunks, std::span<Draw> draws) {
  const Shape shape = ShapeOf(chunks);
  const absl::StatusOr<Pass> pass = CatchOutOfMemory([&] { return Stage(shape, chunks, draws); });
  absl::Status status = lockstep_.CheckAlike(pass.status(), DigestOf(chunks), "their requests");
  if (status.ok()) status = CatchOutOfMemory([&] { return Queue(shape, *pass, draws); });
  // It waits even if queueing failed, so that no work is left that uses the host's memory.
  const absl::Status waited = stream_.Synchronize();
  if (status.ok() || absl::IsInternal(waited)) status = waited;
  if (status.ok()) sampler_.Collect(draws);
  status = lockstep_.CheckAlike(status, DigestOf(draws), "the tokens that they draw");
  needs_clearing_ = !status.ok() || std::ranges::any_of(draws, [](const Draw& draw) {
    return draw.result.actual.token == Sample::kNotFinite;
  });
  return status;
}

Runner::Shape Runner::ShapeOf(std::span<const Chunk> chunks) const {
  Shape shape = {.sequences = std::ssize(chunks)};
  for (const Chunk& chunk : chunks) {
    shape.tokens += std::ssize(chunk.tokens);
    shape.longest = std::max(shape.longest, std::ssize(chunk.tokens));
    shape.draws += chunk.wanted;
    shape.pages = std::max(shape.pages, PagesOf(chunk));
  }
  const std::int64_t size = std::min(PaddedSize(shape.sequences), options_.sequences);
  // On a CPU a row of padding costs far more than a graph saves.
  const bool can_pad = size == shape.sequences || backend_->Describe().backend != "cpu";
  // Work on the host cannot be captured, and a capture that failed on one rank would hang the
  // others.
  const bool can_capture = model_->host == nullptr && model_->ranks.ranks() <= 1;
  if (shape.longest != 1 || shape.draws != shape.sequences || !can_pad || !can_capture)
    return shape;
  std::int64_t context = options_.context;
  for (const std::int64_t tokens : kShortContexts) {
    if (shape.pages * kPageTokens <= tokens) context = std::min(context, tokens);
  }
  return {.tokens = size,
          .sequences = size,
          .longest = 1,
          .draws = size,
          .pages = CeilDiv(context, kPageTokens),
          .has_graph = true};
}

absl::StatusOr<Pass> Runner::Stage(const Shape& shape, std::span<const Chunk> chunks,
                                   std::span<const Draw> draws) {
  if (shape.draws > options_.sequences) NYBBLE_RETURN_IF_ERROR(ReserveLogits(RowsAtOnce()));
  if (needs_clearing_) NYBBLE_RETURN_IF_ERROR(decoder_.Clear(stream_));
  NYBBLE_RETURN_IF_ERROR(inputs_.Reset(*backend_, 0));
  const Staging::Place tokens = inputs_.Add(1, shape.tokens);
  const Staging::Place positions = inputs_.Add(1, shape.tokens);
  const Staging::Place offsets = inputs_.Add(1, shape.sequences + 1);
  const Staging::Place lengths = inputs_.Add(1, shape.sequences);
  const Staging::Place sources = inputs_.Add(1, cache_tokens_.states != 0 ? shape.sequences : 0);
  const Staging::Place destinations = inputs_.Add(1, sources.view.columns);
  const Staging::Place settings = inputs_.Add(shape.draws, SampleSettings::kWords);
  // Contexts that are too short for it to matter have graphs without it.
  const std::optional<QueryTemperature>& temperature = model_->config.temperature;
  const bool scales_queries = temperature && shape.pages * kPageTokens > temperature->span;
  const Staging::Place scales = inputs_.Add(scales_queries ? shape.tokens : 0, 1);
  // The table is last and transposed, so that only as much is sent as the longest context needs.
  const std::int64_t used_pages = PagesOf(std::ranges::max(chunks, {}, PagesOf));
  // That of the layers with a window lies beside it, if they have their own.
  const std::int64_t window_column = window() != 0 ? shape.sequences : 0;
  const Staging::Place pages = inputs_.Add(used_pages, window_column + shape.sequences);
  const auto table = [&](std::int64_t column) {
    return pages.view.Rows(0, shape.pages).Columns(column, shape.sequences).Transposed();
  };

  wanted_.clear();
  std::int64_t row = 0;
  for (std::int64_t index = 0; index < std::ssize(chunks); ++index) {
    const Chunk& chunk = chunks[index];
    offsets.words[index] = static_cast<std::int32_t>(row);
    lengths.words[index] = static_cast<std::int32_t>(chunk.end());
    if (cache_tokens_.states != 0) {
      sources.words[index] = chunk.state_source;
      destinations.words[index] = chunk.state_destination;
    }
    for (std::int64_t page = 0; page < PagesOf(chunk); ++page) {
      pages.words[page * pages.view.columns + index] = chunk.pages[page];
      pages.words[page * pages.view.columns + window_column + index] = chunk.window_pages[page];
    }
    std::ranges::copy(chunk.tokens, &tokens.words[row]);
    const std::span own_positions = positions.words.subspan(row, chunk.tokens.size());
    std::iota(own_positions.begin(), own_positions.end(), chunk.start);
    row += std::ssize(chunk.tokens);
    if (!wanted_.empty() && wanted_.back().first + wanted_.back().count == row - chunk.wanted) {
      wanted_.back().count += chunk.wanted;
    } else if (chunk.wanted != 0) {
      wanted_.push_back({row - chunk.wanted, chunk.wanted});
    }
  }
  // Padding is empty sequences, and rows that belong to none.
  std::ranges::fill(tokens.words.subspan(row), tokens.words.front());
  std::ranges::fill(positions.words.subspan(row), 0);
  std::ranges::fill(offsets.words.subspan(chunks.size()), row);
  std::ranges::fill(lengths.words.subspan(chunks.size()), 0);
  if (shape.has_graph) wanted_ = {{0, shape.tokens}};
  for (std::size_t i = 0; i < scales.words.size(); ++i) {
    scales.words[i] = std::bit_cast<std::int32_t>(temperature->At(positions.words[i]));
  }
  const TensorView scales_view = {scales.view.data, DType::kF32, shape.tokens, 1};

  NYBBLE_RETURN_IF_ERROR(sampler_.Stage(stream_, draws, settings));
  NYBBLE_RETURN_IF_ERROR(inputs_.Send(stream_));
  // If that copy failed, the step would follow an old page table, into other requests' pages.
  NYBBLE_RETURN_IF_ERROR(stream_.Synchronize());
  return Pass{.tokens = tokens.view,
              .positions = positions.view,
              .wanted = wanted_,
              .offsets = offsets.view,
              .lengths = lengths.view,
              .pages = table(0),
              .longest = static_cast<int>(shape.longest),
              .window_pages = table(window_column),
              .state_sources = sources.view,
              .state_destinations = destinations.view,
              .context = options_.context,
              .query_scales = scales_queries ? std::optional(scales_view) : std::nullopt};
}

Pass Runner::OnHost(Pass pass) const {
  for (TensorView* view : {&pass.tokens, &pass.positions, &pass.offsets, &pass.lengths, &pass.pages,
                           &pass.window_pages, &pass.state_sources, &pass.state_destinations}) {
    *view = inputs_.OnHost(*view);
  }
  if (pass.query_scales) pass.query_scales = inputs_.OnHost(*pass.query_scales);
  return pass;
}

std::int64_t Runner::RowsAtOnce() const { return std::max(options_.sequences, kScoredRows); }

absl::Status Runner::Queue(const Shape& shape, const Pass& pass, std::span<Draw> draws) {
  const std::int64_t at_once = RowsAtOnce();
  const auto logits = [&](std::int64_t rows) {
    return logits_.View(DType::kF32, rows, model_->vocabulary_size());
  };
  if (shape.has_graph) {
    NYBBLE_RETURN_IF_ERROR(QueueDecoding(shape, pass, logits(shape.draws)));
    return QueueDraws(draws, 0, logits(std::ssize(draws)));
  }
  NYBBLE_ASSIGN_OR_RETURN(const TensorView states,
                          decoder_.RunLayers(stream_, cache_, pass, OnHost(pass)));
  for (std::int64_t first = 0; first < shape.draws; first += at_once) {
    const std::int64_t rows = std::min(at_once, shape.draws - first);
    NYBBLE_RETURN_IF_ERROR(decoder_.RunOutput(stream_, states.Rows(first, rows), logits(rows)));
    NYBBLE_RETURN_IF_ERROR(QueueDraws(draws, first, logits(rows)));
  }
  return absl::OkStatus();
}

absl::Status Runner::QueueDraws(std::span<Draw> draws, std::int64_t first,
                                const TensorView& logits) {
  NYBBLE_RETURN_IF_ERROR(cap_.Queue(stream_, draws.subspan(first), logits));
  return sampler_.Queue(stream_, draws, first, logits);
}

absl::Status Runner::QueueDecoding(const Shape& shape, const Pass& pass, const TensorView& logits) {
  const auto queue = [&]() -> absl::Status {
    NYBBLE_ASSIGN_OR_RETURN(const TensorView states,
                            decoder_.RunLayers(stream_, cache_, pass, OnHost(pass)));
    return decoder_.RunOutput(stream_, states, logits);
  };
  const auto known = graphs_.find(shape);
  if (known == graphs_.end()) {
    NYBBLE_RETURN_IF_ERROR(queue());
    graphs_.emplace(shape, std::nullopt);
    return absl::OkStatus();
  }
  std::optional<Graph>& graph = known->second;
  if (!graph) {
    const absl::Status began = stream_.BeginCapture();
    if (absl::IsUnimplemented(began)) return queue();  // A backend need not have graphs.
    NYBBLE_RETURN_IF_ERROR(began);
    const absl::Status queued = CatchOutOfMemory(queue);
    absl::StatusOr<Graph> captured = stream_.EndCapture();
    NYBBLE_RETURN_IF_ERROR(queued);
    NYBBLE_ASSIGN_OR_RETURN(graph, std::move(captured));
  }
  return stream_.Replay(*graph);
}

}  // namespace nybble::models
