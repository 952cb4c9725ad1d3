"""The chain that Hopper's pipeline makes of a function, and the LDS that a chain takes beside the stages."""

from collections.abc import Callable

from pytile import epilogue as ep
from pytile import lang
from pytile.gemm.pipelines.bulk_epilogue import BOX_COLUMNS, SLOTS, WARP_ROWS, BulkStoreOp, prefetchable, slice_of
from pytile.gemm.pipelines.warp_specialized_kernel import gathered
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape

_WANTED_STAGES = 4


def _chain_bytes(chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem) -> int:
    types = problem.out.dtype, lang.arithmetic_type(problem.a.dtype)
    return chain.lds_bytes(ep.SliceShape(slice_of(shape, chain), shape.num_warps, *types))


def _list_stores(shape: TileGemmShape, problem: GemmProblem, is_fused: bool) -> list[BulkStoreOp]:
    """The fastest first. With two boxes, a warp fills one while TMA stores the other."""
    # Boxes of 32-bit elements are large enough already, and inputs that are matrices need the room for their slots.
    has_matrices = any(wanted.is_matrix for wanted in prefetchable(problem, slice_of(shape)).values())
    counts = [1] if problem.out.dtype.itemsize > 2 or has_matrices else [2, 1]
    # A function would hold a whole row of each of its inputs.
    is_worth_whole_rows = not is_fused and shape.block_tile[1] % BOX_COLUMNS and lang.contiguous_axis(problem.out) == 1
    may_take_whole_rows = is_worth_whole_rows and not lang.why_no_bulk_copy(problem.out, (WARP_ROWS, BOX_COLUMNS))
    ways = [True, False] if may_take_whole_rows else [False]
    return [BulkStoreOp(count, way, problem.is_grouped) for way in ways for count in counts]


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
    # The given stages of operands come first, or else a fourth, where a smaller store leaves room for them.
    m, n, k = shape.block_tile
    free_bytes = lds_bytes - (stages or _WANTED_STAGES) * (m + n) * k * problem.a.dtype.itemsize
    stores = [op >> ep.MoveWindowsOp() for op in _list_stores(shape, problem, function is not None)]
    fitting = (store for store in stores if teams * _chain_bytes(store, shape, problem) <= free_bytes)
    store = next(fitting, stores[-1] if stages else stores[0])
    return store if function is None else ep.ElementwiseOp(function) >> store


def epilogue_lds_bytes(chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem, teams: int) -> int:
    # 1. Each team has its own copy of what the ops declare.
    total = teams * _chain_bytes(chain, shape, problem)

    # 2. The teams share one ring of prefetched inputs, unless the producer is busy gathering operands.
    if problem.inputs and not any(gathered(shape, problem.a, problem.b)):
        total += SLOTS * sum(wanted.pitch for wanted in prefetchable(problem, slice_of(shape)).values())
    return total
