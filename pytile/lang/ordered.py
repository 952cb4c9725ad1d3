"""Reductions and scans that keep the elements' order, for any associative function and any distribution.

Neighbours along the axis are combined in small groups, which gives a shorter axis, and so on until one is left. A
scan then comes back down, and tells each member of a group what precedes it:

    up                                     down, with the elements before each
    a    b    c    d                       -    a    ab   abc
     ab        cd                           -         ab
         abcd                                    -

The members of a group are in one thread, in two lanes or in several warps. On the way up all those threads get all
the members, so the way down moves nothing.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from pytile.core.index import Index
from pytile.lang.control import lane_id, warp_id
from pytile.lang.exchange import shuffled, through_lds
from pytile.lang.placement import own_coordinates, own_slot
from pytile.lang.registers import distribution_of, view_as
from pytile.lang.slicing import pick_slots, side_by_side
from pytile.lang.tile import Tile, index_tile, select
from pytile.layout.distribution import Digit, TileDistribution, count_of, digits_of, slot_of

# Tiles of one distribution, whose elements go together, as a maximum and its position do.
Element: TypeAlias = tuple[Tile, ...]
Combine: TypeAlias = Callable[[Element, Element], Element]

_WARP, _LANE, _SLOT = range(3)  # the positions in `digits_of`


class _Groups:
    """The runs of `size` neighbours along an axis, which differ only in the digit with the smallest step."""

    def __init__(self, whole: TileDistribution, axis: int) -> None:
        self._whole = whole
        self._axis = axis
        digits = [list(own) for own in digits_of(whole)]
        self._kind, at = next(
            (kind, at)
            for kind, own in enumerate(digits)
            for at, digit in enumerate(own)
            if (digit.axis, digit.stride) == (axis, 1)
        )
        own = digits[self._kind]
        smallest_factor = next(factor for factor in range(2, own[at].size + 1) if own[at].size % factor == 0)
        self.size = own[at].size if self._kind == _WARP else smallest_factor  # one trip through LDS serves all warps
        self._step = count_of(own[at + 1 :])  # from one member to the next, in warps, lanes or slots

        # The digit keeps its upper part. Threads that differ in the lower part will hold copies.
        copies = [] if self._kind == _SLOT else [Digit(self.size)]
        own[at : at + 1] = [Digit(own[at].size // self.size, axis, self.size), *copies]
        lengths = [length // self.size if other == axis else length for other, length in enumerate(whole.lengths)]
        warp, lane, slot = (
            [digit._replace(stride=digit.stride // self.size) if digit.axis == axis else digit for digit in kind]
            for kind in digits
        )
        self.distribution = TileDistribution(lengths, warp, lane, slot)  # of one element for each group
        self._gathered = TileDistribution(whole.lengths, digits[_WARP], digits[_LANE], [*digits[_SLOT], *self._own])

    @property
    def _own(self) -> list[Digit]:
        """The slot's further digit, where a thread has the members from other warps."""
        return [Digit(self.size, self._axis, 1)] if self._kind == _WARP else []

    @property
    def _thread_member(self) -> Index:
        """Which member of its groups this thread holds, where threads share them."""
        return (warp_id() if self._kind == _WARP else lane_id()) // self._step % self.size

    def members(self, tile: Tile) -> list[Tile]:
        """For each place in a group, a tile with that member of every group."""
        if self._kind == _LANE:
            own = view_as(tile, self.distribution)
            other = shuffled(own, self._step)
            is_first = self._thread_member == 0
            return [select(is_first, own, other), select(is_first, other, own)]
        step = self._step
        if self._kind == _WARP:
            tile, step = through_lds(tile, self._gathered), 1
        slot = own_slot(self.distribution)
        first = slot // step * self.size * step + slot % step
        return [pick_slots(tile, self.distribution, first + member * step) for member in range(self.size)]

    def merged(self, members: Sequence[Tile]) -> Tile:
        """The opposite of `members`."""
        if self._kind != _SLOT:
            chosen = members[0]
            for number, member in enumerate(members[1:], 1):
                chosen = select(self._thread_member == number, member, chosen)
            return view_as(chosen, self._whole)
        coordinates = list(self._whole.coordinates(0, 0, own_slot(self._whole)))
        coordinates[self._axis], place = divmod(coordinates[self._axis], self.size)
        slot = place * self.distribution.slots + slot_of(self.distribution, coordinates)
        return pick_slots(side_by_side(members), self._whole, slot)


def _members(groups: _Groups, element: Element) -> list[Element]:
    return list(zip(*map(groups.members, element)))


def _after(before: Element, element: Element, combine: Combine, axis: int) -> Element:
    """`element`, combined with what precedes it. At the start of the axis nothing does."""
    distribution = distribution_of(element[0])
    is_first = index_tile(distribution, own_coordinates(distribution)[axis] == 0)
    return tuple(select(is_first, alone, both) for alone, both in zip(element, combine(before, element)))


def reduce_in_order(element: Element, combine: Combine, axis: int) -> Element:
    """The axis is kept, with a length of 1."""
    while element[0].shape[axis] > 1:
        element = functools.reduce(combine, _members(_Groups(distribution_of(element[0]), axis), element))
    return element


def _all_before(element: Element, combine: Combine, axis: int) -> Element:
    """For each position, the elements before it, combined. The value at the first position has no meaning."""
    groups = _Groups(distribution_of(element[0]), axis)
    *within_group, total = itertools.accumulate(_members(groups, element), combine)
    if groups.distribution.lengths[axis] == 1:
        members = [total, *within_group]
    else:
        before_group = _all_before(total, combine, axis)
        members = [before_group, *(_after(before_group, part, combine, axis) for part in within_group)]
    return tuple(map(groups.merged, zip(*members)))


def scan_in_order(element: Element, combine: Combine, axis: int) -> Element:
    """Each position gets the elements up to its own, combined."""
    if element[0].shape[axis] == 1:
        return element
    return _after(_all_before(element, combine, axis), element, combine, axis)
