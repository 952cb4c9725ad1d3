"""Hopper's pipeline: a producer fills a ring of LDS stages by TMA, and consumers multiply them by wgmma."""

import math
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import epilogue as ep
from pytile import lang
from pytile.fields import at_least, flag, one_of, plain, spec_repr
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import warp_specialized_cost as cost
from pytile.gemm.pipelines.base import EpilogueFunction, GemmPipeline, through_lds, why_scales_change_too_soon
from pytile.gemm.pipelines.bulk_epilogue import WARP_ROWS
from pytile.gemm.pipelines.scales import band_columns, registers_for_scales
from pytile.gemm.pipelines.single_role import Refinement, neighbouring_stages
from pytile.gemm.pipelines.single_role_cost import warps_along
from pytile.gemm.pipelines.warp_specialized_constants import constants_for
from pytile.gemm.pipelines.warp_specialized_epilogue import (
    Room,
    bulk_chain,
    epilogue_lds_bytes,
    whole_stage_bytes,
    with_bulk_stores,
)
from pytile.gemm.pipelines.warp_specialized_kernel import PRODUCER_WARPS, Settings, WarpSpecializedKernel
from pytile.gemm.pipelines.warp_specialized_l2 import band_rows, worth_streaming
from pytile.gemm.pipelines.warp_specialized_layouts import layouts_of
from pytile.gemm.pipelines.warp_specialized_operands import gathered
from pytile.gemm.pipelines.warp_specialized_tiles import (
    PANEL_COLUMNS,
    WGMMA_K_BYTES,
    b_lands_along_n,
    has_promise,
    is_fed_by_tma,
    is_gathered_quickly,
    list_shapes,
    list_tiles,
    padded,
    padded_problems,
    padding_of,
    panel_and_depth,
    turned_rows,
    why_each_gathered,
    why_ever_gathered,
)
from pytile.gemm.pipelines.warp_specialized_turning import must_be_turned
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork

_INT8 = lang.element_type("int8")
_FLOAT8 = (lang.element_type("float8_e4m3fn"), lang.element_type("float8_e5m2"))
_WGMMA_TYPES = (lang.element_type("float16"), lang.element_type("bfloat16"), _INT8, *_FLOAT8)
_MOST_STAGES = 8
_RESERVED_LDS_BYTES = 2048  # for barriers and alignment
_USUAL_LDS_BYTES = 227 * 1024 - _RESERVED_LDS_BYTES

# Registers of a thread.
_SPARE_REGISTERS = 24  # the least that a consumer needs beside its accumulators
_STORING_REGISTERS = 32  # that it was seen to need so as not to spill
_FUSED_REGISTERS = 90  # and with an epilogue
_GATE_REGISTERS = 48  # with a gate that reads no matrix, and 8 more for each of its arrays
_PLAIN_STORE_REGISTERS = 44  # more, where TMA cannot store the result
_WGMMA_REGISTERS = 26  # that one instruction needs beside its own, before setmaxnreg counts
_PRODUCER_REGISTERS = 24
_SEARCHING_REGISTERS = 40  # for a tile's group
_SCALING_REGISTERS = 40  # to bring scales; with a search, 16 more
_GATHERING_REGISTERS = 72
_GATHERED_CONSUMER_REGISTERS = 72  # beside its accumulators, where the producer could use the rest


@attrs.frozen(kw_only=True, repr=False)
class GemmPipelineWarpSpecialized(GemmPipeline):
    """`block_warps` counts the consumers, and four more warps produce. An operand that TMA cannot read is gathered.

    The blocks of a `cluster` stack along M, and each fetches a share of B for all. With `pingpong`, two teams of
    `block_warps` take tiles in turn, so that one's epilogue hides behind the other's main loop. `stream_a` and
    `stream_b` say that an operand passes through only once, so that L2 should evict it first.

    wgmma sums 8-bit floats with fewer bits than fp32 has, so each K tile's sum is added to a second accumulator.
    `fast_accumulate` saves those registers and that time, and loses accuracy as K grows.
    """

    stages: int | None = attrs.field(default=None, converter=plain, validator=at_least(2))
    cluster: int | None = attrs.field(default=None, converter=plain, validator=one_of(1, 2, 4))
    pingpong: bool | None = attrs.field(default=None, validator=flag)
    stream_a: bool | None = attrs.field(default=None, validator=flag)
    stream_b: bool | None = attrs.field(default=None, validator=flag)
    fast_accumulate: bool | None = attrs.field(default=None, validator=flag)

    sums_over_k = True
    applies_scales = True
    __repr__ = spec_repr

    # ---- The kernel ----

    def __call__(self, work: GemmWork) -> None:
        assert self.stages is not None
        lds_bytes = self.stages * whole_stage_bytes(work.shape, work.problem)
        lds_bytes += epilogue_lds_bytes(work.epilogue, work.shape, work.problem, self._teams)
        holds_tiles = any(gathered(work.shape, work.a, work.b)) or any(map(must_be_turned, (work.a, work.b)))
        settings = Settings(
            stages=self.stages,
            cluster=self.cluster_size,
            teams=self._teams,
            stream_a=bool(self.stream_a),
            stream_b=bool(self.stream_b),
            promotes=self._promotes(work.a.dtype),
            prefetches=lds_bytes <= lang.target().lds_bytes - _RESERVED_LDS_BYTES,
            registers=self._registers(work.shape, holds_tiles, work.problem),
        )
        WarpSpecializedKernel(settings, work).trace()

    def launch_warps(self, shape: TileGemmShape) -> int:
        return PRODUCER_WARPS + self._teams * shape.num_warps

    @property
    def cluster_size(self) -> int:
        return self.cluster or 1

    def pad_problem(
        self, problem: GemmProblem, shape: TileGemmShape, traits: TileGemmTraits, is_fused: bool
    ) -> GemmProblem:
        return padded(problem, panel_and_depth(shape), traits, is_fused).problem

    def default_epilogue(
        self, function: EpilogueFunction | None, shape: TileGemmShape, problem: GemmProblem
    ) -> ep.EpilogueChainer:
        return bulk_chain(function, shape, problem, self._room) or super().default_epilogue(function, shape, problem)

    def choose_sink(self, chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem) -> ep.EpilogueChainer:
        in_bulk = with_bulk_stores(chain.with_sink(ep.Default2DEpilogue()), shape, problem, self._room)
        return in_bulk or chain.with_sink(through_lds(None, problem))

    @property
    def _room(self) -> Room:
        return Room(_USUAL_LDS_BYTES, self._teams, self.stages)

    @property
    def _teams(self) -> int:
        return 2 if self.pingpong else 1

    def _promotes(self, dtype: lang.DType) -> bool:
        return dtype in _FLOAT8 and not self.fast_accumulate

    def _warpgroups(self, shape: TileGemmShape) -> int:
        return lang.ceil_div(self.launch_warps(shape), 4)

    def _starting_registers(self, shape: TileGemmShape) -> int:
        return min(256, 512 // self._warpgroups(shape) // 8 * 8)

    def _registers(
        self, shape: TileGemmShape, holds_tiles: bool, problem: GemmProblem | None = None
    ) -> tuple[int, int]:
        """A producer's and a consumer's, out of the block's. A producer `holds_tiles` to gather or turn them."""
        start = self._starting_registers(shape)
        consumers = self._warpgroups(shape) - 1
        shared = start * (consumers + 1)
        least_for_producer = _GATHERING_REGISTERS if holds_tiles else _producers_own_registers(problem)
        consumer = min(256, (shared - least_for_producer) // consumers // 8 * 8)
        m, n, _ = shape.block_tile
        scales_each_step = problem is not None and problem.scales_change_along_k
        has_one_accumulator = shape.warp_tile is not None and shape.warp_tile[2] == 16 and not scales_each_step
        if holds_tiles and has_one_accumulator:
            # The producer keeps each row's place in registers, so it gets what the consumers can spare.
            enough = lang.ceil_div(m * n // (32 * shape.num_warps) + _GATHERED_CONSUMER_REGISTERS, 8) * 8
            consumer = min(consumer, max(start, enough))
        return min(start, shared - consumer * consumers), consumer

    # ---- Candidates ----

    def choose_traits(self) -> TileGemmTraits:
        """TMA masks for nothing, so one kernel serves every size."""
        return TileGemmTraits(pad_m=True, pad_n=True, pad_k=True, persistent=True)

    def list_candidates(self, case: GemmCase) -> list[tuple[TileGemmShape, Self]]:
        if not case.pipeline_is_open:
            return self._candidates_of_depth(case, 128)
        if _why_no_wgmma(case):
            return []
        # Unasked, it runs only where no operand passes through registers. A shallower tile is tried where TMA can
        # bring it, and could bring the deeper ones only with more padding, or not at all.
        found: list[tuple[TileGemmShape, Self]] = []
        least_growth = math.inf
        for k_bytes in (128, 64, 32):
            growth = padding_of(case, (PANEL_COLUMNS, k_bytes // case.dtype.itemsize)).growth.get("k", 1)
            if growth >= least_growth:
                continue
            candidates = self._candidates_of_depth(case, k_bytes)
            by_tma = [(shape, pipeline) for shape, pipeline in candidates if is_fed_by_tma(shape, case)]
            if any(not pipeline.list_refusals(shape, case) for shape, pipeline in by_tma):
                found += by_tma
                least_growth = growth
            if k_bytes == 128 and not has_promise(case.traits):
                found += [(shape, pipeline) for shape, pipeline in candidates if is_gathered_quickly(shape, case)]
        return found

    def _candidates_of_depth(self, case: GemmCase, k_bytes: int) -> list[tuple[TileGemmShape, Self]]:
        clusters = [self.cluster] if self.cluster else [1, 2]
        pingpongs = [False, True] if self.pingpong is None else [self.pingpong]
        pipelines = [attrs.evolve(self, pingpong=one, cluster=other) for one in pingpongs for other in clusters]
        return [
            (shape, pipeline)
            for shape, pingpong in list_shapes(case.shape, list_tiles(case), case.dtype.itemsize, k_bytes)
            for pipeline in pipelines
            if pipeline.pingpong == pingpong
        ]

    def list_refusals(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        # Each step takes for granted what the steps before it check.
        reasons = _why_no_wgmma(case) or self._why_wgmma_refuses(shape, case)
        if not reasons:
            reasons = self._why_tma_refuses(shape, case) + self._why_too_few_registers(shape, case)
        return reasons + self._why_grid_refuses(case.traits)

    def _why_wgmma_refuses(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        n = shape.block_tile[1]
        warps_m, warps_n = warps_along(shape)
        depth = WGMMA_K_BYTES // case.dtype.itemsize
        n_step = 16 if case.dtype == _INT8 and n > 32 else 8
        reasons = []
        if warps_m % 4 or warps_n != 1:
            reasons.append(
                f"wgmma stacks groups of 4 warps along M, so block_warps={shape.block_warps} must be (4 x i, 1, 1)."
            )
        if shape.warp_tile != (WARP_ROWS, n, depth) or n % n_step or n > 256:
            reasons.append(
                f"warp_tile={shape.warp_tile} must be wgmma's (16, N, {depth}), with N the block tile's {n}, a "
                "multiple of 8 (16 for int8) up to 256."
            )
        if b_lands_along_n(case) and n % (16 * self.cluster_size):
            in_cluster = f" with cluster={self.cluster}" if self.cluster_size > 1 else ""
            reasons.append(
                f"B is contiguous along N, so the block tile's {n} must be a multiple of {16 * self.cluster_size}"
                f"{in_cluster}."
            )
        if case.traits.transpose_c:
            reasons.append("wgmma's result already runs along N, so transpose_c=True is not offered.")
        if self.fast_accumulate and case.dtype not in _FLOAT8:
            reasons.append(f"fast_accumulate=True is for 8-bit floats, and the operands are {case.dtype}.")
        parts = case.problem.column_parts
        if n % (8 * parts):
            reasons.append(
                f"a thread must hold all {parts} parts of a column, so N = {n} must be a multiple of {8 * parts}."
            )
        if case.problem.scales_change_along_k:
            reasons += why_scales_change_too_soon(shape, case)
            if self.fast_accumulate:
                reasons.append(
                    "each block's sums are scaled into a second accumulator, so fast_accumulate=True is not offered."
                )
        if case.problem.is_scaled and turned_rows(shape, case):
            reasons.append(
                "the producer brings scales, so it cannot turn a 32-bit operand too; make that contiguous along K."
            )
        return reasons

    def _why_tma_refuses(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        _, n, k = shape.block_tile
        a_cause, b_cause = why_each_gathered(shape, case)
        reasons = []
        if self.stream_a and a_cause:
            reasons.append(f"stream_a=True is a hint to TMA, which cannot read a: {a_cause}.")
        if self.stream_b and b_cause:
            reasons.append(f"stream_b=True is a hint to TMA, which cannot read b: {b_cause}.")
        if self.cluster_size == 1:
            return reasons
        # Each block fetches whole panels of B, or whole groups of 8 rows. The first release cut only along N.
        n_step = self.cluster_size * (math.gcd(64, n) if b_lands_along_n(case) else 8)
        share = (n // self.cluster_size, k)
        if n % n_step and b_lands_along_n(case) and not has_promise(case.traits):
            share = (n, k // self.cluster_size)
        elif not b_cause and n % n_step:
            b_cause = f"the block tile's N of {n} is no multiple of {n_step}"
        if share[1] % 8:
            b_cause = f"the block tile's K of {k} is no multiple of {8 * self.cluster_size}"
        if cause := b_cause or why_ever_gathered(shape, case, "b", share):
            reasons.append(f"cluster={self.cluster} shares B out by TMA, but {cause}.")
        return reasons

    def _why_too_few_registers(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        m, n, _ = shape.block_tile
        threads = 32 * shape.num_warps
        copies = 2 if self._promotes(case.dtype) else 1
        needed = copies * (m * n // threads)
        elements = f"2 x {m} x {n}" if copies == 2 else f"{m} x {n}"
        if case.problem.scales_change_along_k:  # a band at a time
            rows, columns = WARP_ROWS * shape.num_warps, band_columns(shape)
            needed, elements = (m * n + rows * columns) // threads, f"({m} x {n} + {rows} x {columns})"
        _, allowed = self._registers(shape, _producer_holds_tiles(shape, case))
        if needed + _SPARE_REGISTERS > allowed:
            return [
                f"the accumulator needs {elements} / {threads} threads = {needed} registers in each thread, and a "
                f"consumer has {allowed}, less {_SPARE_REGISTERS} for the rest."
            ]
        for_one_wgmma = n // 2 + _WGMMA_REGISTERS
        if for_one_wgmma > self._starting_registers(shape):
            return [
                f"ptxas needs {for_one_wgmma} registers for one wgmma of N = {n}, and the threads of "
                f"{self.launch_warps(shape)} warps start with {self._starting_registers(shape)}."
            ]
        return []

    def _why_grid_refuses(self, traits: TileGemmTraits) -> list[str]:
        reasons = []
        if traits.blocks_per_cu != 1:
            reasons.append(
                "GemmPipelineWarpSpecialized fills a compute unit, so "
                f"blocks_per_cu={traits.blocks_per_cu} is not offered."
            )
        if self.pingpong and not traits.persistent:
            reasons.append("pingpong=True takes tiles in turn, so it needs a persistent grid.")
        return reasons

    # ---- Resources and cost ----

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return (self.stages or 2) * whole_stage_bytes(shape, case.problem)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        m, n, _ = shape.block_tile
        accumulator = m * n // (32 * shape.num_warps)
        storing = _SPARE_REGISTERS if has_promise(case.traits) else _STORING_REGISTERS
        epilogue = _FUSED_REGISTERS if case.is_fused else storing
        if layouts_of(case).is_gate_on_sums:
            epilogue = _GATE_REGISTERS + 8 * (len(case.problem.arrays) + len(case.problem.wide_arrays))
        if not layouts_of(case).stores_in_bulk:
            epilogue += _PLAIN_STORE_REGISTERS
        if WARP_ROWS * shape.num_warps % case.problem.slice_multiple[0]:  # a slice is then several bands at once
            epilogue += accumulator
        if has_promise(case.traits):
            return self._registers(shape, holds_tiles=False)[1] - accumulator - epilogue
        gathers = any(why_each_gathered(shape, case))
        if gathers and not layouts_of(case).epilogue_reads_matrices:
            epilogue = _GATHERED_CONSUMER_REGISTERS
        if case.problem.has_groups_of_rows and not gathers:
            beside_search = epilogue if layouts_of(case).epilogue_reads_matrices else storing
            epilogue = max(epilogue, beside_search + _SEARCHING_REGISTERS)
        if case.problem.scales_change_along_k:  # the epilogue reuses these
            in_loop = band_columns(shape) // 2 + registers_for_scales(shape, case.problem)
            epilogue = max(epilogue, in_loop + _SPARE_REGISTERS)
        _, allowed = self._registers(shape, _producer_holds_tiles(shape, case), case.problem)
        return allowed - accumulator - epilogue

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64]:
        promotes = self._promotes(case.dtype) or case.problem.scales_change_along_k
        schedule = cost.Schedule(self.cluster_size, bool(self.pingpong), promotes, self.stream_a, self.stream_b)
        return cost.cycles(shape, schedule, case, sizes, constants_for(case))

    # ---- Once a candidate has won ----

    def fill_open_fields(
        self,
        shape: TileGemmShape,
        case: GemmCase,
        sizes: GemmSizes,
        epilogue: ep.EpilogueChainer | EpilogueFunction | None,
    ) -> Self:
        # 1. The stages take the LDS that the epilogue leaves.
        epilogue_bytes = 0
        for problem in padded_problems(shape, case):
            chain = self.make_chain(epilogue, shape, problem)
            epilogue_bytes = max(epilogue_bytes, epilogue_lds_bytes(chain, shape, problem, self._teams))
        free_bytes = case.target.lds_bytes - _RESERVED_LDS_BYTES - epilogue_bytes
        fitting_stages = free_bytes // whole_stage_bytes(shape, case.problem)

        # 2. An operand is streamed if it passes through only once. That is a hint to TMA, so not if it is gathered.
        a_is_worth_it, b_is_worth_it = worth_streaming(shape, self.cluster_size, case, sizes)
        why_a_gathered, why_b_gathered = why_each_gathered(shape, case)
        streams_a = a_is_worth_it and not why_a_gathered
        streams_b = b_is_worth_it and not why_b_gathered

        return attrs.evolve(
            self,
            stages=self.stages or max(2, min(_MOST_STAGES, fitting_stages)),
            cluster=self.cluster_size,
            pingpong=bool(self.pingpong),
            stream_a=streams_a if self.stream_a is None else self.stream_a,
            stream_b=streams_b if self.stream_b is None else self.stream_b,
            fast_accumulate=bool(self.fast_accumulate),
        )

    def choose_band_rows(self, case: GemmCase, sizes: GemmSizes) -> int:
        return band_rows(case, sizes)

    def list_refinements(self, shape: TileGemmShape, traits: TileGemmTraits) -> Iterator[Refinement]:
        """`fast_accumulate` changes the accuracy, so it is not among them."""
        yield shape, attrs.evolve(self, stream_a=not self.stream_a), traits
        yield shape, attrs.evolve(self, stream_b=not self.stream_b), traits
        m, n, k = shape.block_tile
        assert shape.warp_tile is not None
        if k == 4 * shape.warp_tile[2]:  # twice the stages, of half the size
            yield attrs.evolve(shape, block_tile=(m, n, k // 2)), attrs.evolve(self, stages=None), traits
        for stages in neighbouring_stages(self.stages):
            yield shape, attrs.evolve(self, stages=stages), traits


def _producers_own_registers(problem: GemmProblem | None) -> int:
    if problem is None:
        return _PRODUCER_REGISTERS
    if problem.is_scaled:
        return _SCALING_REGISTERS + (16 if problem.has_groups_of_rows else 0)
    return _SEARCHING_REGISTERS if problem.has_groups_of_rows else _PRODUCER_REGISTERS


def _producer_holds_tiles(shape: TileGemmShape, case: GemmCase) -> bool:
    return any(why_each_gathered(shape, case)) or turned_rows(shape, case) > 0


def _why_no_wgmma(case: GemmCase) -> list[str]:
    if not case.target.has("wgmma"):
        return [f"GemmPipelineWarpSpecialized needs TMA and wgmma, which sm_90 has and {case.target} lacks."]
    if case.dtype not in _WGMMA_TYPES and case.precision != "tf32":
        types = ", ".join(map(str, _WGMMA_TYPES))
        return [f"wgmma takes {types}, or float32 with precision='tf32', and the operands are {case.dtype}."]
    return []
