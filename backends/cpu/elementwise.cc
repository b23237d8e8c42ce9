#include "backends/cpu/elementwise.h"

#include <cmath>
#include <limits>
#include <span>

#include "backends/cpu/views.h"

namespace nybble::cpu {
namespace {

// Some columns of a row, as floats, and the arithmetic on them. The other operand of each step is
// the same columns of a row of a view.
class Piece {
 public:
  Piece(const Kernels& kernels, std::int64_t first, int count)
      : kernels_(kernels), first_(first), count_(count) {}

  void Read(const TensorView& view, std::int64_t row) { ReadInto(values_, view, row); }
  void Write(const TensorView& view, std::int64_t row) const {
    WriteRow(kernels_, view, row, first_, std::span(values_.values, count_));
  }

  void Clear() { std::fill_n(values_.values, count_, 0.0F); }
  void Add(const TensorView& view, std::int64_t row, float scale = 1) {
    kernels_.add(values_.values, scale, ReadInto(other_, view, row), count_);
  }
  void Multiply(const TensorView& view, std::int64_t row, float scale = 1) {
    kernels_.multiply(values_.values, scale, ReadInto(other_, view, row), count_);
  }
  template <typename Function>
  void Change(const Function& change) {
    std::transform(values_.values, values_.values + count_, values_.values, change);
  }
  template <typename Function>
  void Change(const TensorView& view, std::int64_t row, const Function& change) {
    std::transform(values_.values, values_.values + count_, ReadInto(other_, view, row),
                   values_.values, change);
  }
  void Activate(Activation activation) { kernels_.activate(activation, values_.values, Pad()); }
  void Sigmoid() { kernels_.sigmoid(values_.values, Pad()); }
  double SumSquares() const {
    const float quick = kernels_.sum_squares(values_.values, count_);
    if (!std::isinf(quick)) return quick;
    double sum = 0;
    for (const double value : std::span(values_.values, count_)) sum += value * value;
    return sum;
  }

 private:
  // Fills the last panel with zeros, and returns the count with those.
  int Pad() {
    const int padded = RoundUp(count_, kPanelRows);
    std::fill(values_.values + count_, values_.values + padded, 0.0F);
    return padded;
  }
  const float* ReadInto(FloatSlab& slab, const TensorView& view, std::int64_t row) const {
    ReadRow(kernels_, view, row, first_, std::span(slab.values, count_));
    return slab.values;
  }

  FloatSlab values_;
  FloatSlab other_;
  const Kernels& kernels_;
  std::int64_t first_;
  int count_;
};

template <typename Visitor>
void ForEachSlab(const Kernels& kernels, std::int64_t first, std::int64_t end,
                 const Visitor& visit) {
  for (; first < end; first += kSlabValues) {
    Piece piece(kernels, first, SlabColumns(end, first));
    visit(piece);
  }
}

// Has `compute(piece, row)` fill in every piece of y.
template <typename Function>
void ComputeEach(const TensorView& y, const Kernels& kernels, ThreadPool& threads,
                 const Function& compute) {
  ForEachPiece(threads, y, [&](std::int64_t row, std::int64_t first, std::int64_t count) {
    ForEachSlab(kernels, first, first + count, [&](Piece& piece) {
      compute(piece, row);
      piece.Write(y, row);
    });
  });
}

void NormalizeRow(const RmsNorm& op, const Kernels& kernels, std::int64_t row) {
  if (op.residual) {
    ForEachSlab(kernels, 0, op.x.columns, [&](Piece& piece) {
      piece.Read(op.x, row);
      piece.Add(*op.residual, row);
      piece.Write(*op.residual, row);
    });
  }
  const TensorView& input = op.residual ? *op.residual : op.x;
  const float inverse_rms = InverseRms(kernels, input, row, op.epsilon);
  ForEachSlab(kernels, 0, op.x.columns, [&](Piece& piece) {
    piece.Read(input, row);
    piece.Multiply(op.weight, 0, inverse_rms);
    piece.Write(op.y, row);
  });
}

std::int64_t LargestColumn(const Kernels& kernels, const ArgMax& op, std::int64_t row) {
  const TensorView& x = op.x;
  float best = std::numeric_limits<float>::quiet_NaN();
  std::int64_t column = 0;
  FloatSlab slab;
  for (std::int64_t first = 0; first < x.columns; first += kSlabValues) {
    const std::span values(slab.values, SlabColumns(x.columns, first));
    ReadRow(kernels, x, row, first, values);
    const auto count = static_cast<int>(values.size());
    // Only a NaN makes a sum of squares NaN.
    if (op.require_finite && std::isnan(kernels.sum_squares(slab.values, count))) {
      return ArgMax::kNotFinite;
    }
    const float largest = kernels.largest(slab.values, count);
    if (largest <= best) continue;
    const auto found = std::ranges::find(values, largest);
    if (found == values.end()) continue;  // All are NaN.
    best = largest;
    column = first + (found - values.begin());
  }
  return op.require_finite && std::isinf(best) ? ArgMax::kNotFinite : column;
}

}  // namespace

float InverseRms(const Kernels& kernels, const TensorView& x, std::int64_t row, float epsilon) {
  double squares = 0;
  ForEachSlab(kernels, 0, x.columns, [&](Piece& piece) {
    piece.Read(x, row);
    squares += piece.SumSquares();
  });
  return static_cast<float>(1 / std::sqrt(squares / static_cast<double>(x.columns) + epsilon));
}

void Compute(const RmsNorm& op, const Kernels& kernels, ThreadPool& threads) {
  threads.ForEach(op.y.rows, op.y.columns * SizeOf(DType::kF32),
                  [&](std::int64_t row) { NormalizeRow(op, kernels, row); });
}

void Compute(const GatedActivation& op, const Kernels& kernels, ThreadPool& threads) {
  const TensorView up = op.up_values();
  ComputeEach(op.y, kernels, threads, [&](Piece& piece, std::int64_t row) {
    piece.Read(op.gate, row);
    piece.Activate(op.activation);
    piece.Multiply(up, row);
  });
}

void Compute(const ClampedGate& op, const Kernels& kernels, ThreadPool& threads) {
  ComputeEach(op.y, kernels, threads, [&](Piece& piece, std::int64_t row) {
    // `min` and `max` keep a NaN that comes first.
    piece.Read(op.gate, row);
    piece.Change([&](float gate) { return std::min(gate, op.limit) * op.slope; });
    piece.Sigmoid();
    piece.Change(op.gate, row,
                 [&](float share, float gate) { return share * std::min(gate, op.limit); });
    piece.Change(op.up, row, [&](float value, float up) {
      return value * (std::max(std::min(up, op.limit), -op.limit) + 1);
    });
  });
}

void Compute(const SigmoidGate& op, const Kernels& kernels, ThreadPool& threads) {
  const TensorView gate = op.gate_values();
  ForEachPiece(threads, op.y, [&](std::int64_t row, std::int64_t start, std::int64_t length) {
    FloatSlab shares = {};
    FloatSlab values;
    for (std::int64_t first = start; first < start + length; first += kSlabValues) {
      const int count = SlabColumns(start + length, first);
      ReadRow(kernels, gate, row, first, std::span(shares.values, count));
      ReadRow(kernels, op.x, row, first, std::span(values.values, count));
      kernels.sigmoid(shares.values, static_cast<int>(RoundUp(count, kPanelRows)));
      kernels.multiply(shares.values, 1, values.values, count);
      if (op.accumulate) {
        ReadRow(kernels, op.y, row, first, std::span(values.values, count));
        kernels.add(shares.values, 1, values.values, count);
      }
      WriteRow(kernels, op.y, row, first, std::span(shares.values, count));
    }
  });
}

void Compute(const Add& op, const Kernels& kernels, ThreadPool& threads) {
  ComputeEach(op.y, kernels, threads, [&](Piece& piece, std::int64_t row) {
    piece.Read(op.a, row);
    piece.Add(op.b, op.b.rows == 1 ? 0 : row);
  });
}

void Compute(const Combine& op, const Kernels& kernels, ThreadPool& threads) {
  const std::int64_t top = op.weights.columns;
  ComputeEach(op.y, kernels, threads, [&](Piece& piece, std::int64_t token) {
    piece.Clear();
    for (std::int64_t rank = 0; rank < top; ++rank) {
      piece.Add(op.x, token * top + rank, FloatAt(op.weights, token, rank));
    }
    if (op.accumulate) piece.Add(op.y, token);
  });
}

void Compute(const ArgMax& op, const Kernels& kernels, ThreadPool& threads) {
  auto* ids = static_cast<std::int32_t*>(op.ids.data);
  threads.ForEach(op.x.rows, op.x.columns * SizeOf(op.x.dtype), [&](std::int64_t row) {
    ids[row] = static_cast<std::int32_t>(LargestColumn(kernels, op, row));
  });
}

}  // namespace nybble::cpu
