"""How a block's threads walk through the tile of a copy.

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

from pytile.core.index import Index, all_of, ceil_div
from pytile.ir.values import counted, slot_variable
from pytile.lang.control import thread_id
from pytile.lang.copy_tiles import Order
from pytile.lang.trace import kernel
from pytile.layout.distribution import Coordinate, Digit, TileDistribution

_LINE = 128  # bytes of a cache line
_SECTORS_TOGETHER = 4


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


def held(walk: Walk) -> TileDistribution:
    """A walk is no distribution, so its elements make a tile with a row for each thread."""
    warps, lanes = kernel().warps, kernel().target.warp_size
    return TileDistribution(
        (warps * lanes, walk.slots), [Digit(warps, 0, lanes)], [Digit(lanes, 0, 1)], [Digit(walk.slots, 1, 1)]
    )


def own_elements(walk: Walk) -> tuple[list[Index], Index]:
    """This thread's coordinates in the tile, and whether they lie inside it."""
    within = walk.coordinates(thread_id(), counted(slot_variable(walk.slots)))
    return within, all_of(within[axis] < walk.tile[axis] for axis in walk.overhanging_axes)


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


def _slowest_first(digits: Sequence[Digit]) -> tuple[Digit, ...]:
    return tuple(digit for digit in reversed(digits) if digit.size > 1)


def _walk_of(tile: tuple[int, ...], axes: Order, box: Sequence[int], across: Digit, vector: Digit) -> Walk:
    """With a box of so many threads along each of these axes."""
    threads, steps = [], []
    for axis, count in zip(axes, box):
        patch = vector.size if axis == vector.axis else across.size if axis == across.axis else 1
        threads.append(Digit(count, axis, patch))
        steps.append(Digit(ceil_div(tile[axis], count * patch), axis, count * patch))
    return Walk(tile, _slowest_first(threads), _slowest_first(steps), across, vector)


@functools.lru_cache(maxsize=256)
def best_walk(
    tile: tuple[int, ...],
    order: Order,
    vector: int,
    itemsize: int,
    threads: int,
    lanes: int,
    in_lds: int | None,
    widest_in_lds: int,
) -> Walk:
    """The cheapest that is coalesced for an array of this order. `in_lds` is the axis to turn patches to, if any."""
    fastest = order[0]
    axes = tuple(axis for axis in order if tile[axis] > 1)
    widths = [1]
    if in_lds is not None and in_lds != fastest:
        # If neighbouring lanes lie along that axis, a wide patch would spread them over many cache lines.
        is_near = math.prod(tile[axis] for axis in order[: order.index(in_lds)]) * itemsize < _LINE // 4
        most = min(widest_in_lds, max(1, (4 // vector if is_near else 16) // itemsize))
        widths = [width for width in (16, 8, 4, 2, 1) if width <= most and tile[in_lds] % width == 0]
    walks = []
    for width in widths:
        sides = [tile[axis] // (vector if axis == fastest else width if axis == in_lds else 1) for axis in axes]
        for box in _boxes(sides, threads, min(lanes, _LINE // (vector * itemsize))):
            walks.append(_walk_of(tile, axes, box, Digit(width, in_lds, 1), Digit(vector, fastest, 1)))

    def instructions(walk: Walk) -> float:
        """Roughly. An access to global memory needs an address and a mask."""
        width_in_lds = vector if in_lds in (None, fastest) else walk.across.size
        return walk.slots * (4 / vector + 2 / width_in_lds) + 2 * len(walk.overhanging_axes) + len(walk.steps)

    # Of equals, the one with the fewest threads along a row, whose lanes are the easiest to part in LDS.
    return min(reversed(walks), key=instructions)


@functools.lru_cache(maxsize=256)
def walk_along_runs(tile: tuple[int, ...], order: Order, vector: int, grain: int, threads: int) -> Walk:
    """The cheapest whose lanes come in groups of `grain` along the first axis, where each row has its own start."""
    axes = (order[0], *(axis for axis in order[1:] if tile[axis] > 1))
    sides = [tile[order[0]] // (vector * grain), *(tile[axis] for axis in axes[1:])]
    walks = [
        _walk_of(tile, axes, [groups * grain, *rest], Digit(1), Digit(vector, order[0], 1))
        for groups, *rest in _boxes(sides, threads // grain, _SECTORS_TOGETHER if sides[0] > 1 else 1)
        if groups >= min(sides[0], _SECTORS_TOGETHER // 2)
    ]

    def instructions(walk: Walk) -> float:
        rows = _count([step for step in walk.steps if step.axis != order[0]])
        return walk.slots * (4 / vector + 1) + 20 * rows

    return min(walks, key=instructions)
