#include "tools/bench/method.h"

#include <algorithm>

#include "base/status.h"

namespace nybble::bench {
namespace {

constexpr int kMostCopies = 256;
constexpr int kFewestReplays = 3;
constexpr int kMostReplays = 41;

// From this many rows arithmetic is the limit, and a short chain serves.
constexpr std::int64_t kManyRows = 512;
constexpr int kCopiesForManyRows = 8;

int Fit(double seconds, double seconds_each, int fewest, int most) {
  return static_cast<int>(std::clamp<double>(seconds / std::max(seconds_each, 1e-9), fewest, most));
}

}  // namespace

int CountCopies(std::int64_t bytes, std::int64_t memory_bytes) {
  return static_cast<int>(std::clamp<std::int64_t>(memory_bytes / bytes, 1, kMostCopies));
}

absl::StatusOr<double> MeasureMicroseconds(const Chain& chain, int copies, std::int64_t rows,
                                           double seconds) {
  if (rows >= kManyRows) copies = std::min(copies, kCopiesForManyRows);
  NYBBLE_ASSIGN_OR_RETURN(const std::vector<double> trial, chain(1, 1));
  const int length = Fit(seconds / kFewestReplays, trial[0], 1, copies);
  const int replays = Fit(seconds, trial[0] * length, kFewestReplays, kMostReplays) | 1;
  NYBBLE_ASSIGN_OR_RETURN(std::vector<double> times, chain(length, replays));
  std::ranges::sort(times);
  return times[times.size() / 2] / length * 1e6;
}

}  // namespace nybble::bench
