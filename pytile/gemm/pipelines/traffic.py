"""The cycles of a launch of many small blocks, which memory limits. Numbers may be arrays, of many tilings at once.

Such blocks hide each other's latency, so what counts is each unit's total: instructions, L1, L2 and memory.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.shape import TileGemmShape

Floats: TypeAlias = NDArray[np.float64]
Number: TypeAlias = Floats | float
Sizes: TypeAlias = Mapping[str, Number]  # of "batch", "m", "n" and "k"

LINE_BYTES = 128
SECTOR_BYTES = 32  # the least that moves between L1 and L2
LANES_A_CYCLE = 128  # to which a compute unit issues an instruction
_MOST_THREADS = 2048  # on a compute unit
_MOST_BLOCKS = 32
_CACHED_BYTES = 64e3  # of an operand that stays in L1
_DIVISION = 20  # instructions
_USUAL_INNER_LENGTH = 24  # of an axis of memory within a merged one, which the choice does not know


class Constants(NamedTuple):
    """As benchmarks/cost_model/fit_short.py fits them to an H100. Other cards scale by their memory and their units."""

    # A warp's instructions.
    conversion: float = 1.22  # of an element that is narrower than a word
    load: float = 3.42  # with its address and its mask
    store: float = 4.34
    shuffle: float = 3.21
    step: float = 10.2
    tile: float = 86.4
    staged_load: float = 3.83  # with its way to LDS
    transposed_load: float = 2.19  # more, for each element that a thread transposes on that way
    staged_product: float = 2.59  # of a thread, where no matrix unit takes fp32
    staged_step: float = 26.2
    staged_tile: float = 108
    staged_sum: float = 2.65  # for each, on its way out through LDS

    # Cycles of a compute unit's L1, which is its LDS too.
    line: float = 0.963  # for each that an access touches
    access: float = 2.49  # for each 128 bytes that it gives to the lanes
    lds: float = 0.34  # for each 128 bytes

    # Bytes that a compute unit moves in a cycle, and the share of memory's peak.
    l2_load_bytes: float = 39
    l2_store_bytes: float = 15.9
    load_share: float = 0.806
    store_share: float = 1.39
    piece_bytes: float = 6.03  # that each separate piece of memory costs beyond its own

    # Cycles.
    latency: float = 369  # of a step
    tile_latency: float = 438
    staged_latency: float = 151  # more, for each step and each tile that passes barriers
    block: float = 85.4  # between the starts of two on one compute unit
    launch: float = 9660
    summing: float = 4450  # the second launch, where K is split
    summing_part: float = 23.4
    overlap: float = 3.39  # the higher, the better the units overlap


FITTED = Constants()


class Fitted(NamedTuple):
    """A kernel that is made for some sizes, and the cycles of all its launches."""

    shape: TileGemmShape
    pipeline: GemmPipeline
    split_k: int
    cycles: float


class Dealt(NamedTuple):
    """The factors of a block's tile along one axis, as in skinny_kernel.py."""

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


class Array(NamedTuple):
    """How an operand or the result lies in memory."""

    axes: tuple[str, ...]  # along which it does not repeat, the fastest first
    vector: int  # the most elements that one access can move
    is_contiguous: bool  # along the fastest
    itemsize: int
    divisions: Mapping[str, int]  # that it takes to split a coordinate among the axes of memory that it merges
    longest_run: float  # of contiguous elements, where the fastest axis merges several

    @property
    def matrix_axes(self) -> list[str]:
        return [axis for axis in self.axes if axis != "batch"]


def runs_along_batch(view: lang.TensorView) -> bool:
    """Whether only the batches are neighbours in memory."""
    strided = lang.strided_axes(view)
    stride = strided[0][-1].stride if strided else None
    return lang.contiguous_axis(view) is None and isinstance(stride, int) and stride == 1


def _array(view: lang.TensorView, rows: str, columns: str) -> Array:
    contiguous = lang.contiguous_axis(view)
    strided = lang.strided_axes(view) or [[], [], []]
    is_shared = bool(strided[0]) and all(isinstance(stride, int) and stride == 0 for _, stride in strided[0])
    axes: tuple[str, ...] = (rows, columns) if contiguous == 0 else (columns, rows)
    if not is_shared:
        axes = ("batch", *axes) if runs_along_batch(view) else (*axes, "batch")
    parts = dict(zip(("batch", rows, columns), strided))
    inner = parts[axes[0]][-1].length if len(parts[axes[0]]) > 1 else math.inf
    return Array(
        axes=axes,
        vector=lang.vector_bytes(view, 1 if contiguous == 0 else 2) // view.dtype.itemsize,
        is_contiguous=contiguous is not None or axes[0] == "batch",
        itemsize=view.dtype.itemsize,
        divisions={axis: sum(not isinstance(part.length, int) for part in own[1:]) for axis, own in parts.items()},
        longest_run=inner if isinstance(inner, int | float) else _USUAL_INNER_LENGTH,
    )


@attrs.frozen(eq=False)
class CaseWithRun(GemmCase):
    """For calls at which it is known how many of the result's elements lie side by side."""

    result_run: int


@functools.lru_cache(maxsize=16)
def arrays_of(case: GemmCase) -> tuple[Array, Array, Array]:
    """A, B and the result."""
    problem = case.problem
    out = _array(problem.out, "m", "n")
    if isinstance(case, CaseWithRun):
        out = out._replace(longest_run=case.result_run)
    return _array(problem.a, "m", "k"), _array(problem.b, "n", "k"), out


# ---- A warp's accesses ----


class Accesses(NamedTuple):
    """Those of one warp to one tile of an array."""

    number: Number
    nbytes: Number  # of each, for a lane
    lines: Number  # that each touches
    sectors: Number

    @property
    def words(self) -> Number:
        """The registers that they fill."""
        return self.number * np.ceil(self.nbytes / 4)

    def l1_cycles(self, warp_size: int, constants: Constants) -> Number:
        given = np.maximum(1, self.nbytes * warp_size / LINE_BYTES)
        return self.number * np.maximum(constants.line * self.lines, constants.access * given)


def _pieces_touched(spans: Sequence[tuple[Number, Number]], nbytes: Number, piece: int, alignment: int) -> Number:
    """By lanes that each take `nbytes`. `spans` has their number and their distance along each axis, nearest first."""
    pieces: Number = 1.0
    extent = nbytes
    for count, distance in spans:
        extent = extent + (count - 1) * distance
        pieces = np.minimum(pieces * count, np.maximum(1, (extent + (piece - alignment) / 2) / piece))
    return pieces


def accesses_to(array: Array, tilings: Tilings, sizes: Sizes) -> Accesses:
    """The array is taken to be packed."""
    width = np.gcd(np.asarray(tilings[array.axes[0]].run, int), array.vector)
    nbytes = width * array.itemsize
    stride: Number = array.itemsize if array.is_contiguous else LINE_BYTES
    spans: list[tuple[Number, Number]] = []
    for axis in array.axes:
        dealt = tilings[axis]
        lanes = np.minimum(dealt.lanes, np.ceil(sizes[axis] / dealt.run))
        if not spans and array.longest_run < math.inf:  # after that run, the lanes go on elsewhere
            together = np.clip(array.longest_run / dealt.run, 1, lanes)
            spans += [(together, dealt.run * stride), (lanes / together, sizes[axis] * LINE_BYTES)]
            stride = stride * array.longest_run
            continue
        spans.append((lanes, dealt.run * stride))
        stride = stride * sizes[axis]
    alignment = 2 * array.vector * array.itemsize
    lines, sectors = (_pieces_touched(spans, nbytes, piece, alignment) for piece in (LINE_BYTES, SECTOR_BYTES))
    return Accesses(math.prod(tilings[axis].slots for axis in array.axes) / width, nbytes, lines, sectors)


def dividing(array: Array, tilings: Tilings, *axes: str) -> Number:
    """A thread's instructions to find its elements along merged axes."""
    widths = {array.axes[0]: np.gcd(np.asarray(tilings[array.axes[0]].run, int), array.vector)}
    merged = [axis for axis in axes if array.divisions.get(axis)]
    return sum(_DIVISION * array.divisions[axis] * tilings[axis].slots / widths.get(axis, 1) for axis in merged)


# ---- The launch ----


class Cost(NamedTuple):
    """Of one step of a block, or of the rest of its tile."""

    instructions: Number  # of each warp
    l1_cycles: Number  # of each warp
    latency: Number


class Blocks(NamedTuple):
    lengths: Sizes  # of a tile
    warps: Number
    registers: Number  # of a thread
    lds_bytes: Number
    step: Cost
    tile: Cost
    stores: Accesses  # of the whole block


def _overlapped(power: float, *parts: Number) -> Number:
    return np.power(sum(part**power for part in parts), 1 / power)


def _whole_bytes(array: Array, sizes: Sizes) -> Number:
    return array.itemsize * math.prod(sizes[axis] for axis in array.axes)


def _piece_bytes(array: Array, lengths: Sizes, sizes: Sizes) -> Number:
    """Of the runs of memory that make up a tile; infinite if its neighbours' follow them."""
    fastest = array.axes[0]
    if not array.is_contiguous:
        return array.itemsize
    run = np.where(lengths[fastest] < sizes[fastest], lengths[fastest], np.inf)
    return np.minimum(run, array.longest_run) * array.itemsize


def _memory_cycles(case: GemmCase, sizes: Sizes, lengths: Sizes, constants: Constants) -> Number:
    """To move each element once."""
    a, b, out = arrays_of(case)
    loaded = sum(
        _whole_bytes(array, sizes) * (1 + constants.piece_bytes / _piece_bytes(array, lengths, sizes))
        for array in (a, b)
    )
    nbytes = loaded / constants.load_share + _whole_bytes(out, sizes) / constants.store_share
    return nbytes * case.target.card.clock / case.target.card.memory_bandwidth


def with_memory(case: GemmCase, sizes: Sizes, cycles: float) -> float:
    """The longer of these cycles, and those that memory takes."""
    return max(cycles, float(_memory_cycles(case, sizes, sizes, FITTED)))


def least_cycles(case: GemmCase, sizes: Sizes, units: int, multiplies_out: bool) -> float:
    """No launch takes fewer; one that `multiplies_out` has no matrix unit."""
    issuing = math.prod(sizes.values()) / (units * LANES_A_CYCLE) if multiplies_out else 0
    return float(FITTED.launch + _overlapped(FITTED.overlap, _memory_cycles(case, sizes, sizes, FITTED), issuing))


def _fetched_bytes(array: Array, lengths: Sizes, sizes: Sizes) -> Number:
    """From L2, for a block's step. A piece of a row wastes a part of a sector."""
    elements = math.prod(np.minimum(lengths[axis], sizes[axis]) for axis in array.axes)
    waste = 1 + (SECTOR_BYTES - array.vector * array.itemsize) / _piece_bytes(array, lengths, sizes)
    return np.where(_whole_bytes(array, sizes) < _CACHED_BYTES, 0, elements * array.itemsize * waste)


def launch_cycles(
    case: GemmCase, blocks: Blocks, sizes: Sizes, split_k: Number, units: int, constants: Constants = FITTED
) -> Number:
    """Without the launch that adds up a split's parts."""
    target, step, tile = case.target, blocks.step, blocks.tile
    a, b, _ = arrays_of(case)

    # 1. The busiest compute unit's share of the work.
    tiles = math.prod(np.ceil(sizes[axis] / blocks.lengths[axis]) for axis in ("batch", "m", "n"))
    count = np.ceil(tiles * split_k / units)
    steps = np.ceil(np.ceil(sizes["k"] / blocks.lengths["k"]) / split_k)
    threads = blocks.warps * target.warp_size

    # 2. What each of its units has to do.
    issuing = count * threads * (steps * step.instructions + tile.instructions) / LANES_A_CYCLE
    in_l1 = count * blocks.warps * (steps * step.l1_cycles + tile.l1_cycles)
    fetched = steps * sum(_fetched_bytes(array, blocks.lengths, sizes) for array in (a, b))
    stored = blocks.stores.number * blocks.stores.sectors * SECTOR_BYTES
    in_l2 = count * (fetched / constants.l2_load_bytes + stored / constants.l2_store_bytes)
    in_memory = _memory_cycles(case, sizes, blocks.lengths, constants)

    # 3. A block waits for each step's loads, and only the other blocks hide that.
    resident = np.minimum(_MOST_THREADS, target.register_file / blocks.registers) // threads
    resident = np.clip(np.minimum(resident, target.lds_bytes // (blocks.lds_bytes + 1)), 1, _MOST_BLOCKS)
    lifetime = steps * (step.latency + step.instructions) + tile.latency + tile.instructions
    waiting = np.maximum(1, count / resident) * lifetime

    parts = (issuing, in_l1, in_l2, in_memory, waiting, count * constants.block)
    return constants.launch + _overlapped(constants.overlap, *parts)


def summing_cycles(sizes: Sizes, split_k: Number, constants: Constants = FITTED) -> Number:
    traffic = 8 * split_k * sizes["batch"] * sizes["m"] * sizes["n"] / 2500
    return np.where(split_k > 1, constants.summing + constants.summing_part * split_k + traffic, 0)
