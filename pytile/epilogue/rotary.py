"""The op that rotates pairs of columns by their row's position: rotary position embedding."""

import functools
from typing import cast

import attrs
import numpy as np

from pytile import lang
from pytile.core.errors import SpecError
from pytile.epilogue.chainer import EpilogueOp
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.keywords import Keyword
from pytile.epilogue.ops import is_name
from pytile.epilogue.slices import SliceShape
from pytile.fields import at_least, is_int, one_of, plain, rule, spec_repr

_NARROW_PIECE = 32  # columns whose cosines and sines are loaded together; a large head's would fill the registers
_WGMMA_COLUMNS = 8  # after so many, the same thread of Hopper's comes round again


def _is_even(value: object) -> bool:
    return is_int(value) and value > 0 and value % 2 == 0


@functools.lru_cache(maxsize=64)
def _is_cut_within_threads(held: lang.TileDistribution, width: int) -> bool:
    """Whether each thread has the same places in every piece of so many columns."""
    columns = held.table()[..., 1]
    return np.array_equal(np.sort(columns), np.sort((columns + width) % held.lengths[1]))


def _cut_through_lds(ctx: EpilogueContext, values: lang.Tile, width: int) -> list[lang.Tile]:
    """`lang.split`, but the pieces may then be joined where they are, with no way back through LDS."""
    rows, columns = values.shape
    earlier_dtype, ctx.lds_dtype = ctx.lds_dtype, values.dtype
    if not ctx.lds_is_idle:
        lang.block_sync_lds()
    lang.store_tile(ctx.lds_write_window, values)
    lang.block_sync_lds()
    pieces = [lang.load_tile(ctx.lds_read_window.at((0, left), (rows, width))) for left in range(0, columns, width)]
    ctx.lds_dtype = earlier_dtype
    return pieces


def _load(table: lang.TileWindow, left: int, like: lang.Tile) -> lang.Tile:
    return lang.cast_tile(lang.load_tile(table.at((0, left), like.shape), like=like), "float32")


@attrs.frozen(repr=False)
class RotaryOp(EpilogueOp):
    """Turns each pair (x, y) of a head's columns into (x cos - y sin, y cos + x sin).

    Each run of `head_size` columns is a head. With "halves" its columns i and `i + head_size / 2` are a pair, and with
    "interleaved" 2i and 2i + 1. `cos` and `sin` name arrays of [..., M, head_size / 2], with a value for each pair, or
    of [..., M, head_size], with one for each column. With `columns`, only so many leading columns are rotated.
    """

    cos: str = attrs.field(validator=is_name)
    sin: str = attrs.field(validator=is_name)
    head_size: int = attrs.field(converter=plain, validator=rule(_is_even, "a positive even int"))
    pairing: str = attrs.field(default="halves", validator=one_of("halves", "interleaved"))
    columns: int | None = attrs.field(default=None, converter=plain, validator=at_least(1), kw_only=True)

    is_value_op = True
    __repr__ = spec_repr

    def __attrs_post_init__(self) -> None:
        if self.columns is not None and self.columns % self.head_size:
            raise SpecError(f"RotaryOp has columns={self.columns}; give whole heads, a multiple of {self.head_size}.")

    @property
    def _run(self) -> int:
        """The columns that have different angles, or in pairs do: half a head, or a head."""
        return self.head_size // 2 if self.pairing == "halves" else self.head_size

    def declare_keywords(self) -> list[Keyword]:
        return [Keyword(name, "input", widths=(self.head_size // 2, self.head_size)) for name in (self.cos, self.sin)]

    def declare_slice_multiple(self) -> tuple[int, int]:
        return 1, self.head_size

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return shape.lds_of_windows("float32") if self._run % _WGMMA_COLUMNS else {}

    def __call__(self, ctx: EpilogueContext) -> None:
        self._require_whole_heads(ctx)
        tables = [ctx.own_window(name) for name in (self.cos, self.sin)]
        if ctx.is_reference:
            arrays = [np.asarray(lang.load_tile(table), float) for table in tables]
            ctx.tile = cast("lang.Tile", self._rotate_arrays(np.array(ctx.tile, float), arrays))
            return

        # 1. Pieces that are laid out alike, so that a thread holds the same places in each head and each half.
        values = lang.cast_tile(ctx.tile, "float32")
        assert values.distribution is not None
        widths = [width for width in (_NARROW_PIECE, self._run) if self._run % width == 0]
        free = [width for width in widths if _is_cut_within_threads(values.distribution, width)]
        width = free[0] if free else self._run
        pieces = lang.split(values, values.shape[1] // width, 1) if free else _cut_through_lds(ctx, values, width)

        # 2. The angles of a place serve all the slice's heads.
        rotate = self._rotate_halves if self.pairing == "halves" else self._rotate_neighbours
        rotated: dict[int, lang.Tile] = {}
        for left in range(0, self._run, width):
            rotated |= rotate({number * width: piece for number, piece in enumerate(pieces)}, left, tables)

        # 3. Heads past `columns` keep their values.
        first = ctx.out_window.origin[-1]
        joined = []
        for piece, left in zip(pieces, sorted(rotated)):
            if self.columns is not None:
                rotated[left] = lang.where(first + left < self.columns, rotated[left], piece)
            joined.append(rotated[left])
        ctx.tile = lang.join(joined, 1)

    def _require_whole_heads(self, ctx: EpilogueContext) -> None:
        n = ctx.out_window.view.shape[-1]
        if self.columns is None:
            holds = n % self.head_size == 0
            reason = f"RotaryOp needs whole heads, so the result's N must be a multiple of head_size={self.head_size}."
        else:
            holds = n >= self.columns
            reason = f"RotaryOp has columns={self.columns}, so the result's N must be that or more."
        if not ctx.is_reference:
            lang.expect(holds, reason)
        elif not holds:
            raise SpecError(reason)

    def _rotate_halves(
        self, pieces: dict[int, lang.Tile], left: int, tables: list[lang.TileWindow]
    ) -> dict[int, lang.Tile]:
        """Those at `left` in each half of each head. The keys are the pieces' first columns."""
        half = self._run
        of_first = [_load(table, left, pieces[0]) for table in tables]
        of_second = [
            shared if table.lengths[1] == half else _load(table, half + left, pieces[0])
            for table, shared in zip(tables, of_first)
        ]
        rotated = {}
        for at in (at for at in pieces if at % self.head_size == left):
            x, y = pieces[at], pieces[at + half]
            rotated[at] = x * of_first[0] - y * of_first[1]
            rotated[at + half] = y * of_second[0] + x * of_second[1]
        return rotated

    def _rotate_neighbours(
        self, pieces: dict[int, lang.Tile], left: int, tables: list[lang.TileWindow]
    ) -> dict[int, lang.Tile]:
        """Those at `left` in each head."""
        rows, width = pieces[0].shape
        rotated: dict[int, lang.Tile] = {}
        angles: list[lang.Tile] = []
        for at in (at for at in pieces if at % self.head_size == left):
            # The sum of a pair's bits, less one's own, is the other's, whether this thread or another holds that.
            pairs = lang.reshape(pieces[at], (rows, width // 2, 2))
            bits = lang.bitcast(pairs, "uint32")
            both = lang.reduce(bits, "sum", 2)
            others = lang.bitcast(lang.reshape(both, (rows, width // 2, 1)) - bits, "float32")
            for table in tables if not angles else ():
                is_by_column = table.lengths[1] == self.head_size
                loaded = _load(table, left, pieces[at]) if is_by_column else _load(table, left // 2, both)
                angles.append(lang.reshape(loaded, (rows, width // 2, -1)))
            signed = lang.where(lang.tile_coordinates(pairs)[2] == 0, -others, others)
            rotated[at] = lang.reshape(pairs * angles[0] + signed * angles[1], (rows, width))
        return rotated

    def _rotate_arrays(self, values: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
        half = self.head_size // 2
        columns = np.arange(self.columns or values.shape[-1])
        places = columns % self.head_size
        if self.pairing == "halves":
            pairs, is_second, distance = places % half, places >= half, half
        else:
            pairs, is_second, distance = places // 2, places % 2 == 1, 1
        cos, sin = (table[..., pairs if table.shape[-1] == half else places] for table in tables)
        others = values[..., np.where(is_second, columns - distance, columns + distance)]
        values[..., columns] = values[..., columns] * cos + np.where(is_second, others, -others) * sin
        return values
