#ifndef NYBBLE_TESTS_BACKENDS_CPU_PRODUCTS_H_
#define NYBBLE_TESTS_BACKENDS_CPU_PRODUCTS_H_

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "formats/rows.h"
#include "nybble/compute_backend.h"

namespace nybble::cpu {

inline WeightsInfo InfoFor(Format format, std::int64_t outputs, std::int64_t inputs) {
  WeightsInfo info = {.format = format, .outputs = outputs, .inputs = inputs};
  if (IsGrouped(format)) info.grouping = {.size = 96, .zeros = Zeros::kInteger};
  return info;
}

// This device's memory is the host's, so views can borrow vectors.
inline absl::StatusOr<std::vector<float>> Multiply(ComputeBackend& backend,
                                                   const WeightsSource& source,
                                                   std::vector<float> x) {
  const WeightsInfo& info = source.info();
  const std::int64_t rows = std::ssize(x) / info.inputs;
  std::vector<float> y(rows * info.outputs);
  NYBBLE_ASSIGN_OR_RETURN(const Weights weights, backend.Pack(source));
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend.CreateStream());
  NYBBLE_RETURN_IF_ERROR(stream.Run(Linear{.weights = weights,
                                           .x = {x.data(), DType::kF32, rows, info.inputs},
                                           .y = {y.data(), DType::kF32, rows, info.outputs}}));
  NYBBLE_RETURN_IF_ERROR(stream.Synchronize());
  return y;
}

}  // namespace nybble::cpu

#endif  // NYBBLE_TESTS_BACKENDS_CPU_PRODUCTS_H_
