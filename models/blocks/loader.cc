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

const Weights* Loader::Pack(const std::optional<WeightsSource>& source) {
  if (!ok() || !source) return nullptr;
  sources_.push_back(*source);
  return &result_.matrices.emplace_back();
}

const TensorView* Loader::Upload(const std::vector<float>& values, std::int64_t rows) {
  if (!ok() || values.empty()) return nullptr;
  const std::string bytes(reinterpret_cast<const char*>(values.data()),
                          values.size() * sizeof(float));
  TensorView*& view = vectors_[{rows, bytes}];
  if (view == nullptr) {
    view = &result_.vectors.emplace_back(
        TensorView{.rows = rows, .columns = std::ssize(values) / rows});
  }
  return view;
}

absl::StatusOr<DeviceTensors> Loader::Finish(ComputeBackend& backend,
                                             const ProgressFunction& progress) && {
  NYBBLE_RETURN_IF_ERROR(status_);
  for (const auto& [name, source] : tensors_) {
    if (taken_.contains(name)) continue;
    return Unimplemented("tensor %s has no place in the model's architecture",
                         Quoted(source.name()));
  }
  const auto report = [&](const LoadProgress& so_far) {
    if (progress) progress(so_far.tensors_done, so_far.tensors_total);
    return true;
  };
  NYBBLE_ASSIGN_OR_RETURN(const std::vector<Weights> packed,
                          PackSources(backend, std::move(sources_), {.progress = report}));
  std::ranges::copy(packed, result_.matrices.begin());
  NYBBLE_RETURN_IF_ERROR(UploadVectors(backend));
  return std::move(result_);
}

absl::Status Loader::UploadVectors(ComputeBackend& backend) {
  std::string all;
  for (const auto& [key, view] : vectors_) {
    all += key.second;
    all.resize(RoundUp(all.size(), Buffer::kAlignment));
  }
  NYBBLE_ASSIGN_OR_RETURN(result_.memory, backend.Allocate(std::ssize(all)));
  std::byte* next = result_.memory.data();
  for (const auto& [key, view] : vectors_) {
    view->data = next;
    next += RoundUp(key.second.size(), Buffer::kAlignment);
  }
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend.CreateStream());
  NYBBLE_RETURN_IF_ERROR(stream.Run(
      nybble::Upload{.from = std::as_bytes(std::span(all)), .to = result_.memory.data()}));
  return stream.Synchronize();
}

}  // namespace nybble::models
