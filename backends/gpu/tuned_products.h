// A vendor's own fast kernels, and its library for dense products.

#ifndef NYBBLE_BACKENDS_GPU_TUNED_PRODUCTS_H_
#define NYBBLE_BACKENDS_GPU_TUNED_PRODUCTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernel_launcher.h"
#include "nybble/operations.h"

namespace nybble::gpu {

class MatrixProducts;

// A product beside which the next can run, if that has the same x.
struct Sibling {
  int idle_multiprocessors;
  int microseconds;
};

struct ProductRequest {
  Product product;
  bool batch_invariant = false;
  std::string_view forced = {};  // A kernel or family that must be used.
  // The last product had the same input, and left it prepared in the same scratch.
  bool is_prepared = false;
  Precision precision = Precision::kDefault;
  // Earlier work may be writing the weights, so nothing may start before that has ended.
  bool weights_may_change = true;
  std::optional<Sibling> sibling = {};  // The last product, if this one need not wait for it.
};

struct ProductChoice {
  std::string_view kernel;
  std::int64_t scratch_bytes = 0;
  bool prepares = false;  // Its input is in scratch afterwards.
  std::optional<Sibling> as_sibling = {};
};

// Whether forcing `forced` allows the kernel called `name`.
constexpr bool Allows(std::string_view forced, std::string_view name) {
  return forced.empty() || name == forced ||
         (name.starts_with(forced) && name[forced.size()] == '/');
}

// It counts as one more family that can be withdrawn.
inline constexpr std::string_view kMatrixAttention = "attention";

// An empty answer leaves the work to the portable kernel. Only running needs the device current.
class TunedProducts {
 public:
  virtual ~TunedProducts() = default;

  virtual std::vector<std::string> TunedKernelNames() const = 0;
  virtual std::optional<ProductChoice> ChooseTunedKernel(const ProductRequest& request) const = 0;
  virtual absl::Status RunTunedKernel(const ProductRequest& request, std::span<std::byte> scratch,
                                      void* stream) = 0;
  // What runs the kernels of matrix/tiles.h, if the vendor has those.
  virtual const MatrixProducts* matrix_products() const { return nullptr; }
  virtual std::optional<std::int64_t> LibraryGemmScratch(const GemmArguments& gemm) const = 0;
  virtual absl::Status RunLibraryGemm(const GemmArguments& gemm, const Target& target) = 0;

  // The families that failed first_use.h's check, which a vendor that is checked must never choose.
  // They are set before any other thread has the vendor.
  const std::vector<std::string>& withdrawn() const { return withdrawn_; }
  void set_withdrawn(std::vector<std::string> families) { withdrawn_ = std::move(families); }
  bool IsWithdrawn(std::string_view kernel) const {
    return std::ranges::any_of(withdrawn_,
                               [&](const std::string& family) { return Allows(family, kernel); });
  }

 private:
  std::vector<std::string> withdrawn_;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TUNED_PRODUCTS_H_
