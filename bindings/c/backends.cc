// Choosing a backend, its memory and its host calls.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "bindings/c/boundary.h"
#include "nybble/registry.h"

struct NybbleDeviceList {
  struct Entry {
    nybble::DeviceDescription device;
    std::optional<std::string> unavailable;
  };
  std::vector<Entry> entries;
};
struct NybbleBuffer {
  nybble::Buffer value;
};

namespace nybble::c_api {
namespace {

absl::Status Describe(const DeviceDescription& device, const char* unavailable,
                      NybbleDeviceInfo* info) {
  return Write({.struct_size = sizeof(*info),
                .backend = device.backend.c_str(),
                .index = device.index,
                .name = device.name.c_str(),
                .memory_bytes = device.memory_bytes,
                .unavailable = unavailable},
               info);
}

template <typename Float>
absl::StatusOr<std::span<Float>> Matrix(Float* data, std::int64_t rows, std::int64_t columns,
                                        std::string_view name) {
  const std::optional<std::int64_t> count = CheckedProduct({rows, columns});
  if (rows < 0 || columns < 0 || !count) {
    return InvalidArgument("%s cannot be %d x %d", name, rows, columns);
  }
  return SpanOf(data, *count, name);
}

absl::Status CopyOut(const absl::StatusOr<std::vector<float>>& result, std::span<float> to) {
  if (!result.ok()) return result.status();
  if (result->size() != to.size()) {
    return Internal("the backend gave %d values in place of %d", result->size(), to.size());
  }
  std::ranges::copy(*result, to.begin());
  return absl::OkStatus();
}

}  // namespace

extern "C" {

NYBBLE_API NybbleStatus* nybble_device_list_create(NybbleDeviceList** list) {
  return Call({NYBBLE_REQUIRED(list)}, [&] {
    std::vector<NybbleDeviceList::Entry> entries;
    for (const BackendInfo& backend : ListBackends()) {
      for (const DeviceDescription& device : backend.devices) entries.push_back({device, {}});
      if (backend.devices.empty()) {
        entries.push_back({{.backend = backend.name}, std::string(backend.status.message())});
      }
    }
    *list = new NybbleDeviceList{std::move(entries)};
    return absl::OkStatus();
  });
}

NYBBLE_API size_t nybble_device_list_size(const NybbleDeviceList* list) {
  return list != nullptr ? list->entries.size() : 0;
}

NYBBLE_API NybbleStatus* nybble_device_list_get(const NybbleDeviceList* list, size_t index,
                                                NybbleDeviceInfo* info) {
  return Call({NYBBLE_REQUIRED(list), NYBBLE_REQUIRED(info)}, [&] {
    if (index >= list->entries.size()) {
      return InvalidArgument("there is no entry %d among %d", index, list->entries.size());
    }
    const auto& [device, unavailable] = list->entries[index];
    return Describe(device, unavailable ? unavailable->c_str() : nullptr, info);
  });
}

NYBBLE_API void nybble_device_list_destroy(NybbleDeviceList* list) { delete list; }

NYBBLE_API NybbleStatus* nybble_backend_create(const char* name,
                                               const NybbleBackendOptions* options,
                                               NybbleBackend** backend) {
  return Call({NYBBLE_REQUIRED(name), NYBBLE_REQUIRED(backend)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const NybbleBackendOptions given, Read(options));
    Narrower narrower;
    const BackendOptions chosen = {.threads = narrower.To<int>(given.threads, "threads")};
    NYBBLE_RETURN_IF_ERROR(narrower.status());
    return NewHandle(CreateBackend(name, chosen), backend);
  });
}

NYBBLE_API NybbleStatus* nybble_backend_describe(const NybbleBackend* backend,
                                                 NybbleDeviceInfo* info) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(info)},
              [&] { return Describe(backend->value->Describe(), nullptr, info); });
}

NYBBLE_API NybbleStatus* nybble_backend_synchronize(NybbleBackend* backend) {
  return Call({NYBBLE_REQUIRED(backend)}, [&] { return backend->value->Synchronize(); });
}

NYBBLE_API void nybble_backend_destroy(NybbleBackend* backend) { delete backend; }

NYBBLE_API NybbleStatus* nybble_buffer_create(NybbleBackend* backend, size_t size,
                                              NybbleMemoryKind kind, NybbleBuffer** buffer) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(buffer)}, [&] {
    Narrower narrower;
    const auto memory_kind = narrower.To<MemoryKind>(kind, "kind");
    NYBBLE_RETURN_IF_ERROR(narrower.status());
    return NewHandle(backend->value->Allocate(static_cast<std::int64_t>(size), memory_kind),
                     buffer);
  });
}

NYBBLE_API void* nybble_buffer_data(const NybbleBuffer* buffer) {
  return buffer != nullptr ? buffer->value.data() : nullptr;
}

NYBBLE_API void nybble_buffer_destroy(NybbleBuffer* buffer) { delete buffer; }

NYBBLE_API NybbleStatus* nybble_load_weights(NybbleBackend* backend, const char* name,
                                             const float* values, size_t count) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(name)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto floats, SpanOf(values, count, "values"));
    return backend->value->LoadWeights(name, floats).status();
  });
}

NYBBLE_API NybbleStatus* nybble_load_quantized_weights(NybbleBackend* backend, const char* name,
                                                       const void* bytes, size_t size,
                                                       NybbleFormat format) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(name)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto blocks,
                            SpanOf(static_cast<const std::byte*>(bytes), size, "bytes"));
    Narrower narrower;
    const auto block_format = narrower.To<Format>(format, "format");
    NYBBLE_RETURN_IF_ERROR(narrower.status());
    return backend->value->LoadQuantizedWeights(name, blocks, block_format).status();
  });
}

NYBBLE_API int nybble_has_weights(const NybbleBackend* backend, const char* name) {
  return backend != nullptr && name != nullptr && backend->value->HasWeights(name);
}

NYBBLE_API size_t nybble_cached_weight_count(const NybbleBackend* backend) {
  return backend != nullptr ? backend->value->CachedWeightCount() : 0;
}

NYBBLE_API NybbleStatus* nybble_remove_weights(NybbleBackend* backend, const char* name) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(name)},
              [&] { return backend->value->RemoveWeights(name); });
}

NYBBLE_API void nybble_clear_weights(NybbleBackend* backend) {
  if (backend != nullptr) backend->value->ClearWeights();
}

NYBBLE_API NybbleStatus* nybble_matmul(NybbleBackend* backend, const float* a, const float* b,
                                       int64_t m, int64_t k, int64_t n, float* c) {
  return Call({NYBBLE_REQUIRED(backend)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto left, Matrix(a, m, k, "a"));
    NYBBLE_ASSIGN_OR_RETURN(const auto right, Matrix(b, k, n, "b"));
    NYBBLE_ASSIGN_OR_RETURN(const auto output, Matrix(c, m, n, "c"));
    return CopyOut(backend->value->Matmul(left, right, m, k, n), output);
  });
}

NYBBLE_API NybbleStatus* nybble_matmul_cached(NybbleBackend* backend, const char* name,
                                              const float* x, int64_t m, int64_t k, int64_t n,
                                              float* y) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(name)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto input, Matrix(x, m, k, "x"));
    NYBBLE_ASSIGN_OR_RETURN(const auto output, Matrix(y, m, n, "y"));
    return CopyOut(backend->value->MatmulCached(name, input, m, k, n), output);
  });
}

NYBBLE_API NybbleStatus* nybble_q4k_gemv_cached(NybbleBackend* backend, const char* name,
                                                const float* x, int64_t n, int64_t k, float* y) {
  return Call({NYBBLE_REQUIRED(backend), NYBBLE_REQUIRED(name)}, [&] {
    NYBBLE_ASSIGN_OR_RETURN(const auto input, Matrix(x, 1, k, "x"));
    NYBBLE_ASSIGN_OR_RETURN(const auto output, Matrix(y, 1, n, "y"));
    return CopyOut(backend->value->Q4KGemvCached(name, input, n, k), output);
  });
}

}  // extern "C"
}  // namespace nybble::c_api
