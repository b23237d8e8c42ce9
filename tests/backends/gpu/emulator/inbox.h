// A policy's `Inbox`. A cluster's blocks take turns, and have one copy of their static shared
// memory between them. So what a block is sent arrives only when it waits.

#ifndef NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_INBOX_H_
#define NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_INBOX_H_

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tests/backends/gpu/emulator/grid.h"

namespace nybble::gpu::emulator {

class EmulatedInbox {
 public:
  explicit EmulatedInbox(std::uint64_t* state) : state_(reinterpret_cast<std::byte*>(state)) {}

  static void Open() {
    MailOf(Rank()).is_open = true;
    LetClusterRun();
  }

  static void Expect(int bytes) {
    if (place.thread == 0) MailOf(Rank()).expected_bytes = bytes;
  }

  template <int kCount>
  void Send(int block, void* to, const float* values) const {
    if (!MailOf(block).is_open) Fault("a block sent to an inbox that is not open");
    for (int i = 0; i < kCount; ++i) {
      MailOf(block).floats.emplace_back(static_cast<std::byte*>(to) - state_ + i * sizeof(float),
                                        values[i]);
    }
  }

  void Wait() const {
    LetClusterRun();
    Mail& mail = MailOf(Rank());
    if (mail.expected_bytes != mail.floats.size() * sizeof(float))
      Fault("a block was not sent what it expected");
    if (std::exchange(mail.is_delivered, true)) return;
    for (const auto& [at, value] : mail.floats) std::memcpy(state_ + at, &value, sizeof(value));
  }

 private:
  static unsigned Rank() { return place.block % place.grid.cluster_blocks; }

  std::byte* state_;
};

}  // namespace nybble::gpu::emulator

#endif  // NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_INBOX_H_
