#include "models/architectures/architecture.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "base/text.h"

namespace nybble::models {
namespace {

constexpr std::array kArchitectures = {&kGemma3, &kGemma4, &kGptOss,   &kLlama,  &kMistral3, &kPhi3,
                                       &kQwen2,  &kQwen3,  &kQwen3Moe, &kQwen35, &kQwen35Moe};

void AppendName(std::string_view name, std::string& list) {
  list.append(list.empty() ? "" : ", ").append(name);
}

}  // namespace

absl::StatusOr<const Architecture*> FindArchitecture(std::string_view name) {
  const auto* found = std::ranges::find(kArchitectures, name, &Architecture::name);
  if (found != kArchitectures.end()) return *found;
  return Unimplemented("the architecture %s is not one of %s", Quoted(name), ArchitectureNames());
}

absl::StatusOr<const Architecture*> FindModelType(std::string_view model_type) {
  std::string known;
  for (const Architecture* architecture : kArchitectures) {
    for (const std::string_view each : architecture->model_types) {
      if (each == model_type) return architecture;
      AppendName(each, known);
    }
  }
  return Unimplemented("the model_type %s is not one of %s", Quoted(model_type), known);
}

std::string ArchitectureNames() {
  std::string names;
  for (const Architecture* architecture : kArchitectures) AppendName(architecture->name, names);
  return names;
}

}  // namespace nybble::models
