// Weights on the host that are made from others. Most read their rows on demand.

#ifndef NYBBLE_MODELS_CHECKPOINTS_SOURCES_H_
#define NYBBLE_MODELS_CHECKPOINTS_SOURCES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/weights_source.h"

namespace nybble::models {

absl::StatusOr<std::vector<float>> DecodeAll(const WeightsSource& source);
absl::StatusOr<WeightsSource> FromFloats(std::span<const float> values, std::int64_t rows);

// Whether their rows are alike: in format, grouping, inputs and order of inputs.
bool CanJoinRows(const WeightsSource& first, const WeightsSource& second);
// The rows of one matrix and then of another.
absl::StatusOr<WeightsSource> JoinRows(const WeightsSource& first, const WeightsSource& second);
// There must be at least one.
absl::StatusOr<WeightsSource> StackExperts(std::vector<WeightsSource> experts);

// The rows `first`, `first + 2` and so on of each expert.
absl::StatusOr<WeightsSource> AlternateRows(const WeightsSource& whole, int first);
// The same for the columns of a small matrix, which it decodes.
absl::StatusOr<WeightsSource> AlternateColumns(const WeightsSource& whole, int first);
// Each expert of a stack of floats, transposed.
absl::StatusOr<WeightsSource> TransposeExperts(const WeightsSource& whole);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_SOURCES_H_
