// The memory that each operation touches.

#ifndef NYBBLE_BACKENDS_MOCK_OPERANDS_H_
#define NYBBLE_BACKENDS_MOCK_OPERANDS_H_

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "nybble/operation.h"
#include "nybble/tensor_view.h"
#include "nybble/weights.h"

namespace nybble::mock {

struct Operand {
  std::string_view name;
  TensorView view;
  bool written = false;
  bool on_host = false;  // The host's side of a transfer, which need not be pinned.
  bool is_raw = false;   // It is bytes, and no view of the operation's.
};

Operand BytesOperand(std::string_view name, const void* data, std::int64_t bytes, bool written);
Operand WeightsOperand(const Weights& weights);

// Those that are not empty. Ids are read only on the device, so they narrow nothing here.
std::vector<Operand> OperandsOf(const Operation& operation);

using AddressMap = std::function<void*(const void*)>;

// A copy that multiplies in f32, at other addresses, with weights that belong to `device`.
Operation Relocate(const Operation& operation, const AddressMap& map,
                   const std::shared_ptr<Device>& device);
Weights Relocate(const Weights& weights, const AddressMap& map,
                 const std::shared_ptr<Device>& device);

// A copy that keeps nothing alive.
Operation Disown(const Operation& operation);

}  // namespace nybble::mock

#endif  // NYBBLE_BACKENDS_MOCK_OPERANDS_H_
