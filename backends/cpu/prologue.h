// What happens to a row of x on its way to a product's kernel.

#ifndef NYBBLE_BACKENDS_CPU_PROLOGUE_H_
#define NYBBLE_BACKENDS_CPU_PROLOGUE_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cpu/kernels.h"
#include "base/arithmetic.h"
#include "nybble/operations.h"

namespace nybble::cpu {

struct Prologue {
  TensorView x = {};
  std::optional<Normalization> norm = {};
  std::optional<TensorView> input_scale = {};
};

// How a kernel wants x. Matrices that agree on it share one copy.
struct InputForm {
  enum class Values : std::uint8_t { kFloats, kBf16, kWords, kBytes };

  const std::int32_t* order = nullptr;  // As `Weights::Storage::input_order`.
  std::int64_t columns = 0;
  Values values = Values::kFloats;

  std::int64_t slabs() const { return CeilDiv(columns, kSlabValues); }
  bool has_outliers() const { return values == Values::kWords || values == Values::kBytes; }
  // With its outliers and their count.
  std::int64_t slab_bytes() const {
    return value_bytes() + (has_outliers() ? RoundUp(sizeof(Outliers) + 1, kLineBytes) : 0);
  }
  std::int64_t value_bytes() const {
    if (values == Values::kFloats) return sizeof(FloatSlab);
    if (values == Values::kBf16) return sizeof(Bf16Slab);
    return values == Values::kWords ? sizeof(WordSlab) : sizeof(QuantizedSlab);
  }

  friend bool operator==(const InputForm&, const InputForm&) = default;
};

// Rows of x in scratch: the first slab of every row, then the second, and so on. Their outliers
// follow in the same order, and then the counts of those.
struct PreparedInput {
  InputForm form = {};
  std::byte* data = nullptr;
  std::int64_t rows = 0;

  template <typename Slab>
  Slab* At(std::int64_t row, std::int64_t slab) const {
    return reinterpret_cast<Slab*>(data) + slab * rows + row;
  }
  Outliers* OutliersAt(std::int64_t row, std::int64_t slab) const {
    std::byte* lists = data + form.slabs() * rows * form.value_bytes();
    return reinterpret_cast<Outliers*>(lists) + slab * rows + row;
  }
  std::uint8_t* OutlierCountAt(std::int64_t row, std::int64_t slab) const {
    return reinterpret_cast<std::uint8_t*>(OutliersAt(0, form.slabs())) + slab * rows + row;
  }
};

// Normalises, scales and converts row `from` of x into row `to`, or one of that many `pieces` of
// it. Without `from`, it writes zeros.
void PrepareRow(const Kernels& kernels, const Prologue& prologue, std::optional<std::int64_t> from,
                const PreparedInput& input, std::int64_t to, std::int64_t piece,
                std::int64_t pieces);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_PROLOGUE_H_
