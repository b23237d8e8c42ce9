#include "models/blocks/tensors.h"

#include "absl/strings/str_format.h"
#include "models/checkpoints/sources.h"

namespace nybble::models {

std::int64_t Tensors::vocabulary_size() const {
  const WeightsInfo* embeddings = loader_->Find("token_embd.weight");
  return embeddings != nullptr ? embeddings->outputs : 0;
}

std::string Tensors::WholeName(const std::string& name) const {
  return index_ ? absl::StrFormat("blk.%d.%s", *index_, name) : name;
}

const TensorView* Tensors::Constants(const std::vector<float>& values, std::int64_t count) const {
  if (!loader_->ok()) return nullptr;
  std::vector<float> all;
  for (const float value : values) all.insert(all.end(), count, value);
  return Upload(all);
}

const Weights* Tensors::LoadWeights(const std::string& name, std::int64_t rows,
                                    std::int64_t columns, std::int64_t experts) const {
  return Pack(loader_->Take(WholeName(name + ".weight"), rows, columns, experts));
}

Matrix Tensors::LoadMatrix(const std::string& name, std::int64_t rows, std::int64_t columns) const {
  std::vector<Matrix> one = LoadSideBySide({{name, rows}}, columns);
  return one.empty() ? Matrix() : std::move(one.front());
}

std::vector<Matrix> Tensors::LoadSideBySide(
    const std::vector<std::pair<std::string, std::int64_t>>& matrices, std::int64_t columns) const {
  struct Joined {
    std::optional<WeightsSource> weights;
    std::vector<float> bias = {};
    std::vector<Adapter> adapters = {};
  };
  std::vector<Joined> parts;
  for (const auto& [name, rows] : matrices) {
    const std::string whole = WholeName(name + ".weight");
    const std::optional<WeightsSource> weights = loader_->Take(whole, rows, columns);
    const std::vector<float> bias =
        Has(name + ".bias") ? Floats(name + ".bias", rows) : std::vector<float>();
    if (!loader_->ok()) return {};
    std::int64_t first_output = 0;
    if (parts.empty() || !CanJoinRows(*parts.back().weights, *weights) ||
        parts.back().bias.empty() != bias.empty()) {
      parts.push_back({weights});
    } else {
      first_output = parts.back().weights->info().outputs;
      parts.back().weights = loader_->Check(JoinRows(*parts.back().weights, *weights));
    }
    parts.back().bias.insert(parts.back().bias.end(), bias.begin(), bias.end());
    if (const WeightsInfo* a = loader_->Find(whole + ".lora_a")) {
      parts.back().adapters.push_back({Pack(loader_->Take(whole + ".lora_a", a->outputs, columns)),
                                       Pack(loader_->Take(whole + ".lora_b", rows, a->outputs)),
                                       first_output});
    }
  }
  std::vector<Matrix> loaded;
  loaded.reserve(parts.size());
  for (const Joined& part : parts) {
    loaded.push_back({Pack(part.weights), Upload(part.bias), part.adapters});
  }
  return loaded;
}

Norm Tensors::LoadNorm(const std::string& name) const {
  return NormOf(Floats(name + ".weight", config_->width));
}

Norm Tensors::NormOf(const std::vector<float>& weight, float factor) const {
  std::vector<float> scaled = weight;
  for (float& value : scaled) value *= factor;
  return {Upload(scaled), config_->epsilon};
}

}  // namespace nybble::models
