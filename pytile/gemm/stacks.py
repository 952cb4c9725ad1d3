"""The epilogue of a block that takes several batches, whose accumulator is a stack of matrices: [batch, m, n]."""

from collections.abc import Sequence

import attrs

from pytile import lang
from pytile.core.index import Index
from pytile.epilogue.chainer import EpilogueChainer
from pytile.epilogue.runner import Handover, run_chain
from pytile.gemm.elementwise import is_elementwise
from pytile.gemm.problem import GemmProblem, arguments_of, with_results_seen


def _as_one_matrix(view: lang.TensorView, origin: Sequence[Index], batches: int, rows: int) -> lang.TensorView:
    """A batch of 1, in which the block's rows of each of its batches follow those of the one before."""
    each_axis = [[0], [1], [2]]
    columns = lang.make_pass_through_transform(view.shape[2])
    masks = [lang.make_pad_transform(length, 0, 0) for length in view.shape[:2]]
    boxes = [lang.make_offset_transform(batches, origin[0]), lang.make_offset_transform(rows, origin[1])]
    own = view.transform([*masks, columns], each_axis, each_axis).transform([*boxes, columns], each_axis, each_axis)
    return own.merge([], [0, 1], [2]).in_bounds(0, 1)


def run_chain_on_stack(
    chain: EpilogueChainer, problem: GemmProblem, stack: lang.Tile, origin: Sequence[Index], handover: Handover
) -> None:
    batches, rows, columns = stack.shape
    first, top, left = origin

    # 1. An epilogue that works element by element takes the whole stack at once.
    if is_elementwise(chain, problem, lang.target()):
        joined = with_results_seen(problem, lambda view: _as_one_matrix(view, origin, batches, rows))
        matrix = lang.reshape(stack, (batches * rows, columns))
        at_once = attrs.evolve(handover, slice_lengths=matrix.shape)
        run_chain(chain, arguments_of(joined), matrix, (0, 0, left), at_once)
        return

    # 2. Any other gets the matrices one by one, through LDS, each at its own coordinates.
    lds = lang.allocate_lds(stack.shape, stack.dtype, "stack")
    lang.block_sync_lds()
    lang.store_tile(lang.make_tile_window(lds, stack.shape), stack)
    lang.block_sync_lds()
    for batch in lang.range(lang.minimum(batches, problem.sizes[0] - first), name="batch"):
        matrix = lang.load_tile(lang.make_tile_window(lds, (rows, columns), (batch, 0, 0)))
        run_chain(chain, arguments_of(problem), matrix, (first + batch, top, left), Handover((rows, columns)))
