#include "nybble/weights.h"

#include <utility>

#include "base/status.h"

namespace nybble {

Weights::Weights(Storage storage) : storage_(std::make_shared<const Storage>(std::move(storage))) {}

const Weights::Storage& Weights::storage() const {
  static const auto* const nothing = new Storage();
  return empty() ? *nothing : *storage_;
}

absl::StatusOr<Weights> Weights::Expert(std::int64_t index) const {
  if (empty()) return InvalidArgument("the weights are an empty handle");
  if (index < 0 || index >= info().experts) {
    return InvalidArgument("there is no expert %d among %d", index, info().experts);
  }
  Storage expert = *storage_;
  expert.info.experts = 1;
  expert.experts += index * expert.expert_bytes;
  return Weights(std::move(expert));
}

Weights Weights::AsConstant() const {
  if (empty()) return {};
  Storage constant = *storage_;
  constant.is_constant = true;
  return Weights(std::move(constant));
}

}  // namespace nybble
