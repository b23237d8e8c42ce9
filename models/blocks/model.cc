#include "models/blocks/model.h"

#include <limits>
#include <utility>

#include "base/status.h"
#include "models/architectures/architecture.h"

namespace nybble::models {

absl::Status Model::CheckTokens(std::span<const Token> tokens) const {
  for (const Token token : tokens) {
    if (token >= 0 && token < vocabulary_size()) continue;
    return InvalidArgument("token %d is not among the model's %d", token, vocabulary_size());
  }
  return absl::OkStatus();
}

namespace {

// The result points at what the loader has yet to load.
Model Assemble(const Checkpoint& checkpoint, const Placement& placement, Loader& loader) {
  const Config& config = checkpoint.config;
  const Architecture& architecture = *checkpoint.architecture;
  const auto side_of = [](bool is_on_host) { return is_on_host ? Side::kHost : Side::kDevice; };
  const Tensors input(loader, config, side_of(placement.host_bytes != 0));
  const Tensors output(loader, config, Side::kDevice);
  const std::int64_t tokens = input.vocabulary_size();
  if (tokens > std::numeric_limits<Token>::max()) {
    loader.Fail(Unimplemented("a vocabulary of %d tokens is too large", tokens));
  }

  Model model = {.config = config, .placement = placement};
  model.embeddings = input.LoadWeights("token_embd", tokens, config.width);
  if (config.embedding_scale != 1) {
    model.embedding_scale = input.Constants({config.embedding_scale}, config.width);
  }
  const bool is_tied = !output.Has("output.weight");
  model.output = is_tied && input.side() == output.side()
                     ? model.embeddings
                     : output.LoadWeights(is_tied ? "token_embd" : "output", tokens, config.width);
  if (output.Has("output.bias"))
    model.output_bias = output.Upload(output.Floats("output.bias", tokens));
  model.output_norm = output.LoadNorm("output_norm");
  if (architecture.load_input != nullptr) model.input = architecture.load_input(input);
  for (int layer = 0; layer < std::ssize(config.layers) && loader.ok(); ++layer) {
    model.layers.push_back(architecture.load_layer(
        Tensors(loader, config, layer, side_of(layer < placement.host_layers),
                side_of(layer < placement.host_expert_layers))));
  }
  return model;
}

}  // namespace

absl::Status CheckTensors(const Checkpoint& checkpoint) {
  Loader loader(checkpoint.tensors);
  Assemble(checkpoint, {}, loader);
  return loader.Verdict();
}

absl::StatusOr<Model> Load(ComputeBackend& backend, const Checkpoint& checkpoint,
                           const Placement& placement, std::unique_ptr<ComputeBackend> host,
                           const ProgressFunction& progress) {
  Loader loader(checkpoint.tensors);
  Model model = Assemble(checkpoint, placement, loader);
  model.host = std::move(host);
  NYBBLE_ASSIGN_OR_RETURN(model.tensors,
                          std::move(loader).Finish({&backend, model.host.get()}, progress));
  return model;
}

}  // namespace nybble::models
