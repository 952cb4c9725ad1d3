"""The faults of a whole launch: in its registers, its occupancy and its grid."""

from collections.abc import Iterator

import attrs

from pytile.core.origin import Origin
from pytile.explain.faults import Fault
from pytile.explain.occupancy import occupancy_of
from pytile.explain.pressure import SPILL_ADVICE, spelt_spill
from pytile.explain.rates import FITTED
from pytile.explain.survey import Survey
from pytile.explain.timing import Timing, busiest, start_seconds, time_launch
from pytile.explain.work import Work, map_work
from pytile.ir.values import LdsBuffer
from pytile.ir.walk import operands, walk

_SMALL_GRID = 0.7  # of the card's room. A fuller grid would lose more by smaller tiles than it gained


def spill(survey: Survey, definition: Origin) -> Iterator[Fault]:
    def without_spills(work: Work) -> Work:
        return attrs.evolve(work, mix={kind: count for kind, count in work.mix.items() if kind != "spill"})

    if survey.spills:
        origin = survey.peak.tiles[0].origin if survey.peak.tiles else definition
        description = spelt_spill(survey.peak, survey.registers, survey.spills)
        mended = attrs.evolve(survey, body=map_work(survey.body, without_spills))
        yield Fault("spill", origin, description, SPILL_ADVICE, mended)


def _largest_buffer(survey: Survey) -> tuple[LdsBuffer, Origin] | None:
    """With the line that first uses it."""
    uses = [(x, op.origin) for op in walk(survey.launch.body) for x in operands(op) if isinstance(x, LdsBuffer)]
    return max(uses, key=lambda use: use[0].nbytes, default=None)


def tiny_blocks(survey: Survey, timing: Timing, definition: Origin) -> Iterator[Fault]:
    if survey.blocks > survey.room and busiest(timing.busy) == "starting blocks":
        description = f"each of the {survey.blocks:,} blocks does so little that the card cannot start them in time."
        advice = "Give each block a larger tile, so that a thread moves 16 bytes or more, or a loop over several tiles."
        seconds = time_launch(survey, FITTED._replace(dispatch_cycles=0, block_latency=0)).seconds
        yield Fault("tiny blocks", definition, description, advice, seconds)


def small_grid(survey: Survey, timing: Timing, definition: Origin) -> Iterator[Fault]:
    if survey.blocks > _SMALL_GRID * survey.room or timing.seconds < start_seconds(0):
        return
    description = f"the card has room for {survey.room:,} blocks, and the grid has {survey.blocks:,}."
    advice = "Divide the work among more blocks, by smaller tiles or by splitting a loop."
    filled = attrs.evolve(survey.occupancy, blocks=survey.room // survey.target.compute_units)
    seconds = time_launch(attrs.evolve(survey, occupancy=filled)).even_seconds
    yield Fault("low occupancy", definition, description, advice, seconds)


def low_occupancy(survey: Survey, timing: Timing, definition: Origin) -> Iterator[Fault]:
    """Mended, a block takes half as much of what limits it."""
    occupancy, launch, target, origin = survey.occupancy, survey.launch, survey.target, definition
    if survey.blocks <= survey.room or occupancy.limit == "warps":
        return
    if occupancy.limit == "lds":
        reason = f"Each block takes {launch.lds_bytes:,} bytes of LDS."
        if largest := _largest_buffer(survey):
            buffer, origin = largest
            reason += f" The largest buffer is {buffer.name}, with {buffer.nbytes:,}."
        advice = "Use smaller buffers or fewer stages, or give each block more warps."
        halved = attrs.evolve(launch, lds_bytes=launch.lds_bytes // 2)
        roomy = occupancy_of(halved, target, survey.registers, survey.blocks)
    elif occupancy.limit == "registers":
        reason = f"Each thread takes {survey.registers} registers. The largest tiles: {survey.peak.spelt()}."
        origin = survey.peak.tiles[0].origin if survey.peak.tiles else origin
        advice = f"Use smaller tiles. blocks_per_cu={occupancy.blocks + 1} forces fewer registers, but may spill."
        roomy = occupancy_of(launch, target, survey.registers // 2, survey.blocks)
    else:
        reason, advice = f"It has no room for more than {occupancy.blocks} blocks.", "Give each block more warps."
        roomy = attrs.evolve(occupancy, blocks=2 * occupancy.blocks)
    held = f"a compute unit holds {occupancy.warps} of {occupancy.most_warps} warps, too few to hide their waits."
    saved = timing.even_seconds - time_launch(attrs.evolve(survey, occupancy=roomy)).even_seconds
    yield Fault("low occupancy", origin, f"{held} {reason}", advice, timing.seconds - saved)


def short_last_wave(survey: Survey, timing: Timing, definition: Origin) -> Iterator[Fault]:
    blocks, room = survey.blocks, survey.room
    if blocks < room:
        return
    if rest := blocks % room:
        description = f"the card runs {room:,} of the {blocks:,} blocks at once, which leaves {rest:,} for the end."
    else:
        description = f"the longest block has {survey.skew:.2f} times the work of the mean one, and runs on alone."
    advice = f"Choose a tile whose count is at or just below a multiple of {room:,}, or a much smaller tile."
    yield Fault("short last wave", definition, description, advice, timing.even_seconds)
