#ifndef NYBBLE_MODELS_ARCHITECTURES_GEMMA4_KEYS_H_
#define NYBBLE_MODELS_ARCHITECTURES_GEMMA4_KEYS_H_

#include "models/checkpoints/config.h"
#include "models/keys.h"

namespace nybble::models {

// Gemma 4's local and global layers have heads of their own sizes and numbers, and its last layers
// may read the caches of earlier ones.
Config ReadGemma4Gguf(Keys& keys);
Config ReadGemma4Json(Keys& keys);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_GEMMA4_KEYS_H_
