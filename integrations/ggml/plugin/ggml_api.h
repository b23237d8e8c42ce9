// ggml's own headers, from the source tree that the build names, and how its types become ours.

#ifndef NYBBLE_INTEGRATIONS_GGML_PLUGIN_GGML_API_H_
#define NYBBLE_INTEGRATIONS_GGML_PLUGIN_GGML_API_H_

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <algorithm>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "integrations/ggml/tensor.h"

static_assert(GGML_BACKEND_API_VERSION == 3,
              "this llama.cpp has another backend interface than the plug-in is written for: "
              "docs/llama-cpp.md lists the versions that were tried");

namespace nybble::ggml {

// Empty if Nybble does not read its type.
inline std::optional<Tensor> Describe(const ggml_tensor& tensor) {
  const std::optional<Format> format =
      FormatOf(tensor.type, {.values = static_cast<int>(ggml_blck_size(tensor.type)),
                             .bytes = static_cast<int>(ggml_type_size(tensor.type))});
  if (!format) return std::nullopt;
  Tensor described = {.data = static_cast<std::byte*>(tensor.data), .format = *format};
  std::ranges::copy(tensor.ne, described.counts.begin());
  std::ranges::copy(tensor.nb, described.strides.begin());
  return described;
}

// The tensor that owns the memory. ggml makes no views of views.
inline const ggml_tensor* OwnerOf(const ggml_tensor* tensor) {
  return tensor->view_src != nullptr ? tensor->view_src : tensor;
}

// Hands a failure to the application's log, and returns whether there was none.
inline bool Report(const absl::Status& status) {
  if (!status.ok()) GGML_LOG_ERROR("Nybble: %s\n", std::string(status.message()).c_str());
  return status.ok();
}

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_PLUGIN_GGML_API_H_
