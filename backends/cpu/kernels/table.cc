// One instruction set's kernels.

#include <optional>
#include <type_traits>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/bf16_products.h"
#include "backends/cpu/kernels/decoders.h"
#include "backends/cpu/kernels/e4m3_products.h"
#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/float_products.h"
#include "backends/cpu/kernels/integer_products.h"
#include "backends/cpu/kernels/outliers.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/word_products.h"
#include "formats/blocks.h"
#include "formats/rows.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

template <typename Decoder>
FormatKernels ForDecoder() {
  FormatKernels kernels = {.decode = DecodeQuantized<Decoder>};
  if constexpr (kIntegerTileRows != 0) {
    kernels.multiply_quantized_row = MultiplyQuantizedRow<Decoder>;
    kernels.multiply_quantized_rows = MultiplyQuantizedRows<Decoder>;
    kernels.multiply_outliers = MultiplyQuantizedOutliers<Decoder>;
    if constexpr (requires { typename DotFor<Decoder>::MatrixUnit; }) {
      kernels.decode_to_bf16 = DecodeToBf16<Decoder>;
      kernels.multiply_bf16 = MultiplyBf16<typename DotFor<Decoder>::MatrixUnit>;
    }
  }
  return kernels;
}

template <DType kType, typename DotType>
FormatKernels ForDense() {
  FormatKernels kernels = {.multiply_dense_rows = MultiplyDenseRows<kType>,
                           .decode = DecodeDense<kType>};
  if constexpr (kType != DType::kF32 && !std::is_void_v<DotType>) {
    kernels.multiply_word_rows = MultiplyWordRows<DotType, kType>;
    kernels.multiply_outliers = MultiplyDenseOutliers<kType>;
  }
  return kernels;
}

NYBBLE_KERNEL FormatKernels ForFormat(Format format) {
  if (const std::optional<DType> dtype = DenseType(format)) {
    return VisitFloatType(*dtype, [](auto type) { return ForDense<type, WordDot>(); });
  }
  if (format == Format::kF8_E4M3)
    return {.multiply_float_row = MultiplyE4M3Row, .decode = DecodeE4M3};
  if (format == Format::kInt4) return ForDecoder<GroupedDecoder<4>>();
  if (format == Format::kInt8) return ForDecoder<GroupedDecoder<8>>();
  FormatKernels kernels;
  blocks::Visit(format,
                [&]<typename Block>(Block) { kernels = ForDecoder<BlockDecoder<Block>>(); });
  return kernels;
}

constexpr AttentionKernels kAttention = {
    .weigh_scores = WeighScores,
    .add_values = AddValues,
    .attend_to_segment = AttendToSegment,
    .load_cached = LoadCached,
    .turn_pairs = TurnPairs,
};

}  // namespace

constinit const Kernels kKernels = {
    .for_format = ForFormat,
    .multiply_float_rows = MultiplyFloatRows,
    .copy_panel = CopyPanel,
    .transpose_panel = TransposePanel,
    .load_floats = LoadRow,
    .store_floats = StoreRow,
    .take_outliers = TakeOutliers,
    .quantize = Quantize,
    .round_to_words = RoundToWords,
    .activate = ActivateRow,
    .add = AddRow,
    .multiply = MultiplyRow,
    .sum_squares = SumSquares,
    .largest = Largest,
    .sigmoid = SigmoidRow,
    .apply_delta_rule = ApplyDeltaRule,
    .attention = &kAttention,
    .read = ReadBytes,
};

}  // namespace nybble::cpu::NYBBLE_ISA
