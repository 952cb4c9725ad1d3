"""In the portable backward pass, for each row that an item owns, a sum of the steps' tiles by weights."""

from pytile import lang
from pytile.ops.fmha.owned import is_rdna

_MOST_RDNA_WHOLE_SIZE = 128
_RDNA_STRIP = 32  # columns; every padded size is a multiple


class PortableSums:
    """RDNA takes a large head a strip at a time. Its compilers would read too many operands ahead, and spill."""

    def __init__(self, rows: int, size: int, columns: int, dtype: lang.DType) -> None:
        self._width = _RDNA_STRIP if is_rdna(lang.target()) and size > _MOST_RDNA_WHOLE_SIZE else size
        self._gemm = lang.make_gemm((rows, self._width, columns), dtype, block_warps=(lang.num_warps(), 1))
        self._strips = [self._gemm.zeros() for _ in range(size // self._width)]

    def add(self, weights: lang.Tile, turned: lang.TileWindow) -> None:
        """`turned` is [size, column]."""
        if len(self._strips) == 1:
            self._gemm(self._strips[0], weights, turned)
            return
        for number, strip in enumerate(self._strips):
            self._gemm(strip, weights, turned.at((number * self._width, 0), (self._width, turned.lengths[1])))
            lang.schedule_hint("sched_barrier", [0])

    def joined(self) -> lang.Tile:
        return self._strips[0] if len(self._strips) == 1 else lang.join(self._strips, axis=1)
