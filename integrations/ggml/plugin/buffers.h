// The device's memory, as two of ggml's buffer types.
//
// ggml asks one type for both weights and results. Results must be host memory, or its scheduler
// would copy each of them. Weights must not be, or ggml would take packed bytes for its own. So the
// device's type is host memory, and hands each request for a list of tensors, which is how weights
// are allocated, to a second type that is not.

#ifndef NYBBLE_INTEGRATIONS_GGML_PLUGIN_BUFFERS_H_
#define NYBBLE_INTEGRATIONS_GGML_PLUGIN_BUFFERS_H_

#include "integrations/ggml/plugin/ggml_api.h"
#include "integrations/ggml/stored_tensor.h"
#include "nybble/compute_backend.h"

namespace nybble::ggml {

struct BufferTypes {
  // It borrows both, and must outlive every buffer.
  BufferTypes(ComputeBackend& backend, ggml_backend_device& device);
  BufferTypes(const BufferTypes&) = delete;
  BufferTypes& operator=(const BufferTypes&) = delete;

  ComputeBackend& backend;
  ggml_backend_buffer_type plain;
  ggml_backend_buffer_type packed;
};

// What holds a tensor, or the one that it views. Null if its memory is always as ggml lays it out.
StoredTensor* StorageOf(const ggml_tensor& tensor);

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_PLUGIN_BUFFERS_H_
