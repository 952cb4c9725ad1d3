"""The registers and cycles of `GemmPipelineSkinny`. Numbers may be arrays, which judge many tilings at once."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase

Floats: TypeAlias = NDArray[np.float64]
Number: TypeAlias = Floats | float

_LINE_BYTES = 128
_SECTOR_BYTES = 32  # the least that moves between L1 and L2
_SIMDS = 4
_MOST_THREADS = 2048  # on a compute unit
_OTHER_REGISTERS = 22


@attrs.frozen(kw_only=True)
class Constants:
    # Instructions.
    conversion: float = 1  # of an element that is narrower than a word
    load: float = 4  # with its address and its mask
    store: float = 5
    shuffle: float = 3
    step: float = 10
    tile: float = 120
    barrier: float = 60  # where warps share K

    # Cycles of a compute unit's L1.
    line: float = 1  # for each that an access touches
    access: float = 1  # for each 128 bytes that it gives to the lanes

    # Bytes that a compute unit moves in a cycle.
    l2_load_bytes: float = 24
    l2_store_bytes: float = 16
    memory_share: float = 0.85  # of the card's peak
    cached_bytes: float = 64e3  # of an operand that stays in L1

    # Cycles.
    latency: float = 1100  # of a step
    tile_latency: float = 800
    block: float = 130  # between the starts of two on one compute unit
    launch: float = 7000
    summing: float = 4500  # a second launch, for a split of K
    summing_part: float = 60  # for each of its parts
    overlap: float = 3  # the higher, the better the units overlap


FITTED = Constants()


class Dealt(NamedTuple):
    """As a `Spread`, for each tiling."""

    repeats: Number
    warps: Number
    lanes: Number
    run: Number

    @property
    def slots(self) -> Number:
        return self.repeats * self.run

    @property
    def length(self) -> Number:
        return self.slots * self.warps * self.lanes


Tilings: TypeAlias = Mapping[str, Dealt]  # by axis
Sizes: TypeAlias = Mapping[str, Number]


class Array(NamedTuple):
    """How an operand or the result lies in memory."""

    axes: tuple[str, ...]  # along which it does not repeat, the fastest first
    vector: int  # the most elements that one access can move
    is_contiguous: bool  # along the fastest
    itemsize: int


def _array(view: lang.TensorView, rows: str, columns: str) -> Array:
    contiguous = lang.contiguous_axis(view)
    strided = lang.strided_axes(view)
    is_shared = strided is not None and all(isinstance(stride, int) and stride == 0 for _, stride in strided[0])
    axes = (rows, columns) if contiguous == 0 else (columns, rows)
    vector = lang.vector_bytes(view, 1 if contiguous == 0 else 2) // view.dtype.itemsize
    return Array(axes if is_shared else (*axes, "batch"), vector, contiguous is not None, view.dtype.itemsize)


@functools.lru_cache(maxsize=16)
def arrays_of(case: GemmCase) -> tuple[Array, Array, Array]:
    """A, B and the result."""
    problem = case.problem
    return _array(problem.a, "m", "k"), _array(problem.b, "n", "k"), _array(problem.out, "m", "n")


class _Accesses(NamedTuple):
    """Those of one warp to one tile of an array."""

    number: Number
    nbytes: Number  # of each, for a lane
    lines: Number  # that each touches
    sectors: Number


def _pieces_touched(spans: Sequence[tuple[Number, Number]], nbytes: Number, piece: int, alignment: int) -> Number:
    """By lanes that each take `nbytes`. `spans` has their number and their distance along each axis, nearest first."""
    pieces: Number = 1.0
    extent = nbytes
    for count, distance in spans:
        extent = extent + (count - 1) * distance
        pieces = np.minimum(pieces * count, np.maximum(1, (extent + (piece - alignment) / 2) / piece))
    return pieces


def _width(array: Array, tilings: Tilings) -> Number:
    return np.gcd(np.asarray(tilings[array.axes[0]].run, int), array.vector)


def _accesses(array: Array, tilings: Tilings, sizes: Sizes) -> _Accesses:
    """The array is taken to be packed."""
    width = _width(array, tilings)
    nbytes = width * array.itemsize
    count = math.prod(tilings[axis].slots for axis in array.axes) / width
    stride: Number = array.itemsize if array.is_contiguous else _LINE_BYTES
    spans = []
    for axis in array.axes:
        dealt = tilings[axis]
        spans.append((np.minimum(dealt.lanes, np.ceil(sizes[axis] / dealt.run)), dealt.run * stride))
        stride = stride * sizes[axis]
    alignment = 2 * array.vector * array.itemsize
    lines, sectors = (_pieces_touched(spans, nbytes, piece, alignment) for piece in (_LINE_BYTES, _SECTOR_BYTES))
    return _Accesses(count, nbytes, lines, sectors)


def registers(case: GemmCase, tilings: Tilings) -> Number:
    """The sums, and a step's operands with their addresses."""
    total = _OTHER_REGISTERS + tilings["m"].slots * tilings["n"].slots
    for array, rows in zip(arrays_of(case), "mn"):
        width = _width(array, tilings)
        loads = tilings[rows].slots * tilings["k"].slots / width
        total = total + loads * (np.ceil(width * array.itemsize / 4) + 0.5) + 2 * tilings[rows].slots
    return total


def memory_cycles(case: GemmCase, sizes: Sizes, constants: Constants = FITTED) -> Number:
    """To move each element once."""
    card = case.target.card
    nbytes = sum(array.itemsize * math.prod(sizes[axis] for axis in array.axes) for array in arrays_of(case))
    return nbytes * card.clock / (constants.memory_share * card.memory_bandwidth)


def least_cycles(case: GemmCase, sizes: Sizes, units: int) -> Number:
    """No tiling takes fewer."""
    multiplying = math.prod(sizes.values()) / (units * _SIMDS * 32)
    return FITTED.launch + _overlapped(FITTED.overlap, memory_cycles(case, sizes), 1.3 * multiplying)


def _overlapped(power: float, *parts: Number) -> Number:
    return np.power(sum(part**power for part in parts), 1 / power)


def _fetched_bytes(array: Array, tilings: Tilings, sizes: Sizes, constants: Constants) -> Number:
    """From L2, for a block's step. Rows that are shorter than a sector share it, and longer ones waste a part."""
    fastest = array.axes[0]
    elements = math.prod(np.minimum(tilings[axis].length, sizes[axis]) for axis in array.axes)
    row_bytes = tilings[fastest].length * array.itemsize
    slack = _SECTOR_BYTES - array.vector * array.itemsize
    waste = np.where(tilings[fastest].length < sizes[fastest], 1 + slack / row_bytes, 1)
    whole_bytes = array.itemsize * math.prod(sizes[axis] for axis in array.axes)
    return np.where(whole_bytes < constants.cached_bytes, 0, elements * array.itemsize * waste)


def cycles(
    case: GemmCase, tilings: Tilings, sizes: Sizes, split_k: Number, units: int, constants: Constants = FITTED
) -> Number:
    target = case.target
    a, b, out = arrays_of(case)
    m, n, k = (tilings[axis] for axis in "mnk")
    loads = [_accesses(array, tilings, sizes) for array in (a, b)]
    stores = _accesses(out, tilings, sizes)

    # 1. The work of the busiest compute unit.
    tiles = math.prod(np.ceil(sizes[axis] / tilings[axis].length) for axis in ("batch", "m", "n"))
    blocks = np.ceil(tiles * split_k / units)
    block_warps = math.prod(dealt.warps for dealt in tilings.values())
    warps = blocks * block_warps
    steps = np.ceil(np.ceil(sizes["k"] / k.length) / split_k)

    # 2. Its instructions.
    sums = m.slots * n.slots
    conversions = (m.slots + n.slots) * k.slots * constants.conversion if case.dtype.itemsize < 4 else 0
    of_step = sums * k.slots + conversions + constants.load * sum(load.number for load in loads) + constants.step
    of_tile = constants.tile + sums * (2 + constants.shuffle * np.log2(k.lanes)) + constants.store * stores.number
    of_tile = of_tile + np.where(k.warps > 1, constants.barrier + sums * k.warps, 0)
    issuing = warps * (steps * of_step + of_tile) * target.warp_size / (32 * _SIMDS)

    # 3. Its traffic.
    def in_l1(accesses: _Accesses) -> Number:
        given = np.maximum(1, accesses.nbytes * target.warp_size / _LINE_BYTES)
        return accesses.number * np.maximum(constants.line * accesses.lines, constants.access * given)

    caching = warps * (steps * sum(map(in_l1, loads)) + in_l1(stores) / k.warps)
    fetched = blocks * steps * sum(_fetched_bytes(array, tilings, sizes, constants) for array in (a, b))
    stored = warps / k.warps * stores.number * stores.sectors * _SECTOR_BYTES
    from_l2 = fetched / constants.l2_load_bytes + stored / constants.l2_store_bytes

    # 4. A warp waits for each step's loads, and only the other warps hide that.
    threads = np.minimum(_MOST_THREADS, target.register_file / registers(case, tilings))
    resident = np.maximum(1, np.floor(threads / (block_warps * target.warp_size)))
    rounds = np.maximum(1, blocks / resident)
    waiting = rounds * (steps * (constants.latency + of_step) + constants.tile_latency + of_tile)

    parts = (issuing, caching, from_l2, memory_cycles(case, sizes, constants), waiting, blocks * constants.block)
    return constants.launch + _overlapped(constants.overlap, *parts)


def summing_cycles(sizes: Sizes, split_k: Number, constants: Constants = FITTED) -> Number:
    traffic = 8 * split_k * sizes["batch"] * sizes["m"] * sizes["n"] / 2500
    return np.where(split_k > 1, constants.summing + constants.summing_part * split_k + traffic, 0)
