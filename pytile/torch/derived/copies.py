"""New tensors, and the copies and sums that join a backward pass's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pytile import lang, ops
from pytile.ops.elementwise.operators import MapAndSum
from pytile.torch.derived.rule import Run


def _alone(x: lang.Tile) -> list[lang.Tile]:
    return [x]


def _sum(x: lang.Tile, y: lang.Tile) -> lang.Tile:
    return x + y


_add, _copy_or_sum = ops.Elementwise(_sum), MapAndSum(_alone)


def new_like(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With the tensor's order of axes in memory, if it has the tensor's shape."""
    if tensor.shape == tuple(shape) and not is_expanded(tensor):
        return torch.empty_like(tensor, dtype=dtype)
    return tensor.new_empty(shape, dtype=dtype)


def is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and length > 1 for length, stride in zip(tensor.shape, tensor.stride()))


def copy_into(run: Run, source: object, out: Tensor) -> Tensor:
    """The source may be a wrapper. It is summed over the axes along which `out` broadcasts against it."""
    run(_copy_or_sum, [source], [out])
    return out


def add(run: Run, one: Tensor | None, other: Tensor) -> Tensor:
    return other if one is None else run(_add, one, other, out=new_like(one, one.shape, one.dtype))


def as_operand(run: Run, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of a sum arrives with strides of 0, for which a product would need a slow kernel."""
    if grad.dtype == dtype and not is_expanded(grad):
        return grad
    return copy_into(run, grad, new_like(grad, grad.shape, dtype))
