// Models, and weights on the host and on the device.

#include <vector>

#include "bindings/c/boundary.h"
#include "nybble/load_model.h"
#include "nybble/model_file.h"

struct NybbleModel {
  nybble::ModelFile value;
};
struct NybbleSource {
  nybble::WeightsSource value;
};

namespace nybble::c_api {
namespace {

absl::StatusOr<WeightsInfo> ReadInfo(const NybbleWeightsInfo* theirs) {
  NYBBLE_ASSIGN_OR_RETURN(const NybbleWeightsInfo given, Read(theirs));
  Narrower narrower;
  WeightsInfo info = {.format = narrower.To<Format>(given.format, "format"),
                      .outputs = given.outputs,
                      .inputs = given.inputs,
                      .experts = given.experts != 0 ? given.experts : 1,
                      .reordered_columns = given.reordered_columns};
  if (IsGrouped(info.format) || given.group_size != 0) {
    info.grouping = {.size = given.group_size,
                     .scale_type = narrower.To<DType>(given.scale_type, "scale_type"),
                     .zeros = narrower.To<Zeros>(given.zeros, "zeros")};
  }
  NYBBLE_RETURN_IF_ERROR(narrower.status());
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo(info));
  return info;
}

absl::Status WriteInfo(const WeightsInfo& info, NybbleWeightsInfo* theirs) {
  const Grouping& grouping = info.grouping;
  return Write(
      {.struct_size = sizeof(*theirs),
       .format = static_cast<NybbleFormat>(info.format),
       .outputs = info.outputs,
       .inputs = info.inputs,
       .experts = info.experts,
       .group_size = grouping.size,
       .scale_type = grouping.size != 0 ? static_cast<NybbleDType>(grouping.scale_type) : 0,
       .zeros = static_cast<NybbleZeros>(grouping.zeros),
       .reordered_columns = info.reordered_columns},
      theirs);
}

NybbleTensorInfo Describe(const TensorInfo& tensor) {
  return {.struct_size = sizeof(NybbleTensorInfo),
          .name = tensor.name.c_str(),
          .type = tensor.type.c_str(),
          .format = tensor.format ? static_cast<NybbleFormat>(*tensor.format)
                                  : NybbleFormat{NYBBLE_FORMAT_UNKNOWN},
          .rank = tensor.shape.size(),
          .shape = tensor.shape.data(),
          .bytes = tensor.bytes};
}

absl::StatusOr<LoadOptions> ReadLoadOptions(const NybbleLoadOptions* theirs) {
  NYBBLE_ASSIGN_OR_RETURN(const NybbleLoadOptions given, Read(theirs));
  Narrower narrower;
  LoadOptions options = {.name_prefix = given.name_prefix != nullptr ? given.name_prefix : "",
                         .threads = narrower.To<int>(given.threads, "threads")};
  NYBBLE_RETURN_IF_ERROR(narrower.status());
  if (given.filter != nullptr) {
    options.filter = [given](const TensorInfo& tensor) {
      const NybbleTensorInfo info = Describe(tensor);
      return given.filter(given.context, &info) != 0;
    };
  }
  if (given.progress != nullptr) {
    options.progress = [given](const LoadProgress& progress) {
      return given.progress(given.context, progress.bytes_done, progress.bytes_total) != 0;
    };
  }
  return options;
}

}  // namespace

extern "C" {

NYBBLE_API NybbleStatus* nybble_model_open(const char* path, NybbleModel** model) {
  return Call({NYBBLE_REQUIRED(path), NYBBLE_REQUIRED(model)},
              [&] { return NewHandle(ModelFile::Open(path), model); });
}

NYBBLE_API size_t nybble_model_tensor_count(const NybbleModel* model) {
  return model != nullptr ? model->value.tensors().size() : 0;
}

NYBBLE_API NybbleStatus* nybble_model_tensor(const NybbleModel* model, size_t index,
                                             NybbleTensorInfo* info) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(info)}, [&] {
    const std::span<const TensorInfo> tensors = model->value.tensors();
    if (index < tensors.size()) return Write(Describe(tensors[index]), info);
    return InvalidArgument("there is no tensor %d among %d", index, tensors.size());
  });
}

NYBBLE_API NybbleStatus* nybble_model_integer(const NybbleModel* model, const char* key,
                                              int64_t* value) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(key), NYBBLE_REQUIRED(value)},
              [&] { return Store(model->value.metadata().Integer(key), value); });
}

NYBBLE_API NybbleStatus* nybble_model_real(const NybbleModel* model, const char* key,
                                           double* value) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(key), NYBBLE_REQUIRED(value)},
              [&] { return Store(model->value.metadata().Real(key), value); });
}

NYBBLE_API NybbleStatus* nybble_model_text(const NybbleModel* model, const char* key,
                                           const char** text, size_t* length) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(key), NYBBLE_REQUIRED(text)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const std::string_view found, model->value.metadata().Text(key));
    *text = found.data();  // It views a whole std::string.
    if (length != nullptr) *length = found.size();
    return absl::OkStatus();
  });
}

NYBBLE_API void nybble_model_destroy(NybbleModel* model) { delete model; }

NYBBLE_API NybbleStatus* nybble_load_model(NybbleBackend* backend, const NybbleModel* model,
                                           const NybbleLoadOptions* options) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(model)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const LoadOptions chosen, ReadLoadOptions(options));
    return LoadModel(*backend->value, model->value, chosen).status();
  });
}

NYBBLE_API NybbleStatus* nybble_source_from_model(const NybbleModel* model, const char* tensor,
                                                  NybbleSource** source) {
  return Call({NYBBLE_REQUIRED(model), NYBBLE_REQUIRED(tensor), NYBBLE_REQUIRED(source)},
              [&] { return NewHandle(model->value.Source(tensor), source); });
}

NYBBLE_API NybbleStatus* nybble_source_borrow(const NybbleWeightsInfo* info, const void* bytes,
                                              size_t size, const int32_t* input_order,
                                              NybbleSource** source) {
  return Call({NYBBLE_REQUIRED(info), NYBBLE_REQUIRED(source)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const WeightsInfo shape, ReadInfo(info));
    NYBBLE_ASSIGN_OR_RETURN(const auto rows,
                            SpanOf(static_cast<const std::byte*>(bytes), size, "bytes"));
    NYBBLE_ASSIGN_OR_RETURN(const auto order,
                            SpanOf(input_order, shape.reordered_columns, "input_order"));
    if (input_order != nullptr && order.empty()) {
      return InvalidArgument("there is an input_order, but reordered_columns is 0");
    }
    return NewHandle(WeightsSource::Borrow(shape, rows, {order.begin(), order.end()}), source);
  });
}

NYBBLE_API NybbleStatus* nybble_source_info(const NybbleSource* source, NybbleWeightsInfo* info) {
  return Call({NYBBLE_REQUIRED(source), NYBBLE_REQUIRED(info)},
              [&] { return WriteInfo(source->value.info(), info); });
}

NYBBLE_API NybbleStatus* nybble_source_decode(const NybbleSource* source, int64_t first_row,
                                              float* values, size_t count) {
  return Call({NYBBLE_REQUIRED(source)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto floats, SpanOf(values, count, "values"));
    return source->value.DecodeRows(first_row, floats);
  });
}

NYBBLE_API void nybble_source_destroy(NybbleSource* source) { delete source; }

NYBBLE_API NybbleStatus* nybble_weights_pack(NybbleBackend* backend, const NybbleSource* source,
                                             NybbleWeights** weights) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(source), NYBBLE_REQUIRED(weights)},
              [&] { return NewHandle(backend->value->Pack(source->value), weights); });
}

NYBBLE_API NybbleStatus* nybble_weights_find(const NybbleBackend* backend, const char* name,
                                             NybbleWeights** weights) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(name), NYBBLE_REQUIRED(weights)},
              [&] { return NewHandle(backend->value->FindWeights(name), weights); });
}

NYBBLE_API NybbleStatus* nybble_weights_expert(const NybbleWeights* stack, int64_t index,
                                               NybbleWeights** weights) {
  return Call({NYBBLE_REQUIRED(stack), NYBBLE_REQUIRED(weights)},
              [&] { return NewHandle(stack->value.Expert(index), weights); });
}

NYBBLE_API NybbleStatus* nybble_weights_as_constant(const NybbleWeights* borrowed,
                                                    NybbleWeights** weights) {
  return Call({NYBBLE_REQUIRED(borrowed), NYBBLE_REQUIRED(weights)}, [&] {
    return NewHandle(absl::StatusOr<Weights>(borrowed->value.AsConstant()), weights);
  });
}

NYBBLE_API NybbleStatus* nybble_weights_info(const NybbleWeights* weights,
                                             NybbleWeightsInfo* info) {
  return Call({NYBBLE_REQUIRED(weights), NYBBLE_REQUIRED(info)},
              [&] { return WriteInfo(weights->value.info(), info); });
}

NYBBLE_API void nybble_weights_destroy(NybbleWeights* weights) { delete weights; }

NYBBLE_API NybbleStatus* nybble_packed_bytes(const NybbleBackend* backend,
                                             const NybbleWeightsInfo* info, size_t* size) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(info), NYBBLE_REQUIRED(size)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const WeightsInfo shape, ReadInfo(info));
    NYBBLE_ASSIGN_OR_RETURN(const PackedLayout layout, backend->value->PackedLayoutOf(shape));
    *size = layout.total_bytes;
    return absl::OkStatus();
  });
}

NYBBLE_API NybbleStatus* nybble_pack_into(NybbleBackend* backend, const NybbleSource* source,
                                          void* packed, size_t size) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(source)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto memory,
                            SpanOf(static_cast<std::byte*>(packed), size, "packed"));
    return backend->value->PackInto(source->value, memory);
  });
}

NYBBLE_API NybbleStatus* nybble_weights_borrow(NybbleBackend* backend,
                                               const NybbleWeightsInfo* info, const void* packed,
                                               size_t size, NybbleWeights** weights) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(info), NYBBLE_REQUIRED(weights)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const WeightsInfo shape, ReadInfo(info));
    NYBBLE_ASSIGN_OR_RETURN(const auto memory,
                            SpanOf(static_cast<const std::byte*>(packed), size, "packed"));
    return NewHandle(backend->value->BorrowPacked(shape, memory), weights);
  });
}

}  // extern "C"
}  // namespace nybble::c_api
