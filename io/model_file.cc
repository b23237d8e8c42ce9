#include "nybble/model_file.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "base/text.h"
#include "io/container.h"
#include "io/gguf/gguf.h"

namespace nybble {
namespace {

absl::StatusOr<WeightsSource> ReadAsStored(const WeightsInfo& info, const StoredTensor& tensor) {
  auto reader = [info, data = tensor.data, swap = tensor.big_endian](std::int64_t first_row,
                                                                     std::span<std::byte> bytes) {
    NYBBLE_RETURN_IF_ERROR(data.Read(first_row * RowBytes(info), bytes));
    if (swap) SwapByteOrder(info.format, bytes);
    return absl::OkStatus();
  };
  return WeightsSource::FromReader(info, std::move(reader));
}

}  // namespace

struct ModelFile::State {
  Container container;  // Its metadata and its tensors' `info` have moved below.
  Metadata metadata;
  std::vector<TensorInfo> tensors;
  absl::flat_hash_map<std::string_view, std::size_t> index_of;

  absl::Status UnreadLayout() const {
    return Unimplemented("the model is quantized as %s, which Nybble does not read",
                         Quoted(container.unread_layout));
  }

  absl::Status Missing(std::string_view name) const {
    const std::string prefix = std::string(name) + ".";
    const auto part = std::ranges::find_if(
        tensors, [&](const TensorInfo& tensor) { return tensor.name.starts_with(prefix); });
    std::string similar = prefix + "weight";
    if (!index_of.contains(similar)) similar = name.substr(0, name.rfind('.'));
    const auto found = index_of.find(similar);
    if (part != tensors.end() && !container.unread_layout.empty() &&
        (found == index_of.end() || !tensors[found->second].format)) {
      return WithContext("module " + Quoted(name), UnreadLayout());
    }
    return NotFound("%s has no tensor %s%s", Printable(container.files.front()), Quoted(name),
                    found != index_of.end() ? ", but it has " + Quoted(similar) : "");
  }

  absl::StatusOr<WeightsSource> Source(std::size_t index) const {
    const TensorInfo& info = tensors[index];
    const StoredTensor& stored = container.tensors[index];
    NYBBLE_RETURN_IF_ERROR(stored.refusal);
    if (stored.transcode) return stored.transcode();
    if (info.format) return ReadAsStored(AsWeights(*info.format, info.shape), stored);
    if (!container.unread_layout.empty()) return UnreadLayout();
    if (info.type == "F8_E4M3")
      return Unimplemented("it is F8_E4M3 with no scale that Nybble knows");
    return Unimplemented("it is stored as %s, which Nybble does not read",
                         Printable(info.type, 32));
  }
};

ModelFile::ModelFile(std::shared_ptr<const State> state) : state_(std::move(state)) {}

absl::StatusOr<ModelFile> ModelFile::Open(std::string_view path) {
  if (path.empty()) return InvalidArgument("the model's path is empty");
  return CatchOutOfMemory([&]() -> absl::StatusOr<ModelFile> {
    const auto state = std::make_shared<State>();
    NYBBLE_ASSIGN_OR_RETURN(state->container, ReadModel(std::string(path)));
    state->metadata = Metadata(std::move(state->container.metadata));
    state->tensors.reserve(state->container.tensors.size());  // The index points into them.
    state->index_of.reserve(state->container.tensors.size());
    for (StoredTensor& tensor : state->container.tensors) {
      const std::string& name = state->tensors.emplace_back(std::move(tensor.info)).name;
      if (!state->index_of.emplace(name, state->tensors.size() - 1).second) {
        return DataLoss("%s: two tensors are named %s", Printable(path), Quoted(name));
      }
    }
    return ModelFile(state);
  });
}

std::string_view ModelFile::container() const { return state_->container.kind; }

std::span<const std::string> ModelFile::files() const { return state_->container.files; }

std::span<const std::string> ModelFile::companion_files() const {
  return state_->container.companions;
}

const Metadata& ModelFile::metadata() const { return state_->metadata; }

std::span<const TensorInfo> ModelFile::tensors() const { return state_->tensors; }

const TensorInfo* ModelFile::FindTensor(std::string_view name) const {
  const auto found = state_->index_of.find(name);
  return found != state_->index_of.end() ? &state_->tensors[found->second] : nullptr;
}

absl::StatusOr<WeightsSource> ModelFile::Source(std::string_view name) const {
  return CatchOutOfMemory([&]() -> absl::StatusOr<WeightsSource> {
    const auto found = state_->index_of.find(name);
    if (found == state_->index_of.end()) return state_->Missing(name);
    const absl::StatusOr<WeightsSource> source = state_->Source(found->second);
    if (!source.ok()) return WithContext("tensor " + Quoted(name), source.status());
    return source->Named(name);
  });
}

absl::StatusOr<std::vector<float>> ModelFile::ReadFloats(std::string_view name) const {
  return CatchOutOfMemory([&]() -> absl::StatusOr<std::vector<float>> {
    const TensorInfo* tensor = FindTensor(name);
    if (tensor != nullptr && CountElements(tensor->shape) == 0) return std::vector<float>();
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source, Source(name));
    std::vector<float> values(source.info().rows() * source.info().inputs);
    NYBBLE_RETURN_IF_ERROR(source.DecodeRows(0, values));
    return values;
  });
}

}  // namespace nybble
