// Mistakes within one operation, which a real device would compute with.

#ifndef NYBBLE_BACKENDS_MOCK_OPERATION_CHECKS_H_
#define NYBBLE_BACKENDS_MOCK_OPERATION_CHECKS_H_

#include <span>

#include "absl/status/status.h"
#include "backends/mock/host_watch.h"
#include "nybble/operation.h"

namespace nybble::mock {

// The common validation compares views with views. This compares what is written with the weights,
// and the scratch with everything.
absl::Status CheckRawBytesApart(std::span<const Operand> operands);

// A GPU's host function can reach only pinned memory.
absl::Status CheckHostCanReach(const Operation& operation, std::span<const Access> accesses);

// Its ids must be at addresses that the host can read.
absl::Status CheckDestinationsDiffer(const Operation& operation);

}  // namespace nybble::mock

#endif  // NYBBLE_BACKENDS_MOCK_OPERATION_CHECKS_H_
