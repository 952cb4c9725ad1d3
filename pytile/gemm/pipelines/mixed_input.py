"""Hopper's pipeline for quantized weights with 16-bit activations."""

import itertools
import math
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import epilogue as ep
from pytile import lang
from pytile.fields import at_least, flag, plain, spec_repr
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import mixed_input_cost as cost
from pytile.gemm.pipelines.base import EpilogueFunction, GemmPipeline
from pytile.gemm.pipelines.mixed_input_decode import RUN
from pytile.gemm.pipelines.mixed_input_kernel import MixedInputKernel, slice_of
from pytile.gemm.pipelines.scales import scale_bytes
from pytile.gemm.pipelines.single_role import Refinement, neighbouring_stages
from pytile.gemm.pipelines.warp_specialized_kernel import PRODUCER_WARPS
from pytile.gemm.pipelines.warp_specialized_l2 import tiles_down
from pytile.gemm.pipelines.warp_specialized_operands import is_copied_in_vectors
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork

_TILE_ROWS = (8, 16, 32, 48, 64, 96, 128, 160)
_TILE_COLUMNS = (128, 64, 192)
_MOST_STAGES = 12
_STREAMED_BYTES = 100 * 1024  # in flight; where memory is the limit, a deeper ring was seen to be up to 15% slower
_RESERVED_LDS_BYTES = 3072  # for barriers and alignment
_BAND_ROWS = 16
_LEAST_PRODUCER_REGISTERS = 56
_OTHER_REGISTERS = 64  # of a consumer, beside its two sets of sums


def _stage_bytes(shape: TileGemmShape, case: GemmCase) -> int:
    """Groups in lists may each have a format of their own."""
    return max(_own_stage_bytes(shape, problem) for problem in case.problems)


def _own_stage_bytes(shape: TileGemmShape, problem: GemmProblem) -> int:
    (m, n, k), side = shape.block_tile, problem.quantization[1]
    assert side is not None
    return (2 * m + n // side.codes_per_byte) * k + scale_bytes(shape, problem) * (2 if side.zeros else 1)


def _producer_registers(shape: TileGemmShape, problem: GemmProblem) -> int:
    """Those that it needs. One warp holds all of a step's scales and zeros, while it waits for a stage."""
    side = problem.quantization[1]
    held = scale_bytes(shape, problem) // (4 * 32) * (2 if side and side.zeros else 1)
    return max(_LEAST_PRODUCER_REGISTERS, 8 * lang.ceil_div(held * 3 // 2 + (40 if problem.is_grouped else 24), 8))


def _registers(shape: TileGemmShape, problem: GemmProblem) -> tuple[int, int]:
    """A producer's and a consumer's, out of the block's. The producer cannot have more than each thread starts with."""
    consumers = shape.num_warps // 4
    start = min(256, 512 // (consumers + 1) // 8 * 8)
    producer = min(start, _producer_registers(shape, problem))
    return producer, min(256, (start * (consumers + 1) - producer) // consumers // 8 * 8)


def _filled_in(shape: TileGemmShape) -> TileGemmShape:
    """Even one that cannot run, so that `list_refusals` says why."""
    m, n, k = shape.block_tile
    warps = shape.block_warps or (1, n // (shape.warp_tile[1] if shape.warp_tile else math.gcd(n, 16)), 1)
    return TileGemmShape((m, n, k), warps, shape.warp_tile or (m // warps[0], n // warps[1], math.gcd(k, 16)))


def _why_operands_do_not_suit(case: GemmCase) -> list[str]:
    name = "GemmPipelineMixedInput"
    if not case.target.has("wgmma"):
        return [f"{name} needs TMA and wgmma, which sm_90 has and {case.target} lacks."]
    if case.problem.column_parts > 2:
        return [f"{name} keeps two columns together in a thread, and the epilogue needs {case.problem.column_parts}."]
    reasons = []
    for problem in case.problems:
        of_a, of_b = problem.quantization
        if of_a or not of_b or problem.a.dtype.itemsize != 2 or of_b.block[1] % RUN:
            return [f"{name} multiplies a 16-bit a by a pt.Quantized b, whose blocks are multiples of {RUN} along K."]
        codes = of_b.codes
        if cause := lang.why_no_bulk_copy(codes, (8, 32)) if codes else "they do not lie along K":
            reasons.append(f"{name} reads b's codes by TMA, but {cause}; pass spec.prepare(b).")
        if lang.contiguous_axis(problem.a) != 1 or not is_copied_in_vectors(problem.a):
            reasons.append(f"{name} copies a straight to LDS, so its rows must be contiguous and aligned to 16 bytes.")
    return list(dict.fromkeys(reasons))


@attrs.frozen(kw_only=True, repr=False)
class GemmPipelineMixedInput(GemmPipeline):
    """For a `Quantized` B and a 16-bit A. TMA brings the codes, and the consumers convert them in their registers.

    They compute the transpose, so `block_warps` is (1, 4 x i, 1), each warp has 16 of the tile's N, and its M may be
    as small as 8. Four more warps produce. `stream_b` says that the codes pass through L2 only once.
    """

    stages: int | None = attrs.field(default=None, converter=plain, validator=at_least(2))
    stream_b: bool | None = attrs.field(default=None, validator=flag)

    sums_over_k = True
    applies_scales = True
    __repr__ = spec_repr

    # ---- The kernel ----

    def __call__(self, work: GemmWork) -> None:
        assert self.stages is not None
        # With one warpgroup of consumers, every thread has all the registers that it can address.
        registers = _registers(work.shape, work.problem) if work.shape.num_warps > 4 else None
        MixedInputKernel(work, self.stages, bool(self.stream_b), registers).trace()

    def launch_warps(self, shape: TileGemmShape) -> int:
        return PRODUCER_WARPS + shape.num_warps

    # ---- Candidates ----

    def choose_traits(self) -> TileGemmTraits:
        return TileGemmTraits(pad_m=True, pad_n=True, pad_k=True, persistent=True)

    def list_candidates(self, case: GemmCase) -> list[tuple[TileGemmShape, Self]]:
        side, given = case.problem.quantization[1], case.shape
        if case.pipeline_is_open and _why_operands_do_not_suit(case):
            return []
        whole_rows = 128 * (side.codes_per_byte if side else 1)  # of 128 bytes, which memory gives fastest
        deep_rows = 64 if side and side.block[1] >= 128 else 32  # beyond them, so deep a step's sums would spill
        tiles = [(m, n, whole_rows if m <= deep_rows else 128) for m, n in itertools.product(_TILE_ROWS, _TILE_COLUMNS)]
        return [(_filled_in(shape), self) for shape in ([given] if given else map(TileGemmShape, tiles))]

    def list_refusals(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        if reasons := _why_operands_do_not_suit(case):
            return reasons
        m, n, k = shape.block_tile
        if m % 8 or m > 256 or n not in _TILE_COLUMNS or k % 64:
            return [
                f"the block tile {shape.block_tile} must have an M that is a multiple of 8 up to 256, an N of 64, "
                "128 or 192, and a K that is a multiple of 64."
            ]
        if (shape.block_warps, shape.warp_tile) != ((1, n // 16, 1), (m, 16, 16)):
            reasons.append(f"each warp takes 16 of N, so give block_warps={(1, n // 16, 1)}, warp_tile={(m, 16, 16)}.")
        elif m + _OTHER_REGISTERS / 2 > _registers(shape, case.problem)[1]:
            reasons.append(f"the sums of M = {m} need {m} registers in each thread, more than {n // 16} warps have.")
        if case.traits.transpose_c or case.traits.blocks_per_cu != 1:
            reasons.append("GemmPipelineMixedInput offers neither transpose_c=True nor several blocks_per_cu.")
        return reasons

    # ---- Resources and cost ----

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return (self.stages or 2) * _stage_bytes(shape, case)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        producer, consumer = _registers(shape, case.problem)
        if producer < _producer_registers(shape, case.problem):
            return -1
        m, side = shape.block_tile[0], case.problem.quantization[1]
        if side and side.zeros and side.block[1] < 128:  # several blocks are in flight, each with its zeros
            return consumer - max(m, 64) - _OTHER_REGISTERS - 32
        return consumer - m - _OTHER_REGISTERS

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64]:
        return cost.cycles(shape, case, sizes)

    # ---- Once a candidate has won ----

    def fill_open_fields(
        self,
        shape: TileGemmShape,
        case: GemmCase,
        sizes: GemmSizes,
        epilogue: ep.EpilogueChainer | EpilogueFunction | None,
    ) -> Self:
        problem = case.problem
        slices = ep.SliceShape(slice_of(shape, problem), shape.num_warps, problem.out.dtype, "float32")
        chain_bytes = self.make_chain(epilogue, shape, problem).lds_bytes(slices)
        if problem.slice_multiple != (1, 1):  # a row lies in all the warps, so whatever looks along it crosses LDS
            chain_bytes += sum(slices.lds_of_windows("float32").values())
        fitting = (case.target.lds_bytes - _RESERVED_LDS_BYTES - chain_bytes) // _stage_bytes(shape, case)
        passes_once = bool((tiles_down(shape.block_tile[0], case, sizes) < 2).all())
        wanted = max(4, _STREAMED_BYTES // _stage_bytes(shape, case)) if passes_once else _MOST_STAGES
        return attrs.evolve(
            self,
            stages=self.stages or max(2, min(_MOST_STAGES, wanted, fitting)),
            stream_b=passes_once if self.stream_b is None else self.stream_b,
        )

    def choose_band_rows(self, case: GemmCase, sizes: GemmSizes) -> int:
        return _BAND_ROWS

    def list_refinements(self, shape: TileGemmShape, traits: TileGemmTraits) -> Iterator[Refinement]:
        yield shape, attrs.evolve(self, stream_b=not self.stream_b), traits
        m, n, k = shape.block_tile
        for depth in (k // 2, 2 * k):
            if depth % 64 == 0:
                yield attrs.evolve(shape, block_tile=(m, n, depth)), attrs.evolve(self, stages=None), traits
        for stages in neighbouring_stages(self.stages):
            yield shape, attrs.evolve(self, stages=stages), traits
