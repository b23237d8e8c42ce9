// Which of ggml's operations the device takes.

#ifndef NYBBLE_INTEGRATIONS_GGML_PLUGIN_SUPPORT_H_
#define NYBBLE_INTEGRATIONS_GGML_PLUGIN_SUPPORT_H_

#include <optional>

#include "integrations/ggml/plugin/buffers.h"
#include "integrations/ggml/plugin/ggml_api.h"
#include "nybble/activation.h"

namespace nybble::ggml {

inline bool IsProduct(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID;
}

// The activation of a GLU whose gate and values are two products with the same x.
std::optional<Activation> GateBetweenProducts(const ggml_tensor& node);

// ggml asks before or after the tensors have memory.
bool Supports(const BufferTypes& types, const ggml_tensor& node);

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_PLUGIN_SUPPORT_H_
