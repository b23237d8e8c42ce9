#include "backend/view_checks.h"

#include <cmath>

#include "backend/overlap.h"
#include "base/status.h"

namespace nybble {

absl::Status CheckView(Operand operand) {
  const auto& [name, view] = operand;
  if (SizeOf(view.dtype) == 0) {
    return InvalidArgument("%s has the unknown type %d", name, static_cast<int>(view.dtype));
  }
  if (view.rows < 0 || view.columns < 0) {
    return InvalidArgument("%s is %d x %d", name, view.rows, view.columns);
  }
  if (view.empty()) return absl::OkStatus();
  if (view.data == nullptr) {
    return InvalidArgument("%s is %d x %d but has a null pointer, or does not fit its buffer", name,
                           view.rows, view.columns);
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % SizeOf(view.dtype) != 0) {
    return InvalidArgument("%s is at %p, where no %s can be", name, view.data,
                           DTypeName(view.dtype));
  }
  if (!IsAddressable(view)) {
    return InvalidArgument("%s, %d x %d with strides %d and %d, is larger than any memory", name,
                           view.rows, view.columns, view.row_stride, view.column_stride);
  }
  return absl::OkStatus();
}

absl::Status CheckShape(Operand operand, std::int64_t rows, std::int64_t columns) {
  const auto& [name, view] = operand;
  if (view.rows == rows && view.columns == columns) return absl::OkStatus();
  return InvalidArgument("%s is %d x %d, but must be %d x %d", name, view.rows, view.columns, rows,
                         columns);
}

absl::Status CheckTyped(Operand operand, DType dtype, std::int64_t rows, std::int64_t columns) {
  NYBBLE_RETURN_IF_ERROR(CheckShape(operand, rows, columns));
  if (operand.view.dtype == dtype) return absl::OkStatus();
  return InvalidArgument("%s is %s, but must be %s", operand.name, DTypeName(operand.view.dtype),
                         DTypeName(dtype));
}

absl::Status CheckFloats(Operand operand, std::int64_t rows, std::int64_t columns) {
  NYBBLE_RETURN_IF_ERROR(CheckShape(operand, rows, columns));
  return CheckFloats(operand);
}

absl::Status CheckFloats(Operand operand) {
  if (IsFloat(operand.view.dtype)) return absl::OkStatus();
  return InvalidArgument("%s is %s, but must be f32, f16 or bf16", operand.name,
                         DTypeName(operand.view.dtype));
}

absl::Status CheckWritable(Operand output) {
  const auto& [name, view] = output;
  if (!MayOverlapItself(view)) return absl::OkStatus();
  return InvalidArgument("%s, %d x %d with strides %d and %d, overlaps itself", name, view.rows,
                         view.columns, view.row_stride, view.column_stride);
}

absl::Status CheckApart(Operand input, Operand output) {
  if (!MayOverlap(input.view, output.view)) return absl::OkStatus();
  return InvalidArgument("%s at %p overlaps %s at %p", output.name, output.view.data, input.name,
                         input.view.data);
}

absl::Status CheckIds(Operand ids, std::int64_t count) {
  NYBBLE_RETURN_IF_ERROR(CheckShape(ids, 1, count));
  if (ids.view.dtype != DType::kI32 || (count > 1 && ids.view.column_stride != 1)) {
    return InvalidArgument("%s is %s with a stride of %d, but must be contiguous i32", ids.name,
                           DTypeName(ids.view.dtype), ids.view.column_stride);
  }
  return absl::OkStatus();
}

absl::Status CheckEpsilon(float epsilon) {
  if (std::isnormal(epsilon) && epsilon > 0) return absl::OkStatus();
  return InvalidArgument("epsilon is %g, but must be a positive normal number", epsilon);
}

}  // namespace nybble
