// RoPE and its scalings, as files state them. Failures go to the keys.

#ifndef NYBBLE_MODELS_CHECKPOINTS_ROPE_KEYS_H_
#define NYBBLE_MODELS_CHECKPOINTS_ROPE_KEYS_H_

#include <cstdint>
#include <string_view>

#include "models/checkpoints/config.h"
#include "models/keys.h"

namespace nybble::models {

RopeConfig ReadGgufRope(Keys& keys, int head_size, std::int64_t trained_context);
// What Gemma's layers with a window have, which is never scaled.
RopeConfig ReadGgufLocalRope(Keys& keys, int head_size);

// `layer_type` is for a model that has settings for each.
RopeConfig ReadJsonRope(Keys& keys, int head_size, std::int64_t trained_context,
                        std::string_view layer_type = {});
// Where transformers 4 or 5 keeps those settings.
Keys JsonRopeKeys(const Keys& keys, std::string_view layer_type = {});
// For architectures that transformers gives some published model's scaling if the file has none.
void RequireJsonRope(Keys& keys, std::string_view layer_type = {});

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_ROPE_KEYS_H_
