"""The chain that Hopper's pipeline makes of a function, and the LDS that a chain takes beside the stages."""

from collections.abc import Callable

from pytile import epilogue as ep
from pytile import lang
from pytile.gemm.pipelines.bulk_epilogue import SLOTS, WARP_ROWS, BulkStoreOp, prefetchable, slice_of
from pytile.gemm.pipelines.warp_specialized_kernel import gathered
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape

_WANTED_STAGES = 4


def _slice_shape(shape: TileGemmShape, problem: GemmProblem) -> ep.SliceShape:
    return ep.SliceShape(slice_of(shape), shape.num_warps, problem.out.dtype, lang.arithmetic_type(problem.a.dtype))


def _boxes_per_warp(shape: TileGemmShape, problem: GemmProblem, teams: int, stages: int | None, lds_bytes: int) -> int:
    """With two, a warp fills one box while TMA stores the other. That helps less than other uses of the same LDS."""
    # 1. Boxes of 32-bit elements are large enough already.
    if problem.out.dtype.itemsize > 2:
        return 1

    # 2. Inputs that are matrices need the room for their own slots.
    if any(wanted.is_matrix for wanted in prefetchable(problem, slice_of(shape)).values()):
        return 1

    # 3. The given stages of operands come first, and so does a fourth, where the second box alone would crowd it out.
    m, n, k = shape.block_tile
    stage_bytes = (m + n) * k * problem.a.dtype.itemsize
    bytes_with_one_box = teams * ep.EpilogueChainer([BulkStoreOp(1)]).lds_bytes(_slice_shape(shape, problem))
    for count in (stages or _WANTED_STAGES, _WANTED_STAGES):
        if bytes_with_one_box <= lds_bytes - count * stage_bytes < 2 * bytes_with_one_box:
            return 1
    return 2


def _may_start_on_any_row(out: lang.TensorView) -> bool:
    axes = lang.strided_axes(out)
    return axes is not None and len(axes[1]) == 1 and lang.contiguous_axis(out) == 1


def bulk_chain(
    function: Callable[..., object] | None,
    shape: TileGemmShape,
    problem: GemmProblem,
    teams: int,
    stages: int | None,
    lds_bytes: int,
) -> ep.EpilogueChainer | None:
    """The function, then a store by TMA; None if TMA cannot store the result."""
    if lang.why_no_bulk_copy(problem.out, (WARP_ROWS, slice_of(shape)[1])):
        return None
    if problem.is_grouped and not _may_start_on_any_row(problem.out):
        return None
    boxes = _boxes_per_warp(shape, problem, teams, stages, lds_bytes)
    store = BulkStoreOp(boxes, problem.is_grouped) >> ep.MoveWindowsOp()
    return store if function is None else ep.ElementwiseOp(function) >> store


def epilogue_lds_bytes(chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem, teams: int) -> int:
    # 1. Each team has its own copy of what the ops declare.
    total = teams * chain.lds_bytes(_slice_shape(shape, problem))

    # 2. The teams share one ring of prefetched inputs, unless the producer is busy gathering operands.
    if problem.inputs and not any(gathered(shape, problem.a, problem.b)):
        total += SLOTS * sum(wanted.pitch for wanted in prefetchable(problem, slice_of(shape)).values())
    return total
