#include "backends/cpu/prologue.h"

#include <algorithm>
#include <span>

#include "backends/cpu/elementwise.h"
#include "backends/cpu/views.h"

namespace nybble::cpu {

void PrepareRow(const Kernels& kernels, const Prologue& prologue, std::optional<std::int64_t> from,
                const PreparedInput& input, std::int64_t to, std::int64_t piece,
                std::int64_t pieces) {
  using enum InputForm::Values;
  const InputForm& form = input.form;
  const float inverse_rms =
      from && prologue.norm ? InverseRms(kernels, prologue.x, *from, prologue.norm->epsilon) : 1;
  FloatSlab buffer;
  FloatSlab factors;
  const std::int64_t end = form.slabs() * (piece + 1) / pieces;
  for (std::int64_t slab = form.slabs() * piece / pieces; slab < end; ++slab) {
    const std::int64_t first = slab * kSlabValues;
    const int count = from ? SlabColumns(form.columns, first) : 0;
    FloatSlab& floats = form.values == kFloats ? *input.At<FloatSlab>(to, slab) : buffer;
    const auto multiply_by = [&](const TensorView& vector, float scale) {
      ReadRow(kernels, vector, 0, first, std::span(factors.values, count), form.order);
      kernels.multiply(floats.values, scale, factors.values, count);
    };
    std::fill(floats.values + count, std::end(floats.values), 0.0F);
    if (from) {
      ReadRow(kernels, prologue.x, *from, first, std::span(floats.values, count), form.order);
      if (prologue.norm) multiply_by(prologue.norm->weight, inverse_rms);
      if (prologue.input_scale) multiply_by(*prologue.input_scale, 1);
    }
    if (form.values == kBf16) {
      kernels.store_floats(floats.values, kSlabValues, DType::kBF16,
                           reinterpret_cast<std::uint8_t*>(input.At<Bf16Slab>(to, slab)));
    }
    if (!form.has_outliers()) continue;
    *input.OutlierCountAt(to, slab) = kernels.take_outliers(floats, *input.OutliersAt(to, slab));
    if (form.values == kWords) kernels.round_to_words(floats, *input.At<WordSlab>(to, slab));
    if (form.values == kBytes) kernels.quantize(floats, *input.At<QuantizedSlab>(to, slab));
  }
}

}  // namespace nybble::cpu
