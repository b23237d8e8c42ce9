#include "models/engine/lockstep.h"

#include <algorithm>

#include "base/status.h"

namespace nybble::models {

absl::StatusOr<Lockstep> Lockstep::Create(ComputeBackend& backend, const Communicator& ranks) {
  Lockstep lockstep;
  lockstep.ranks_ = ranks;
  lockstep.values_.resize(std::max(1, ranks.ranks()));
  if (ranks.ranks() <= 1) return lockstep;
  NYBBLE_ASSIGN_OR_RETURN(lockstep.buffer_, backend.Allocate(ranks.ranks() * sizeof(std::int64_t)));
  NYBBLE_ASSIGN_OR_RETURN(lockstep.stream_, backend.CreateStream());
  return lockstep;
}

absl::Status Lockstep::Exchange(const absl::Status& status, std::int64_t value) {
  values_.front() = value;
  if (values_.size() == 1) return status;
  const TensorView all = buffer_.View(DType::kI32, ranks_.ranks(), 2);
  const TensorView own = all.Rows(ranks_.rank(), 1);
  // No step is left out after a failure, or the other ranks would wait for it.
  absl::Status outcome = status;
  outcome.Update(stream_.Run(Upload{.from = std::as_bytes(std::span(&value, 1)), .to = own.data}));
  outcome.Update(ranks_.AllGather(stream_, own, all));
  outcome.Update(
      stream_.Run(Download{.from = all.data, .to = std::as_writable_bytes(std::span(values_))}));
  outcome.Update(stream_.Synchronize());
  return ranks_.Agree(outcome);
}

absl::StatusOr<std::int64_t> Lockstep::Least(const absl::Status& status, std::int64_t value) {
  NYBBLE_RETURN_IF_ERROR(Exchange(status, value));
  return std::ranges::min(values_);
}

absl::Status Lockstep::CheckAlike(const absl::Status& status, std::uint64_t digest,
                                  std::string_view what) {
  NYBBLE_RETURN_IF_ERROR(Exchange(status, static_cast<std::int64_t>(digest)));
  if (std::ranges::count(values_, values_.front()) == std::ssize(values_)) return absl::OkStatus();
  return FailedPrecondition("the ranks differ in %s", what);
}

}  // namespace nybble::models
