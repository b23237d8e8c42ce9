// Chooses and launches the matrix kernels, for any vendor.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_MATRIX_PRODUCTS_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_MATRIX_PRODUCTS_H_

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/matrix/few_rows_launch.h"
#include "backends/gpu/matrix/plan.h"
#include "backends/gpu/matrix/plan_cache.h"
#include "backends/gpu/tuned_products.h"

namespace nybble::gpu {

// A vendor's builds, under one policy.
struct MatrixKernels {
  TileKernels (*tiles_of)(Format format);
  PassKernels passes;
  AttentionKernels attention;
  // For a chip with wgmma.
  absl::StatusOr<HopperArguments> (*hopper_arguments)(const Plan& plan, const Product& product,
                                                      const Batch* batches) = nullptr;
};

// For one chip. Any thread may call it.
class MatrixProducts {
 public:
  MatrixProducts(const Chip& chip, const MatrixKernels& kernels);

  // Without those that the chip cannot run.
  const AttentionKernels& attention_kernels() const { return kernels_.attention; }

  // These are as in `TunedProducts`. A product is one to three launches.
  std::vector<std::string> KernelNames() const;
  std::optional<ProductChoice> Choose(const ProductRequest& request) const;
  absl::Status Run(const ProductRequest& request, std::span<std::byte> scratch,
                   KernelLauncher& launcher, void* stream) const;

  // Empty unless the product is one launch of a few-rows kernel.
  std::optional<FewRowsLaunch> AsFewRows(const ProductRequest& request) const;

 private:
  const Chip chip_;
  MatrixKernels kernels_;
  mutable PlanCache plans_;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_MATRIX_PRODUCTS_H_
