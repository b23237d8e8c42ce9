#ifndef NYBBLE_BASE_ARITHMETIC_H_
#define NYBBLE_BASE_ARITHMETIC_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <type_traits>

namespace nybble {

template <typename T>
constexpr T CeilDiv(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, std::type_identity_t<T> multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// Empty if a factor is negative or the product does not fit.
inline std::optional<std::int64_t> CheckedProduct(std::initializer_list<std::int64_t> factors) {
  std::int64_t product = 1;
  for (const std::int64_t factor : factors) {
    if (factor < 0 || __builtin_mul_overflow(product, factor, &product)) return std::nullopt;
  }
  return product;
}

}  // namespace nybble

#endif  // NYBBLE_BASE_ARITHMETIC_H_
