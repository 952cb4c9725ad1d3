"""How a block's threads walk through the tile of a copy, and where the tile lies in LDS.

The threads together cover a small box, and step it through the tile. So a thread's place is worked out once, and each
further element is a constant away. A box need not be a power of two: threads that are left over stay idle. For a tile
of 5 x 48 with vectors of 4, on 32 threads:

    threads = [Digit(5, axis 0, stride 1), Digit(6, axis 1, stride 4)]      row    = thread // 6
    steps   = [Digit(2, axis 1, stride 24)]                                 column = 4 (thread % 6) + 24 step + element
    vector  = Digit(4, axis 1, stride 1)
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytile.core.index import ceil_div
from pytile.lang.copy_tiles import Order
from pytile.layout.distribution import Coordinate, Digit
from pytile.targets import Target

_LINE = 128  # bytes of a cache line
_PADS = 8  # that are tried on each axis
_MOST_PADDING = 1.5  # LDS over the tile's own size


def _count(digits: Sequence[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


class Walk(NamedTuple):
    """At each step, a thread has a patch of `vector` x `across` elements.

    The vector runs along the array's fastest axis. If LDS is fastest along another, the patch runs `across` to that
    one, and the thread turns it in its registers.
    """

    tile: tuple[int, ...]
    threads: tuple[Digit, ...]
    steps: tuple[Digit, ...]
    across: Digit
    vector: Digit

    @property
    def busy_threads(self) -> int:
        return _count(self.threads)

    @property
    def slots(self) -> int:
        return _count(self.steps) * self.across.size * self.vector.size

    @property
    def turned(self) -> "Walk":
        """The same elements, with the two sides of the patch exchanged."""
        return self._replace(across=self.vector, vector=self.across)

    @property
    def overhanging_axes(self) -> list[int]:
        """Those on which the last step passes the tile's end."""
        last = self.coordinates(self.busy_threads - 1, self.slots - 1)
        return [axis for axis, side in enumerate(self.tile) if last[axis] >= side]

    def coordinates(self, thread: Coordinate, slot: Coordinate) -> list[Coordinate]:
        found: list[Coordinate] = [0] * len(self.tile)
        for number, digits in ((thread, self.threads), (slot, (*self.steps, self.across, self.vector))):
            for at, (size, axis, stride) in enumerate(digits):
                if axis is not None:
                    found[axis] = found[axis] + number // _count(digits[at + 1 :]) % size * stride
        return found


def _boxes(sides: Sequence[int], threads: int, neighbours: int) -> Iterator[tuple[int, ...]]:
    """Ways to spread threads over these sides, such that so many `neighbours` stay next to each other."""
    if not sides:
        yield ()
        return
    side = sides[0]
    least = min(side, neighbours, threads)
    counts = {ceil_div(side, steps) for steps in range(ceil_div(side, threads), side + 1)}
    for count in sorted(counts, reverse=True):
        # An even split may fall a little short.
        if 4 * count >= 3 * least or count == max(counts):
            for rest in _boxes(sides[1:], threads // count, ceil_div(neighbours, side) if count == side else 1):
                yield count, *rest


def _instructions(walk: Walk, in_lds: int | None) -> float:
    """A rough count for each thread. An access to global memory needs an address and a mask."""
    vector, across = walk.vector, walk.across
    width_in_lds = vector.size if vector.axis == in_lds else across.size
    accesses = walk.slots / vector.size
    return 4 * accesses + 2 * walk.slots / width_in_lds + 2 * len(walk.overhanging_axes) + len(walk.steps)


@functools.lru_cache(maxsize=256)
def best_walk(
    tile: tuple[int, ...], order: Order, vector: int, itemsize: int, threads: int, lanes: int, in_lds: int | None
) -> tuple[float, Walk]:
    """The cheapest that is coalesced for an array of this order, with its cost. `in_lds` is LDS's fastest axis."""
    fastest = order[0]
    axes = [axis for axis in order if tile[axis] > 1]
    widths = [1]
    if in_lds is not None and in_lds != fastest:
        widths = [width for width in (16, 8, 4, 2, 1) if width * itemsize <= 16 and tile[in_lds] % width == 0]
    neighbours = min(lanes, _LINE // (vector * itemsize))
    walks = []
    for width in widths:
        patch = [vector if axis == fastest else width if axis == in_lds else 1 for axis in axes]
        sides = [tile[axis] // size for axis, size in zip(axes, patch)]
        for box in _boxes(sides, threads, neighbours):
            spread = [Digit(count, axis, size) for count, axis, size in zip(box, axes, patch)]
            steps = [Digit(ceil_div(side, d.size), d.axis, d.size * d.stride) for side, d in zip(sides, spread)]
            walks.append(
                Walk(
                    tile,
                    tuple(digit for digit in reversed(spread) if digit.size > 1),
                    tuple(digit for digit in reversed(steps) if digit.size > 1),
                    Digit(width, in_lds, 1),
                    Digit(vector, fastest, 1),
                )
            )
    return min(((_instructions(walk, in_lds), walk) for walk in walks), key=lambda pair: pair[0])


class LdsLayout(NamedTuple):
    """The tile with its axes in `order`. Along each axis, `pads` elements are left free after every `groups` rows."""

    tile: tuple[int, ...]
    order: Order
    groups: tuple[int, ...]
    pads: tuple[int, ...]

    def _strides(self) -> list[int]:
        """Of each axis in the order, and then of the whole."""
        strides = [1]
        for axis in self.order:
            side = self.tile[axis]
            strides.append(side * strides[-1] + side // self.groups[axis] * self.pads[axis])
        return strides

    @property
    def size(self) -> int:
        return self._strides()[-1]

    def offset(self, coordinates: Sequence[Coordinate]) -> Coordinate:
        total: Coordinate = 0
        for axis, stride in zip(self.order, self._strides()):
            total = total + coordinates[axis] * stride + coordinates[axis] // self.groups[axis] * self.pads[axis]
        return total

    def with_pad(self, axis: int, pad: int) -> "LdsLayout":
        return self._replace(pads=(*self.pads[:axis], pad, *self.pads[axis + 1 :]))


def lds_width(walk: Walk, order: Order) -> int:
    """The elements in one access to LDS, by a walk whose patch has been turned to suit it."""
    return walk.vector.size if walk.vector.axis == order[0] else 1


def _cycles(layout: LdsLayout, walk: Walk, itemsize: int, target: Target, writing: bool) -> int:
    """Of each warp's first access."""
    lanes = target.warp_size
    thread = np.arange(ceil_div(walk.busy_threads, lanes) * lanes).reshape(-1, lanes)
    offsets = layout.offset(walk.coordinates(thread, np.zeros_like(thread)))
    addresses = np.where(thread < walk.busy_threads, offsets * itemsize, -1)
    width = lds_width(walk, layout.order)
    return target.lds_cycles(addresses, width * itemsize, writing=writing) * walk.slots // width


@functools.lru_cache(maxsize=256)
def best_layout(writer: Walk, reader: Walk, order: Order, itemsize: int, target: Target) -> LdsLayout:
    """Pads one axis after another, for the fewest bank conflicts."""
    tile = writer.tile
    groups = [1] * len(tile)
    for walk in (writer, reader):
        # The rows of one patch stay together, since it is the distance between lanes that matters.
        if walk.across.axis is not None and walk.across.axis != order[0]:
            groups[walk.across.axis] = walk.across.size
    unit = max(lds_width(writer, order), lds_width(reader, order), 4 // itemsize)

    def cycles(layout: LdsLayout) -> int:
        return _cycles(layout, writer, itemsize, target, True) + _cycles(layout, reader, itemsize, target, False)

    best = LdsLayout(tile, order, tuple(groups), (0,) * len(tile))
    for axis in order[1:]:
        if tile[axis] > 1:
            padded = (best.with_pad(axis, unit * count) for count in range(_PADS + 1))
            best = min((layout for layout in padded if layout.size <= _MOST_PADDING * math.prod(tile)), key=cycles)
    return best
