#include "models/engine/runner.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "absl/hash/hash.h"
#include "base/status.h"
#include "models/engine/cache_size.h"
#include "models/engine/options.h"

namespace nybble::models {
namespace {

std::uint64_t DigestOf(const EngineOptions& options) {
  std::uint64_t digest = 0;
  for (const std::int64_t each :
       {options.context, options.sequences, options.batch, options.cache_tokens,
        std::int64_t{options.reuse_prefixes}, std::int64_t{options.batch_invariant},
        options.draft_tokens, std::int64_t{options.draft_model.has_value()}}) {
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

bool MayAllowNoToken(const Draw& draw) {
  return !draw.mask.empty() || std::ranges::count(draw.edits, -INFINITY, &LogitEdit::bias) != 0;
}

}  // namespace

absl::StatusOr<Runner> Runner::Create(ComputeBackend& backend, const Model& model,
                                      const EngineOptions& options, const Model* draft) {
  absl::StatusOr<Runner> runner = CatchOutOfMemory([&]() -> absl::StatusOr<Runner> {
    NYBBLE_ASSIGN_OR_RETURN(Runner prepared, Prepare(backend, model, options));
    NYBBLE_ASSIGN_OR_RETURN(prepared.cache_tokens_,
                            ChooseCacheSize(backend, model, options, draft));
    return prepared;
  });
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

absl::StatusOr<Runner> Runner::CreateBeside(const Runner& other, ComputeBackend& backend,
                                            const Model& model) {
  EngineOptions options = other.options_;
  options.draft_tokens = 0;
  options.batch_invariant = false;  // No text depends on its guesses.
  NYBBLE_ASSIGN_OR_RETURN(Runner runner, Prepare(backend, model, options));
  runner.cache_tokens_ = {options.cache_tokens, options.cache_tokens};
  NYBBLE_RETURN_IF_ERROR(runner.AllocateCache());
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
  NYBBLE_RETURN_IF_ERROR(runner.ReserveLogits(MostDecodedTokens(options)));
  return runner;
}

absl::Status Runner::AllocateCache() {
  const Config& config = model_->config;
  options_.cache_tokens = cache_tokens_.global;
  options_.sequences = SequencesFor(cache_tokens_, options_);
  options_.context = std::min(options_.context != 0 ? options_.context : config.trained_context,
                              options_.cache_tokens);
  NYBBLE_RETURN_IF_ERROR(inputs_.Allocate(
      *backend_, options_, {window() != 0, cache_tokens_.states != 0, config.temperature}));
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

bool Runner::Ahead::IsAllOf(std::span<const Chunk> chunks) const {
  const Chunk& chunk = chunks.front();
  return chunks.size() == 1 && chunk.id == id && chunk.start == position && chunk.wanted == 1 &&
         chunk.tokens.size() == 1 && chunk.tokens.front() == token;
}

absl::Status Runner::Run(std::span<const Chunk> chunks, std::span<Draw> draws, bool goes_on) {
  const bool is_queued = ahead_ && ahead_->IsAllOf(chunks);
  if (std::exchange(ahead_, std::nullopt) && !is_queued) NYBBLE_RETURN_IF_ERROR(Abandon());
  const StepShape shape = ShapeOf(chunks);
  const bool had_graph = FindGraph(shape) != nullptr;
  const bool runs_ahead = goes_on && had_graph && CanRunAhead(shape, chunks.front(), draws);

  const absl::StatusOr<Pass> pass = CatchOutOfMemory([&]() -> absl::StatusOr<Pass> {
    NYBBLE_RETURN_IF_ERROR(sampler_.Stage(stream_, draws));
    return is_queued ? Pass() : Send(shape, chunks);
  });
  const auto queue = [&]() -> absl::Status {
    if (!shape.has_graph) return QueueUncaptured(shape, *pass, draws);
    if (!is_queued) NYBBLE_RETURN_IF_ERROR(QueueDecoding(shape, *pass));
    if (runs_ahead) return DrawAndRunAhead(shape, chunks.front(), draws);
    return QueueDraws(draws, 0, Logits(std::ssize(draws)));
  };
  absl::Status status = lockstep_.CheckAlike(pass.status(), DigestOf(chunks), "their requests");
  if (status.ok()) status = CatchOutOfMemory(queue);
  if (runs_ahead && absl::IsInvalidArgument(status)) {
    // A kernel may have reported it while it ran ahead.
    NYBBLE_RETURN_IF_ERROR(Abandon());
    return Run(chunks, draws);
  }
  // It waits even if queueing failed, so that no work is left that uses the host's memory.
  if (!runs_ahead || !status.ok()) {
    const absl::Status waited = stream_.Synchronize();
    if (status.ok() || absl::IsInternal(waited)) status = waited;
  }
  if (status.ok()) sampler_.Collect(draws);
  status = lockstep_.CheckAlike(status, DigestOf(draws), "the tokens that they draw");
  const bool is_sound = status.ok() && std::ranges::none_of(draws, &Draw::met_nan);
  sound_shape_ = is_sound ? std::optional(shape) : std::nullopt;
  if (!status.ok() && !had_graph) graphs_.erase(shape);
  if (!runs_ahead || !status.ok()) return status;
  if (!is_sound) return Abandon();
  ahead_ = {chunks.front().id, chunks.front().end(), draws.front().result.actual.token};
  return absl::OkStatus();
}

StepShape Runner::ShapeOf(std::span<const Chunk> chunks) const {
  const StepShape shape = StepShape::Of(chunks);
  // Work on the host cannot be captured, and a capture that failed on one rank would hang the
  // others.
  if (model_->host != nullptr || model_->ranks.ranks() > 1) return shape;
  // On a CPU a row of padding costs far more than a graph saves.
  return shape.ForGraph(options_, /*may_pad=*/!IsOnCpu());
}

const Graph* Runner::FindGraph(const StepShape& shape) const {
  const auto found = graphs_.find(shape);
  return found != graphs_.end() && found->second ? &*found->second : nullptr;
}

absl::Status Runner::Abandon() {
  sound_shape_.reset();
  const absl::Status status = stream_.Synchronize();
  return absl::IsInternal(status) ? status : absl::OkStatus();
}

absl::StatusOr<Pass> Runner::Send(const StepShape& shape, std::span<const Chunk> chunks) {
  if (shape.draws > MostDecodedTokens(options_))
    NYBBLE_RETURN_IF_ERROR(ReserveLogits(RowsAtOnce()));
  if (!sound_shape_) NYBBLE_RETURN_IF_ERROR(decoder_.Clear(stream_));
  const Pass pass = inputs_.Stage(shape, chunks);
  NYBBLE_RETURN_IF_ERROR(inputs_.Send(stream_));
  // If that copy failed, the step would follow an old page table, into other requests' pages. The
  // last step's graph would only do that step again, which harms nothing, and so needs no wait.
  if (!shape.has_graph || shape != sound_shape_) NYBBLE_RETURN_IF_ERROR(stream_.Synchronize());
  return pass;
}

// A batch seldom keeps its requests for long, and each change would waste a whole step. The next
// token must lie in a page that the sequence has, where nothing reads it if it is abandoned.
bool Runner::CanRunAhead(const StepShape& shape, const Chunk& chunk,
                         std::span<const Draw> draws) const {
  return shape.tokens == 1 && chunk.end() % kPageTokens != 0 && cache_tokens_.states == 0 &&
         !MayAllowNoToken(draws.front()) && !IsOnCpu();
}

absl::Status Runner::DrawAndRunAhead(const StepShape& shape, Chunk chunk, std::span<Draw> draws) {
  ++chunk.start;
  // The draw writes its token among the next step's inputs, just before they are sent.
  sampler_.DrawInto(inputs_.OnHost(inputs_.Stage(shape, {&chunk, 1})).tokens);
  NYBBLE_RETURN_IF_ERROR(QueueDraws(draws, 0, Logits(1)));
  NYBBLE_ASSIGN_OR_RETURN(const Event drawn, stream_.Record());
  NYBBLE_RETURN_IF_ERROR(inputs_.Send(stream_));
  NYBBLE_RETURN_IF_ERROR(stream_.Replay(*FindGraph(shape)));
  return drawn.Synchronize();
}

std::int64_t Runner::RowsAtOnce() const { return std::max(options_.sequences, kScoredRows); }

absl::Status Runner::QueueUncaptured(const StepShape& shape, const Pass& pass,
                                     std::span<Draw> draws) {
  const std::int64_t at_once = RowsAtOnce();
  NYBBLE_ASSIGN_OR_RETURN(const TensorView states,
                          decoder_.RunLayers(stream_, cache_, pass, inputs_.OnHost(pass)));
  for (std::int64_t first = 0; first < shape.draws; first += at_once) {
    const std::int64_t rows = std::min(at_once, shape.draws - first);
    NYBBLE_RETURN_IF_ERROR(decoder_.RunOutput(stream_, states.Rows(first, rows), Logits(rows)));
    NYBBLE_RETURN_IF_ERROR(QueueDraws(draws, first, Logits(rows)));
  }
  return absl::OkStatus();
}

absl::Status Runner::QueueDraws(std::span<Draw> draws, std::int64_t first,
                                const TensorView& logits) {
  NYBBLE_RETURN_IF_ERROR(cap_.Queue(stream_, draws.subspan(first), logits));
  return sampler_.Queue(stream_, draws, first, logits);
}

absl::Status Runner::QueueDecoding(const StepShape& shape, const Pass& pass) {
  const auto queue = [&]() -> absl::Status {
    NYBBLE_ASSIGN_OR_RETURN(const TensorView states,
                            decoder_.RunLayers(stream_, cache_, pass, inputs_.OnHost(pass)));
    return decoder_.RunOutput(stream_, states, Logits(shape.draws));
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
