"""The one product: a contraction with an optional bias, whose gradients are contractions too.

Its subscripts are explicit, with no ellipsis or repeated label. The bias runs along the result's last axis.
"""

import functools
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.kernel.entry import NO_ENTRY
from pytile.kernel.spec import run_if_warm
from pytile.ops import BatchedContraction
from pytile.runtime.arrays import TensorSpec
from pytile.torch.first_calls import SpecCall, load_ahead, run_first_call
from pytile.torch.lengths import calls_of_other_lengths
from pytile.torch.tensors import (
    Context,
    add_bias,
    bare_apply,
    has_plain_memory,
    needs_dispatcher,
    precision_for,
    records_gradient,
    refuse_forward_mode,
    refuse_mixed_devices,
    unexpanded,
)


def contract(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None = None, precision: str = "exact") -> Tensor:
    if needs_dispatcher(a, b, bias):
        return contract_op(subscripts, a, b, bias, precision)
    return contract_eagerly(subscripts, a, b, bias, precision)


def contract_eagerly(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> Tensor:
    """For a caller who has asked `needs_dispatcher`."""
    if records_gradient(a, b, bias):
        return _record(subscripts, a, b, bias, precision)
    return _run(subscripts, a, b, bias, precision, False)


@functools.lru_cache(maxsize=1024)
def contraction_spec(subscripts: str, has_bias: bool, precision: str) -> BatchedContraction:
    return BatchedContraction(subscripts, epilogue=add_bias if has_bias else None, precision=precision)


def _terms(subscripts: str) -> list[str]:
    return subscripts.replace("->", ",").split(",")


def _result_shape(subscripts: str, a: Tensor, b: Tensor) -> list[int]:
    first, second, result = _terms(subscripts)
    sizes: dict[str, int] = {}
    for label, size in zip(first + second, (*a.shape, *b.shape)):
        if label not in sizes or sizes[label] == 1:
            sizes[label] = size
    return [sizes[label] for label in result]


# ---- Gradients ----


class _Gradient(NamedTuple):
    """How one operand's gradient comes from the result's gradient and the other operand."""

    subscripts: str
    grad_is_first: bool
    missing_axes: tuple[int, ...]  # those of the operand that the product lacks
    is_transposed: bool  # the product is the transpose of the gradient


def plan_gradient(subscripts: str, position: int, shape: Sequence[int], strides: Sequence[int]) -> _Gradient:
    """An axis along which the operand was broadcast is summed, and one that only it had is filled."""
    unit_axes = tuple([axis for axis, length in enumerate(shape) if length == 1]) if 1 in shape else ()
    is_column_major = len(shape) == 2 and bool(strides[0] == 1) and bool(strides[1] != 1)
    return _gradient_of_form(subscripts, position, unit_axes, is_column_major)


@functools.lru_cache(maxsize=1024)
def _gradient_of_form(subscripts: str, position: int, unit_axes: tuple[int, ...], is_column_major: bool) -> _Gradient:
    *operands, result = _terms(subscripts)
    own, other = operands[position], operands[1 - position]
    missing = tuple(axis for axis, label in enumerate(own) if axis in unit_axes or label not in other + result)
    labels = "".join(label for axis, label in enumerate(own) if axis not in missing)
    # Autograd would copy a parameter's gradient that lies otherwise than the parameter.
    is_transposed = is_column_major and not missing
    if is_transposed:
        labels = labels[::-1]
    # A GEMM writes fastest along the columns, which come from its second operand.
    grad_is_first = not labels or labels[-1] in other
    terms = f"{result},{other}" if grad_is_first else f"{other},{result}"
    return _Gradient(f"{terms}->{labels}", grad_is_first, missing, is_transposed)


def _gradient(
    ctx: "_Context", position: int, shape: Sequence[int], strides: Sequence[int], grad: Tensor, other: Tensor
) -> Tensor:
    product, grad_is_first, missing_axes, is_transposed = plan_gradient(ctx.subscripts, position, shape, strides)
    first, second = (grad, other) if grad_is_first else (other, grad)
    total = contract(product, first, second, None, ctx.precision)
    if is_transposed:
        total = total.T
    for axis in missing_axes:
        total = total.unsqueeze(axis)
    return total if total.shape == shape else total.expand(shape)


def _summing(shape: Sequence[int], axis: int) -> tuple[str, tuple[int, ...]]:
    """The subscripts that sum over all the other axes, as a product with ones, and the shape of those."""
    labels = string.ascii_letters[: len(shape)]
    return f"{labels.replace(labels[axis], '')},{labels}->{labels[axis]}", (*shape[:axis], *shape[axis + 1 :])


def bias_gradient(grad: Tensor, axis: int) -> Tensor:
    subscripts, shape = _summing(grad.shape, axis)
    return contract(subscripts, grad.new_ones(shape), grad)


def bias_gradient_call(grad: TensorSpec, axis: int, bias: Tensor) -> SpecCall:
    """The bias stands for its gradient, so that the call has a device. It is only compiled, so nothing is written."""
    subscripts, shape = _summing(grad.shape, axis)
    return SpecCall(contraction_spec(subscripts, False, "exact"), (TensorSpec(shape, grad.dtype), grad), {"out": bias})


class _Context(Context, Protocol):
    subscripts: str
    precision: str
    a_layout: tuple[Sequence[int], Sequence[int]]  # its shape and strides, if it is not saved


def _save(ctx: _Context, subscripts: str, a: Tensor, b: Tensor, precision: str) -> None:
    ctx.subscripts = subscripts
    ctx.precision = precision
    if b.requires_grad:
        ctx.save_for_backward(a, b)
    else:  # so that a frozen layer does not keep its input alive
        ctx.save_for_backward(None, b)
        ctx.a_layout = a.shape, a.stride()


def _backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    wanted = ctx.needs_input_grad  # a custom op is not told of a bias that was left out
    grad = unexpanded(grad)
    a_gradient = b_gradient = None
    if wanted[1]:
        shape, strides = ctx.a_layout if a is None else (a.shape, a.stride())
        a_gradient = _gradient(ctx, 0, shape, strides, grad, b)
    if wanted[2]:
        b_gradient = _gradient(ctx, 1, b.shape, b.stride(), grad, a)
    has_bias_gradient = len(wanted) > 3 and wanted[3]
    return None, a_gradient, b_gradient, bias_gradient(grad, grad.dim() - 1) if has_bias_gradient else None, None


# ---- Eager calls ----


def _run(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None, precision: str, is_recorded: bool) -> Tensor:
    if precision != "exact":
        precision = precision_for(a, precision)
    spec = contraction_spec(subscripts, bias is not None, precision)
    keywords = {} if bias is None else {"bias": bias}
    result = run_if_warm(spec, (a, b), keywords)
    if result is not NO_ENTRY:
        return result
    # Left to itself, the spec would give 8-bit operands a wider result.
    if a.element_size() == 1 or not all(map(has_plain_memory, (a, b, bias))):
        return contract_op(subscripts, a, b, bias, precision)
    foreseen = list(_backward_calls(subscripts, a, b, bias, precision)) if is_recorded else []
    call = SpecCall(spec, (a, b), keywords)
    result = run_first_call(call, foreseen)
    if _is_linear(subscripts):
        load_ahead(calls_of_other_lengths(call, a, b, is_recorded))
    return result


def _is_linear(subscripts: str) -> bool:
    """Whether it is [..., K] by [N, K]."""
    first, second, result = _terms(subscripts)
    return len(second) == 2 and first[-1:] == second[1] and result == first[:-1] + second[0]


def _backward_calls(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> Iterator[SpecCall]:
    """Those that will be made if the result's gradient lies as the result does."""
    grad = TensorSpec(tuple(_result_shape(subscripts, a, b)), a.dtype)
    for position, (own, other) in enumerate([(a, b), (b, a)]):
        if own.requires_grad:
            gradient = plan_gradient(subscripts, position, own.shape, own.stride())
            operands = (grad, other) if gradient.grad_is_first else (other, grad)
            yield SpecCall(contraction_spec(gradient.subscripts, False, precision), operands, {})
    if bias is not None and bias.requires_grad:
        yield bias_gradient_call(grad, len(grad.shape) - 1, bias)


class Contract(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None, precision: str) -> Tensor:
        _save(ctx, subscripts, a, b, precision)
        return _run(subscripts, a, b, bias, precision, True)

    backward = staticmethod(_backward)


_record = bare_apply(Contract)


# ---- The custom op ----


def _new_result(subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(_result_shape(subscripts, a, b))


def _fake_result(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None = None, precision: str = "exact") -> Tensor:
    refuse_mixed_devices(a, b, bias)
    return _new_result(subscripts, a, b)


@torch.library.custom_op("pytile::contract", mutates_args=())
def contract_op(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None = None, precision: str = "exact") -> Tensor:
    refuse_forward_mode()
    if a.element_size() == 1 and not a.is_floating_point():
        raise SpecError(f"products of {a.dtype} need a wider result; use pytile.ops.Gemm, which gives int32.")
    spec = contraction_spec(subscripts, bias is not None, precision_for(a, precision))
    keywords = {"bias": bias, "out": _new_result(subscripts, a, b)}
    result = run_if_warm(spec, (a, b), keywords)
    return run_first_call(SpecCall(spec, (a, b), keywords), []) if result is NO_ENTRY else result


def _save_for_op(ctx: _Context, inputs: tuple[str, Tensor, Tensor, Tensor | None, str], output: Tensor) -> None:
    subscripts, a, b, _, precision = inputs
    _save(ctx, subscripts, a, b, precision)


contract_op.register_fake(_fake_result)
contract_op.register_autograd(_backward, setup_context=_save_for_op)
