"""Times a launch: its blocks share compute units, wave by wave, and the compute units share L2 and memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytile.explain.costs import Cost, cost_of
from pytile.explain.rates import FITTED, Rates, overlapped
from pytile.explain.survey import Survey
from pytile.explain.timeline import Timeline
from pytile.explain.work import Placed, Work, each_work
from pytile.ir.values import Tensor

_NEAR_TIE = 1.1


class Timing(NamedTuple):
    seconds: float  # from the first block's start to the last one's end
    even_seconds: float  # if the work were spread evenly over all that could run it
    cost: Cost  # of the mean block
    busy: dict[str, float]  # the seconds for which each part of the card is in use, over all the compute units
    unhidden: set[Work]


def _worst_contention(placed: Sequence[Placed], costs: Mapping[Work, Cost]) -> float:
    """Atomics on different arrays do not wait for each other."""
    by_array: dict[Tensor, float] = defaultdict(float)
    for work, runs, _ in placed:
        if work.transfer:
            by_array[work.transfer.tensor] += runs * costs[work].contention
    return max(by_array.values(), default=0)


def time_launch(survey: Survey, rates: Rates = FITTED) -> Timing:
    target, card = survey.target, survey.target.card
    placed = list(each_work(survey.body))
    costs = {work: cost_of(work, target, rates) for work, _, _ in placed}
    cost = Cost(*map(sum, zip(*([runs * part for part in costs[work]] for work, runs, _ in placed))))
    cost = cost._replace(contention=_worst_contention(placed, costs))
    timeline = Timeline(survey.body, costs, rates)
    units, power = target.compute_units, rates.overlap
    memory_cycles = cost.memory_bytes * card.clock / (rates.memory_share * card.memory_bandwidth)
    l2_cycles = cost.l2_bytes / (rates.l2_bytes * units)
    # What a block does beside keeping the busiest part busy. Other blocks can hide that.
    beside = max(0, timeline.cycles**power - (cost.busiest / timeline.teams) ** power) ** (1 / power)

    def wave(blocks: float, skew: float = 1) -> float:
        on_a_unit = skew * overlapped(power, beside, -(-blocks // units) * cost.busiest)
        on_the_card = blocks * max(memory_cycles, l2_cycles, cost.contention, rates.dispatch_cycles)
        return overlapped(power, on_a_unit, on_the_card) if blocks else 0

    at_once = survey.occupancy.blocks * units
    full_waves, rest = divmod(survey.blocks, at_once)
    cycles = max(full_waves * wave(at_once) + wave(rest), wave(min(survey.blocks, at_once), survey.skew))
    in_use = {
        "matrix units": cost.matrix / units,
        "instructions": cost.instructions / units,
        "special functions": cost.special / units,
        "LDS": cost.lds / units,
        "L1": cost.l1 / units,
        "L2": max(l2_cycles, cost.port / units),
        "memory": memory_cycles,
        "atomics": cost.contention,
        "starting blocks": rates.dispatch_cycles,
    }
    busy = {part: survey.blocks * each / card.clock for part, each in in_use.items()}
    even = wave(at_once) * survey.blocks / at_once
    return Timing(cycles / card.clock, even / card.clock, cost, busy, timeline.unhidden)


def busiest(busy: Mapping[str, float]) -> str:
    """In a near tie it is a part whose work no tiling can lessen."""
    return max(busy, key=lambda part: busy[part] * (_NEAR_TIE if part in ("matrix units", "memory") else 1))


def working_seconds(survey: Survey) -> float:
    """What would be left of a launch's time if nothing had to wait, and no compute unit were idle."""
    at_once = FITTED._replace(l2_latency=0, memory_latency=0, block_latency=0, barrier_latency=0, shuffle_latency=0)
    return time_launch(survey, at_once).even_seconds


def start_seconds(number: int, rates: Rates = FITTED) -> float:
    """What it takes to start a plan's launch of that number."""
    return rates.next_launch_seconds if number else rates.launch_seconds
