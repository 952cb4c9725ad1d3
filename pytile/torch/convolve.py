"""The three directions of a convolution. Each one's gradients are the other two.

A `geometry` is the groups, then for each spatial axis its stride, dilation, left pad and right pad.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, Sequence  # noqa: UP035  (PyTorch 2.6 knows only this Sequence)

import torch
from torch import Tensor

from pytile import ops
from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.kernel.entry import NO_ENTRY
from pytile.kernel.spec import KernelSpec, run_if_warm
from pytile.ops.conv.shapes import output_channels, output_length
from pytile.runtime.arrays import TensorSpec
from pytile.torch.contract import bias_gradient, bias_gradient_call
from pytile.torch.first_calls import SpecCall, run_first_call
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

# A direction is named by what it gives: the output y, or a gradient like the input x or the weight w.
_OPERANDS = {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}
_SPECS = {"y": ops.ConvForward, "x": ops.ConvBackwardData, "w": ops.ConvBackwardWeight}
_SHAPE_KEYWORDS = {"x": "input_shape", "w": "weight_shape"}
Shape = tuple[int, ...]


def is_eager_convolution(first: Tensor, second: Tensor, bias: Tensor | None) -> bool:
    return (
        not needs_dispatcher(first, second, bias)
        and has_plain_memory(first)
        and has_plain_memory(second)
        and has_plain_memory(bias)
    )


# ---- Results. Sizes may be symbolic here. ----


def _output_shape(x_shape: Sequence[int], w_shape: Sequence[int], geometry: Sequence[int]) -> Shape:
    (batch, channels, *sizes), (filters, _, *taps) = x_shape, w_shape
    axes = zip(sizes, taps, geometry[1::4], geometry[2::4], geometry[3::4], geometry[4::4])
    lengths = [output_length(*axis) for axis in axes]
    if any(length < 1 for length in lengths):
        raise SpecError(f"a filter of {tuple(taps)} reaches past the padded input of {tuple(sizes)}; pad more.")
    return batch, output_channels(channels, filters), *lengths


def _is_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1 and tensor.shape[1] > 1 and not tensor.is_contiguous())


def _empty(shape: Sequence[int], is_channels_last: bool, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    rank = len(shape)
    order = [0, *range(2, rank), 1] if is_channels_last else list(range(rank))
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def _like_operands(shape: Sequence[int], first: Tensor, second: Tensor, device: torch.device | str) -> Tensor:
    """Channels-last if either operand is."""
    return _empty(shape, _is_channels_last(first) or _is_channels_last(second), first.dtype, device)


# ---- Calls on real tensors ----


@functools.lru_cache(maxsize=4096)
def _spec(role: str, geometry: Shape, has_bias: bool, image_shape: Shape, w_shape: Shape, precision: str) -> KernelSpec:
    """Kernels are specialised on the two shapes. With a spec for each, a call need not search among entries."""
    return _SPECS[role](
        groups=geometry[0],
        stride=geometry[1::4],
        dilation=geometry[2::4],
        padding=tuple(zip(geometry[3::4], geometry[4::4])),
        epilogue=add_bias if has_bias else None,
        precision=precision,
    )


class _Direction(NamedTuple):
    """For operands of one dtype and layout."""

    spec: KernelSpec
    keywords: Mapping[str, object]
    result: TensorSpec
    needs_out: bool  # the spec would make another result than this


class Convolution:
    """One of known sizes. It remembers all that a call can work out from those and from the operands' strides.

    A result lies like the weight if `w_strides` are given, as `is_channels_last` says if it is the output and that is
    not None, and else like the operands.
    """

    def __init__(
        self, x_shape: Shape, w_shape: Shape, geometry: Shape, is_channels_last: bool | None, precision: str
    ) -> None:
        self.geometry = geometry
        self.precision = precision
        self._is_channels_last = is_channels_last
        self._shapes = {"x": tuple(x_shape), "w": tuple(w_shape), "y": _output_shape(x_shape, w_shape, geometry)}
        self._directions: dict[tuple[object, ...], _Direction] = {}

    def call(self, role: str, first: Tensor, second: Tensor, bias: Tensor | None, w_strides: Shape | None) -> Tensor:
        if records_gradient(first, second, bias):
            return _record(first, second, bias, self, role, w_strides)
        return self.run(role, first, second, bias, w_strides, False)

    def run(
        self, role: str, first: Tensor, second: Tensor, bias: Tensor | None, w_strides: Shape | None, is_recorded: bool
    ) -> Tensor:
        spec, keywords, result, needs_out = self._direction(role, first, second, bias, w_strides)
        if bias is not None:
            keywords = {**keywords, "bias": bias}
        if needs_out:
            keywords = {**keywords, "out": first.new_empty_strided(result.shape, result.strides)}
        out = run_if_warm(spec, (first, second), keywords)
        if out is not NO_ENTRY:
            return out
        foreseen = list(self._backward_calls(role, first, second, result)) if is_recorded else []
        if is_recorded and bias is not None and bias.requires_grad:
            foreseen.append(bias_gradient_call(result, 1, bias))
        return run_first_call(SpecCall(spec, (first, second), keywords), foreseen)

    def _direction(
        self, role: str, first: Tensor, second: Tensor, bias: Tensor | None, w_strides: Shape | None
    ) -> _Direction:
        key = (role, first.dtype, first.stride(), second.stride(), bias is None, w_strides)
        if known := self._directions.get(key):
            return known
        shape = self._shapes[role]
        if role == "y" and self._is_channels_last is not None:
            wanted = _empty(shape, self._is_channels_last, first.dtype, "meta")
        elif w_strides is None:
            wanted = _like_operands(shape, first, second, "meta")
        else:
            wanted = _empty(shape, w_strides[1] == 1 and w_strides[-1] == shape[1], first.dtype, "meta")
        precision = precision_for(first, self.precision)
        spec = _spec(role, self.geometry, bias is not None, self._shapes["x"][1:], self._shapes["w"], precision)
        keywords = {} if role == "y" else {_SHAPE_KEYWORDS[role]: shape}
        own = spec.outputs(first, second, **keywords, **({} if bias is None else {"bias": bias}))
        result = TensorSpec(shape, first.dtype, wanted.stride())
        return remember(self._directions, key, _Direction(spec, keywords, result, needs_out=own != result))

    def _backward_calls(self, role: str, first: Tensor, second: Tensor, result: TensorSpec) -> Iterator[SpecCall]:
        """Those that will be made if the result's gradient lies as the result does."""
        grad = torch.empty_strided(result.shape, result.strides, dtype=first.dtype, device="meta")
        tensors = {role: grad, **dict(zip(_OPERANDS[role], (first, second)))}
        for name in _OPERANDS[role]:
            if tensors[name].requires_grad:
                one, other, w_strides = _gradient_operands(name, tensors)
                direction = self._direction(name, one, other, None, w_strides)
                operands = (result, other) if one is grad else (one, result)
                yield SpecCall(direction.spec, operands, {**direction.keywords, "out": direction.result})


convolution_of = functools.lru_cache(maxsize=1024)(Convolution)


# ---- Gradients ----


def _gradient_operands(role: str, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Shape | None]:
    """`tensors` has those of a call, with the gradient in place of its result.

    The weight's strides come too, as autograd would copy a parameter's gradient that lies otherwise than the parameter.
    """
    first, second = _OPERANDS[role]
    return tensors[first], tensors[second], tensors["w"].stride() if role == "w" else None


class _Context(Context, Protocol):
    role: str
    geometry: Sequence[int]
    precision: str
    convolution: Convolution | None  # None for a custom op


def _gradient(ctx: _Context, role: str, tensors: Mapping[str, Tensor]) -> Tensor:
    first, second, w_strides = _gradient_operands(role, tensors)
    if ctx.convolution and is_eager_convolution(first, second, None):
        return ctx.convolution.call(role, first, second, None, w_strides)
    if role == "y":
        return convolution_op(first, second, None, ctx.geometry, None, ctx.precision)
    op = backward_data_op if role == "x" else backward_weight_op
    return op(first, second, tensors[role].shape, ctx.geometry, ctx.precision)


def _backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For the two operands, the bias or the shape, and the geometry."""
    role, wanted = ctx.role, ctx.needs_input_grad
    (first_role, second_role), (first, second) = _OPERANDS[role], ctx.saved_tensors
    tensors = {role: unexpanded(grad), first_role: first, second_role: second}
    first_gradient = _gradient(ctx, first_role, tensors) if wanted[0] else None
    second_gradient = _gradient(ctx, second_role, tensors) if wanted[1] else None
    if role != "y" or not wanted[2]:
        return first_gradient, second_gradient, None, None
    if grad.shape[1] == 0:  # an input without channels gives such an output, whatever the bias
        return first_gradient, second_gradient, grad.new_zeros(second.shape[0]), None
    return first_gradient, second_gradient, bias_gradient(grad, 1), None


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        first: Tensor,
        second: Tensor,
        bias: Tensor | None,
        convolution: Convolution,
        role: str,
        w_strides: Shape | None,
    ) -> Tensor:
        ctx.role = role
        ctx.geometry = convolution.geometry
        ctx.precision = convolution.precision
        ctx.convolution = convolution
        ctx.save_for_backward(first, second)
        return convolution.run(role, first, second, bias, w_strides, True)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, grad), None, None


_record = bare_apply(Convolve)


# ---- The custom ops ----


@torch.library.custom_op("pytile::convolution", mutates_args=())
def convolution_op(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Sequence[int],
    is_channels_last: bool | None = None,
    precision: str = "exact",
) -> Tensor:
    refuse_forward_mode()
    convolution = convolution_of(x.shape, w.shape, tuple(geometry), is_channels_last, precision)
    return convolution.run("y", x, w, bias, None, False)


@torch.library.custom_op("pytile::convolution_backward_data", mutates_args=())
def backward_data_op(
    dy: Tensor, w: Tensor, shape: Sequence[int], geometry: Sequence[int], precision: str = "exact"
) -> Tensor:
    refuse_forward_mode()
    return convolution_of(tuple(shape), w.shape, tuple(geometry), None, precision).run("x", dy, w, None, None, False)


@torch.library.custom_op("pytile::convolution_backward_weight", mutates_args=())
def backward_weight_op(
    x: Tensor, dy: Tensor, shape: Sequence[int], geometry: Sequence[int], precision: str = "exact"
) -> Tensor:
    refuse_forward_mode()
    return convolution_of(x.shape, tuple(shape), tuple(geometry), None, precision).run("w", x, dy, None, None, False)


def _fake_output(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Sequence[int],
    is_channels_last: bool | None = None,
    precision: str = "exact",
) -> Tensor:
    refuse_mixed_devices(x, w, bias)
    shape = _output_shape(x.shape, w.shape, geometry)
    if is_channels_last is None:
        return _like_operands(shape, x, w, x.device)
    return _empty(shape, is_channels_last, x.dtype, x.device)


def _fake_gradient(
    first: Tensor, second: Tensor, shape: Sequence[int], geometry: Sequence[int], precision: str = "exact"
) -> Tensor:
    return _like_operands(shape, first, second, first.device)


_Inputs = tuple[Tensor, Tensor, object, Sequence[int], *tuple[object, ...], str]


def _save(role: str, ctx: _Context, inputs: _Inputs, output: Tensor) -> None:
    first, second, _, geometry, *_, precision = inputs
    ctx.role = role
    ctx.geometry = geometry
    ctx.precision = precision
    ctx.convolution = None
    ctx.save_for_backward(first, second)


def _op_backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    """An op is not told of its last arguments where they were left out."""
    gradients = _backward(ctx, grad)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


for _role, _op in (("y", convolution_op), ("x", backward_data_op), ("w", backward_weight_op)):
    _op.register_fake(_fake_output if _role == "y" else _fake_gradient)
    _op.register_autograd(_op_backward, setup_context=functools.partial(_save, _role))
