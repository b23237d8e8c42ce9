#ifndef NYBBLE_MODELS_ARCHITECTURES_DECODER_H_
#define NYBBLE_MODELS_ARCHITECTURES_DECODER_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/architectures/model.h"
#include "nybble/compute_backend.h"
#include "nybble/layers.h"

namespace nybble::models {

struct DecoderOptions {
  std::int64_t context = 512;  // The most tokens in the sequence.
  std::int64_t batch = 512;    // The most in one pass.
  // Of the values that pass from layer to layer, and those inside a feed-forward layer. Some
  // models' pass f16's range.
  DType activations = DType::kF32;
  Precision precision = Precision::kDefault;
};

// A model's forward pass, with the memory for one sequence. It only queues work, and reads tokens
// and positions on the device, so all of it can be captured.
class Decoder {
 public:
  // The model must outlive it, and it must outlive its work.
  static absl::StatusOr<Decoder> Create(ComputeBackend& backend, const Model& model,
                                        const DecoderOptions& options);

  // Both views are [1, T] and i32, and the positions are consecutive. Every token enters the
  // caches, but only the last `wanted` are taken through the whole of the last layer.
  absl::Status RunLayers(Stream& stream, const TensorView& tokens, const TensorView& positions,
                         std::int64_t wanted) const;
  // Writes the logits of that pass's tokens from `first` on, one to each row.
  absl::Status RunOutput(Stream& stream, std::int64_t first, const TensorView& logits) const;

 private:
  Decoder(const Model& model, Precision precision) : model_(&model), precision_(precision) {}

  Normalization Norm(const TensorView& weight) const { return {weight, model_->config.epsilon}; }
  GatedMlp Mlp(const Layer& layer, const TensorView& x) const;
  MixtureOfExperts Experts(const Layer& layer, const TensorView& x) const;
  absl::StatusOr<std::int64_t> FeedForwardBytes(const Layer& layer) const;

  absl::Status Attend(Stream& stream, std::size_t index, const TensorView& positions) const;
  absl::Status Rotate(Stream& stream, const Layer& layer, const TensorView& qkv,
                      const TensorView& positions) const;
  absl::Status FeedForward(Stream& stream, const Layer& layer, const TensorView& x) const;
  // y += x W^T + bias
  absl::Status AddProduct(Stream& stream, const Matrix& matrix, const TensorView& x,
                          const TensorView& y) const;

  const Model* model_;
  Precision precision_;
  std::vector<Buffer> buffers_;  // What the views below borrow.
  // Each has a row for each token of a pass.
  TensorView x_;
  TensorView qkv_;
  TensorView heads_;
  std::vector<TensorView> keys_;  // For each layer, with a row for each position.
  std::vector<TensorView> values_;
  Buffer workspace_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_DECODER_H_
