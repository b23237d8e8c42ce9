#include "ops/reference/layers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "base/status.h"
#include "ops/reference/reference.h"

namespace nybble::reference {

double ElementTolerance(DType dtype, double expected) {
  constexpr double kSmallestNormal = std::numeric_limits<float>::min();
  if (dtype == DType::kF32) return std::max(1e-5 * std::abs(expected), kSmallestNormal);
  const int exponent = std::ilogb(std::max(std::abs(expected), kSmallestNormal));
  if (dtype == DType::kF16) return std::ldexp(2.0, std::max(exponent, -14) - 10);
  return std::max(std::ldexp(2.0, exponent - 7), kSmallestNormal);
}

std::vector<double> Normalize(std::span<const float> x, std::span<const float> weight,
                              double epsilon) {
  std::vector<double> y(x.begin(), x.end());
  const double squares = std::inner_product(y.begin(), y.end(), y.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(y.size()) + epsilon);
  for (std::size_t i = 0; i < y.size(); ++i) y[i] *= weight[i] / rms;
  return y;
}

Choices ChooseExperts(std::span<const float> logits, int top, bool renormalize) {
  const auto value = [&](std::int32_t expert) -> double {
    return std::isnan(logits[expert]) ? -INFINITY : logits[expert];
  };
  std::vector<std::int32_t> experts(logits.size());
  std::iota(experts.begin(), experts.end(), 0);
  std::ranges::stable_sort(experts, {}, [&](std::int32_t expert) {
    return std::pair(std::isnan(logits[expert]), -value(expert));
  });
  if (renormalize) experts.resize(top);
  std::vector<double> weights;
  weights.reserve(experts.size());
  for (const std::int32_t expert : experts) {
    weights.push_back(std::exp(value(expert) - value(experts[0])));
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  experts.resize(top);
  weights.resize(top);
  return {experts, weights};
}

Slots SortChoices(std::span<const std::int32_t> choices, int top, int experts) {
  Slots slots = {.offsets = {0}, .source_rows = {}, .destination_rows = {}};
  for (int expert = 0; expert < experts; ++expert) {
    for (int choice = 0; choice < std::ssize(choices); ++choice) {
      if (choices[choice] != expert) continue;
      slots.source_rows.push_back(choice / top);
      slots.destination_rows.push_back(choice);
    }
    slots.offsets.push_back(static_cast<std::int32_t>(slots.source_rows.size()));
  }
  slots.source_rows.resize(choices.size(), -1);
  slots.destination_rows.resize(choices.size(), -1);
  return slots;
}

absl::StatusOr<std::vector<double>> Apply(const Mlp& mlp, std::int64_t place,
                                          std::span<const float> x) {
  const auto multiply = [&](const WeightsSource& stack, std::span<const float> row) {
    const std::int64_t outputs = stack.info().outputs;
    return Multiply(stack, row, OutputRange{place * outputs, outputs});
  };
  NYBBLE_ASSIGN_OR_RETURN(const Product gate, multiply(mlp.gate.value_or(mlp.up), x));
  NYBBLE_ASSIGN_OR_RETURN(const Product up, multiply(mlp.up, x));
  std::vector<float> hidden(mlp.gate ? up.outputs() : up.outputs() / 2);
  const std::size_t first_up = up.values.size() - hidden.size();
  for (std::size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] =
        static_cast<float>(Activate(mlp.activation, gate.values[i]) * up.values[first_up + i]);
  }
  NYBBLE_ASSIGN_OR_RETURN(Product down, multiply(mlp.down, hidden));
  return std::move(down.values);
}

}  // namespace nybble::reference
