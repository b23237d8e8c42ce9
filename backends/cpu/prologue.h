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
  enum class Values : std::uint8_t { kFloats, kWords, kBytes };

  const std::int32_t* order = nullptr;  // As `Weights::Storage::input_order`.
  std::int64_t columns = 0;
  Values values = Values::kFloats;

  std::int64_t slabs() const { return CeilDiv(columns, kSlabValues); }
  std::int64_t slab_bytes() const {
    if (values == Values::kFloats) return sizeof(FloatSlab);
    return values == Values::kWords ? sizeof(WordSlab) : sizeof(QuantizedSlab);
  }

  friend bool operator==(const InputForm&, const InputForm&) = default;
};

// Rows of x in scratch: the first slab of every row, then the second, and so on.
struct PreparedInput {
  InputForm form = {};
  std::byte* data = nullptr;
  std::int64_t rows = 0;

  template <typename Slab>
  Slab* At(std::int64_t row, std::int64_t slab) const {
    return reinterpret_cast<Slab*>(data) + slab * rows + row;
  }
};

// Normalises, scales and converts row `from` of x into row `to`. Without `from`, it writes zeros.
void PrepareRow(const Kernels& kernels, const Prologue& prologue, std::optional<std::int64_t> from,
                const PreparedInput& input, std::int64_t to);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_PROLOGUE_H_
