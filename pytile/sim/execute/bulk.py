"""TMA. A copy is made when it is issued; the checks see to it that nothing can tell."""

import math
from typing import Any

import numpy as np

from pytile.core.errors import OutOfBoundsError, RaceError
from pytile.core.evaluation import evaluate, evaluator
from pytile.ir import ops
from pytile.layout.swizzle import swizzle_bytes
from pytile.sim.bounds import BoundsCheck
from pytile.sim.execute.sync import find_barrier
from pytile.sim.footprint import Footprint
from pytile.sim.machine import Action, Machine, executes
from pytile.sim.threads import Threads
from pytile.sim.touch import Touch


class BoxPort:
    """Decodes one op's tensor map."""

    def __init__(self, op: ops.BulkLoad | ops.BulkStore, machine: Machine) -> None:
        self.op, self.memory, self._agents = op, machine.memories[op.map.tensor], machine.agents
        self.kind = "reads" if isinstance(op, ops.BulkLoad) else "writes"
        # Outermost first, as NumPy has them.
        self.box = op.map.box[::-1]
        self.lengths, self.strides = (
            [int(evaluate(x, machine.values)) for x in axes[::-1]] for axes in (op.map.lengths, op.map.strides)
        )
        self.itemsize = op.buffer.dtype.itemsize
        self.nbytes = math.prod(self.box) * self.itemsize
        self._indices = [evaluator(x) for x in (op.address, *op.coordinates[::-1])]
        self._footprints: dict[tuple[int, int], Footprint] = {}
        self._offsets: dict[Any, np.ndarray] = {}
        self.tally = machine.observer.tally_bulk(op)
        verb = "writes" if isinstance(op, ops.BulkLoad) else "reads"
        self._check_bounds = op.bounds and BoundsCheck(op.bounds, op.buffer, verb, op.origin, machine)

    def issuers(self, threads: Threads, *more: Any) -> list[tuple[int, list[int]]]:
        """Each issuing thread with its LDS address and coordinates."""
        values = [index(threads.values) for index in (*self._indices, *more)]
        rows = np.flatnonzero(threads.active.mask).tolist()
        return [(row, [int(v[row, 0]) if isinstance(v, np.ndarray) else v for v in values]) for row in rows]

    def footprint(self, threads: Threads, row: int, offset: int) -> Footprint:
        op, thread = self.op, threads.first_warp * 32 + row
        if (thread, offset) not in self._footprints:
            address = op.buffer.start + offset
            if address % 128 or not 0 <= offset <= op.buffer.nbytes - self.nbytes:
                raise OutOfBoundsError(
                    f"{op.origin}: {threads.who(row)} copies {self.nbytes} bytes at byte {offset} of {op.buffer.name}; "
                    f"a box must start on a multiple of 128 bytes and lie inside the buffer's {op.buffer.nbytes}."
                )
            pieces = swizzle_bytes(np.arange(address, address + self.nbytes, 16), op.map.swizzle)
            owners = np.full(len(pieces), thread)
            self._footprints[thread, offset] = Footprint(
                op.buffer, pieces, owners, 16, self._agents, self.kind == "reads", "bulk"
            )
        if self._check_bounds:
            self._check_bounds(threads, threads.active.mask[:, None])
        return self._footprints[thread, offset]

    def clip(self, threads: Threads, row: int, start: list[int]) -> tuple[tuple[slice, ...], Touch]:
        """The part of the box that lies inside the tensor, and its elements."""
        if start[-1] * self.itemsize % 16:
            raise OutOfBoundsError(
                f"{self.op.origin}: {threads.who(row)} starts a bulk copy at element {start[-1]} of a row of "
                f"{self.memory.name}, a misaligned address; start on a multiple of 16 bytes."
            )
        inside = tuple(
            (max(0, -at), max(0, -at, min(size, n - at))) for at, size, n in zip(start, self.box, self.lengths)
        )
        if inside not in self._offsets:
            steps = np.ix_(*(np.arange(*limits) * stride for limits, stride in zip(inside, self.strides)))
            self._offsets[inside] = np.ravel(sum(steps))
        offsets, base = (
            self._offsets[inside],
            self.op.map.start + sum(at * stride for at, stride in zip(start, self.strides)),
        )
        owners = np.broadcast_to(threads.first_warp * 32 + row, offsets.shape)
        return tuple(slice(*limits) for limits in inside), Touch(
            self.kind, self.op.origin, threads.block, base, offsets, owners, "bulk"
        )

    def elements(
        self, threads: Threads, row: int, start: list[int], signals: tuple[int, int] | None = None
    ) -> tuple[tuple[slice, ...], np.ndarray]:
        inside, touch = self.clip(threads, row, start)
        memory, shape = self.memory, [part.stop - part.start for part in inside]
        if not touch.offsets.size:
            return inside, np.empty(shape, memory.flat.dtype)
        lowest, highest = (memory.zero + touch.base + int(touch.offsets[end]) for end in (0, -1))
        if memory.history or memory.has_gaps or lowest < 0 or highest >= memory.span:
            memory.check(touch._replace(signals=signals))
        self.tally(touch.offsets.size * self.itemsize)
        return inside, np.lib.stride_tricks.as_strided(
            memory.flat[lowest:], shape, [s * self.itemsize for s in self.strides]
        )

    def read(self, threads: Threads, row: int, start: list[int], signals: tuple[int, int]) -> np.ndarray:
        box = np.zeros(self.box, self.memory.flat.dtype)
        inside, elements = self.elements(threads, row, start, signals)
        box[inside] = elements
        return box


class Im2colPort(BoxPort):
    """Walks the pixels as the hardware does, from the map's corners and steps."""

    def read(self, threads: Threads, row: int, start: list[int], signals: tuple[int, int]) -> np.ndarray:
        sweeps, (pixels, channels), memory = self.op.map.sweeps[::-1], self.box, self.memory
        taps, (image, *corner, channel) = start[: len(sweeps)], start[len(sweeps) :]
        counts = [(n - 1 + upper - lower) // step + 1 for n, (lower, upper, step) in zip(self.lengths[1:], sweeps)]
        number = image
        for at, count, (lower, _, step), tap in zip(corner, counts, sweeps, taps):
            if (at - lower) % step or not 0 <= at - lower < count * step or tap < 0 or channel * self.itemsize % 16:
                raise OutOfBoundsError(f"{self.op.origin}: {threads.who(row)} starts im2col off its grid, at {start}.")
            number = number * count + (at - lower) // step
        images, within = np.divmod(number + np.arange(pixels), math.prod(counts))
        steps = zip(np.unravel_index(within, counts), sweeps, taps)
        places = np.stack([images, *(at * step + lower + tap for at, (lower, _, step), tap in steps)], 1)
        rows = ((places >= 0) & (places < self.lengths[:-1])).all(1)
        columns = np.arange(channel, min(channel + channels, self.lengths[-1]))
        offsets = self.op.map.start + (places[rows] @ self.strides[:-1])[:, None] + columns
        owners = np.broadcast_to(threads.first_warp * 32 + row, offsets.size)
        memory.check(Touch("reads", self.op.origin, threads.block, 0, offsets.ravel(), owners, "bulk", signals=signals))
        box = np.zeros(self.box, memory.flat.dtype)
        box[rows, : len(columns)] = memory.flat[memory.zero + offsets]
        self.tally(offsets.size * self.itemsize)
        return box


@executes(ops.BulkLoad)
def _bulk_load(op: ops.BulkLoad, machine: Machine) -> Action:
    port, barrier_index = (Im2colPort if op.map.sweeps else BoxPort)(op, machine), evaluator(op.barrier.index)

    def run(threads: Threads) -> None:
        if threads.active.count > threads.active.warps:
            raise RaceError(
                f"{op.origin}: {threads.active.count} threads each issue this bulk copy; put it under "
                "`with lang.when(lang.lane_id() == 0):`."
            )
        for row, (offset, *start, index) in port.issuers(threads, barrier_index):
            footprint = port.footprint(threads, row, offset)
            own = find_barrier(threads, threads.block, op.barrier.buffer, index, op.origin)
            box = port.read(threads, row, start, signals=(own.column, own.completed + 1))
            issuer = (
                threads.active if threads.active.count == 1 else threads.active.narrowed(np.arange(threads.size) == row)
            )
            for block in threads.block.cluster.blocks[: op.multicast] if op.multicast > 1 else [threads.block]:
                barrier = find_barrier(threads, block, op.barrier.buffer, index, op.origin)
                record = block.lds.access(footprint, op.origin, threads.block)
                record.column, record.phase = barrier.column, barrier.completed + 1
                block.lds.bytes.view("V16")[footprint.addresses // 16] = box.reshape(-1).view("V16")
                barrier.signal(threads, issuer, op.origin, 0, -port.nbytes)

    return run


@executes(ops.BulkStore)
def _bulk_store(op: ops.BulkStore, machine: Machine) -> Action:
    port = BoxPort(op, machine)

    def run(threads: Threads) -> None:
        block, times = threads.block, []
        for row, (offset, *start) in port.issuers(threads):
            footprint = port.footprint(threads, row, offset)
            times.append(block.lds.access(footprint, op.origin, block).times)
            box = block.lds.bytes.view("V16").take(footprint.addresses // 16).view(port.memory.flat.dtype)
            inside, elements = port.elements(threads, row, start)
            elements[...] = box.reshape(port.box)[inside]
        block.queues["bulk"].issue(threads.agents, op.origin, times)

    return run
