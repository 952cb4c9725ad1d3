"""From what the observer collected to a report."""

import math
from typing import Any

from pytile.ir.values import LdsBuffer
from pytile.ir.walk import operands, walk
from pytile.sim.observer import Observer
from pytile.sim.report import Report, Traffic
from pytile.sim.run import Simulation
from pytile.targets import bank_rules


def _traffic(observer: Observer) -> list[Traffic]:
    """Unrolled copies of one line make one row."""
    totals: dict[tuple[Any, ...], list[int]] = {}
    for tally in observer.tallies:
        tally.add_up(observer.target)
        access = tally.access
        memory = access.memory if access else tally.op.map.tensor  # type: ignore[attr-defined]
        space = "LDS" if isinstance(memory, LdsBuffer) else "global"
        width = (access.vector_bytes, access.limit) if access else (None, "")
        key = (str(tally.op.origin), memory.name, space, tally.writes, *width)
        counts = (tally.instructions, tally.nbytes, tally.units, tally.least_units)
        if tally.instructions:
            totals[key] = [old + new for old, new in zip(totals.get(key, [0] * 4), counts)]
    return [Traffic(*key, *counts) for key, counts in totals.items()]


def summarize(simulation: Simulation, name: str, output: Any) -> Report:
    program, observer = simulation.program, simulation.observer
    target, rules = program.target, bank_rules(program.target)
    buffers = {x: None for op in walk(program.main.body) for x in operands(op) if isinstance(x, LdsBuffer)}
    return Report(
        name=name,
        output=output,
        blocks_run=sum(len(firsts) * launch.cluster for launch, firsts in simulation.chosen.items()),
        blocks=sum(map(math.prod, simulation.grids.values())),
        lds_bytes=program.main.lds_bytes,
        lds_buffers={buffer.name: buffer.nbytes for buffer in sorted(buffers, key=lambda buffer: buffer.start)},
        traffic=tuple(_traffic(observer)),
        matrix_instructions=dict(observer.matrix_instructions),
        snapshots=observer.snapshots,
        sightings=tuple(observer.sightings),
        timeline=tuple(observer.timeline),
        lds_limit=target.lds_bytes,
        bank_rules=f"{target} has {rules.banks} banks" + (f"; {rules.assumed}." if rules.assumed else "."),
    )
