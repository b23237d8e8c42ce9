#include "models/blocks/flow.h"

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::models {

namespace {

// The view is contiguous.
std::span<std::byte> BytesIn(const TensorView& view) {
  return std::span(static_cast<std::byte*>(view.data),
                   view.rows * view.columns * SizeOf(view.dtype));
}

}  // namespace

Flow::Flow(const Setting& setting, std::int64_t width)
    : setting_(setting), x_(New(setting.options.activations, setting.pass.tokens.columns, width)) {}

TensorView Flow::New(DType dtype, std::int64_t rows, std::int64_t columns) {
  // No device has as much, and the sum of two such sizes does not overflow.
  constexpr std::int64_t kTooLarge = std::int64_t{1} << 58;
  const std::int64_t size = CheckedProduct({rows, columns, SizeOf(dtype)}).value_or(kTooLarge);
  const std::int64_t start = used_;
  used_ = std::min(kTooLarge, used_ + RoundUp(std::min(size, kTooLarge), Buffer::kAlignment));
  peak_ = std::max(peak_, used_);
  if (used_ <= std::ssize(setting_.workspace)) {
    return {setting_.workspace.data() + start, dtype, rows, columns};
  }
  if (setting_.stream != nullptr) status_.Update(Internal("the pass outgrew its workspace"));
  // No operation will touch it, but it is told from the others by its address.
  const std::uintptr_t nowhere = reinterpret_cast<std::uintptr_t>(setting_.heads.data) + start;
  return {reinterpret_cast<void*>(nowhere), dtype, rows, columns};
}

void Flow::BeginLayer(bool is_last) {
  used_ = lasting_.value_or(used_);
  lasting_ = used_;
  is_last_layer_ = is_last;
}

void Flow::Queue(const Operation& operation) {
  if (IsQueueing()) status_ = setting_.stream->Run(operation);
}

template <typename Whole>
void Flow::QueueWhole(const Whole& layer) {
  if (IsQueueing()) status_ = RunLayer(*setting_.stream, layer, setting_.workspace.subspan(used_));
  if (setting_.stream != nullptr) return;
  const absl::StatusOr<std::int64_t> bytes = WorkspaceBytes(layer);
  status_.Update(bytes.status());
  peak_ = std::max(peak_, used_ + bytes.value_or(0));
}

void Flow::Queue(const GatedMlp& layer) { QueueWhole(layer); }

void Flow::Queue(MixtureOfExperts layer) {
  layer.experts.precision = setting_.options.precision;
  layer.experts.batch_invariant = setting_.options.batch_invariant;
  QueueWhole(layer);
}

void Flow::Multiply(const Matrix& matrix, const TensorView& input, const TensorView& y,
                    const std::optional<Normalization>& norm, bool accumulate) {
  Run(Linear{.weights = *matrix.weights,
             .x = input,
             .y = y,
             .norm = norm,
             .bias = IfAny(matrix.bias),
             .accumulate = accumulate});
  Adapt(matrix, input, y, norm);
}

TensorView Flow::Product(const Matrix& matrix, const TensorView& input) {
  const TensorView y = NewHidden(matrix.outputs());
  Multiply(matrix, input, y);
  return y;
}

void Flow::MultiplyEach(std::span<const Matrix> matrices, const Norm& norm, const TensorView& y) {
  MultiLinear products = {.x = x_, .norm = norm.get()};
  std::int64_t column = 0;
  for (const Matrix& matrix : matrices) {
    products.projections.push_back(
        {*matrix.weights, y.Columns(column, matrix.outputs()), IfAny(matrix.bias)});
    column += matrix.outputs();
  }
  Run(products);
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    Adapt(matrices[i], x_, products.projections[i].y, norm.get());
  }
}

void Flow::Adapt(const Matrix& matrix, const TensorView& input, const TensorView& y,
                 const std::optional<Normalization>& norm) {
  for (const Adapter& adapter : matrix.adapters) {
    const TensorView narrow = New(DType::kF32, input.rows, adapter.a->info().outputs);
    Run(Linear{.weights = *adapter.a, .x = input, .y = narrow, .norm = norm});
    Run(Linear{.weights = *adapter.b,
               .x = narrow,
               .y = y.Columns(adapter.first_output, adapter.b->info().outputs),
               .accumulate = true});
  }
}

void Flow::Scale(const TensorView& values, const TensorView& factors, Activation first) {
  TensorView repeated = factors;
  if (factors.rows != values.rows) repeated.row_stride = 0;
  if (factors.columns != values.columns) repeated.column_stride = 0;
  repeated.rows = values.rows;
  repeated.columns = values.columns;
  Run(GatedActivation{.gate = values, .up = repeated, .y = values, .activation = first});
}

TensorView Flow::Normed(const TensorView& values, const Norm& norm) {
  Run(RmsNorm{.x = values, .weight = *norm.weight, .y = values, .epsilon = norm.epsilon});
  return values;
}

TensorView Flow::Attend(int layer, PagedAttention attention) {
  const TensorView heads = {setting_.heads.data, setting_.heads.dtype, x_.rows,
                            attention.q->columns};
  if (setting_.cache != nullptr) setting_.cache->Lend(layer, attention);
  attention.y = heads;
  attention.offsets = pass().offsets;
  attention.lengths = pass().lengths;
  attention.pages = attention.window != 0 ? pass().window_pages : pass().pages;
  attention.longest = pass().longest;
  Run(attention);
  return heads;
}

TensorView Flow::Narrow(TensorView heads) {
  if (!is_last_layer_) return heads;
  heads = Gather(heads);
  if (!layer_inputs_.empty()) layer_inputs_ = Gather(layer_inputs_);
  x_ = Gather(x_);
  return heads;
}

void Flow::SumOverRanks(const TensorView& y,
                        absl::FunctionRef<void(const TensorView& to, bool accumulate)> part) {
  const bool accumulate = y == x_;
  if (!has_ranks()) return part(y, accumulate);
  // The order in which a library adds may depend on the size, so then each rank adds for itself.
  const Communicator& ranks = *setting_.ranks;
  const bool gathers = setting_.options.batch_invariant;
  const int terms = gathers ? ranks.ranks() : 1;
  const TensorView all = New(DType::kF32, terms * y.rows, y.columns);
  const TensorView own = all.Rows(gathers ? ranks.rank() * y.rows : 0, y.rows);
  part(own, /*accumulate=*/false);
  // Even after a failure, since the other ranks would wait for ever.
  if (setting_.stream != nullptr && !y.empty()) {
    status_.Update(gathers ? ranks.AllGather(*setting_.stream, own, all)
                           : ranks.AllReduce(*setting_.stream, all, all));
  }
  const TensorView sum = all.Rows(0, y.rows);
  for (int term = 1; term < terms; ++term) Shift(sum, all.Rows(term * y.rows, y.rows));
  if (accumulate) return Gain(sum);
  Run(Copy{sum, y});
}

void Flow::RunOnHost(const Branch& branch, const TensorView& y) {
  Flow& host = *setting_.host;
  host.BeginLayer(/*is_last=*/false);
  host.x_.rows = x_.rows;
  Run(Download{.from = x_.data, .to = BytesIn(host.x_)});
  if (IsQueueing()) status_ = setting_.stream->Synchronize();
  host.status_.Update(status_);
  const TensorView result = y == x_ ? host.x_ : host.New(y.dtype, y.rows, y.columns);
  branch(host, result);
  FetchFromHost(result, y);
}

void Flow::TakeOverFromHost() {
  const Flow& host = *setting_.host;
  FetchFromHost(host.x_, x_);
  if (host.layer_inputs_.empty()) return;
  layer_inputs_ = NewHidden(host.layer_inputs_.columns);
  FetchFromHost(host.layer_inputs_, layer_inputs_);
}

// The host next writes `from` after a wait on the device, so by then it has been read.
void Flow::FetchFromHost(const TensorView& from, const TensorView& to) {
  const Flow& host = *setting_.host;
  status_.Update(host.status_);
  if (host.setting_.stream != nullptr) status_.Update(host.setting_.stream->Synchronize());
  Run(Upload{.from = BytesIn(from), .to = to.data});
}

TensorView Flow::Gather(const TensorView& all) {
  const std::span<const RowRun> runs = pass().wanted;
  if (runs.size() == 1) return all.Rows(runs.front().first, runs.front().count);
  const TensorView gathered = New(all.dtype, all.rows, all.columns);
  if (setting_.stream == nullptr) return gathered;
  std::int64_t count = 0;
  for (const RowRun& run : runs) {
    Run(Copy{all.Rows(run.first, run.count), gathered.Rows(count, run.count)});
    count += run.count;
  }
  return gathered.Rows(0, count);
}

}  // namespace nybble::models
