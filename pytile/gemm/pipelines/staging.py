"""An operand's way from global memory, through registers and LDS, to the matrix instruction."""

from typing import TypeAlias, TypeVar

from pytile import lang
from pytile.gemm.pipelines.layouts import by_columns, contiguous_in_memory, copy_distribution, reads_transpose
from pytile.gemm.pipelines.scales import ScaledGemm, ScaleStages
from pytile.gemm.work import GemmWork, WorkItem

_IS_MACHINERY = True
_Held = TypeVar("_Held", lang.Tile, lang.FetchedTile)
Product: TypeAlias = lang.BlockGemm | ScaledGemm


class Operand:
    """A or B. ck_tile's steps are `load` (G), `write` (W) and `read` (R); `copy` is G and W at once."""

    def __init__(self, work: GemmWork, item: WorkItem, side: int, stages: int, is_direct: bool) -> None:
        """`side` is 0 for A and 1 for B. A direct operand is copied straight to LDS."""
        view = (work.a, work.b)[side]
        target = lang.target()
        itemsize = view.dtype.itemsize
        self.side = side
        self._is_direct = is_direct
        self.lengths = (work.shape.block_tile[side], work.shape.block_tile[2])
        in_memory = contiguous_in_memory(view)
        keeps_order = is_direct or reads_transpose(view, target)
        self._in_lds = in_memory if keeps_order else 1
        self.distribution = copy_distribution(self.lengths, view, self._in_lds)
        gemm = block_gemm(work)
        if gemm.instruction_shape[2] == 1:  # an outer product
            self.distribution, layout = by_columns(self.lengths, view, is_direct, columns_of_a_read=1)
            self._in_lds = in_memory  # so that no thread reorders its registers
        elif gemm.precision == "tf32" and gemm.instruction_family == "mma" and in_memory == 0:
            self.distribution, layout = by_columns(self.lengths, view, is_direct, columns_of_a_read=4)
            self._in_lds = in_memory
        elif is_direct or (target.vendor == "amd" and self._in_lds == 0):
            layout = lang.make_async_lds_descriptor(self.lengths, itemsize, in_memory, self._fragments(gemm))
        elif target.vendor == "nvidia":
            layout = lang.make_panel_lds_descriptor(self.lengths, itemsize, self._in_lds)
        else:
            reader = self._fragments(gemm)
            column_vectors = () if self._in_lds == in_memory else (16 // itemsize, 8 // itemsize)
            self.distribution, layout = lang.choose_lds_layout(self.distribution, reader, view.dtype, column_vectors)
        self.lds = lang.allocate_lds(layout, view.dtype, "ab"[side], stages)
        self._item = item
        self._view = lang.load_gathered_rows(item.window_on(view, side, 0), self.distribution)

    def _fragments(self, gemm: Product) -> lang.TileDistribution:
        return gemm.a_distribution if self.side == 0 else gemm.b_distribution

    def window(self, step: lang.Index, is_whole: bool = False) -> lang.TileWindow:
        """A tile that `is_whole` lies within K, and needs no mask along it."""
        is_whole = is_whole and not lang.is_computed(self._view)  # whose fetches must all hold the same masks
        return self._item.window_on(self._view.in_bounds(2) if is_whole else self._view, self.side, step)

    def lds_window(self, stage: lang.Index = 0) -> lang.TileWindow:
        return lang.make_tile_window(self.lds.stage(stage), self.lengths)

    def load(self, step: lang.Index, is_whole: bool = False) -> lang.FetchedTile:
        return lang.fetch_tile(self.window(step, is_whole), self.distribution)

    def write(self, tile: lang.Tile, stage: lang.Index = 0) -> None:
        lang.store_tile_along(self.lds_window(stage), tile, self._in_lds)

    def copy(self, step: lang.Index, stage: lang.Index, is_whole: bool = False) -> None:
        distribution = self.distribution if lang.target().vendor == "nvidia" else None
        lang.async_load_tile(self.lds_window(stage), self.window(step, is_whole), distribution)

    def read(self, gemm: Product, stage: lang.Index = 0, k: int = 0) -> list[lang.Tile]:
        distribution = self._fragments(gemm)
        window = self.lds_window(stage).at((0, k), distribution.lengths)
        return [lang.load_tile(window, distribution=distribution)]

    def count_reads(self, gemm: Product) -> int:
        """A thread's instructions, for hints."""
        read_bytes = 16 if self._in_lds == 1 else 8  # two words that lie apart are read by one instruction too
        return lang.ceil_div(self._fragments(gemm).slots * self.lds.dtype.itemsize, read_bytes)

    def count_writes(self) -> int:
        """Likewise, for a whole tile."""
        return 0 if self._is_direct else self._count_vectors()

    def _count_vectors(self) -> int:
        return lang.ceil_div(self.distribution.slots * self.lds.dtype.itemsize, 16)

    def count_loads(self) -> int:
        if self._is_direct or lang.is_computed(self._view):
            return self._count_vectors()
        return self.distribution.slots // lang.vector_width(self.window(0), self.distribution)


class Scales:
    """An operand's scales, which take the same steps beside it."""

    def __init__(self, work: GemmWork, item: WorkItem, side: int, stages: int) -> None:
        self._item = item
        self._stages = ScaleStages(work, side, stages)

    def load(self, step: lang.Index, is_whole: bool = False) -> lang.FetchedTile:
        return self._stages.fetch(self._item, step)

    def count_loads(self) -> int:
        return 1

    def write(self, tile: lang.Tile, stage: lang.Index = 0) -> None:
        self._stages.write(tile, stage)

    def read(self, gemm: Product, stage: lang.Index = 0, k: int = 0) -> list[lang.Tile]:
        """One for each block of K that the product takes."""
        assert isinstance(gemm, ScaledGemm)
        return [self._stages.read(gemm.c_distribution, stage, k + start) for start in gemm.block_starts]


def list_scales(work: GemmWork, item: WorkItem, stages: int) -> list[Scales]:
    return [Scales(work, item, side, stages) for side in (0, 1) if work.problem.quantization[side]]


class Operands:
    """Both operands together, and their scales, for one work item."""

    def __init__(self, work: GemmWork, item: WorkItem, stages: int = 1, is_direct: bool = False) -> None:
        self.item = item
        self.matrices = [Operand(work, item, side, stages, is_direct) for side in (0, 1)]
        self.parts: list[Operand | Scales] = [*self.matrices, *list_scales(work, item, stages)]

    def clamped(self, step: lang.Index) -> lang.Index:
        """A prefetch past the last tile fetches that one again, which keeps the loop free of branches and in bounds."""
        clamped: lang.Index = lang.let("prefetched", lang.minimum(step, lang.maximum(self.item.steps - 1, 0)))
        return clamped

    def load(self, step: lang.Index) -> list[lang.FetchedTile]:
        step = self.clamped(step)
        return [part.load(step) for part in self.parts]

    def copy(self, step: lang.Index, stage: lang.Index) -> None:
        step = self.clamped(step)
        for part in self.matrices:
            part.copy(step, stage)
        lang.commit_group("copy")

    def write(self, fetched: list[lang.FetchedTile], stage: lang.Index = 0) -> None:
        for part, tile in zip(self.parts, fetched):
            part.write(tile.finish(), stage)

    def read(self, gemm: Product, stage: lang.Index = 0, k: int = 0) -> list[lang.Tile]:
        return [tile for part in self.parts for tile in part.read(gemm, stage, k)]

    def count_reads(self, gemm: Product) -> int:
        return sum(matrix.count_reads(gemm) for matrix in self.matrices)


def assign(tiles: list[_Held], values: list[_Held]) -> None:
    for tile, value in zip(tiles, values):
        tile.assign(value)


def block_gemm(work: GemmWork, depth: int | None = None) -> Product:
    """The product of one block tile, or of `depth` of its K."""
    shape, problem = work.shape, work.problem
    depth = depth or shape.block_tile[2]

    def of_depth(k: int) -> lang.BlockGemm:
        tile, transpose_c = (*shape.block_tile[:2], k), bool(work.traits.transpose_c)
        return lang.BlockGemm(tile, work.a.dtype, shape.block_warps, shape.warp_tile, transpose_c, problem.precision)

    return ScaledGemm(of_depth(depth), of_depth(problem.scale_depth(depth))) if problem.is_scaled else of_depth(depth)
