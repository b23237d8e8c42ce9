#include "ops/reference/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "base/status.h"

namespace nybble::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The product of two floats is exact in f64. Separate sums let the compiler vectorise the loop.
double Dot(const float* a, const float* b, std::int64_t count) {
  constexpr int kLanes = 8;
  std::array<double, kLanes> sums = {};
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[lane] += static_cast<double>(a[i + lane]) * b[i + lane];
    }
  }
  for (; i < count; ++i) sums[0] += static_cast<double>(a[i]) * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

absl::StatusOr<Product> MultiplyRange(const WeightsSource& weights, std::span<const float> x,
                                      OutputRange range) {
  const std::int64_t inputs = weights.info().inputs;
  const std::int64_t rows = std::ssize(x) / inputs;
  Product product = {.values = std::vector<double>(rows * range.count),
                     .x_rms = std::vector<double>(rows),
                     .weight_squares = std::vector<double>(range.count)};
  for (std::int64_t row = 0; row < rows; ++row) {
    const float* x_row = &x[row * inputs];
    product.x_rms[row] = std::sqrt(Dot(x_row, x_row, inputs) / static_cast<double>(inputs));
  }
  // A panel of weights stays in the cache while every row of x passes it.
  constexpr std::int64_t kPanelOutputs = 8;
  std::vector<float> panel(kPanelOutputs * inputs);
  for (std::int64_t first = 0; first < range.count; first += kPanelOutputs) {
    const std::int64_t count = std::min(kPanelOutputs, range.count - first);
    NYBBLE_RETURN_IF_ERROR(
        weights.DecodeRows(range.first + first, std::span(panel).first(count * inputs)));
    for (std::int64_t i = 0; i < count; ++i) {
      product.weight_squares[first + i] = Dot(&panel[i * inputs], &panel[i * inputs], inputs);
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t i = 0; i < count; ++i) {
        product.values[row * range.count + first + i] =
            Dot(&x[row * inputs], &panel[i * inputs], inputs);
      }
    }
  }
  return product;
}

}  // namespace

double Product::WeightNorm() const {
  return std::sqrt(std::accumulate(weight_squares.begin(), weight_squares.end(), 0.0));
}

absl::StatusOr<Product> Multiply(const WeightsSource& weights, std::span<const float> x,
                                 std::optional<OutputRange> outputs) {
  const WeightsInfo& info = weights.info();
  if (std::ssize(x) % info.inputs != 0) {
    return InvalidArgument("%d activations are not whole rows of %d", x.size(), info.inputs);
  }
  const OutputRange range = outputs.value_or(OutputRange{.count = info.rows()});
  if (range.first < 0 || range.count < 0 || range.count > info.rows() - range.first) {
    return InvalidArgument("%d outputs from output %d do not lie within %d", range.count,
                           range.first, info.rows());
  }
  return CatchOutOfMemory([&] { return MultiplyRange(weights, x, range); });
}

double RowError(std::span<const float> y, std::span<const double> expected, double floor) {
  if (y.size() != expected.size()) return kInfinity;
  double difference_squares = 0;
  double expected_squares = 0;
  for (std::size_t i = 0; i < y.size(); ++i) {
    difference_squares += (y[i] - expected[i]) * (y[i] - expected[i]);
    expected_squares += expected[i] * expected[i];
  }
  if (std::isnan(expected_squares)) {
    return std::ranges::any_of(y, [](float value) { return std::isnan(value); }) ? 0 : kInfinity;
  }
  if (!std::isfinite(difference_squares)) return kInfinity;
  if (difference_squares == 0) return 0;
  const double divisor = std::max(std::sqrt(expected_squares), floor);
  return divisor > 0 ? std::sqrt(difference_squares) / divisor : kInfinity;
}

WorstRow Compare(std::span<const float> y, const Product& product) {
  if (y.size() != product.values.size()) return {.error = kInfinity};
  const double weight_norm = product.WeightNorm();
  WorstRow worst;
  for (std::int64_t row = 0; row < product.rows(); ++row) {
    const double error = RowError(y.subspan(row * product.outputs(), product.outputs()),
                                  product.Row(row), product.x_rms[row] * weight_norm);
    if (error > worst.error) worst = {.row = row, .error = error};
  }
  return worst;
}

double ErrorBound(const BoundConditions& conditions) {
  const Arithmetic arithmetic =
      conditions.precision == Precision::kHigh ? Arithmetic::kF32 : conditions.arithmetic;
  double bound = 1e-5;
  if (arithmetic == Arithmetic::kF16 || conditions.output_type == DType::kF16) bound = 2e-3;
  if (conditions.output_type == DType::kBF16) bound = 1.5e-2;
  if (arithmetic == Arithmetic::kInt8) bound = 2.5e-2;
  // The norm of a few errors strays further from its mean.
  return conditions.outputs < 32 ? 3 * bound : bound;
}

double Activate(Activation activation, double value) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return value < 0 ? 0 : value;
    case Activation::kSilu:
      return value / (1 + std::exp(-value));
    case Activation::kGelu:
      return value / 2 * std::erfc(-value / std::numbers::sqrt2);
    case Activation::kGeluTanh: {
      const double cubic = value + 0.044715 * value * value * value;
      // (1 + tanh(u)) / 2, in the form that does not cancel.
      return value / (1 + std::exp(-2 * std::sqrt(2 / std::numbers::pi) * cubic));
    }
  }
  return value;
}

std::vector<float> RoundTo(DType dtype, std::span<const float> values) {
  return DecodeFloats(EncodeFloats(values, dtype), dtype);
}

}  // namespace nybble::reference
