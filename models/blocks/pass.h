#ifndef NYBBLE_MODELS_BLOCKS_PASS_H_
#define NYBBLE_MODELS_BLOCKS_PASS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "nybble/tensor_view.h"

namespace nybble::models {

struct RowRun {
  std::int64_t first;
  std::int64_t count;
};

// Sequences that a recurrence takes together, as in `GatedDeltaRule`.
struct StateRun {
  TensorView offsets = {};
  TensorView sources = {};
  TensorView destinations = {};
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
  // Without sources unless the model has a state. If a sequence leaves one on its way, the first
  // run ends there, and the second goes on from it.
  std::array<StateRun, 2> state_runs = {};
  std::int64_t context = 0;  // The engine's.
  // [T, 1], f32: what `QueryTemperature` gives each token, unless that is one for them all.
  std::optional<TensorView> query_scales = {};
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_PASS_H_
