// The exactness of the kernels, which the conformance suite's bound for 8-bit activations would
// hide.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/cpu/host.h"
#include "formats/blocks.h"
#include "formats/rows.h"
#include "nybble/extensions.h"
#include "nybble/registry.h"
#include "nybble/testing/random_weights.h"
#include "ops/reference/reference.h"
#include "tests/backends/cpu/products.h"
#include "tests/support/status_matchers.h"

namespace nybble::cpu {
namespace {

using ::nybble::testing::RandomFloats;
using ::nybble::testing::RandomWeights;

// Whole numbers, with 127 among every 32, which 8 bits hold exactly.
std::vector<float> ExactActivations(std::int64_t count) {
  std::vector<float> x = RandomFloats(count, {.magnitude = 50});
  for (float& value : x) value = std::clamp(std::round(value), -127.0F, 127.0F);
  for (std::int64_t i = 0; i < count; i += kChunkValues) x[i + i / kChunkValues % 32] = 127;
  return x;
}

void ExpectExactOnEveryKernel(const WeightsSource& source, const std::vector<float>& x) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu"));
  ASSERT_OK_AND_ASSIGN(const reference::Product expected, reference::Multiply(source, x));
  auto* control = backend->FindExtension<KernelControl>();
  for (const std::string& kernel : control->KernelNames()) {
    if (kernel.ends_with("/words") || kernel.ends_with("/bf16")) continue;  // They round weights.
    const bool holds_floats =
        DenseType(source.info().format) || source.info().format == Format::kF8_E4M3;
    if (holds_floats && !kernel.ends_with("/float")) continue;
    ASSERT_OK(control->Force(kernel));
    ASSERT_OK_AND_ASSIGN(const std::vector<float> y, Multiply(*backend, source, x));
    EXPECT_LT(reference::Compare(y, expected).error, 1e-5)
        << FormatName(source.info().format) << " on " << kernel << ", rows: " << expected.rows();
  }
}

TEST(CpuKernels, AreExactForActivationsThatFitEightBits) {
  for (const Format format : AllFormats()) {
    ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(InfoFor(format, 83, 512)));
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25}) {
      ExpectExactOnEveryKernel(source, ExactActivations(rows * 512));
    }
  }
}

TEST(CpuKernels, AreExactAcrossBlocksAndPassesOfRows) {
  ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(InfoFor(Format::kQ5_1, 35, 416)));
  for (const int rows : {144, 145, 576, 577, 1300}) {
    ExpectExactOnEveryKernel(source, ExactActivations(rows * 416));
  }
}

// With a codebook, the code chooses an entry, counted from either end, and one sign for all.
template <typename Block>
void WriteConstantCode(std::uint8_t* block, int i, int code) {
  using Low = typename Block::Low;
  if constexpr (!Block::kHasCodebook) {
    blocks::WriteCode<Block>(block, i, code % (1 << (Block::kLowBits + Block::kHighBits)));
  } else if (i % Low::Book::kEntryValues == 0) {
    const int index = code % 2 == 0 ? code / 4 : Low::kEntryCount - 1 - code / 4;
    Low::Write(block, i / Low::Book::kEntryValues, index);
    if constexpr (Block::kHighBits != 0) Block::High::Write(block, i / 8, code / 2 % 2 * 255);
  }
}

// Random weights in which all the codes of row r are one value, the extremes among them.
absl::StatusOr<WeightsSource> ConstantCodes(Format format) {
  const WeightsInfo info = InfoFor(format, 256, 256);
  NYBBLE_ASSIGN_OR_RETURN(const WeightsSource random, RandomWeights(info));
  std::vector<std::byte> bytes(info.outputs * RowBytes(info));
  NYBBLE_RETURN_IF_ERROR(random.ReadRows(0, bytes));
  for (int code = 0; code < info.outputs; ++code) {
    auto* row = reinterpret_cast<std::uint8_t*>(&bytes[code * RowBytes(info)]);
    if (IsGrouped(format)) std::memset(row, code, GroupedRow(info).ScaleAt(0));
    blocks::Visit(format, [&]<typename Block>(Block) {
      for (auto* at = row; at < row + RowBytes(info); at += Block::kBytes) {
        std::uint8_t scales[Block::kScaleBytes];
        blocks::ReadScales<Block>(at, scales);
        std::fill_n(at, Block::kBytes, 0);
        blocks::WriteScales<Block>(scales, at);
        for (int i = 0; i < Block::kValues; ++i) WriteConstantCode<Block>(at, i, code);
      }
    });
  }
  return WeightsSource::Own(info, std::move(bytes));
}

TEST(CpuKernels, DoNotSaturateAtTheLargestSums) {
  std::vector<float> x(512, 127.0F);
  std::fill(x.begin() + 256, x.end(), -127.0F);
  for (const Format format : AllFormats()) {
    ASSERT_OK_AND_ASSIGN(const WeightsSource source, ConstantCodes(format));
    ExpectExactOnEveryKernel(source, x);
  }
}

class CpuWords : public ::testing::Test {
 protected:
  void SetUp() override {
    std::erase_if(kernels_, [](const std::string& name) { return !name.ends_with("/words"); });
    if (kernels_.empty()) GTEST_SKIP() << "this processor has no kernel for 16-bit integers";
  }

  void ExpectErrorBelow(double bound, const WeightsSource& source, const std::vector<float>& x) {
    ASSERT_OK_AND_ASSIGN(const reference::Product expected, reference::Multiply(source, x));
    for (const std::string& kernel : kernels_) {
      ASSERT_OK(control_.Force(kernel));
      ASSERT_OK_AND_ASSIGN(const std::vector<float> y, Multiply(*backend_, source, x));
      EXPECT_LT(reference::Compare(y, expected).error, bound)
          << FormatName(source.info().format) << " on " << kernel << ", rows: " << expected.rows();
    }
  }

  const std::unique_ptr<ComputeBackend> backend_ = CreateBackend("cpu").value();
  KernelControl& control_ = *backend_->FindExtension<KernelControl>();
  std::vector<std::string> kernels_ = control_.KernelNames();
};

TEST_F(CpuWords, AreWithinAThousandth) {
  for (const Format format : {Format::kF16, Format::kBF16}) {
    // An odd number of columns leaves half a pair.
    ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(InfoFor(format, 83, 531)));
    for (const std::int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 150}) {
      ExpectErrorBelow(1e-3, source, RandomFloats(rows * 531));
    }
  }
  for (const float magnitude : {1e-25F, 1e25F}) {
    ASSERT_OK_AND_ASSIGN(const WeightsSource source,
                         RandomWeights(InfoFor(Format::kBF16, 83, 300), {.magnitude = magnitude}));
    ExpectErrorBelow(1e-3, source, RandomFloats(300, {.magnitude = 1 / magnitude}));
  }
}

TEST_F(CpuWords, DoNotOverflowAtTheLargestSums) {
  ASSERT_OK_AND_ASSIGN(const WeightsSource source,
                       WeightsSource::Own(InfoFor(Format::kF16, 1, 512),
                                          EncodeFloats(std::vector(512, 3.0F), DType::kF16)));
  for (const float value : {7.0F, -7.0F}) ExpectErrorBelow(1e-6, source, std::vector(512, value));
}

TEST_F(CpuWords, AreChosenOnlyForManyRowsThatMayDependOnTheirBatch) {
  const auto kernel_for = [&](Format format, std::int64_t rows, Linear linear) {
    std::vector<float> x(rows), y(rows);
    linear.weights = backend_->Pack(RandomWeights(InfoFor(format, 1, 1)).value()).value();
    linear.x = {x.data(), DType::kF32, rows, 1};
    linear.y = {y.data(), DType::kF32, rows, 1};
    return control_.KernelFor(linear).value();
  };
  using ::testing::EndsWith;
  EXPECT_THAT(kernel_for(Format::kBF16, 16, {}), EndsWith("/words"));
  EXPECT_THAT(kernel_for(Format::kBF16, 15, {}), EndsWith("/float"));
  EXPECT_THAT(kernel_for(Format::kF32, 16, {}), EndsWith("/float"));
  EXPECT_THAT(kernel_for(Format::kF16, 16, {.batch_invariant = true}), EndsWith("/float"));
  EXPECT_THAT(kernel_for(Format::kF16, 16, {.precision = Precision::kHigh}), EndsWith("/float"));
}

TEST(CpuKernels, ActivateLikeTheReference) {
  std::vector<float> inputs = {0, 1e-30F, -1e-30F, 88, -88, 1e4F, -1e4F, 3e38F, -3e38F};
  for (int i = 0; inputs.size() < 4096; ++i) inputs.push_back(static_cast<float>(i - 2000) / 97);
  for (const Isa& isa : SupportedIsas()) {
    for (const Activation activation :
         {Activation::kRelu, Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
      std::vector<float> values = inputs;
      isa.kernels->activate(activation, values.data(), 4096);
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_NEAR(values[i], reference::Activate(activation, inputs[i]),
                    4e-7 * std::abs(inputs[i]))
            << isa.name << ", activation " << static_cast<int>(activation) << " of " << inputs[i];
      }
      values.assign(kPanelRows, NAN);
      isa.kernels->activate(activation, values.data(), kPanelRows);
      EXPECT_TRUE(std::isnan(values[0])) << isa.name;
    }
  }
}

TEST(CpuKernels, ReadDependsOnEveryByte) {
  for (const Isa& isa : SupportedIsas()) {
    std::vector<std::uint8_t> bytes(1111);
    for (std::uint8_t& byte : bytes) {
      byte = 1;
      ASSERT_NE(isa.kernels->read(bytes.data(), std::ssize(bytes)), 0U) << isa.name;
      byte = 0;
    }
  }
}

}  // namespace
}  // namespace nybble::cpu
