// ggml's MUL_MAT and MUL_MAT_ID, as Nybble's operations.

#ifndef NYBBLE_INTEGRATIONS_GGML_PRODUCTS_H_
#define NYBBLE_INTEGRATIONS_GGML_PRODUCTS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "integrations/ggml/tensor.h"
#include "nybble/operations.h"
#include "nybble/stream.h"

namespace nybble::ggml {

// Each row of y is a row of x times one matrix of a stack.
struct Product {
  Weights weights = {};
  Tensor x = {};
  Tensor y = {};  // Dense, and f32.

  // For MUL_MAT_ID: [tokens, top] of i32, which names the matrix for each row of y, or is -1 for a
  // row of zeros. x has the counts {K, top or 1, tokens}.
  std::optional<TensorView> ids = {};
  // For MUL_MAT: the stack's size in dimension 2. The stack is stretched over x's dimensions 2 and
  // 3, so that neighbours there share a matrix.
  std::int64_t stack_width = 1;

  // With these, y = activation(x gate^T) * (x weights^T).
  Weights gate = {};
  Activation activation = Activation::kNone;
  Precision precision = Precision::kDefault;
};

// Whether a tensor can be a product's x. It does not look at the data.
bool CanBeInput(const Tensor& x);
// The rows of such a tensor, if they are evenly spaced.
std::optional<TensorView> AsMatrix(const Tensor& tensor);

// Runs products on a stream of a backend that computes on the host. They are complete on return.
class Multiplier {
 public:
  explicit Multiplier(Stream& stream) : stream_(stream) {}

  absl::Status Run(const Product& product);

 private:
  absl::Status ChooseMatrices(const Product& product);
  absl::Status RunGrouped(const Product& product);

  Stream& stream_;
  // Kept for their capacity.
  std::vector<std::int32_t> matrices_;  // For each row of y.
  std::vector<std::int32_t> offsets_;
  std::vector<std::int32_t> source_rows_;
  std::vector<std::int32_t> destination_rows_;
};

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_PRODUCTS_H_
