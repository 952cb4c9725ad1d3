"""A quantized operand's scales: their way through LDS, and the product that applies them to each block's sums."""

import functools
from collections.abc import Callable, Sequence

from pytile import lang
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape
from pytile.gemm.work import GemmWork, WorkItem

_IS_MACHINERY = True


def band_columns(shape: TileGemmShape) -> int:
    """Those of the tile that wgmma sums at a time. The widest tile leaves no registers for a band of all."""
    n = shape.block_tile[1]
    return 128 if n == 256 else n


def scale_bytes(shape: TileGemmShape, problem: GemmProblem) -> int:
    """Of a step's scales, at most."""
    blocks = shape.block_tile[2] // problem.scale_depth(shape.block_tile[2])
    return sum(4 * rows * blocks for rows, side in zip(shape.block_tile, problem.quantization) if side)


def registers_for_scales(shape: TileGemmShape, problem: GemmProblem) -> int:
    """Beside a band of wgmma's sums, of which a thread has two rows and a quarter of the columns."""
    n = band_columns(shape)
    return 2 + (n // 4 if problem.quantization[1] and not problem.shares_one_scale(1, shape.block_tile[1], n) else 1)


class ScaleStages:
    """One operand's scales in LDS, or its zeros, as fp32: in each stage, a row for each block of the step's K."""

    def __init__(self, work: GemmWork, side: int, stages: int, of_zeros: bool = False) -> None:
        quantization, tile = work.problem.quantization[side], work.shape.block_tile
        assert quantization is not None
        self._side = side
        self._depth = work.problem.scale_depth(tile[2])
        sampled = quantization.sampled(self._depth)
        self._view = sampled.zeros if of_zeros and sampled.zeros else sampled.scales
        self._shares_one = functools.partial(work.problem.shares_one_scale, side, tile[side])
        self._rows = 1 if self._shares_one(tile[side]) else tile[side]
        self._lengths = self._rows, tile[2] // self._depth
        layout = lang.make_naive_tensor_descriptor(self._lengths, (1, self._rows))
        self._lds = lang.allocate_lds(layout, "float32", f"{'ab'[side]}_{'zeros' if of_zeros else 'scales'}", stages)

    def fetch(self, item: WorkItem, step: lang.Index) -> lang.FetchedTile:
        """By the warps that run here, with neighbouring lanes on neighbouring rows."""
        window = item.window_on(self._view, self._side, step, self._lengths[1]).at((0, 0), self._lengths)
        spread = lang.make_raked_distribution(self._lengths[::-1], lang.num_warps(), lang.target().warp_size, 1)
        return lang.fetch_tile(window, spread.transposed())

    def write(self, tile: lang.Tile, stage: lang.Index) -> None:
        lang.store_tile(lang.make_tile_window(self._lds.stage(stage), self._lengths), tile)

    def read(
        self,
        sums: lang.TileDistribution,
        stage: lang.Index,
        k: int,
        corner: tuple[int, int] = (0, 0),
        arrange: Callable[[lang.TensorView], lang.TensorView] | None = None,
    ) -> lang.Tile:
        """Those for this K of the step, laid out to broadcast against sums of [m, n] at that `corner` of the tile.

        `arrange` may see the stage, which is [rows, blocks], with its rows in another order.
        """
        across_rows = sums.reduced(1) if self._side == 0 else sums.reduced(0).transposed()
        held = across_rows.reduced(0) if self._shares_one(across_rows.lengths[0]) else across_rows
        view = arrange(self._lds.stage(stage)) if arrange else self._lds.stage(stage)
        origin = (corner[self._side] if self._rows > 1 else 0, k // self._depth)
        scales = lang.load_tile(lang.make_tile_window(view, held.lengths, origin), distribution=held)
        return scales if self._side == 0 else scales.T


def scaled(sums: lang.Tile, scales: Sequence[lang.Tile]) -> lang.Tile:
    """Where one operand has a single scale, the other's take it first, which saves a product for each sum."""
    sums = lang.cast_tile(sums, "float32")
    if len(scales) == 2 and (1, 1) in (scales[0].shape, scales[1].shape):
        return sums * (scales[0] * scales[1])
    for scale in scales:
        sums = sums * scale
    return sums


class ScaledGemm:
    """As a `lang.BlockGemm`, but after the two operands it takes their scales: A's for each block, and then B's."""

    def __init__(self, whole: lang.BlockGemm, of_block: lang.BlockGemm) -> None:
        self._of_block = of_block
        self.block_starts = range(0, whole.a_distribution.lengths[1], of_block.a_distribution.lengths[1])
        self.a_distribution, self.b_distribution = whole.a_distribution, whole.b_distribution
        self.c_distribution = whole.c_distribution
        self.instruction_family, self.instruction_shape = whole.instruction_family, whole.instruction_shape
        self.instruction_count, self.precision = whole.instruction_count, whole.precision

    def zeros(self) -> lang.Tile:
        return lang.make_tile(self.c_distribution, "float32", 0, "acc")

    def __call__(self, c: lang.Tile, a: lang.Tile, b: lang.Tile, *scales: lang.Tile) -> None:
        depth, blocks = self.block_starts.step, len(self.block_starts)
        for number, k in enumerate(self.block_starts):
            sums = self._of_block.zeros()
            self._of_block(sums, *(lang.slice_tile(tile, (0, k), (tile.shape[0], depth)) for tile in (a, b)))
            c += scaled(sums, scales[number::blocks])
