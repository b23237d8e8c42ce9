// Loads and stores of floats whose type and strides are known only at run time.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_ELEMENTS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_ELEMENTS_CUH_

#include <bit>
#include <cstdint>

#include "base/device_code.h"
#include "nybble/tensor_view.h"

namespace nybble::gpu {

struct alignas(16) Vector {
  std::uint32_t words[4];
};

// Neighbours in a row: as many as fill a `Vector` in a 16-bit type.
struct Octet {
  static constexpr int kSize = 8;
  float values[kSize];
};

NYBBLE_DEVICE std::uint32_t MagnitudeBits(float value) {
  return std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFF;
}

template <typename Math>
NYBBLE_DEVICE float LoadElement(const TensorView& view, std::int64_t row, std::int64_t column) {
  return Math::Load(view.Address(row, column), view.dtype);
}

NYBBLE_DEVICE void ScaleEach(Octet& octet, float scale) {
  NYBBLE_UNROLL
  for (float& value : octet.values) value *= scale;
}
NYBBLE_DEVICE void MultiplyEach(Octet& octet, const Octet& factors) {
  NYBBLE_UNROLL
  for (int i = 0; i < Octet::kSize; ++i) octet.values[i] *= factors.values[i];
}
NYBBLE_DEVICE void AddEach(Octet& octet, const Octet& addends) {
  NYBBLE_UNROLL
  for (int i = 0; i < Octet::kSize; ++i) octet.values[i] += addends.values[i];
}

NYBBLE_DEVICE float SumOfSquares(const Octet& octet) {
  float sum = 0;
  NYBBLE_UNROLL
  for (const float value : octet.values) sum = fmaf(value, value, sum);
  return sum;
}

NYBBLE_DEVICE float LargestMagnitude(const Octet& octet) {
  float largest = 0;
  NYBBLE_UNROLL
  for (const float value : octet.values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// A float as it lies in memory. Loading and widening apart lets other work hide the latency.
struct StoredValue {
  std::uint32_t bits = 0;

  NYBBLE_DEVICE void Load(const void* address, DType dtype) {
    if (dtype == DType::kF32) bits = *static_cast<const std::uint32_t*>(address);
    if (dtype != DType::kF32) bits = *static_cast<const std::uint16_t*>(address);
  }
  template <typename Math>
  NYBBLE_DEVICE float Widen(DType dtype) const {
    const auto single = std::bit_cast<float>(bits << (dtype == DType::kBF16 ? 16 : 0));
    return dtype == DType::kF16 ? Math::LowHalf(bits) : single;
  }
};

// The same for an octet.
struct StoredOctet {
  Vector first;
  Vector second;  // For f32 only.

  // From an aligned address.
  NYBBLE_DEVICE void Load(const void* address, DType dtype) {
    first = static_cast<const Vector*>(address)[0];
    if (dtype == DType::kF32) second = static_cast<const Vector*>(address)[1];
  }
};

template <typename Math>
NYBBLE_DEVICE Octet Widen(const StoredOctet& stored, DType dtype) {
  const auto& [first, second] = stored;
  Octet octet;
  if (dtype == DType::kF32) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      octet.values[i] = std::bit_cast<float>(first.words[i]);
      octet.values[4 + i] = std::bit_cast<float>(second.words[i]);
    }
  } else if (dtype == DType::kBF16) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      octet.values[2 * i] = std::bit_cast<float>(first.words[i] << 16);
      octet.values[2 * i + 1] = std::bit_cast<float>(first.words[i] & 0xFFFF0000);
    }
  } else {
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      octet.values[2 * i] = Math::LowHalf(first.words[i]);
      octet.values[2 * i + 1] = Math::HighHalf(first.words[i]);
    }
  }
  return octet;
}

template <typename Math>
NYBBLE_DEVICE Vector ToHalves(const Octet& octet, float scale = 1) {
  Vector halves;
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    halves.words[i] =
        Math::RoundToHalves(octet.values[2 * i] * scale, octet.values[2 * i + 1] * scale);
  }
  return halves;
}

// Replaces each value by `change(index, value)` in a loop that is not unrolled, which keeps rare
// paths small. The values move along, because registers cannot be indexed.
template <typename Change>
NYBBLE_DEVICE void ChangeEach(Octet& octet, const Change& change) {
  NYBBLE_ROLLED
  for (int i = 0; i < Octet::kSize; ++i) {
    const float changed = change(i, octet.values[0]);
    NYBBLE_UNROLL
    for (int j = 1; j < Octet::kSize; ++j) octet.values[j - 1] = octet.values[j];
    octet.values[Octet::kSize - 1] = changed;
  }
}

// `TensorView::Address` for floats that are whole vectors, in a fifth of the instructions.
NYBBLE_DEVICE void* VectorAddress(const TensorView& view, int row, int column) {
  const int shift = view.dtype == DType::kF32 ? 2 : 1;
  const auto pitch = static_cast<int>(static_cast<unsigned>(view.row_stride) << shift);
  return static_cast<std::uint8_t*>(view.data) + std::int64_t{row} * pitch +
         static_cast<unsigned>(column << shift);
}

NYBBLE_DEVICE bool IsWholeVector(const TensorView& view, const void* address, std::int64_t column) {
  return view.column_stride == 1 && column + Octet::kSize <= view.columns &&
         reinterpret_cast<std::uintptr_t>(address) % sizeof(Vector) == 0;
}

template <typename Math>
NYBBLE_DEVICE Octet LoadVectors(const void* address, DType dtype) {
  StoredOctet stored = {};
  stored.Load(address, dtype);
  return Widen<Math>(stored, dtype);
}

// Starts loading an octet of any view, so that several can be on their way at once. Values past the
// row's end are zero.
template <typename Math>
class OctetLoad {
 public:
  NYBBLE_DEVICE OctetLoad(const TensorView& view, std::int64_t row, std::int64_t column)
      : view_(view), row_(row), column_(column) {
    if (is_whole_) stored_.Load(view.Address(row, column), view.dtype);
  }

  NYBBLE_DEVICE Octet Get() const {
    Octet octet = Widen<Math>(stored_, view_.dtype);
    if (is_whole_ || column_ >= view_.columns) return octet;
    ChangeEach(octet, [&](int i, float /*value*/) {
      return column_ + i < view_.columns ? LoadElement<Math>(view_, row_, column_ + i) : 0;
    });
    return octet;
  }

 private:
  const TensorView& view_;
  const std::int64_t row_;
  const std::int64_t column_;
  const bool is_whole_ = IsWholeVector(view_, view_.Address(row_, column_), column_);
  StoredOctet stored_ = {};
};

template <typename Math>
NYBBLE_DEVICE Octet LoadOctet(const TensorView& view, std::int64_t row, std::int64_t column) {
  return OctetLoad<Math>(view, row, column).Get();
}

// What storing and loading again would give.
template <typename Math>
NYBBLE_DEVICE float RoundTo(DType dtype, float value) {
  if (dtype == DType::kF32) return value;
  const StoredValue stored = {dtype == DType::kF16 ? Math::RoundToHalves(value, 0)
                                                   : Math::RoundToBF16s(value, 0)};
  return stored.Widen<Math>(dtype);
}
template <typename Math>
NYBBLE_DEVICE Octet RoundTo(DType dtype, const Octet& octet) {
  if (dtype == DType::kF32) return octet;
  StoredOctet stored = {};
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float low = octet.values[2 * i];
    const float high = octet.values[2 * i + 1];
    stored.first.words[i] =
        dtype == DType::kF16 ? Math::RoundToHalves(low, high) : Math::RoundToBF16s(low, high);
  }
  return Widen<Math>(stored, dtype);
}

// To an aligned address. The cases are short enough to be predicated.
template <typename Math>
NYBBLE_DEVICE void StoreVectors(void* address, DType dtype, const Octet& octet) {
  Vector first;
  Vector second;
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float low = octet.values[2 * i];
    const float high = octet.values[2 * i + 1];
    first.words[i] = std::bit_cast<std::uint32_t>(octet.values[i]);
    second.words[i] = std::bit_cast<std::uint32_t>(octet.values[4 + i]);
    if (dtype == DType::kF16) first.words[i] = Math::RoundToHalves(low, high);
    if (dtype == DType::kBF16) first.words[i] = Math::RoundToBF16s(low, high);
  }
  static_cast<Vector*>(address)[0] = first;
  if (dtype == DType::kF32) static_cast<Vector*>(address)[1] = second;
}

// Values past the row's end are dropped.
template <typename Math>
NYBBLE_DEVICE void StoreOctet(const TensorView& view, std::int64_t row, std::int64_t column,
                              Octet octet) {
  void* address = view.Address(row, column);
  if (IsWholeVector(view, address, column)) {
    StoreVectors<Math>(address, view.dtype, octet);
    return;
  }
  if (column >= view.columns) return;
  ChangeEach(octet, [&](int i, float value) {
    if (column + i < view.columns) Math::Store(view.Address(row, column + i), view.dtype, value);
    return value;
  });
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_ELEMENTS_CUH_
