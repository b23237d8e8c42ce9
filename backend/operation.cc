#include "nybble/operation.h"

#include <array>
#include <memory>
#include <tuple>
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
  Visit(*this, [&](const auto& op) {
    ForEachMember(op, [&](const auto& member, const auto& /*value*/) {
      if (member.field) fields.Insert(*member.field);
    });
  });
  return fields;
}

std::string_view OperationName(OperationKind kind) {
  static constexpr auto kNames = []<typename... Op>(std::tuple<Op...>* /*all*/) {
    return std::array{kTable<Op>.name...};
  }(static_cast<AllOperations*>(nullptr));
  const auto index = static_cast<std::size_t>(kind);
  return index < kNames.size() ? kNames[index] : "unknown";
}

}  // namespace nybble
