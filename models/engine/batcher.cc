#include "models/engine/batcher.h"

#include <algorithm>

#include "base/status.h"
#include "models/engine/options.h"

namespace nybble::models {

Batcher::Batcher(Runner runner, std::optional<DraftModel> draft_model)
    : runner_(std::move(runner)),
      draft_model_(std::move(draft_model)),
      scheduler_({.pages = options().cache_tokens / kPageTokens,
                  .sequences = options().sequences,
                  .batch = options().batch,
                  .reuse_prefixes = options().reuse_prefixes,
                  .window = runner_.window(),
                  .window_pages = runner_.cache_tokens().local / kPageTokens,
                  .states = runner_.cache_tokens().states}) {}

EngineUsage Batcher::Usage() const {
  return {.waiting = scheduler_.waiting(),
          .running = scheduler_.running(),
          .held_tokens = scheduler_.held_pages() * kPageTokens,
          .preemptions = scheduler_.preemptions(),
          .drafted_tokens = drafted_tokens_,
          .accepted_tokens = accepted_tokens_};
}

void Batcher::Add(Reply reply) {
  const RequestId id = reply.output().id;
  const Reply& added = replies_.emplace(id, std::move(reply)).first->second;
  if (added.output().is_finished()) return Report(id);
  scheduler_.Add(id, added.TokensToRead(), added.FirstWanted());
}

void Batcher::Cancel(RequestId id) {
  const auto found = replies_.find(id);
  if (found == replies_.end()) return;
  found->second.End(Finish::kCancelled, absl::CancelledError("the request was cancelled"));
  Report(id);
}

std::vector<Output> Batcher::Step() {
  if (health_.ok()) Compute(scheduler_.Next(), /*may_guess=*/options().draft_tokens != 0);
  while (!health_.ok() && !replies_.empty()) Fail(replies_.begin()->first, health_);
  return std::exchange(outputs_, {});
}

void Batcher::Compute(std::span<const Chunk> batch, bool may_guess) {
  std::vector<Chunk> chunks;
  std::vector<Draw> draws;
  for (const Chunk& chunk : batch) {
    const std::size_t earlier = draws.size();
    const auto add_draws = [&]() -> absl::Status {
      Reply& reply = replies_.at(chunk.id);
      for (std::int64_t position = chunk.end() - chunk.wanted; position < chunk.end(); ++position) {
        NYBBLE_ASSIGN_OR_RETURN(draws.emplace_back(), reply.DrawAfter(position));
      }
      return absl::OkStatus();
    };
    if (const absl::Status status = add_draws(); !status.ok()) {
      draws.resize(earlier);
      Fail(chunk.id, status);
      continue;
    }
    chunks.push_back(chunk);
  }
  if (chunks.empty() || (may_guess && Speculate(chunks))) return;

  absl::Status status = draft_model_ ? draft_model_->Read(chunks) : absl::OkStatus();
  if (status.ok()) status = runner_.Run(chunks, draws, GoesOnAlone(chunks.front()));
  if (absl::IsInternal(status)) health_ = status;
  std::span<Draw> rest = draws;
  for (const Chunk& chunk : chunks) {
    if (!health_.ok()) return;
    if (status.ok()) {
      Accept(chunk, rest.first(chunk.wanted));
      rest = rest.subspan(chunk.wanted);
    } else if (chunks.size() == 1) {
      Fail(chunk.id, status);
    } else {
      // The failure may be any one's, or the batch may have needed too much memory.
      Compute({&chunk, 1}, /*may_guess=*/false);
    }
  }
}

bool Batcher::GoesOnAlone(const Chunk& chunk) const {
  const Reply& reply = replies_.at(chunk.id);
  return replies_.size() == 1 && options().draft_tokens == 0 &&
         reply.RoomAfter(chunk.end() - 1) != 0;
}

bool Batcher::Speculate(std::span<Chunk> chunks) {
  std::vector<Draft> drafts = StartDrafts(chunks);
  if (drafts.empty()) return false;
  absl::StatusOr<std::vector<Draw>> draws = Check(drafts);
  if (absl::IsInternal(draws.status())) health_ = draws.status();
  // Any other failure may be a wrong guess's, and must not become a request's.
  if (!draws.ok() || std::ranges::any_of(*draws, &Draw::met_nan)) return !health_.ok();
  std::span<Draw> rest = *draws;
  for (const Draft& draft : drafts) {
    Accept(draft.ChunkOf(0, std::ssize(draft.tokens)), rest.first(draft.tokens.size()),
           draft.guesses());
    rest = rest.subspan(draft.tokens.size());
  }
  return true;
}

std::vector<Draft> Batcher::StartDrafts(std::span<Chunk> chunks) {
  const StepShape shape = StepShape::Of(chunks);
  const std::int64_t most = std::min(
      options().draft_tokens, std::min(kMostCheckedTokens, options().batch) / shape.sequences - 1);
  // A step that reads a prompt has enough to do.
  if (most <= 0 || shape.longest != 1 || shape.draws != shape.tokens) return {};
  std::vector<Draft> drafts;
  for (Chunk& chunk : chunks) {
    Reply& reply = replies_.at(chunk.id);
    std::int64_t room = reply.TakesGuesses() ? std::min(most, reply.RoomAfter(chunk.start)) : 0;
    std::vector<Token> tokens;
    if (!draft_model_ && room != 0) tokens = reply.GuessFromText(room);
    room = scheduler_.Reserve(chunk, draft_model_ ? room : std::ssize(tokens));
    tokens.resize(std::min(room, std::ssize(tokens)));
    tokens.insert(tokens.begin(), chunk.tokens.front());
    drafts.push_back({chunk, &reply, room, std::move(tokens)});
  }
  if (std::ranges::none_of(drafts, &Draft::room)) return {};
  return drafts;
}

absl::StatusOr<std::vector<Draw>> Batcher::Check(std::span<Draft> drafts) {
  if (draft_model_) NYBBLE_RETURN_IF_ERROR(draft_model_->Guess(drafts));
  std::vector<Chunk> chunks;
  std::vector<Draw> draws;
  for (const Draft& draft : drafts) {
    chunks.push_back(draft.ChunkOf(0, std::ssize(draft.tokens)));
    for (std::int64_t index = 0; index <= draft.guesses(); ++index) {
      NYBBLE_ASSIGN_OR_RETURN(draws.emplace_back(), draft.DrawAfter(index));
    }
  }
  NYBBLE_RETURN_IF_ERROR(runner_.Run(chunks, draws));
  if (draft_model_) NYBBLE_RETURN_IF_ERROR(draft_model_->CatchUp(drafts, draws));
  return draws;
}

void Batcher::Accept(Chunk chunk, std::span<Draw> draws, std::int64_t guesses) {
  Reply& reply = replies_.at(chunk.id);
  reply.NoteRead(chunk.start, chunk.end());
  const std::int64_t first_guess = chunk.end() - guesses;
  std::int64_t position = chunk.end() - chunk.wanted;
  std::optional<Token> next;
  for (Draw& draw : draws) {
    next = reply.Accept(position++, std::move(draw.result));
    if (!reply.output().status.ok()) return Report(chunk.id);
    if (position < first_guess) continue;
    if (position == chunk.end() || !next || *next != chunk.tokens[position - chunk.start]) break;
    scheduler_.Append(chunk.id, *next);
  }
  // The cache's rows for wrong guesses lie past the text's end, and are written again.
  chunk.tokens = chunk.tokens.first(position - chunk.start);
  reply.NoteGuesses(guesses, position - first_guess);
  drafted_tokens_ += guesses;
  accepted_tokens_ += position - first_guess;
  scheduler_.Commit(chunk);
  if (next) scheduler_.Append(chunk.id, *next);
  Report(chunk.id);
}

void Batcher::Fail(RequestId id, const absl::Status& status) {
  replies_.at(id).End(Finish::kFailed, status);
  Report(id);
}

void Batcher::Report(RequestId id) {
  const Output& output = outputs_.emplace_back(replies_.at(id).TakeOutput());
  if (!output.is_finished()) return;
  // A NaN may have reached earlier tokens, whose pages another request could share.
  scheduler_.Remove(id, /*spoiled=*/absl::IsDataLoss(output.status));
  replies_.erase(id);
}

}  // namespace nybble::models
