#ifndef NYBBLE_MODELS_BLOCKS_FLOW_H_
#define NYBBLE_MODELS_BLOCKS_FLOW_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "models/blocks/kv_cache.h"
#include "models/blocks/pass.h"
#include "models/blocks/tensors.h"
#include "nybble/communicator.h"
#include "nybble/layers.h"
#include "nybble/models.h"
#include "nybble/stream.h"

namespace nybble::models {

// One forward pass, as blocks see it. It queues their operations in the engine's way of computing,
// and lays their matrices out in a workspace. The first failure is kept, and ends the queueing.
class Flow {
 public:
  struct Setting {
    const EngineOptions& options;
    const Pass& pass;
    TensorView heads;  // Room for the widest layer's results of attention.
    std::span<std::byte> workspace = {};
    // Without these two it only measures the workspace.
    Stream* stream = nullptr;
    const KvCache* cache = nullptr;
    Flow* host = nullptr;  // The same pass there, if a part of the model is on the host.
    const Communicator* ranks = nullptr;  // If there are several.
  };
  // Makes y from x. If y is x itself, x gains the result.
  using Branch = std::function<void(Flow& flow, const TensorView& y)>;

  Flow(const Setting& setting, std::int64_t width);

  const Pass& pass() const { return setting_.pass; }
  // The residual stream, with a row for each token. See `Narrow`.
  const TensorView& x() const { return x_; }
  // Empty, or what each token brings to each layer, side by side.
  const TensorView& layer_inputs() const { return layer_inputs_; }
  void set_layer_inputs(const TensorView& inputs) { layer_inputs_ = inputs; }

  // Matrices from before the first layer last for the pass, and the others for their layer.
  TensorView New(DType dtype, std::int64_t rows, std::int64_t columns);
  // For values between products, which may pass f16's range.
  DType hidden_type() const { return x_.dtype == DType::kBF16 ? DType::kBF16 : DType::kF32; }
  TensorView NewHidden(std::int64_t columns) { return New(hidden_type(), x_.rows, columns); }
  TensorView NewForAttention(std::int64_t columns) {
    return New(setting_.heads.dtype, x_.rows, columns);
  }

  template <typename Work>
  void Run(const Work& work) {
    if constexpr (requires { work.batch_invariant; }) {
      Work asked = work;
      if constexpr (requires { work.precision; }) asked.precision = setting_.options.precision;
      asked.batch_invariant = setting_.options.batch_invariant;
      Queue(asked);
    } else {
      Queue(work);
    }
  }

  // y = norm(input) W^T + bias, or y gains that.
  void Multiply(const Matrix& matrix, const TensorView& input, const TensorView& y,
                const std::optional<Normalization>& norm = {}, bool accumulate = false);
  TensorView Product(const Matrix& matrix, const TensorView& input);
  // The same for matrices whose results lie side by side in y.
  void MultiplyEach(std::span<const Matrix> matrices, const Norm& norm, const TensorView& y);

  // These work in place. `factors` is one row for them all, or one column.
  void Scale(const TensorView& values, const TensorView& factors,
             Activation first = Activation::kNone);
  void Shift(const TensorView& values, const TensorView& terms) { Run(Add{values, terms, values}); }
  TensorView Normed(const TensorView& values, const Norm& norm);
  // x gains them.
  void Gain(const TensorView& values) { Shift(x_, values); }

  // `attention` has the layer's cache and the pass filled in by this. Returns the heads' results.
  TensorView Attend(int layer, PagedAttention attention);
  // The same for an operation that has a state.
  template <typename Recurrence>
  void Recur(int layer, Recurrence recurrence) {
    if (setting_.cache != nullptr) setting_.cache->Lend(layer, recurrence);
    for (const StateRun& run : pass().state_runs) {
      if (run.sources.empty()) break;
      recurrence.offsets = run.offsets;
      recurrence.sources = run.sources;
      recurrence.destinations = run.destinations;
      Run(recurrence);
    }
  }
  // For when a layer's tokens have met. The last one goes on with only the wanted rows of x, of the
  // layers' inputs and of these heads.
  TensorView Narrow(TensorView heads);

  // `part` sets its view to this rank's part of a sum, or adds that to it if it is told to. y is
  // then the whole sum, or has gained it if y is x.
  void SumOverRanks(const TensorView& y,
                    absl::FunctionRef<void(const TensorView& to, bool accumulate)> part);
  bool has_ranks() const { return setting_.ranks != nullptr; }

  // These two wait. The first runs a branch whose tensors are on the host, with a copy of x.
  void RunOnHost(const Branch& branch, const TensorView& y);
  // Goes on with the x and the layers' inputs that the host has made.
  void TakeOverFromHost();

  void BeginLayer(bool is_last);
  std::int64_t workspace_bytes() const { return peak_; }
  const absl::Status& status() const { return status_; }

 private:
  bool IsQueueing() const { return setting_.stream != nullptr && status_.ok() && !x_.empty(); }
  void Queue(const Operation& operation);
  void Queue(const GatedMlp& layer);
  void Queue(MixtureOfExperts layer);
  template <typename Whole>
  void QueueWhole(const Whole& layer);
  void Adapt(const Matrix& matrix, const TensorView& input, const TensorView& y,
             const std::optional<Normalization>& norm);
  void FetchFromHost(const TensorView& from, const TensorView& to);
  TensorView Gather(const TensorView& all);

  Setting setting_;
  std::int64_t used_ = 0;  // Bytes of the workspace.
  std::int64_t peak_ = 0;
  std::optional<std::int64_t> lasting_;  // Those in use before the first layer.
  bool is_last_layer_ = false;
  absl::Status status_;
  TensorView x_;
  TensorView layer_inputs_;
};

// What a layer computes. It holds only sizes, and pointers to its model's tensors.
using Layer = std::function<void(Flow&)>;

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_FLOW_H_
