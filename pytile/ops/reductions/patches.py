"""Deals an image's elements to threads, a *patch* to each: some neighbouring channels at a run of positions.

Tiles have the axes [patch, position, channel]. Neighbouring threads take patches that are neighbours in memory, so
what their windows share comes from the cache.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pytile as pt
from pytile import lang
from pytile.ops.conv.mapping import digits, mapped
from pytile.ops.reductions.layouts import THREADS
from pytile.ops.reductions.pool_fields import Geometry

# From a patch's place along each spatial axis, where runs count as one: the coordinates of a window's first element.
Start = Callable[[Sequence[lang.Index]], Sequence[lang.Index]]


class Patches(NamedTuple):
    geometry: Geometry
    batch: lang.Index
    space: Sequence[int]  # the lengths that are dealt out
    run: int  # positions of a patch, along the last axis
    channels: int  # of a patch; it divides the image's
    per_thread: int = 1

    @property
    def _counts(self) -> list[int]:
        """Of an image's patches, along the channels and each spatial axis."""
        return [self.geometry.channels // self.channels, *self.space[:-1], -(-self.space[-1] // self.run)]

    @property
    def _count(self) -> lang.Index:
        return self.batch * math.prod(self._counts)

    def grid(self, program: pt.ProgramTrace) -> list[lang.Index]:
        reason = f"the images make {{}} patches, and {pt.MAX_SIZE} may be; split the batch."
        program.require_at_most(self._count, pt.MAX_SIZE, reason)
        return [lang.ceil_div(self._count, THREADS * self.per_thread)]

    def distribution(self, length: int) -> lang.TileDistribution:
        lanes = lang.target().warp_size
        factors = [[self.per_thread, THREADS // lanes, lanes], [length], [self.channels]]
        return lang.make_tile_distribution(factors, [[(1, 1)], [(1, 2)]], [(1, 0), (2, 0), (3, 0)])

    def _place(self, patch: lang.Index) -> list[lang.Index]:
        """The image, the group of channels, and the place along each spatial axis."""
        order = self.geometry.memory_order
        found = digits(patch, [self._counts[axis - 1] for axis in order[1:]])
        return [found[order.index(axis)] for axis in range(len(order))]

    def _window(self, view: lang.TensorView, length: int) -> lang.TileWindow:
        distribution = self.distribution(length)
        origin = distribution.lengths[0] * lang.block_id(), 0, 0
        return lang.make_tile_window(view, distribution.lengths, origin, distribution)

    def window(self, image: lang.TensorView, start: Start, length: int) -> lang.TileWindow:
        """For each patch, `length` positions of an image from `start` on."""

        def locate(patch: lang.Index, position: lang.Index, channel: lang.Index) -> tuple[list[lang.Index], lang.Index]:
            number, group, *place = self._place(patch)
            *outer, first = start(place)
            exists: lang.Index = 1
            for at, size in zip([*outer, first + position], image.shape[2:]):
                exists = exists & (at >= 0) & (at < size)
            return [number, group * self.channels + channel, *outer, first + position], exists

        return self._window(mapped(image, (self._count, length, self.channels), locate), length)

    def own_window(self, image: lang.TensorView) -> lang.TileWindow:
        """The patches themselves."""
        return self.window(image, lambda place: [*place[:-1], place[-1] * self.run], self.run)

    def own_place(self) -> list[lang.Index]:
        """Along each spatial axis, where a thread has one patch."""
        assert self.per_thread == 1
        return self._place(THREADS * lang.block_id() + lang.thread_id())[2:]


def slice_positions(tile: lang.Tile, first: int, count: int, step: int = 1) -> lang.Tile:
    return lang.slice_tile(tile, (0, first, 0), (tile.shape[0], count, tile.shape[2]), (1, step, 1))


def aligned_span(first: int, last: int, vector: int) -> tuple[int, int]:
    """The start and the length of the whole vectors that cover these positions."""
    start = first // vector * vector
    return start, (last // vector + 1) * vector - start
