// One row of `Sample`, for the CPU and for GPUs.
//
// Nothing is sorted. Each column gets an exponential random number from the seed, and the one with
// the largest weight over its number wins, which is a draw from the softmax. If top-p would have
// dropped the winner, the race is run again among the likelier columns, with the same numbers.
//
// A `Team` is the threads that share the row. All of them make every call:
//
//   Sum                           the type in which one thread adds weights
//   ForEach(view, row, visit)     visit(column, value) for this thread's columns, ascending
//   ForEachIndex(count, visit)    shares any other work
//   Best, Total                   merge what the threads found, and give it to all
//   KthLargest(view, row, k)
//   Read(settings), At(view, row, column), Sync, IsLeader

#ifndef NYBBLE_BACKEND_ROW_SAMPLER_H_
#define NYBBLE_BACKEND_ROW_SAMPLER_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "backend/sample_call.h"
#include "base/device_code.h"

namespace nybble {

// The best is the largest, and of those the one in the lowest column.
struct Ranked {
  float value = -INFINITY;
  int column = -1;
};

template <typename Team>
class RowSampler {
 public:
  NYBBLE_DEVICE RowSampler(const SampleCall& call, std::int64_t row, const Team& team)
      : call_(call), row_(row), team_(team) {}

  // Returns false if a setting is out of range.
  NYBBLE_DEVICE bool Run() const {
    const bool is_valid = IsValid();
    int chosen = Sample::kNotFinite;
    if (is_valid) {
      const Ranked top = Largest(call_.logits);
      if (fabsf(top.value) <= FLT_MAX) chosen = Choose(top);
      if (chosen >= 0 && settings_.likeliest >= 0) Score(chosen, top);
    }
    if (team_.IsLeader()) call_.ids[row_] = chosen;
    return is_valid;
  }

 private:
  using Sum = typename Team::Sum;

  struct Race {
    int winner;
    float weight;  // Of all that ran.
  };

  // SplitMix64's.
  static constexpr std::uint64_t kIncrement = 0x9E3779B97F4A7C15;
  static NYBBLE_DEVICE std::uint64_t Mix(std::uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  template <typename T>
  static NYBBLE_DEVICE T& In(const TensorView& view, std::int64_t row, std::int64_t column = 0) {
    return *static_cast<T*>(view.Address(row, column));
  }
  NYBBLE_DEVICE const LogitEdit& EditAt(int index) const {
    return In<LogitEdit>(call_.edits, std::int64_t{settings_.first_edit} + index);
  }

  NYBBLE_DEVICE bool IsValid() const {
    const SampleSettings& s = settings_;
    const auto is_index = [](int index, std::int64_t end) { return index >= -1 && index < end; };
    const std::int64_t columns = call_.logits.columns;
    const bool fits = s.temperature >= 0 && s.temperature <= FLT_MAX && s.top_k >= 0 &&
                      s.top_p >= 0 && s.top_p <= 1 && s.min_p >= 0 && s.min_p <= 1 &&
                      is_index(s.forced, columns) && is_index(s.mask, call_.masks.rows) &&
                      is_index(s.likeliest, call_.scores.columns) && s.first_edit >= 0 &&
                      s.edit_count >= 0 && s.edit_count <= call_.edits.rows - s.first_edit;
    if (!fits || s.edit_count == 0) return fits;
    Sum faults = 0;
    team_.ForEachIndex(s.edit_count, [&](int index) {
      const LogitEdit& edit = EditAt(index);
      const bool is_valid = edit.column > (index == 0 ? -1 : EditAt(index - 1).column) &&
                            edit.column < columns && edit.penalty > 0 && edit.penalty <= FLT_MAX &&
                            edit.bias <= FLT_MAX;
      if (!is_valid) faults = 1;
    });
    return team_.Total(faults) == 0;
  }

  // A NaN counts as infinity.
  NYBBLE_DEVICE Ranked Largest(const TensorView& logits) const {
    Ranked best;
    team_.ForEach(logits, row_, [&](int column, float logit) {
      const float value = fminf(logit, INFINITY);
      if (value > best.value) best = {value, column};
    });
    return team_.Best(best);
  }

  NYBBLE_DEVICE int Choose(Ranked top) const {
    if (settings_.forced >= 0) return settings_.forced;
    TensorView logits = call_.logits;
    if (settings_.edit_count != 0 || settings_.mask >= 0) {
      Edit();
      logits = call_.edited;
      top = Largest(logits);
      if (top.column < 0) return Sample::kNoneAllowed;
      if (top.value > FLT_MAX) return Sample::kNotFinite;
    }
    return settings_.temperature < FLT_MIN ? top.column : Draw(logits, top.value);
  }

  NYBBLE_DEVICE void Edit() const {
    float* edited = &In<float>(call_.edited, row_);
    team_.ForEach(call_.logits, row_, [&](int column, float logit) {
      const bool is_allowed =
          settings_.mask < 0 ||
          ((&In<std::uint32_t>(call_.masks, settings_.mask))[column / 32] >> column % 32 & 1) != 0;
      edited[column] = is_allowed ? logit : -INFINITY;
    });
    team_.Sync();
    team_.ForEachIndex(settings_.edit_count, [&](int index) {
      const LogitEdit& edit = EditAt(index);
      float& logit = edited[edit.column];
      logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.bias;
    });
    team_.Sync();
  }

  NYBBLE_DEVICE int Draw(const TensorView& logits, float largest) const {
    float lowest = -FLT_MAX;
    if (settings_.top_k != 0 && settings_.top_k < logits.columns) {
      lowest = fmaxf(lowest, team_.KthLargest(logits, row_, settings_.top_k));
    }
    float kept_weight = 0;
    for (int winner = -1;;) {
      const Race race = RunRace(logits, largest, lowest);
      if (winner < 0) {
        kept_weight = settings_.top_p * race.weight;
      } else if (race.weight < kept_weight) {
        return winner;
      }
      winner = race.winner;
      const float logit = team_.At(logits, row_, winner);
      if (settings_.top_p == 1 || logit == largest) return winner;
      lowest = nextafterf(logit, INFINITY);
    }
  }

  // Among the logits from `lowest` up.
  NYBBLE_DEVICE Race RunRace(const TensorView& logits, float largest, float lowest) const {
    const std::uint64_t seed = std::uint64_t{settings_.seed_high} << 32 | settings_.seed_low;
    const std::uint64_t stream = Mix(Mix(seed + kIncrement) + settings_.step);
    const float inverse = 1 / settings_.temperature;
    Ranked best;
    Sum total = 0;
    team_.ForEach(logits, row_, [&](int column, float logit) {
      if (logit < lowest) return;
      const float weight = logit == largest ? 1 : expf(fmaxf((logit - largest) * inverse, -200));
      total += weight;
      const auto bits = static_cast<std::uint32_t>(Mix(stream + column * kIncrement) >> 32);
      const float uniform = (static_cast<float>(bits) + 0.5F) * 0x1p-32F;
      // The exponential is at least the uniform, which spares most columns their logarithm.
      if (weight < settings_.min_p || weight < best.value * uniform) return;
      const float speed = weight / -log1pf(-uniform);
      if (speed > best.value) best = {speed, column};
    });
    return {team_.Best(best).column, team_.Total(total)};
  }

  NYBBLE_DEVICE void Score(int chosen, Ranked top) const {
    const TensorView& logits = call_.logits;
    Sum total = 0;
    team_.ForEach(logits, row_,
                  [&](int /*column*/, float logit) { total += expf(logit - top.value); });
    const float logarithm = logf(team_.Total(total));
    const auto write = [&](int index, float logit) {
      if (team_.IsLeader()) In<float>(call_.scores, row_, index) = logit - top.value - logarithm;
    };
    write(0, team_.At(logits, row_, chosen));
    Ranked last = top;
    for (int rank = 0; rank < settings_.likeliest; ++rank) {
      if (rank != 0) last = NextAfter(last);
      if (team_.IsLeader()) In<std::int32_t>(call_.likeliest, row_, rank) = last.column;
      write(1 + rank, last.value);
    }
  }

  NYBBLE_DEVICE Ranked NextAfter(Ranked last) const {
    Ranked best;
    team_.ForEach(call_.logits, row_, [&](int column, float logit) {
      const bool is_after = logit < last.value || (logit == last.value && column > last.column);
      if (is_after && logit > best.value) best = {logit, column};
    });
    return team_.Best(best);
  }

  const SampleCall& call_;
  const std::int64_t row_;
  const Team& team_;
  const SampleSettings settings_ = team_.Read(In<SampleSettings>(call_.settings, row_));
};

}  // namespace nybble

#endif  // NYBBLE_BACKEND_ROW_SAMPLER_H_
