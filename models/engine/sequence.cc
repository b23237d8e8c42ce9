#include "models/engine/sequence.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "models/engine/sampler.h"

namespace nybble::models {
namespace {

// Enough rows to repay reading the output's weights, and few enough to keep their logits small.
constexpr std::int64_t kVisitedRows = 128;

constexpr std::int64_t kIdBytes = sizeof(Token);
constexpr std::int64_t kLogitBytes = sizeof(float);

}  // namespace

absl::StatusOr<Sequence> Sequence::Create(ComputeBackend& backend, const Model& model,
                                          const DecoderOptions& options) {
  NYBBLE_ASSIGN_OR_RETURN(Decoder decoder, Decoder::Create(backend, model, options));
  Sequence sequence(backend, model, options, std::move(decoder));
  const std::int64_t batch = std::min(options.batch, options.context);
  NYBBLE_RETURN_IF_ERROR(sequence.Reserve(sequence.inputs_, 2 * batch * kIdBytes));
  NYBBLE_RETURN_IF_ERROR(sequence.Reserve(sequence.logits_, model.vocabulary_size() * kLogitBytes));
  NYBBLE_RETURN_IF_ERROR(sequence.Reserve(sequence.likeliest_, kIdBytes));
  NYBBLE_ASSIGN_OR_RETURN(sequence.stream_, backend.CreateStream());
  NYBBLE_RETURN_IF_ERROR(sequence.Capture());
  return sequence;
}

absl::Status Sequence::Reserve(Mirrored& memory, std::int64_t bytes) {
  if (memory.host.size() >= bytes) return absl::OkStatus();
  NYBBLE_ASSIGN_OR_RETURN(memory.device, backend_->Allocate(bytes));
  NYBBLE_ASSIGN_OR_RETURN(memory.host, backend_->Allocate(bytes, MemoryKind::kPinned));
  return absl::OkStatus();
}

absl::Status Sequence::Capture() {
  // Running the step first grows the scratch and loads the kernels, which a capture cannot do.
  const Token any = 0;
  Stage({&any, 1}, 0);
  NYBBLE_RETURN_IF_ERROR(QueuePrediction(1));
  // That token may never be used, so values of its own that are out of range do not count.
  const absl::Status ran = stream_.Synchronize();
  if (!absl::IsInvalidArgument(ran)) NYBBLE_RETURN_IF_ERROR(ran);
  NYBBLE_RETURN_IF_ERROR(stream_.BeginCapture());
  const absl::Status queued = QueuePrediction(1);
  absl::StatusOr<Graph> graph = stream_.EndCapture();
  NYBBLE_RETURN_IF_ERROR(queued);
  NYBBLE_ASSIGN_OR_RETURN(step_, std::move(graph));
  return absl::OkStatus();
}

void Sequence::Truncate(std::int64_t size) { size_ = std::clamp<std::int64_t>(size, 0, size_); }

absl::StatusOr<Token> Sequence::Append(std::span<const Token> tokens,
                                       const ProgressFunction& progress) {
  NYBBLE_RETURN_IF_ERROR(InBatches(tokens, [&](std::int64_t first, std::int64_t count) {
    if (progress) progress(first, std::ssize(tokens));
    if (first + count < std::ssize(tokens)) return QueueLayers(count, 0);
    return count == 1 ? stream_.Replay(step_) : QueuePrediction(count);
  }));
  const Token likeliest = *reinterpret_cast<const Token*>(likeliest_.host.data());
  if (likeliest != ArgMax::kNotFinite) return likeliest;
  size_ -= std::ssize(tokens);
  return NotFiniteLogits();
}

absl::StatusOr<std::span<const float>> Sequence::Logits() { return Fetch(logits_, 1); }

absl::Status Sequence::AppendAndVisit(std::span<const Token> tokens, std::int64_t first,
                                      const LogitsVisitor& visit) {
  const std::int64_t columns = model_->vocabulary_size();
  NYBBLE_RETURN_IF_ERROR(
      Reserve(visited_logits_, std::min(kVisitedRows, capacity()) * columns * kLogitBytes));
  return InBatches(tokens, [&](std::int64_t start, std::int64_t count) -> absl::Status {
    const std::int64_t skipped = std::clamp<std::int64_t>(first - start, 0, count);
    NYBBLE_RETURN_IF_ERROR(QueueLayers(count, count - skipped));
    for (std::int64_t row = skipped; row < count; row += kVisitedRows) {
      const std::int64_t rows = std::min(kVisitedRows, count - row);
      NYBBLE_RETURN_IF_ERROR(decoder_.RunOutput(
          stream_, row, visited_logits_.device.View(DType::kF32, rows, columns)));
      NYBBLE_ASSIGN_OR_RETURN(const std::span<const float> logits, Fetch(visited_logits_, rows));
      for (std::int64_t i = 0; i < rows; ++i) {
        visit(start + row + i, logits.subspan(i * columns, columns));
      }
    }
    return absl::OkStatus();
  });
}

absl::Status Sequence::InBatches(std::span<const Token> tokens, const BatchFunction& queue) {
  const std::int64_t total = std::ssize(tokens);
  if (total == 0) return InvalidArgument("there are no tokens to read");
  if (total > capacity() - size_) {
    return ResourceExhausted("the context is full: it holds %d tokens, and cannot take %d",
                             capacity(), size_ + total);
  }
  for (const Token token : tokens) {
    if (token >= 0 && token < model_->vocabulary_size()) continue;
    return InvalidArgument("token %d is not among the model's %d", token,
                           model_->vocabulary_size());
  }
  for (std::int64_t first = 0; first < total; first += options_.batch) {
    const std::int64_t count = std::min(options_.batch, total - first);
    Stage(tokens.subspan(first, count), size_ + first);
    NYBBLE_RETURN_IF_ERROR(Wait(queue(first, count)));
  }
  size_ += total;
  return absl::OkStatus();
}

void Sequence::Stage(std::span<const Token> tokens, std::int64_t position) {
  Token* positions = std::ranges::copy(tokens, reinterpret_cast<Token*>(inputs_.host.data())).out;
  std::iota(positions, positions + tokens.size(), position);
}

absl::Status Sequence::QueueLayers(std::int64_t count, std::int64_t wanted) {
  const TensorView inputs = inputs_.device.View(DType::kI32, 2, count);
  NYBBLE_RETURN_IF_ERROR(stream_.Run(
      Upload{.from = inputs_.host.bytes().first(2 * count * kIdBytes), .to = inputs.data}));
  return decoder_.RunLayers(stream_, inputs.Rows(0, 1), inputs.Rows(1, 1), wanted);
}

absl::Status Sequence::QueuePrediction(std::int64_t count) {
  const TensorView logits = logits_.device.View(DType::kF32, 1, model_->vocabulary_size());
  const TensorView likeliest = likeliest_.device.View(DType::kI32, 1, 1);
  NYBBLE_RETURN_IF_ERROR(QueueLayers(count, 1));
  NYBBLE_RETURN_IF_ERROR(decoder_.RunOutput(stream_, count - 1, logits));
  NYBBLE_RETURN_IF_ERROR(
      stream_.Run(ArgMax{.x = logits, .ids = likeliest, .require_finite = true}));
  return stream_.Run(Download{.from = likeliest.data, .to = likeliest_.host.bytes()});
}

absl::StatusOr<std::span<const float>> Sequence::Fetch(const Mirrored& logits, std::int64_t rows) {
  const std::int64_t count = rows * model_->vocabulary_size();
  NYBBLE_RETURN_IF_ERROR(Wait(stream_.Run(Download{
      .from = logits.device.data(), .to = logits.host.bytes().first(count * kLogitBytes)})));
  return std::span(reinterpret_cast<const float*>(logits.host.data()), count);
}

absl::Status Sequence::Wait(absl::Status queued) {
  queued.Update(stream_.Synchronize());
  return queued;
}

}  // namespace nybble::models
