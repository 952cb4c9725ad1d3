"""CDNA's products of a tile in registers by one in LDS, whose reads run a batch ahead of the matrix instructions.

Each warp has rows of its own. A product goes along the depth in steps, and in each a lane reads 16 bytes for each
instruction's width of the result.
"""

import itertools
from collections.abc import Sequence

from pytile import lang
from pytile.ops.fmha.cdna_layouts import LANES, PIECE, in_order_of_lanes

_BATCH = 4  # reads of 16 bytes, whose products take longer than the next batch's reads


def instruction_size_for(rows: int, warps: int) -> int:
    """The rows and columns of the matrix instruction, for a block that owns so many rows."""
    return 32 if rows % (32 * warps) == 0 else 16


def keep_order() -> None:
    """The compiler's scheduler moves nothing past this."""
    lang.schedule_hint("sched_barrier", [0])


def _make_step(rows: int, columns: int, dtype: lang.DType) -> lang.BlockGemm:
    size = instruction_size_for(rows, lang.num_warps())
    depth = PIECE * LANES // size
    return lang.BlockGemm((rows, columns, depth), dtype, (lang.num_warps(), 1), (size, size, depth))


class _Strip:
    """Some columns of a result."""

    def __init__(self, rows: int, left: int, width: int, dtype: lang.DType) -> None:
        self._left, self._step = left, _make_step(rows, width, dtype)
        self.sums = self._step.zeros()

    def read(self, b: lang.TensorView, step: int) -> lang.Tile:
        reader = self._step.b_distribution
        window = lang.make_tile_window(b, reader.lengths, (self._left, step * reader.lengths[1]))
        return lang.load_tile(window, distribution=reader)

    def add(self, a: lang.Tile, b: lang.Tile) -> None:
        self._step(self.sums, a, b)


class _Result:
    """In one strip, or in strips as narrow as an instruction, of which each batch then needs only one wait."""

    def __init__(self, rows: int, columns: int, dtype: lang.DType, is_one_strip: bool = False) -> None:
        self._size = instruction_size_for(rows, lang.num_warps())
        width = columns if is_one_strip else self._size
        self._strips = [_Strip(rows, left, width, dtype) for left in range(0, columns, width)]
        self._strips_of_a_batch = max(1, _BATCH * self._size // width)

    def assign(self, tile: lang.Tile) -> None:
        for strip, part in zip(self._strips, lang.split(tile, len(self._strips), axis=1)):
            strip.sums.assign(part)

    def add_product(self, a: Sequence[lang.Tile], b: lang.TensorView) -> None:
        """Adds `a @ b.T`, where `a` has a tile for each step. The last batch may mix with what follows it."""
        places, length = list(itertools.product(range(len(a)), self._strips)), self._strips_of_a_batch
        batches = [places[first : first + length] for first in range(0, len(places), length)]
        operands = {}

        def read(batch: Sequence[tuple[int, _Strip]]) -> None:
            operands.update({(step, strip): strip.read(b, step) for step, strip in batch})
            keep_order()

        read(batches[0])
        for batch, following in itertools.zip_longest(batches, batches[1:]):
            if following:
                read(following)
            for step, strip in reversed(batch):  # reads finish in order, so the wait for the last serves the others
                strip.add(a[step], operands[step, strip])
            if following:
                keep_order()

    def joined(self) -> lang.Tile:
        return lang.join([strip.sums for strip in self._strips], axis=1)


class Owned:
    """A tile that an item keeps in registers, and multiplies by each step's tile across the head's elements."""

    def __init__(self, window: lang.TileWindow, columns: int) -> None:
        (self._rows, size), self._columns, self._dtype = window.lengths, columns, window.dtype
        step = _make_step(self._rows, columns, window.dtype)
        reader = step.a_distribution
        parts = [window.at((0, left), reader.lengths) for left in range(0, size, reader.lengths[1])]
        self._parts = [lang.load_tile(part, distribution=reader) for part in parts]
        self.scores = step.c_distribution

    def times(self, tile: lang.TensorView, start: lang.Tile | None = None) -> lang.Tile:
        """The sums may `start` from a number for each column, which saves adding it."""
        products = _Result(self._rows, self._columns, self._dtype)
        if start is not None:
            products.assign(lang.make_tile(self.scores, fill=start))
        products.add_product(self._parts, tile)
        return products.joined()


class Sums(_Result):
    """For each row that an item owns, a sum of the steps' tiles by weights that are laid out as the scores.

    Of several strips, LLVM would move each one's products behind the transposed reads that follow, and then spill.
    """

    def __init__(self, rows: int, size: int, dtype: lang.DType, reads_transposed: bool) -> None:
        super().__init__(rows, size, dtype, is_one_strip=reads_transposed)

    def scale(self, factors: lang.Tile) -> None:
        for strip in self._strips:
            strip.sums.assign(strip.sums * factors)

    def add(self, weights: lang.Tile, turned: lang.TensorView) -> None:
        steps = weights.shape[1] * self._size // (PIECE * LANES)
        self.add_product(lang.split(in_order_of_lanes(weights, self._size), steps, axis=1), turned)
