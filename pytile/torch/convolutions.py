"""Convolutions. The three directions are ops, and each one's gradients are the other two."""

import functools
from typing import Any, Sequence  # noqa: UP035  (PyTorch 2.6 infers no schema from that of collections.abc)

import numpy as np
import torch
from torch import Tensor

from pytile import ops
from pytile.core.errors import SpecError
from pytile.torch.contractions import sum_to_axis
from pytile.torch.tensors import add_bias, autocast, refuse_forward_mode, unexpanded

# An op's `geometry` is the groups, then for each spatial axis its stride, dilation, left pad and right pad.


@functools.lru_cache(maxsize=1024)
def _cached_spec(kind: Any, geometry: tuple[int, ...], has_bias: bool) -> Any:
    groups, stride, dilation, padding = geometry[0], geometry[1::4], geometry[2::4], zip(geometry[3::4], geometry[4::4])
    return kind(
        groups=groups, stride=stride, dilation=dilation, padding=list(padding), epilogue=add_bias if has_bias else None
    )


def _spec(kind: Any, geometry: Sequence[int], has_bias: bool = False) -> Any:
    refuse_forward_mode()
    return _cached_spec(kind, tuple(geometry), has_bias)


def _empty(shape: Sequence[Any], *operands: Tensor) -> Tensor:
    """Channels-last if either operand is, as in PyTorch."""
    is_last = any(t.stride(1) == 1 and t.shape[1] > 1 and not t.is_contiguous() for t in operands)
    order = [0, *range(2, len(shape)), 1] if is_last else list(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=operands[0].dtype, device=operands[0].device)


def _output(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[int]) -> Tensor:
    axes = zip(x.shape[2:], w.shape[2:], *(geometry[at::4] for at in range(1, 5)))
    sizes = [
        (size + left + right - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, dilation, left, right in axes
    ]
    if any(size < 1 for size in sizes):
        raise SpecError(
            f"a filter of {tuple(w.shape[2:])} reaches past the padded input of {tuple(x.shape[2:])}; pad more."
        )
    channels = 0 if x.shape[1] == 0 else w.shape[0]  # as in PyTorch
    return _empty([x.shape[0], channels, *sizes], x, w)


@torch.library.custom_op("pytile::convolution", mutates_args=())
def convolution(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Sequence[int]) -> Tensor:
    spec = _spec(ops.ConvForward, geometry, bias is not None)
    return spec(unexpanded(x), w, bias=bias, out=_output(x, w, bias, geometry))


@torch.library.custom_op("pytile::convolution_backward_data", mutates_args=())
def backward_data(dy: Tensor, w: Tensor, shape: Sequence[int], geometry: Sequence[int]) -> Tensor:
    return _spec(ops.ConvBackwardData, geometry)(unexpanded(dy), w, input_shape=shape, out=_empty(shape, dy, w))


@torch.library.custom_op("pytile::convolution_backward_weight", mutates_args=())
def backward_weight(x: Tensor, dy: Tensor, shape: Sequence[int], geometry: Sequence[int]) -> Tensor:
    spec = _spec(ops.ConvBackwardWeight, geometry)
    return spec(x, unexpanded(dy), weight_shape=shape, out=_empty(shape, x, dy))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[3]


def _backward(roles: str, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """`roles` says which of x, w and y the op's two operands and its result are."""
    t = dict(zip(roles, (*ctx.saved_tensors, grad)))
    gradients = {
        "x": lambda: backward_data(t["y"], t["w"], t["x"].shape, ctx.geometry),
        "w": lambda: backward_weight(t["x"], t["y"], t["w"].shape, ctx.geometry),
        "y": lambda: convolution(t["x"], t["w"], None, ctx.geometry),
    }
    first, second = (gradients[role]() if wanted else None for role, wanted in zip(roles[:2], ctx.needs_input_grad))
    if ctx.needs_input_grad[2] is not True:
        return first, second, None, None
    return first, second, grad.new_zeros(t["w"].shape[0]) if grad.shape[1] == 0 else sum_to_axis(grad, 1), None


convolution.register_fake(_output)
for _op in (backward_data, backward_weight):
    _op.register_fake(lambda first, second, shape, geometry: _empty(shape, first, second))
for _op, _roles in ((convolution, "xwy"), (backward_data, "ywx"), (backward_weight, "xyw")):
    _op.register_autograd(functools.partial(_backward, _roles), setup_context=_save)


def _each(name: str, value: Any, rank: int, least: int) -> list[int]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    if len(values) not in (1, rank) or not all([isinstance(n, (int, np.integer)) and n >= least for n in values]):
        raise SpecError(f"{name}={value!r}, but it must be an int of {least} or more, or {rank} of them.")
    return [int(n) for n in values] * (rank // len(values))


def _convolve(rank: int, x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    x, w, bias = autocast(x, w, bias)
    if x.dim() - rank not in (1, 2) or w.dim() != rank + 2 or (bias is not None and bias.shape != w.shape[:1]):
        raise SpecError(
            f"input has the shape {x.shape} and weight {w.shape}, but conv{rank}d takes {rank + 2} axes (the input may "
            "lack its batch), and a bias for each filter."
        )
    strides, dilations, geometry = _each("stride", stride, rank, 1), _each("dilation", dilation, rank, 1), [groups]
    if padding == "same" and max(strides) > 1:
        raise SpecError(f"padding='same' needs a stride of 1, not {stride}; give the pads as numbers.")
    pads = _each("padding", 0 if padding in ("same", "valid") else padding, rank, 0)
    for axis in range(rank):
        total = dilations[axis] * (w.shape[2 + axis] - 1) if padding == "same" else 2 * pads[axis]
        geometry += [strides[axis], dilations[axis], total // 2, total - total // 2]
    return convolution(x, w, bias, geometry) if x.dim() == w.dim() else convolution(x[None], w, bias, geometry)[0]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)
