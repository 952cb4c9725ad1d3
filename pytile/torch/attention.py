"""`scaled_dot_product_attention`, which gives its tensors the operator's four axes. torch.compile traces this too."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.torch.attention_masks import NO_MASK, corner_of, fold_mask, is_causal_bias
from pytile.torch.attention_op import Inputs, attend
from pytile.torch.operands import cast_operands, check_operands, require_tensors

_NAMES = ("query", "key", "value", "attn_mask")
_SEEDS = 2**62


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, by `ops.FmhaForward` and `ops.FmhaBackward`."""
    # 1. The arguments.
    causal_bias = None
    if attn_mask is not None and is_causal_bias(attn_mask):
        causal_bias, attn_mask = attn_mask, None
    query, key, value = cast_operands(_NAMES, (query, key, value))
    require_tensors(["attn_mask"], [attn_mask])
    check_operands(_NAMES, (query, key, value, attn_mask))
    _check_numbers(dropout_p, scale)
    leading = _leading_shape(query, key, value, enable_gqa)
    queries, keys = query.shape[-2], key.shape[-2]
    corner = "top_left" if is_causal else None
    if causal_bias is not None:
        corner = corner_of(causal_bias, is_causal, queries, keys)
    if query.shape[-1] == 0:  # every product is 0, as it is for heads of one zero, which the operator takes
        query, key = torch.nn.functional.pad(query, (0, 1)), torch.nn.functional.pad(key, (0, 1))

    # 2. The last leading axis is the heads', and the others make the batch.
    batch_shape, heads = leading[:-1], leading[-1] if leading else 1
    key_heads = _count_shared_heads(_count_heads(key), _count_heads(value), heads)
    q, k, v = _fold(query, batch_shape, heads), _fold(key, batch_shape, key_heads), _fold(value, batch_shape, key_heads)
    mask = NO_MASK if attn_mask is None else fold_mask(attn_mask, query.dtype, (*leading, queries, keys))

    # 3. The call. A seed that stays on the device is drawn anew when a CUDA graph is replayed.
    seed = torch.randint(_SEEDS, (1,), dtype=torch.int64, device=query.device) if dropout_p > 0 else None
    scale = None if scale is None else float(scale)
    result = attend(Inputs(q, k, v, mask.array, mask.batches, seed, mask.axes, corner, scale, float(dropout_p)))
    return result if len(leading) == 2 else result.view(*leading, queries, value.shape[-1])


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, Real, torch.SymFloat, torch.SymInt))


def _check_numbers(dropout_p: float, scale: float | None) -> None:
    if not _is_number(dropout_p) or not 0 <= dropout_p <= 1:
        raise SpecError(f"dropout_p is {dropout_p!r}, but it must be a number from 0 to 1.")
    if scale is not None and not _is_number(scale):
        raise SpecError(f"scale is a {type(scale).__name__}, not a number; to learn a scale, multiply the query by it.")


def _count_heads(tensor: Tensor) -> int:
    heads: int = tensor.shape[-3] if tensor.dim() > 2 else 1
    return heads


def _describe(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query has the shape {query.shape}, key {key.shape} and value {value.shape}"


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Sequence[int]:
    """The result's, less its last two axes."""
    q, k, v = query.shape, key.shape, value.shape
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise SpecError(f"{_describe(query, key, value)}; they must be [..., L, E], [..., S, E] and [..., S, Ev].")
    leading = list(q)[:-2]
    for shape in (list(k)[:-2], list(v)[:-2]):
        if enable_gqa and shape:
            heads = _count_heads(query)
            if shape[-1] != heads and (shape[-1] == 0 or heads % shape[-1] != 0):
                raise SpecError(
                    f"{_describe(query, key, value)}; with enable_gqa, the heads of key and of value, which are their "
                    f"axis -3, must divide the query's {heads}."
                )
            shape[-1] = heads
        broadcast = _broadcast(leading, shape)
        if broadcast is None:
            advice = "" if enable_gqa else " For groups of query heads that share a key head, pass enable_gqa=True."
            raise SpecError(f"{_describe(query, key, value)}; the axes before the last two must broadcast.{advice}")
        leading = broadcast
    return leading


def _broadcast(first: list[int], second: list[int]) -> list[int] | None:
    """`torch.broadcast_shapes` would take longer than a launch."""
    if first == second:
        return first
    rank = max(len(first), len(second))
    lengths = []
    for one, other in zip([1] * (rank - len(first)) + first, [1] * (rank - len(second)) + second):
        if one != 1 and other != 1 and one != other:
            return None
        lengths.append(other if one == 1 else one)
    return lengths


def _count_shared_heads(key_heads: int, value_heads: int, query_heads: int) -> int:
    """The operator needs as many for the keys as for the values."""
    if query_heads == 0:
        return 0
    if key_heads % value_heads == 0:
        return key_heads
    return value_heads if value_heads % key_heads == 0 else query_heads


def _fold(tensor: Tensor, batch_shape: Sequence[int], heads: int) -> Tensor:
    """As [batch, head, position, size]. It is a view wherever the strides allow."""
    own_heads = _count_heads(tensor)
    if tensor.dim() == 4 and len(batch_shape) == 1 and tensor.shape[0] == batch_shape[0] and own_heads == heads:
        return tensor
    positions, size = tensor.shape[-2:]
    repeats = heads // own_heads if own_heads != 0 else 1
    repeated = tensor.unsqueeze(-3).expand(*batch_shape, own_heads, repeats, positions, size)
    return repeated.reshape(math.prod(batch_shape), heads, positions, size)
