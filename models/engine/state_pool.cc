#include "models/engine/state_pool.h"

#include <algorithm>
#include <utility>

namespace nybble::models {

std::int64_t StatePool::Resumable(std::span<const Page> global) const {
  std::int64_t count = std::ssize(global);
  while (count != 0 && !pool_.Find(global_->KeyBeside(global[count - 1]))) --count;
  return count;
}

void StatePool::Admit(std::span<const Page> global, Track& track) {
  if (global.empty()) return;
  track.current = *pool_.Find(global_->KeyBeside(global.back()));
  pool_.Hold(track.current);
}

void StatePool::SetLandmarks(std::int64_t shared, std::int64_t length, Track& track) {
  // A chat's next prompt may lack this one's last few tokens, such as those that open reasoning.
  constexpr std::int64_t kUnsureTokens = 8;
  track.landmarks = {shared, (length - kUnsureTokens) / kPageTokens * kPageTokens};
  std::ranges::sort(track.landmarks);
}

std::int64_t StatePool::Extend(std::int64_t start, std::int64_t end, Track& track) {
  if (!track.next) track.next = pool_.Take();
  if (track.waypoint) pool_.Release(GiveUpWaypoint(track));
  for (const std::int64_t landmark : track.landmarks) {
    if (landmark <= (track.waypoint ? track.waypoint->position : start) || landmark >= end)
      continue;
    if (!std::exchange(offers_waypoint_, false)) return landmark;
    track.waypoint = {landmark, pool_.Take()};
  }
  return end;
}

Page StatePool::GiveUpWaypoint(Track& track) {
  offers_waypoint_ = true;
  return std::exchange(track.waypoint, std::nullopt)->state;
}

void StatePool::Advance(Track& track) {
  if (track.current != kZeroState) pool_.Release(track.current);
  track.current = track.waypoint ? GiveUpWaypoint(track) : *std::exchange(track.next, std::nullopt);
}

void StatePool::Publish(std::int64_t position, Page global, Track& track) {
  if (const auto earlier = track.latest ? pool_.Find(*track.latest) : std::nullopt) {
    pool_.Hold(*earlier);
    pool_.Forget(*earlier);
    pool_.Release(*earlier);
  }
  const PagePool::Key key = global_->KeyBeside(global);
  const bool lasts = pool_.Find(key) || std::ranges::count(track.landmarks, position) != 0;
  track.latest = lasts ? std::nullopt : std::optional(key);
  track.current = pool_.Publish(track.current, key);
}

// A spoiled state needs no forgetting, since the page through which it is found is forgotten.
void StatePool::Release(Track& track) {
  if (track.current != kZeroState) pool_.Release(track.current);
  if (track.waypoint) pool_.Release(GiveUpWaypoint(track));
  if (track.next) pool_.Release(*track.next);
  track = {};
}

}  // namespace nybble::models
