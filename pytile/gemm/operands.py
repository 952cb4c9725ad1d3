"""From the operands as they are passed to the views that a pipeline multiplies, and the side inputs beside them.

A quantized operand's scales are kept apart wherever a matrix instruction lies within one block. `codes - zeros` is
then exact in 16 bits, and each block's sum is scaled in fp32, so no weight is rounded and no scale can overflow.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from pytile import lang
from pytile.core.dtypes import BF16, E2M1, E8M0, F16, F32, FLOAT8, I8, DType
from pytile.gemm.operand_functions import OperandFunction, applied_to
from pytile.gemm.quantization import GemmQuantization, Sides
from pytile.lang.sources import Indirection, gathered_along
from pytile.lang.view import cut_short, source_of, tensor_of
from pytile.layout.descriptor import StridedAxis
from pytile.quantization.preshuffled import PreshuffledSource
from pytile.quantization.reading import Gives, QuantizedSource
from pytile.targets.matrix import FORMAT_NUMBERS, MICROSCALED_BLOCK

_INSTRUCTION_BYTES = 32  # along K, of the shallowest matrix instruction that every target has


class Operands(NamedTuple):
    a: lang.TensorView
    b: lang.TensorView
    quantization: Sides = (None, None)


def quantized_source_of(view: lang.TensorView) -> QuantizedSource | None:
    source = source_of(view)
    if isinstance(source, Indirection):
        return quantized_source_of(source.inner)
    return source if isinstance(source, QuantizedSource) else None


def _giving(view: lang.TensorView, gives: Gives, dtype: DType) -> lang.TensorView:
    source = source_of(view)
    if isinstance(source, Indirection):
        source = attrs.evolve(source, inner=_giving(source.inner, gives, dtype))
    else:
        assert isinstance(source, QuantizedSource)
        source = attrs.evolve(source, gives=gives, dtype=dtype)
    return attrs.evolve(view, memory=attrs.evolve(tensor_of(view), dtype=dtype), source=source)


def with_whole_k(view: lang.TensorView) -> lang.TensorView:
    """A view of scales, on the promise that no window passes the end of K. They are masked by their own array."""
    source, along_k = source_of(view), _own_axis(view, 2)
    if not isinstance(source, QuantizedSource) or along_k is None:
        return view
    return attrs.evolve(view, source=attrs.evolve(source, scales=source.scales.in_bounds(along_k)))


def _own_axis(view: lang.TensorView, axis: int) -> int | None:
    """The axis of a derived view's source that one of its own is, counted from the end; None if it is not just one."""
    source, axes = source_of(view), lang.strided_axes(view)
    if source is None or axes is None or len(axes[axis]) != 1 or not isinstance(tag := axes[axis][0].stride, int):
        return None
    return source.tags.index(tag) - len(source.tags) if tag else None


def _gathered_axes(view: lang.TensorView) -> list[int]:
    source = source_of(view)
    return [source.axis - len(source.tags), *_gathered_axes(source.inner)] if isinstance(source, Indirection) else []


def _block_of(view: lang.TensorView, source: QuantizedSource) -> tuple[int, int] | None:
    """The rows and the K that are sure to share a scale; None if K is not a plain axis of the matrix."""
    along_k = _own_axis(view, 2)
    if along_k not in (-1, -2) or along_k in _gathered_axes(view):
        return None
    assert along_k is not None
    across = -3 - along_k
    has_plain_rows = _own_axis(view, 1) == across and across not in _gathered_axes(view)
    return source.encoding.block[across] if has_plain_rows else 1, source.encoding.block[along_k]


def as_matrices(view: lang.TensorView, merged: Sequence[Sequence[StridedAxis]]) -> lang.TensorView:
    """The same memory, with an axis for each list of parts."""
    numbers = itertools.count()
    groups = [[next(numbers) for _ in parts] for parts in merged]
    lengths, strides = zip(*(part for parts in merged for part in parts))
    return view.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides)).merge(*groups)


def _seen_like(view: lang.TensorView, array: lang.TensorView, per_column: int = 1) -> lang.TensorView | None:
    """An array that has the axes of a derived view's source, with the view's own; None if that does more than merge.

    A column of the array stands for `per_column` of K.
    """
    source, axes = source_of(view), lang.strided_axes(view)
    if source is None or axes is None:
        return None
    in_memory = dict(zip(source.tags, lang.strided_axes(array) or []))
    columns = lang.ceil_div(view.shape[2], per_column)
    if per_column > 1:
        axes[2] = [axes[2][0]._replace(length=columns)]

    def parts_of(length: lang.Index, tag: lang.Index) -> list[StridedAxis]:
        """A preshuffled array has two for each axis of its matrix."""
        slowest, *others = in_memory.get(int(tag), [StridedAxis(length, 0)])
        return [StridedAxis(lang.ceil_div(length, math.prod(part.length for part in others)), slowest.stride), *others]

    merged = [[part for each in axis for part in parts_of(*each)] for axis in axes]
    return cut_short(as_matrices(array, merged), (*view.shape[:2], columns))


def _stored(view: lang.TensorView, source: QuantizedSource) -> lang.TensorView | None:
    """The array of codes, with the view's axes; None if it is gathered, or packed along another axis than K."""
    packed_axis = source.encoding.packed_axis
    if source is not source_of(view) or packed_axis not in (None, _own_axis(view, 2)):
        return None
    return _seen_like(view, source.codes, 1 if packed_axis is None else 2)


def _exponents(view: lang.TensorView, source: QuantizedSource) -> lang.TensorView | None:
    """The array of scales, with the view's axes, if the format is MXFP4, with two codes to a byte, or MXFP8."""
    is_microscaled = source.scales.dtype == E8M0 and _bare_type(view) in FORMAT_NUMBERS
    is_microscaled &= source.encoding.code_dtype != E2M1 or source.encoding.packed_axis is not None
    block = source.encoding.block if _own_axis(view, 2) == -1 else source.encoding.block[::-1]
    if source is not source_of(view) or not is_microscaled or block != (1, MICROSCALED_BLOCK):
        return None
    return _seen_like(view, source.scales, MICROSCALED_BLOCK)


def _in_memory(view: lang.TensorView) -> lang.TensorView:
    """A preshuffled weight's elements need no computing, so every pipeline can take them as a plain view's."""
    source = source_of(view)
    return (isinstance(source, PreshuffledSource) and _seen_like(view, source.matrix)) or view


def _bare_type(view: lang.TensorView) -> DType | None:
    """That in which the operand lies in memory, if it could be multiplied as it is, but for scales."""
    source = quantized_source_of(view)
    if source is None:
        return view.dtype
    encoding = source.encoding
    return None if source.zeros or encoding.zero or encoding.decode else encoding.code_dtype


def _unshuffled(shuffled: lang.TensorView, other: lang.TensorView) -> tuple[lang.TensorView, lang.TensorView]:
    """A matrix whose K is stored in another order is taken as it lies, and the other operand is gathered to match."""
    source = source_of(shuffled)
    if not isinstance(source, Indirection) or source.inverse is None:
        return shuffled, other
    if _own_axis(shuffled, 2) != source.axis - len(source.tags):
        return shuffled, other
    as_stored = attrs.evolve(shuffled, memory=tensor_of(source.inner), source=source_of(source.inner))
    return as_stored, cut_short(gathered_along(other, source.inverse, 2), other.shape)


def _dequantized_type(other: DType) -> DType:
    """That in which a quantized operand meets a plain one of this dtype, and to which its function's results round."""
    return other if other in (F16, BF16, F32) else BF16


def _keeps_scales_apart(views: Sequence[lang.TensorView], dtype: DType) -> bool:
    blocks = [_block_of(view, source) for view in views if (source := quantized_source_of(view))]
    return all(block and block[1] * min(2, dtype.itemsize) % _INSTRUCTION_BYTES == 0 for block in blocks)


def _apart(view: lang.TensorView, dtype: DType) -> tuple[lang.TensorView, GemmQuantization | None]:
    source = quantized_source_of(view)
    if source is None:
        return applied_to(view, None, dtype), None
    block, stored = _block_of(view, source), _stored(view, source)
    assert block is not None
    lies_along_k = stored is not None and lang.contiguous_axis(stored) == 1
    side = GemmQuantization(
        block=block,
        scales=_giving(view, "scales", F32),
        zeros=source.zeros and _giving(view, "zeros", F32),
        zeros_dtype=source.zeros.dtype if source.zeros else None,
        codes=stored if lies_along_k and not source.encoding.has_pairs_in_halves else None,
        is_preshuffled=lies_along_k and source.encoding.preshuffled_axis is not None,
        exponents=_exponents(view, source),
        encoding=source.encoding,
        tables=source.tables,
    )
    if _bare_type(view) != dtype:
        return _giving(view, "unscaled", dtype), side
    return stored or _codes_through_indirections(view, source), side


def _codes_through_indirections(view: lang.TensorView, quantized: QuantizedSource) -> lang.TensorView:
    """Gathered rows of codes are still plain elements, which asynchronous copies can bring."""
    source = source_of(view)
    if not isinstance(source, Indirection) or source_of(source.inner) is not quantized:
        return _giving(view, "unscaled", quantized.codes.dtype)
    gathered = gathered_along(quantized.codes, source.indices, source.axis)
    return attrs.evolve(view, memory=tensor_of(gathered), source=source_of(gathered))


def make_operands(
    a: lang.TensorView,
    b: lang.TensorView,
    functions: Sequence[OperandFunction | None],
    applies_scales: bool,
    shifts_k: bool,
    in_fp32: bool,
) -> Operands:
    """`applies_scales` is the pipeline's promise. With `shifts_k`, a tile may start anywhere along K.

    With `in_fp32`, quantized operands are scaled as they are loaded, and multiplied in that type.
    """
    a, b = _in_memory(a), _in_memory(b)
    if not any(functions) and not any(map(quantized_source_of, (a, b))):
        return Operands(a, b)

    # 1. The functions see whole elements, scales included.
    plain = [view.dtype for view in (a, b) if quantized_source_of(view) is None]
    dtype = a.dtype if len(plain) == 2 else _dequantized_type(plain[0] if plain else BF16)
    a, b = (
        applied_to(view, function, dtype if quantized_source_of(view) else view.dtype) if function else view
        for view, function in zip((a, b), functions)
    )
    if not shifts_k:
        b, a = _unshuffled(b, a)
        a, b = _unshuffled(a, b)

    # 2. A pipeline that knows nothing of scales gets them in the elements. So does one whose instructions would cross
    # blocks, but in fp32, where that does no harm.
    if not applies_scales and not in_fp32:
        return Operands(applied_to(a, None, dtype), applied_to(b, None, dtype))
    if not _keeps_scales_apart((a, b), dtype) or ((shifts_k or in_fp32) and any(map(quantized_source_of, (a, b)))):
        return Operands(applied_to(a, None, F32), applied_to(b, None, F32))

    # 3. Two operands of one 8-bit type are multiplied as such.
    bare = _bare_type(a)
    if bare is not None and bare in (*FLOAT8, I8) and bare == _bare_type(b) and _keeps_scales_apart((a, b), bare):
        dtype = bare
    (a, of_a), (b, of_b) = _apart(a, dtype), _apart(b, dtype)
    return Operands(a, b, (of_a, of_b))
