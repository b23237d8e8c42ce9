#include "models/checkpoints/sources.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "base/status.h"
#include "base/text.h"

namespace nybble::models {
namespace {

// `like` gives it its order of inputs.
absl::StatusOr<WeightsSource> Derive(const WeightsSource& like, const WeightsInfo& info,
                                     const std::string& name, WeightsSource::RowReader read) {
  const std::span order = like.input_order();
  NYBBLE_ASSIGN_OR_RETURN(
      const WeightsSource source,
      WeightsSource::FromReader(info, std::move(read), {order.begin(), order.end()}));
  return source.Named(name);
}

// Calls `read(part, its first row, bytes)` for each part that the rows touch. A part has
// `part_rows` rows, and the last of the `parts` may have more.
template <typename Read>
absl::Status ReadByParts(std::int64_t row, std::span<std::byte> bytes, std::int64_t row_bytes,
                         std::int64_t parts, std::int64_t part_rows, const Read& read) {
  while (!bytes.empty()) {
    const std::int64_t part = std::min(row / part_rows, parts - 1);
    std::int64_t count = std::ssize(bytes) / row_bytes;
    if (part != parts - 1) count = std::min(count, part_rows - row % part_rows);
    NYBBLE_RETURN_IF_ERROR(read(part, row - part * part_rows, bytes.first(count * row_bytes)));
    bytes = bytes.subspan(count * row_bytes);
    row += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<WeightsSource> Concatenate(const WeightsInfo& info, const std::string& name,
                                          std::vector<WeightsSource> parts) {
  const WeightsSource first = parts.front();
  return Derive(first, info, name,
                [parts = std::move(parts), info](std::int64_t row, std::span<std::byte> bytes) {
                  return ReadByParts(
                      row, bytes, RowBytes(info), std::ssize(parts), parts.front().info().outputs,
                      [&](std::int64_t part, std::int64_t from, std::span<std::byte> some) {
                        return parts[part].ReadRows(from, some);
                      });
                });
}

// Any row needs the whole of its expert, so the latest one is kept until its last row is read.
class Transposer {
 public:
  explicit Transposer(WeightsSource whole) : whole_(std::move(whole)) {}

  absl::Status Read(std::int64_t expert, std::int64_t first_row, std::span<std::byte> bytes) {
    const WeightsInfo& info = whole_.info();
    const std::int64_t size = RowBytes(info) / info.inputs;
    const std::int64_t count = std::ssize(bytes) / (info.outputs * size);
    const std::lock_guard lock(mutex_);
    if (held_ != expert) {
      held_ = -1;
      stored_.resize(info.outputs * RowBytes(info));
      NYBBLE_RETURN_IF_ERROR(whole_.ReadRows(expert * info.outputs, stored_));
      held_ = expert;
    }
    for (std::int64_t row = 0; row < count; ++row) {
      for (std::int64_t column = 0; column < info.outputs; ++column) {
        std::copy_n(&stored_[(column * info.inputs + first_row + row) * size], size,
                    &bytes[(row * info.outputs + column) * size]);
      }
    }
    if (first_row + count == info.inputs) {
      held_ = -1;
      stored_ = std::vector<std::byte>();
    }
    return absl::OkStatus();
  }

 private:
  const WeightsSource whole_;
  std::mutex mutex_;
  std::int64_t held_ = -1;
  std::vector<std::byte> stored_;
};

}  // namespace

absl::StatusOr<std::vector<float>> DecodeAll(const WeightsSource& source) {
  std::vector<float> values(source.info().rows() * source.info().inputs);
  NYBBLE_RETURN_IF_ERROR(source.DecodeRows(0, values));
  return values;
}

absl::StatusOr<WeightsSource> FromFloats(std::span<const float> values, std::int64_t rows) {
  const std::span bytes = std::as_bytes(values);
  return WeightsSource::Own({Format::kF32, rows, std::ssize(values) / rows},
                            {bytes.begin(), bytes.end()});
}

bool CanJoinRows(const WeightsSource& first, const WeightsSource& second) {
  WeightsInfo info = first.info();
  info.outputs = second.info().outputs;
  return info == second.info() && info.experts == 1 &&
         std::ranges::equal(first.input_order(), second.input_order());
}

absl::StatusOr<WeightsSource> JoinRows(const WeightsSource& first, const WeightsSource& second) {
  if (!CanJoinRows(first, second)) {
    return InvalidArgument("%s and %s have unlike rows", Quoted(first.name()),
                           Quoted(second.name()));
  }
  WeightsInfo info = first.info();
  info.outputs += second.info().outputs;
  return Concatenate(info, first.name() + " + " + second.name(), {first, second});
}

absl::StatusOr<WeightsSource> StackExperts(std::vector<WeightsSource> experts) {
  const WeightsSource first = experts.front();
  for (const WeightsSource& expert : experts) {
    if (expert.info() == first.info() && CanJoinRows(first, expert)) continue;
    return Unimplemented(
        "the experts %s and %s differ in shape, in format or, as with act-order, in the order of "
        "their inputs",
        Quoted(first.name()), Quoted(expert.name()));
  }
  WeightsInfo info = first.info();
  info.experts = std::ssize(experts);
  return Concatenate(info, first.name(), std::move(experts));
}

absl::StatusOr<WeightsSource> AlternateRows(const WeightsSource& whole, int first) {
  WeightsInfo info = whole.info();
  if (info.outputs % 2 != 0) {
    return DataLoss("tensor %s has an odd number of rows", Quoted(whole.name()));
  }
  info.outputs /= 2;
  return Derive(whole, info, whole.name(), [=](std::int64_t row, std::span<std::byte> bytes) {
    const std::int64_t row_bytes = RowBytes(info);
    std::vector<std::byte> both(2 * bytes.size());
    NYBBLE_RETURN_IF_ERROR(whole.ReadRows(2 * row, both));
    for (std::int64_t at = 0; at < std::ssize(bytes); at += row_bytes) {
      std::copy_n(&both[2 * at + first * row_bytes], row_bytes, &bytes[at]);
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<WeightsSource> AlternateColumns(const WeightsSource& whole, int first) {
  if (whole.info().inputs % 2 != 0) {
    return DataLoss("tensor %s has an odd number of columns", Quoted(whole.name()));
  }
  NYBBLE_ASSIGN_OR_RETURN(std::vector<float> values, DecodeAll(whole));
  for (std::size_t i = 0; i < values.size() / 2; ++i) values[i] = values[2 * i + first];
  values.resize(values.size() / 2);
  NYBBLE_ASSIGN_OR_RETURN(const WeightsSource half, FromFloats(values, whole.info().rows()));
  return half.Named(whole.name());
}

absl::StatusOr<WeightsSource> TransposeExperts(const WeightsSource& whole) {
  WeightsInfo info = whole.info();
  std::swap(info.outputs, info.inputs);
  const auto transposer = std::make_shared<Transposer>(whole);
  return Derive(whole, info, whole.name(), [=](std::int64_t row, std::span<std::byte> bytes) {
    return ReadByParts(row, bytes, RowBytes(info), info.experts, info.outputs,
                       std::bind_front(&Transposer::Read, transposer.get()));
  });
}

}  // namespace nybble::models
