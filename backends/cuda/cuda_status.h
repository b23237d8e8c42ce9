#ifndef NYBBLE_BACKENDS_CUDA_CUDA_STATUS_H_
#define NYBBLE_BACKENDS_CUDA_CUDA_STATUS_H_

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/status.h"

namespace nybble::cuda {

// The one translation of CUDA's errors. `doing` says what failed: "creating a stream".
absl::Status Check(cudaError_t error, std::string_view doing);

// Looks a function up in the driver, which the plug-in does not link so that it loads without one.
template <typename Function>
absl::StatusOr<Function> FindInDriver(const char* name) {
  void* function = nullptr;
  constexpr int kInterfaceVersion = 12000;
  NYBBLE_RETURN_IF_ERROR(Check(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion,
                                                                cudaEnableDefault, nullptr),
                               "reaching the driver"));
  if (function == nullptr) return Unavailable("the NVIDIA driver has no %s", name);
  return reinterpret_cast<Function>(function);
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_CUDA_STATUS_H_
