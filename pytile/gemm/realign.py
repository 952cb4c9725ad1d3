"""Which strided matrices of a product `realign` copies, and how the copies lie.

An operand's copy is a plain matrix for each batch, whose rows start on cache lines. So is the result's.
"""

import math
from collections.abc import Sequence

import attrs

from pytile import lang
from pytile.core.index import Index, multiple_of, same
from pytile.gemm.copy_hints import LINE_BYTES
from pytile.gemm.matrices import GemmMatrices, quantization_of
from pytile.gemm.operands import as_matrices, quantized_source_of
from pytile.gemm.pipelines.warp_specialized_operands import lds_axis, why_gathered
from pytile.gemm.pipelines.warp_specialized_turning import must_be_turned
from pytile.gemm.problem import GemmProblem, arguments_of
from pytile.gemm.quantization import Sides
from pytile.gemm.realigner import (
    Realigner,
    clear_before,
    copy_after,
    copy_before,
    fits_a_buffer,
    typical_of,
    workspace_for,
)
from pytile.gemm.result_runs import ResultRun
from pytile.lang.view import as_input, repeats_along, simplified
from pytile.layout.affine import affine_form
from pytile.layout.descriptor import StridedAxis

Parts = Sequence[StridedAxis]  # the axes of memory that one axis of a matrix merges
_SECTOR_BYTES = 32
_VECTOR_BYTES = 16
_SHORTEST_UNKNOWN_RUN = 3  # times its multiple; a contraction knows those that are powers of two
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
    if must_be_turned(view):  # which the producer could do, but once for each tile that meets it
        return True
    if is_beside_taps:  # K is padded tap by tap, so no box straddles two
        return lang.contiguous_axis(view) != lds_axis(view)
    return why_gathered(view, (_USUAL_TILE_ROWS, LINE_BYTES // view.dtype.itemsize)) is not None


def _repeats_in_matrix(view: lang.TensorView) -> bool:
    """Its copy would be larger than the array."""
    return any(True in repeats and not same(n, 1) for repeats, n in zip(repeats_along(view)[1:], view.shape[1:]))


def run_bytes(view: lang.TensorView) -> float:
    """The fewest that may be neighbours both in memory and along a row or a column of a tile."""
    contiguous, axes = lang.contiguous_axis(view), lang.strided_axes(view)
    if contiguous is None:
        return view.dtype.itemsize
    parts = axes[1 + contiguous] if axes else []
    if len(parts) < 2:
        return math.inf
    run = parts[-1].length
    return view.dtype.itemsize * (run if isinstance(run, int) else _SHORTEST_UNKNOWN_RUN * multiple_of(run))


def is_scattered(view: lang.TensorView) -> bool:
    """Whether neighbouring elements of a tile may fill no whole sector of memory, though the array has longer runs."""
    return run_bytes(view) < _SECTOR_BYTES


def _packed(parts: Parts, stride: Index) -> list[StridedAxis]:
    """With the last at this stride, and no gaps."""
    lengths = [length for length, _ in parts]
    return [StridedAxis(length, stride * math.prod(lengths[at + 1 :])) for at, length in enumerate(lengths)]


def _with_axes(view: lang.TensorView, axes: Parts) -> lang.TensorView:
    """The same memory."""
    descriptor = lang.make_naive_tensor_descriptor([axis.length for axis in axes], [axis.stride for axis in axes])
    return view.with_descriptor(descriptor)


def _pitch(columns: Index, itemsize: int) -> Index:
    """Whole lines; or for a short row a power of two, so that it lies within one."""
    line = LINE_BYTES // itemsize
    pitch = lang.ceil_div(columns, line) * line
    for short in (line // 2, line // 4, line // 8):
        pitch = lang.where(columns <= short, short, pitch)
    return pitch


class _PlainMatrices:
    """A workspace for a view's elements. Batches that see the same ones share a matrix.

    `original` and `copy` see the view's memory and the workspace alike, and `matrices` stands in for the view. If the
    copy `ends_in_zeros`, its rows are filled up to a whole vector.
    """

    def __init__(self, view: lang.TensorView, realigner: Realigner, ends_in_zeros: bool) -> None:
        # 1. The workspace.
        batch_parts, row_parts, column_parts = lang.strided_axes(view) or []
        batches, rows, columns = view.shape
        pitch, vector = _pitch(columns, view.dtype.itemsize), _VECTOR_BYTES // view.dtype.itemsize
        distinct = [part for part in batch_parts if not same(part.stride, 0)]
        lengths = math.prod(length for length, _ in distinct), rows, pitch
        space = workspace_for(realigner, view, lengths, is_narrow=fits_a_buffer(realigner, view, lengths))

        # 2. The two sides of the copy. A row that is several axes gets its zeros apart, as a copy of nothing.
        leading = _packed([*distinct, *row_parts], pitch)
        self.original = _with_axes(view, [*distinct, *row_parts, *column_parts])
        self.copy = _with_axes(space, [*leading, *_packed(column_parts, 1)])
        self.zeros: lang.TensorView | None = None
        filled = lang.ceil_div(columns, vector) * vector
        if ends_in_zeros and len(column_parts) == 1:
            self.copy, columns = _with_axes(space, [*leading, StridedAxis(filled, 1)]), filled
        elif ends_in_zeros and multiple_of(columns) % vector and not realigner.uses_tma:  # TMA reads none of them
            all_rows = math.prod(space.shape[:2])
            ends = [lang.make_pass_through_transform(all_rows), lang.make_slice_transform(pitch, columns, filled)]
            flat = _with_axes(space, [StridedAxis(all_rows, pitch), StridedAxis(pitch, 1)])
            self.zeros, columns = flat.transform(ends, [[0], [1]], [[0], [1]]), filled

        # 3. The product's view.
        if len(distinct) in (0, len(batch_parts)):
            batch = [StridedAxis(batches, rows * pitch if distinct else 0)]
        else:
            packed = iter(leading)
            batch = [part if same(part.stride, 0) else next(packed) for part in batch_parts]
        self.matrices = as_matrices(space, [batch, [StridedAxis(rows, pitch)], [StridedAxis(columns, 1)]])


def _needs_copy(view: lang.TensorView, realigner: Realigner, is_beside_taps: bool) -> bool:
    strided = _as_strided(view)
    if strided is None:
        return False
    is_better_copied = _is_out_of_reach(view, is_beside_taps, realigner.uses_tma) and not _repeats_in_matrix(strided)
    return is_better_copied or not realigner.is_aligned(strided)


def _operand(
    view: lang.TensorView, realigner: Realigner, is_beside_taps: bool, keeps_sizes: bool, starts_anywhere: bool
) -> lang.TensorView:
    """The view, or its copy."""
    strided = _as_strided(view)
    if strided is None or not _needs_copy(view, realigner, is_beside_taps):
        return view
    return _copy_of(view, strided, realigner, keeps_sizes, starts_anywhere)


def _copy_of(
    view: lang.TensorView,
    strided: lang.TensorView,
    realigner: Realigner,
    keeps_sizes: bool,
    starts_anywhere: bool = False,
) -> lang.TensorView:
    """With `starts_anywhere`, a tile may start on any row, as a group's does."""
    # A copy that need not transpose does not. But wgmma reads only 16-bit elements transposed, and TMA's boxes start
    # on multiples of 16 bytes.
    tma_reads_columns = view.dtype.itemsize == 2 and not starts_anywhere
    is_turned = lang.contiguous_axis(view) == 0 and (tma_reads_columns or not realigner.uses_tma)
    plain = _PlainMatrices(strided.mT if is_turned else strided, realigner, ends_in_zeros=not keeps_sizes)
    copy_before(realigner, plain.original, plain.copy)
    if plain.zeros is not None:
        clear_before(realigner, view, plain.zeros)
    return as_input(plain.matrices.mT if is_turned else plain.matrices)


def _result(out: lang.TensorView, realigner: Realigner) -> lang.TensorView:
    """The view, or a workspace if stores to it would be scattered."""
    strided = _as_strided(out)
    if strided is None or not realigner.is_overwritten(out) or not is_scattered(strided):
        return out
    plain = _PlainMatrices(strided, realigner, ends_in_zeros=False)
    copy_after(realigner, plain.copy, plain.original)
    return plain.matrices


def _in_results_order(
    operand: lang.TensorView, out: lang.TensorView, axis: str, realigner: Realigner
) -> tuple[lang.TensorView, lang.TensorView]:
    """The operand's rows are the result's "m" or "n". The axes that those merge take the result's order."""
    own, results, at = lang.strided_axes(operand), lang.strided_axes(out), 1 + "mn".index(axis)
    assert own is not None and results is not None
    steps = [abs(typical_of(realigner)(part.stride)) for part in results[at]]
    order = sorted(range(len(steps)), key=lambda part: -steps[part])
    own[1], results[at] = ([parts[part] for part in order] for parts in (own[1], results[at]))
    return as_matrices(operand, own), as_matrices(out, results)


def _is_read_as_codes(view: lang.TensorView, sides: Sides, side: int, realigner: Realigner) -> bool:
    """Whether a quantized operand is never copied, which would take several times its own bytes.

    Only TMA gains enough by a copy, and not where `GemmPipelineMixedInput` has it bring the codes.
    """
    if quantized_source_of(view) is None:
        return False
    of_a, of_b = sides
    codes = of_b.codes if of_b and not of_a and side == 1 and view.dtype.itemsize == 2 else None
    return not realigner.uses_tma or (codes is not None and realigner.is_aligned(codes))


def _operands(
    views: Sequence[lang.TensorView],
    sides: Sides,
    realigner: Realigner,
    is_beside_taps: bool,
    keeps_sizes: bool,
    has_groups: bool = False,
) -> list[lang.TensorView]:
    return [
        view
        if _is_read_as_codes(view, sides, side, realigner)
        else _operand(view, realigner, is_beside_taps, keeps_sizes, starts_anywhere=has_groups and side == 0)
        for side, view in enumerate(views)
    ]


def groups_on_copies(matrices: GemmMatrices, realigner: Realigner) -> GemmMatrices:
    """Groups by `row_ends` get their copies before they become a problem. Those in lists get none."""
    if matrices.row_ends is None:
        return matrices
    a, b = _operands(
        [matrices.a, matrices.b], quantization_of(matrices), realigner, False, keeps_sizes=True, has_groups=True
    )
    return attrs.evolve(matrices, a=a, b=b)


def problem_on_copies(problem: GemmProblem, realigner: Realigner) -> GemmProblem:
    if problem.is_grouped:
        return problem
    operands, out = {"m": problem.a, "n": problem.b}, problem.out
    is_beside_taps = None in map(_as_strided, operands.values()) and isinstance(problem.a.shape[2], int)
    keeps_sizes = is_beside_taps and realigner.uses_tma

    # An operand's copy can take an order that spares the result its own.
    run, is_followed = ResultRun.of(problem), False
    if run and run.axis in realigner.may_lengthen and is_scattered(out):
        operand, reordered = _in_results_order(operands[run.axis], out, run.axis, realigner)
        is_followed = typical_of(realigner).follows_result and not _repeats_in_matrix(operand)
        if is_followed:
            operands[run.axis], out = _copy_of(operand, operand, realigner, keeps_sizes), reordered
        elif _needs_copy(operands[run.axis], realigner, is_beside_taps) and not is_scattered(reordered):
            operands[run.axis], out = operand, reordered

    arguments = attrs.evolve(arguments_of(problem), out=out if is_followed else _result(out, realigner))
    a, b = _operands([*operands.values()], problem.quantization, realigner, is_beside_taps, keeps_sizes)
    return attrs.evolve(problem, a=a, b=b, e=arguments)
