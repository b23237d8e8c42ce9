#include "integrations/ggml/plugin/support.h"

#include "integrations/ggml/products.h"

namespace nybble::ggml {
namespace {

// Leaving ggml's part of a graph and coming back costs more than a smaller tensor gains on one
// token. On 16 cores, a model with matrices of up to 3 million values generated 14% slower. This
// also leaves out routers, and the vectors that llama.cpp files under products but uses otherwise.
constexpr std::int64_t kLeastValues = 1 << 22;

// Whether a product's first operand is in this device's memory, or may yet be put there.
bool AreOwnWeights(const BufferTypes& types, const ggml_tensor& weights) {
  const ggml_tensor& owner = *OwnerOf(&weights);
  if (owner.op != GGML_OP_NONE || (owner.flags & GGML_TENSOR_FLAG_INPUT) != 0) return false;
  if (owner.buffer == nullptr || owner.buffer->buft == &types.packed) return true;
  // llama.cpp offers each weight of a model in an empty buffer, before it decides where to load it.
  return owner.buffer->buft == &types.plain && owner.buffer->size == 0 &&
         ggml_nelements(&owner) >= kLeastValues;
}

bool SupportsProduct(const BufferTypes& types, const ggml_tensor& node) {
  if (!AreOwnWeights(types, *node.src[0])) return false;
  const std::optional<Tensor> weights = Describe(*node.src[0]);
  const std::optional<Tensor> x = Describe(*node.src[1]);
  // A hint names a faster way than a product.
  const bool has_hint = ggml_get_op_params_i32(&node, 1) != GGML_HINT_NONE;
  return weights && x && !has_hint && node.src[0]->nb[0] == ggml_type_size(node.src[0]->type) &&
         types.backend.Supports(weights->AsWeights()).ok() && CanBeInput(*x) &&
         node.type == GGML_TYPE_F32 && ggml_is_contiguous(&node);
}

}  // namespace

std::optional<Activation> GateBetweenProducts(const ggml_tensor& node) {
  const ggml_tensor* gate = node.src[0];
  const ggml_tensor* up = node.src[1];
  if (node.op != GGML_OP_GLU || up == nullptr || !IsProduct(*gate) || up->op != gate->op ||
      up->src[1] != gate->src[1] || up->src[2] != gate->src[2] ||
      !ggml_are_same_shape(up->src[0], gate->src[0])) {
    return std::nullopt;
  }
  switch (ggml_get_glu_op(&node)) {
    case GGML_GLU_OP_REGLU:
      return Activation::kRelu;
    case GGML_GLU_OP_SWIGLU:
      return Activation::kSilu;
    case GGML_GLU_OP_GEGLU:
      return Activation::kGeluTanh;
    case GGML_GLU_OP_GEGLU_ERF:
      return Activation::kGelu;
    default:
      return std::nullopt;
  }
}

bool Supports(const BufferTypes& types, const ggml_tensor& node) {
  if (ggml_op_is_empty(node.op)) return true;
  if (IsProduct(node)) return SupportsProduct(types, node);
  // Taking it keeps a whole feed-forward block on this device.
  return GateBetweenProducts(node) && SupportsProduct(types, *node.src[0]) &&
         SupportsProduct(types, *node.src[1]);
}

}  // namespace nybble::ggml
