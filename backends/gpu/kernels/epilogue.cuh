// What every product kernel does with its sums.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_EPILOGUE_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_EPILOGUE_CUH_

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/elements.cuh"
#include "base/device_code.h"
#include "nybble/activation.h"

namespace nybble::gpu {

inline constexpr float kLog2E = 1.44269504F;

// A negative power of two. As a square, it reaches subnormal numbers without a check.
template <typename Math>
NYBBLE_DEVICE float Decay(float half_of_power) {
  const float root = Math::NormalExp2(half_of_power);
  return root * root;
}

// The normal distribution below x. Its tail is the density times a polynomial in 1 / (1 + c|x|), a
// minimax fit with a relative error of 2e-7 as far as f32 reaches.
template <typename Math>
NYBBLE_DEVICE float NormalBelow(float x) {
  constexpr float kTerms[] = {0.0353272855F, -0.135799103F, 0.140351479F, -0.00451752766F,
                              0.105399164F,  0.109673228F,  0.124903223F, 0.124662353F};
  const float t = Math::NormalReciprocal(fmaf(fabsf(x), 0.3125F, 1));
  float sum = kTerms[0];
  NYBBLE_UNROLL
  for (int i = 1; i < 8; ++i) sum = fmaf(sum, t, kTerms[i]);
  const float tail = sum * t * Decay<Math>(x * x * (-0.25F * kLog2E));
  return x < 0 ? tail : 1 - tail;
}

template <typename Math>
NYBBLE_DEVICE float Logistic(float x) {
  const float decay = Decay<Math>(fabsf(x) * (-0.5F * kLog2E));
  return Math::NormalReciprocal(1 + decay) * (x < 0 ? decay : 1);
}

template <typename Math>
NYBBLE_DEVICE float Activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kRelu) return x < 0 ? 0 : x;
  if (activation == Activation::kGelu) return x * NormalBelow<Math>(x);
  // (1 + tanh t) / 2 is the logistic function of 2t, which neither cancels nor overflows to NaN.
  const float slope = activation == Activation::kSilu ? 1 : fmaf(x * x, 0.07135482F, 1.59576912F);
  return x * Logistic<Math>(x * slope);
}

// Branches once for all eight.
template <typename Math>
NYBBLE_DEVICE void ActivateEach(Activation activation, Octet& octet) {
  const auto apply = [&](Activation known) __attribute__((always_inline)) {
    NYBBLE_UNROLL
    for (float& value : octet.values) value = Activate<Math>(known, value);
  };
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu) return apply(Activation::kRelu);
  if (activation == Activation::kGelu) return apply(Activation::kGelu);
  if (activation == Activation::kSilu) return apply(Activation::kSilu);
  apply(Activation::kGeluTanh);
}

// These take outputs `output` to `output + 7` of one row.

template <typename Math>
NYBBLE_DEVICE void AddBias(const Product& product, int expert, int output, Octet& sums) {
  if (product.bias.data != nullptr) AddEach(sums, LoadOctet<Math>(product.bias, expert, output));
}

template <typename Math>
NYBBLE_DEVICE void StoreOutputs(const Product& product, int row, int output, Octet values) {
  if (product.accumulate) AddEach(values, LoadOctet<Math>(product.y, row, output));
  StoreOctet<Math>(product.y, row, output, values);
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_EPILOGUE_CUH_
