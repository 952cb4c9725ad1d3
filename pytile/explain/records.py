"""The parts of an explanation."""

from collections.abc import Mapping, Sequence

import attrs


@attrs.frozen
class Finding:
    """One thing that slows a kernel down."""

    cause: str  # such as "narrow access" or "spill"; docs/explain.md lists them
    line: str
    seconds: float  # that mending it alone would save
    description: str
    advice: str


@attrs.frozen
class Occupancy:
    """What one compute unit holds at a time."""

    blocks: int
    warps: int
    most_warps: int  # that the hardware could hold
    limit: str  # "registers", "lds", "warps", "blocks" (the hardware's most), or "grid" if there are no more blocks


@attrs.frozen
class HotLoop:
    """The loop that does the most work."""

    line: str | None  # None if most work lies outside any loop
    rounds: float  # each time that it runs, in the mean
    instructions: Mapping[str, float]  # of one warp in one round, by their kind


@attrs.frozen(kw_only=True)
class LaunchExplanation:
    """One launch of a plan."""

    name: str
    seconds: float
    start_seconds: float  # the part of them that any launch takes
    bound: str
    busy: Mapping[str, float]  # the share of the time for which each part of the card is in use
    memory_bytes: int  # that are read from the card's memory, or written to it
    blocks: int
    warps: int  # of a block
    waves: float
    occupancy: Occupancy
    registers: int  # of a thread
    spills: int  # bytes of a thread
    lds_bytes: int  # of a block
    hot_loop: HotLoop
    findings: Sequence[Finding]
