#ifndef NYBBLE_BACKENDS_GPU_DISPATCHER_H_
#define NYBBLE_BACKENDS_GPU_DISPATCHER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/launches.h"
#include "backends/gpu/vendor.h"
#include "nybble/extensions.h"
#include "nybble/operation.h"

namespace nybble::gpu {

// Turns the operations that compute into kernel launches.
class Dispatcher final : public KernelControl {
 public:
  explicit Dispatcher(Vendor& vendor);

  // As `Device::Plan`.
  absl::StatusOr<std::int64_t> ScratchBytes(const Operation& operation) const;

  // For a `Target`. It lives as long as the dispatcher.
  std::string_view forced() const { return choices_[forced_]; }

  // These need the device to be current.
  absl::Status Run(const Operation& operation, const Target& target) const;
  absl::Status Read(std::span<const std::byte> bytes, std::uint32_t* sink, void* stream) const;

  std::vector<std::string> KernelNames() const override;
  std::vector<std::string> WithdrawnFamilies() const override { return vendor_.withdrawn(); }
  absl::Status Force(std::string_view name) override;
  absl::StatusOr<std::string> KernelFor(const Operation& operation) const override;

 private:
  absl::Status RunProduct(const Operation& product, const Target& target) const;
  absl::Status RunGemm(const Gemm& op, const Target& target) const;
  absl::Status RunDequantize(const Dequantize& op, const Target& target) const;
  absl::Status RunCopy(const Copy& op, void* stream) const;
  absl::Status RunFill(const Fill& op, void* stream) const;
  Vendor& vendor_;
  const std::vector<std::string> names_;
  // Everything that can be forced: nothing, then the kernels and their families.
  const std::vector<std::string> choices_;
  std::atomic<std::size_t> forced_ = 0;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_DISPATCHER_H_
