#include "nybble/operation.h"

#include <memory>
#include <utility>

#include "backend/visit.h"

namespace nybble {

Operation Operation::Retain() const {
  if (owner_ != nullptr) return *this;
  return Visit(*this, []<typename T>(const T& operation) {
    auto copy = std::make_shared<const T>(operation);
    Operation retained(*copy);
    retained.owner_ = std::move(copy);
    return retained;
  });
}

std::vector<Weights> Operation::weights() const {
  std::vector<Weights> all;
  Visit(*this, [&](const auto& op) {
    ForEachWeights(op, [&](const Weights& weights) { all.push_back(weights); });
  });
  return all;
}

FieldSet Operation::fields() const {
  FieldSet fields;
  const auto note = [&](Field field, bool is_set) {
    if (is_set) fields.Insert(field);
  };
  Visit(*this, [&](const auto& op) {
    if constexpr (requires { op.precision; }) {
      note(Field::kNorm, op.norm.has_value());
      note(Field::kInputScale, op.input_scale.has_value());
      note(Field::kPrecision, op.precision != Precision::kDefault);
      note(Field::kBatchInvariant, op.batch_invariant);
    }
    if constexpr (requires { op.gating; }) {
      note(Field::kBias, op.bias.has_value());
      note(Field::kGating, op.gating != Gating::kNone);
      note(Field::kActivation, op.activation != Activation::kNone);
    }
    if constexpr (requires { op.projections; }) {
      for (const Projection& each : op.projections) note(Field::kBias, each.bias.has_value());
    }
    if constexpr (requires { op.accumulate; }) note(Field::kAccumulate, op.accumulate);
    if constexpr (requires { op.require_finite; }) note(Field::kRequireFinite, op.require_finite);
    if constexpr (requires { op.rows; }) note(Field::kRowIds, op.rows.has_value());
    if constexpr (requires { op.expert_places; }) {
      note(Field::kExpertPlaces, op.expert_places.has_value());
      note(Field::kRowIds, op.source_rows.has_value() || op.destination_rows.has_value());
    }
  });
  return fields;
}

std::string_view OperationName(OperationKind kind) {
  switch (kind) {
    case OperationKind::kLinear:
      return "Linear";
    case OperationKind::kGroupedLinear:
      return "GroupedLinear";
    case OperationKind::kGemm:
      return "Gemm";
    case OperationKind::kDequantize:
      return "Dequantize";
    case OperationKind::kCopy:
      return "Copy";
    case OperationKind::kFill:
      return "Fill";
    case OperationKind::kUpload:
      return "Upload";
    case OperationKind::kDownload:
      return "Download";
    case OperationKind::kHostFunction:
      return "HostFunction";
    case OperationKind::kMultiLinear:
      return "MultiLinear";
    case OperationKind::kRoute:
      return "Route";
    case OperationKind::kSortByExpert:
      return "SortByExpert";
    case OperationKind::kCombine:
      return "Combine";
    case OperationKind::kRmsNorm:
      return "RmsNorm";
    case OperationKind::kGatedActivation:
      return "GatedActivation";
    case OperationKind::kAdd:
      return "Add";
    case OperationKind::kRope:
      return "Rope";
    case OperationKind::kAttention:
      return "Attention";
    case OperationKind::kArgMax:
      return "ArgMax";
  }
  return "unknown";
}

}  // namespace nybble
