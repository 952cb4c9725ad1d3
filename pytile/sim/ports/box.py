"""Accesses by TMA, which copies a box of a tensor map to or from LDS."""

import math
from typing import NamedTuple

import numpy as np

from pytile.core.errors import OutOfBoundsError
from pytile.core.evaluation import evaluate, evaluator
from pytile.ir import ops
from pytile.layout.swizzle import swizzle_bytes
from pytile.sim.bounds import BoundsCheck
from pytile.sim.clocks import Phase
from pytile.sim.footprint import Footprint
from pytile.sim.machine import Machine
from pytile.sim.threads import Threads, value_in_row
from pytile.sim.touch import BULK_ADD, Kind, Touch


class Copy(NamedTuple):
    """What one thread asks for."""

    row: int  # the thread, in its team
    lds_offset: int  # bytes into the buffer
    start: list[int]  # the coordinates, outermost first


class BoxPort:
    """Decodes one op's tensor map. Axes run outermost first here, as NumPy has them."""

    def __init__(self, op: ops.BulkLoad | ops.BulkStore, machine: Machine) -> None:
        self.op = op
        self.memory = machine.memories[op.map.tensor]
        self.box = op.map.box[::-1]
        self.lengths = [int(evaluate(length, machine.host_values)) for length in reversed(op.map.lengths)]
        self.strides = [int(evaluate(stride, machine.host_values)) for stride in reversed(op.map.strides)]
        self.itemsize = op.buffer.dtype.itemsize
        self.nbytes = math.prod(self.box) * self.itemsize
        self._is_load = isinstance(op, ops.BulkLoad)
        self._adds = isinstance(op, ops.BulkStore) and op.combine == "atomic_add"
        self._agents = machine.agents
        self._lds_offset = evaluator(op.address)
        self._coordinates = [evaluator(coordinate) for coordinate in reversed(op.coordinates)]
        self._footprints: dict[tuple[int, int], Footprint] = {}  # by thread and offset in the buffer
        self._offsets: dict[tuple[tuple[int, int], ...], np.ndarray] = {}  # by the part of the box that is inside
        self._tally = machine.observer.new_bulk_tally(op)
        in_lds: Kind = "writes" if self._is_load else "reads"
        self._check_bounds = op.bounds and BoundsCheck(op.bounds, op.buffer, in_lds, op.origin, machine.observer)

    def copies(self, threads: Threads) -> list[Copy]:
        """One for each active thread."""
        lds_offset = self._lds_offset(threads.values)
        start = [coordinate(threads.values) for coordinate in self._coordinates]
        return [
            Copy(row, value_in_row(lds_offset, row), [value_in_row(at, row) for at in start])
            for row in np.flatnonzero(threads.active.mask).tolist()
        ]

    def footprint(self, threads: Threads, copy: Copy) -> Footprint:
        """Its addresses are those of the box's 16-byte pieces, in order."""
        key = (threads.first_thread + copy.row, copy.lds_offset)
        if key not in self._footprints:
            self._footprints[key] = self._new_footprint(threads, copy)
        if self._check_bounds:
            self._check_bounds(threads, threads.active.mask[:, None])
        return self._footprints[key]

    def _new_footprint(self, threads: Threads, copy: Copy) -> Footprint:
        buffer = self.op.buffer
        address = buffer.start + copy.lds_offset
        if address % 128 or not 0 <= copy.lds_offset <= buffer.nbytes - self.nbytes:
            raise OutOfBoundsError(
                f"{self.op.origin}: {threads.who(copy.row)} copies {self.nbytes} bytes at byte {copy.lds_offset} of "
                f"{buffer.name}; a box must start on a multiple of 128 bytes and lie inside the buffer's "
                f"{buffer.nbytes}."
            )
        pieces = swizzle_bytes(np.arange(address, address + self.nbytes, 16), self.op.map.swizzle)
        owners = np.full(len(pieces), threads.first_thread + copy.row)
        return Footprint(buffer, pieces, owners, 16, self._agents, writes=self._is_load, engine="bulk")

    def clip(self, threads: Threads, copy: Copy, signals: Phase | None = None) -> tuple[tuple[slice, ...], Touch]:
        """The part of the box that lies inside the tensor, and its elements."""
        if 0 in self.lengths:
            raise OutOfBoundsError(
                f"{self.op.origin}: {threads.who(copy.row)} starts a bulk copy on {self.memory.name}, which is empty; "
                "TMA has no map of such an array, and a GPU would fault. Skip the copy when a length is 0."
            )
        if copy.start[-1] * self.itemsize % 16:
            raise OutOfBoundsError(
                f"{self.op.origin}: {threads.who(copy.row)} starts a bulk copy at element {copy.start[-1]} of a row of "
                f"{self.memory.name}, a misaligned address; start on a multiple of 16 bytes."
            )
        inside = tuple(map(_part_inside, copy.start, self.box, self.lengths))
        if inside not in self._offsets:
            by_axis = np.ix_(*(np.arange(*limits) * stride for limits, stride in zip(inside, self.strides)))
            self._offsets[inside] = np.ravel(sum(by_axis))
        base = self.op.map.start + sum(at * stride for at, stride in zip(copy.start, self.strides))
        touch = self._touch(threads, copy, base, self._offsets[inside], signals)
        return tuple(slice(*limits) for limits in inside), touch

    def read(self, threads: Threads, copy: Copy, signals: Phase) -> np.ndarray:
        """What lies outside the tensor reads as zero."""
        box = np.zeros(self.box, self.memory.flat.dtype)
        inside, elements = self._elements(threads, copy, signals)
        box[inside] = elements
        return box

    def write(self, threads: Threads, copy: Copy, pieces: np.ndarray) -> None:
        """What lies outside the tensor is dropped."""
        inside, elements = self._elements(threads, copy, None)
        values = pieces.view(elements.dtype).reshape(self.box)[inside]
        if self._adds:
            sums = elements.view(np.float32)
            sums += values.view(np.float32)
        else:
            elements[...] = values

    def _touch(self, threads: Threads, copy: Copy, base: int, offsets: np.ndarray, signals: Phase | None) -> Touch:
        owners = np.broadcast_to(threads.first_thread + copy.row, offsets.shape)
        if self._adds:
            return Touch("updates", self.op.origin, threads.block, base, offsets, owners, BULK_ADD)
        kind: Kind = "reads" if self._is_load else "writes"
        return Touch(kind, self.op.origin, threads.block, base, offsets, owners, "bulk", signals=signals)

    def _elements(self, threads: Threads, copy: Copy, signals: Phase | None) -> tuple[tuple[slice, ...], np.ndarray]:
        """As `clip`, but it checks the access, and gives the elements as a view of the tensor."""
        memory = self.memory
        inside, touch = self.clip(threads, copy, signals)
        shape = [part.stop - part.start for part in inside]
        if not touch.offsets.size:
            return inside, np.empty(shape, memory.flat.dtype)
        lowest = memory.zero + touch.base + int(touch.offsets[0])
        if memory.needs_check(lowest, span=int(touch.offsets[-1] - touch.offsets[0]) + 1):
            memory.check(touch)
        self._tally.count(touch.offsets.size * self.itemsize)
        byte_strides = [stride * self.itemsize for stride in self.strides]
        return inside, np.lib.stride_tricks.as_strided(memory.flat[lowest:], shape, byte_strides)


def _part_inside(start: int, size: int, length: int) -> tuple[int, int]:
    """Along one axis, the range of a box's own coordinates that fall inside the tensor."""
    first = max(0, -start)
    return first, max(first, min(size, length - start))


class Im2colPort(BoxPort):
    """Walks the pixels as the hardware does, from the map's corners and steps."""

    def read(self, threads: Threads, copy: Copy, signals: Phase) -> np.ndarray:
        places = self._pixels(threads, copy)
        is_inside = ((places >= 0) & (places < self.lengths[:-1])).all(1)
        first_channel = copy.start[-1]
        channels = np.arange(first_channel, min(first_channel + self.box[1], self.lengths[-1]))
        offsets = self.op.map.start + (places[is_inside] @ self.strides[:-1])[:, None] + channels
        self.memory.check(self._touch(threads, copy, 0, offsets.ravel(), signals))
        box = np.zeros(self.box, self.memory.flat.dtype)
        box[is_inside, : len(channels)] = self.memory.flat[self.memory.zero + offsets]
        self._tally.count(offsets.size * self.itemsize)
        return box

    def _pixels(self, threads: Threads, copy: Copy) -> np.ndarray:
        """A row for each of the box's pixels: its image, and then its place in that image."""
        sweeps = self.op.map.sweeps[::-1]
        taps = copy.start[: len(sweeps)]
        image, *corner, channel = copy.start[len(sweeps) :]
        # The pixels of all images are numbered in one row-major sequence, and the box takes a run of it.
        counts = [(n - 1 + sweep.upper - sweep.lower) // sweep.step + 1 for n, sweep in zip(self.lengths[1:], sweeps)]
        first = image
        for at, count, sweep, tap in zip(corner, counts, sweeps, taps):
            position, remainder = divmod(at - sweep.lower, sweep.step)
            if remainder or not 0 <= position < count or tap < 0 or channel * self.itemsize % 16:
                raise OutOfBoundsError(
                    f"{self.op.origin}: {threads.who(copy.row)} starts im2col off its grid, at {copy.start}."
                )
            first = first * count + position
        images, in_image = np.divmod(first + np.arange(self.box[0]), math.prod(counts))
        positions = np.unravel_index(in_image, counts)
        places = [position * sweep.step + sweep.lower + tap for position, sweep, tap in zip(positions, sweeps, taps)]
        return np.stack([images, *places], 1)
