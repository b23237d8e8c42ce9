#include "backends/cuda/launcher.h"

#include <cuda_runtime_api.h>

#include <array>
#include <utility>

#include "backends/cuda/cuda_status.h"
#include "base/status.h"

namespace nybble::cuda {
namespace {

// Holds what the configuration points to.
class LaunchConfig {
 public:
  LaunchConfig(const gpu::Launch& launch, bool has_dependent_launch, void* stream) {
    config_.gridDim = dim3(static_cast<unsigned>(launch.blocks));
    config_.blockDim = dim3(launch.threads);
    config_.dynamicSmemBytes = launch.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(stream);
    config_.attrs = attributes_.data();
    if (launch.is_dependent && has_dependent_launch) {
      Add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    // Kernels overlap on a multiprocessor only if they agree on how it divides its memory.
    if (launch.is_brief && has_dependent_launch) {
      Add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
    }
    if (launch.cluster_blocks > 1) {
      Add(cudaLaunchAttributeClusterDimension).clusterDim = {
          static_cast<unsigned>(launch.cluster_blocks), 1, 1};
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& Add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  std::array<cudaLaunchAttribute, 3> attributes_ = {};
  cudaLaunchConfig_t config_ = {};
};

}  // namespace

absl::Status Launcher::Open(int device, const gpu::PassKernels& passes, bool has_hopper_kernels) {
  int major = 0;
  int minor = 0;
  for (const auto& [value, attribute] :
       {std::pair(&major, cudaDevAttrComputeCapabilityMajor),
        std::pair(&minor, cudaDevAttrComputeCapabilityMinor),
        std::pair(&chip_.multiprocessors, cudaDevAttrMultiProcessorCount),
        std::pair(&chip_.shared_bytes_per_multiprocessor,
                  cudaDevAttrMaxSharedMemoryPerMultiprocessor)}) {
    NYBBLE_RETURN_IF_ERROR(
        Check(cudaDeviceGetAttribute(value, attribute, device), "describing the device"));
  }
  // What counts is what the code was compiled for: a new chip may be running old PTX.
  const auto* kernel = reinterpret_cast<void*>(passes.add_splits);
  cudaFuncAttributes compiled = {};
  NYBBLE_RETURN_IF_ERROR(Check(cudaFuncGetAttributes(&compiled, kernel), "loading kernels"));
  if (compiled.ptxVersion >= 75)
    chip_.unit = compiled.ptxVersion >= 80 ? gpu::kAmpere : gpu::kTuring;
  has_dependent_launch_ = chip_.has_clusters = compiled.ptxVersion >= 90;
  chip_.has_wgmma = has_hopper_kernels && major == 9 && minor == 0 && compiled.ptxVersion == 90;
  return chip_.has_wgmma ? MeasureClusters(kernel) : absl::OkStatus();
}

absl::Status Launcher::MeasureClusters(const void* kernel) {
  NYBBLE_RETURN_IF_ERROR(Configure(kernel));
  chip_.clustered_multiprocessors[1] = chip_.multiprocessors;
  for (int size = 2; size <= gpu::kMaxSplits; ++size) {
    const LaunchConfig config({.blocks = size,
                               .threads = gpu::kLanes,
                               .shared_bytes = chip_.shared_bytes_per_multiprocessor * 3 / 4,
                               .cluster_blocks = size},
                              /*has_dependent_launch=*/false, nullptr);
    int clusters = 0;
    NYBBLE_RETURN_IF_ERROR(Check(cudaOccupancyMaxActiveClusters(&clusters, kernel, config.get()),
                                 "counting clusters"));
    chip_.clustered_multiprocessors[size] = clusters * size;
  }
  return absl::OkStatus();
}

absl::Status Launcher::Configure(const void* kernel) {
  const std::lock_guard lock(mutex_);
  if (configured_.contains(kernel)) return absl::OkStatus();
  cudaFuncAttributes attributes = {};
  NYBBLE_RETURN_IF_ERROR(Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel"));
  const int most = chip_.shared_bytes_per_multiprocessor - gpu::kReservedSharedBytes -
                   static_cast<int>(attributes.sharedSizeBytes);
  NYBBLE_RETURN_IF_ERROR(
      Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
            "raising a kernel's shared memory"));
  NYBBLE_RETURN_IF_ERROR(
      Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared),
            "preferring shared memory"));
  configured_.insert(kernel);
  return absl::OkStatus();
}

absl::Status Launcher::Launch(const gpu::KernelCall& call, const gpu::Launch& launch,
                              void* stream) {
  if (launch.shared_bytes > 0) NYBBLE_RETURN_IF_ERROR(Configure(call.kernel()));
  void* parameters[] = {const_cast<std::byte*>(call.arguments().data())};
  return Check(cudaLaunchKernelExC(LaunchConfig(launch, has_dependent_launch_, stream).get(),
                                   call.kernel(), parameters),
               "launching a kernel");
}

}  // namespace nybble::cuda
