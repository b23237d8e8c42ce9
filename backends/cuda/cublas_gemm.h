#ifndef NYBBLE_BACKENDS_CUDA_CUBLAS_GEMM_H_
#define NYBBLE_BACKENDS_CUDA_CUBLAS_GEMM_H_

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "backends/gpu/kernel_arguments.h"

struct cublasContext;

namespace nybble::cuda {

// Dense products through cuBLAS, which is loaded for the first of them because it takes over 200
// MB. Any thread may call it, with the device current; so must that be for `Close`.
class CublasGemm {
 public:
  // Empty if cuBLAS cannot take the types or the strides, or is not installed.
  static std::optional<std::int64_t> ScratchBytes(const gpu::GemmArguments& gemm);

  absl::Status Run(const gpu::GemmArguments& gemm, std::span<std::byte> scratch, void* stream);
  void Close();

 private:
  std::mutex mutex_;
  cublasContext* handle_ = nullptr;  // Created at first use, which takes a while.
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_CUBLAS_GEMM_H_
