"""Synchronisation. It is always explicit, and the simulator checks that it is enough."""

import contextlib
from collections.abc import Iterator, Sequence, Sized

import numpy as np

from pytile.core.checks import is_int
from pytile.core.index import Index
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import Mbarrier
from pytile.lang.control import lane_id, thread_id, when
from pytile.lang.lds import reserve
from pytile.lang.registers import register_of
from pytile.lang.tile import Tile
from pytile.lang.trace import emit, in_reference, kernel, require

_QUEUES = {"copy": "async_copy", "bulk": "tma", "wgmma": "wgmma"}


def block_sync_lds() -> None:
    """A barrier for the block, or inside a role for its team: accesses before it precede those after it."""
    emit(ops.Barrier, "role")


def warp_sync() -> None:
    """A barrier for the lanes of each warp."""
    emit(ops.Barrier, "warp")


def cluster_sync() -> None:
    """A barrier for every thread of the cluster, or of the block where there is no cluster."""
    if kernel().roles:
        refuse("cluster_sync needs every thread, so it cannot stand inside a role; move it before or after the roles.")
    emit(ops.Barrier, "cluster" if kernel().cluster > 1 else "role")


def fence_async_proxy() -> None:
    """Orders this thread's LDS accesses before bulk copies and wgmmas. It goes before the barrier or the arrival."""
    require("tma", "lang.fence_async_proxy")
    emit(ops.Fence, "proxy")


def _check_queue(queue: str) -> None:
    if queue not in _QUEUES:
        refuse(f"the queue {queue!r} does not exist; choose from {', '.join(map(repr, _QUEUES))}.")
    require(_QUEUES[queue], f"the queue {queue!r}")


def commit_group(queue: str) -> None:
    """Closes a group of asynchronous operations: "copy" (async_load_tile), "bulk" (bulk_store) or "wgmma"."""
    _check_queue(queue)
    emit(ops.Commit, queue)


def wait_group(queue: str, pending: int = 0, tiles: Sequence[Tile] = ()) -> None:
    """Waits for all but this thread's newest `pending` groups. `tiles` are accumulators that are read afterwards."""
    _check_queue(queue)
    if not is_int(pending) or pending < 0:
        refuse(f"wait_group takes a constant number of pending groups, 0 or more, not {pending}.")
    emit(ops.WaitGroups, queue, pending, tuple(register_of(tile) for tile in tiles))


def schedule_hint(name: str, *calls: Sequence[int]) -> None:
    """Advice that only AMD takes: "sched_barrier", "sched_group_barrier", "s_setprio", "s_barrier" or a wait.

    Each of `calls` lists one call's arguments, as in `schedule_hint("s_setprio", [1])`. An "s_barrier" keeps the
    block's waves in step, and orders no memory.
    "wait_for_lds" waits for the wave's LDS accesses, and "wait_for_loads" for all but so many of its newest loads. One
    such wait stands for the several that the compiler would place, and a kernel is as right without it.
    """
    arity = {"s_barrier": 0, "sched_barrier": 1, "sched_group_barrier": 3, "s_setprio": 1}
    arity |= {"wait_for_lds": 0, "wait_for_loads": 1}
    if not all(isinstance(call, Sized) for call in calls):
        refuse(f"schedule_hint got {name!r} with {calls}; put each call's arguments in a list, as in {list(calls)}.")
    if name not in arity or not all(len(call) == arity[name] and all(map(is_int, call)) for call in calls):
        refuse(f"schedule_hint got {name!r} with {calls}; the hints and their numbers of int arguments are {arity}.")
    if name == "wait_for_loads" and any(pending < 0 for (pending,) in calls):
        refuse(f"schedule_hint got {name!r} with {calls}; give the number of loads that may be in flight, 0 or more.")
    if not in_reference() and kernel().target.vendor == "amd":
        emit(ops.Hint, name, tuple(map(tuple, calls)))


class Mbarriers:
    """`count` of Hopper's LDS barriers. A phase completes after `arrivals` arrivals and all the bytes they expected.

    Make them before the roles, then call `fence_async_proxy` (if bulk copies signal them) and `cluster_sync`.
    """

    def __init__(self, name: str, count: int, arrivals: int) -> None:
        require("tma", "lang.Mbarriers")
        self._buffer = reserve(name, np.dtype("uint64"), 8 * count, 8, (count,), lambda index: index)
        with when(thread_id() == 0):
            emit(ops.InitBarriers, self._buffer, arrivals)

    def __getitem__(self, index: Index) -> Mbarrier:
        return Mbarrier(self._buffer, index)

    def arrive(self, index: Index, expect_bytes: int = 0, block: Index | None = None) -> None:
        """Every thread that runs this arrives, in its own block or in `block` of the cluster."""
        if expect_bytes and block is not None:
            refuse("an arrival in another block cannot expect bytes; let that block expect its own.")
        emit(ops.Arrive, self[index], expect_bytes, block)

    def wait(self, index: Index, phase: Index) -> None:
        """Waits for phase number `phase`, counted from 0, to complete. Phase -1 is complete from the start."""
        emit(ops.WaitPhase, self[index], phase % 2)


class Ring:
    """Hands stages of LDS from writers to readers and back. Use number `u` has stage `u % stages`.

    Writers call `acquire` and `commit`, readers `wait` and `release`. `writers` counts the threads that commit each
    use, and `readers` the warps of one block that release it; with `blocks` > 1, that many blocks write each stage.
    """

    def __init__(self, name: str, stages: int, writers: int, readers: int, blocks: int = 1) -> None:
        self.stages = stages
        self._blocks = blocks
        self._full = Mbarriers(f"{name}_full", stages, writers)
        self._empty = Mbarriers(f"{name}_empty", stages, readers * blocks)

    def acquire(self, use: Index) -> Index:
        """Waits until the stage is free, and returns its number."""
        self._empty.wait(use % self.stages, use // self.stages + 1)
        return use % self.stages

    def commit(self, use: Index, expect_bytes: int = 0) -> Mbarrier:
        """Marks the stage full once bulk copies have also brought `expect_bytes`; they signal the barrier returned."""
        self._full.arrive(use % self.stages, expect_bytes)
        return self._full[use % self.stages]

    def wait(self, use: Index) -> Index:
        """Waits until the stage is full, and returns its number."""
        self._full.wait(use % self.stages, use // self.stages)
        return use % self.stages

    def release(self, use: Index) -> None:
        """Gives the stage back, once for each warp. Put `warp_sync` between the warp's loads and this.

        Where bulk copies refill what ordinary loads have read, it passes the proxy fence that they need.
        """
        release_to(self, use, lane_id() if self._blocks > 1 else None)


def release_to(ring: Ring, use: Index, block: Index | None) -> None:
    """One lane for each of the ring's blocks arrives, in the block that it names."""
    emit(ops.Fence, "proxy", (ring._full[0].buffer, ring._empty[0].buffer))
    with when(lane_id() < ring._blocks):
        ring._empty.arrive(use % ring.stages, block=block)


def retire(ring: Ring) -> None:
    """Ends its mbarriers, so that their bytes may be initialised again, or reused. Put barriers before and after it."""
    with when(thread_id() == 0):
        for barriers in (ring._full, ring._empty):
            emit(ops.RetireBarriers, barriers[0].buffer)


class Turns:
    """Lets teams of `warps` warps take a section one after another, in the order of their rounds."""

    def __init__(self, name: str, teams: int, warps: int) -> None:
        self._teams = teams
        self._barriers = Mbarriers(name, teams, warps)

    @contextlib.contextmanager
    def take(self, round: Index) -> Iterator[None]:
        """Round r belongs to team `r % teams`, and starts when round r - 1 has left the section."""
        before = round + self._teams - 1
        self._barriers.wait(before % self._teams, before // self._teams + 1)
        yield
        warp_sync()  # lane 0 speaks for the others, so they must have passed their wait
        with when(lane_id() == 0):
            self._barriers.arrive(round % self._teams)
