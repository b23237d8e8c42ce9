#include "backends/cpu/views.h"

#include "base/half.h"

namespace nybble::cpu {

float FloatAt(const TensorView& view, std::int64_t row, std::int64_t column) {
  return ReadFloat(BytesAt(view, row, column), view.dtype);
}

void ReadRow(const Kernels& kernels, const TensorView& view, std::int64_t row, std::int64_t first,
             std::span<float> values, const std::int32_t* order) {
  const int count = static_cast<int>(values.size());
  if (order == nullptr && view.column_stride == 1) {
    kernels.load_floats(BytesAt(view, row, first), view.dtype, count, values.data());
    return;
  }
  const TensorView copy = view;  // The compiler knows that the values do not overlap this.
  for (int i = 0; i < count; ++i) {
    const std::int64_t column = order != nullptr ? order[first + i] : first + i;
    values[i] =
        InRange(column, copy.columns) ? ReadFloat(BytesAt(copy, row, column), copy.dtype) : 0;
  }
}

void WriteRow(const Kernels& kernels, const TensorView& view, std::int64_t row, std::int64_t first,
              std::span<const float> values, const std::int32_t* order) {
  const int count = static_cast<int>(values.size());
  if (order == nullptr && view.column_stride == 1) {
    kernels.store_floats(values.data(), count, view.dtype, BytesAt(view, row, first));
    return;
  }
  const TensorView copy = view;
  for (int i = 0; i < count; ++i) {
    const std::int64_t column = order != nullptr ? order[first + i] : first + i;
    if (InRange(column, copy.columns))
      WriteFloat(values[i], copy.dtype, BytesAt(copy, row, column));
  }
}

void ConvertRow(const Kernels& kernels, const TensorView& from, const TensorView& to) {
  FloatSlab buffer;
  for (std::int64_t first = 0; first < to.columns; first += kSlabValues) {
    const std::span<float> values(buffer.values, SlabColumns(to.columns, first));
    ReadRow(kernels, from, 0, first, values);
    WriteRow(kernels, to, 0, first, values);
  }
}

}  // namespace nybble::cpu
