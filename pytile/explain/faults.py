"""A fault, and what is needed to find one and to mend it in the model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from pytile.core.origin import Origin
from pytile.explain.survey import Survey
from pytile.explain.work import Work, each_work, map_work


class Fault(NamedTuple):
    cause: str
    origin: Origin
    description: str
    advice: str
    mended: Survey | float  # or the seconds that it would take


def by_line(survey: Survey, key_of: Callable[[Work], object]) -> list[list[Work]]:
    """The ops that have a key, grouped by their line and that key. The groups that run most come first."""
    groups: dict[object, list[Work]] = defaultdict(list)
    totals: dict[object, float] = defaultdict(float)
    for work, runs, _ in each_work(survey.body):
        if key := key_of(work):
            groups[work.op.origin, key].append(work)
            totals[work.op.origin, key] += runs * work.warps * sum(work.mix.values())
    return [groups[key] for key in sorted(groups, key=lambda key: -totals[key])]


def with_mended(survey: Survey, works: Sequence[Work], mend: Callable[[Work], Work]) -> Survey:
    chosen = set(works)
    return attrs.evolve(survey, body=map_work(survey.body, lambda work: mend(work) if work in chosen else work))
