#ifndef NYBBLE_MODELS_TEXT_TOKEN_H_
#define NYBBLE_MODELS_TEXT_TOKEN_H_

#include <cstdint>

namespace nybble::models {

// An index into a model's vocabulary.
using Token = std::int32_t;

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_TOKEN_H_
