"""Writes formats/blocks/books.h from the grids that the Python package `gguf` decodes with."""

import textwrap
from pathlib import Path

import gguf.quants
import numpy as np

HEADER = Path(__file__).parents[2] / "formats/blocks/books.h"
BOOKS = {
    "Iq1Book": gguf.quants.IQ1_S,
    "Iq2XxsBook": gguf.quants.IQ2_XXS,
    "Iq2XsBook": gguf.quants.IQ2_XS,
    "Iq2SBook": gguf.quants.IQ2_S,
    "Iq3XxsBook": gguf.quants.IQ3_XXS,
    "Iq3SBook": gguf.quants.IQ3_S,
}
START = """\
// The codebooks of the IQ formats, which Iwan Kawrakow designed for llama.cpp. They are the
// formats' data, and tools/scripts/make_books.py writes this file from what the `gguf` package
// decodes.

#ifndef NYBBLE_FORMATS_BLOCKS_BOOKS_H_
#define NYBBLE_FORMATS_BLOCKS_BOOKS_H_

#include <array>
#include <cstdint>

namespace nybble::blocks {

// clang-format off
"""
END = """\
// clang-format on

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_BOOKS_H_
"""


def book(name: str) -> str:
    """A code is the rank of a value among those that the grid holds."""
    kind = BOOKS[name]
    kind.init_grid()
    grid = np.reshape(kind.grid, kind.grid_shape)
    levels = np.unique(grid)
    bits = (len(levels) - 1).bit_length()
    entries = (np.searchsorted(levels, grid) << bits * np.arange(grid.shape[1])).sum(axis=1)
    numbers = textwrap.wrap(" ".join(f"0x{entry:04X}," for entry in entries), 96)
    return (
        f"struct {name} {{\n"
        f"  static constexpr int kEntryValues = {grid.shape[1]}, kCodeBits = {bits};\n"
        f"  static constexpr std::array<std::uint16_t, {len(grid)}> kEntries = {{\n"
        + "".join(f"    {line}\n" for line in numbers)
        + "  };\n};\n"
    )


if __name__ == "__main__":
    HEADER.write_text(START + "\n".join(map(book, BOOKS)) + END)
