#ifndef NYBBLE_TOOLS_CLI_OPEN_BACKEND_H_
#define NYBBLE_TOOLS_CLI_OPEN_BACKEND_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "nybble/registry.h"
#include "tools/cli/output.h"

namespace nybble::cli {

// Says so if "auto" passes over a GPU.
inline absl::StatusOr<std::unique_ptr<ComputeBackend>> OpenBackend(const std::string& name,
                                                                   std::int64_t threads = 0) {
  const auto remark = [](const absl::Status& reason) { Remark("not using " + MessageOf(reason)); };
  return CreateBackend(name, {.threads = static_cast<int>(threads), .on_fallback = remark});
}

}  // namespace nybble::cli

#endif  // NYBBLE_TOOLS_CLI_OPEN_BACKEND_H_
