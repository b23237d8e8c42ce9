// The geometry of Hopper's attention for prompts, which host and device share.

#ifndef NYBBLE_BACKENDS_GPU_HOPPER_PROMPT_SHAPE_H_
#define NYBBLE_BACKENDS_GPU_HOPPER_PROMPT_SHAPE_H_

#include <array>

namespace nybble::gpu {

// Its shared memory, from a multiple of 1024, is the queries, a ring of tiles, each query's scale,
// and the ring's barriers.
struct HopperPromptShape {
  static constexpr int kAlignment = 1024;
  static constexpr int kGroupThreads = 128;
  static constexpr int kThreads = 3 * kGroupThreads;  // Two warpgroups multiply, and one copies.
  static constexpr int kGroupRows = 64;

  // Of the first shape that holds such a head.
  static constexpr int IndexFor(int head_size) {
    int index = 0;
    while (64 << index < head_size) ++index;
    return index;
  }

  constexpr int TileBytes() const { return keys * head_size * 2; }
  constexpr int TilesAt() const { return rows * head_size * 2; }
  constexpr int ScalesAt() const { return TilesAt() + stages * TileBytes(); }
  constexpr int BarriersAt() const { return ScalesAt() + rows * 4; }
  constexpr int SharedBytes() const { return BarriersAt() + stages * 16 + kAlignment; }

  int head_size;  // Smaller heads are padded to it.
  int rows;       // A block's queries. With 64, each warpgroup takes half of the values' columns.
  int keys;       // In a tile, as registers allow.
  int stages;
};

inline constexpr auto kHopperPromptShapes = std::to_array<HopperPromptShape>({
    {.head_size = 64, .rows = 128, .keys = 128, .stages = 6},
    {.head_size = 128, .rows = 128, .keys = 128, .stages = 6},
    {.head_size = 256, .rows = 128, .keys = 64, .stages = 5},
    {.head_size = 512, .rows = 64, .keys = 32, .stages = 5},
});

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_HOPPER_PROMPT_SHAPE_H_
