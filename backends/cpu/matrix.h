// One matrix of a product, with the kernel that multiplies by it.

#ifndef NYBBLE_BACKENDS_CPU_MATRIX_H_
#define NYBBLE_BACKENDS_CPU_MATRIX_H_

#include <cstdint>
#include <optional>

#include "backends/cpu/choice.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/layout.h"
#include "backends/cpu/prologue.h"
#include "nybble/weights.h"

namespace nybble::cpu {

// Neighbouring rows of a prepared input, times neighbouring panels of one matrix of a stack.
struct Tile {
  static constexpr int kMostPanels = Lookahead::kStreams;

  std::int64_t first_row = 0;
  int rows = 0;
  std::int64_t place = 0;
  std::int64_t first_panel = 0;
  int panels = 0;
};

class Matrix {
 public:
  // It borrows the weights. If they are null, it is the [N, K] view `plain`.
  Matrix(const Weights::Storage* weights, const TensorView& plain, const Choice& choice);

  InputForm form() const;

  // Sets `sums`, by panel and then by row, to the products over the whole of K.
  void Multiply(const PreparedInput& x, const Tile& tile, PanelFloats* sums) const;
  // The same for `Loop::kBf16`, whose tiles may have more panels. The sums are by row and then by
  // panel, and have room for whole steps of `Bf16Step`.
  void MultiplyInBf16(const PreparedInput& x, const Tile& tile, PanelFloats* sums,
                      std::int64_t sums_stride) const;

 private:
  void DecodeToBf16(const Tile& tile, int index, std::int64_t slab, Bf16Panel& to) const;
  void MultiplySlab(const PreparedInput& x, const Tile& tile, int index, std::int64_t slab,
                    PanelFloats* sums) const;
  void MultiplyOutliers(const PreparedInput& x, const Tile& tile, std::int64_t slab,
                        PanelFloats* sums) const;
  Lookahead LookAhead(const std::uint8_t* packed, const Tile& tile, int index,
                      std::int64_t slab) const;
  void PrefetchScales(const PackedSlab& slab) const;
  void ReadPlainSlab(std::int64_t panel, std::int64_t slab, PanelFloats* to) const;

  const Weights::Storage* weights_;
  TensorView plain_;
  const Kernels& kernels_;
  Loop loop_ = Loop::kFloat;
  bool is_forced_;
  std::optional<Layout> layout_;
  FormatKernels format_;
  std::int64_t slabs_;
};

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_MATRIX_H_
