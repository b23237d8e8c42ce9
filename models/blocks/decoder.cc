#include "models/blocks/decoder.h"

#include <algorithm>
#include <cstdint>

#include "base/status.h"

namespace nybble::models {

absl::StatusOr<Decoder> Decoder::Create(ComputeBackend& backend, const Model& model,
                                        const EngineOptions& options) {
  Decoder decoder(backend, model, options);
  // Where the cache has f16's range, attention's operands fit that too, and a GPU then need not
  // convert them.
  const bool is_half = backend.Describe().arithmetic == Arithmetic::kF16 &&
                       options.precision == Precision::kDefault &&
                       options.cache_type != DType::kBF16;
  const std::int64_t widest =
      std::ranges::max(model.config.layers, {}, &LayerConfig::query_width).query_width();
  NYBBLE_ASSIGN_OR_RETURN(
      decoder.heads_,
      decoder.memory_.New(is_half ? DType::kF16 : options.activations, options.batch, widest));

  const Pass largest = {.tokens = {.dtype = DType::kI32, .rows = 1, .columns = options.batch}};
  Flow measure({options, largest, decoder.heads_}, model.config.width);
  decoder.Walk(measure);
  NYBBLE_RETURN_IF_ERROR(measure.status());
  NYBBLE_ASSIGN_OR_RETURN(decoder.workspace_, backend.Allocate(measure.workspace_bytes()));
  return decoder;
}

void Decoder::Walk(Flow& flow) const {
  flow.Run(Dequantize{.weights = *model_->embeddings, .y = flow.x(), .rows = flow.pass().tokens});
  if (model_->embedding_scale != nullptr) flow.Scale(flow.x(), *model_->embedding_scale);
  if (model_->input) model_->input(flow);
  for (const Layer& layer : model_->layers) {
    flow.BeginLayer(&layer == &model_->layers.back());
    layer(flow);
  }
}

absl::StatusOr<TensorView> Decoder::RunLayers(Stream& stream, const KvCache& cache,
                                              const Pass& pass) const {
  Flow flow({options_, pass, heads_, workspace_.bytes(), &stream, &cache}, model_->config.width);
  Walk(flow);
  NYBBLE_RETURN_IF_ERROR(flow.status());
  return flow.x();
}

absl::Status Decoder::RunOutput(Stream& stream, const TensorView& states,
                                const TensorView& logits) const {
  return stream.Run(Linear{.weights = *model_->output,
                           .x = states,
                           .y = logits,
                           .norm = model_->output_norm.get(),
                           .bias = IfAny(model_->output_bias),
                           .precision = options_.precision,
                           .batch_invariant = options_.batch_invariant});
}

}  // namespace nybble::models
