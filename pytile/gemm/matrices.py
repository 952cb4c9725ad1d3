"""From the matrices that a GEMM operator sees in its arrays to the kernel's problems."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from pytile.core.dtypes import F32, I32
from pytile.core.errors import SpecError
from pytile.core.index import Index, ceil_div, same
from pytile.epilogue.arguments import ChainArguments
from pytile.epilogue.chainer import EpilogueChainer, narrowing_of, slice_multiple_of
from pytile.epilogue.columns import with_parts_as_batches
from pytile.epilogue.keywords import has_own_shape
from pytile.epilogue.reductions import Reduction
from pytile.epilogue.shaped import ShapedArray
from pytile.gemm.binding import keywords_by_width
from pytile.gemm.depth_ranges import DepthRanges
from pytile.gemm.groups import RowRanges, in_few_launches
from pytile.gemm.problem import GemmProblem, arguments_of, is_plain
from pytile.gemm.quantization import Sides
from pytile.ir.values import Scalar
from pytile.kernel.names import ListItem, argument_of
from pytile.kernel.symbols import Symbols
from pytile.lang import TensorView
from pytile.lang.trace import ProgramTrace, read_late_of
from pytile.lang.view import in_epilogue, is_input, source_of


def batched(view: TensorView) -> TensorView:
    """As [batch, row, column], where the batch merges all axes but the last two."""
    rank = len(view.shape)
    if rank < 2:
        raise SpecError(f"{view} has no rows and columns; give its View two axes or more, or write view_matrices.")
    return view.merge(range(rank - 2), [rank - 2], [rank - 1])


@attrs.frozen(eq=False)
class GemmMatrices:
    """One product of an operator's: `a` is [batch, m, k] and `b` is [batch, n, k].

    `view_result` turns the view of the result, or of an array of the epilogue, into [batch, m, n]. By default the batch
    merges all its axes but the last two.

    There are three ways to run groups of different sizes together, each with a batch of 1 in `a`. `row_ends` is a
    vector of int32: the rows up to `row_ends[g]` meet `b[g]`, and those after the last meet zeros. With `k_ends`, the
    K up to `k_ends[g]` gives the result's batch g. Or each group has a record of its own, whose `item` says which item
    of the lists `out`, and those of the epilogue, is its.
    """

    a: TensorView
    b: TensorView
    view_result: Callable[[TensorView], TensorView] = batched
    row_ends: TensorView | None = attrs.field(default=None, kw_only=True)
    k_ends: TensorView | None = attrs.field(default=None, kw_only=True)
    item: int | None = attrs.field(default=None, kw_only=True)
    _quantization: Sides = attrs.field(default=(None, None), kw_only=True, repr=False)


def quantization_of(matrices: GemmMatrices) -> Sides:
    return matrices._quantization


def views_for(matrices: GemmMatrices, symbols: Symbols) -> Mapping[str, TensorView]:
    """The call's, or for an item of lists its own, by the names of their lists."""
    if matrices.item is None:
        return symbols.views
    return {
        name.list_name: view
        for name, view in symbols.views.items()
        if isinstance(name, ListItem) and name.position == matrices.item
    }


def checked_matrices(who: str, listed: object) -> list[GemmMatrices]:
    """Refuses what the operator's author got wrong."""
    found = list(listed) if isinstance(listed, Iterable) else []
    if not found or not all(isinstance(each, GemmMatrices) for each in found):
        raise SpecError(f"{who}.view_matrices gave {found or listed!r}; give a list of pytile.GemmMatrices.")
    if any(each.item is not None for each in found) and any(each.item is None or each.row_ends for each in found):
        raise SpecError(f"{who}.view_matrices gives an item; then give one in each record, and no row_ends.")
    return found


def _check_sizes(who: str, matrices: GemmMatrices, out: TensorView, parts: int) -> None:
    """Sizes that could differ would let the kernel leave part of the result out, or pass an array's end."""
    a, b = matrices.a, matrices.b
    for view in (a, b, out):
        if not isinstance(view, TensorView) or len(view.shape) != 3:
            raise SpecError(f"{who}.view_matrices gives {view!r}; give a view of three axes, as `view.merge` makes.")
    batch, m, n = out.shape
    if (matrices.row_ends is not None or matrices.item is not None) and not same(batch, 1):
        raise SpecError(f"{who}.view_matrices gives groups a batch of {batch}; it must be 1.")
    for field, ends in (("row_ends", matrices.row_ends), ("k_ends", matrices.k_ends)):
        if ends is not None and (len(ends.shape) != 1 or ends.dtype != I32):
            raise SpecError(f"{who}.view_matrices gives {field}={ends!r}; give a vector of int32.")
    a_batch = b_batch = batch
    if matrices.row_ends is not None:
        b_batch = matrices.row_ends.shape[0]
    if matrices.k_ends is not None:
        if matrices.row_ends or matrices.item is not None or not same(batch, matrices.k_ends.shape[0]):
            raise SpecError(f"{who}.view_matrices gives k_ends; then give no other groups, and a batch for each end.")
        a_batch = b_batch = 1
    k = a.shape[2]
    wanted = (a_batch, m, k, b_batch, n if parts == 1 else b.shape[1], k)
    if not all(map(same, (*a.shape, *b.shape), wanted)):
        raise SpecError(
            f"{who}.view_matrices sees A as {a.shape}, B as {b.shape} and the result as {out.shape}, but they must be "
            "[batch, m, k], [batch, n, k] and [batch, m, n]. Give equal axes one name in describe_geometry."
        )


def _require_parts(program: ProgramTrace, sums: Index, columns: Index, parts: int) -> None:
    """Binding has seen to it, but an exported launcher is given the two sizes apart."""
    reason = f"B must have {parts} columns for each of the result, and is {{}} off."
    program.require_at_most(abs(sums - parts * columns), 0, reason)


def _require_blocks(program: ProgramTrace, shaped: Mapping[str, ShapedArray], out: TensorView) -> None:
    """The same for the lengths of arrays that have an element for each block."""
    for name, (keyword, view) in shaped.items():
        for axis, size, own, whole in zip(("rows", "columns"), keyword.block or (), view.shape[1:], out.shape[1:]):
            if size > 1:
                reason = f"{name} must have an element for each {size} {axis} of the result, and is {{}} off."
                program.require_at_most(abs(own - ceil_div(whole, size)), 0, reason)


def _problem_of(
    matrices: GemmMatrices,
    views: Mapping[str, TensorView],
    chain: EpilogueChainer,
    arguments: ChainArguments,
    joining: ProgramTrace | None,
) -> GemmProblem:
    """`arguments` lacks the epilogue's arrays. `joining` is where a last launch may join its reductions."""
    wide_keywords, keywords = keywords_by_width(chain)
    arrays, wide, reductions, shaped, per_group = {}, {}, {}, {}, []
    for name, view in views.items():
        keyword = wide_keywords.get(argument_of(name)) or keywords.get(argument_of(name))
        if keyword is None or name == "out":
            continue
        seen = matrices.view_result(view)
        if len(view.shape) > len(views["out"].shape):
            per_group.append(name)
        if has_own_shape(keyword):
            shaped[name] = ShapedArray(keyword, seen if is_input(seen) else in_epilogue(seen))
        elif keyword.reduces:
            reductions[name] = Reduction(name, seen, joining)
        elif keyword.name not in wide_keywords:
            arrays[name] = seen
        elif arguments.narrowing.is_in_halves and keyword.use in ("output", "update"):
            wide[name] = with_parts_as_batches(seen, arguments.narrowing.parts, arguments.out.shape[2])
        else:
            wide[name] = seen
    arguments = attrs.evolve(arguments, arrays=arrays, wide=wide, reductions=reductions, shaped=shaped)
    problem = GemmProblem(matrices.a, matrices.b, arguments, quantization=matrices._quantization)
    if matrices.row_ends is not None:
        return RowRanges(problem, matrices.row_ends, per_group).problem
    return problem if matrices.k_ends is None else DepthRanges(problem, matrices.k_ends).problem


def problems_of(
    who: str, listed: Sequence[GemmMatrices], symbols: Symbols, chain: EpilogueChainer, program: ProgramTrace | None
) -> list[GemmProblem]:
    """Without a program, the problems are only looked at."""
    numbers = {name: Scalar(name, F32) for name in symbols.scalars}
    read_late = read_late_of(program) if program else set()
    narrowing, multiple = narrowing_of(chain), slice_multiple_of(chain)
    problems = []
    for matrices in listed:
        views = views_for(matrices, symbols)
        if "out" not in views:
            raise SpecError(f"{who}.view_matrices gives item={matrices.item}, but the binding has {list(views)} there.")
        out = matrices.view_result(views["out"])
        _check_sizes(who, matrices, out, narrowing.parts)
        if program and narrowing.parts > 1:
            _require_parts(program, matrices.b.shape[1], out.shape[2], narrowing.parts)
        is_whole_result = len(listed) == 1 and matrices.item is None and not (matrices.row_ends or matrices.k_ends)
        arguments = ChainArguments(out, {}, numbers, read_late, narrowing=narrowing, slice_multiple=multiple)
        problems.append(_problem_of(matrices, views, chain, arguments, program if is_whole_result else None))
        if program:
            _require_blocks(program, arguments_of(problems[-1]).shaped, out)
    # One launch picks among groups by their addresses, which is all that tells only plain arrays apart.
    if listed[0].item is None or not all(map(is_plain, problems)) or any(map(source_of, symbols.views.values())):
        return problems
    return in_few_launches(problems, len(symbols.views), program)


def note_late_items(program: ProgramTrace, listed: Sequence[GemmMatrices]) -> None:
    """The epilogue knows lists by their names, and what it reads late of one it reads late of each item."""
    items = [matrices.item for matrices in listed if matrices.item is not None]
    read_late = read_late_of(program)
    read_late |= {(ListItem(one, at), ListItem(other, at)) for one, other in read_late for at in items}
