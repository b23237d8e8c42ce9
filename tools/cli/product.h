// A product from host memory to host memory, as `matmul` and `verify` run it.

#ifndef NYBBLE_TOOLS_CLI_PRODUCT_H_
#define NYBBLE_TOOLS_CLI_PRODUCT_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/compute_backend.h"
#include "nybble/operations.h"
#include "tools/cli/command.h"

namespace nybble::cli {

struct ProductOptions {
  std::string backend = "auto";
  std::string precision_name = "default";
  bool batch_invariant = false;

  Precision precision() const { return PrecisionNamed(precision_name); }
  void AddArguments(std::vector<Argument>& arguments);
};

// x W^T, for whole rows of x. Both are row-major.
absl::StatusOr<std::vector<float>> Multiply(ComputeBackend& backend, const Weights& weights,
                                            std::span<const float> x,
                                            const ProductOptions& options);

}  // namespace nybble::cli

#endif  // NYBBLE_TOOLS_CLI_PRODUCT_H_
