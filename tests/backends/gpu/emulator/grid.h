// Runs a kernel's threads on the host, as fibers. A thread runs until it meets others, so one that
// lacks a barrier sees stale memory every time.

#ifndef NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_GRID_H_
#define NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_GRID_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "backends/gpu/packed_layout.h"

namespace nybble::gpu::emulator {

inline constexpr int kMaxThreads = 1024;

// Of a chip's matrix instructions.
struct Quirks {
  bool flushes_subnormals = false;
  bool has_wrong_lane = false;
};

struct Grid {
  unsigned blocks;
  unsigned threads;
  int shared_bytes;
  int wave_lanes;  // With 64, threads also run in the opposite order.
  Quirks quirks;
  unsigned cluster_blocks = 1;
};

// One grid runs at a time. It fails if lanes that must meet part ways, if a block writes past its
// shared memory, or if a thread calls `Fault`.
absl::Status RunGrid(const Grid& grid, const std::function<void()>& kernel);

std::int64_t GridsRun();

// The rest is for a running thread.

struct Place {
  Grid grid;
  unsigned block;
  unsigned thread;
  std::uint64_t wave_meetings;  // So far, so that the lanes of one can share work.
  std::uint8_t* shared_memory;  // It starts as NaN.
};
extern Place place;

void SyncBlock();
void Fault(const char* what);

// What a block of this cluster has been sent: see inbox.h.
struct Mail {
  bool is_open = false;
  bool is_delivered = false;
  std::size_t expected_bytes = 0;
  std::vector<std::pair<std::ptrdiff_t, float>> floats;  // By their distance from the inbox.
};
Mail& MailOf(unsigned rank);
// It is a fault if that block has ended.
const std::uint8_t* SharedMemoryOf(unsigned rank);
// Until each of its other blocks has ended or called this.
void LetClusterRun();

// These wait for the other lanes of the group, or of the wave, and return what each offered.
using Offer = std::array<std::uint32_t, 16>;
using Offers = std::array<Offer, 2 * kLanes>;
const Offers& Exchange(const Offer& offer);
const Offers& ExchangeInWave(const Offer& offer);

}  // namespace nybble::gpu::emulator

#endif  // NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_GRID_H_
