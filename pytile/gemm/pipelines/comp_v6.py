"""The default on AMD: its loop has little but the loads, the LDS accesses and the matrix instructions themselves."""

from collections.abc import Iterable, Iterator
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.fields import at_least, plain
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import comp_v6_cost as cost
from pytile.gemm.pipelines import hints
from pytile.gemm.pipelines.feeds import DirectFeed, Feed, RegisterFeed, take_turns
from pytile.gemm.pipelines.ping_pong import GemmPipelinePingPong, for_ping_pong
from pytile.gemm.pipelines.single_role import (
    GemmPipelineCompV3,
    Refinement,
    SingleRolePipeline,
    reclaim_lds,
)
from pytile.gemm.pipelines.staging import Product, assign, block_gemm
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork, WorkItem

_REGISTERS_FOR_SLICES_OF_SCALES = 8


class _Steps:
    """A work item's steps. Between two of them, the next tile's first slice is in registers."""

    def __init__(self, work: GemmWork, feed: Feed, in_flight: int, accumulator: lang.Tile) -> None:
        depth = cost.slice_depth(work.shape, work.a.dtype, lang.target())
        self._later_slices = range(depth, work.shape.block_tile[2], depth)
        self._gemm = block_gemm(work, depth)
        self._feed = feed
        self._in_flight = in_flight
        self._accumulator = accumulator
        self._first_slice = feed.read(self._gemm, 0, 0)

    def _up_to_last_slice(self, place: lang.Index) -> list[lang.Tile]:
        current = self._first_slice
        for k in self._later_slices:
            hints.await_reads()
            following = self._feed.read(self._gemm, place, k)
            hints.start_reads_first(self._gemm)
            self._gemm(self._accumulator, *current)
            hints.reads_among_products(self._gemm, self._feed.operands)
            current = following
        return current

    def take(self, turn: lang.Index, place: int) -> None:
        last_slice = self._up_to_last_slice(place)
        lang.block_sync_lds()
        self._feed.refill(turn, place)
        self._gemm(self._accumulator, *last_slice)
        self._feed.wait()
        lang.block_sync_lds()
        assign(self._first_slice, self._feed.read(self._gemm, (place + 1) % self._in_flight, 0))
        hints.refill_among_products(self._gemm, self._feed.operands)

    def take_last(self, place: lang.Index) -> None:
        self._gemm(self._accumulator, *self._up_to_last_slice(place))


@attrs.frozen
class GemmPipelineCompV6(SingleRolePipeline):
    """Multiplies a K tile in slices, and reads each from LDS while it multiplies the one before.

    A step is R X for each slice but the last, then | W(i+1) G(i+1+T) X | R(i+1) of the first slice. T is
    `tiles_in_flight`, and the loop is unrolled T times. ck_tile has 2, for which the largest tiles lack the registers.
    On gfx950, if T is 2 or more and the operands are plain, aligned and of 8 or 16 bits, copies C(i+T) straight to T
    buffers in LDS take the place of W and G.

    A tile that K cuts short is multiplied first, so the loop computes no masks.
    """

    tiles_in_flight: int | None = attrs.field(default=None, converter=plain, validator=at_least(1))

    sums_over_k = True
    applies_scales = True

    # ---- The kernel ----

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        in_flight = self.tiles_in_flight or 1
        is_direct = cost.copies_directly(work.problem, work.shape, work.traits, lang.target(), in_flight)
        feed: Feed = DirectFeed(work, item, in_flight) if is_direct else RegisterFeed(work, item, in_flight)
        reclaim_lds(work)
        feed.start()
        lang.block_sync_lds()
        steps = _Steps(work, feed, in_flight, accumulator)
        steps.take_last(take_turns(item, in_flight, steps.take))
        feed.finish()

    # ---- Candidates ----

    def choose_traits(self) -> TileGemmTraits:
        """Pads cost its loop nothing. One that was left out would refuse sizes that the first release's tile took."""
        return TileGemmTraits(pad_m=True, pad_n=True, pad_k=True)

    def list_candidates(self, case: GemmCase) -> Iterable[tuple[TileGemmShape, Self]]:
        if case.pipeline_is_open and not _serves_unasked(case):
            return []
        shapes = [_with_best_warp_tile(shape, case) for shape, _ in super().list_candidates(case)]
        return [(shape, self._filled(shape, case)) for shape in shapes]

    def _filled(self, shape: TileGemmShape, case: GemmCase) -> Self:
        in_flight = self.tiles_in_flight or (2 if _is_direct(shape, case, in_flight=2) else 1)
        return attrs.evolve(self, tiles_in_flight=in_flight)

    # ---- Resources and cost ----

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        in_flight = self.tiles_in_flight or 1
        buffers = in_flight if _is_direct(shape, case, in_flight) else 1
        return buffers * super().estimate_lds_bytes(shape, case)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        if case.problem.is_scaled:  # sums that are scaled have to stay in the ordinary registers
            return super().estimate_spare_registers(shape, case) - _REGISTERS_FOR_SLICES_OF_SCALES
        in_flight = self.tiles_in_flight or 1
        two_slices = min(1, 2 * cost.slice_depth(shape, case.dtype, case.target) / shape.block_tile[2])
        return cost.spare_registers(shape, case, two_slices, 0 if _is_direct(shape, case, in_flight) else in_flight)

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64] | float:
        if case.problem.is_scaled:
            return super().estimate_cycles(shape, case, sizes)
        return cost.cycles(shape, case, sizes)

    def list_refinements(self, shape: TileGemmShape, traits: TileGemmTraits) -> Iterator[Refinement]:
        in_flight = self.tiles_in_flight or 1
        for other in (in_flight - 1, in_flight + 1):
            if other:
                yield shape, attrs.evolve(self, tiles_in_flight=other), traits
        yield shape, GemmPipelineCompV3(), traits
        if halved := for_ping_pong(shape):
            yield halved, GemmPipelinePingPong(), traits
        yield from super().list_refinements(shape, traits)


def _is_direct(shape: TileGemmShape, case: GemmCase, in_flight: int) -> bool:
    return all(cost.copies_directly(each, shape, case.traits, case.target, in_flight) for each in case.problems)


def _with_best_warp_tile(shape: TileGemmShape, case: GemmCase) -> TileGemmShape:
    """With gfx950's larger instruction for 8-bit floats, LLVM spills the sums of the largest tiles after the loop."""
    is_open = case.shape is None or case.shape.warp_tile is None
    is_plain_float8 = case.dtype.name.startswith("float8") and _is_direct(shape, case, in_flight=2)
    if not is_open or not is_plain_float8:
        return shape
    smaller = max(each for each in case.target.matrix_shapes(case.dtype) if each[0] == 16)
    return attrs.evolve(shape, warp_tile=smaller) if shape.block_tile[2] % smaller[2] == 0 else shape


def _serves_unasked(case: GemmCase) -> bool:
    """A plan refuses what its tile does not divide, so under a pad of False the tile stays the first release's."""
    traits = case.traits
    has_promise = False in (traits.pad_m, traits.pad_n, traits.pad_k)
    return case.target.vendor == "amd" and not (has_promise and case.shape is None)
