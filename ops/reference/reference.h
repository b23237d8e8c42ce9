// Products in f64 with exactly decoded weights, and how far a backend may differ from them.

#ifndef NYBBLE_OPS_REFERENCE_REFERENCE_H_
#define NYBBLE_OPS_REFERENCE_REFERENCE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/activation.h"
#include "nybble/device.h"
#include "nybble/dtype.h"
#include "nybble/operations.h"
#include "nybble/weights_source.h"

namespace nybble::reference {

// x W^T, with the norms that errors are measured against.
struct Product {
  std::vector<double> values;          // [rows, outputs]
  std::vector<double> x_rms;           // For each row.
  std::vector<double> weight_squares;  // For each output, the sum of its weights' squares.

  std::int64_t rows() const { return std::ssize(x_rms); }
  std::int64_t outputs() const { return std::ssize(weight_squares); }
  std::span<const double> Row(std::int64_t row) const {
    return std::span(values).subspan(row * outputs(), outputs());
  }
  // |W|, the Frobenius norm.
  double WeightNorm() const;
};

// Rows of the weights, numbered through the whole stack: one expert, or a sample.
struct OutputRange {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// `x` holds whole rows of `weights.info().inputs` values, already rounded to the type that the
// backend is given. Each row of the weights is decoded once, and few are in memory at a time.
absl::StatusOr<Product> Multiply(const WeightsSource& weights, std::span<const float> x,
                                 std::optional<OutputRange> outputs = {});

// |y - expected| / max(|expected|, floor), in L2 norms. It is infinite where `y` is not finite, or
// is not exactly zero though the divisor is. A row that is expected to hold NaN must hold one.
double RowError(std::span<const float> y, std::span<const double> expected, double floor);

struct WorstRow {
  std::int64_t row = 0;
  double error = 0;
};

// The largest `RowError` of row-major `y`, each with a floor of rms(x) |W|. Infinite if the sizes
// differ.
WorstRow Compare(std::span<const float> y, const Product& product);

struct BoundConditions {
  Arithmetic arithmetic = Arithmetic::kF32;
  Precision precision = Precision::kDefault;
  DType output_type = DType::kF32;
  std::int64_t outputs = 32;
};

// The most that a row's error may be, before bias and activation.
double ErrorBound(const BoundConditions& conditions);

double Activate(Activation activation, double value);

// The values that a tensor of a float type holds after `values` are stored in it.
std::vector<float> RoundTo(DType dtype, std::span<const float> values);

}  // namespace nybble::reference

#endif  // NYBBLE_OPS_REFERENCE_REFERENCE_H_
