#ifndef NYBBLE_BACKENDS_GPU_PRODUCT_STEPS_H_
#define NYBBLE_BACKENDS_GPU_PRODUCT_STEPS_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/gpu/launches.h"
#include "backends/gpu/matrix/few_rows_launch.h"
#include "backends/gpu/vendor.h"
#include "nybble/operation.h"

namespace nybble::gpu {

inline constexpr std::string_view kPortableKernel = "portable";

bool IsProduct(const Operation& operation);

// The kernels of one Linear, GroupedLinear or MultiLinear: one for each matrix, or one for a matrix
// and its gate or its companion. If no kernel can take both, their sums go to scratch, and a last
// pass gates them.
class ProductSteps {
 public:
  static absl::StatusOr<ProductSteps> Plan(const Vendor& vendor, const Operation& product,
                                           std::string_view forced);

  std::string_view first_kernel() const;
  std::int64_t scratch_bytes() const;

  // The device is current, and the target has that much scratch.
  absl::Status Run(Vendor& vendor, const Target& target) const;
  // Empty unless the whole product is one launch of a few-rows kernel.
  std::optional<FewRowsLaunch> AsFewRows(const Target& target) const;

 private:
  struct Step {
    ProductRequest request;
    ProductChoice choice;
    std::optional<std::int64_t> sums_column = {};  // Where its output goes among the sums.
  };

  ProductSteps(const Vendor& vendor, std::string_view forced) : vendor_(&vendor), forced_(forced) {}

  template <typename Op>
  absl::Status AddProduct(const Op& op, const Routing& routing);
  absl::Status AddProjections(const MultiLinear& op);
  absl::Status AddGated(ProductRequest request, const Weights& gate);
  absl::Status AddStep(ProductRequest request, std::optional<std::int64_t> sums_column = {});
  std::int64_t SumsBytes() const;
  std::optional<FewRowsLaunch> AsFewRows(Step step, const Target& target) const;
  std::optional<FewRowsLaunch> AsPair(std::size_t first, const Target& target) const;
  absl::Status RunStep(Step step, Vendor& vendor, const Target& target) const;

  const Vendor* vendor_;
  std::string_view forced_;
  std::vector<Step> steps_;
  std::optional<Product> gated_;  // What the last pass finishes.
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_PRODUCT_STEPS_H_
