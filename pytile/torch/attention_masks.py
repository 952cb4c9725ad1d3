"""Reduces an `attn_mask` to the axes along which it varies. torch.compile traces these functions too.

The operator skips hidden blocks far more cheaply when it sees that a mask ignores the head, or the query.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.torch.tensors import autocast

_UPPER_LEFT = 1  # of PyTorch's CausalVariant


class Mask(NamedTuple):
    array: Tensor | None
    axes: str  # the array's, as in "batch key"
    batches: Tensor | None  # each sequence's place along the array's batch, where that is not its own number


NO_MASK = Mask(None, "", None)


def is_causal_bias(mask: object) -> bool:
    """By its name, since importing `torch.nn.attention.bias` imports the compiler, which takes a second or two."""
    return type(mask).__name__ == "CausalBias"


def corner_of(bias: Tensor, is_causal: bool, queries: int, keys: int) -> str:
    if is_causal:
        raise SpecError("attn_mask is a causal bias, which places the diagonal itself; leave is_causal out.")
    if bias.variant == _UPPER_LEFT:
        return "top_left"
    if bias.seq_len_q != queries or bias.seq_len_kv != keys:
        raise SpecError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}), but there are {queries} queries "
            f"and {keys} keys; make it with those."
        )
    return "bottom_right"


def fold_mask(mask: Tensor, query_dtype: torch.dtype, scores_shape: Sequence[int]) -> Mask:
    """`scores_shape` is [..., L, S], with any number of leading axes."""
    fits = [length == 1 or length == wanted for length, wanted in zip(mask.shape[::-1], scores_shape[::-1])]
    if mask.dim() > len(scores_shape) or not all(fits):
        raise SpecError(f"attn_mask has the shape {mask.shape}, which does not broadcast to {tuple(scores_shape)}.")
    [mask] = autocast(_without_repeats(mask))  # in this order, as a cast would write every repeat
    if mask.dtype not in (torch.bool, torch.float32, query_dtype):
        raise SpecError(
            f"attn_mask is {mask.dtype}, not torch.bool, torch.float32 or the query's {query_dtype}; cast it."
        )

    *own_batch_shape, heads, queries, keys = [1] * (max(len(scores_shape), 3) - mask.dim()) + list(mask.shape)
    own_batches, batch_shape = math.prod(own_batch_shape), scores_shape[:-3]
    lengths = {"batch": own_batches, "head": heads, "query": queries, "key": keys}
    axes = [axis for axis, length in lengths.items() if length != 1]
    batches = None
    if own_batches != 1 and own_batches != math.prod(batch_shape):
        places = torch.arange(own_batches, dtype=torch.int32, device=mask.device)
        batches = places.view(own_batch_shape).expand(batch_shape).flatten()
    return Mask(mask.reshape([lengths[axis] for axis in axes]), " ".join(axes), batches)


def _without_repeats(mask: Tensor) -> Tensor:
    """Each axis with a stride of 0 gets the length 1."""
    axes = [axis for axis in range(mask.dim()) if mask.stride(axis) == 0 and mask.shape[axis] > 1]
    if not axes:
        return mask
    if not (mask.requires_grad and torch.is_grad_enabled()):
        return _first_along(mask, axes)
    # A leaf was expanded from nothing that autograd knows, so each of its elements needs a gradient of its own.
    return mask if mask.is_leaf else _FirstRepeat.apply(mask, axes)


def _first_along(mask: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        mask = mask.narrow(axis, 0, 1)
    return mask


class _Context(Protocol):
    shape: Sequence[int]
    repeats: int


class _FirstRepeat(torch.autograd.Function):
    """The repeats share the gradient equally, which takes no memory. That of `narrow` would be written in full."""

    @staticmethod
    def forward(ctx: _Context, mask: Tensor, axes: Sequence[int]) -> Tensor:
        ctx.shape, ctx.repeats = mask.shape, math.prod([mask.shape[axis] for axis in axes])
        return _first_along(mask, axes).clone()

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        return (grad / ctx.repeats).expand(ctx.shape), None
