#include "tests/conformance/test_formats.h"

#include <optional>

namespace nybble::testing::conformance {

std::string TestFormat::Name() const {
  std::string name(FormatName(format));
  if (!HasGrouping()) return name;
  name += grouping.size == 0 ? "_row_" : "_g" + std::to_string(grouping.size) + "_";
  name += DTypeName(grouping.scale_type);
  if (grouping.zeros == Zeros::kInteger) name += "_zeros";
  if (grouping.zeros == Zeros::kReal) name += "_real_zeros";
  return reordered ? name + "_reordered" : name;
}

WeightsInfo TestFormat::Shape(std::int64_t outputs, std::int64_t inputs,
                              std::int64_t experts) const {
  WeightsInfo info = {format, outputs, inputs, experts, grouping};
  if (const std::optional<BlockSize> block = BlockSizeOf(format)) {
    info.inputs = (inputs + block->values - 1) / block->values * block->values;
  }
  if (!HasGrouping()) return info;
  // Padded where the inputs are not a multiple of 32.
  if (reordered) info.reordered_columns = (inputs + 31) / 32 * 32;
  if (grouping.size == 0) info.grouping.size = info.columns();
  return info;
}

std::vector<TestFormat> TestFormats() {
  std::vector<TestFormat> formats;
  for (const Format format : AllFormats()) {
    if (!IsGrouped(format)) formats.push_back({format});
  }
  formats.insert(formats.end(), {kGptq,
                                 kActOrderGptq,
                                 {Format::kInt4, {32, DType::kF16, Zeros::kNone}},
                                 {Format::kInt4, {64, DType::kBF16, Zeros::kReal}},
                                 {Format::kInt4, {24, DType::kF16, Zeros::kInteger}},
                                 {Format::kInt4, {0, DType::kF32, Zeros::kNone}},
                                 {Format::kInt8, {128, DType::kF16, Zeros::kReal}},
                                 {Format::kInt8, {32, DType::kF32, Zeros::kInteger}, true},
                                 {Format::kInt8, {0, DType::kBF16, Zeros::kNone}},
                                 {Format::kF8_E4M3, {128, DType::kF32}},
                                 {Format::kF8_E4M3, {32, DType::kBF16}, true},
                                 {Format::kNVFP4, {0, DType::kF32}}});
  return formats;
}

}  // namespace nybble::testing::conformance
