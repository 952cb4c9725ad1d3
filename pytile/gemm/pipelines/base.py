"""What every pipeline offers the universal kernel, the defaults and the tuner."""

from collections.abc import Callable, Iterable
from typing import ClassVar, Self, final

import numpy as np
from numpy.typing import NDArray

from pytile import epilogue as ep
from pytile.core.errors import SpecError
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import single_role_cost
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork

EpilogueFunction = Callable[..., object]


class GemmPipeline:
    """Subclass it and write `__call__`: loop over `work.items()`, and give each accumulator to `work.finish`.

    Set `sums_over_k = True` if the accumulators of two runs of K steps add up to that of both, so that K may be split
    by default; or `False` if they do not, so that `split_k` and Stream-K are refused.

    `lang.load_tile` on an item's windows gives any operand's elements, be it gathered, quantized or passed through a
    function. Quantized ones come scaled, and rounded to `work.a.dtype`, unless the pipeline sets
    `applies_scales = True` and takes them from `work.problem.quantization` itself.

    The other methods steer the choice of the spec's open fields. As they stand, they suit a pipeline in which every
    warp copies through one LDS buffer and multiplies with `lang.BlockGemm`.
    """

    sums_over_k: bool | None = None
    applies_scales: ClassVar[bool] = False

    # ---- The kernel ----

    def __call__(self, work: GemmWork) -> None:
        raise SpecError(f"{type(self).__name__} has no __call__(self, work); write its main loop there.")

    def launch_warps(self, shape: TileGemmShape) -> int:
        """The warps of a block, with any that only copy."""
        return shape.num_warps

    @property
    def cluster_size(self) -> int:
        """The blocks of a cluster, which stack along M."""
        return 1

    def pad_problem(
        self, problem: GemmProblem, shape: TileGemmShape, traits: TileGemmTraits, is_fused: bool
    ) -> GemmProblem:
        """The problem whose tiles it is dealt: this one, or one from its `with_padded_runs`."""
        return problem

    @property
    def batches_per_block(self) -> int:
        """A work item takes so many batches, from its origin's on. With several, its accumulator is [batch, m, n]."""
        return 1

    def default_epilogue(
        self, function: EpilogueFunction | None, shape: TileGemmShape, problem: GemmProblem
    ) -> ep.EpilogueChainer:
        """The fastest chain in which the function sees the accumulator, and the result is rounded once."""
        return through_lds(function, problem)

    def choose_sink(self, chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem) -> ep.EpilogueChainer:
        """The chain to run for one that the spec gives: it has the same values, and may store them in another way."""
        return chain.with_sink(self.default_epilogue(None, shape, problem))

    @final
    def make_chain(
        self, epilogue: ep.EpilogueChainer | EpilogueFunction | None, shape: TileGemmShape, problem: GemmProblem
    ) -> ep.EpilogueChainer:
        """The chain that `work.finish` will run for a spec's epilogue, by one of the two methods above."""
        if isinstance(epilogue, ep.EpilogueChainer):
            return self.choose_sink(epilogue, shape, problem)
        return self.default_epilogue(epilogue, shape, problem)

    # ---- Candidates ----

    def choose_traits(self) -> TileGemmTraits:
        """The traits that it wants, where the spec leaves them open."""
        return TileGemmTraits()

    def list_candidates(self, case: GemmCase) -> Iterable[tuple[TileGemmShape, Self]]:
        """Whole shapes, each with the pipeline to run it: this one, or a copy with some open fields filled in.

        Those that disagree with a field that the spec gives are dropped. Of two that cost the same, the first wins.
        """
        scale_depth = case.problem.scale_depth(0)  # which is 0 where there are no scales
        shapes = single_role_cost.list_shapes(case.shape, case.dtype, case.target, case.precision, scale_depth)
        return [(shape, self) for shape in shapes]

    def list_refusals(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        """Why it cannot run this shape, in sentences for a `SpecError`; empty if it can."""
        reasons = _why_no_instruction(shape, case) + _why_too_many_accumulators(shape, case)
        return reasons + why_scales_change_too_soon(shape, case)

    # ---- Resources and cost ----

    def choose_blocks_per_cu(self, shape: TileGemmShape, case: GemmCase) -> int:
        """The trait for a shape, where the spec and `choose_traits` leave it open. The methods below see it."""
        return 1

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        """The least LDS that its main loop takes. A shape that needs more than a block may have comes last."""
        return single_role_cost.stage_bytes(shape, case.dtype)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        """The registers that a thread has left over. Below 0 it would spill, and the shape is a last resort."""
        return single_role_cost.spare_registers(shape, case)

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64] | float:
        """The cycles of the main launch, for each `sizes.m` and `sizes.split_k`; a number if they do not matter.

        The launch that adds up a split's parts is counted for you, at 7,300 cycles and more.
        """
        return single_role_cost.cycles(shape, case, sizes)

    # ---- Once a candidate has won ----

    def fill_open_fields(
        self,
        shape: TileGemmShape,
        case: GemmCase,
        sizes: GemmSizes,
        epilogue: ep.EpilogueChainer | EpilogueFunction | None,
    ) -> Self:
        """The pipeline with no field left open. `sizes.m` has every M that the kernel will be chosen for."""
        return self

    def choose_band_rows(self, case: GemmCase, sizes: GemmSizes) -> int:
        """`m01` of the default partitioner: the rows of tiles that are walked together."""
        return 4

    def list_refinements(
        self, shape: TileGemmShape, traits: TileGemmTraits
    ) -> Iterable[tuple[TileGemmShape, "GemmPipeline", TileGemmTraits]]:
        """For the tuner: neighbours of its fastest kernel so far, which the cost cannot rank and which are as accurate.

        Those that disagree with a field that the spec gives are dropped.
        """
        return ()


def _why_no_instruction(shape: TileGemmShape, case: GemmCase) -> list[str]:
    assert shape.warp_tile is not None
    m, n, k = shape.warp_tile
    if case.traits.transpose_c:
        m, n = n, m
    natives = case.target.matrix_shapes(case.dtype, case.precision)
    if any(m % native[0] == 0 and n % native[1] == 0 and k % native[2] == 0 for native in natives):
        return []
    listed = " or ".join("x".join(map(str, native)) for native in natives)
    exchanged = ", with M and N exchanged by transpose_c" if case.traits.transpose_c else ""
    return [
        f"warp_tile={shape.warp_tile} is no multiple of {case.target}'s {case.dtype} instructions, {listed}{exchanged}."
    ]


def why_scales_change_too_soon(shape: TileGemmShape, case: GemmCase) -> list[str]:
    assert shape.warp_tile is not None
    depth = case.problem.scale_depth(shape.block_tile[2])
    if depth % shape.warp_tile[2] == 0:
        return []
    return [
        f"a scale serves only {depth} of K at a time, so warp_tile={shape.warp_tile} must have a K that divides that."
    ]


def _why_too_many_accumulators(shape: TileGemmShape, case: GemmCase) -> list[str]:
    needed = single_role_cost.accumulator_registers(shape, case.target)
    allowed = single_role_cost.allowed_registers(shape, case)
    if needed < allowed:
        return []
    m, n, _ = shape.block_tile
    threads = shape.num_warps * case.target.warp_size
    blocks = case.traits.blocks_per_cu
    shared = "" if blocks == 1 else f", with blocks_per_cu={blocks}"
    return [
        f"the accumulator needs {m} x {n} / {threads} threads = {needed} registers in each thread, and "
        f"{case.target} has {allowed} for it and all the rest{shared}."
    ]


def through_lds(function: EpilogueFunction | None, problem: GemmProblem) -> ep.EpilogueChainer:
    elementwise = [] if function is None else [ep.ElementwiseOp(function)]
    tail = [ep.StoreOp(), ep.MoveWindowsOp()]
    if problem.arrays and function is not None:  # crossing LDS unrounded lets the inputs be loaded in wide vectors too
        cast = ep.CastAndStoreToLdsOp(problem.sum_dtype)
        return ep.EpilogueChainer([cast, ep.LoadFromLdsOp(), *elementwise, *tail])
    return ep.EpilogueChainer([*elementwise, ep.CastAndStoreToLdsOp(problem.out.dtype), ep.LoadFromLdsOp(), *tail])
