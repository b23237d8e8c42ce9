#ifndef NYBBLE_MODELS_ENGINE_STATE_POOL_H_
#define NYBBLE_MODELS_ENGINE_STATE_POOL_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "models/engine/page_pool.h"

namespace nybble::models {

// The states of the layers with a delta net, each of which is a page of a pool of their own. A step
// reads one and writes another, so that it can be tried again, and so that the old one can be kept.
//
// A state cannot be cut back, so a text can go on only from a place whose state was kept. That is
// the end of a page of keys and values, through which it is found. A sequence keeps the latest such
// state, and those at its landmarks.
class StatePool {
 public:
  // A state that a chunk leaves at a landmark on its way, so that it need not end there.
  struct Waypoint {
    std::int64_t position;
    Page state;
  };

  // One sequence's.
  struct Track {
    Page current = kZeroState;
    std::optional<Waypoint> waypoint = {};
    std::optional<Page> next = {};
    std::optional<PagePool::Key> latest = {};  // Of the state that the next one kept will replace.
    // Where its text parts from one that is cached, and near the end of its prompt.
    std::array<std::int64_t, 2> landmarks = {};
  };

  // `global` must outlive it. There must be two states for each of the sequences.
  StatePool(const PagePool& global, std::int64_t states, std::int64_t sequences)
      : global_(&global), pool_(states), offers_waypoint_(states > 2 * sequences) {}

  std::int64_t held() const { return pool_.held(); }

  // The most of a text's first global pages after which it can go on.
  std::int64_t Resumable(std::span<const Page> global) const;
  // Starts after those pages, which are resumable.
  void Admit(std::span<const Page> global, Track& track);
  // For a text of `length` tokens, of which the cache has `shared`.
  static void SetLandmarks(std::int64_t shared, std::int64_t length, Track& track);
  // Takes the states for a chunk to write. Returns where that must end, at `end` or before.
  std::int64_t Extend(std::int64_t start, std::int64_t end, Track& track);
  // The chunk has been computed. This goes to its waypoint, or with none left, to its end.
  void Advance(Track& track);
  // Lets the current state be found. It is at `position`, which is the end of that page.
  void Publish(std::int64_t position, Page global, Track& track);
  void Release(Track& track);

 private:
  Page GiveUpWaypoint(Track& track);

  const PagePool* global_;
  PagePool pool_;
  // One sequence has a waypoint at a time, since each costs the layers further launches. A batch
  // with several prompts seldom needs an extra step for their ends.
  bool offers_waypoint_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_STATE_POOL_H_
