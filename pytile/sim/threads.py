"""The threads of a team run in lockstep, as rows of NumPy arrays. A branch narrows which rows are active."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from pytile.core.errors import RaceError, UninitializedError
from pytile.core.index import Evaluated, Var
from pytile.core.origin import Origin
from pytile.ir.values import Register, Tensor, lane_variable, warp_variable
from pytile.sim.active import Active, all_active
from pytile.sim.cluster import Cluster
from pytile.sim.mbarrier import Caller
from pytile.sim.memory import GlobalMemory
from pytile.sim.queues import Operation

# An index is an int while every thread agrees. Otherwise it is a table of [thread, slot], either of which may be 1.
Values: TypeAlias = Mapping[Var, Evaluated]


def value_in_row(value: Evaluated, row: int) -> int:
    """What one thread has."""
    return int(value[row, 0]) if isinstance(value, np.ndarray) else value


class Threads:
    """One team of one role, in the block that has this `rank` in its cluster."""

    def __init__(self, cluster: Cluster, rank: int, name: str, first_warp: int, warps: int, values: Values) -> None:
        self.cluster = cluster
        self.shared = cluster.shared[rank]
        self.block = self.shared.block
        self.name = name
        lanes = self.block.lanes
        self.first_warp = first_warp
        self.first_thread = first_warp * lanes  # in the block
        self.warps = warps
        self.size = warps * lanes
        self.active = all_active(first_warp, warps, lanes)

        warp, lane = np.divmod(np.arange(self.size)[:, None], lanes)
        self.values: dict[Var, Evaluated] = {**values, lane_variable(lanes): lane, warp_variable(warps): warp}
        self.declared_under: dict[Var, Active] = {}
        self.exited_at: dict[int, Origin] = {}  # by row, for the threads that have left the kernel
        self.chosen: dict[Tensor, GlobalMemory] = {}  # the memory that each stands for

        # Arrays of [thread, slot]. None is ever changed in place, so copies and snapshots can share them.
        self.registers: dict[Register, np.ndarray] = {}
        self._partly_written: dict[Register, np.ndarray] = {}  # marks the threads that have written each
        self.in_flight: dict[Register, Operation] = {}  # registers that a wgmma owns
        self.fenced: set[Register] = set()  # untouched since the last wgmma fence

    @property
    def agents(self) -> np.ndarray:
        """Those of the active threads, numbered in the cluster."""
        return self.block.agents_of(self.active)

    def declare(self, register: Register) -> None:
        self.registers.pop(register, None)
        self._partly_written.pop(register, None)
        self.fenced.discard(register)

    def peek(self, register: Register, origin: Origin) -> np.ndarray:
        """Reads a register without counting as a use of it, which would concern wgmma."""
        if register not in self.registers:
            self._require_written(register, self.active.mask, origin)
        elif register in self._partly_written:
            self._require_written(register, self.active.mask & ~self._partly_written[register], origin)
        return self.registers[register]

    def _require_written(self, register: Register, unwritten: np.ndarray, origin: Origin) -> None:
        if unwritten.any():
            raise UninitializedError(
                f"{origin}: {self.who(int(unwritten.argmax()))} reads the tile {register.name!r}, which nothing has "
                "written in that thread; give it a value first, with make_tile(..., fill=) or assign."
            )

    def read(self, register: Register, origin: Origin) -> np.ndarray:
        self._use(register, origin)
        return self.peek(register, origin)

    def write(self, register: Register, values: np.ndarray, origin: Origin) -> None:
        self._use(register, origin)
        if self.active.everyone:
            self._partly_written.pop(register, None)
        elif register in self.registers:
            values = np.where(self.active.mask[:, None], values, self.registers[register])
            if register in self._partly_written:
                self._partly_written[register] = self._partly_written[register] | self.active.mask
        else:
            self._partly_written[register] = self.active.mask
        self.registers[register] = values

    def _use(self, register: Register, origin: Origin) -> None:
        if register in self.in_flight:
            self._take_back(register, origin)
        self.fenced.discard(register)

    def _take_back(self, register: Register, origin: Origin) -> None:
        """From the wgmma that owns it."""
        wgmma = self.in_flight.pop(register)
        if wgmma.unfinished.any():
            raise RaceError(
                f"{origin}: {self.who()} uses the tile {register.name!r} while the wgmma at {wgmma.origin} may still "
                "be working on it; call lang.wait_group('wgmma', 0, [tile]) first."
            )

    def who(self, row: int | None = None) -> str:
        """Names a thread of this team, by default its first active one."""
        return self.block.who(self.first_thread + (self.active.first_row if row is None else row))

    def as_caller(self, active: Active, origin: Origin) -> Caller:
        """Some of the active threads, as an mbarrier sees them."""
        return Caller(origin, self.block, self.block.agents_of(active), self.first_thread + self.active.first_row)

    def grouped_by(self, *values: Evaluated) -> list[tuple[list[int], Active]]:
        """Each combination of these indices that some active threads have, with those threads."""
        groups: list[tuple[list[int], Active]] = [([], self.active)]
        for value in values:
            groups = [([*key, own], part) for key, active in groups for own, part in _split_by(value, active)]
        return groups


def _split_by(value: Evaluated, active: Active) -> Iterator[tuple[int, Active]]:
    if not isinstance(value, np.ndarray):
        yield int(value), active
        return
    for distinct in sorted(set(value[active.mask, 0].tolist())):
        yield distinct, active.narrowed(value == distinct)
