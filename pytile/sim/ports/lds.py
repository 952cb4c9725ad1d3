"""Accesses by threads to LDS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytile.core.errors import OutOfBoundsError, RaceError, SimulationError
from pytile.core.index import Evaluated, Index
from pytile.core.origin import Origin
from pytile.ir.values import Access, LdsBuffer
from pytile.sim.bounds import BoundsCheck
from pytile.sim.decisions import check_warp_destination
from pytile.sim.footprint import Engine, Footprint, element_name
from pytile.sim.lds import Record
from pytile.sim.machine import Machine
from pytile.sim.pattern import Pattern, Places
from pytile.sim.ports.vectors import Combine, gather, scatter, take_turns
from pytile.sim.tables import Patterns
from pytile.sim.threads import Threads
from pytile.sim.touch import Kind


class _LdsPattern(NamedTuple):
    pattern: Pattern
    footprint: Footprint | None  # None if nothing is touched
    grain: int  # the bytes of a piece
    pieces: np.ndarray  # for each thread, the numbers of the pieces of LDS that fill its register
    used: np.ndarray | None  # marks those that are touched; None if all are


def _deal_matrices(rows: np.ndarray, access: Access) -> tuple[np.ndarray, int]:
    """ldmatrix and stmatrix: lane 8 j + r names row r of matrix j. Returns each lane's addresses, and their grain."""
    matrices = access.vector_bytes // 4
    named = rows.reshape(-1, 32, access.count)[:, : 8 * matrices].reshape(-1, matrices, 8, access.count)
    named = named.transpose(0, 2, 3, 1)  # [warp, row, instruction, matrix]
    group, word = np.divmod(np.arange(32), 4)
    if access.form == "matrix":
        return (named[:, group] + 4 * word[:, None, None]).reshape(len(rows), -1), 4
    halves = [named[:, 2 * word + half] + 2 * group[:, None, None] for half in (0, 1)]
    return np.stack(halves, -1).reshape(len(rows), -1), 2


def _deal_columns(pieces: np.ndarray, access: Access) -> tuple[np.ndarray, int]:
    """gfx950's transposed reads: each 16 lanes name a box row after row, and lane c gets its column c."""
    itemsize = access.memory.dtype.itemsize
    elements = pieces.reshape(-1, 16, access.count, 1) + itemsize * np.arange(access.width)
    boxes = elements.transpose(0, 2, 1, 3).reshape(-1, access.count, access.width, 16)  # [.., read, row, column]
    return boxes.transpose(0, 3, 1, 2).reshape(len(pieces), -1), itemsize


class LdsPort:
    def __init__(
        self,
        origin: Origin,
        access: Access,
        machine: Machine,
        kind: Kind,
        engine: Engine = "",
        warp_offset: Index | None = None,
        atomic: str = "",
    ) -> None:
        """`warp_offset` is what a copy's instruction is given, if that is not the access's own offset."""
        assert isinstance(access.memory, LdsBuffer)
        self._origin = origin
        self._access = access
        self._buffer = access.memory
        self._kind = kind
        self._writes = kind != "reads"
        self._engine = engine
        self._atomic = atomic
        self._agents = machine.agents
        self._lands_in_lane_order = engine == "copy" and machine.target.has("warp_copy")
        indices = [access.offset, access.mask]
        if self._lands_in_lane_order:
            indices.append(access.offset if warp_offset is None else warp_offset)
        self._patterns = Patterns(indices, self._build)
        self._tally = machine.observer.new_tally(origin, access, self._writes)
        self._check_bounds = access.bounds and BoundsCheck(access.bounds, self._buffer, kind, origin, machine.observer)

    def load(self, threads: Threads) -> np.ndarray:
        found, memory, _ = self._touch(threads)
        return gather(memory, found.pieces, found.used).view(self._buffer.dtype)

    def store(self, threads: Threads, values: np.ndarray) -> Record | None:
        """Returns the record of the access, if it touched anything."""
        found, memory, record = self._touch(threads)
        scatter(memory, found.pieces, found.used, values)
        return record

    def update(self, threads: Threads, values: np.ndarray, combine: Combine) -> np.ndarray:
        """Returns the old values."""
        found, memory, _ = self._touch(threads)
        return take_turns(memory.view(values.dtype), found.pieces, found.pattern.used, values, combine)

    def places(self, threads: Threads) -> Places:
        pattern = self._patterns(threads).pattern
        return Places((threads.block, self._buffer), pattern.offsets, pattern.used)

    def element_places(self, threads: Threads) -> tuple[np.ndarray, np.ndarray]:
        """For each thread and slot: the element's byte address, and whether it is touched."""
        found = self._patterns(threads)
        within = np.arange(0, found.grain, self._buffer.dtype.itemsize)
        places = (found.pieces[..., None] * found.grain + within).reshape(threads.size, -1)
        used = np.ones(places.shape, bool) if found.used is None else found.used.repeat(len(within), 1)
        return places, used

    def _touch(self, threads: Threads) -> tuple[_LdsPattern, np.ndarray, Record | None]:
        """Checks and records the access. The array is all of LDS, as pieces."""
        found = self._patterns(threads)
        if self._check_bounds:
            self._check_bounds(threads, found.pattern.used)
        lds = threads.shared.lds
        record = lds.access(found.footprint, self._origin, threads.block) if found.footprint else None
        if self._tally:
            self._tally.count(found.pattern, 0)
        return found, lds.bytes.view(f"V{found.grain}"), record

    def _build(self, threads: Threads, tables: Sequence[Evaluated]) -> _LdsPattern:
        offsets, mask = tables[:2]
        pattern = Pattern(threads, self._access, offsets, mask)
        addresses = self._buffer.start + pattern.offsets * self._buffer.dtype.itemsize
        self._require_inside_and_aligned(threads, addresses, pattern.used)
        if self._lands_in_lane_order:
            self._require_lane_order(threads, pattern)
            check_warp_destination(self._origin, threads, pattern, given=tables[2])
        if self._access.form == "vector":
            grain = self._access.vector_bytes
            used = pattern.used
        else:
            deal = _deal_matrices if self._access.is_of_matrices else _deal_columns
            addresses, grain = deal(addresses, self._access)
            used = np.broadcast_to(pattern.used[:, :1], addresses.shape)
        footprint = self._footprint(threads, addresses, used, grain) if used.any() else None
        pieces = np.where(used, addresses // grain, 0)
        return _LdsPattern(pattern, footprint, grain, pieces, None if used.all() else used)

    def _footprint(self, threads: Threads, addresses: np.ndarray, used: np.ndarray, grain: int) -> Footprint:
        owners = np.nonzero(used)[0] + threads.first_thread
        footprint = Footprint(
            self._buffer, addresses[used], owners, grain, self._agents, self._writes, self._engine, self._atomic
        )
        if footprint.stores and len(footprint.shared):
            address = int(footprint.shared[0])
            first, *_, last = owners[footprint.addresses == address].tolist()
            raise RaceError(
                f"{self._origin}: {threads.block.who(first)} and {threads.block.thread_name(last)} both write "
                f"{element_name(self._buffer, address)} in this one store; check the descriptor."
            )
        return footprint

    def _require_inside_and_aligned(self, threads: Threads, addresses: np.ndarray, used: np.ndarray) -> None:
        buffer = self._buffer
        nbytes = 16 if self._access.is_of_matrices else self._access.vector_bytes  # at each address
        outside = (addresses < buffer.start) | (addresses + nbytes > buffer.start + buffer.nbytes)
        bad = used & (outside | (addresses % nbytes != 0))
        if bad.any():
            at = np.unravel_index(bad.argmax(), bad.shape)
            fault = f"outside its {buffer.nbytes} bytes" if outside[at] else f"not a multiple of {nbytes}"
            raise OutOfBoundsError(
                f"{self._origin}: {threads.who(int(at[0]))} {self._kind} byte {addresses[at] - buffer.start} of "
                f"{buffer.name} (shape {buffer.shape}), which is {fault}; LDS windows are not masked, so check the "
                "window's origin and lengths."
            )

    def _require_lane_order(self, threads: Threads, pattern: Pattern) -> None:
        """AMD's copies take one LDS address for each wave, and put lane l's vector l places after it."""
        lanes = threads.block.lanes
        by_warp = (threads.warps, lanes, -1)
        used = pattern.used.reshape(by_warp)
        starts = pattern.offsets.reshape(by_warp) - pattern.width * np.arange(lanes)[:, None]
        first_start = np.take_along_axis(starts, used.argmax(1, keepdims=True), 1)
        astray = (used & (starts != first_start)).any(2)
        if astray.any():
            raise SimulationError(
                f"{self._origin}: {threads.who(int(astray.argmax()))} copies to a place of its own in LDS, but AMD "
                "puts a wave's vectors side by side; give all its lanes one window, or copy with load_tile and "
                "store_tile."
            )
