// What later architectures keep of Llama's.

#ifndef NYBBLE_MODELS_ARCHITECTURES_LLAMA_H_
#define NYBBLE_MODELS_ARCHITECTURES_LLAMA_H_

#include "models/architectures/architecture.h"
#include "models/blocks/attention.h"

namespace nybble::models {

// x gains attention(norm(x)), and then mlp(norm(x)) or experts(norm(x)).
Layer PreNormLayer(const Tensors& tensors, AttentionFeatures features);
inline Layer LlamaLayer(const Tensors& tensors) { return PreNormLayer(tensors, {}); }

Config ReadLlamaGguf(Keys& keys);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_LLAMA_H_
