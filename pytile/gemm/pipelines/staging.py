"""An operand's way from global memory, through registers and LDS, to the matrix instruction."""

from pytile import lang
from pytile.core.index import Index
from pytile.gemm.pipelines import layouts
from pytile.gemm.work import GemmWork, WorkItem

_IS_MACHINERY = True


class Operand:
    """A or B. ck_tile's steps are `load` (G), `write` (W) and `read` (R); `copy` is G and W at once."""

    def __init__(self, work: GemmWork, side: int, stages: int, is_direct: bool) -> None:
        view, tile, target = (work.a, work.b)[side], work.shape.block_tile, lang.target()
        self.side, self.lengths, itemsize = side, (tile[side], tile[2]), view.dtype.itemsize
        in_memory = 0 if lang.contiguous_axis(view) == 0 else 1
        # ldmatrix transposes 16-bit elements for nothing. Elsewhere each thread does it, on the way to LDS.
        self._in_lds = in_memory if is_direct or (target.has("ldmatrix") and itemsize == 2) else 1
        transposes = self._in_lds != in_memory
        pattern = "thread_raked" if transposes else "block_raked"
        self.distribution = layouts.copy_distribution(self.lengths, view.dtype, in_memory, pattern)
        if target.vendor == "nvidia":
            layout = lang.make_panel_lds_descriptor(self.lengths, itemsize, self._in_lds)
        elif is_direct:
            layout = layouts.as_in_memory(self.lengths, itemsize, in_memory, target)
        else:
            gemm = block_gemm(work)
            reader = (gemm.a_distribution, gemm.b_distribution)[side]
            widths = (16 // itemsize, 8 // itemsize) if transposes else ()
            self.distribution, layout = layouts.with_fewest_conflicts(
                self.distribution, reader, itemsize, target, widths
            )
        self.lds = lang.allocate_lds(layout, view.dtype, "ab"[side], stages)

    def window(self, item: WorkItem, step: Index) -> lang.TileWindow:
        return (item.a_window, item.b_window)[self.side](step)

    def lds_window(self, stage: Index = 0) -> lang.TileWindow:
        return lang.make_tile_window(self.lds.stage(stage), self.lengths)

    def load(self, item: WorkItem, step: Index) -> lang.Tile:
        tile: lang.Tile = lang.load_tile(self.window(item, step), distribution=self.distribution)
        return tile

    def write(self, tile: lang.Tile, stage: Index = 0) -> None:
        lang.store_tile(self.lds_window(stage), layouts.with_fastest(tile, self._in_lds))

    def copy(self, item: WorkItem, step: Index, stage: Index) -> None:
        distribution = self.distribution if lang.target().vendor == "nvidia" else None
        lang.async_load_tile(self.lds_window(stage), self.window(item, step), distribution)

    def read(self, gemm: lang.BlockGemm, stage: Index = 0, k: int = 0) -> lang.Tile:
        distribution = (gemm.a_distribution, gemm.b_distribution)[self.side]
        tile: lang.Tile = lang.load_tile(
            self.lds_window(stage).at((0, k), distribution.lengths), distribution=distribution
        )
        return tile


Pair = list[lang.Tile]


class Operands:
    """Both operands together, for one work item."""

    def __init__(self, work: GemmWork, item: WorkItem, stages: int = 1, is_direct: bool = False) -> None:
        self.item, self.parts = item, [Operand(work, side, stages, is_direct) for side in (0, 1)]

    def _clamped(self, step: Index) -> Index:
        """A prefetch past the last tile fetches that one again, which keeps the loop free of branches and in bounds."""
        clamped: Index = lang.let("prefetched", lang.minimum(step, lang.maximum(self.item.steps - 1, 0)))
        return clamped

    def load(self, step: Index) -> Pair:
        step = self._clamped(step)
        return [part.load(self.item, step) for part in self.parts]

    def copy(self, step: Index, stage: Index) -> None:
        step = self._clamped(step)
        for part in self.parts:
            part.copy(self.item, step, stage)
        lang.commit_group("copy")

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
    return lang.BlockGemm(tile, work.a.dtype, shape.block_warps, shape.warp_tile, bool(work.traits.transpose_c))
