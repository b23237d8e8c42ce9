#include "models/blocks/decoder.h"

#include <algorithm>
#include <cstdint>
#include <optional>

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
      decoder.device_.heads,
      decoder.matrices_.New(is_half ? DType::kF16 : options.activations, options.batch, widest));
  if (model.host != nullptr) {
    NYBBLE_ASSIGN_OR_RETURN(
        decoder.host_.heads,
        decoder.matrices_.New(options.activations, options.batch, widest, MemoryKind::kPinned));
    NYBBLE_ASSIGN_OR_RETURN(decoder.host_stream_, model.host->CreateStream());
  }

  const Pass largest = {.tokens = {.dtype = DType::kI32, .rows = 1, .columns = options.batch}};
  NYBBLE_ASSIGN_OR_RETURN(const Walked sizes, decoder.Walk(nullptr, nullptr, largest, largest));
  NYBBLE_ASSIGN_OR_RETURN(decoder.device_.workspace, backend.Allocate(sizes.device_bytes));
  if (model.host != nullptr) {
    NYBBLE_ASSIGN_OR_RETURN(decoder.host_.workspace,
                            backend.Allocate(sizes.host_bytes, MemoryKind::kPinned));
  }
  return decoder;
}

absl::StatusOr<Decoder::Walked> Decoder::Walk(Stream* stream, const KvCache* cache,
                                              const Pass& pass, const Pass& on_host) {
  const Model& model = *model_;
  std::optional<Flow> host;
  if (model.host != nullptr) {
    host.emplace(Flow::Setting{options_, on_host, host_.heads, host_.workspace.bytes(),
                               stream != nullptr ? &host_stream_ : nullptr, cache},
                 model.config.width);
  }
  Flow device({options_, pass, device_.heads, device_.workspace.bytes(), stream, cache,
               host ? &*host : nullptr, model.ranks.ranks() > 1 ? &model.ranks : nullptr},
              model.config.width);

  Flow* flow = host ? &*host : &device;
  flow->Run(Dequantize{.weights = *model.embeddings, .y = flow->x(), .rows = flow->pass().tokens});
  if (model.embedding_scale != nullptr) flow->Scale(flow->x(), *model.embedding_scale);
  if (model.input) model.input(*flow);
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    if (host && index == model.placement.host_layers) {
      device.TakeOverFromHost();
      flow = &device;
    }
    flow->BeginLayer(/*is_last=*/index + 1 == std::ssize(model.layers));
    model.layers[index](*flow);
  }
  NYBBLE_RETURN_IF_ERROR(device.status());
  return Walked{device.x(), device.workspace_bytes(), host ? host->workspace_bytes() : 0};
}

absl::StatusOr<TensorView> Decoder::RunLayers(Stream& stream, const KvCache& cache,
                                              const Pass& pass, const Pass& on_host) {
  NYBBLE_ASSIGN_OR_RETURN(const Walked walked, Walk(&stream, &cache, pass, on_host));
  return walked.states;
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
