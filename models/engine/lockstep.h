#ifndef NYBBLE_MODELS_ENGINE_LOCKSTEP_H_
#define NYBBLE_MODELS_ENGINE_LOCKSTEP_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/communicator.h"
#include "nybble/compute_backend.h"

namespace nybble::models {

// Keeps the engines of several ranks alike. Every rank makes each call, and all fail if one does.
// With an empty communicator there is one rank, and nothing is sent.
class Lockstep {
 public:
  // This alone is no collective.
  static absl::StatusOr<Lockstep> Create(ComputeBackend& backend, const Communicator& ranks);

  // The least of the ranks' values. `status` is this rank's so far.
  absl::StatusOr<std::int64_t> Least(const absl::Status& status, std::int64_t value);
  // FailedPrecondition, naming `what`, unless every rank has the same digest.
  absl::Status CheckAlike(const absl::Status& status, std::uint64_t digest, std::string_view what);

 private:
  absl::Status Exchange(const absl::Status& status, std::int64_t value);

  Communicator ranks_;
  std::vector<std::int64_t> values_;  // By rank.
  Buffer buffer_;
  Stream stream_;
};

// Agrees with the other ranks, if there are any.
inline absl::Status AgreeOn(const Communicator& ranks, const absl::Status& status) {
  return ranks.ranks() > 1 ? ranks.Agree(status) : status;
}

// FNV-1a, a word at a time. Unlike Abseil's hashes, it is the same in every process.
constexpr std::uint64_t Digest(std::uint64_t so_far, std::int64_t word) {
  return (so_far ^ static_cast<std::uint64_t>(word)) * 0x100000001B3 + 1;
}

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_LOCKSTEP_H_
