#ifndef NYBBLE_BACKENDS_CPU_EXECUTE_H_
#define NYBBLE_BACKENDS_CPU_EXECUTE_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "backends/cpu/choice.h"
#include "backends/cpu/thread_pool.h"
#include "nybble/operation.h"

namespace nybble::cpu {

std::int64_t ScratchBytes(const Operation& operation, const Choice& choice);

// Computes a valid operation. Returns what the next wait must report, such as an id out of range.
absl::Status Execute(const Operation& operation, const Choice& choice, std::byte* scratch,
                     ThreadPool& threads);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_EXECUTE_H_
