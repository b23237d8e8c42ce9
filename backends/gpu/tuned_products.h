// A vendor's own fast kernels, and its library for dense products.

#ifndef NYBBLE_BACKENDS_GPU_TUNED_PRODUCTS_H_
#define NYBBLE_BACKENDS_GPU_TUNED_PRODUCTS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernel_launcher.h"
#include "nybble/operations.h"

namespace nybble::gpu {

struct ProductRequest {
  Product product;
  bool batch_invariant = false;
  std::string_view forced = {};  // A kernel or family that must be used.
  // The last product had the same input, and left it prepared in the same scratch.
  bool is_prepared = false;
  Precision precision = Precision::kDefault;
  // Earlier work may be writing the weights, so nothing may start before that has ended.
  bool weights_may_change = true;
};

struct ProductChoice {
  std::string_view kernel;
  std::int64_t scratch_bytes = 0;
  bool prepares = false;  // Its input is in scratch afterwards.
};

// An empty answer leaves the work to the portable kernel. Only running needs the device current.
class TunedProducts {
 public:
  virtual ~TunedProducts() = default;

  virtual std::vector<std::string> TunedKernelNames() const = 0;
  virtual std::optional<ProductChoice> ChooseTunedKernel(const ProductRequest& request) const = 0;
  virtual absl::Status RunTunedKernel(const ProductRequest& request, std::span<std::byte> scratch,
                                      void* stream) = 0;
  virtual std::optional<std::int64_t> LibraryGemmScratch(const GemmArguments& gemm) const = 0;
  virtual absl::Status RunLibraryGemm(const GemmArguments& gemm, const Target& target) = 0;
};

// Whether forcing `forced` allows the kernel called `name`.
constexpr bool Allows(std::string_view forced, std::string_view name) {
  return forced.empty() || name == forced ||
         (name.starts_with(forced) && name[forced.size()] == '/');
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TUNED_PRODUCTS_H_
