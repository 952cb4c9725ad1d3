"""What `plan.explain()` returns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from pytile.core.origin import Origin
from pytile.explain import page
from pytile.explain.findings import find_faults
from pytile.explain.records import Finding, HotLoop, LaunchExplanation, Occupancy
from pytile.explain.survey import Survey
from pytile.explain.timing import Timing, busiest, start_seconds, time_launch, working_seconds
from pytile.explain.work import Loop, Placed, each_work
from pytile.targets import Target

# The parts of the card, by the bound that each stands for.
_BOUNDS = {
    **dict.fromkeys(["matrix units", "instructions", "special functions"], "matrix"),
    **dict.fromkeys(["L1", "L2", "memory", "atomics"], "memory"),
    "LDS": "lds",
    "starting blocks": "latency",
}
# Latency binds a launch if no part is busy for the first share of its time, and it waits for the second.
_BINDING_SHARE, _WAITING_SHARE = 0.5, 0.25


@attrs.frozen(repr=False, kw_only=True)
class Explanation:
    """Why a plan is as fast as it is. It prints as a page. Its numbers are a model's estimates.

    `launches` has each launch's figures. `bound`, `occupancy`, `waves` and `hot_loop` are those of the longest.
    """

    name: str
    launches: Sequence[LaunchExplanation]
    notes: Sequence[str]  # what the estimate rests on

    @property
    def _longest(self) -> LaunchExplanation:
        return max(self.launches, key=lambda launch: launch.seconds)

    @property
    def seconds(self) -> float:
        """The GPU's time for one call, from an empty L2."""
        return sum(launch.seconds for launch in self.launches)

    @property
    def bound(self) -> str:
        """One of "matrix" (any arithmetic), "memory", "lds", and "latency" if it mostly waits."""
        return self._longest.bound

    @property
    def findings(self) -> list[Finding]:
        """Those of all the launches, the costliest first."""
        return sorted((each for launch in self.launches for each in launch.findings), key=lambda each: -each.seconds)

    @property
    def occupancy(self) -> Occupancy:
        """What one compute unit holds at a time."""
        return self._longest.occupancy

    @property
    def waves(self) -> float:
        """The blocks, over those that the card has room for."""
        return self._longest.waves

    @property
    def hot_loop(self) -> HotLoop:
        """The loop that does the most work."""
        return self._longest.hot_loop

    @property
    def spills(self) -> int:
        """The most bytes that a thread of any launch spills."""
        return max(launch.spills for launch in self.launches)

    def __repr__(self) -> str:
        return page.as_text(self.name, self.launches, self.notes)


def hottest_work(survey: Survey) -> list[Placed]:
    """That of the loop which does the most. What lies outside every loop counts as a loop of one round."""
    inside: dict[Loop | None, list[Placed]] = defaultdict(list)
    for placed in each_work(survey.body):
        inside[placed.loop].append(placed)
    return max(inside.values(), key=lambda own: sum(runs * work.rough_cycles for work, runs, _ in own), default=[])


def _hot_loop(survey: Survey) -> HotLoop:
    hottest = hottest_work(survey)
    if not hottest:
        return HotLoop(None, 0, {})
    loop = hottest[0].loop
    warps = max(work.warps for work, _, _ in hottest)
    mix: dict[str, float] = defaultdict(float)
    for work, _, _ in hottest:
        for kind, count in work.mix.items():
            mix[kind] += count * work.share * work.warps / warps
    instructions = {kind: mix[kind] for kind in sorted(mix, key=lambda kind: -mix[kind]) if mix[kind]}
    return HotLoop(str(loop.origin), loop.rounds, instructions) if loop else HotLoop(None, 1, instructions)


def _bound(survey: Survey, busy: Mapping[str, float], seconds: float) -> str:
    part = busiest(busy)
    if busy[part] < _BINDING_SHARE and working_seconds(survey) <= (1 - _WAITING_SHARE) * seconds:
        return "latency"
    return _BOUNDS[part]


def _explain_launch(survey: Survey, timing: Timing, start: float, definition: Origin) -> LaunchExplanation:
    seconds = start + timing.seconds if survey.blocks else 0
    busy = {part: own / seconds if seconds else 0 for part, own in timing.busy.items()}
    return LaunchExplanation(
        name=survey.launch.name,
        seconds=seconds,
        start_seconds=min(start, seconds),
        bound=_bound(survey, busy, seconds),
        busy=busy,
        memory_bytes=round(survey.blocks * timing.cost.memory_bytes),
        blocks=survey.blocks,
        warps=survey.launch.warps,
        waves=survey.blocks / survey.room,
        occupancy=survey.occupancy,
        registers=survey.registers,
        spills=survey.spills,
        lds_bytes=survey.launch.lds_bytes,
        hot_loop=_hot_loop(survey),
        findings=find_faults(survey, timing, definition),
    )


def explain(
    name: str, surveys: Sequence[Survey], target: Target, definition: Origin, compiler: str | None
) -> Explanation:
    """`definition` is the line that decides the grids."""
    launches = [
        _explain_launch(survey, time_launch(survey), start_seconds(number), definition)
        for number, survey in enumerate(surveys)
    ]
    return Explanation(name=name, launches=launches, notes=page.notes_on(surveys, target, compiler))
