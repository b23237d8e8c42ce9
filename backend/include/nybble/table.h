// How an operation or a layer describes its members. Whatever is the same for all of them, such as
// the rules on overlap, the mock's log and the Python binding, walks these tables.

#ifndef NYBBLE_TABLE_H_
#define NYBBLE_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

namespace nybble {

// Optional fields that a backend may lack. It declares those that it honours, and an operation that
// sets any other is refused before the backend sees it. A field with no entry here comes with its
// operation.
enum class Field : std::uint8_t {
  kInputScale,
  kBias,
  kActivation,
  kAccumulate,
  kPrecision,
  kBatchInvariant,
  kRowIds,  // `Dequantize::rows`, and `GroupedLinear`'s source and destination rows.
  kNorm,
  kGating,  // Both kinds.
  kExpertPlaces,
  kRequireFinite,
};

// What the work does with a view.
enum class Role : std::uint8_t {
  kNone,         // It is no view: a setting, weights, or a struct with a table of its own.
  kRead,         // Apart from all that is written.
  kElementwise,  // The same, but it may be the identical view of a `kWritten`.
  kWritten,
  kUpdated,  // Read and then written, so apart from everything.
  kShared,   // Read and written by the application's code, and so it may overlap others.
};

constexpr bool IsWritten(Role role) { return role >= Role::kWritten; }

template <typename Struct, typename T>
struct Member {
  using Type = T;

  constexpr Member(std::string_view name, T Struct::* pointer, Role role = Role::kNone,
                   std::optional<Field> field = {})
      : name(name), pointer(pointer), role(role), field(field) {}
  constexpr Member(std::string_view name, T Struct::* pointer, Field field)
      : Member(name, pointer, Role::kNone, field) {}

  std::string_view name;
  T Struct::* pointer;
  Role role;
  std::optional<Field> field;  // What a backend must declare before this may be set.
};

// It compiles only if it lists every member of the struct once, in order.
template <typename Struct, typename... T>
struct Table {
  static_assert(requires { Struct{std::declval<T>()...}; }, "the members are out of order");
  static_assert(!requires { Struct{std::declval<T>()..., {}}; }, "a member is missing");

  constexpr explicit Table(std::string_view name, Member<Struct, T>... each)
      : name(name), members(each...) {
    const auto listings = [&](const auto& one) { return (Same(one.pointer, each.pointer) + ...); };
    if (((listings(each) != 1) || ...)) MemberIsListedTwice();
  }

  // Calls `visit(member, value)` for each member of `object`, which may be const.
  template <typename Object, typename Visitor>
  constexpr void ForEach(Object& object, const Visitor& visit) const {
    std::apply([&](const auto&... each) { (visit(each, object.*each.pointer), ...); }, members);
  }

  std::string_view name;
  std::tuple<Member<Struct, T>...> members;

 private:
  template <typename A, typename B>
  static constexpr int Same(A a, B b) {
    if constexpr (std::is_same_v<A, B>) {
      return a == b ? 1 : 0;
    } else {
      return 0;
    }
  }
  static void MemberIsListedTwice();  // Not constexpr, so reaching it stops the compiler.
};

template <typename Struct>
inline constexpr std::nullptr_t kTable = nullptr;

template <typename Struct>
concept HasTable = requires { kTable<std::remove_const_t<Struct>>.members; };

}  // namespace nybble

#endif  // NYBBLE_TABLE_H_
