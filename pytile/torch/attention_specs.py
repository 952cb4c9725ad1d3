"""The specs that serve `scaled_dot_product_attention`, with the functions that read its mask."""

import functools
from typing import NamedTuple, cast

from pytile.lang import Tile
from pytile.ops import FmhaBackward, FmhaForward
from pytile.ops.fmha.functions import IndexedArray

_MOST_SPECS = 256


class Kind(NamedTuple):
    """All that a spec depends on."""

    mask_axes: str | None  # None for no mask
    adds_mask: bool  # as floats are added, where bools hide
    corner: str | None
    scale: float | None
    dropout: float


def _element(
    axes: tuple[str, ...], array: IndexedArray, batches: IndexedArray | None, position: tuple[Tile, Tile, Tile, Tile]
) -> Tile:
    if not axes:
        return cast(Tile, array)  # one with no axes arrives as its value
    batch, head, query, key = position
    coordinates = {"batch": batch if batches is None else batches[batch], "head": head, "query": query, "key": key}
    return cast(Tile, array[tuple(coordinates[axis] for axis in axes)])


@functools.lru_cache(maxsize=_MOST_SPECS)
def forward_spec(kind: Kind) -> FmhaForward:
    unmasked = FmhaForward(causal=kind.corner or False, scale=kind.scale, dropout=kind.dropout)
    if kind.mask_axes is None:
        return unmasked
    axes = tuple(kind.mask_axes.split())

    def is_kept(
        batch: Tile, head: Tile, query: Tile, key: Tile, attn_mask: IndexedArray, batches: IndexedArray | None = None
    ) -> Tile:
        return _element(axes, attn_mask, batches, (batch, head, query, key))

    def add_mask(
        s: Tile,
        batch: Tile,
        head: Tile,
        query: Tile,
        key: Tile,
        attn_mask: IndexedArray,
        batches: IndexedArray | None = None,
    ) -> Tile:
        return s + _element(axes, attn_mask, batches, (batch, head, query, key))

    return unmasked.replace(score=add_mask) if kind.adds_mask else unmasked.replace(mask=is_kept)


@functools.lru_cache(maxsize=_MOST_SPECS)
def backward_spec(kind: Kind, atomic: bool, wants_mask: bool) -> FmhaBackward:
    return forward_spec(kind).backward(atomic=atomic, gradients=("attn_mask",) if wants_mask else ())
