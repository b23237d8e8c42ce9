#ifndef NYBBLE_OPERATION_H_
#define NYBBLE_OPERATION_H_

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <vector>

#include "nybble/export.h"
#include "nybble/operations.h"
#include "nybble/table.h"

namespace nybble {

class FieldSet {
 public:
  constexpr FieldSet() = default;
  constexpr FieldSet(std::initializer_list<Field> fields) {
    for (const Field field : fields) Insert(field);
  }

  constexpr void Insert(Field field) { bits_ |= Bit(field); }
  constexpr bool Contains(Field field) const { return (bits_ & Bit(field)) != 0; }

 private:
  static constexpr std::uint64_t Bit(Field field) {
    return std::uint64_t{1} << static_cast<int>(field);
  }

  std::uint64_t bits_ = 0;
};

template <typename T>
concept OperationStruct = std::same_as<decltype(T::kKind), const OperationKind>;

// Any one operation, tagged with its kind. Like a string_view, it borrows what it was made from.
class NYBBLE_API Operation {
 public:
  template <OperationStruct T>
  Operation(const T& operation)  // NOLINT(google-explicit-constructor)
      : kind_(T::kKind), operation_(&operation) {}

  OperationKind kind() const { return kind_; }

  // Null if it is of another kind.
  template <OperationStruct T>
  const T* As() const {
    return kind_ == T::kKind ? static_cast<const T*>(operation_) : nullptr;
  }

  // A view that owns a copy of the struct, and so keeps its weights alive: for deferred work.
  Operation Retain() const;

  // All the weights that it uses: `weights` and then `gate`, or each projection's.
  std::vector<Weights> weights() const;
  // The optional fields that differ from their defaults.
  FieldSet fields() const;

 private:
  OperationKind kind_;
  const void* operation_;
  std::shared_ptr<const void> owner_;
};

// "Linear", "Gemm" and so on.
NYBBLE_API std::string_view OperationName(OperationKind kind);

}  // namespace nybble

#endif  // NYBBLE_OPERATION_H_
