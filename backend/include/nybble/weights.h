#ifndef NYBBLE_WEIGHTS_H_
#define NYBBLE_WEIGHTS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "nybble/export.h"
#include "nybble/format.h"

namespace nybble {

class Device;

// Packed weights are a header, then each expert's bytes in turn. Both sizes are multiples of
// `Buffer::kAlignment`. The bytes are valid for one build and backend, and are no storage format.
struct PackedLayout {
  std::int64_t header_bytes = 0;
  std::int64_t expert_bytes = 0;
  std::int64_t total_bytes = 0;
};

// A shared handle to a matrix, or a stack of experts, packed for one device. Weights from `Pack`
// never change, and live until the last handle, queued operation and graph that uses them is gone.
class NYBBLE_API Weights {
 public:
  // What a backend sees. Addresses are in device memory.
  struct Storage {
    WeightsInfo info = {};
    std::string name = {};
    std::shared_ptr<Device> device = nullptr;
    const std::byte* experts = nullptr;  // What `Device::Pack` wrote.
    std::int64_t expert_bytes = 0;
    const std::int32_t* input_order = nullptr;    // As `WeightsSource::input_order`, or null.
    std::shared_ptr<const void> owner = nullptr;  // Null if the application lent the memory.
    bool is_constant = false;  // Queued work never writes the bytes, so they may be read early.
  };

  // An empty handle, which every operation refuses.
  Weights() = default;
  explicit Weights(Storage storage);

  bool empty() const { return storage_ == nullptr; }
  const WeightsInfo& info() const { return storage().info; }
  const std::string& name() const { return storage().name; }
  const Storage& storage() const;

  // One matrix of a stack, sharing its memory.
  absl::StatusOr<Weights> Expert(std::int64_t index) const;

  // The same borrowed weights, with a promise that no work writes them while work that uses the
  // result is queued. A GPU then starts to read them before the previous operation has ended.
  Weights AsConstant() const;

  friend bool operator==(const Weights&, const Weights&) = default;

 private:
  std::shared_ptr<const Storage> storage_;
};

}  // namespace nybble

#endif  // NYBBLE_WEIGHTS_H_
