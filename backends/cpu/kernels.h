// The innermost loops. The folder kernels/ is compiled once for each instruction set, and gives a
// table of them. All the loops around them, and all the threading, are compiled only once.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_H_

#include <cstdint>

#include "backends/cpu/layout.h"
#include "nybble/activation.h"
#include "nybble/dtype.h"
#include "nybble/format.h"

namespace nybble::cpu {

// One value for each row of a panel.
struct alignas(kLineBytes) PanelFloats {
  float rows[kPanelRows];
};

// A slab of one row of activations, for the f32 kernels. The padding spreads the rows of a tile
// over the cache's sets.
struct alignas(kLineBytes) FloatSlab {
  float values[kSlabValues];
  float padding[kLineBytes / sizeof(float)];
};

// The same in 8 bits, for the integer kernels.
struct alignas(kLineBytes) QuantizedSlab {
  struct Chunk {
    std::int8_t codes[kChunkValues];  // From -127 to 127.
    float scale;
    float sum;           // Of the codes, for the weights' offsets.
    float half_sums[2];  // For formats with groups of 16.
  };
  Chunk chunks[kSlabChunks];
};

// And in 16 bits, for weights of f16 and bf16.
struct alignas(kLineBytes) WordSlab {
  std::int16_t words[kSlabValues];
  float scale;
};

// What was taken out of a slab before it was rounded to either, for being far larger than the rest.
struct Outliers {
  static constexpr int kMost = 32;

  float values[kMost];
  std::uint8_t columns[kMost];
};
static_assert(kSlabValues <= 256);

// Those of neighbouring rows. The counts lie apart, so that finding none reads little memory.
struct OutlierRows {
  const Outliers* lists;
  const std::uint8_t* counts;
  int rows;
};

// A slab in bf16, which needs no scale and has no outliers.
struct alignas(kLineBytes) Bf16Slab {
  std::uint16_t values[kSlabValues];
};

// A slab of weights in bf16. In place of each float, a row has two neighbouring columns.
struct Bf16Panel {
  PanelFloats pairs[kSlabChunks][kChunkValues / 2];
};

// Rows of x times two panels. The kernel takes whole bands of rows, so it reads past the last row
// of x and writes past that of the sums.
struct Bf16Step {
  static constexpr int kPanels = 2;
  static constexpr int kBandRows = 16;

  const Bf16Panel* weights;
  int chunks;
  const Bf16Slab* x;
  int rows;
  PanelFloats* sums;  // By row, and then by panel.
  std::int64_t sums_stride;
  bool is_first;  // If so it sets the sums, and otherwise adds to them.
  // It asks for this many lines from here on, with each chunk of two bands.
  const std::uint8_t* ahead;
  int ahead_lines;
};

// Memory that a kernel asks the cache for, a little at a time, while it computes: `bytes` from each
// of several streams, because a core fetches those faster than one (on Zen 3, by half again).
struct Lookahead {
  static constexpr int kStreams = 4;

  const std::uint8_t* next = nullptr;
  std::int64_t stream_stride = 0;
  int bytes = 0;
};

// Each adds, for every row r of activations, the products with one slab of weights to `sums[r]`.
// The order of the additions does not depend on the number of rows.
struct FormatKernels {
  // Null for formats of floats, and for an instruction set with no integer dot product.
  void (*multiply_quantized_row)(const PackedSlab& weights, const QuantizedSlab& x,
                                 PanelFloats& sums, Lookahead lookahead) = nullptr;
  void (*multiply_quantized_rows)(const PackedSlab& weights, const QuantizedSlab* x, int rows,
                                  PanelFloats* sums, Lookahead lookahead) = nullptr;
  // Null but for E4M3.
  void (*multiply_float_row)(const PackedSlab& weights, const FloatSlab& x, PanelFloats& sums,
                             Lookahead lookahead) = nullptr;
  // Null for quantized formats. It converts the weights again for each tile, which suits few rows.
  void (*multiply_dense_rows)(const PackedSlab& weights, const FloatSlab* x, int rows,
                              PanelFloats* sums, Lookahead lookahead) = nullptr;
  // Null but for f16 and bf16, and where f32 is as fast. It rounds the weights to 16-bit integers.
  void (*multiply_word_rows)(const PackedSlab& weights, const WordSlab* x, int rows,
                             PanelFloats* sums, Lookahead lookahead) = nullptr;
  // Null but for quantized formats on AMX.
  void (*decode_to_bf16)(const PackedSlab& weights, Bf16Panel& to, Lookahead lookahead) = nullptr;
  void (*multiply_bf16)(const Bf16Step& step) = nullptr;
  // For the kernels above that round x to integers. It uses the exact weights.
  void (*multiply_outliers)(const PackedSlab& weights, const OutlierRows& x,
                            PanelFloats* sums) = nullptr;

  // Returns the exact weights, column by column: in `buffer`, which has room for a slab, or where
  // they are.
  const PanelFloats* (*decode)(const PackedSlab& weights, PanelFloats* buffer) = nullptr;
};

// What `GatedDeltaRule` has made of one token, for one head. q and k are scaled.
struct DeltaToken {
  const float* q;
  const float* k;
  const float* v;
  float decay;
  float strength;
};

struct AttentionKernels;

struct Kernels {
  FormatKernels (*for_format)(Format format);
  // As above, for decoded weights.
  void (*multiply_float_rows)(const PanelFloats* weights, int columns, const FloatSlab* x, int rows,
                              PanelFloats* sums, Lookahead lookahead);

  // Lay out 16 rows of a plain matrix as `decode` does. In the first, each column's values are
  // neighbours in memory; in the second, each row's. `stride` is the other step, in bytes.
  void (*copy_panel)(const std::uint8_t* from, DType dtype, std::int64_t stride, int columns,
                     PanelFloats* to);
  void (*transpose_panel)(const std::uint8_t* from, DType dtype, std::int64_t stride, int columns,
                          PanelFloats* to);

  void (*load_floats)(const std::uint8_t* from, DType dtype, int count, float* to);
  void (*store_floats)(const float* from, int count, DType dtype, std::uint8_t* to);
  // Leaves zeros in their place, and returns their number.
  int (*take_outliers)(FloatSlab& from, Outliers& to);
  void (*quantize)(const FloatSlab& from, QuantizedSlab& to);
  void (*round_to_words)(const FloatSlab& from, WordSlab& to);
  // `count` is a multiple of `kPanelRows`.
  void (*activate)(Activation activation, float* values, int count);
  // values += scale * terms, and values = values * scale * factors. Each step is rounded.
  void (*add)(float* values, float scale, const float* terms, int count);
  void (*multiply)(float* values, float scale, const float* factors, int count);
  float (*sum_squares)(const float* values, int count);
  // Ignores NaN, and is minus infinity if there is nothing else.
  float (*largest)(const float* values, int count);
  // In place. `count` is a multiple of `kPanelRows`.
  void (*sigmoid)(float* values, int count);
  // One token of one head. `from` and `to` are its state before and after, and may be equal.
  void (*apply_delta_rule)(const DeltaToken& token, int size, const float* from, float* to,
                           float* y);

  const AttentionKernels* attention;

  // Loads every byte, and returns something that depends on them all.
  std::uint32_t (*read)(const std::uint8_t* bytes, std::int64_t count);
};

// A build has those of its architecture.
namespace avx512::amx {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2::vnni {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace neon::i8mm {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace scalar {
extern const Kernels kKernels;
}

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_H_
