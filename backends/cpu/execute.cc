#include "backends/cpu/execute.h"

#include <algorithm>
#include <concepts>
#include <cstring>
#include <span>

#include "backend/sample_call.h"
#include "backend/visit.h"
#include "backends/cpu/elementwise.h"
#include "backends/cpu/layout.h"
#include "backends/cpu/packing.h"
#include "backends/cpu/views.h"
#include "base/arithmetic.h"
#include "base/half.h"

namespace nybble::cpu {
namespace {

template <typename T, typename... Types>
concept OneOf = (std::same_as<T, Types> || ...);

class Executor {
 public:
  Executor(const Choice& choice, std::byte* scratch, ThreadPool& threads)
      : choice_(choice), kernels_(*choice.isa.kernels), scratch_(scratch), threads_(threads) {}

  template <OneOf<Linear, GroupedLinear, MultiLinear, Gemm> Op>
  absl::Status operator()(const Op& op) const {
    return IdStatus(Multiply(op, choice_, scratch_, threads_));
  }

  // Most operations need no scratch and cannot fail.
  template <typename Op>
    requires requires(Op op, Kernels kernels, ThreadPool threads) { Compute(op, kernels, threads); }
  absl::Status operator()(const Op& op) const {
    Compute(op, kernels_, threads_);
    return absl::OkStatus();
  }

  template <OneOf<Attention, PagedAttention> Op>
  absl::Status operator()(const Op& op) const {
    return Attend(*AttentionCall::Of(op), kernels_, scratch_, threads_);
  }
  template <OneOf<CausalConvolution, GatedDeltaRule> Op>
  absl::Status operator()(const Op& op) const {
    return IdStatus(Recur(op, kernels_, threads_));
  }
  absl::Status operator()(const Sample& op) const {
    return IdStatus(SampleRows(op, kernels_, scratch_, threads_));
  }

  absl::Status operator()(const Route& op) const {
    RouteTokens(op, kernels_, scratch_, threads_);
    return absl::OkStatus();
  }
  absl::Status operator()(const SortByExpert& op) const { return IdStatus(SortChoices(op)); }

  absl::Status operator()(const Dequantize& op) const {
    const Layout layout(op.weights.info());
    threads_.ForEach(CeilDiv(op.y.rows, kPanelRows), op.y.columns * sizeof(PanelFloats),
                     [&](std::int64_t task) {
                       const std::int64_t end = std::min(op.y.rows, (task + 1) * kPanelRows);
                       for (std::int64_t row = task * kPanelRows; row < end;) {
                         row = DequantizeRun(op, layout, row, end);
                       }
                     });
    for (std::int64_t row = 0; row < op.y.rows; ++row) {
      if (!InRange(IdAt(op.rows, row), op.weights.info().rows()))
        return IdStatus(/*in_range=*/false);
    }
    return absl::OkStatus();
  }

  absl::Status operator()(const Copy& op) const {
    ForEachPiece(threads_, op.to, [&](std::int64_t row, std::int64_t first, std::int64_t count) {
      const TensorView from = op.from.Rows(row, 1).Columns(first, count);
      const TensorView to = op.to.Rows(row, 1).Columns(first, count);
      if (from.dtype == to.dtype) {
        CopyBits(from, to);
      } else {
        ConvertRow(kernels_, from, to);
      }
    });
    return absl::OkStatus();
  }

  absl::Status operator()(const Fill& op) const {
    ForEachPiece(threads_, op.to, [&](std::int64_t row, std::int64_t first, std::int64_t count) {
      std::int32_t bits = IsFloat(op.to.dtype) ? 0 : static_cast<std::int32_t>(op.value);
      if (IsFloat(op.to.dtype)) {
        WriteFloat(static_cast<float>(op.value), op.to.dtype,
                   reinterpret_cast<std::uint8_t*>(&bits));
      }
      CopyBits({&bits, op.to.dtype, 1, count, 0, 0}, op.to.Rows(row, 1).Columns(first, count));
    });
    return absl::OkStatus();
  }

  absl::Status operator()(const Upload& op) const {
    std::memmove(op.to, op.from.data(), op.from.size());
    return absl::OkStatus();
  }
  absl::Status operator()(const Download& op) const {
    std::memmove(op.to.data(), op.from, op.to.size());
    return absl::OkStatus();
  }
  absl::Status operator()(const HostFunction& op) const {
    op.function(op.views);
    return absl::OkStatus();
  }

 private:
  template <typename Element>
  static void CopyElements(TensorView from, TensorView to) {
    const auto* source = static_cast<const std::byte*>(from.data);
    auto* target = static_cast<std::byte*>(to.data);
    constexpr std::int64_t kSize = sizeof(Element);
    for (std::int64_t i = 0; i < to.columns; ++i) {
      std::memcpy(target + i * to.column_stride * kSize, source + i * from.column_stride * kSize,
                  kSize);
    }
  }

  // Between two single rows of one type.
  static void CopyBits(const TensorView& from, const TensorView& to) {
    const int size = SizeOf(to.dtype);
    if (from.column_stride == 1 && to.column_stride == 1) {
      std::memcpy(to.data, from.data, to.columns * size);
    } else if (size == 4) {
      CopyElements<std::uint32_t>(from, to);
    } else if (size == 2) {
      CopyElements<std::uint16_t>(from, to);
    } else {
      CopyElements<std::uint8_t>(from, to);
    }
  }

  // Writes the rows of y from `first` on that come from one panel, and returns the next.
  std::int64_t DequantizeRun(const Dequantize& op, const Layout& layout, std::int64_t first,
                             std::int64_t limit) const {
    const Weights::Storage& weights = op.weights.storage();
    const WeightsInfo& info = weights.info;
    const std::int64_t id = IdAt(op.rows, first);
    if (!InRange(id, info.rows())) return first + 1;
    const std::int64_t expert = id / info.outputs;
    const std::int64_t panel = id % info.outputs / kPanelRows;
    const auto lane = [&](std::int64_t row) {
      return IdAt(op.rows, row) - expert * info.outputs - panel * kPanelRows;
    };
    const std::int64_t lanes =
        std::min<std::int64_t>(kPanelRows, info.outputs - panel * kPanelRows);
    std::int64_t end = first + 1;
    while (end < limit && InRange(lane(end), lanes)) ++end;

    const auto decode = kernels_.for_format(info.format).decode;
    const std::uint8_t* packed = ExpertBytes(weights, expert);
    PanelFloats buffer[kSlabValues];
    FloatSlab values;
    for (std::int64_t index = 0; index * kSlabValues < info.columns(); ++index) {
      const PackedSlab slab = layout.Slab(packed, panel, index);
      const PanelFloats* decoded = decode(slab, buffer);
      for (std::int64_t row = first; row < end; ++row) {
        const std::int64_t from = lane(row);
        for (int i = 0; i < slab.columns; ++i) values.values[i] = decoded[i].rows[from];
        WriteRow(kernels_, op.y, row, index * kSlabValues, std::span(values.values, slab.columns),
                 weights.input_order);
      }
    }
    return end;
  }

  const Choice& choice_;
  const Kernels& kernels_;
  std::byte* scratch_;
  ThreadPool& threads_;
};

}  // namespace

std::int64_t ScratchBytes(const Operation& operation, const Choice& choice) {
  if (const auto* route = operation.As<Route>()) return ScratchBytes(*route);
  if (const auto* sample = operation.As<Sample>()) return SampleCall::ScratchBytes(*sample);
  if (const auto attention = AttentionCall::Of(operation)) return ScratchBytes(*attention);
  return ProductScratchBytes(operation, choice);
}

absl::Status Execute(const Operation& operation, const Choice& choice, std::byte* scratch,
                     ThreadPool& threads) {
  return Visit(operation, Executor(choice, scratch, threads));
}

}  // namespace nybble::cpu
