"""Hopper's pipeline: a producer fills a ring of LDS stages by TMA, and consumers multiply them by wgmma."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core import dtypes
from pytile.core.checks import at_least, flag, one_of, plain
from pytile.core.index import Index
from pytile.core.reprs import spec_repr
from pytile.epilogue.ops import elementwise_ops
from pytile.epilogue.runner import Handover
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.pipelines.bulk_epilogue import SLOTS, WARP_ROWS, BulkStoreOp, InputRing, prefetchable, slice_of
from pytile.gemm.pipelines.layouts import copy_distribution, with_fastest
from pytile.gemm.problem import Problem
from pytile.gemm.shape import TileGemmShape
from pytile.gemm.work import GemmWork, WorkItem
from pytile.lang.warpgroup_gemm import is_wgmma_width
from pytile.targets import TARGETS, Target
from pytile.targets.matrix import PTX_TYPES

_PRODUCER_WARPS = 4
_MOST_STAGES = 8
_LDS_BYTES = TARGETS["sm_90"].lds_bytes - 2048  # the rest is for barriers and alignment
_SPARE_REGISTERS = 24  # that a consumer needs beside its accumulators
_WGMMA_REGISTERS = 26  # that one instruction needs beside its own, before setmaxnreg counts


def lds_axis(view: lang.TensorView) -> int:
    """The operand's contiguous axis in LDS. wgmma reads only 16-bit elements transposed."""
    return 0 if lang.contiguous_axis(view) == 0 and view.dtype.itemsize == 2 else 1


def why_gathered(view: lang.TensorView, lengths: tuple[int, int]) -> str | None:
    """Why the producer must copy an operand through its registers; None if TMA can bring it."""
    if lang.contiguous_axis(view) == 0 and lds_axis(view) == 1:
        return "its 8-bit elements have to be transposed"
    return lang.why_no_bulk_copy(view, lengths)


def gathered(shape: TileGemmShape, a: lang.TensorView, b: lang.TensorView) -> list[str | None]:
    m, n, k = shape.block_tile
    return [why_gathered(a, (m, k)), why_gathered(b, (n, k))]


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
    __repr__ = spec_repr

    @property
    def _cluster(self) -> int:
        return self.cluster or 1

    @property
    def _teams(self) -> int:
        return 2 if self.pingpong else 1

    def _accumulators(self, shape: TileGemmShape, dtype: dtypes.DType) -> int:
        """Registers in each thread."""
        return math.prod(shape.block_tile[:2]) // (32 * shape.num_warps) * (1 + self._promotes(dtype))

    def _promotes(self, dtype: dtypes.DType) -> bool:
        return dtype in dtypes.FLOAT8 and not self.fast_accumulate

    def launch_warps(self, shape: TileGemmShape) -> int:
        return _PRODUCER_WARPS + self._teams * shape.num_warps

    def _warpgroups(self, shape: TileGemmShape) -> int:
        return int(lang.ceil_div(self.launch_warps(shape), 4))

    def _starting_registers(self, shape: TileGemmShape) -> int:
        return min(256, 512 // self._warpgroups(shape) // 8 * 8)

    def _registers(self, shape: TileGemmShape, gathers: bool) -> tuple[int, int]:
        """A producer's and a consumer's, which share what the block starts with."""
        groups, start = self._warpgroups(shape), self._starting_registers(shape)
        consumer = min(256, (start * groups - (72 if gathers else 24)) // (groups - 1) // 8 * 8)
        return min(start, start * groups - consumer * (groups - 1)), consumer

    def _why_unsupported(self, shape: TileGemmShape, problem: Problem, target: Target, transpose_c: bool) -> list[str]:
        if not target.has("wgmma"):
            return [f"GemmPipelineWarpSpecialized needs TMA and wgmma, which sm_90 has and {target} lacks."]
        dtype, (m, n, k) = problem.a.dtype, shape.block_tile
        if dtype not in PTX_TYPES:
            return [f"wgmma takes {dtypes.names(PTX_TYPES)}, and the operands are {dtype}."]
        reasons, depth = [], 32 // dtype.itemsize
        if shape.block_warps[0] % 4 or shape.block_warps[1] != 1:
            reasons.append(
                f"wgmma stacks groups of 4 warps along M, so block_warps={shape.block_warps} must be (4 x i, 1, 1)."
            )
        if shape.warp_tile != (WARP_ROWS, n, depth) or not is_wgmma_width(n, dtype):
            reasons.append(
                f"warp_tile={shape.warp_tile} must be wgmma's (16, N, {depth}), with N the block tile's {n}, a "
                "multiple of 8 (16 for int8) up to 256."
            )
        if lds_axis(problem.b) == 0 and n % (16 * self._cluster):
            reasons.append(
                f"B is contiguous along N, so the block tile's {n} must be a multiple of {16 * self._cluster}."
            )
        if transpose_c:
            reasons.append("wgmma's result already runs along N, so transpose_c=True is not offered.")
        if self.fast_accumulate and dtype not in dtypes.FLOAT8:
            reasons.append(f"fast_accumulate=True is for 8-bit floats, and the operands are {dtype}.")
        if reasons:
            return reasons
        reasons_to_gather = gathered(shape, problem.a, problem.b)
        for name, cause in zip("ab", reasons_to_gather):
            if cause and getattr(self, f"stream_{name}"):
                reasons.append(f"stream_{name}=True is a hint to TMA, which cannot read {name}: {cause}.")
        share = 8 if lds_axis(problem.b) else math.gcd(64, n)
        if self._cluster > 1 and (reasons_to_gather[1] or n % (share * self._cluster)):
            cause = reasons_to_gather[1] or f"the block tile's N of {n} is no multiple of {share * self._cluster}"
            reasons.append(f"cluster={self.cluster} shares B out by TMA, but {cause}.")
        elif self._cluster > 1 and (obstacle := why_gathered(problem.b, (n // self._cluster, k))):
            reasons.append(f"cluster={self.cluster} shares B out by TMA, but {obstacle}.")
        needed, allowed = self._accumulators(shape, dtype), self._registers(shape, any(reasons_to_gather))[1]
        if needed + _SPARE_REGISTERS > allowed:
            reasons.append(
                f"the accumulator needs {'2 x ' * self._promotes(dtype)}{m} x {n} / {32 * shape.num_warps} threads = "
                f"{needed} registers in each "
                f"thread, and a consumer has {allowed}, less {_SPARE_REGISTERS} for the rest."
            )
        elif (least := n // 2 + _WGMMA_REGISTERS) > (start := self._starting_registers(shape)):
            reasons.append(
                f"ptxas needs {least} registers for one wgmma of N = {n}, and the threads of "
                f"{self.launch_warps(shape)} warps start with {start}."
            )
        return reasons

    def _ready_made(
        self, function: Callable[..., Any] | None, shape: TileGemmShape, problem: Problem
    ) -> ep.EpilogueChainer:
        lengths = slice_of(shape)
        if problem.groups or lang.why_no_bulk_copy(problem.e.out, (WARP_ROWS, lengths[1])):  # TMA knows no group's end
            return super()._ready_made(function, shape, problem)
        (m, n, k), itemsize = shape.block_tile, problem.e.out.dtype.itemsize
        # A second box for each warp helps, but less than a fourth stage does.
        stage, boxes = (m + n) * k * problem.a.dtype.itemsize, self._teams * math.prod(lengths) * itemsize
        costs_a_stage = boxes <= _LDS_BYTES - 4 * stage < 2 * boxes
        has_inputs = any(min(x.box) > 1 for x in prefetchable(problem.e, lengths).values())
        lavish = itemsize <= 2 and not has_inputs and not costs_a_stage
        return ep.EpilogueChainer([*elementwise_ops(function), BulkStoreOp(2 if lavish else 1), ep.MoveWindowsOp()])

    def _resolved(self, shape: TileGemmShape, problem: Problem, epilogue: Any, target: Target) -> Self:
        chain = epilogue if isinstance(epilogue, ep.EpilogueChainer) else self._ready_made(epilogue, shape, problem)
        (m, n, k), (rows, columns) = shape.block_tile, slice_of(shape)
        out, sizes, spare = problem.e.out.dtype, set(), _LDS_BYTES
        for op in chain.ops:
            if isinstance(op, BulkStoreOp):
                sizes.add(op.buffers * rows * columns * out.itemsize)
            elif isinstance(op, ep.ReduceOp):
                spare -= self._teams * 4 * (shape.num_warps + 4) * columns
            elif isinstance(op, ep.CastAndStoreToLdsOp) or not type(op).__module__.startswith("pytile."):
                itemsize = (getattr(op, "dtype", None) or (out if out.itemsize > 1 else dtypes.F32)).itemsize
                sizes.add(rows * columns * itemsize + 16 * max(rows, columns))
        inputs = {} if any(gathered(shape, problem.a, problem.b)) else prefetchable(problem.e, (rows, columns))
        spare -= self._teams * sum(sizes) + SLOTS * sum(x.pitch for x in inputs.values())
        stages = max(2, min(_MOST_STAGES, spare // ((m + n) * k * problem.a.dtype.itemsize)))
        return attrs.evolve(
            self,
            stages=self.stages or stages,
            cluster=self._cluster,
            pingpong=bool(self.pingpong),
            stream_a=bool(self.stream_a),
            stream_b=bool(self.stream_b),
            fast_accumulate=bool(self.fast_accumulate),
        )

    def __call__(self, work: GemmWork) -> None:
        _Kernel(self, work).trace()


def _unset_accumulator(gemm: lang.WarpgroupGemm) -> lang.Tile:
    return lang.make_tile(gemm.c_distribution, dtypes.arithmetic_type(gemm.dtype), name="acc")


class _Kernel:
    def __init__(self, pipeline: GemmPipelineWarpSpecialized, work: GemmWork) -> None:
        assert pipeline.stages is not None
        self.pipeline, self.work, self.shape = pipeline, work, work.shape
        m, n, k = work.shape.block_tile
        self.lengths, self.views = [(m, k), (n, k)], (work.a, work.b)
        self.gathered = [reason is not None for reason in gathered(work.shape, *self.views)]
        self.lds = [
            lang.allocate_lds(
                lang.make_panel_lds_descriptor(lengths, view.dtype.itemsize, lds_axis(view)),
                view.dtype,
                name,
                pipeline.stages,
            )
            for name, view, lengths in zip("ab", self.views, self.lengths)
        ]
        # A gathering producer has no warp to spare for the epilogue's inputs, and a partial sum would not take them.
        inputs = {} if any(self.gathered) or work._partial_sums else prefetchable(work._problem.e, slice_of(work.shape))
        self.inputs = InputRing(inputs, work.shape, work.has_many_items) if inputs else None
        writers = 32 * _PRODUCER_WARPS * any(self.gathered) + (not all(self.gathered))
        warps, teams = work.shape.num_warps, pipeline._teams
        self.ring = lang.Ring("ab", pipeline.stages, writers, warps, pipeline._cluster)
        # A parity cannot tell phases that are two apart, so teams take turns on each ring that they share.
        self.multiplying = lang.Turns("multiply_turn", teams, warps) if teams > 1 else None
        self.finishing = lang.Turns("epilogue_turn", teams, warps) if teams > 1 and inputs else None

    def trace(self) -> None:
        if not all(self.gathered):
            lang.fence_async_proxy()
        lang.cluster_sync()
        teams, warps = self.pipeline._teams, self.shape.num_warps
        few, many = self.pipeline._registers(self.shape, any(self.gathered)) if teams * warps > 4 else (None, None)
        with lang.role("producer", _PRODUCER_WARPS, registers=few):
            if any(self.gathered):
                self._produce()
            else:
                with lang.role("operands", 1), lang.when(lang.lane_id() == 0):
                    self._produce()
            if self.inputs:
                with lang.role("inputs", 1), lang.when(lang.lane_id() == 0):
                    for item in self.work.items():
                        self.inputs.produce(item)
        with lang.role("consumer", warps, copies=teams, registers=many) as team:
            self._consume(team)

    def _stage(self, side: int, stage: Index) -> lang.TileWindow:
        return lang.make_tile_window(self.lds[side].stage(stage), self.lengths[side])

    def _produce(self) -> None:
        uses = lang.IndexVariable(0, "uses")
        for item in self.work.items():
            first = uses.get()
            for step in lang.range(item.steps):
                self._fill(first + step, [item.a_window(step), item.b_window(step)])
            uses.set(first + item.steps)
        if self.pipeline._cluster > 1:
            lang.comment("No block may end while another can still arrive on its barriers.")
            end = uses.get()
            for step in lang.range(self.ring.stages):
                self.ring.acquire(end + step)

    def _fill(self, use: Index, windows: list[lang.TileWindow]) -> None:
        stage, blocks = self.ring.acquire(use), self.pipeline._cluster
        bulk = [side for side in (0, 1) if not self.gathered[side]]
        if bulk:
            with lang.when(lang.thread_id() == 0) if any(self.gathered) else contextlib.nullcontext():
                nbytes = sum(math.prod(self.lengths[side]) for side in bulk) * self.work.a.dtype.itemsize
                full = self.ring.commit(use, nbytes)
                for side in bulk:
                    rows, k = self.lengths[side]
                    sharers = blocks if side else 1
                    share = ((lang.cluster_rank() % sharers * (rows // sharers), 0), (rows // sharers, k))
                    streaming = bool((self.pipeline.stream_a, self.pipeline.stream_b)[side])
                    lang.bulk_load(
                        self._stage(side, stage).at(*share), windows[side].at(*share), full, sharers > 1, streaming
                    )
        if any(self.gathered):
            for side in (side for side in (0, 1) if self.gathered[side]):
                self._gather(self._stage(side, stage), windows[side])
            lang.fence_async_proxy()
            self.ring.commit(use)

    def _gather(self, destination: lang.TileWindow, source: lang.TileWindow) -> None:
        rows, k = source.lengths
        part = (math.gcd(rows, 64), k)
        in_memory, in_lds = 0 if lang.contiguous_axis(source.view) == 0 else 1, lds_axis(source.view)
        distribution = copy_distribution(
            part, source.dtype, in_memory, "block_raked" if in_memory == in_lds else "thread_raked"
        )
        for top in lang.range(0, rows, part[0], name="top"):
            tile = lang.load_tile(source.at((top, 0), part), distribution=distribution)
            lang.store_tile(destination.at((top, 0), part), with_fastest(tile, in_lds))

    def _consume(self, team: Index) -> None:
        gemm = lang.WarpgroupGemm(self.shape.block_tile, self.work.a.dtype)
        multiply = self._multiply_and_promote if self.pipeline._promotes(gemm.dtype) else self._multiply
        uses = lang.IndexVariable(0, "uses")
        for item in self.work.items():
            first = uses.get()
            with lang.when(item.round % self.pipeline._teams == team):
                accumulator = multiply(gemm, item, first)
                feed = functools.partial(self.inputs.consume, item.round) if self.inputs else None
                with self.finishing.take(item.round) if self.finishing else contextlib.nullcontext():
                    only = not self.work.has_many_items
                    idle = only or self.finishing is not None
                    self.work._finish(item, accumulator, Handover(slice_of(self.shape), feed, idle, only))
            uses.set(first + item.steps)
        if any(isinstance(op, BulkStoreOp) for op in self.work._chain.ops):
            lang.comment("LDS must outlive the stores that read it.")
            with lang.when(lang.lane_id() == 0):
                lang.wait_group("bulk")

    def _multiply(self, gemm: lang.WarpgroupGemm, item: WorkItem, first: Index) -> lang.Tile:
        """One step's wgmmas stay in flight while the next step's are issued, so each stage is released a step late."""
        accumulator = _unset_accumulator(gemm)
        with self.multiplying.take(item.round) if self.multiplying else contextlib.nullcontext():
            for step in lang.range(item.steps):
                stage = self.ring.wait(first + step)
                gemm(accumulator, self._stage(0, stage), self._stage(1, stage), accumulate=step > 0)
                lang.wait_group("wgmma", 1)
                with lang.when(step > 0):
                    self.ring.release(lang.maximum(first + step - 1, 0))
        lang.wait_group("wgmma", 0, [accumulator])
        if self.work.has_many_items or self.pipeline._cluster > 1:
            with lang.when(item.steps > 0):
                self.ring.release(lang.maximum(first + item.steps - 1, 0))
        with lang.when(item.steps == 0):
            accumulator.assign(0)
        return accumulator

    def _multiply_and_promote(self, gemm: lang.WarpgroupGemm, item: WorkItem, first: Index) -> lang.Tile:
        accumulator = gemm.zeros()
        with self.multiplying.take(item.round) if self.multiplying else contextlib.nullcontext():
            for step in lang.range(item.steps):
                stage, part = self.ring.wait(first + step), _unset_accumulator(gemm)
                gemm(part, self._stage(0, stage), self._stage(1, stage), accumulate=False)
                lang.wait_group("wgmma", 0, [part])
                self.ring.release(first + step)
                accumulator += part
        return accumulator
