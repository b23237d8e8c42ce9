#include "models/engine/logit_cap.h"

#include <cmath>
#include <cstdint>

#include "base/status.h"

namespace nybble::models {
namespace {

bool NeedsCap(const Draw& draw) {
  return draw.settings.temperature != 0 || draw.settings.likeliest != SampleSettings::kNone ||
         !draw.edits.empty() || draw.keeps_logits;
}

// What is not finite stays so, for `Sample` to report.
void ApplyCap(float cap, std::span<float> logits) {
  for (float& logit : logits) {
    // This is several times as fast as std::tanh, and within 3e-7 of it.
    if (std::isfinite(logit)) logit = cap - 2 * cap / (std::exp(2 * logit / cap) + 1);
  }
}

}  // namespace

absl::Status LogitCap::Queue(Stream& stream, std::span<const Draw> draws,
                             const TensorView& logits) {
  if (cap_ == 0) return absl::OkStatus();
  const std::int64_t row_bytes = logits.columns * SizeOf(DType::kF32);
  for (std::int64_t row = 0; row < logits.rows; ++row) {
    const std::int64_t first = row;
    while (row < logits.rows && NeedsCap(draws[row])) ++row;
    if (row == first) continue;
    if (pinned_.size() < logits.rows * row_bytes) {
      NYBBLE_ASSIGN_OR_RETURN(pinned_,
                              backend_->Allocate(logits.rows * row_bytes, MemoryKind::kPinned));
    }
    const std::span bytes = pinned_.bytes().first((row - first) * row_bytes);
    const auto apply = [cap = cap_](std::span<const TensorView> views) {
      ApplyCap(cap, std::span(static_cast<float*>(views[0].data), views[0].columns));
    };
    NYBBLE_RETURN_IF_ERROR(stream.Run(Download{.from = logits.Address(first, 0), .to = bytes}));
    NYBBLE_RETURN_IF_ERROR(stream.Run(
        HostFunction{apply, {pinned_.View(DType::kF32, 1, (row - first) * logits.columns)}}));
    NYBBLE_RETURN_IF_ERROR(stream.Run(Upload{.from = bytes, .to = logits.Address(first, 0)}));
  }
  return absl::OkStatus();
}

}  // namespace nybble::models
