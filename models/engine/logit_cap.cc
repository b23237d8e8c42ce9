#include "models/engine/logit_cap.h"

#include <utility>

#include "base/status.h"

namespace nybble::models {
namespace {

// No operation has tanh, but cap * tanh(y / cap) = sigmoid(y * slope) * span + floor.
enum CapRow : std::uint8_t { kSlopeRow, kSpanRow, kFloorRow, kZeroRow, kFirstWorkRow };

bool NeedsCap(const Draw& draw) {
  return draw.settings.temperature != 0 || draw.settings.likeliest != SampleSettings::kNone ||
         !draw.edits.empty() || draw.keeps_logits;
}

}  // namespace

absl::Status LogitCap::Prepare(ComputeBackend& backend, Stream& stream, float cap,
                               std::int64_t columns) {
  if (cap == 0) return absl::OkStatus();
  NYBBLE_ASSIGN_OR_RETURN(memory_, backend.Allocate(kRows * columns * SizeOf(DType::kF32)));
  const TensorView rows = memory_.View(DType::kF32, kRows, columns);
  for (const auto& [row, value] :
       {std::pair(kSlopeRow, 2.0 / cap), {kSpanRow, 2.0 * cap}, {kFloorRow, -cap}, {kZeroRow, 0}}) {
    NYBBLE_RETURN_IF_ERROR(stream.Run(Fill{rows.Rows(row, 1), value}));
  }
  return stream.Synchronize();
}

absl::Status LogitCap::Queue(Stream& stream, std::span<const Draw> draws,
                             const TensorView& logits) const {
  if (memory_.size() == 0) return absl::OkStatus();
  for (std::int64_t first = 0; first < logits.rows;) {
    std::int64_t end = first;
    while (end < logits.rows && end - first < kRows - kFirstWorkRow && NeedsCap(draws[end])) ++end;
    if (end != first) NYBBLE_RETURN_IF_ERROR(QueueRows(stream, logits.Rows(first, end - first)));
    first = end != first ? end : first + 1;
  }
  return absl::OkStatus();
}

absl::Status LogitCap::QueueRows(Stream& stream, const TensorView& logits) const {
  const TensorView rows = memory_.View(DType::kF32, kRows, logits.columns);
  const auto repeated = [&](CapRow row) {
    TensorView view = rows.Rows(row, 1);
    view.rows = logits.rows;
    view.row_stride = 0;
    return view;
  };
  const TensorView gate = rows.Rows(kFirstWorkRow, logits.rows);
  NYBBLE_RETURN_IF_ERROR(
      stream.Run(GatedActivation{logits, repeated(kSlopeRow), gate, Activation::kNone}));
  // A logit that is not finite becomes NaN, for `Sample` to report. The sigmoid would hide it.
  NYBBLE_RETURN_IF_ERROR(
      stream.Run(GatedActivation{logits, repeated(kZeroRow), logits, Activation::kNone}));
  NYBBLE_RETURN_IF_ERROR(
      stream.Run(SigmoidGate{gate, repeated(kSpanRow), logits, /*accumulate=*/true}));
  return stream.Run(Add{logits, rows.Rows(kFloorRow, 1), logits});
}

}  // namespace nybble::models
