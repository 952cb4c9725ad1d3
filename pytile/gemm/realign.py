"""Which strided matrices of a product `realign` copies, and how the copies lie.

An operand's copy is a plain matrix for each batch, whose rows start on cache lines. So is the result's.
"""

import math
from collections.abc import Sequence

import attrs

from pytile import lang
from pytile.core.index import Index, same
from pytile.gemm.matrices import GemmMatrices
from pytile.gemm.pipelines.warp_specialized_kernel import lds_axis, why_gathered
from pytile.gemm.problem import GemmProblem, arguments_of
from pytile.gemm.realigner import Realigner, copy_after, copy_before, workspace_for
from pytile.lang.view import as_input, repeats_along, simplified
from pytile.layout.affine import affine_form
from pytile.layout.descriptor import StridedAxis

Parts = Sequence[StridedAxis]  # the axes of memory that one axis of a matrix merges
_LINE_BYTES = 128
_SECTOR_BYTES = 32
_VECTOR_BYTES = 16
_USUAL_TILE_ROWS = 128


def _as_strided(view: lang.TensorView) -> lang.TensorView | None:
    """None if it is masked or empty, or if it sees an element more than once, as taps that overlap do."""
    if any(same(length, 0) for length in view.shape):
        return None
    if lang.strided_axes(view) is not None:
        return view
    form = affine_form(view.descriptor)
    if form is None or form.padded:
        return None
    parts = [part for dimension in form.dimensions for part in dimension]
    for axis, length in enumerate(form.lengths):
        seen = math.prod(part.length for part in parts if part.axis == axis)
        if not same(seen, length) and not (isinstance(seen, int) and isinstance(length, int) and seen < length):
            return None
    return simplified(view)


def is_unaligned(view: lang.TensorView) -> bool:
    strided = _as_strided(view)
    return strided is not None and not Realigner.is_aligned(strided)


def load_bytes(view: lang.TensorView) -> int:
    """What a thread gets by one load of an operand."""
    return lang.vector_bytes(view, 1 if lang.contiguous_axis(view) == 0 else 2)


def _is_out_of_reach(view: lang.TensorView, is_beside_taps: bool, uses_tma: bool) -> bool:
    if not uses_tma:
        return load_bytes(view) < _VECTOR_BYTES
    if is_beside_taps:  # K is padded tap by tap, so no box straddles two
        return lang.contiguous_axis(view) != lds_axis(view)
    return why_gathered(view, (_USUAL_TILE_ROWS, _LINE_BYTES // view.dtype.itemsize)) is not None


def _repeats_in_matrix(view: lang.TensorView) -> bool:
    """Its copy would be larger than the array."""
    return any(True in repeats and not same(n, 1) for repeats, n in zip(repeats_along(view)[1:], view.shape[1:]))


def is_scattered(view: lang.TensorView) -> bool:
    """Whether neighbouring elements of a tile fill no whole sector of memory, though the array has longer runs."""
    contiguous = lang.contiguous_axis(view)
    if contiguous is None:
        return True
    axes = lang.strided_axes(view)
    parts = axes[1 + contiguous] if axes else []
    run = parts[-1].length if len(parts) > 1 else None
    return isinstance(run, int) and run * view.dtype.itemsize < _SECTOR_BYTES


def _packed(parts: Parts, stride: Index) -> list[StridedAxis]:
    """With the last at this stride, and no gaps."""
    lengths = [length for length, _ in parts]
    return [StridedAxis(length, stride * math.prod(lengths[at + 1 :])) for at, length in enumerate(lengths)]


def _with_axes(view: lang.TensorView, axes: Parts, groups: Sequence[Sequence[int]]) -> lang.TensorView:
    """The same memory, with an axis for each group of `axes`."""
    descriptor = lang.make_naive_tensor_descriptor([axis.length for axis in axes], [axis.stride for axis in axes])
    return view.with_descriptor(descriptor).merge(*groups)


def _groups_for_copying(axes: Parts, first_column: int) -> list[list[int]]:
    """A copy's tile is fitted to constant lengths. Others may be short, so they are merged into two long axes.

    The second runs along the workspace's rows. The first ends in the array's contiguous axis, if that is another.
    """
    *outer, last = range(len(axes))
    if all(isinstance(stride, int) for _, stride in axes):
        return [[axis] for axis in range(len(axes))]
    unit = next((axis for axis in reversed(range(len(axes))) if same(axes[axis].stride, 1)), last)
    if unit == last:
        return [outer[:first_column], [*outer[first_column:], last]]
    first_inner = max(first_column, unit + 1)
    return [[*(axis for axis in outer[:first_inner] if axis != unit), unit], [*outer[first_inner:], last]]


class _PlainMatrices:
    """A workspace for a view's elements. Batches that see the same ones share a matrix.

    `original` and `copy` see the view's memory and the workspace alike, and `matrices` stands in for the view. If the
    copy `ends_in_zeros`, and its rows are one axis of it, they are filled up to a whole vector.
    """

    def __init__(self, view: lang.TensorView, realigner: Realigner, ends_in_zeros: bool) -> None:
        # 1. The workspace.
        batch_parts, row_parts, column_parts = lang.strided_axes(view) or []
        batches, rows, columns = view.shape
        line, vector = _LINE_BYTES // view.dtype.itemsize, _VECTOR_BYTES // view.dtype.itemsize
        pitch = lang.ceil_div(columns, line) * line
        distinct = [part for part in batch_parts if not same(part.stride, 0)]
        space = workspace_for(realigner, view, (math.prod(length for length, _ in distinct), rows, pitch))

        # 2. The two sides of the copy.
        axes = [*distinct, *row_parts, *column_parts]
        first_column = len(axes) - len(column_parts)
        groups = _groups_for_copying(axes, first_column)
        self.original = _with_axes(view, axes, groups)
        leading = _packed(axes[:first_column], pitch)
        if ends_in_zeros and len(groups[-1]) == len(column_parts):
            columns = lang.ceil_div(columns, vector) * vector
            self.copy = _with_axes(space, [*leading, StridedAxis(columns, 1)], [*groups[:-1], [first_column]])
        else:
            self.copy = _with_axes(space, [*leading, *_packed(column_parts, 1)], groups)

        # 3. The product's view.
        if len(distinct) in (0, len(batch_parts)):
            batch = [StridedAxis(batches, rows * pitch if distinct else 0)]
        else:
            packed = iter(leading)
            batch = [part if same(part.stride, 0) else next(packed) for part in batch_parts]
        seen = [*batch, StridedAxis(rows, pitch), StridedAxis(columns, 1)]
        self.matrices = _with_axes(space, seen, [range(len(batch)), [len(batch)], [len(batch) + 1]])


def _operand(view: lang.TensorView, realigner: Realigner, is_beside_taps: bool, keeps_sizes: bool) -> lang.TensorView:
    """The view, or its copy."""
    strided = _as_strided(view)
    if strided is None:
        return view
    is_better_copied = _is_out_of_reach(view, is_beside_taps, realigner.uses_tma) and not _repeats_in_matrix(strided)
    if realigner.is_aligned(strided) and not is_better_copied:
        return view

    # A copy that need not transpose does not. But wgmma reads only 16-bit elements transposed.
    is_turned = lang.contiguous_axis(view) == 0 and (view.dtype.itemsize == 2 or not realigner.uses_tma)
    plain = _PlainMatrices(strided.mT if is_turned else strided, realigner, ends_in_zeros=not keeps_sizes)
    copy_before(realigner, plain.original, plain.copy)
    return as_input(plain.matrices.mT if is_turned else plain.matrices)


def _result(out: lang.TensorView, realigner: Realigner) -> lang.TensorView:
    """The view, or a workspace if stores to it would be scattered."""
    strided = _as_strided(out)
    if strided is None or not realigner.is_overwritten(out) or not is_scattered(strided):
        return out
    plain = _PlainMatrices(strided, realigner, ends_in_zeros=False)
    copy_after(realigner, plain.copy, plain.original)
    return plain.matrices


def groups_on_copies(matrices: GemmMatrices, realigner: Realigner) -> GemmMatrices:
    """Groups by `row_ends` get their copies before they become a problem. Those in lists get none."""
    if matrices.row_ends is None:
        return matrices
    a, b = (_operand(view, realigner, is_beside_taps=False, keeps_sizes=True) for view in (matrices.a, matrices.b))
    return attrs.evolve(matrices, a=a, b=b)


def problem_on_copies(problem: GemmProblem, realigner: Realigner) -> GemmProblem:
    if problem.is_grouped:
        return problem

    def operand(view: lang.TensorView, other: lang.TensorView) -> lang.TensorView:
        is_beside_taps = _as_strided(other) is None and isinstance(view.shape[2], int)
        return _operand(view, realigner, is_beside_taps, keeps_sizes=is_beside_taps and realigner.uses_tma)

    arguments = attrs.evolve(arguments_of(problem), out=_result(problem.out, realigner))
    return attrs.evolve(problem, a=operand(problem.a, problem.b), b=operand(problem.b, problem.a), e=arguments)
