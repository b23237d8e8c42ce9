#ifndef NYBBLE_BACKENDS_CPU_EXECUTE_H_
#define NYBBLE_BACKENDS_CPU_EXECUTE_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "backend/attention_call.h"
#include "backends/cpu/choice.h"
#include "backends/cpu/thread_pool.h"
#include "nybble/operation.h"

namespace nybble::cpu {

std::int64_t ScratchBytes(const Operation& operation, const Choice& choice);

// Computes a valid operation. Returns what the next wait must report, such as an id out of range.
absl::Status Execute(const Operation& operation, const Choice& choice, std::byte* scratch,
                     ThreadPool& threads);

// What those two call in product.cc, attention.cc, recurrent.cc, rope.cc, routing.cc and sample.cc.

// Zero unless it is a `Linear`, a `GroupedLinear`, a `MultiLinear` or a `Gemm`.
std::int64_t ProductScratchBytes(const Operation& operation, const Choice& choice);
// Returns false if it skipped an offset, an id or a place out of range.
bool Multiply(const Operation& operation, const Choice& choice, std::byte* scratch,
              ThreadPool& threads);

std::int64_t ScratchBytes(const AttentionCall& call);
// Fails if the caches cannot hold the values, or if it skipped a sequence or a page.
absl::Status Attend(const AttentionCall& call, const Kernels& kernels, std::byte* scratch,
                    ThreadPool& threads);

// These return false if they skipped a sequence.
bool Recur(const CausalConvolution& op, const Kernels& kernels, ThreadPool& threads);
bool Recur(const GatedDeltaRule& op, const Kernels& kernels, ThreadPool& threads);

// Returns false if a setting was out of range.
bool SampleRows(const Sample& op, const Kernels& kernels, std::byte* scratch, ThreadPool& threads);

void Compute(const Rope& op, const Kernels& kernels, ThreadPool& threads);

std::int64_t ScratchBytes(const Route& op);
void RouteTokens(const Route& op, const Kernels& kernels, std::byte* scratch, ThreadPool& threads);
// Returns false if a choice was out of range.
bool SortChoices(const SortByExpert& op);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_EXECUTE_H_
