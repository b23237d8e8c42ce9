#ifndef NYBBLE_BACKENDS_GPU_VENDOR_H_
#define NYBBLE_BACKENDS_GPU_VENDOR_H_

#include <string>
#include <vector>

#include "backends/gpu/kernel_launcher.h"
#include "backends/gpu/runtime.h"
#include "backends/gpu/tuned_products.h"
#include "nybble/device.h"

namespace nybble::gpu {

// One device of one vendor: all that the shared host layer needs from it.
class Vendor : public Context,
               public Memory,
               public Streams,
               public KernelLauncher,
               public TunedProducts {
 public:
  // Its `fields` are left to the host layer.
  virtual DeviceDescription Describe() const = 0;
  // The sonames of its library with NCCL's interface, if it has one.
  virtual std::vector<std::string> CollectiveLibraries() const { return {}; }
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_VENDOR_H_
