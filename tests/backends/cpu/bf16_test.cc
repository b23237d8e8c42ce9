// Whole products in bf16 on any processor, with AMX's instructions in plain C++.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

#include "backends/cpu/execute.h"
#include "backends/cpu/kernels/bf16_products.h"
#include "formats/rows.h"
#include "nybble/registry.h"
#include "nybble/testing/random_weights.h"
#include "ops/reference/reference.h"
#include "tests/backends/cpu/amx_stand_in.h"
#include "tests/support/status_matchers.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

using ::nybble::testing::RandomFloats;
using ::nybble::testing::RandomWeights;
using ::testing::EndsWith;

// One of each kind of codes and of scales.
constexpr Format kFormats[] = {Format::kQ4_K,    Format::kQ6_K,  Format::kQ8_0, Format::kIQ4_XS,
                               Format::kIQ2_XXS, Format::kMXFP4, Format::kInt4};

Isa HostIsa() {
  static const Isa isa = SupportedIsas().front();
  return isa;
}

FormatKernels WithBf16(Format format) {
  FormatKernels kernels = HostIsa().kernels->for_format(format);
  if (DenseType(format)) return kernels;
  if (!HasIntegerKernels(HostIsa()))
    kernels.multiply_quantized_rows = MultiplyQuantizedRows<GroupedDecoder<4>>;  // It never runs.
  kernels.multiply_bf16 = MultiplyBf16<PlainAmx>;
  if (format == Format::kInt4) kernels.decode_to_bf16 = DecodeToBf16<GroupedDecoder<4>>;
  blocks::Visit(format, [&]<typename Block>(Block) {
    if constexpr (std::ranges::count(kFormats, Block::kFormat) != 0) {
      kernels.decode_to_bf16 = DecodeToBf16<BlockDecoder<Block>>;
    }
  });
  return kernels;
}

class AmxBf16 : public ::testing::Test {
 protected:
  AmxBf16() { kernels_.for_format = WithBf16; }

  static TensorView Rows(std::vector<float>& values, std::int64_t rows) {
    return {values.data(), DType::kF32, rows, std::ssize(values) / rows};
  }
  Weights Pack(const WeightsInfo& info) {
    return backend_->Pack(RandomWeights(info).value()).value();
  }

  // Scratch starts as NaN, and must not be written past its end.
  void Run(const Operation& product, int threads, std::string_view kernel = "plain/bf16") {
    constexpr std::byte kPoison{0xFF};
    constexpr std::int64_t kGuardBytes = 1 << 16;
    ThreadPool pool(threads);
    Chooser chooser({{"plain", &kernels_}}, pool);
    ASSERT_OK(chooser.Force(kernel));
    ASSERT_OK_AND_ASSIGN(const Choice choice, chooser.Choose(product));
    ASSERT_OK_AND_ASSIGN(const Buffer scratch,
                         backend_->Allocate(ScratchBytes(product, choice) + kGuardBytes));
    std::ranges::fill(scratch.bytes(), kPoison);
    EXPECT_OK(Execute(product, choice, scratch.bytes().data(), pool));
    EXPECT_EQ(std::ranges::count(scratch.bytes().last(kGuardBytes), kPoison), kGuardBytes);
  }

  void ExpectErrorBelow(double bound, const WeightsInfo& info, std::vector<float> x) {
    const std::int64_t rows = std::ssize(x) / info.inputs;
    ASSERT_OK_AND_ASSIGN(const auto expected, reference::Multiply(RandomWeights(info).value(), x));
    std::vector<float> y(rows * info.outputs, NAN);
    Run(Linear{.weights = Pack(info), .x = Rows(x, rows), .y = Rows(y, rows)}, 1);
    EXPECT_LT(reference::Compare(y, expected).error, bound)
        << FormatName(info.format) << ", rows: " << rows;
  }

  Kernels kernels_ = *HostIsa().kernels;
  const std::unique_ptr<ComputeBackend> backend_ = CreateBackend("cpu").value();
};

// Each operand is off by 1.7e-3, and the worst row by somewhat more than both together.
constexpr double kBf16Error = 4e-3;

TEST_F(AmxBf16, IsWithinItsRoundingForEachKindOfFormat) {
  for (const Format format : kFormats) {
    WeightsInfo info = {format, 83, 512};
    if (IsGrouped(format)) info.grouping = {.size = 96, .zeros = Zeros::kInteger};
    ExpectErrorBelow(kBf16Error, info, RandomFloats(33 * info.inputs));
  }
}

TEST_F(AmxBf16, CoversTheEdgesOfBandsBlocksAndPasses) {
  for (const std::int64_t rows : {1, 16, 17, 32, 49}) {
    ExpectErrorBelow(kBf16Error, {Format::kQ8_0, 100, 288}, RandomFloats(rows * 288));
  }
  for (const std::int64_t rows : {257, 600}) {
    ExpectErrorBelow(kBf16Error, {Format::kQ8_0, 96, 64}, RandomFloats(rows * 64));
  }
  ExpectErrorBelow(kBf16Error, {Format::kQ8_0, 550, 288}, RandomFloats(3 * 288L));
}

TEST_F(AmxBf16, KeepsOperandsThatFitExact) {
  std::vector<float> x = RandomFloats(16 * 288L, {.magnitude = 20});
  for (float& value : x) value = std::round(value);
  ExpectErrorBelow(1e-6, {Format::kMXFP4, 40, 288}, x);
}

TEST_F(AmxBf16, GatesExpertsAlikeOnAnyThreads) {
  // The second half of the weights starts inside a panel, and one expert has no slots.
  constexpr std::int64_t kSlots = 60;
  constexpr std::int64_t kOutputs = 520;
  std::vector<std::int32_t> offsets = {0, 1, 1, 41, kSlots};
  std::vector<float> x = RandomFloats(kSlots * 64);
  std::vector<float> y(kSlots * kOutputs);
  GroupedLinear product = {.weights = Pack({Format::kQ8_0, 2 * kOutputs, 64, 4}),
                           .x = Rows(x, kSlots),
                           .y = Rows(y, kSlots),
                           .offsets = {offsets.data(), DType::kI32, 1, 5}};
  product.gating = Gating::kHalves;
  product.activation = Activation::kSilu;
  Run(product, 1);
  const std::vector<float> alone = y;
  Run(product, 3);
  EXPECT_TRUE(y == alone);

  product.precision = Precision::kHigh;
  ASSERT_OK_AND_ASSIGN(Stream stream, backend_->CreateStream());
  ASSERT_OK(stream.Run(product));
  for (std::int64_t slot = 0; slot < kSlots; ++slot) {
    double errors = 0;
    double squares = 0;
    for (std::int64_t i = slot * kOutputs; i < (slot + 1) * kOutputs; ++i) {
      errors += std::pow(alone[i] - y[i], 2);
      squares += std::pow(y[i], 2);
    }
    EXPECT_LT(std::sqrt(errors / squares), 2 * kBf16Error) << slot;
  }
}

TEST_F(AmxBf16, IsChosenForEachExpertByItsOwnSlots) {
  if (!HasIntegerKernels(HostIsa())) GTEST_SKIP() << "this processor has no integer kernels";
  constexpr std::int64_t kSlots = 100;
  constexpr std::int64_t kOutputs = 40;
  std::vector<std::int32_t> offsets = {0, 5, 53, 53, kSlots};
  std::vector<float> x = RandomFloats(kSlots * 64);
  const Weights weights = Pack({Format::kQ8_0, kOutputs, 64, 4});
  const auto result_of = [&](std::string_view kernel) {
    std::vector<float> y(kSlots * kOutputs, 1);
    Run(GroupedLinear{.weights = weights,
                      .x = Rows(x, kSlots),
                      .y = Rows(y, kSlots),
                      .offsets = {offsets.data(), DType::kI32, 1, 5},
                      .accumulate = true},
        2, kernel);
    return y;
  };
  const std::vector<float> in_bf16 = result_of("plain/bf16");
  std::vector<float> expected = result_of("plain/integer");
  ASSERT_FALSE(expected == in_bf16);
  std::copy_n(&in_bf16[5 * kOutputs], 48 * kOutputs, &expected[5 * kOutputs]);
  EXPECT_TRUE(result_of("") == expected);
}

TEST_F(AmxBf16, IsChosenOnlyForManyRowsThatMayDependOnTheirBatch) {
  const ThreadPool pool(1);
  const Chooser chooser({{"plain", &kernels_}}, pool);
  const Weights weights = Pack({Format::kQ8_0, 1, 32});
  const auto kernel_for = [&](std::int64_t rows, Linear linear) {
    linear.weights = weights;
    linear.x.rows = rows;
    return chooser.KernelFor(linear).value();
  };
  EXPECT_THAT(kernel_for(64, {}), EndsWith("/bf16"));
  EXPECT_THAT(kernel_for(8, {}), EndsWith("/integer"));
  EXPECT_THAT(kernel_for(64, {.batch_invariant = true}), EndsWith("/integer"));
  EXPECT_THAT(kernel_for(64, {.precision = Precision::kHigh}), EndsWith("/float"));

  MultiLinear mixed = {.projections = {{weights, {}}, {Pack({Format::kF32, 1, 32}), {}}}};
  mixed.x.rows = 64;
  EXPECT_THAT(chooser.KernelFor(mixed).value(), EndsWith("/integer"));
}

}  // namespace
}  // namespace nybble::cpu::NYBBLE_ISA
