"""Matrix multiplication."""

from collections.abc import Callable, Mapping

import attrs
import numpy as np

import pytile as pt

Function = Callable[..., object]


def _refusal(first: pt.ArrayLayout, second: pt.ArrayLayout, reason: str) -> pt.SpecError:
    return pt.SpecError(f"a has the shape {first.shape} and b has {second.shape}, {reason}")


def _batch_shape(first: pt.ArrayLayout, second: pt.ArrayLayout) -> tuple[int, ...]:
    a_batch, b_batch = first.shape[:-2], second.shape[:-2]
    batch = []
    for axis in range(-max(len(a_batch), len(b_batch)), 0):
        one = a_batch[axis] if -axis <= len(a_batch) else 1
        other = b_batch[axis] if -axis <= len(b_batch) else 1
        if one != 1 and other != 1 and other != one:
            raise _refusal(first, second, "whose batch axes do not broadcast; make each pair equal, or one of it 1.")
        batch.append(other if one == 1 else one)
    return tuple(batch)


def matmul_geometry(first: pt.ArrayLayout, second: pt.ArrayLayout) -> pt.GemmGeometry:
    # 1. As in NumPy, a vector is one row of A or one column of B, and the result lacks that axis.
    if not first.shape or not second.shape:
        raise _refusal(first, second, "but each needs an axis or more; scale by a number in the epilogue.")
    has_m, has_n = len(first.shape) > 1, len(second.shape) > 1
    a = first if has_m else first._replace(shape=(1, *first.shape), strides=(0, *first.strides))
    b = second if has_n else second._replace(shape=(*second.shape, 1), strides=(*second.strides, 0))

    # 2. The sizes.
    m, k = a.shape[-2:]
    depth, n = b.shape[-2:]
    if depth != k:
        advice = "if b is stored as [N, K], pass its transpose" if k == n else "make them equal"
        raise _refusal(first, second, f"so K is both {k} and {depth}; {advice}.")
    batch = _batch_shape(first, second)
    batch_names = [f"batch{axis}" for axis in range(len(batch))]

    # 3. The operands.
    a_strides = pt.broadcast_strides("a", a, (*batch, m, k))
    *b_batch_strides, b_k_stride, b_n_stride = pt.broadcast_strides("b", b, (*batch, k, n))
    operands = {
        "a": pt.View(first, (*batch_names, "m", "k"), a_strides),
        "b": pt.View(second, (*batch_names, "n", "k"), (*b_batch_strides, b_n_stride, b_k_stride)),
    }

    # 4. The result.
    shape = list(batch)
    row_axes: list[int] = []
    column_axes: list[int] = []
    hidden_axes = []
    if has_m:
        row_axes.append(len(shape))
        shape.append(m)
    else:
        hidden_axes.append(len(batch))
    if has_n:
        column_axes.append(len(shape))
        shape.append(n)
    else:
        hidden_axes.append(len(batch) + 1)
    return pt.GemmGeometry(
        sizes={**dict(zip(batch_names, batch)), "m": m, "n": n, "k": k},
        operands=operands,
        result_shape=shape,
        result_axes=(*batch_names, "m", "n"),
        hidden_axes=hidden_axes,
        row_axes=row_axes,
        column_axes=column_axes,
    )


@attrs.frozen(kw_only=True, repr=False)
class Matmul(pt.GemmOperator):
    """What `Gemm` and `GroupedGemm` share."""

    a_elementwise: Function | None = None
    b_elementwise: Function | None = None

    operand_names = ("a", "b")
    has_plain_matrices = True

    @property
    def operand_functions(self) -> tuple[Function | None, Function | None]:
        return self.a_elementwise, self.b_elementwise


@attrs.frozen(kw_only=True, repr=False)
class Gemm(Matmul):
    """`gemm(a, b)` is `numpy.matmul`, batch axes and their broadcasting included, and then the epilogue.

    Either operand may be a `pt.Quantized` or a `pt.Gathered`. `a_elementwise` and `b_elementwise` are functions of
    each element of an operand, whose results are rounded to its dtype; for a quantized one, to that of the other, or
    bfloat16. Their further parameters become keywords of the call: numbers, or arrays that broadcast against it.
    """

    kernel_name = "gemm"
    realigns_by_default = True

    def describe_geometry(self, first: pt.ArrayLayout, second: pt.ArrayLayout, given: pt.Arguments) -> pt.GemmGeometry:
        return matmul_geometry(first, second)

    def compute_product(self, values: Mapping[str, np.ndarray], geometry: pt.GemmGeometry) -> np.ndarray:
        return np.asarray(values["a"] @ values["b"])
