#include "models/blocks/loader.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "models/checkpoints/sources.h"
#include "nybble/load_model.h"

namespace nybble::models {
namespace {

std::string ShapeText(std::int64_t experts, std::int64_t rows, std::int64_t columns) {
  return (experts != 1 ? absl::StrFormat("%d x ", experts) : "") +
         absl::StrFormat("%d x %d", rows, columns);
}

}  // namespace

const WeightsInfo* Loader::Find(const std::string& name) const {
  const auto entry = tensors_.find(name);
  return entry != tensors_.end() ? &entry->second.info() : nullptr;
}

std::optional<WeightsSource> Loader::Take(const std::string& name, std::int64_t rows,
                                          std::int64_t columns, std::int64_t experts) {
  const WeightsInfo* info = Find(name);
  if (info == nullptr) {
    Fail(NotFound("the model has no tensor for GGUF's %s", Quoted(name)));
  } else if (info->experts != experts || info->outputs != rows || info->inputs != columns) {
    Fail(DataLoss(
        "tensor %s is %s, but the model's sizes make it %s", Quoted(tensors_.at(name).name()),
        ShapeText(info->experts, info->outputs, info->inputs), ShapeText(experts, rows, columns)));
  }
  if (!ok()) return std::nullopt;
  taken_.insert(name);
  return tensors_.at(name);
}

std::vector<float> Loader::TakeFloats(const std::string& name, std::int64_t rows,
                                      std::int64_t columns) {
  const std::optional<WeightsSource> source = Take(name, rows, columns);
  if (!source) return {};
  return Check(DecodeAll(*source)).value_or(std::vector<float>());
}

const Weights* Loader::Pack(Side side, const std::optional<WeightsSource>& source) {
  if (!ok() || !source) return nullptr;
  Pending& pending = pending_[static_cast<int>(side)];
  pending.sources.push_back(*source);
  return &pending.result.matrices.emplace_back();
}

const TensorView* Loader::Upload(Side side, const std::vector<float>& values, std::int64_t rows) {
  if (!ok() || values.empty()) return nullptr;
  Pending& pending = pending_[static_cast<int>(side)];
  const std::string bytes(reinterpret_cast<const char*>(values.data()),
                          values.size() * sizeof(float));
  TensorView*& view = pending.vectors[{rows, bytes}];
  if (view == nullptr) {
    view = &pending.result.vectors.emplace_back(
        TensorView{.rows = rows, .columns = std::ssize(values) / rows});
  }
  return view;
}

absl::Status Loader::Verdict() const {
  NYBBLE_RETURN_IF_ERROR(status_);
  for (const auto& [name, source] : tensors_) {
    if (taken_.contains(name)) continue;
    return Unimplemented("tensor %s has no place in the model's architecture",
                         Quoted(source.name()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::array<DeviceTensors, 2>> Loader::Finish(std::array<ComputeBackend*, 2> backends,
                                                            const ProgressFunction& progress) && {
  NYBBLE_RETURN_IF_ERROR(Verdict());
  const std::int64_t total = std::ssize(pending_[0].sources) + std::ssize(pending_[1].sources);
  std::int64_t earlier = 0;
  const auto report = [&](const LoadProgress& so_far) {
    if (progress) progress(earlier + so_far.tensors_done, total);
    return true;
  };
  for (std::size_t side = 0; side < pending_.size(); ++side) {
    Pending& pending = pending_[side];
    if (pending.sources.empty()) continue;
    NYBBLE_ASSIGN_OR_RETURN(
        const std::vector<Weights> packed,
        PackSources(*backends[side], std::move(pending.sources), {.progress = report}));
    std::ranges::copy(packed, pending.result.matrices.begin());
    earlier += std::ssize(packed);
    NYBBLE_RETURN_IF_ERROR(pending.UploadVectors(*backends[side]));
  }
  return std::array{std::move(pending_[0].result), std::move(pending_[1].result)};
}

absl::Status Loader::Pending::UploadVectors(ComputeBackend& backend) {
  std::string all;
  for (const auto& [key, view] : vectors) {
    all += key.second;
    all.resize(RoundUp(all.size(), Buffer::kAlignment));
  }
  if (all.empty()) return absl::OkStatus();
  NYBBLE_ASSIGN_OR_RETURN(result.memory, backend.Allocate(std::ssize(all)));
  std::byte* next = result.memory.data();
  for (const auto& [key, view] : vectors) {
    view->data = next;
    next += RoundUp(key.second.size(), Buffer::kAlignment);
  }
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend.CreateStream());
  NYBBLE_RETURN_IF_ERROR(stream.Run(
      nybble::Upload{.from = std::as_bytes(std::span(all)), .to = result.memory.data()}));
  return stream.Synchronize();
}

}  // namespace nybble::models
