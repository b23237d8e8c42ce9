#include "models/checkpoints/checkpoint.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "models/architectures/architecture.h"
#include "models/checkpoints/folder.h"
#include "models/checkpoints/sources.h"

namespace nybble::models {
namespace {

absl::StatusOr<Checkpoint> ReadGgufFile(const ModelFile& file) {
  NYBBLE_ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadGgufOutline(file.metadata()));
  for (const TensorInfo& tensor : file.tensors()) {
    NYBBLE_ASSIGN_OR_RETURN(WeightsSource source, file.Source(tensor.name));
    // A bias may well be zero.
    if (tensor.name.ends_with(".weight")) NYBBLE_RETURN_IF_ERROR(CheckWritten(source));
    checkpoint.tensors.emplace(tensor.name, std::move(source));
  }
  return checkpoint;
}

// Folders and early GGUF files have a tensor for each expert, such as blk.0.ffn_up.3.weight.
absl::Status StackSeparateExperts(Checkpoint& checkpoint) {
  TensorMap& tensors = checkpoint.tensors;
  for (std::size_t layer = 0; layer < checkpoint.config.layers.size(); ++layer) {
    for (const char* matrix : {"ffn_gate", "ffn_up", "ffn_down"}) {
      const std::string stem = absl::StrFormat("blk.%d.%s", layer, matrix);
      if (tensors.contains(stem + "_exps.weight")) continue;
      std::vector<WeightsSource> experts;
      while (auto next = tensors.extract(absl::StrFormat("%s.%d.weight", stem, experts.size()))) {
        experts.push_back(std::move(next.mapped()));
      }
      if (experts.empty()) continue;
      NYBBLE_ASSIGN_OR_RETURN(WeightsSource stack, StackExperts(std::move(experts)));
      tensors.emplace(stem + "_exps.weight", std::move(stack));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::int64_t Checkpoint::bytes() const {
  std::int64_t sum = 0;
  for (const auto& [name, source] : tensors) sum += source.info().rows() * RowBytes(source.info());
  return sum;
}

absl::StatusOr<Checkpoint> ReadGgufOutline(const Metadata& metadata) {
  NYBBLE_ASSIGN_OR_RETURN(const std::string_view name, metadata.Text("general.architecture"));
  NYBBLE_ASSIGN_OR_RETURN(const Architecture* architecture, FindArchitecture(name));
  Keys keys(metadata, std::string(name) + ".");
  Checkpoint checkpoint = {architecture, architecture->read_gguf(keys)};
  keys.RefuseOthers();
  NYBBLE_RETURN_IF_ERROR(keys.status());
  return checkpoint;
}

absl::StatusOr<Checkpoint> ReadCheckpoint(const ModelFile& file) {
  NYBBLE_ASSIGN_OR_RETURN(Checkpoint checkpoint,
                          file.container() == "GGUF" ? ReadGgufFile(file) : ReadFolder(file));
  if (const auto arrange = checkpoint.architecture->arrange) {
    NYBBLE_RETURN_IF_ERROR(arrange(checkpoint.config, checkpoint.tensors));
  }
  NYBBLE_RETURN_IF_ERROR(StackSeparateExperts(checkpoint));
  return checkpoint;
}

}  // namespace nybble::models
