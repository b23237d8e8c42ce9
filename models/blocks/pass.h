#ifndef NYBBLE_MODELS_BLOCKS_PASS_H_
#define NYBBLE_MODELS_BLOCKS_PASS_H_

#include <cstdint>
#include <optional>
#include <span>

#include "nybble/tensor_view.h"

namespace nybble::models {

struct RowRun {
  std::int64_t first;
  std::int64_t count;
};

// The tokens of one forward pass. The views are on the device, and all but the last are i32.
struct Pass {
  TensorView tokens = {};  // [1, T]
  TensorView positions = {};
  // Every token enters the cache, but only these are taken through the whole of the last layer.
  std::span<const RowRun> wanted = {};
  // These four are as in `PagedAttention`.
  TensorView offsets = {};
  TensorView lengths = {};
  TensorView pages = {};
  int longest = 0;
  TensorView window_pages = {};  // `pages`, for the layers with a window.
  // As in `GatedDeltaRule`. They are empty unless the model has a state.
  TensorView state_sources = {};
  TensorView state_destinations = {};
  std::int64_t context = 0;  // The engine's.
  // [T, 1], f32: what `QueryTemperature` gives each token, unless that is one for them all.
  std::optional<TensorView> query_scales = {};
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_PASS_H_
