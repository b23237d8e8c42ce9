// `CausalConvolution` and `GatedDeltaRule` in f64, a token at a time.

#ifndef NYBBLE_OPS_REFERENCE_RECURRENT_H_
#define NYBBLE_OPS_REFERENCE_RECURRENT_H_

#include <span>
#include <vector>

#include "nybble/activation.h"

namespace nybble::reference {

double Sigmoid(double value);

// The weights and the state are row-major. The state moves on by this token.
std::vector<double> Convolve(std::span<const float> x, std::span<const float> weights,
                             Activation activation, std::span<double> state);

// One token of one head.
struct DeltaInputs {
  std::span<const float> q, k, v;
  double a, b, rate, a_bias, epsilon;
};
std::vector<double> ApplyDeltaRule(const DeltaInputs& inputs, std::span<double> state);

}  // namespace nybble::reference

#endif  // NYBBLE_OPS_REFERENCE_RECURRENT_H_
