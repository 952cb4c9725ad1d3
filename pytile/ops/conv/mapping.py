"""Views whose elements a function places, and the copies and loops that the direct kernels build on them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import cast

import attrs
import numpy as np

from pytile import lang
from pytile.lang import Index, TensorView


def strides_of(view: TensorView) -> list[int]:
    """Of an argument of a convolution, whose strides are constants."""
    axes = lang.strided_axes(view)
    assert axes is not None
    return [int(axis.stride) for [axis] in axes]


def only_if(condition: Index) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if condition is True else lang.when(condition)


def digits(number: Index, lengths: Sequence[int]) -> list[Index]:
    """What is left over, then a digit for each length."""
    found: list[Index] = []
    for length in reversed(lengths):
        found.insert(0, number % length)
        number = number // length
    return [number, *found]


# ---- Views ----

# From a view's coordinates: those in the view below it, and whether the element exists.
Mapping = Callable[..., tuple[Sequence[Index], Index]]


@attrs.frozen(eq=False)
class _Mapped(lang.Transform):
    mapping: Mapping

    def lower(self, upper: Sequence[Index | np.ndarray]) -> Sequence[Index]:
        return self.mapping(*upper)[0]

    def valid(self, upper: Sequence[Index | np.ndarray]) -> Index:
        return self.mapping(*upper)[1]


def mapped(view: TensorView, lengths: Sequence[Index], mapping: Mapping) -> TensorView:
    transform = _Mapped(tuple(lengths), (None,) * len(view.shape), mapping)
    return view.transform([transform], [range(len(view.shape))], [range(len(lengths))])


def mapped_image(image: TensorView, lengths: Sequence[int], mapping: Mapping) -> TensorView:
    """`mapping` gives the image, the channel and three spatial coordinates, which may lie outside the array."""
    lacking = 5 - len(image.shape)
    sizes = [*image.shape[:2], *[1] * lacking, *image.shape[2:]]
    # Where an array repeats, as a bias does, any position will do. Without masks the compiler loads it only once.
    repeats = [False, False, *[False] * lacking]
    repeats += [stride == 0 and int(size) > 1 for size, stride in zip(image.shape[2:], strides_of(image)[2:])]

    def masked(*upper: Index) -> tuple[Sequence[Index], Index]:
        coordinates, exists = mapping(*upper)
        for at, size, is_repeated in zip(coordinates, sizes, repeats):
            if not is_repeated:
                exists = exists & (at >= 0) & (at < size)
        return [*coordinates[:2], *coordinates[2 + lacking :]], exists

    return mapped(image, lengths, masked)


# ---- A block's threads ----

# Takes a tile of sums to the epilogue: the tile, the rows of a slice, and each element's place for `mapped_image`.
Finish = Callable[[lang.Tile, int, Mapping], None]


def block_threads() -> int:
    return int(lang.num_warps()) * lang.target().warp_size


def row_for_each_thread(rounds: int, width: int) -> lang.TileDistribution:
    """Of `rounds` times as many rows as there are threads. Neighbouring threads have neighbouring rows."""
    rows = [rounds, int(lang.num_warps()), lang.target().warp_size]
    return lang.make_tile_distribution([rows, [width]], [[(1, 1)], [(1, 2)]], [(1, 0), (2, 0)])


def copy_to_lds(views: Callable[[tuple[int, int]], tuple[TensorView, TensorView]], rows: int, width: int) -> None:
    """`views` gives the destination and the source, of a shape that may have more rows, which they must mask."""
    most_in_flight = max(4, 32 // width)
    rounds = lang.ceil_div(rows, block_threads())
    steps = lang.ceil_div(rounds, most_in_flight)
    distribution = row_for_each_thread(lang.ceil_div(rounds, steps), width)
    height = distribution.lengths[0]
    destination, source = views((steps * height, width))
    for step in each(steps, "copy"):
        to, read = (
            lang.make_tile_window(view, (height, width), (step * height, 0), distribution)
            for view in (destination, source)
        )
        is_wide = min(map(lang.vector_width, (to, read))) * source.dtype.itemsize >= 4
        # AMD's asynchronous copies cannot place each lane's vector freely.
        if lang.target().vendor == "nvidia" and is_wide and to.dtype == read.dtype:
            lang.async_load_tile(to, read)
        else:
            lang.store_tile(to, lang.load_tile(read))


def wait_for_copies() -> None:
    """For those of `copy_to_lds`, of the whole block."""
    if lang.target().vendor == "nvidia":
        lang.commit_group("copy")
        lang.wait_group("copy", 0)
    lang.block_sync_lds()


def each(count: int, name: str, is_unrolled: bool = False) -> Sequence[Index]:
    """A run-time loop, unless it is to be unrolled or has no second round."""
    return range(count) if is_unrolled or count <= 1 else cast("Sequence[Index]", lang.range(count, name=name))
