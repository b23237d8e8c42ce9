#include "io/checkpoints/grouped_arrays.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "formats/group_order.h"
#include "formats/rows.h"
#include "io/checkpoints/code_tiles.h"
#include "io/checkpoints/panels.h"

namespace nybble {
namespace {

enum ArrayIndex : std::uint8_t { kCodes, kScales, kZeros };
using LinedArrays = std::array<LinedArray, Panel::kArrays>;

bool IsWeightOnly(Packing packing) {
  return packing == Packing::kWeightOnly || packing == Packing::kWeightOnlyTransposed;
}

std::int64_t GroupSize(const GroupedShape& shape) {
  return shape.group_size == -1 ? shape.inputs : std::min(shape.group_size, shape.inputs);
}

std::int64_t CountGroups(const GroupedShape& shape) {
  return CeilDiv(shape.inputs, GroupSize(shape));
}

absl::Status ValidateShape(Packing packing, const GroupedShape& shape) {
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo({.format = Format::kInt8,
                                              .outputs = shape.outputs,
                                              .inputs = shape.inputs,
                                              .experts = shape.experts,
                                              .grouping = {8, shape.scale_type}}));
  const int bits = shape.bits;
  const bool has_width = packing == Packing::kCompressedTensors ? bits >= 1 && bits <= 8
                         : packing == Packing::kGptq ? (bits >= 2 && bits <= 4) || bits == 8
                         : packing == Packing::kAwq  ? bits == 4
                                                     : bits == 4 || bits == 8;
  if (!has_width) return InvalidArgument("this layout has no codes of %d bits", bits);
  if (shape.group_size <= 0 && shape.group_size != -1) {
    return InvalidArgument("a group size of %d is neither positive nor -1", shape.group_size);
  }
  if (IsWeightOnly(packing) && CountGroups(shape) > 1 && shape.group_size % 8 != 0) {
    return InvalidArgument("a group size of %d is not a multiple of 8", shape.group_size);
  }
  const int together = packing == Packing::kAwq ? 8 : IsWeightOnly(packing) ? 8 / bits : 1;
  if (shape.outputs % together != 0) {
    return InvalidArgument("%d outputs are not a multiple of %d", shape.outputs, together);
  }
  return absl::OkStatus();
}

LinedArrays DescribeLines(const GroupedArrays& arrays) {
  const std::int64_t outputs = arrays.shape.outputs;
  const std::int64_t inputs = arrays.shape.inputs;
  const std::int64_t bits = arrays.shape.bits;
  const std::int64_t groups = CountGroups(arrays.shape);
  const std::int64_t float_bits = 8 * SizeOf(arrays.shape.scale_type);
  const std::int64_t input_words = CeilDiv(inputs * bits, 32);
  const std::int64_t output_words = CeilDiv(outputs * bits, 32);
  const auto lined = [&](const ByteRange& data, std::int64_t lines, std::int64_t output_bits) {
    return LinedArray{data, lines, outputs * output_bits / 8, output_bits};
  };
  switch (arrays.packing) {
    case Packing::kGptq:
    case Packing::kAwq:
      return {arrays.packing == Packing::kGptq ? lined(arrays.codes, input_words, 32)
                                               : lined(arrays.codes, inputs, bits),
              lined(arrays.scales, groups, float_bits),
              LinedArray{arrays.zeros, groups, 4 * output_words, bits}};
    case Packing::kCompressedTensors:
      return {lined(arrays.codes, 1, 32 * input_words),
              arrays.one_scale ? LinedArray{arrays.scales, 1, float_bits / 8, 0}
                               : lined(arrays.scales, 1, groups * float_bits),
              arrays.unpacked_zeros
                  ? lined(arrays.zeros, 1, groups * 8)
                  : LinedArray{arrays.zeros, 1, 4 * output_words * groups, groups * bits}};
    case Packing::kWeightOnly:
      return {lined(arrays.codes, inputs, bits), lined(arrays.scales, groups, float_bits),
              lined(arrays.zeros, groups, float_bits)};
    case Packing::kWeightOnlyTransposed:
      return {lined(arrays.codes, 1, inputs * bits), lined(arrays.scales, 1, groups * float_bits),
              lined(arrays.zeros, 1, groups * float_bits)};
  }
  return {};
}

absl::Status CheckSizes(const GroupedArrays& arrays, const LinedArrays& lined) {
  const GroupedShape& shape = arrays.shape;
  const auto check = [&](std::string_view what, const ByteRange& data, std::int64_t expected) {
    if (data.size() == expected) return absl::OkStatus();
    return InvalidArgument(
        "%d x %d x %d weights of %d bits in groups of %d need %d bytes of %s, but have %d",
        shape.experts, shape.outputs, shape.inputs, shape.bits, GroupSize(shape), expected, what,
        data.size());
  };
  constexpr std::array kNames = {"codes", "scales", "zeros"};
  for (const ArrayIndex i : {kCodes, kScales, kZeros}) {
    if (i == kZeros && lined[i].data.empty()) continue;
    NYBBLE_RETURN_IF_ERROR(
        check(kNames[i], lined[i].data, shape.experts * lined[i].lines * lined[i].line_bytes));
  }
  if (arrays.group_index.empty()) return absl::OkStatus();
  return check("g_idx", arrays.group_index, 4 * shape.inputs);
}

absl::StatusOr<GroupOrder> OrderGroups(const GroupedArrays& arrays) {
  const std::int64_t size = GroupSize(arrays.shape);
  std::vector<std::int32_t> group_of_input(arrays.shape.inputs);
  if (!arrays.group_index.empty()) {
    NYBBLE_RETURN_IF_ERROR(
        arrays.group_index.Read(0, std::as_writable_bytes(std::span(group_of_input))));
  }
  const bool unset =
      arrays.packing == Packing::kCompressedTensors && std::ranges::count(group_of_input, -1) != 0;
  if (arrays.group_index.empty() || unset) {
    for (std::int64_t k = 0; k < arrays.shape.inputs; ++k) group_of_input[k] = k / size;
  }
  return SortByGroup(group_of_input, CountGroups(arrays.shape));
}

// Whether every field of packed words is `value`.
absl::StatusOr<bool> AllFieldsAre(const ByteRange& words, int bits, int value) {
  std::vector<std::byte> expected(3 << 12);  // Three bits repeat every three bytes.
  for (int bit = 0; bit < 8 * bits; ++bit) {
    expected[bit / 8] |= std::byte((value >> (bit % bits) & 1) << (bit % 8));
  }
  for (std::size_t i = bits; i < expected.size(); ++i) expected[i] = expected[i - bits];
  std::vector<std::byte> found(expected.size());
  for (std::int64_t at = 0; at < words.size(); at += std::ssize(expected)) {
    found.resize(std::min(std::ssize(expected), words.size() - at));
    NYBBLE_RETURN_IF_ERROR(words.Read(at, found));
    if (std::memcmp(found.data(), expected.data(), found.size()) != 0) return false;
  }
  return true;
}

// Symmetric GPTQ and AWQ store their zero points all the same. Without them kernels have less to
// read. Some GPTQ has the centre as the other version stores it, and its label is then mistaken.
absl::Status DropCentredZeros(GroupedArrays& arrays) {
  const bool is_gptq = arrays.packing == Packing::kGptq;
  if (!is_gptq && arrays.packing != Packing::kAwq) return absl::OkStatus();
  const int bits = arrays.shape.bits;
  const bool trusts_label = arrays.gptq_zeros && arrays.is_symmetric == false;
  for (const bool is_one_less : {true, false}) {
    const bool is_labelled = is_one_less == (arrays.gptq_zeros != GptqZeros::kV2);
    if (!is_labelled && (trusts_label || !is_gptq)) continue;
    const int centre = ((1 << (bits - 1)) ^ arrays.awq.flip()) - (is_one_less ? 1 : 0);
    NYBBLE_ASSIGN_OR_RETURN(const bool centred, AllFieldsAre(arrays.zeros, bits, centre));
    if (centred) arrays.zeros = {};
  }
  if (arrays.zeros.empty()) return absl::OkStatus();
  if (arrays.is_symmetric == true) {
    return DataLoss("the configuration says that it is symmetric, but its qzeros are off centre");
  }
  if (arrays.gptq_zeros) return absl::OkStatus();
  return NotFound(
      "no quantize_config.json or config.json beside it says whether its zero points are GPTQ v1 "
      "or v2");
}

class Transcoder {
 public:
  Transcoder(const GroupedArrays& arrays, const WeightsInfo& info, GroupOrder order)
      : arrays_(arrays),
        lined_(DescribeLines(arrays)),
        layout_(info),
        order_(std::move(order)),
        source_groups_(CountGroups(arrays.shape)),
        has_half_byte_(info.columns() * layout_.bits() % 8 != 0),
        panels_(lined_, info.outputs) {}

  absl::Status ReadRows(std::int64_t row, std::span<std::byte> bytes) {
    // With no zero points, widened codes must keep their distance from the centre.
    const int bias =
        arrays_.zeros.empty() ? (1 << (layout_.bits() - 1)) - (1 << (arrays_.shape.bits - 1)) : 0;
    CodeRearranger rearranger(arrays_, order_.input_order, bias);
    auto* next = reinterpret_cast<std::uint8_t*>(bytes.data());
    const std::int64_t end_row = row + std::ssize(bytes) / layout_.bytes();
    while (row < end_row) {
      NYBBLE_ASSIGN_OR_RETURN(const auto panel, panels_.Take(row, end_row - row));
      const std::int64_t end = std::min(panel->outputs, end_row - panel->first_row);
      for (std::int64_t wanted = row - panel->first_row; wanted < end;) {
        const std::int64_t first = wanted / 8 * 8;
        const std::int64_t last = std::min(end, first + kTileOutputs);
        Strip codes = panel->strips[kCodes];
        codes.data += first * lined_[kCodes].output_bits / 8;
        rearranger.Write(
            {.codes = codes,
             .outputs = static_cast<int>(std::min(RoundUp(last, 8), panel->outputs) - first),
             .first_wanted = static_cast<int>(wanted - first),
             .end_wanted = static_cast<int>(last - first),
             .rows = next,
             .row_bytes = layout_.bytes()});
        WriteGroups(*panel, wanted, last, next);
        next += (last - wanted) * layout_.bytes();
        wanted = last;
      }
      row = panel->first_row + end;
    }
    return absl::OkStatus();
  }

 private:
  void WriteGroups(const Panel& panel, std::int64_t first, std::int64_t last,
                   std::uint8_t* rows) const {
    const auto copy_floats = SizeOf(arrays_.shape.scale_type) == 2 ? &Transcoder::CopyFloats<2>
                                                                   : &Transcoder::CopyFloats<4>;
    for (std::int64_t n = first; n < last; ++n, rows += layout_.bytes()) {
      if (has_half_byte_) rows[layout_.ScaleAt(0) - 1] &= 15;
      (this->*copy_floats)(panel, kScales, n, rows + layout_.ScaleAt(0));
      if (arrays_.zeros.empty()) continue;
      if (IsWeightOnly(arrays_.packing)) {
        (this->*copy_floats)(panel, kZeros, n, rows + layout_.ZeroAt(0));
      } else {
        CopyZeroPoints(panel.strips[kZeros], n, rows + layout_.ZeroAt(0));
      }
    }
  }

  template <int kBytes>
  void CopyFloats(const Panel& panel, ArrayIndex array, std::int64_t n, std::uint8_t* to) const {
    const Strip strip = panel.strips[array];
    const std::uint8_t* from = strip.data + n * lined_[array].output_bits / 8;
    const std::int64_t stride = lined_[array].lines > 1 ? strip.line_stride : kBytes;
    for (const std::int32_t group : order_.source_groups) {
      std::memcpy(to, from + group * stride, kBytes);
      to += kBytes;
    }
  }

  void CopyZeroPoints(Strip strip, std::int64_t n, std::uint8_t* to) const {
    const int bits = arrays_.shape.bits;
    if (arrays_.unpacked_zeros) {
      const std::uint8_t* from = strip.data + n * source_groups_;
      for (const std::int32_t group : order_.source_groups) *to++ = from[group] + (1 << (bits - 1));
      return;
    }
    const bool by_output = arrays_.packing == Packing::kCompressedTensors;
    const std::int64_t group_stride = by_output ? 4 : strip.line_stride;
    const std::int64_t word_stride = by_output ? 4 * source_groups_ : 4;
    const std::int64_t field =
        arrays_.packing == Packing::kAwq ? n / 8 * 8 + arrays_.awq.PositionOf(n % 8) : n;
    const std::uint8_t* from = strip.data + field * bits / 32 * word_stride;
    const int shift = static_cast<int>(field * bits % 32);
    const bool borrows = arrays_.gptq_zeros == GptqZeros::kV1GptqModel && bits != 3;
    const std::uint32_t word_addend = borrows ? InEveryField(1, bits) : 0;
    const std::uint32_t field_addend = arrays_.gptq_zeros == GptqZeros::kV2 || borrows ? 0 : 1;
    for (const std::int32_t group : order_.source_groups) {
      std::uint32_t word = 0;
      std::memcpy(&word, from + group * group_stride, 4);
      std::uint32_t zero = (word + word_addend) >> shift;
      if (shift + bits > 32) zero |= from[group * group_stride + word_stride] << (32 - shift);
      *to++ = ((zero ^ arrays_.awq.flip()) + field_addend) & ((1U << bits) - 1);
    }
  }

  const GroupedArrays arrays_;
  const LinedArrays lined_;
  const GroupedRow layout_;
  const GroupOrder order_;
  const std::int64_t source_groups_;
  const bool has_half_byte_;
  PanelReader panels_;
};

absl::StatusOr<WeightsSource> TranscodeMemory(const GroupedArrays& arrays) {
  absl::StatusOr<WeightsSource> source = CatchOutOfMemory([&] { return Transcode(arrays); });
  if (!absl::IsDataLoss(source.status())) return source;
  return absl::InvalidArgumentError(source.status().message());
}

}  // namespace

absl::StatusOr<WeightsSource> Transcode(const GroupedArrays& arrays) {
  const GroupedShape& shape = arrays.shape;
  NYBBLE_RETURN_IF_ERROR(ValidateShape(arrays.packing, shape));
  NYBBLE_RETURN_IF_ERROR(CheckSizes(arrays, DescribeLines(arrays)));
  NYBBLE_ASSIGN_OR_RETURN(const GroupOrder order, OrderGroups(arrays));
  GroupedArrays needed = arrays;
  NYBBLE_RETURN_IF_ERROR(DropCentredZeros(needed));
  const Zeros zeros = IsWeightOnly(arrays.packing) ? Zeros::kReal : Zeros::kInteger;
  const WeightsInfo info = {
      .format = WidenedFormat(shape.bits),
      .outputs = shape.outputs,
      .inputs = shape.inputs,
      .experts = shape.experts,
      .grouping = {order.group_size, shape.scale_type, needed.zeros.empty() ? Zeros::kNone : zeros},
      .reordered_columns = std::ssize(order.input_order)};
  const auto transcoder = std::make_shared<Transcoder>(needed, info, order);
  return WeightsSource::FromReader(info, std::bind_front(&Transcoder::ReadRows, transcoder),
                                   order.input_order);
}

absl::StatusOr<WeightsSource> BorrowGptq(const GptqArrays& arrays) {
  if (arrays.zeros > GptqZeros::kV2) {
    return InvalidArgument("%d is not a kind of GPTQ zeros", static_cast<int>(arrays.zeros));
  }
  return TranscodeMemory({.packing = Packing::kGptq,
                          .shape = arrays.shape,
                          .codes = ByteRange(arrays.qweight),
                          .scales = ByteRange(arrays.scales),
                          .zeros = ByteRange(arrays.qzeros),
                          .group_index = ByteRange(arrays.g_idx),
                          .gptq_zeros = arrays.zeros,
                          .is_symmetric = false});
}

absl::StatusOr<WeightsSource> BorrowAwq(const AwqArrays& arrays) {
  return TranscodeMemory({.packing = Packing::kAwq,
                          .shape = arrays.shape,
                          .codes = ByteRange(arrays.qweight),
                          .scales = ByteRange(arrays.scales),
                          .zeros = ByteRange(arrays.qzeros)});
}

absl::StatusOr<WeightsSource> BorrowCompressedTensors(const CompressedTensorsArrays& arrays) {
  return TranscodeMemory({.packing = Packing::kCompressedTensors,
                          .shape = arrays.shape,
                          .codes = ByteRange(arrays.weight_packed),
                          .scales = ByteRange(arrays.weight_scale),
                          .zeros = ByteRange(arrays.weight_zero_point),
                          .group_index = ByteRange(arrays.g_idx)});
}

absl::StatusOr<WeightsSource> BorrowWeightOnly(const WeightOnlyArrays& arrays) {
  return TranscodeMemory({.packing = Packing::kWeightOnly,
                          .shape = arrays.shape,
                          .codes = ByteRange(arrays.codes),
                          .scales = ByteRange(arrays.scales),
                          .zeros = ByteRange(arrays.zeros)});
}

}  // namespace nybble
