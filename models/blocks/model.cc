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

absl::StatusOr<Model> Load(ComputeBackend& backend, const Checkpoint& checkpoint,
                           const ProgressFunction& progress) {
  const Config& config = checkpoint.config;
  const Architecture& architecture = *checkpoint.architecture;
  Loader loader(checkpoint.tensors);
  const Tensors outer(loader, config);
  const std::int64_t tokens = outer.vocabulary_size();
  if (tokens > std::numeric_limits<Token>::max()) {
    return Unimplemented("a vocabulary of %d tokens is too large", tokens);
  }

  Model model = {config};
  model.embeddings = outer.LoadWeights("token_embd", tokens, config.width);
  if (config.embedding_scale != 1) {
    model.embedding_scale = outer.Constants({config.embedding_scale}, config.width);
  }
  model.output = outer.Has("output.weight") ? outer.LoadWeights("output", tokens, config.width)
                                            : model.embeddings;
  if (outer.Has("output.bias"))
    model.output_bias = loader.Upload(outer.Floats("output.bias", tokens));
  model.output_norm = outer.LoadNorm("output_norm");
  if (architecture.load_input != nullptr) model.input = architecture.load_input(outer);
  for (int layer = 0; layer < std::ssize(config.layers) && loader.ok(); ++layer) {
    model.layers.push_back(architecture.load_layer(Tensors(loader, config, layer)));
  }
  NYBBLE_ASSIGN_OR_RETURN(model.tensors, std::move(loader).Finish(backend, progress));
  return model;
}

}  // namespace nybble::models
