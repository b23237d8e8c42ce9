// The shapes of AMX's tiles, which are a setting of each thread.
//
// The loops on AMX take a `Unit` that supplies the instructions, so that tests can put plain C++ in
// their place:
//
//   Configure, ReadConfiguration      ldtilecfg and sttilecfg
//   Zero, LoadTile, StoreTile         tilezero, tileloadd and tilestored
//   StreamTile                        tileloaddt1, for what is not read again soon
//   AddDots, AddBf16Dots              tdpbsud and tdpbf16ps

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_AMX_SHAPES_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_AMX_SHAPES_H_

#include <cstdint>
#include <cstring>

#include "backends/cpu/kernels/simd.h"

namespace nybble::cpu::NYBBLE_ISA {

inline constexpr int kAmxRows = 16;

// The operand of ldtilecfg.
struct alignas(kLineBytes) TileShapes {
  std::uint8_t palette = 0;  // Zero if the thread uses no tiles.
  std::uint8_t start_row = 0;
  std::uint8_t reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};
static_assert(sizeof(TileShapes) == 64);

// Tile registers are not renamed, so odd and even steps have a set each: sums, x and weights.
template <int kGroupValues>
inline constexpr TileShapes kByteShapes = {
    .palette = 1,
    .row_bytes = {kLineBytes, kLineBytes, kGroupValues, kGroupValues, kLineBytes, kLineBytes},
    .rows = {kAmxRows, kAmxRows, kAmxRows, kAmxRows, kGroupValues / kQuadValues,
             kGroupValues / kQuadValues}};

inline constexpr TileShapes kWholeShapes = {.palette = 1,
                                            .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                            .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

// Gives the thread's tiles one of those. Other code may set its own only once for each thread, as
// ggml does, so those are put back. Ours are left in place, since setting them is slow.
template <typename Unit>
class ScopedTileShapes {
 public:
  explicit ScopedTileShapes(const TileShapes& wanted) {
    Unit::ReadConfiguration(before_);
    if (Were(wanted)) return;
    is_foreign_ = before_.palette != 0 && !Were(kWholeShapes) && !Were(kByteShapes<kChunkValues>) &&
                  !Were(kByteShapes<kChunkValues / 2>);
    Unit::Configure(wanted);
  }
  ScopedTileShapes(const ScopedTileShapes&) = delete;
  ScopedTileShapes& operator=(const ScopedTileShapes&) = delete;
  ~ScopedTileShapes() {
    if (is_foreign_) Unit::Configure(before_);
  }

 private:
  bool Were(const TileShapes& shapes) const {
    return std::memcmp(&before_, &shapes, sizeof(before_)) == 0;
  }

  TileShapes before_;
  bool is_foreign_ = false;
};

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_AMX_SHAPES_H_
