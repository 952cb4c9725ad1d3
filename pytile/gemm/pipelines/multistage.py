"""The default for fp32 where neither MFMA nor wgmma takes it: a thread's sums leave few registers for the operands."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import epilogue as ep
from pytile import lang
from pytile.fields import at_least, plain
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import multistage_cost as cost
from pytile.gemm.pipelines.base import EpilogueFunction
from pytile.gemm.pipelines.hints import keep_order_but_of_products
from pytile.gemm.pipelines.single_role import Refinement, SingleRolePipeline, neighbouring_stages, reclaim_lds
from pytile.gemm.pipelines.staging import Operand, Product, Scales, assign, block_gemm, list_scales
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork, WorkItem


class _Feed:
    """Brings an item's K tiles to a ring of stages. Each operand takes one of the ways that `cost.way_of` names."""

    def __init__(self, work: GemmWork, item: WorkItem, stages: int) -> None:
        self._item = item
        self._stages = stages
        self._is_masked = bool(work.traits.pad_k)
        self._operands: list[Operand | Scales] = []
        self._direct: list[Operand] = []
        self._parked: dict[Operand, lang.TensorView] = {}
        self._fetched: dict[Operand | Scales, lang.FetchedTile] = {}
        for side, view in enumerate((work.a, work.b)):
            way = cost.way_of(view, lang.target(), work.problem.precision)
            operand = Operand(work, item, side, stages, is_direct=way == "direct")
            self._operands.append(operand)
            held = operand.distribution
            if way == "direct":
                self._direct.append(operand)
            # A thread may read back only what it has copied itself, and of threads that hold the same only one copies.
            elif way == "parked" and held.warps * held.lanes * held.slots == math.prod(held.lengths):
                self._parked[operand] = lang.allocate_lds(operand.lengths, view.dtype, "parked", stages - 1)
            else:
                self._fetched[operand] = operand.load(0)
        for scales in list_scales(work, item, stages):
            self._operands.append(scales)
            self._fetched[scales] = scales.load(0)
        self._has_copies = bool(self._direct or self._parked)

    def _within_k(self, step: lang.Index) -> lang.Index:
        """The loop has no branches, so it prefetches past its last tile. Without masks, it fetches that one again."""
        if self._is_masked:
            return step
        return lang.let("prefetched", lang.minimum(step, lang.maximum(self._item.steps - 1, 0)))

    def _parking(self, operand: Operand, step: lang.Index) -> lang.TileWindow:
        place = self._parked[operand].stage(step % (self._stages - 1))
        return lang.make_tile_window(place, operand.lengths, distribution=operand.distribution)

    def start_copies(self, step: lang.Index) -> None:
        if not self._has_copies:
            return
        source_step = self._within_k(step)
        for operand in self._direct:
            operand.copy(source_step, step % self._stages)
        for operand in self._parked:
            source = operand.window(source_step)
            lang.async_load_tile(self._parking(operand, step), source, operand.distribution)
        lang.commit_group("copy")

    def complete(self, step: lang.Index, stage: lang.Index) -> None:
        """Puts the tile of a step within every thread's reach.

        The next loads start before the barrier, since the compiler would otherwise put them off until they are needed.
        """
        # AMD counts its loads, so A's can start again before B's are waited for.
        fetched = list(self._fetched.items())
        for together in [[each] for each in fetched] if lang.target().vendor == "amd" else [fetched]:
            for operand, tile in together:
                operand.write(tile.finish(), stage)
            for operand, tile in together:
                tile.assign(operand.load(self._within_k(step + 1)))
            keep_order_but_of_products()
        if self._has_copies:
            lang.wait_group("copy", self._stages - 2)
        for operand in self._parked:
            operand.write(lang.load_tile(self._parking(operand, step)), stage)
        lang.block_sync_lds()

    def read(self, gemm: Product, stage: lang.Index, k: int) -> list[lang.Tile]:
        return [tile for operand in self._operands for tile in operand.read(gemm, stage, k)]

    def drain(self) -> None:
        if self._has_copies:
            lang.wait_group("copy")


@attrs.frozen
class GemmPipelineMultistage(SingleRolePipeline):
    """Multiplies a K tile in slices of the warp tile's K, and reads each slice from LDS while it multiplies the last.

    Tiles pass through a ring of S `stages`, with one barrier in a step: C(i+S-1), R X for each slice but the last,
    W(i+1) G(i+2) | R X. On NVIDIA fp32 takes the copies C, and anything else takes G and W.
    """

    stages: int | None = attrs.field(default=None, converter=plain, validator=at_least(2))

    sums_over_k = True
    applies_scales = True

    # ---- The kernel ----

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: Product, accumulator: lang.Tile) -> None:
        assert work.shape.warp_tile is not None
        stages = self.stages or 2
        depth = work.shape.warp_tile[2]
        one_slice = block_gemm(work, depth)
        feed = _Feed(work, item, stages)
        reclaim_lds(work)
        for early in range(stages - 1):
            feed.start_copies(early)
        feed.complete(0, 0)
        first_slice = feed.read(one_slice, 0, 0)
        for step in lang.range(item.steps):
            stage, next_stage = lang.let("stage", step % stages), lang.let("next_stage", (step + 1) % stages)
            feed.start_copies(step + stages - 1)
            current = first_slice
            for k in range(depth, work.shape.block_tile[2], depth):
                following = feed.read(one_slice, stage, k)
                one_slice(accumulator, *current)
                current = following
            feed.complete(step + 1, next_stage)
            following = feed.read(one_slice, next_stage, 0)
            one_slice(accumulator, *current)
            assign(first_slice, following)
        feed.drain()

    def default_epilogue(
        self, function: EpilogueFunction | None, shape: TileGemmShape, problem: GemmProblem
    ) -> ep.EpilogueChainer:
        if cost.is_outer_product(shape) and problem.out.dtype.itemsize == 4 and lang.vector_bytes(problem.out, 2) == 16:
            return ep.Default2DEpilogue(function)  # a thread's sums are whole vectors already
        return super().default_epilogue(function, shape, problem)

    # ---- Candidates ----

    def choose_traits(self) -> TileGemmTraits:
        """Its tiles are not those of the first release, so a pad that was left out would refuse other sizes."""
        return TileGemmTraits(pad_m=True, pad_n=True, pad_k=True)

    def list_candidates(self, case: GemmCase) -> Iterable[tuple[TileGemmShape, Self]]:
        if case.pipeline_is_open and not _serves_unasked(case):
            return []
        if not cost.knows(case):
            return super().list_candidates(case)
        return [(shape, self) for shape in cost.list_shapes(case.shape, case.precision, case.target.vendor)]

    # ---- Resources and cost ----

    def choose_blocks_per_cu(self, shape: TileGemmShape, case: GemmCase) -> int:
        return cost.resident_blocks(shape, self.stages or 2, case) if cost.knows(case) else 1

    def _stages(self, shape: TileGemmShape, case: GemmCase) -> int:
        return self.stages or cost.usual_stages(shape, case)

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return cost.lds_bytes(shape, self._stages(shape, case), case)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        if not cost.knows(case):
            return super().estimate_spare_registers(shape, case)
        allowed = case.target.registers_per_thread(shape.num_warps * (case.traits.blocks_per_cu or 1))
        return allowed - cost.registers(shape, case)

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64] | float:
        if not cost.knows(case):
            return super().estimate_cycles(shape, case, sizes)
        return cost.cycles(shape, self._stages(shape, case), case, sizes)

    # ---- Once a candidate has won ----

    def fill_open_fields(
        self,
        shape: TileGemmShape,
        case: GemmCase,
        sizes: GemmSizes,
        epilogue: ep.EpilogueChainer | EpilogueFunction | None,
    ) -> Self:
        return attrs.evolve(self, stages=self._stages(shape, case))

    def list_refinements(self, shape: TileGemmShape, traits: TileGemmTraits) -> Iterator[Refinement]:
        for stages in neighbouring_stages(self.stages):
            yield shape, attrs.evolve(self, stages=stages), traits
        if traits.blocks_per_cu and traits.blocks_per_cu > 1:
            yield shape, self, attrs.evolve(traits, blocks_per_cu=traits.blocks_per_cu - 1)


def _serves_unasked(case: GemmCase) -> bool:
    """Not where a pad of False is given with an open tile: a plan refuses what its tile does not divide, so that tile
    has to stay the first release's.
    """
    traits = case.traits
    has_promise = False in (traits.pad_m, traits.pad_n, traits.pad_k)
    return cost.knows(case) and not (has_promise and case.shape is None and case.precision == "exact")
