"""Windows whose elements may lie anywhere in a view."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytile import lang
from pytile.lang import Index, TensorView, TileDistribution, TileWindow
from pytile.ops.conv import mapping


class Place(NamedTuple):
    """An element of a view. One that does not exist reads as 0, and is not written."""

    coordinates: Sequence[Index]
    exists: Index = True


def placed(view: TensorView, distribution: TileDistribution, place: Callable[..., Place]) -> TileWindow:
    """`place` takes an element's coordinates in the tile. It alone keeps the window inside the view."""
    lengths = distribution.lengths
    return lang.make_tile_window(mapping.mapped(view, lengths, place), lengths, distribution=distribution)


def for_each_thread(*lengths: int) -> TileDistribution:
    """Of a tile [thread, *lengths]."""
    threads = [lang.num_warps(), lang.target().warp_size]
    slots = [(2 + axis, 0) for axis in range(len(lengths))]
    return lang.make_tile_distribution([threads, *([length] for length in lengths)], [[(1, 0)], [(1, 1)]], slots)


def own_run(view: TensorView, first: Sequence[Index], length: int, exists: Index = True) -> TileWindow:
    """For each thread, neighbours along the view's last axis, from its own first on."""
    return placed(view, for_each_thread(length), lambda _, at: Place((*first[:-1], first[-1] + at), exists))


def digits(number: Index, lengths: Sequence[int]) -> list[Index]:
    """In mixed radix, the slowest first. The first digit takes all that is left, and so may pass its length."""
    return mapping.digits(number, lengths[1:])


def all_of(conditions: Sequence[Index]) -> Index:
    result: Index = True
    for condition in conditions:
        result = result & condition
    return result
