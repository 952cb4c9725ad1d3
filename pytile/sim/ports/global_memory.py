"""Accesses by threads to global memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytile.core.errors import OutOfBoundsError
from pytile.core.evaluation import evaluator
from pytile.core.index import Evaluated
from pytile.core.origin import Origin
from pytile.ir.values import Access, Tensor
from pytile.sim.bounds import BoundsCheck
from pytile.sim.decisions import BufferCheck, check_use_of_scalar_offset
from pytile.sim.machine import Machine
from pytile.sim.memory import GlobalMemory
from pytile.sim.pattern import Pattern, Places
from pytile.sim.ports.vectors import Combine, gather, scatter, take_turns
from pytile.sim.tables import Patterns, split
from pytile.sim.threads import Threads
from pytile.sim.touch import Kind, Touch


class Location(NamedTuple):
    """Where one execution of an access points."""

    memory: GlobalMemory
    base: int  # elements; the pattern's offsets count from it
    pattern: Pattern

    def element_places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each thread and slot: the element's offset, and whether it is touched."""
        pattern = self.pattern
        places = self.base + pattern.offsets[..., None] + np.arange(pattern.width)
        return places.reshape(len(places), -1), pattern.used.repeat(pattern.width, 1)


class Locator:
    """Works out an access's addresses, and neither checks nor touches them."""

    def __init__(self, access: Access, machine: Machine) -> None:
        assert isinstance(access.memory, Tensor)
        self._access = access
        self._tensor = access.memory
        self._memories = machine.memories
        shared, rest = split(access.offset)
        self._base = evaluator(shared)
        self._patterns = Patterns([rest, access.mask], self._build)

    def _build(self, threads: Threads, tables: Sequence[Evaluated]) -> Pattern:
        offsets, mask = tables
        return Pattern(threads, self._access, offsets, mask)

    def __call__(self, threads: Threads) -> Location:
        memory = threads.chosen[self._tensor] if self._tensor.among else self._memories[self._tensor]
        pattern = self._patterns(threads)
        base = self._base(threads.values)
        if isinstance(base, np.ndarray):  # it was read from memory, say, and differs between threads after all
            return Location(memory, 0, Pattern(threads, self._access, pattern.offsets + base, pattern.used))
        return Location(memory, base, pattern)


def _deal_columns(named: np.ndarray, access: Access) -> np.ndarray:
    """RDNA4's transposed loads: each 16 lanes name the halves of 8 rows, and lane c gets column c."""
    threads, slots = named.shape
    # With 16 bits, the first 8 lanes have the left halves. With 8 bits, the first 4 of every 8.
    rows_together = 8 if access.memory.dtype.itemsize == 2 else 4
    halves = named.reshape(threads // 16, 8 // rows_together, 2, rows_together, slots // 8, 8)
    return halves.transpose(0, 2, 5, 4, 1, 3).reshape(threads, slots)  # [box, half, column, load, row]


def _receivers(pattern: Pattern, access: Access) -> np.ndarray:
    """For a transposed load, the thread that gets each of `element_offsets`."""
    used = pattern.used.repeat(pattern.width, 1)
    dealt = _deal_columns(np.arange(used.size).reshape(used.shape), access)
    return pattern.first_thread + np.argsort(dealt, axis=None)[used.ravel()] // used.shape[1]


class GlobalPort:
    def __init__(self, origin: Origin, access: Access, machine: Machine, kind: Kind, means: str = "") -> None:
        assert isinstance(access.memory, Tensor)
        self._origin = origin
        self._access = access
        self._kind = kind
        self._means = means
        self.locate = Locator(access, machine)
        self._check_bounds = access.bounds and BoundsCheck(access.bounds, access.memory, kind, origin, machine.observer)
        # An epilogue's input that repeats can be the result only where that has a length of 1. The tile's padding then
        # reads it too, unmasked and to no effect.
        self._needs_order = access.memory.role != "input" or access.may_be_output or not access.stores_apart
        writes = kind != "reads"
        check_use_of_scalar_offset(origin, access, writes)
        self._check_buffer = BufferCheck(origin, access) if access.buffered else None
        self._tally = machine.observer.new_tally(origin, access, writes)

    def load(self, threads: Threads, finished_at: np.ndarray | None = None) -> np.ndarray:
        pattern, vectors = self._touch(threads, finished_at)
        named = gather(vectors, pattern.vectors, pattern.used_unless_all).view(self._access.memory.dtype)
        return named if self._access.form == "vector" else _deal_columns(named, self._access)

    def store(self, threads: Threads, values: np.ndarray) -> None:
        pattern, vectors = self._touch(threads)
        scatter(vectors, pattern.vectors, pattern.used_unless_all, values)

    def update(self, threads: Threads, values: np.ndarray, combine: Combine) -> np.ndarray:
        """Returns the old values."""
        pattern, vectors = self._touch(threads)
        width = pattern.width  # each element of a pair is an update of its own
        where = (width * pattern.vectors[..., None] + np.arange(width)).reshape(values.shape)
        return take_turns(vectors.view(values.dtype), where, pattern.used.repeat(width, 1), values, combine)

    def places(self, threads: Threads) -> Places:
        memory, base, pattern = self.locate(threads)
        return Places(memory, base + pattern.offsets, pattern.used)

    def _touch(self, threads: Threads, finished_at: np.ndarray | None = None) -> tuple[Pattern, np.ndarray]:
        """Checks the access, and returns the aligned vectors from the pattern's lowest on."""
        location = self.locate(threads)
        memory, base, pattern = location
        vectors, first_aligned = memory.vectors(pattern.width)
        if pattern.is_empty:
            return pattern, np.zeros(1, vectors.dtype)
        if self._check_bounds:
            is_dealt = self._access.form != "vector"
            used = _deal_columns(pattern.used.repeat(pattern.width, 1), self._access) if is_dealt else pattern.used
            self._check_bounds(threads, used)
        lowest = memory.zero + base + pattern.lowest
        if memory.needs_check(lowest, pattern.span):
            offsets = pattern.element_offsets
            owners = pattern.element_threads if self._access.form == "vector" else _receivers(pattern, self._access)
            touch = Touch(self._kind, self._origin, threads.block, base, offsets, owners, self._means, finished_at)
            memory.check(touch, self._needs_order)
        first_vector, remainder = divmod(lowest - first_aligned, pattern.width)
        if remainder or not pattern.is_aligned_with_lowest:
            raise self._misaligned(threads, location, first_aligned)
        if self._check_buffer:
            self._check_buffer(threads, base + pattern.lowest, pattern.span)
        if self._tally:
            # A GPU's allocations start on a sector, and the host's may not.
            self._tally.count(pattern, memory.address % 16 + lowest * memory.array.itemsize)
        return pattern, vectors[first_vector:]

    def _misaligned(self, threads: Threads, location: Location, first_aligned: int) -> OutOfBoundsError:
        memory, base, pattern = location
        bad = pattern.used & ((memory.zero + base + pattern.offsets - first_aligned) % pattern.width != 0)
        row, vector = np.argwhere(bad)[0].tolist()
        return OutOfBoundsError(
            f"{self._origin}: {threads.who(row)} {self._kind} {self._access.vector_bytes} bytes at "
            f"{memory.element_name(base + int(pattern.offsets[row, vector]))}, a misaligned address; an index is not "
            "the multiple that it was promised to be."
        )
