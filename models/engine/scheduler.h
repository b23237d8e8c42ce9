#ifndef NYBBLE_MODELS_ENGINE_SCHEDULER_H_
#define NYBBLE_MODELS_ENGINE_SCHEDULER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "models/engine/page_pool.h"
#include "models/engine/state_pool.h"
#include "models/engine/window_pages.h"
#include "nybble/request.h"

namespace nybble::models {

// One request's part of a batch. It is valid until the scheduler next changes that request.
struct Chunk {
  RequestId id;
  std::int64_t start;  // The position of the first token.
  std::span<const Token> tokens;
  std::int64_t wanted;  // So many of the last tokens' logits are needed.
  std::span<const Page> pages;
  std::span<const Page> window_pages;  // The same, for the layers with a window.
  // The states before and after it, if the model has any.
  Page state_source;
  Page state_destination;
  std::optional<StatePool::Waypoint> waypoint = {};  // At most one chunk of a batch has it.

  std::int64_t end() const { return start + std::ssize(tokens); }
};

// Decides what each step reads, and in which pages. It knows no device, and the same calls always
// give the same batches.
//
// Requests run in the order of their ids. Each that runs has a token in every batch, and prompts
// fill the rest. When pages run out, the youngest gives its own up, and is read again later. So the
// oldest always gets on, provided that it fits in the cache alone.
class Scheduler {
 public:
  struct Limits {
    std::int64_t pages;
    std::int64_t sequences;
    std::int64_t batch;
    bool reuse_prefixes = true;
    // If it is not zero, layers with a window have a pool of their own. See `WindowPages`.
    std::int64_t window = 0;
    std::int64_t window_pages = 0;
    // Zero, or at least two for each sequence. No model has both these and a window.
    std::int64_t states = 0;
  };

  explicit Scheduler(const Limits& limits);
  // Its pools are linked.
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // Ids ascend. The logits of the tokens from `first_wanted` on are needed, and that is one of
  // them.
  void Add(RequestId id, std::vector<Token> tokens, std::int64_t first_wanted);
  // Empty only if there are no requests. Until a chunk is committed, it may be computed again.
  std::vector<Chunk> Next();
  // Takes pages for up to `count` tokens after a chunk of that batch, and returns how many it has
  // room for. That preempts nobody. The model has no states.
  std::int64_t Reserve(Chunk& chunk, std::int64_t count);
  // The chunk may have grown, by tokens that were appended. Pages that none needs are given back.
  void Commit(const Chunk& chunk);
  // Once all its tokens are committed, a request needs one of these two before the next batch.
  void Append(RequestId id, Token token);
  // Pages that are `spoiled` are not reused.
  void Remove(RequestId id, bool spoiled = false);

  std::int64_t waiting() const { return std::ssize(waiting_); }
  std::int64_t running() const { return std::ssize(running_); }
  std::int64_t held_pages() const { return pool_.held(); }
  std::int64_t held_window_pages() const { return windows_ ? windows_->held() : 0; }
  std::int64_t held_states() const { return states_ ? states_->held() : 0; }
  std::int64_t preemptions() const { return preemptions_; }

 private:
  struct Sequence {
    std::vector<Token> tokens;
    std::int64_t first_wanted;
    std::int64_t cached = 0;  // The tokens whose keys and values are in its pages.
    std::vector<Page> pages = {};
    WindowPages::Table window = {};
    StatePool::Track state = {};

    std::int64_t MissingPages() const;
    PagePool::Tokens TokensOf(std::int64_t page) const;
  };

  // Takes the pages that its next token needs, if there are enough.
  bool MakeRoom(Sequence& sequence);
  bool AdmitOldest();
  void PreemptYoungest();
  void TakePages(Sequence& sequence);
  void ReleasePages(Sequence& sequence, bool spoiled = false);

  Limits limits_;
  PagePool pool_;
  std::optional<WindowPages> windows_;
  std::optional<StatePool> states_;
  // Every running request is older than every waiting one.
  std::map<RequestId, Sequence> running_;
  std::map<RequestId, Sequence> waiting_;
  std::int64_t preemptions_ = 0;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_SCHEDULER_H_
