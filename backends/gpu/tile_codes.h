// The codes of a packed tile, of any format, as pairs of halves.
//
// `SliceCodes` holds one lane's in one slice, and has a class for each kind of code. `Load(tile,
// lane, slice)` reads them. All 32 lanes then make the same calls, with constant steps:
//
//   Plain(step)             The cheapest halves that a tensor core takes exactly, subnormal ones
//                           too. Times 2^PlainExponent(pair), they are the plain codes.
//   Centred(step, shrink)   The plain codes less kCentre, exactly, divided by 2^shrink. Before that
//                           they are at most kLargest in size.
//
// A plain code is a linear format's own, and otherwise the level plus kCentre. Dense formats have
// values, and calls of their own.

#ifndef NYBBLE_BACKENDS_GPU_TILE_CODES_H_
#define NYBBLE_BACKENDS_GPU_TILE_CODES_H_

#include <cstddef>
#include <tuple>

#include "backends/gpu/codes/book_codes.h"
#include "backends/gpu/codes/float_codes.h"
#include "backends/gpu/codes/integer_codes.h"
#include "backends/gpu/tile_formats.h"

namespace nybble::gpu {

// In the order of `CodeKind`.
template <typename Tiles, typename Math>
using SliceCodes = std::tuple_element_t<
    static_cast<std::size_t>(Tiles::kKind),
    std::tuple<LinearCodes<Tiles, Math>, TableCodes<Tiles, Math>, FloatCodes<Tiles, Math>,
               OctetCodes<Tiles, Math>, QuartetCodes<Tiles, Math>, DenseCodes<Tiles, Math>>>;

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TILE_CODES_H_
