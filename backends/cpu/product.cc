// A product runs in passes over its slots. A pass first writes its rows of x to scratch, in each
// form that a kernel reads. It then gives each task a block of those rows and a few panels of one
// output. One task sums the whole of K for its outputs, slab by slab, so results depend neither on
// the threads nor on how the rows fall into blocks.

#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/execute.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/views.h"
#include "base/arithmetic.h"

namespace nybble::cpu {
namespace {

// A block is long enough to repay decoding the weights, and a task's sums still fit on the stack.
// With a gate it is half as long, for twice the sums.
constexpr int kBlockRows = 144;
constexpr int kTaskSums = Tile::kMostPanels * kBlockRows;
constexpr std::int64_t kPassRows = std::int64_t{4} * kBlockRows;
// Enough that threads which finish early can even out the rest.
constexpr std::int64_t kTasksPerThread = 4;

// AMX outruns the third cache unless a task is far larger, so in bf16 each thread has room in
// scratch for a task's sums. Their rows are an odd number of lines apart, to use all of a cache's
// sets, which also leaves space for the panel that a misaligned task reaches into.
constexpr int kBf16BlockRows = 256;
constexpr int kBf16Panels = 16;
constexpr int kBf16Stride = kBf16Panels + Bf16Step::kPanels + 1;
constexpr int kTaskOutputs = kBf16Panels * kPanelRows;

// Rounding a value of x takes about as long as reading this many bytes, and a thread is given at
// least so many values.
constexpr std::int64_t kRoundingBytes = 32;
constexpr std::int64_t kPieceValues = 1024;

// `Linear`, `GroupedLinear`, `MultiLinear` or `Gemm`, in terms that cover them all. It borrows the
// weights.
struct Product {
  struct Output {
    const Weights::Storage* weights = nullptr;  // Null for `plain_weights`.
    const Weights::Storage* gate = nullptr;     // The same as `weights` for `Gating::kHalves`.
    std::int64_t first_row = 0;                 // Of `weights`, for the first column of y.
    TensorView y = {};
    std::optional<TensorView> bias = {};
  };

  Prologue prologue = {};
  std::vector<Output> outputs = {};  // Several only without row ids.
  TensorView plain_weights = {};     // [N, K]
  std::int64_t slots = 0;
  std::optional<TensorView> offsets = {};  // Without them, one expert serves every slot.
  std::optional<TensorView> source_rows = {};
  std::optional<TensorView> destination_rows = {};
  std::optional<TensorView> expert_places = {};
  Activation activation = Activation::kNone;
  bool accumulate = false;
};

// Consecutive slots of one expert.
struct Block {
  std::int64_t expert;
  std::int64_t place;
  std::int64_t first_slot;
  std::int64_t first_row;  // In the pass.
  int rows;
};

template <typename Op>
Product FromWeights(const Op& op) {
  Product::Output output = {.weights = &op.weights.storage(), .y = op.y, .bias = op.bias};
  if (op.gating == Gating::kMatrix) output.gate = &op.gate.storage();
  if (op.gating == Gating::kHalves) {
    output.gate = output.weights;
    output.first_row = op.y.columns;
  }
  return {.prologue = {op.x, op.norm, op.input_scale},
          .outputs = {output},
          .slots = op.x.rows,
          .activation = op.activation,
          .accumulate = op.accumulate};
}

// Empty for any other operation.
std::optional<Product> ProductOf(const Operation& operation) {
  if (const auto* op = operation.As<Linear>()) return FromWeights(*op);
  if (const auto* op = operation.As<GroupedLinear>()) {
    Product product = FromWeights(*op);
    product.slots = op->slots();
    product.offsets = op->offsets;
    product.source_rows = op->source_rows;
    product.destination_rows = op->destination_rows;
    product.expert_places = op->expert_places;
    return product;
  }
  if (const auto* op = operation.As<MultiLinear>()) {
    Product product = {.prologue = {op->x, op->norm, op->input_scale}, .slots = op->x.rows};
    for (const Projection& each : op->projections) {
      product.outputs.push_back(
          {.weights = &each.weights.storage(), .y = each.y, .bias = each.bias});
    }
    return product;
  }
  if (const auto* op = operation.As<Gemm>()) {
    return Product{.prologue = {.x = op->a},
                   .outputs = {{.y = op->c}},
                   .plain_weights = op->b.Transposed(),
                   .slots = op->a.rows,
                   .accumulate = op->accumulate};
  }
  return std::nullopt;
}

// A product's matrices, and the forms of x that they need.
class Matrices {
 public:
  struct Entry {
    Matrix matrix;
    std::size_t input;  // Its index among the inputs.
  };
  struct ForOutput {
    Entry weights;
    std::optional<Entry> gate;
  };

  Matrices(const Product& product, const Choice& choice) {
    const auto entry = [&](const Weights::Storage* weights) {
      const Matrix matrix(weights, product.plain_weights, choice);
      const std::size_t index =
          std::ranges::find(inputs, matrix.form(), &PreparedInput::form) - inputs.begin();
      if (index == inputs.size()) inputs.push_back({.form = matrix.form()});
      return Entry{matrix, index};
    };
    for (const Product::Output& output : product.outputs) {
      outputs.push_back({entry(output.weights), std::nullopt});
      if (output.gate != nullptr) outputs.back().gate.emplace(entry(output.gate));
    }
  }

  bool is_bf16() const {
    return !inputs.empty() && inputs.front().form.values == InputForm::Values::kBf16;
  }

  std::vector<ForOutput> outputs;
  std::vector<PreparedInput> inputs;
};

// The sums that a thread keeps in scratch, for one matrix and for a whole task.
std::int64_t MatrixRoom(const Product& product) {
  return RoundUp(std::min<std::int64_t>(product.slots, kBf16BlockRows), Bf16Step::kBandRows) *
         kBf16Stride;
}
std::int64_t TaskRoom(const Product& product) {
  return MatrixRoom(product) * (product.outputs.front().gate != nullptr ? 2 : 1);
}
// They follow x, after what the last band reads past it.
constexpr std::int64_t kSpareBytes = Bf16Step::kBandRows * sizeof(Bf16Slab);

class Multiplier {
 public:
  Multiplier(const Product& product, const Choice& choice, std::byte* scratch, ThreadPool& threads)
      : product_(product),
        kernels_(*choice.isa.kernels),
        scratch_(scratch),
        threads_(threads),
        room_count_(choice.threads),
        matrices_(product, choice) {
    // Before anything is written, since it may fail. Every block has a row.
    blocks_.reserve(std::min(product_.slots, kPassRows));
  }

  // Computes the experts that have from `fewest` to `most` slots.
  bool Run(std::int64_t fewest, std::int64_t most) {
    const std::int64_t experts = product_.offsets ? product_.offsets->columns - 1 : 1;
    std::int64_t slot = product_.offsets ? Offset(0, 0) : 0;
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      const std::int64_t end = product_.offsets ? Offset(expert + 1, slot) : product_.slots;
      if (end - slot >= fewest && end - slot <= most) AddExpert(expert, slot, end);
      slot = end;
    }
    RunPass();
    return in_range_;
  }

 private:
  const Product::Output& first_output() const { return product_.outputs.front(); }

  std::int64_t Offset(std::int64_t index, std::int64_t lowest) {
    const std::int64_t offset = IdAt(product_.offsets, index);
    in_range_ &= offset >= lowest && offset <= product_.slots;
    return std::clamp(offset, lowest, product_.slots);
  }

  bool HasValidIds(std::int64_t slot) const {
    return InRange(IdAt(product_.source_rows, slot), product_.prologue.x.rows) &&
           InRange(IdAt(product_.destination_rows, slot), first_output().y.rows);
  }

  void AddExpert(std::int64_t expert, std::int64_t slot, std::int64_t end) {
    const std::int64_t place = IdAt(product_.expert_places, expert);
    if (product_.expert_places && !InRange(place, first_output().weights->info.experts)) {
      in_range_ &= place == GroupedLinear::kAbsent;
      return;
    }
    for (std::int64_t each = slot; each < end; ++each) in_range_ &= HasValidIds(each);
    int most_rows = first_output().gate != nullptr ? kBlockRows / 2 : kBlockRows;
    if (matrices_.is_bf16()) most_rows = kBf16BlockRows;
    const int band = matrices_.is_bf16() ? Bf16Step::kBandRows : 1;
    for (std::int64_t blocks = CeilDiv(end - slot, most_rows); blocks > 0; --blocks) {
      const auto rows =
          static_cast<int>(std::min(RoundUp(CeilDiv(end - slot, blocks), band), end - slot));
      if (pass_rows_ + rows > kPassRows) RunPass();
      blocks_.push_back({expert, place, slot, pass_rows_, rows});
      pass_rows_ += rows;
      slot += rows;
    }
  }

  std::int64_t TaskPanels() const {
    std::int64_t panels = 0;
    for (const Product::Output& output : product_.outputs) {
      panels += CeilDiv(output.y.columns, kPanelRows) * std::ssize(blocks_);
    }
    if (matrices_.is_bf16()) {
      const std::int64_t wanted = std::clamp<std::int64_t>(
          panels / (std::int64_t{2} * threads_.threads()), Bf16Step::kPanels, kBf16Panels);
      return std::bit_floor(static_cast<unsigned>(wanted));
    }
    // If the weights' rows start inside a panel, a task reaches into one more.
    const int most = Tile::kMostPanels - (first_output().first_row % kPanelRows != 0 ? 1 : 0);
    return std::clamp<std::int64_t>(panels / (kTasksPerThread * threads_.threads()), 1, most);
  }

  void RunPass() {
    if (blocks_.empty()) return;
    auto* const rooms = reinterpret_cast<PanelFloats*>(PrepareInputs() + kSpareBytes);
    const std::int64_t task_columns = kPanelRows * TaskPanels();
    const auto tasks_for = [&](std::size_t output) {
      return CeilDiv(product_.outputs[output].y.columns, task_columns);
    };
    std::int64_t block_tasks = 0;
    for (std::size_t i = 0; i < product_.outputs.size(); ++i) block_tasks += tasks_for(i);
    // A row takes about as long as reading a quarter of a byte for each weight.
    const std::int64_t task_bytes =
        task_columns * product_.prologue.x.columns * (1 + pass_rows_ / std::ssize(blocks_)) / 4;
    const std::int64_t tasks = std::ssize(blocks_) * block_tasks;
    const auto run = [&](std::int64_t task, PanelFloats* room, std::int64_t matrix_room) {
      std::int64_t index = task % block_tasks;
      std::size_t output = 0;
      for (; index >= tasks_for(output); ++output) index -= tasks_for(output);
      const std::int64_t first = index * task_columns;
      const std::int64_t count = std::min(task_columns, product_.outputs[output].y.columns - first);
      RunTask(blocks_[task / block_tasks], output, first, static_cast<int>(count), room,
              room + matrix_room);
    };
    if (matrices_.is_bf16()) {
      // Whoever has a room takes tasks until none is left.
      std::atomic<std::int64_t> next = 0;
      const std::int64_t used = std::min<std::int64_t>(room_count_, tasks);
      threads_.ForEach(used, task_bytes * (tasks / used), [&](std::int64_t own) {
        for (std::int64_t task = next++; task < tasks; task = next++) {
          run(task, rooms + own * TaskRoom(product_), MatrixRoom(product_));
        }
      });
    } else {
      threads_.ForEach(tasks, task_bytes, [&](std::int64_t task) {
        PanelFloats room[kTaskSums];
        run(task, room, kTaskSums / 2);
      });
    }
    blocks_.clear();
    pass_rows_ = 0;
  }

  // A slot that will be skipped gets zeros. Returns the end of what it wrote.
  std::byte* PrepareInputs() {
    std::byte* unused = scratch_;
    for (PreparedInput& input : matrices_.inputs) {
      input = {input.form, unused, pass_rows_};
      unused += pass_rows_ * input.form.slabs() * input.form.slab_bytes();
    }
    // Few rows are shared in pieces. Each piece finds the row's norm for itself.
    const std::int64_t columns = product_.prologue.x.columns;
    const std::int64_t pieces = std::max<std::int64_t>(
        1, std::min(threads_.threads() / pass_rows_, columns / kPieceValues));
    threads_.ForEach(
        pass_rows_ * pieces, kRoundingBytes * columns / pieces, [&](std::int64_t task) {
          const std::int64_t row = task / pieces;
          const Block& block = *(std::ranges::upper_bound(blocks_, row, {}, &Block::first_row) - 1);
          const std::int64_t slot = block.first_slot + row - block.first_row;
          std::optional<std::int64_t> from;
          if (HasValidIds(slot)) from = IdAt(product_.source_rows, slot);
          for (const PreparedInput& input : matrices_.inputs) {
            PrepareRow(kernels_, product_.prologue, from, input, row, task % pieces, pieces);
          }
        });
    return unused;
  }

  // The products of a block's rows with some neighbouring rows of a matrix.
  struct Sums {
    const PanelFloats* panels;
    int panel_count;
    std::int64_t panel_stride;
    std::int64_t row_stride;
    int first_lane;

    // Fills whole panels of `buffer`, and returns where the wanted values start in it.
    float* CopyRow(int row, float* buffer) const {
      for (std::ptrdiff_t panel = 0; panel < panel_count; ++panel) {
        std::ranges::copy(panels[panel * panel_stride + row * row_stride].rows,
                          buffer + panel * kPanelRows);
      }
      return buffer + first_lane;
    }
  };

  Sums Sum(const Matrices::Entry& entry, const Block& block, std::int64_t first, int count,
           PanelFloats* room) const {
    const auto first_lane = static_cast<int>(first % kPanelRows);
    const Tile tile = {block.first_row, block.rows, block.place, first / kPanelRows,
                       CeilDiv(first_lane + count, kPanelRows)};
    if (matrices_.is_bf16()) {
      entry.matrix.MultiplyInBf16(matrices_.inputs[entry.input], tile, room, kBf16Stride);
      return {room, tile.panels, 1, kBf16Stride, first_lane};
    }
    entry.matrix.Multiply(matrices_.inputs[entry.input], tile, room);
    return {room, tile.panels, block.rows, 1, first_lane};
  }

  // Computes and writes `count` columns of one output, from `first` on.
  void RunTask(const Block& block, std::size_t index, std::int64_t first, int count,
               PanelFloats* room, PanelFloats* second_room) const {
    const Product::Output& output = product_.outputs[index];
    const auto& [weights, gate] = matrices_.outputs[index];
    // The activation applies to the first of these.
    const Sums sums = Sum(gate ? *gate : weights, block, first, count, room);
    const Sums up =
        gate ? Sum(weights, block, output.first_row + first, count, second_room) : Sums{};

    float bias[kTaskOutputs];
    float values[kTaskOutputs];
    float other[kTaskOutputs + kPanelRows];
    if (output.bias) ReadRow(kernels_, *output.bias, block.expert, first, std::span(bias, count));
    for (int row = 0; row < block.rows; ++row) {
      if (!HasValidIds(block.first_slot + row)) continue;
      const std::int64_t y_row = IdAt(product_.destination_rows, block.first_slot + row);
      sums.CopyRow(row, values);
      if (output.bias) kernels_.add(values, 1, bias, count);
      if (product_.activation != Activation::kNone) {
        kernels_.activate(product_.activation, values, RoundUp(count, kPanelRows));
      }
      if (gate) kernels_.multiply(values, 1, up.CopyRow(row, other), count);
      if (product_.accumulate) {
        ReadRow(kernels_, output.y, y_row, first, std::span(other, count));
        kernels_.add(values, 1, other, count);
      }
      WriteRow(kernels_, output.y, y_row, first, std::span(values, count));
    }
  }

  const Product& product_;
  const Kernels& kernels_;
  std::byte* const scratch_;
  ThreadPool& threads_;
  const int room_count_;
  Matrices matrices_;

  std::vector<Block> blocks_;  // Of the pass.
  std::int64_t pass_rows_ = 0;
  bool in_range_ = true;
};

}  // namespace

std::int64_t ProductScratchBytes(const Operation& operation, const Choice& choice) {
  const std::optional<Product> product = ProductOf(operation);
  if (!product) return 0;
  if (choice.varies_by_expert) {
    return std::max(ProductScratchBytes(operation, choice.With(Loop::kInteger)),
                    ProductScratchBytes(operation, choice.With(Loop::kBf16)));
  }
  const Matrices matrices(*product, choice);
  std::int64_t bytes = 0;
  if (matrices.is_bf16()) {
    bytes = kSpareBytes + choice.threads * TaskRoom(*product) * std::int64_t{sizeof(PanelFloats)};
  }
  for (const PreparedInput& input : matrices.inputs) {
    // A Gemm whose strides are zero can have a K that no memory would hold.
    bytes += CheckedProduct(
                 {std::min(product->slots, kPassRows), input.form.slabs(), input.form.slab_bytes()})
                 .value_or(std::numeric_limits<std::int64_t>::max());
  }
  return bytes;
}

bool Multiply(const Operation& operation, const Choice& choice, std::byte* scratch,
              ThreadPool& threads) {
  const Product product = ProductOf(operation).value_or(Product());
  if (!choice.varies_by_expert)
    return Multiplier(product, choice, scratch, threads).Run(1, product.slots);
  Multiplier quiet(product, choice.With(Loop::kInteger), scratch, threads);
  Multiplier busy(product, choice.With(Loop::kBf16), scratch, threads);
  const bool in_range = quiet.Run(1, kRowsForBf16 - 1);
  return busy.Run(kRowsForBf16, product.slots) && in_range;
}

}  // namespace nybble::cpu
