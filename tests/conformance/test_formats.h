#ifndef NYBBLE_TESTS_CONFORMANCE_TEST_FORMATS_H_
#define NYBBLE_TESTS_CONFORMANCE_TEST_FORMATS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "nybble/format.h"

namespace nybble::testing::conformance {

// A way to store weights, without a shape.
struct TestFormat {
  Format format = Format::kQ4_K;
  Grouping grouping = {};  // A size of zero means the whole row.
  bool reordered = false;

  bool HasGrouping() const { return IsGrouped(format) || grouping != Grouping{}; }
  std::string Name() const;
  // `inputs` is rounded up to whole blocks.
  WeightsInfo Shape(std::int64_t outputs, std::int64_t inputs, std::int64_t experts = 1) const;
};

// Every GGUF format, and grouped ones that between them use each option.
std::vector<TestFormat> TestFormats();

// For what does not depend on the decoder: one with offsets, one with small blocks, one grouped.
inline constexpr TestFormat kQ4K = {Format::kQ4_K};
inline constexpr TestFormat kQ80 = {Format::kQ8_0};
inline constexpr TestFormat kGptq = {Format::kInt4, {128, DType::kF16, Zeros::kInteger}};
inline constexpr TestFormat kActOrderGptq = {kGptq.format, kGptq.grouping, true};

}  // namespace nybble::testing::conformance

#endif  // NYBBLE_TESTS_CONFORMANCE_TEST_FORMATS_H_
