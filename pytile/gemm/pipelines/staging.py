"""An operand's way from global memory, through registers and LDS, to the matrix instruction."""

import math

from pytile import lang
from pytile.core.dtypes import DType
from pytile.core.index import Index
from pytile.gemm.work import GemmWork, WorkItem
from pytile.lang.tile import gather_slots
from pytile.layout.distribution import TileDistribution, digits_of
from pytile.targets import bank_rules

_IS_MACHINERY = True


def copy_distribution(
    lengths: tuple[int, ...], dtype: DType, contiguous: int, pattern: str = "block_raked"
) -> TileDistribution:
    """Lanes run along the axis that is contiguous in memory."""
    threads = (lang.num_warps(), lang.target().warp_size, 16 // dtype.itemsize, pattern)
    if contiguous:
        return lang.make_raked_distribution(lengths, *threads)
    return lang.make_raked_distribution(lengths[::-1], *threads).transposed()


def with_fastest(tile: lang.Tile, axis: int) -> lang.Tile:
    """Reorders each thread's registers so that neighbouring slots run along an axis."""
    assert tile.distribution is not None
    warp, lane, slot = digits_of(tile.distribution)
    ordered = TileDistribution(tile.shape, warp, lane, sorted(slot, key=lambda digit: digit.axis == axis))
    result = tile if ordered == tile.distribution else gather_slots(tile, ordered, (0, 0), "transposed")
    assert result is not None
    return result


def _lds_layout(lengths: tuple[int, int], dtype: DType, contiguous: int) -> lang.TensorDescriptor:
    rows, columns = lengths
    row_bytes = lengths[contiguous] * dtype.itemsize
    if lang.target().vendor == "nvidia":
        return lang.make_panel_lds_descriptor(lengths, dtype.itemsize, contiguous)
    pack = math.gcd(16, row_bytes) // dtype.itemsize
    if row_bytes & (row_bytes - 1):
        return lang.make_naive_tensor_descriptor(lengths, (columns + pack, 1))
    layers = math.gcd(rows, max(1, 4 * bank_rules(lang.target()).banks // row_bytes))
    return lang.make_xor_lds_descriptor(rows, columns, pack, layers)


class Operand:
    """A or B. ck_tile's steps are `load` (G), `write` (W) and `read` (R)."""

    def __init__(self, work: GemmWork, side: int, stages: int = 1) -> None:
        view, tile = (work.a, work.b)[side], work.shape.block_tile
        self.side, self.lengths, self.dtype = side, (tile[side], tile[2]), view.dtype
        in_memory = 0 if lang.contiguous_axis(view) == 0 else 1
        # ldmatrix transposes 16-bit elements for nothing. Elsewhere each thread does it, on the way to LDS.
        self._in_lds = in_memory if lang.target().has("ldmatrix") and view.dtype.itemsize == 2 else 1
        self.transposes = self._in_lds != in_memory
        self.distribution = copy_distribution(
            self.lengths, view.dtype, in_memory, "thread_raked" if self.transposes else "block_raked"
        )
        self.lds = lang.allocate_lds(
            _lds_layout(self.lengths, view.dtype, self._in_lds), view.dtype, "ab"[side], stages
        )

    def window(self, item: WorkItem, step: Index) -> lang.TileWindow:
        return (item.a_window, item.b_window)[self.side](step)

    def lds_window(self, stage: Index = 0) -> lang.TileWindow:
        return lang.make_tile_window(self.lds.stage(stage), self.lengths)

    def load(self, item: WorkItem, step: Index) -> lang.Tile:
        tile: lang.Tile = lang.load_tile(self.window(item, step), distribution=self.distribution)
        return tile

    def write(self, tile: lang.Tile, stage: Index = 0) -> None:
        lang.store_tile(self.lds_window(stage), with_fastest(tile, self._in_lds))

    def read(self, gemm: lang.BlockGemm, stage: Index = 0, k: int = 0) -> lang.Tile:
        distribution = (gemm.a_distribution, gemm.b_distribution)[self.side]
        tile: lang.Tile = lang.load_tile(
            self.lds_window(stage).at((0, k), distribution.lengths), distribution=distribution
        )
        return tile


Pair = list[lang.Tile]


class Operands:
    """Both operands together, for one work item."""

    def __init__(self, work: GemmWork, item: WorkItem, stages: int = 1) -> None:
        self.item, self.parts = item, [Operand(work, side, stages) for side in (0, 1)]

    def load(self, step: Index) -> Pair:
        """A prefetch past the last tile fetches that one again, which keeps the loop free of branches and in bounds."""
        step = lang.let("prefetched", lang.minimum(step, lang.maximum(self.item.steps - 1, 0)))
        return [part.load(self.item, step) for part in self.parts]

    def write(self, tiles: Pair, stage: Index = 0) -> None:
        for part, tile in zip(self.parts, tiles):
            part.write(tile, stage)

    def read(self, gemm: lang.BlockGemm, stage: Index = 0, k: int = 0) -> Pair:
        return [part.read(gemm, stage, k) for part in self.parts]


def assign(tiles: Pair, values: Pair) -> None:
    for tile, value in zip(tiles, values):
        tile.assign(value)


def block_gemm(work: GemmWork, depth: int | None = None) -> lang.BlockGemm:
    """The product of one block tile, or of `depth` of its K."""
    shape = work.shape
    tile = (*shape.block_tile[:2], depth or shape.block_tile[2])
    return lang.BlockGemm(tile, shape.block_warps, shape.warp_tile, work.a.dtype, bool(work.traits.transpose_c))
