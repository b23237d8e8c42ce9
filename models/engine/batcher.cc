#include "models/engine/batcher.h"

#include "base/status.h"

namespace nybble::models {

Batcher::Batcher(Runner runner)
    : runner_(std::move(runner)),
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
          .preemptions = scheduler_.preemptions()};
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
  if (health_.ok()) Compute(scheduler_.Next());
  while (!health_.ok() && !replies_.empty()) Fail(replies_.begin()->first, health_);
  return std::exchange(outputs_, {});
}

void Batcher::Compute(std::span<const Chunk> batch) {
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
  if (chunks.empty()) return;

  const absl::Status status = runner_.Run(chunks, draws, GoesOnAlone(chunks.front()));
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
      Compute({&chunk, 1});
    }
  }
}

bool Batcher::GoesOnAlone(const Chunk& chunk) const {
  return replies_.size() == 1 && replies_.at(chunk.id).RoomAfter(chunk.end() - 1) != 0;
}

void Batcher::Accept(const Chunk& chunk, std::span<Draw> draws) {
  Reply& reply = replies_.at(chunk.id);
  reply.NoteRead(chunk.start, chunk.end());
  std::int64_t position = chunk.end() - chunk.wanted;
  std::optional<Token> next;
  for (Draw& draw : draws) {
    next = reply.Accept(position++, std::move(draw.result));
    if (!reply.output().status.ok()) return Report(chunk.id);
  }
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
