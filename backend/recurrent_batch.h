// Where the tokens and the states of a recurrent operation's sequences lie. Every backend goes by
// these types, on the device.

#ifndef NYBBLE_BACKEND_RECURRENT_BATCH_H_
#define NYBBLE_BACKEND_RECURRENT_BATCH_H_

#include <cstdint>

#include "backend/ragged_batch.h"
#include "nybble/operations.h"

namespace nybble {

// One sequence's part of a batch. There is nothing to do unless `count` is positive.
struct RecurrentRows {
  static constexpr int kOutOfRange = -1;

  int first = 0;
  int count = kOutOfRange;
  int source = kZeroState;
  int destination = 0;
};

struct RecurrentBatch {
  const std::int32_t* offsets;
  const std::int32_t* sources;
  const std::int32_t* destinations;
  int sequences;
  int rows;
  int states;

  template <typename Recurrence>
  static RecurrentBatch Of(const Recurrence& op) {
    const auto ids = [](const TensorView& view) {
      return static_cast<const std::int32_t*>(view.data);
    };
    return {ids(op.offsets),
            ids(op.sources),
            ids(op.destinations),
            static_cast<int>(op.sources.columns),
            static_cast<int>(op.y.rows),
            static_cast<int>(op.states.rows)};
  }

  constexpr RecurrentRows RowsOf(int sequence) const {
    const int first = offsets[sequence];
    const int end = offsets[sequence + 1];
    const int source = sources[sequence];
    const int destination = destinations[sequence];
    if (first < 0 || end < first || end > rows) return {};
    if (end == first) return {.count = 0};
    if (source < kZeroState || source >= states || destination < 0 || destination >= states)
      return {};
    return {first, end - first, source, destination};
  }

  // It has that row, unless no sequence does.
  constexpr RecurrentRows RowsAround(int row) const {
    const RaggedBatch ragged = {.offsets = offsets, .sequences = sequences};
    return RowsOf(ragged.LastWhere([row](int /*sequence*/, int offset) { return offset <= row; }));
  }
};

}  // namespace nybble

#endif  // NYBBLE_BACKEND_RECURRENT_BATCH_H_
