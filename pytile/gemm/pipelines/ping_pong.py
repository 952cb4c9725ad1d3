"""Two halves of a block take turns at the matrix units, so their overlap needs no compiler's schedule."""

from collections.abc import Callable, Iterable
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import comp_v6_cost as cost
from pytile.gemm.pipelines.feeds import RegisterFeed
from pytile.gemm.pipelines.single_role import SingleRolePipeline, reclaim_lds
from pytile.gemm.pipelines.single_role_cost import divides
from pytile.gemm.pipelines.staging import Product
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork, WorkItem

_WARPS = 8  # two for each SIMD, one of either half
_BUFFERS = 2


def for_ping_pong(shape: TileGemmShape) -> TileGemmShape | None:
    """The same tile of the result on eight warps, half as deep so that two buffers take the LDS of one."""
    assert shape.warp_tile is not None
    m, n, k = shape.block_tile
    tile, warps = (m, n, k // 2), (4, 2, 1) if m >= n else (2, 4, 1)
    return TileGemmShape(tile, warps, shape.warp_tile) if k > 1 and divides(tile, warps, shape.warp_tile) else None


def _multiply(
    gemm: Product, accumulator: lang.Tile, fragments: list[lang.Tile], next_phase: Callable[[], None]
) -> None:
    """A phase of its own. The hints keep the compiler from moving products out of it."""
    lang.schedule_hint("sched_barrier", [0])
    next_phase()
    lang.schedule_hint("s_setprio", [1])
    lang.schedule_hint("sched_barrier", [0])
    gemm(accumulator, *fragments)
    lang.schedule_hint("sched_barrier", [0])
    lang.schedule_hint("s_setprio", [0])
    next_phase()
    lang.schedule_hint("sched_barrier", [0])


@attrs.frozen
class GemmPipelinePingPong(SingleRolePipeline):
    """Eight warps, of which four multiply while the other four copy, and then the other way round.

    A step is R(i) W(i+1) G(i+2) | X(i) |, with two LDS buffers, and `lang.staggered` keeps the second half a phase
    behind. A shape that gives `block_warps` may have any even number.
    """

    sums_over_k = True
    applies_scales = True

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        feed = RegisterFeed(work, item, in_flight=1, buffers=_BUFFERS)
        reclaim_lds(work)
        feed.start()
        lang.block_sync_lds()
        with lang.staggered() as next_phase:
            last = lang.maximum(item.steps - 1, 0)
            for turn in lang.range(last):
                fragments = feed.read(gemm, turn, 0)
                feed.refill(turn, 0)
                _multiply(gemm, accumulator, fragments, next_phase)
            gemm(accumulator, *feed.read(gemm, last, 0))

    def choose_traits(self) -> TileGemmTraits:
        """Pads cost its loop nothing."""
        return TileGemmTraits(pad_m=True, pad_n=True, pad_k=True)

    def list_candidates(self, case: GemmCase) -> Iterable[tuple[TileGemmShape, Self]]:
        usual = list(super().list_candidates(case))
        return [(shape, pipeline) for shape, pipeline in usual if shape.num_warps == _WARPS] or usual

    def list_refusals(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        reasons = super().list_refusals(shape, case)
        if shape.num_warps % 2:
            reasons.append(
                f"GemmPipelinePingPong halves a block's warps, and block_warps={shape.block_warps} has "
                f"{shape.num_warps}; use an even number, best {_WARPS}."
            )
        return reasons

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return _BUFFERS * super().estimate_lds_bytes(shape, case)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        return cost.spare_registers(shape, case, fragment_tiles=1, fetched_tiles=1)

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64] | float:
        return cost.cycles(shape, case, sizes)
