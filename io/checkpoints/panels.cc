#include "io/checkpoints/panels.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble {
namespace {

constexpr std::int64_t kLeastReadBytes = 16 << 10;  // Below this the calls cost more than the copy.
constexpr std::int64_t kLeastPanelBytes = 1 << 20;
constexpr std::int64_t kMostPanelBytes = 30 << 20;
constexpr std::int64_t kMostKeptBytes = 256 << 20;  // For threads that each read their own part.

std::int64_t ChoosePanelOutputs(const LinedArray& codes) {
  const std::int64_t bytes =
      std::clamp(codes.lines * kLeastReadBytes, kLeastPanelBytes, kMostPanelBytes);
  return RoundUp(CeilDiv(8 * bytes, codes.lines * codes.output_bits), kTileOutputs);
}

}  // namespace

PanelReader::PanelReader(std::array<LinedArray, Panel::kArrays> arrays, std::int64_t outputs)
    : arrays_(std::move(arrays)),
      outputs_(outputs),
      panel_outputs_(ChoosePanelOutputs(arrays_[0])) {}

absl::StatusOr<std::shared_ptr<const Panel>> PanelReader::Take(std::int64_t first_row,
                                                               std::int64_t rows) {
  const std::int64_t expert = first_row / outputs_;
  const std::int64_t first = first_row % outputs_ / panel_outputs_ * panel_outputs_;
  const std::int64_t start = expert * outputs_ + first;
  const std::int64_t size = std::min(panel_outputs_, outputs_ - first);
  const std::int64_t taken = std::min(rows, start + size - first_row);
  if (taken == size || arrays_[0].data.memory() != nullptr) return Read(expert, first);

  const std::lock_guard lock(mutex_);
  auto kept = std::ranges::find(kept_, start, [](const Kept& k) { return k.panel->first_row; });
  if (kept == kept_.end()) {
    const std::int64_t panel_bytes = arrays_[0].lines * panel_outputs_ * arrays_[0].output_bits / 8;
    if (std::ssize(kept_) > kMostKeptBytes / panel_bytes) kept_.erase(kept_.begin());
    NYBBLE_ASSIGN_OR_RETURN(std::shared_ptr<const Panel> fresh, Read(expert, first));
    kept = kept_.insert(kept_.end(), {std::move(fresh), size});
  }
  std::shared_ptr<const Panel> panel = kept->panel;
  kept->rows_left -= taken;
  if (kept->rows_left <= 0) kept_.erase(kept);
  return panel;
}

absl::StatusOr<std::shared_ptr<const Panel>> PanelReader::Read(std::int64_t expert,
                                                               std::int64_t first) const {
  auto panel = std::make_shared<Panel>();
  panel->first_row = expert * outputs_ + first;
  panel->outputs = std::min(panel_outputs_, outputs_ - first);
  for (int i = 0; i < Panel::kArrays; ++i) {
    const LinedArray& array = arrays_[i];
    if (array.data.empty()) continue;
    const std::int64_t skipped = first * array.output_bits / 8;
    const std::int64_t start = expert * array.lines * array.line_bytes + skipped;
    if (array.data.memory() != nullptr) {
      panel->strips[i] = {reinterpret_cast<const std::uint8_t*>(array.data.memory() + start),
                          array.line_bytes};
      continue;
    }
    const bool to_end = first + panel->outputs == outputs_ || array.output_bits == 0;
    const std::int64_t width =
        to_end ? array.line_bytes - skipped : panel->outputs * array.output_bits / 8;
    // Whole lines are one read. Others are spread out, so that they fall in different cache sets.
    const bool whole = width == array.line_bytes;
    const std::int64_t stride = whole ? width : RoundUp(width, 128) + 64;
    panel->storage[i] = std::make_unique_for_overwrite<std::byte[]>(array.lines * stride);
    const std::span storage(panel->storage[i].get(), array.lines * stride);
    panel->strips[i] = {reinterpret_cast<const std::uint8_t*>(storage.data()), stride};
    for (std::int64_t line = 0; line < (whole ? 1 : array.lines); ++line) {
      NYBBLE_RETURN_IF_ERROR(
          array.data.Read(start + line * array.line_bytes,
                          whole ? storage : storage.subspan(line * stride, width)));
    }
  }
  return panel;
}

}  // namespace nybble
