// Notices when the host changes or frees memory that belongs to queued work. Needs the lock.

#ifndef NYBBLE_BACKENDS_MOCK_HOST_WATCH_H_
#define NYBBLE_BACKENDS_MOCK_HOST_WATCH_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "backends/mock/address_space.h"
#include "backends/mock/operands.h"

namespace nybble::mock {

struct Access : Operand {
  std::shared_ptr<Allocation> allocation = nullptr;  // Null for ordinary host memory.

  bool is_pinned() const {
    return allocation != nullptr && allocation->kind == MemoryKind::kPinned;
  }
  bool is_host_memory() const { return allocation == nullptr || is_pinned(); }
};

// Watches some host memory from its construction on.
class HostWatch {
 public:
  explicit HostWatch(const Access& access);

  const Access& access() const { return access_; }
  bool HostInterfered() const;

  // Runs work with these accesses. It is ordered before the work that watches the same memory,
  // so its changes are allowed.
  static void AllowWrites(const std::vector<Access>& accesses, const std::function<void()>& work);

 private:
  class Contents;

  Access access_;
  std::shared_ptr<Contents> contents_;  // Shared by the watches of one view.
  std::int64_t earlier_changes_;
};

}  // namespace nybble::mock

#endif  // NYBBLE_BACKENDS_MOCK_HOST_WATCH_H_
