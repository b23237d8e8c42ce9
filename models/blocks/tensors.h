#ifndef NYBBLE_MODELS_BLOCKS_TENSORS_H_
#define NYBBLE_MODELS_BLOCKS_TENSORS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "models/blocks/loader.h"
#include "models/checkpoints/config.h"
#include "nybble/operations.h"

namespace nybble::models {

struct Norm {
  const TensorView* weight = nullptr;
  float epsilon = 0;

  Normalization get() const { return {*weight, epsilon}; }
};

// LoRA: some of a matrix's outputs gain x A^T B^T.
struct Adapter {
  const Weights* a = nullptr;
  const Weights* b = nullptr;
  std::int64_t first_output = 0;
};

struct Matrix {
  const Weights* weights = nullptr;
  const TensorView* bias = nullptr;  // If it has one.
  std::vector<Adapter> adapters = {};

  std::int64_t outputs() const { return weights->info().outputs; }
  bool is_plain() const { return bias == nullptr && adapters.empty(); }
};

inline std::optional<TensorView> IfAny(const TensorView* view) {
  return view != nullptr ? std::optional(*view) : std::nullopt;
}

// The tensors of one layer, or those of none, as blocks ask for them. Names are GGUF's, without the
// layer's "blk.N.". Failures go to the loader.
class Tensors {
 public:
  Tensors(Loader& loader, const Config& config, Side side)
      : loader_(&loader), config_(&config), side_(side), experts_side_(side) {}
  Tensors(Loader& loader, const Config& config, int layer, Side side, Side experts_side)
      : loader_(&loader),
        config_(&config),
        index_(layer),
        side_(side),
        experts_side_(experts_side) {}

  // The same tensors, to be loaded where the layer's experts go.
  Tensors OfExperts() const { return {*loader_, *config_, *index_, experts_side_, experts_side_}; }
  Side side() const { return side_; }
  Loader& loader() const { return *loader_; }
  const Config& config() const { return *config_; }
  int index() const { return *index_; }
  const LayerConfig& layer() const { return config_->layers[*index_]; }
  // Zero if the model has no embeddings.
  std::int64_t vocabulary_size() const;

  std::string WholeName(const std::string& name) const;
  bool Has(const std::string& name) const { return loader_->Find(WholeName(name)) != nullptr; }
  std::vector<float> Floats(const std::string& name, std::int64_t count,
                            std::int64_t rows = 1) const {
    return loader_->TakeFloats(WholeName(name), rows, count);
  }
  const Weights* Pack(const std::optional<WeightsSource>& source) const {
    return loader_->Pack(side_, source);
  }
  const TensorView* Upload(const std::vector<float>& values, std::int64_t rows = 1) const {
    return loader_->Upload(side_, values, rows);
  }
  // `count` copies of each value in turn. Only a size that some tensor was found to have is safe.
  const TensorView* Constants(const std::vector<float>& values, std::int64_t count) const;

  // The names below lack their ".weight".
  const Weights* LoadWeights(const std::string& name, std::int64_t rows, std::int64_t columns,
                             std::int64_t experts = 1) const;
  // With its bias and its adapter, if it has them.
  Matrix LoadMatrix(const std::string& name, std::int64_t rows, std::int64_t columns) const;
  // Matrices of one input, each with its number of rows. Neighbours of one format are joined, which
  // saves a GPU a launch for each.
  std::vector<Matrix> LoadSideBySide(
      const std::vector<std::pair<std::string, std::int64_t>>& matrices,
      std::int64_t columns) const;
  // Of the model's width.
  Norm LoadNorm(const std::string& name) const;
  // For weights that a block has changed.
  Norm NormOf(const std::vector<float>& weight, float factor = 1) const;

 private:
  Loader* loader_;
  const Config* config_;
  std::optional<int> index_;
  Side side_;
  Side experts_side_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_TENSORS_H_
