// What the keys of all architectures have in common. Failures go to the keys.

#ifndef NYBBLE_MODELS_CHECKPOINTS_CONFIG_KEYS_H_
#define NYBBLE_MODELS_CHECKPOINTS_CONFIG_KEYS_H_

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "models/checkpoints/config.h"
#include "models/keys.h"

namespace nybble::models {

// These give at least one layer. No layer has a window, and all have experts if any has.
Config ReadGgufKeys(Keys& keys, RopePairs pairs = RopePairs::kHalves);
// The activation is `hidden_act`, unless the architecture has checked another key.
Config ReadJsonKeys(Keys& keys);

// Fails unless attention can take the layer's heads.
void CheckHeads(Keys& keys, const LayerConfig& layer);
// `key` must name `activation`, as transformers spells it, or be missing.
void RequireActivation(Keys& keys, std::string_view key, std::string_view activation);

using LayerPredicate = absl::FunctionRef<bool(int layer)>;
inline bool EveryLayer(int /*layer*/) { return true; }
void SetWindows(Config& config, int window, LayerPredicate is_local);
// The same for the layers that the file lists as local. `is_local` holds if it has no list.
void ReadJsonWindows(Keys& keys, Config& config, int window, LayerPredicate is_local);
// A GGUF file may have a period in place of the list. The last layer of each period is global.
void ReadGgufWindows(Keys& keys, Config& config, int usual_period);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_CONFIG_KEYS_H_
