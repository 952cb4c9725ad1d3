"""The threads of a role run in lockstep, as rows of NumPy arrays. A branch narrows which rows are active."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pytile.core.errors import UninitializedError
from pytile.core.index import Var
from pytile.core.origin import Origin
from pytile.ir.values import Register, Tensor, lane_variable, warp_variable

if TYPE_CHECKING:
    from pytile.sim.machine import Block


class Active:
    """A set of a role's threads. Equal sets are one object, so they key caches cheaply."""

    def __init__(self, first_warp: int, lanes: int, mask: np.ndarray) -> None:
        self.first_warp, self.lanes, self.mask = first_warp, lanes, mask
        self.count = int(mask.sum())
        self.everyone = self.count == len(mask)
        by_warp = mask.reshape(-1, lanes)
        self.whole_warps = bool((by_warp.any(1) == by_warp.all(1)).all())
        self.warps = int(by_warp.any(1).sum())

    def narrowed(self, condition: Any) -> "Active":
        mask = self.mask & (np.reshape(condition, -1) != 0)
        return _active(self.first_warp, self.lanes, mask.tobytes())


@functools.lru_cache(maxsize=1024)
def _active(first_warp: int, lanes: int, mask: bytes) -> Active:
    return Active(first_warp, lanes, np.frombuffer(mask, bool))


class Threads:
    """One team of one role, in one block."""

    def __init__(self, block: "Block", name: str, first_warp: int, warps: int, values: dict[Var, Any]) -> None:
        lanes = block.lanes
        self.block, self.name, self.first_warp, self.warps, self.size = block, name, first_warp, warps, warps * lanes
        warp, lane = np.divmod(np.arange(self.size)[:, None], lanes)
        # An index is an int while every thread agrees, and otherwise a column.
        self.values = values | {lane_variable(lanes): lane, warp_variable(warps): warp}
        self.chosen: dict[Tensor, Any] = {}  # the memory that each stands for
        self.declared_under: dict[Var, Active] = {}
        self.active = _active(first_warp, lanes, b"\1" * self.size)
        # Arrays of [thread, slot]. None is ever changed in place, so copies and snapshots can share them.
        self.registers: dict[Register, np.ndarray] = {}
        self._partly_written: dict[Register, np.ndarray] = {}
        self.in_flight: dict[Register, Any] = {}  # registers that a wgmma owns
        self.fenced: set[Any] = set()  # untouched since the last wgmma fence

    @property
    def agents(self) -> np.ndarray:
        """Those of the active threads, numbered in the cluster."""
        return self.block.agents_of(self.active)

    def declare(self, register: Register) -> None:
        self.registers.pop(register, None)
        self._partly_written.pop(register, None)
        self.fenced.discard(register)

    def peek(self, register: Register, origin: Origin) -> np.ndarray:
        missing = self.active.mask if register not in self.registers else None
        if missing is None and register in self._partly_written:
            missing = self.active.mask & ~self._partly_written[register]
        if missing is not None and missing.any():
            raise UninitializedError(
                f"{origin}: {self.who(int(missing.argmax()))} reads the tile {register.name!r}, which nothing has "
                "written in that thread; give it a value first, with make_tile(..., fill=) or assign."
            )
        return self.registers[register]

    def read(self, register: Register, origin: Origin) -> np.ndarray:
        self._touch(register, origin)
        return self.peek(register, origin)

    def write(self, register: Register, values: np.ndarray, origin: Origin) -> None:
        self._touch(register, origin)
        if self.active.everyone:
            self._partly_written.pop(register, None)
        elif register in self.registers:
            values = np.where(self.active.mask[:, None], values, self.registers[register])
            if register in self._partly_written:
                self._partly_written[register] = self._partly_written[register] | self.active.mask
        else:
            self._partly_written[register] = self.active.mask
        self.registers[register] = values

    def _touch(self, register: Register, origin: Origin) -> None:
        if self.in_flight and register in self.in_flight:
            self.in_flight[register].check_finished(self, register, origin)
        self.fenced.discard(register)

    def who(self, thread: int | None = None) -> str:
        """Names a thread of this team, by default its first active one."""
        number = int(self.active.mask.argmax()) if thread is None else thread
        return self.block.who(self.first_warp * self.block.lanes + number)

    def each_active(self, value: Any) -> Iterator[tuple[int, Active]]:
        """The distinct values of an index, each with the threads that have it."""
        if not isinstance(value, np.ndarray):
            yield int(value), self.active
            return
        for distinct in sorted(set(value[self.active.mask, 0].tolist())):
            yield distinct, self.active.narrowed(value == distinct)
