"""ck_tile's pipelines, in which every warp both copies and multiplies.

For K tile i, G(i) loads global memory, W(i) writes LDS, R(i) reads LDS and X(i) multiplies; | is a barrier.
"""

from collections.abc import Iterator
from typing import Self

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.fields import at_least, one_of, plain
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines.base import EpilogueFunction, GemmPipeline
from pytile.gemm.pipelines.hints import interleave, keep_order_but_of_products
from pytile.gemm.pipelines.scales import scale_bytes
from pytile.gemm.pipelines.single_role_cost import spare_registers, stage_bytes
from pytile.gemm.pipelines.staging import Operands, Product, assign, block_gemm
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork, WorkItem

Refinement = tuple[TileGemmShape, GemmPipeline, TileGemmTraits]


class SingleRolePipeline(GemmPipeline):
    """The epilogue reuses the main loop's LDS."""

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return stage_bytes(shape, case.dtype) + scale_bytes(shape, case.problem)

    def __call__(self, work: GemmWork) -> None:
        gemm = block_gemm(work)
        for item in work.items():
            accumulator = gemm.zeros()
            with lang.lds_scope(), lang.when(item.steps > 0):
                self._main_loop(work, item, gemm, accumulator)
            work.finish(item, accumulator)

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        raise NotImplementedError

    def list_refinements(self, shape: TileGemmShape, traits: TileGemmTraits) -> Iterator[Refinement]:
        """The other schedules, which take the same shapes, and the traits that the cost does not know."""
        yield shape, GemmPipelineCompV4(), traits
        yield shape, GemmPipelineAsync(), traits
        yield shape, GemmPipelineMem(), traits
        yield shape, GemmPipelineMem("interwave"), traits
        yield shape, GemmPipelineV1(), traits
        yield shape, self, attrs.evolve(traits, transpose_c=not traits.transpose_c)
        yield shape, self, attrs.evolve(traits, blocks_per_cu=2)


def neighbouring_stages(stages: int | None) -> list[int]:
    """One fewer and one more, for the tuner. A ring needs two."""
    if stages is None:
        return []
    return [count for count in (stages - 1, stages + 1) if count >= 2]


def reclaim_lds(work: GemmWork) -> None:
    """Goes before an item's first LDS write, when the item before may still be reading."""
    if work.has_many_items:
        lang.block_sync_lds()


@attrs.frozen
class GemmPipelineV1(SingleRolePipeline):
    """One tile in flight: G(0) W(0), then G(i+1) | R(i) X(i) | W(i+1) for each i but the last, which is | R X."""

    sums_over_k = True
    applies_scales = True

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        operands = Operands(work, item)
        fetched = operands.load(0)
        reclaim_lds(work)
        operands.write(fetched)
        for step in lang.range(item.steps - 1):
            fetched = operands.load(step + 1)
            lang.block_sync_lds()
            gemm(accumulator, *operands.read(gemm))
            lang.block_sync_lds()
            operands.write(fetched)
        lang.block_sync_lds()
        gemm(accumulator, *operands.read(gemm))


@attrs.frozen
class GemmPipelineMem(SingleRolePipeline):
    """For problems that memory limits: S tiles in flight in registers, enough for about 32 KiB, from 2 to 8.

    G(0) W(0) G(1) ... G(S-1), then | R(i) X(i) | W(i+1) G(i+S), unrolled S times; the tail's steps omit G. "interwave"
    reads and multiplies a warp tile's K at a time, at raised priority, so that one wave's reads overlap another's X.
    """

    scheduler: str = attrs.field(default="intrawave", validator=one_of("intrawave", "interwave"))

    sums_over_k = True
    applies_scales = True

    def _tiles_in_flight(self, shape: TileGemmShape, dtype: lang.DType) -> int:
        blocks = max(1, 4 // shape.num_warps)  # that share a compute unit's 32 KiB
        return min(8, max(2, lang.ceil_div(32768 // blocks, stage_bytes(shape, dtype))))

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        return spare_registers(shape, case, fetched_tiles=self._tiles_in_flight(shape, case.dtype))

    def _multiply(self, work: GemmWork, operands: Operands, accumulator: lang.Tile, frees_lds: bool = True) -> None:
        lang.block_sync_lds()
        if self.scheduler == "intrawave":
            gemm = block_gemm(work)
            gemm(accumulator, *operands.read(gemm))
            if frees_lds:
                lang.block_sync_lds()
            return
        assert work.shape.warp_tile is not None
        depth = work.shape.warp_tile[2]
        whole = work.shape.block_tile[2]
        gemm = block_gemm(work, depth)
        for k in range(0, whole, depth):
            fragments = operands.read(gemm, k=k)
            lang.schedule_hint("sched_barrier", [0])
            if frees_lds and k + depth == whole:
                lang.block_sync_lds()
            elif k:
                lang.schedule_hint("s_barrier", [])
            lang.schedule_hint("s_setprio", [1])
            gemm(accumulator, *fragments)
            lang.schedule_hint("sched_barrier", [0])
            lang.schedule_hint("s_setprio", [0])

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        operands = Operands(work, item)
        depth = self._tiles_in_flight(work.shape, work.a.dtype)
        fetched = [operands.load(0)]
        reclaim_lds(work)
        operands.write(fetched[0])
        fetched += [operands.load(step) for step in range(1, depth)]
        hot = lang.let("hot_steps", lang.maximum(item.steps - 1, 0) // depth * depth)
        for first in lang.range(0, hot, depth):
            for at in range(depth):
                self._multiply(work, operands, accumulator)
                operands.write(fetched[(at + 1) % depth])
                assign(fetched[at], operands.load(first + at + depth))
        for at in range(1, depth):
            with lang.when(hot + at < item.steps):
                self._multiply(work, operands, accumulator)
                operands.write(fetched[at])
        self._multiply(work, operands, accumulator, frees_lds=False)


def _refill(operands: Operands, fetched: list[lang.FetchedTile], step: lang.Index) -> None:
    """Writes the tiles, and loads that step's in their place. On AMD, A's loads start before B's are waited for."""
    if lang.target().vendor != "amd":
        operands.write(fetched)
        assign(fetched, operands.load(step))
        return
    step = operands.clamped(step)
    for part, tile in zip(operands.parts, fetched):
        part.write(tile.finish())
        tile.assign(part.load(step))
        keep_order_but_of_products()


@attrs.frozen
class GemmPipelineCompV3(SingleRolePipeline):
    """Two tiles in flight with one LDS buffer, which is enough because tile i is in registers when i + 1 overwrites it.

    G(0) W(0) G(1) | R(0), then | W(i+1) G(i+2) X(i) | R(i+1) for each i but the last, which is just X.
    """

    sums_over_k = True
    applies_scales = True

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        operands = Operands(work, item)
        fetched = operands.load(0)
        reclaim_lds(work)
        _refill(operands, fetched, 1)
        lang.block_sync_lds()
        fragments = operands.read(gemm)
        lang.schedule_hint("sched_barrier", [0])
        for step in lang.range(item.steps - 1):
            lang.block_sync_lds()
            _refill(operands, fetched, step + 2)
            gemm(accumulator, *fragments)
            lang.block_sync_lds()
            assign(fragments, operands.read(gemm))
            interleave(gemm, fetched, fragments)
        gemm(accumulator, *fragments)


@attrs.frozen
class GemmPipelineCompV4(SingleRolePipeline):
    """Two LDS buffers and two sets of fragments, which leaves one barrier in a step.

    G(0) W(0) G(1) | R(0) W(1) G(2), then | R(i+1) W(i+2) G(i+3) X(i) in pairs, then the one or two tiles that are left.
    """

    sums_over_k = True
    applies_scales = True

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return 2 * super().estimate_lds_bytes(shape, case)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        return spare_registers(shape, case, fragment_sets=2)

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        operands = Operands(work, item, stages=2)
        fetched = operands.load(0)
        reclaim_lds(work)
        operands.write(fetched, 0)
        assign(fetched, operands.load(1))
        lang.block_sync_lds()
        even = operands.read(gemm, 0)
        operands.write(fetched, 1)
        assign(fetched, operands.load(2))
        lang.schedule_hint("sched_barrier", [0])
        for step in lang.range(0, item.steps - 2, 2):
            lang.block_sync_lds()
            odd = operands.read(gemm, 1)
            operands.write(fetched, 0)
            assign(fetched, operands.load(step + 3))
            gemm(accumulator, *even)
            interleave(gemm, fetched, odd, reads_first=True)
            lang.block_sync_lds()
            assign(even, operands.read(gemm, 0))
            operands.write(fetched, 1)
            assign(fetched, operands.load(step + 4))
            gemm(accumulator, *odd)
            interleave(gemm, fetched, even, reads_first=True)
        gemm(accumulator, *even)
        with lang.when(item.steps % 2 == 0):
            lang.block_sync_lds()
            gemm(accumulator, *operands.read(gemm, 1))


@attrs.frozen
class GemmPipelineAsync(SingleRolePipeline):
    """Copies C(i) go straight to a ring of S `stages` in LDS, and take no registers.

    C(0) ... C(S-2), then for each i: wait for C(i) | C(i+S-1) R(i) X(i).
    """

    stages: int | None = attrs.field(default=None, converter=plain, validator=at_least(2))

    sums_over_k = True
    applies_scales = True

    def list_refusals(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        reasons = super().list_refusals(shape, case)
        if not case.target.has("async_copy"):
            reasons.insert(0, f"GemmPipelineAsync copies straight to LDS, which {case.target} cannot.")
        if case.problem.is_scaled or any(map(lang.is_computed, (case.problem.a, case.problem.b))):
            reasons.append(
                "GemmPipelineAsync copies straight to LDS, and a quantized operand, or one with a function, has to "
                "pass through registers."
            )
        return reasons

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return (self.stages or 2) * stage_bytes(shape, case.dtype)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        return spare_registers(shape, case, fetched_tiles=0)

    def fill_open_fields(
        self,
        shape: TileGemmShape,
        case: GemmCase,
        sizes: GemmSizes,
        epilogue: ep.EpilogueChainer | EpilogueFunction | None,
    ) -> Self:
        fitting = min(case.target.lds_bytes, 96 * 1024) // stage_bytes(shape, case.dtype)
        return attrs.evolve(self, stages=self.stages or max(2, min(4, fitting)))

    def list_refinements(self, shape: TileGemmShape, traits: TileGemmTraits) -> Iterator[Refinement]:
        yield from super().list_refinements(shape, traits)
        for stages in neighbouring_stages(self.stages):
            yield shape, attrs.evolve(self, stages=stages), traits

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        stages = self.stages or 2
        operands = Operands(work, item, stages, is_direct=True)
        reclaim_lds(work)
        for early in range(stages - 1):
            operands.copy(early, early)
        for step in lang.range(item.steps):
            lang.wait_group("copy", stages - 2)
            lang.block_sync_lds()
            operands.copy(step + stages - 1, lang.let("free_stage", (step + stages - 1) % stages))
            gemm(accumulator, *operands.read(gemm, lang.let("stage", step % stages)))
        lang.wait_group("copy")
