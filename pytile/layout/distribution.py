"""Which thread holds which element of a tile, and in which of its register slots.

The warp number, the lane number and the slot number are each written in mixed radix, and every digit steps along one
axis of the tile. For an 8 x 4 tile on two warps of four lanes:

    warp = [Digit(2, axis 0, stride 2)]                              row    = 4 y0 + 2 warp + lane // 2
    lane = [Digit(2, axis 0, stride 1), Digit(2, axis 1, stride 2)]  column = 2 (lane % 2) + y1
    slot = [Digit(2, axis 0, stride 4), Digit(2, axis 1, stride 1)]  slot   = 2 y0 + y1

A digit with no axis replicates: threads that differ only there hold the same elements.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar, overload

import attrs
import numpy as np

from pytile.core.checks import is_int
from pytile.core.index import Evaluated, Index, IndexOrArray, all_of
from pytile.core.origin import refuse

Coordinate = TypeVar("Coordinate", int, Index, Evaluated)  # a constant, traced, or in a table


class Digit(NamedTuple):
    size: int
    axis: int | None = None
    stride: int = 0


def _canonical(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """Joins neighbours that count on from each other, so that equal maps compare equal."""
    joined: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if joined and joined[-1].axis == digit.axis and joined[-1].stride == digit.size * digit.stride:
            digit = digit._replace(size=joined.pop().size * digit.size)
        joined.append(digit)
    return tuple(joined)


def _as_lengths(lengths: Iterable[int]) -> tuple[int, ...]:
    return tuple(lengths)


def count_of(digits: Sequence[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def _split(number: IndexOrArray, digits: Sequence[Digit]) -> list[tuple[Digit, IndexOrArray]]:
    return [(digit, number // count_of(digits[at + 1 :]) % digit.size) for at, digit in enumerate(digits)]


@attrs.frozen(cache_hash=True)
class TileDistribution:
    """Made by `make_tile_distribution` or `make_raked_distribution`."""

    lengths: tuple[int, ...] = attrs.field(converter=_as_lengths)
    _warp: tuple[Digit, ...] = attrs.field(converter=_canonical)
    _lane: tuple[Digit, ...] = attrs.field(converter=_canonical)
    _slot: tuple[Digit, ...] = attrs.field(converter=_canonical)

    @property
    def warps(self) -> int:
        return count_of(self._warp)

    @property
    def lanes(self) -> int:
        return count_of(self._lane)

    @property
    def slots(self) -> int:
        """Elements per thread."""
        return count_of(self._slot)

    @overload
    def coordinates(self, warp: int, lane: int, slot: int) -> tuple[int, ...]: ...
    @overload
    def coordinates(self, warp: Index, lane: Index, slot: Index) -> tuple[Index, ...]: ...  # type: ignore[overload-overlap]
    @overload
    def coordinates(self, warp: Evaluated, lane: Evaluated, slot: Evaluated) -> tuple[Evaluated, ...]: ...
    def coordinates(self, warp: IndexOrArray, lane: IndexOrArray, slot: IndexOrArray) -> tuple[IndexOrArray, ...]:
        """The element in a thread's slot. Takes ints, arrays or traced indices."""
        digits = _split(warp, self._warp) + _split(lane, self._lane) + _split(slot, self._slot)
        return tuple(
            sum(value * digit.stride for digit, value in digits if digit.axis == axis)
            for axis in range(len(self.lengths))
        )

    def table(self) -> np.ndarray:
        """All coordinates, indexed [warp, lane, slot, axis]."""
        shape = (self.warps, self.lanes, self.slots)
        return np.stack([np.broadcast_to(x, shape) for x in self.coordinates(*np.indices(shape, sparse=True))], -1)

    def reduced(self, *axes: int) -> "TileDistribution":
        """With these axes of length 1, as a reduction leaves them: it broadcasts against this distribution."""
        gone = [axis % len(self.lengths) for axis in axes]
        lengths = [1 if axis in gone else length for axis, length in enumerate(self.lengths)]
        return relabel(self, lengths, lambda digit: Digit(digit.size) if digit.axis in gone else digit)

    def transposed(self) -> "TileDistribution":
        """The same registers, with the axes named in reverse."""
        last = len(self.lengths) - 1
        return relabel(self, self.lengths[::-1], lambda d: d if d.axis is None else d._replace(axis=last - d.axis))


def digits_of(distribution: TileDistribution) -> tuple[tuple[Digit, ...], ...]:
    """The warp's, the lane's and the slot's digits."""
    return distribution._warp, distribution._lane, distribution._slot


def relabel(
    distribution: TileDistribution, lengths: Sequence[int], change: Callable[[Digit], Digit]
) -> TileDistribution:
    """With each digit changed. A slot's digit that loses its axis is dropped."""
    warp, lane, slot = ([change(digit) for digit in digits] for digits in digits_of(distribution))
    return TileDistribution(tuple(lengths), warp, lane, [digit for digit in slot if digit.axis is not None])


def reshaped(distribution: TileDistribution, axes: Sequence[int | None]) -> TileDistribution:
    """With the old `axes` in this order, and a new one of length 1 for each None. Those left out have length 1."""
    lengths = [1 if axis is None else distribution.lengths[axis] for axis in axes]
    return relabel(distribution, lengths, lambda d: d if d.axis is None else d._replace(axis=axes.index(d.axis)))


def regrouped(distribution: TileDistribution, lengths: tuple[int, ...]) -> TileDistribution | None:
    """For the same row-major elements in another shape; None if a new axis ends within a digit, unevenly."""

    def parts(digit: Digit) -> list[Digit]:
        if digit.axis is None:
            return [digit]
        # In the flat order, the digit steps by `first` and wraps at `end`.
        first = digit.stride * math.prod(distribution.lengths[digit.axis + 1 :])
        end = first * digit.size
        found = []
        for axis in range(len(lengths)):
            unit = math.prod(lengths[axis + 1 :])
            low, high = max(first, unit), min(end, unit * lengths[axis])
            if low < high:
                is_even = high % low == 0 and low % unit == 0 and unit * lengths[axis] % high == 0
                found.append(Digit(high // low if is_even else 0, axis, low // unit))
        return found

    warp, lane, slot = ([part for digit in digits for part in parts(digit)] for digits in digits_of(distribution))
    if count_of(warp + lane + slot) != distribution.warps * distribution.lanes * distribution.slots:
        return None
    return TileDistribution(lengths, warp, lane, slot)


@overload
def is_first_copy(distribution: TileDistribution, warp: Index, lane: Index) -> Index: ...
@overload
def is_first_copy(distribution: TileDistribution, warp: IndexOrArray, lane: IndexOrArray) -> IndexOrArray: ...
def is_first_copy(distribution: TileDistribution, warp: IndexOrArray, lane: IndexOrArray) -> IndexOrArray:
    """True for one of each set of threads that hold the same elements."""
    digits = _split(warp, distribution._warp) + _split(lane, distribution._lane)
    return all_of(value == 0 for digit, value in digits if digit.axis is None)


def _number(digits: Sequence[Digit], coordinates: Sequence[Coordinate]) -> Coordinate:
    number: Coordinate = 0
    for size, axis, stride in digits:
        number = number * size + (0 if axis is None else coordinates[axis] // stride % size)
    return number


def slot_of(distribution: TileDistribution, coordinates: Sequence[Coordinate]) -> Coordinate:
    """The slot of an element in whichever thread holds it."""
    return _number(distribution._slot, coordinates)


def holder_of(distribution: TileDistribution, coordinates: Sequence[Coordinate]) -> tuple[Coordinate, ...]:
    """The warp, the lane and the slot of an element's first copy."""
    return tuple(_number(digits, coordinates) for digits in digits_of(distribution))


def broadcasting(distribution: TileDistribution, lengths: tuple[int, ...]) -> TileDistribution | None:
    """For a smaller tile, of which each thread holds what its own elements combine with; None if it cannot."""
    rank = len(distribution.lengths)
    padded = (1,) * (rank - len(lengths)) + lengths
    if len(padded) != rank or any(own not in (1, other) for own, other in zip(padded, distribution.lengths)):
        return None
    reduced = distribution.reduced(*(axis for axis, length in enumerate(padded) if length == 1))
    return reshaped(reduced, range(rank - len(lengths), rank))


def sliced(distribution: TileDistribution, lengths: Sequence[int]) -> TileDistribution | None:
    """The distribution of an aligned box of the tile, or None if only some threads hold a part of it."""
    for _, axis, stride in distribution._slot:
        if axis is not None and max(stride, lengths[axis]) % min(stride, lengths[axis]):
            return None
    if any(whole % part for whole, part in zip(distribution.lengths, lengths)):
        return None
    threads = distribution._warp + distribution._lane
    if any(axis is not None and lengths[axis] % (size * stride) for size, axis, stride in threads):
        return None
    slot = [
        Digit(math.gcd(size, max(1, lengths[axis] // stride)), axis, stride)
        for size, axis, stride in distribution._slot
        if axis is not None
    ]
    return TileDistribution(tuple(lengths), distribution._warp, distribution._lane, slot)


def make_tile_distribution(
    hs: Sequence[Sequence[int]],
    ps: Sequence[Sequence[tuple[int, int]]],
    ys: Sequence[tuple[int, int]],
    rs: Sequence[int] = (),
) -> TileDistribution:
    """ck_tile's `tile_distribution_encoding`, with each factor named by a (major, minor) pair.

    `hs[i]` factors axis i, most significant first, and `rs` are replication factors. Major 0 is `rs` and major i + 1
    is `hs[i]`. `ps` is `[warp's factors, lane's factors]`, or just `[lane's]`; `ys` lists the slot's.
    """
    factors = {(0, minor): Digit(size) for minor, size in enumerate(rs)}
    for axis, sizes in enumerate(hs):
        factors |= {(axis + 1, at): Digit(size, axis, math.prod(sizes[at + 1 :])) for at, size in enumerate(sizes)}
    if len(ps) not in (1, 2):
        refuse(f"ps has {len(ps)} entries; give [warp's factors, lane's factors], or [lane's factors] for one warp.")
    of_warp = ps[0] if len(ps) == 2 else ()
    groups = [[(major, minor) for major, minor in group] for group in (of_warp, ps[-1], ys)]
    used = [name for group in groups for name in group]
    for name in {*used, *factors}:
        if name not in factors:
            refuse(
                f"the factor {name} does not exist; major 0 is rs={list(rs)}, and major i + 1 is hs[i] of {list(hs)}."
            )
        if factors[name].size < 1:
            refuse(f"the factor {name} has size {factors[name].size}; each must be 1 or more.")
        if used.count(name) != 1 and factors[name].size != 1:
            refuse(f"the factor {name} of size {factors[name].size} is used {used.count(name)} times; use each once.")
    if any(major == 0 for major, _ in groups[2]):
        refuse("ys names a replication factor; only ps can replicate.")
    warp, lane, slot = ([factors[name] for name in group] for group in groups)
    return TileDistribution(tuple(math.prod(sizes) for sizes in hs), warp, lane, slot)


# For each pattern, the digits of a row's number, slowest first.
_ROW_ORDERS = {
    "thread_raked": ("warp", "lane", "slot"),
    "warp_raked": ("warp", "slot", "lane"),
    "block_raked": ("slot", "warp", "lane"),
}


def make_raked_distribution(
    lengths: Sequence[int], warps: int, lanes: int, vector: int, pattern: str = "thread_raked"
) -> TileDistribution:
    """ck_tile's 2-D patterns: lanes run along the last axis in vectors of up to `vector` elements.

    A thread's rows are adjacent ("thread_raked"), a warp's are ("warp_raked"), or the block advances together
    ("block_raked"). Coordinate size works: the vector narrows to keep threads busy, and threads left over hold copies.
    """
    if pattern not in _ROW_ORDERS or len(lengths) != 2:
        refuse(
            f"a raked distribution needs two lengths and a pattern of {list(_ROW_ORDERS)}, not {lengths} and "
            f"{pattern!r}."
        )
    if not all(is_int(size) and size > 0 for size in (*lengths, warps, lanes, vector)):
        refuse(f"a raked distribution has {lengths=}, {warps=}, {lanes=} and {vector=}; each must be a positive int.")
    rows, columns = lengths

    def build(width: int) -> TileDistribution:
        lanes_x = math.gcd(lanes, columns // width)
        lanes_y = math.gcd(lanes // lanes_x, rows)
        warps_y = math.gcd(warps, rows // lanes_y)
        warps_x = math.gcd(warps // warps_y, columns // (width * lanes_x))
        sizes = {"warp": warps_y, "lane": lanes_y, "slot": rows // (warps_y * lanes_y)}
        row_digits = {}
        stride = 1
        for name in reversed(_ROW_ORDERS[pattern]):
            row_digits[name] = Digit(sizes[name], 0, stride)
            stride *= sizes[name]
        pitch = width * lanes_x * warps_x
        return TileDistribution(
            (rows, columns),
            [Digit(warps // (warps_y * warps_x)), row_digits["warp"], Digit(warps_x, 1, width * lanes_x)],
            [Digit(lanes // (lanes_x * lanes_y)), row_digits["lane"], Digit(lanes_x, 1, width)],
            [row_digits["slot"], Digit(columns // pitch, 1, pitch), Digit(width, 1, 1)],
        )

    widths = [width for width in range(vector, 0, -1) if vector % width == 0 and columns % width == 0]
    return min(map(build, widths), key=lambda distribution: distribution.slots)


def make_spread_distribution(lengths: Sequence[int], warps: int, lanes: int, vector: int) -> TileDistribution:
    """For any number of axes: "block_raked" over the last axis and the others merged, or as near to that as can be."""
    raked = make_raked_distribution((math.prod(lengths[:-1]), lengths[-1]), warps, lanes, vector, "block_raked")
    if spread := regrouped(raked, tuple(lengths)):
        return spread

    # Each digit of the merged rows takes its factors from the last of their axes that still has them.
    strides = [1] * len(lengths)

    def parts(digit: Digit) -> list[Digit]:
        if digit.axis != 0:
            return [digit if digit.axis is None else digit._replace(axis=len(lengths) - 1)]
        found = []
        left = digit.size
        for axis in reversed(range(len(lengths) - 1)):
            size = math.gcd(left, lengths[axis] // strides[axis])
            found.append(Digit(size, axis, strides[axis]))
            strides[axis] *= size
            left //= size
        return found[::-1]

    lane, warp, slot = (
        [part for digit in digits for part in parts(digit)] for digits in (raked._lane, raked._warp, raked._slot)
    )
    return TileDistribution(lengths, warp, lane, slot)
