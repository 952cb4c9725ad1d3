"""Which tiles are live at once, and so what fills a thread's registers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import Register
from pytile.ir.walk import mentioned, walk
from pytile.runtime.toolchains import Resources
from pytile.targets import Target

SPILL_ADVICE = "Use smaller tiles or more warps, or finish with one tile before making the next."
_MOST_NAMED = 3
_SLIGHT_SPILL = 128  # bytes of a thread


class LiveTile(NamedTuple):
    origin: Origin
    registers: int  # of a thread


class Peak(NamedTuple):
    """The tiles that are live where most registers are, the largest first."""

    tiles: Sequence[LiveTile]
    live_at: Mapping[ops.Op, int]  # the registers that are live at each op

    @property
    def registers(self) -> int:
        return sum(tile.registers for tile in self.tiles)

    def spelt(self) -> str:
        named = self.tiles[:_MOST_NAMED]
        return ", ".join(f"one made at {tile.origin} ({tile.registers} registers)" for tile in named) or "none"


def _words(register: Register) -> int:
    return -(-register.slots * register.dtype.itemsize // 4)


def _tiles_used(op: ops.Op) -> Iterator[Register]:
    if not isinstance(op, ops.Declare | ops.Probe | ops.Debug):
        temporaries = op.temporaries if isinstance(op, ops.Compute) else ()
        yield from (value for value in mentioned(op) if isinstance(value, Register) and value not in temporaries)


def _lifetimes(in_order: Sequence[ops.Op]) -> dict[Register, tuple[int, int]]:
    """Each tile's first and last op. A tile that a loop takes from outside lives until the loop ends."""
    spans: dict[Register, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    for at, op in enumerate(in_order):
        loops = [(start, end) for start, end in loops if end > at]
        if isinstance(op, ops.For):
            loops.append((at, at + 1 + sum(1 for _ in walk(op.body))))
        for register in _tiles_used(op):
            first, last = spans.get(register, (at, at))
            spans[register] = first, max(at, last, *(end for start, end in loops if start > first))
    return spans


def peak_of(launch: Launch) -> Peak:
    in_order = list(walk(launch.body))
    spans = _lifetimes(in_order)
    if not spans:
        return Peak((), {})
    # An op's results can take the registers of the operands that end there.
    changes = [0] * (len(in_order) + 1)
    for register, (first, last) in spans.items():
        changes[first] += _words(register)
        changes[last] -= _words(register)
    live = list(itertools.accumulate(changes[:-1]))
    peak = max(range(len(live)), key=lambda at: (live[at], at))  # of equals the last: a loop follows what prepares it
    declared = {op.register: op.origin for op in in_order if isinstance(op, ops.Declare)}
    tiles = [
        LiveTile(declared.get(register, in_order[first].origin), _words(register))
        for register, (first, last) in spans.items()
        if first <= peak < last
    ]
    return Peak(sorted(tiles, key=lambda tile: (-tile.registers, tile.origin)), dict(zip(in_order, live)))


def where_it_spills(launch: Launch, peak: Peak, registers: int, runs: Mapping[ops.Op, float]) -> ops.Op | None:
    """Of the ops whose live tiles cannot fit, the one that runs most often. If all might fit, the fullest."""
    most = max([registers, *(op.registers for op in walk(launch.body) if isinstance(op, ops.Role) and op.registers)])

    def rank(op: ops.Op) -> tuple[float, int, float]:
        live = peak.live_at.get(op, 0)
        return runs[op] if live > most else 0, live, runs[op]

    return max(runs, key=rank, default=None)


def spelt_spill(peak: Peak, registers: int, spills: int) -> str:
    return (
        f"each thread spills {spills} bytes to memory, beyond its {registers} registers. The largest tiles that are "
        f"live together: {peak.spelt()}."
    )


def spill_warning(launch: Launch, target: Target, used: Resources) -> str | None:
    """None for a slight spill in a launch whose loops are pytile's own. That costs little, and its user can do less."""
    loops = [op for op in walk(launch.body) if isinstance(op, ops.For)]
    is_built_in = all(op.origin.is_built_in for op in loops or walk(launch.body) if op.origin.file)
    if used.spills <= (_SLIGHT_SPILL if is_built_in else 0):
        return None
    spill = spelt_spill(peak_of(launch), used.registers, used.spills)
    return f"In {launch.name} for {target}, {spill} {SPILL_ADVICE} plan.explain() estimates what it costs."
