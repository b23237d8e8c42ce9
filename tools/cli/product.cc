#include "tools/cli/product.h"

#include <cstdint>
#include <optional>

#include "base/arithmetic.h"

namespace nybble::cli {

void ProductOptions::AddArguments(std::vector<Argument>& arguments) {
  arguments.push_back(BackendArgument(&backend));
  arguments.push_back(PrecisionArgument(&precision_name));
  arguments.push_back({"--batch-invariant", "Make each row's bits independent of the other rows",
                       &batch_invariant});
}

absl::StatusOr<std::vector<float>> Multiply(ComputeBackend& backend, const Weights& weights,
                                            std::span<const float> x,
                                            const ProductOptions& options) {
  const WeightsInfo& info = weights.info();
  const std::int64_t rows = std::ssize(x) / info.inputs;
  const std::optional<std::int64_t> y_bytes =
      CheckedProduct({rows, info.outputs, SizeOf(DType::kF32)});
  if (!y_bytes) return ResourceExhausted("a result of %d x %d is too large", rows, info.outputs);
  std::vector<float> y(rows * info.outputs);
  if (rows == 0) return y;
  NYBBLE_ASSIGN_OR_RETURN(const Buffer device_x, backend.Allocate(std::ssize(std::as_bytes(x))));
  NYBBLE_ASSIGN_OR_RETURN(const Buffer device_y, backend.Allocate(*y_bytes));
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend.CreateStream());
  NYBBLE_RETURN_IF_ERROR(stream.Run(Upload{.from = std::as_bytes(x), .to = device_x.data()}));
  NYBBLE_RETURN_IF_ERROR(stream.Run(Linear{.weights = weights,
                                           .x = device_x.View(DType::kF32, rows, info.inputs),
                                           .y = device_y.View(DType::kF32, rows, info.outputs),
                                           .precision = options.precision(),
                                           .batch_invariant = options.batch_invariant}));
  NYBBLE_RETURN_IF_ERROR(
      stream.Run(Download{.from = device_y.data(), .to = std::as_writable_bytes(std::span(y))}));
  NYBBLE_RETURN_IF_ERROR(stream.Synchronize());
  return y;
}

}  // namespace nybble::cli
