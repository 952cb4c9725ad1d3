"""Of the threads that hold an element, only the first stores it. So the others must not have meant anything else."""

from collections.abc import Callable

import numpy as np

from pytile.core.errors import SimulationError
from pytile.ir import ops
from pytile.layout.distribution import TileDistribution, holder_of
from pytile.sim.ports.global_memory import GlobalPort
from pytile.sim.ports.lds import LdsPort
from pytile.sim.threads import Threads


def _first_copies(holders: TileDistribution) -> np.ndarray:
    """For each thread, the row of the first that holds the same elements."""
    warps, lanes = np.indices((holders.warps, holders.lanes))
    warp, lane, _ = holder_of(holders, holders.coordinates(warps, lanes, 0))
    return np.broadcast_to(warp * holders.lanes + lane, warps.shape).ravel()


def check_of_copies(op: ops.Store, port: LdsPort | GlobalPort) -> Callable[[Threads, np.ndarray], None]:
    """The check takes the threads and their values. In a plain store, only the first copy's value counts."""
    if op.holders is None:
        return lambda threads, values: None
    first = _first_copies(op.holders)

    def refuse(threads: Threads, astray: np.ndarray, fault: str) -> None:
        if astray.any():
            row = int(astray.argmax())
            raise SimulationError(
                f"{op.origin}: {threads.who(row)} holds a copy of an element of {threads.who(int(first[row]))}, "
                f"{fault}. They make one store or update between them, and the first makes it. For one in each "
                "thread, use lang.scatter or lang.fetch_update on a tile with an element for each; a coordinate of -1 "
                "leaves one out."
            )

    def check(threads: Threads, values: np.ndarray) -> None:
        active, offsets = threads.active.mask, port.places(threads).offsets
        refuse(threads, active & ~active[first], "which does not reach this line")
        differs = (offsets != offsets[first]).any(1)
        if op.combine != "set":
            bits = np.ascontiguousarray(values).view(f"u{values.itemsize}")
            differs |= (bits != bits[first]).any(1)
        refuse(threads, active & differs, "and gives it another value or place")

    return check
