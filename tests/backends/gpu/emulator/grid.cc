#include "tests/backends/gpu/emulator/grid.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "base/arithmetic.h"

namespace nybble::gpu::emulator {

Place place;

namespace {

using Fiber = boost::context::fiber;

enum class Stop { kLanes, kWave, kBlock, kCluster, kEnd };

// Lanes that have passed a meeting offer to the next while others still read the last.
struct Meeting {
  Offers offers[2];
  int next = 0;

  const Offers& Join(Stop where, int lane, const Offer& offer);
  void Close() { next ^= 1; }
};

// These belong to the one grid that is running.
Fiber scheduler;
Stop stop;
const char* fault;
Meeting of_group;
Meeting of_wave;
std::vector<Mail> mail;
std::int64_t grids_run = 0;

void StopAt(Stop where) {
  stop = where;
  scheduler = std::move(scheduler).resume();
}

const Offers& Meeting::Join(Stop where, int lane, const Offer& offer) {
  offers[next][lane] = offer;
  StopAt(where);
  return offers[next ^ 1];
}

unsigned InTurn(unsigned index, unsigned count) {
  return place.grid.wave_lanes == kLanes ? index : count - 1 - index;
}

// Until its lanes must meet others, or end.
Stop RunGroup(std::vector<Fiber>& threads, unsigned group) {
  while (true) {
    Stop first = Stop::kEnd;
    for (unsigned i = 0; i < kLanes; ++i) {
      place.thread = group * kLanes + InTurn(i, kLanes);
      Fiber& thread = threads[place.thread];
      stop = Stop::kEnd;
      if (thread) thread = std::move(thread).resume();
      if (i == 0) first = stop;
      if (stop != first) Fault("the lanes of a group did not make the same calls");
    }
    if (first != Stop::kLanes || fault != nullptr) return first;
    of_group.Close();
  }
}

// Until its lanes reach the block's barrier, or end. The last wave may have only one group.
Stop RunWave(std::vector<Fiber>& threads, unsigned wave) {
  const unsigned whole = place.grid.wave_lanes / kLanes;
  const unsigned groups = std::min(whole, place.grid.threads / kLanes - wave * whole);
  while (true) {
    const Stop first = RunGroup(threads, wave * whole + InTurn(0, groups));
    if (groups > 1 && RunGroup(threads, wave * whole + InTurn(1, groups)) != first)
      Fault("the groups of a wave did not make the same calls");
    if (first == Stop::kWave && groups != whole) Fault("half of a wave is missing");
    if (first != Stop::kWave || fault != nullptr) return first;
    of_wave.Close();
    ++place.wave_meetings;
  }
}

class Block {
 public:
  Block(unsigned index, const std::function<void()>& kernel) : index_(index) {
    static boost::context::pooled_fixedsize_stack stacks(64 << 10);
    for (Fiber& thread : threads_) {
      thread = Fiber(std::allocator_arg, stacks, [&kernel](Fiber&& caller) {
        scheduler = std::move(caller);
        kernel();
        stop = Stop::kEnd;
        return std::move(scheduler);
      });
    }
  }

  // Until it ends or waits for its cluster. Returns whether it has ended.
  bool Run() {
    place.block = index_;
    place.shared_memory = shared_.data();
    const unsigned waves = CeilDiv(place.grid.threads, place.grid.wave_lanes);
    bool has_ended = true;
    for (unsigned waiting = waves; waiting != 0 && fault == nullptr;) {
      waiting = 0;
      for (unsigned i = 0; i < waves && fault == nullptr; ++i) {
        const Stop where = RunWave(threads_, InTurn(i, waves));
        waiting += where == Stop::kBlock ? 1 : 0;
        has_ended &= where != Stop::kCluster;
      }
      if (waiting % waves != 0) Fault("only part of a block reached a barrier");
    }
    if (std::count(shared_.end() - kGuardBytes, shared_.end(), 0xFF) != kGuardBytes)
      Fault("a block wrote past its shared memory");
    has_ended_ = has_ended;
    return has_ended;
  }

  const std::uint8_t* shared_memory() const {
    if (has_ended_) Fault("a block read the memory of one that had ended");
    return shared_.data();
  }

 private:
  static constexpr int kGuardBytes = 4096;

  unsigned index_;
  bool has_ended_ = false;
  std::vector<Fiber> threads_ = std::vector<Fiber>(place.grid.threads);
  std::vector<std::uint8_t> shared_ =
      std::vector<std::uint8_t>(place.grid.shared_bytes + kGuardBytes, 0xFF);
};

std::deque<Block> blocks;  // Of the cluster that is running.

void RunCluster(unsigned cluster, const std::function<void()>& kernel) {
  const unsigned size = place.grid.cluster_blocks;
  mail.assign(size, {});
  for (unsigned rank = 0; rank < size; ++rank) blocks.emplace_back(cluster * size + rank, kernel);
  for (bool has_ended = false; !has_ended && fault == nullptr;) {
    has_ended = true;
    for (Block& block : blocks) has_ended &= block.Run();
  }
  for (const Mail& each : mail) {
    if (!each.floats.empty() && !each.is_delivered)
      Fault("a block ended before its inbox was full");
  }
  blocks.clear();
}

}  // namespace

absl::Status RunGrid(const Grid& grid, const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const bool is_valid = grid.blocks != 0 && grid.threads != 0 && grid.threads <= kMaxThreads &&
                        grid.threads % kLanes == 0 && grid.blocks % grid.cluster_blocks == 0;
  fault = is_valid ? nullptr : "the grid's size is not valid";
  place.grid = grid;
  ++grids_run;
  const unsigned clusters = grid.blocks / grid.cluster_blocks;
  for (unsigned i = 0; i < clusters && fault == nullptr; ++i)
    RunCluster(InTurn(i, clusters), kernel);
  return fault == nullptr ? absl::OkStatus() : absl::InternalError(fault);
}

std::int64_t GridsRun() { return grids_run; }

void SyncBlock() { StopAt(Stop::kBlock); }

Mail& MailOf(unsigned rank) { return mail.at(rank); }
const std::uint8_t* SharedMemoryOf(unsigned rank) { return blocks.at(rank).shared_memory(); }
void LetClusterRun() { StopAt(Stop::kCluster); }

void Fault(const char* what) {
  if (fault == nullptr) fault = what;
}

const Offers& Exchange(const Offer& offer) {
  return of_group.Join(Stop::kLanes, static_cast<int>(place.thread % kLanes), offer);
}

const Offers& ExchangeInWave(const Offer& offer) {
  return of_wave.Join(Stop::kWave, static_cast<int>(place.thread) % place.grid.wave_lanes, offer);
}

}  // namespace nybble::gpu::emulator
