#ifndef NYBBLE_BACKENDS_CPU_ATTENTION_H_
#define NYBBLE_BACKENDS_CPU_ATTENTION_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/thread_pool.h"
#include "nybble/operations.h"

namespace nybble::cpu {

std::int64_t ScratchBytes(const Attention& op);

// Fails if the caches cannot hold the values or, having written nothing, the tokens.
absl::Status Attend(const Attention& op, const Kernels& kernels, std::byte* scratch,
                    ThreadPool& threads);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_ATTENTION_H_
