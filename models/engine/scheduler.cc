#include "models/engine/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/arithmetic.h"

namespace nybble::models {
namespace {

std::optional<Page> PageBefore(const std::vector<Page>& pages, std::int64_t index) {
  return index != 0 ? std::optional(pages[index - 1]) : std::nullopt;
}

}  // namespace

std::int64_t Scheduler::Sequence::MissingPages() const {
  return CeilDiv(std::ssize(tokens), kPageTokens) - std::ssize(pages);
}

PagePool::Tokens Scheduler::Sequence::TokensOf(std::int64_t page) const {
  return std::span(tokens).subspan(page * kPageTokens).first<kPageTokens>();
}

Scheduler::Scheduler(const Limits& limits) : limits_(limits), pool_(limits.pages) {
  if (limits.window != 0) windows_.emplace(pool_, limits.window_pages, limits.window);
  if (limits.states != 0) states_.emplace(pool_, limits.states, limits.sequences);
}

void Scheduler::Add(RequestId id, std::vector<Token> tokens, std::int64_t first_wanted) {
  waiting_.emplace(id, Sequence{std::move(tokens), first_wanted});
}

std::vector<Chunk> Scheduler::Next() {
  const std::int64_t earlier_preemptions = preemptions_;
  for (auto each = running_.begin(); each != running_.end();) {
    if (MakeRoom(each->second)) {
      ++each;
      continue;
    }
    if (std::next(each) == running_.end()) ++each;  // It is the youngest itself.
    PreemptYoungest();
  }

  std::vector<Chunk> batch;
  std::int64_t spare = limits_.batch - running();  // Beyond one token for each.
  const auto add = [&](RequestId id, Sequence& sequence) {
    std::int64_t count = std::min(std::ssize(sequence.tokens) - sequence.cached, 1 + spare);
    if (windows_)
      count = windows_->Extend(sequence.cached + count, sequence.window) - sequence.cached;
    if (states_)
      count = states_->Extend(sequence.cached, sequence.cached + count, sequence.state) -
              sequence.cached;
    spare -= count - 1;
    batch.push_back(
        {.id = id,
         .start = sequence.cached,
         .tokens = std::span(sequence.tokens).subspan(sequence.cached, count),
         .wanted = std::max<std::int64_t>(0, sequence.cached + count - sequence.first_wanted),
         .pages = sequence.pages,
         .window_pages = windows_ ? sequence.window.pages : sequence.pages,
         .state_source = sequence.state.current,
         .state_destination = sequence.state.next.value_or(0),
         .waypoint = sequence.state.waypoint});
  };
  for (auto& [id, sequence] : running_) add(id, sequence);
  while (preemptions_ == earlier_preemptions && spare > 0 && AdmitOldest()) {
    --spare;
    add(running_.rbegin()->first, running_.rbegin()->second);
  }
  return batch;
}

bool Scheduler::MakeRoom(Sequence& sequence) {
  if (sequence.MissingPages() > pool_.available()) return false;
  if (windows_ && windows_->Extend(sequence.cached + 1, sequence.window) == sequence.cached)
    return false;
  TakePages(sequence);
  return true;
}

// A request starts with the pages for all its tokens so far.
bool Scheduler::AdmitOldest() {
  if (waiting_.empty() || running() == limits_.sequences) return false;
  Sequence& sequence = waiting_.begin()->second;
  std::vector<Page> found;
  for (std::int64_t index = 0; index < sequence.first_wanted / kPageTokens; ++index) {
    const std::optional<Page> page =
        pool_.Find(pool_.KeyOf(PageBefore(found, index), sequence.TokensOf(index)));
    if (!page) break;
    found.push_back(*page);
  }
  if (windows_) found.resize(windows_->Resumable(found));
  const std::int64_t shared = std::ssize(found) * kPageTokens;
  if (states_) found.resize(states_->Resumable(found));
  const auto is_held = [&](Page page) { return pool_.IsHeld(page); };
  // Each that runs keeps a page to grow into, or else this one would soon be preempted.
  const std::int64_t needed =
      sequence.MissingPages() + running() - std::ranges::count_if(found, is_held);
  if (needed > pool_.available()) return false;
  if (windows_ && !windows_->Admit(found, std::ssize(sequence.tokens), running(), sequence.window))
    return false;
  if (states_) states_->Admit(found, sequence.state);
  if (limits_.reuse_prefixes)
    StatePool::SetLandmarks(shared, std::ssize(sequence.tokens), sequence.state);
  for (const Page page : found) pool_.Hold(page);
  sequence.cached = std::ssize(found) * kPageTokens;
  sequence.pages = std::move(found);
  TakePages(sequence);
  running_.insert(waiting_.extract(waiting_.begin()));
  return true;
}

void Scheduler::PreemptYoungest() {
  const auto youngest = std::prev(running_.end());
  ReleasePages(youngest->second);
  waiting_.insert(running_.extract(youngest));
  ++preemptions_;
}

void Scheduler::TakePages(Sequence& sequence) {
  while (sequence.MissingPages() > 0) sequence.pages.push_back(pool_.Take());
}

// The last go first, since a page is of no use without those before it.
void Scheduler::ReleasePages(Sequence& sequence, bool spoiled) {
  if (windows_) windows_->Release(sequence.window, spoiled);
  if (states_) states_->Release(sequence.state);
  for (const Page page : sequence.pages) {
    if (spoiled) pool_.Forget(page);
  }
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pool_.Release(sequence.pages.back());
  sequence.cached = 0;
}

std::int64_t Scheduler::Reserve(Chunk& chunk, std::int64_t count) {
  Sequence& sequence = running_.at(chunk.id);
  std::int64_t end =
      std::min(chunk.end() + count, (std::ssize(sequence.pages) + pool_.available()) * kPageTokens);
  if (windows_) end = windows_->Extend(end, sequence.window);
  while (std::ssize(sequence.pages) * kPageTokens < end) sequence.pages.push_back(pool_.Take());
  chunk.pages = sequence.pages;
  chunk.window_pages = windows_ ? sequence.window.pages : sequence.pages;
  return end - chunk.end();
}

void Scheduler::Commit(const Chunk& chunk) {
  Sequence& sequence = running_.at(chunk.id);
  for (; sequence.MissingPages() < 0; sequence.pages.pop_back())
    pool_.Release(sequence.pages.back());
  if (windows_) windows_->Trim(std::ssize(sequence.pages), sequence.window);
  sequence.cached = chunk.end();
  sequence.first_wanted = std::max(sequence.first_wanted, sequence.cached);
  std::vector<Page>& pages = sequence.pages;
  const std::int64_t published = limits_.reuse_prefixes ? chunk.end() / kPageTokens : 0;
  for (std::int64_t index = chunk.start / kPageTokens; index < published; ++index) {
    pages[index] = pool_.Publish(pages[index],
                                 pool_.KeyOf(PageBefore(pages, index), sequence.TokensOf(index)));
    if (windows_) windows_->Publish(index, pages[index], sequence.window);
  }
  if (windows_) windows_->Slide(sequence.cached, sequence.window);
  if (!states_) return;
  const auto advance_to = [&](std::int64_t position) {
    states_->Advance(sequence.state);
    if (limits_.reuse_prefixes && position % kPageTokens == 0)
      states_->Publish(position, pages[position / kPageTokens - 1], sequence.state);
  };
  if (chunk.waypoint) advance_to(chunk.waypoint->position);
  advance_to(chunk.end());
}

void Scheduler::Append(RequestId id, Token token) { running_.at(id).tokens.push_back(token); }

void Scheduler::Remove(RequestId id, bool spoiled) {
  waiting_.erase(id);
  const auto removed = running_.extract(id);
  if (!removed.empty()) ReleasePages(removed.mapped(), spoiled);
}

}  // namespace nybble::models
