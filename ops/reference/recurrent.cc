#include "ops/reference/recurrent.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>

#include "ops/reference/reference.h"

namespace nybble::reference {
namespace {

std::vector<double> OfUnitLength(std::span<const float> values, double epsilon) {
  std::vector<double> unit(values.begin(), values.end());
  const double length =
      std::sqrt(std::inner_product(unit.begin(), unit.end(), unit.begin(), epsilon));
  for (double& value : unit) value /= length;
  return unit;
}

}  // namespace

double Sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

std::vector<double> Convolve(std::span<const float> x, std::span<const float> weights,
                             Activation activation, std::span<double> state) {
  std::vector<double> window(state.begin(), state.end());
  window.insert(window.end(), x.begin(), x.end());
  std::vector<double> y(x.size());
  for (std::size_t i = 0; i < window.size(); ++i) y[i % x.size()] += weights[i] * window[i];
  for (double& value : y) value = Activate(activation, value);
  std::ranges::copy(std::span(window).last(state.size()), state.begin());
  return y;
}

std::vector<double> ApplyDeltaRule(const DeltaInputs& inputs, std::span<double> state) {
  const std::size_t size = inputs.v.size();
  const std::vector<double> q = OfUnitLength(inputs.q, inputs.epsilon);
  const std::vector<double> k = OfUnitLength(inputs.k, inputs.epsilon);
  const double decay = std::pow(1 + std::exp(inputs.a + inputs.a_bias), inputs.rate);
  for (double& value : state) value *= decay;
  std::vector<double> y(size);
  for (std::size_t value = 0; value < size; ++value) {
    const std::span row = state.subspan(value * size, size);
    const double error = inputs.v[value] - std::inner_product(k.begin(), k.end(), row.begin(), 0.0);
    for (std::size_t key = 0; key < size; ++key) row[key] += Sigmoid(inputs.b) * error * k[key];
    y[value] = std::inner_product(q.begin(), q.end(), row.begin(), 0.0) / std::sqrt(size);
  }
  return y;
}

}  // namespace nybble::reference
