"""AMD's pipeline for prepared and quantized weights, after ck_tile's flatmm."""

from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import preshuffle_cost as cost
from pytile.gemm.pipelines.base import why_scales_change_too_soon
from pytile.gemm.pipelines.preshuffle_kernel import trace_items
from pytile.gemm.pipelines.preshuffle_parts import (
    has_whole_vectors,
    is_microscaled,
    is_preshuffled,
    microscaled_shapes,
    scales_each_step,
)
from pytile.gemm.pipelines.single_role import Refinement, SingleRolePipeline
from pytile.gemm.pipelines.single_role_cost import accumulator_registers
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork
from pytile.targets import Target


def _suits_unasked(problem: GemmProblem, target: Target) -> bool:
    if microscaled_shapes(problem, target):
        return True
    if target.warp_size == 32 and lang.is_computed(problem.b):  # RDNA has no registers for a block of converted codes
        return False
    of_b = problem.quantization[1]
    if of_b:
        weight = of_b.is_preshuffled or has_whole_vectors(of_b.codes)
    else:
        weight = is_preshuffled(problem.b) and has_whole_vectors(problem.b)
    return weight and has_whole_vectors(problem.a) and not lang.is_computed(problem.a)


def traits_for_scales(problem: GemmProblem) -> TileGemmTraits:
    """A lane's sums should lie in one column if only B has scales in the loop, and else in one row."""
    return TileGemmTraits(transpose_c=not scales_each_step(problem) or problem.quantization[0] is not None)


@attrs.frozen
class GemmPipelinePreshuffle(SingleRolePipeline):
    """Each wave loads its own share of B straight into operand registers, and only A passes through LDS.

    A step is | R(i) X(i), part by part, and among the first parts B(i+1) W(i+1) G(i+2), where B loads the weights.
    LDS has two buffers and a thread two sets of weights, so a round has two steps.
    It takes any B. From `spec.prepare`, each load of a wave is a contiguous KiB.

    On gfx950 it hands MXFP4 and MXFP8 to the scaled MFMA, if the warp tile is a multiple of that instruction.
    """

    sums_over_k = True
    applies_scales = True

    def __call__(self, work: GemmWork) -> None:
        trace_items(work)

    # ---- Candidates ----

    def choose_traits(self) -> TileGemmTraits:
        return TileGemmTraits(pad_m=True, pad_n=True)

    def list_candidates(self, case: GemmCase) -> list[tuple[TileGemmShape, Self]]:
        is_default = case.target.vendor == "amd" and all(_suits_unasked(each, case.target) for each in case.problems)
        if case.pipeline_is_open and not is_default:
            return []
        return [(shape, self) for shape in cost.list_shapes(case)]

    def list_refusals(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        reasons = super().list_refusals(shape, case)
        if all(is_microscaled(problem, shape, case.target) for problem in case.problems):
            return [reason for reason in reasons if reason not in why_scales_change_too_soon(shape, case)]
        cases = [attrs.evolve(case, problem=problem) for problem in case.problems]
        return list(
            dict.fromkeys([*reasons, *(why for each in cases for why in why_scales_change_too_soon(shape, each))])
        )

    # ---- Resources and cost ----

    def choose_blocks_per_cu(self, shape: TileGemmShape, case: GemmCase) -> int:
        """Two waves on a SIMD keep the compiler to the ordinary registers, unless the sums alone would fill those."""
        blocks = max(1, 8 // shape.num_warps)
        has_few_sums = accumulator_registers(shape, case.target) <= 128
        return blocks if has_few_sums and blocks * cost.lds_bytes(shape, case) <= case.target.lds_bytes else 1

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return cost.lds_bytes(shape, case)

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        return cost.spare_registers(shape, case)

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64]:
        return cost.cycles(shape, case, sizes)

    def list_refinements(self, shape: TileGemmShape, traits: TileGemmTraits) -> Iterator[Refinement]:
        yield shape, self, attrs.evolve(traits, transpose_c=not traits.transpose_c)
