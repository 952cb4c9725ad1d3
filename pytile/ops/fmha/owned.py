"""In the portable kernels, a tile that an item owns, and multiplies by each step's tile across the head's elements."""

from typing import Literal

import pytile as pt
from pytile import lang

Place = Literal["registers", "lds", "memory"]

_LOOPED_DEPTH = 32


def is_rdna(target: pt.Target) -> bool:
    """Its 32 lanes share a tile, with 256 registers each, and a prefetched tile waits in those."""
    return target.vendor == "amd" and target.warp_size == 32


def has_matrix_units(target: pt.Target, dtype: lang.DType) -> bool:
    return dtype.itemsize == 2 or target.warp_size == 64


class OwnedTile:
    """In "memory" it is read again in each step, mostly from the cache. The loop's first barrier orders "lds"."""

    def __init__(self, window: lang.TileWindow, columns: int, place: Place) -> None:
        rows, size = window.lengths
        # Plain multiply-adds for a whole head would take the compiler many seconds.
        self._depth = size if has_matrix_units(lang.target(), window.dtype) else _LOOPED_DEPTH
        self._gemm = lang.make_gemm((rows, columns, self._depth), window.dtype, block_warps=(lang.num_warps(), 1))
        self.scores = self._gemm.c_distribution
        self.operand: lang.Tile | lang.TileWindow = window
        if place == "registers":
            self.operand = lang.load_tile(window, distribution=self._gemm.a_distribution)
        elif place == "lds":
            spread = lang.default_distribution(window.lengths)
            # A swizzle takes a register for each of eight addresses. Padding serves rows of whole lines as well.
            is_padded = is_rdna(lang.target()) and size * window.dtype.itemsize % 128 == 0
            pad = 16 // window.dtype.itemsize if is_padded else None
            writer, layout = lang.choose_lds_layout(spread, self._gemm.a_distribution, window.dtype, pad=pad)
            self.operand = lang.make_tile_window(lang.allocate_lds(layout, window.dtype, "owned"), window.lengths)
            lang.store_tile(self.operand, lang.load_tile(window, distribution=writer))

    def times(self, stage: lang.TileWindow) -> lang.Tile:
        products, size = self._gemm.zeros(), stage.lengths[1]
        if self._depth == size:
            self._gemm(products, self.operand, stage)
            return products
        assert isinstance(self.operand, lang.TileWindow)
        for left in lang.range(0, size, self._depth, name="depth"):
            own, other = (each.at((0, left), (each.lengths[0], self._depth)) for each in (self.operand, stage))
            self._gemm(products, own, other)
        return products
