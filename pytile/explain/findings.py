"""Finds what slows a launch down. Each fault's cost is the time that the model saves when it is mended."""

from collections.abc import Iterable, Iterator

from pytile.core.origin import Origin
from pytile.explain import access_faults, launch_faults
from pytile.explain.faults import Fault
from pytile.explain.records import Finding
from pytile.explain.survey import Survey
from pytile.explain.timing import Timing, time_launch

_NOTICEABLE = 0.08  # of a launch's time. Below it only narrow accesses, bank conflicts and spills are listed
_MOST_TIMED = 12  # lines with a fault of one kind. The others, which run least, are listed as costing nothing


def _findings(faults: Iterable[Fault], timing: Timing) -> Iterator[Finding]:
    for number, (cause, origin, description, advice, mended) in enumerate(faults):
        if isinstance(mended, Survey):
            mended = time_launch(mended).seconds if number < _MOST_TIMED else timing.seconds
        if origin.is_built_in and advice != access_faults.ALIGN:
            advice = "This line is pytile's own. pt.tune tries other tiles, and the spec's fields set them."
        yield Finding(cause, str(origin), max(0, timing.seconds - mended), description, advice)


def find_faults(survey: Survey, timing: Timing, definition: Origin) -> list[Finding]:
    """The costliest first. `definition` is the line that decides the grid."""
    if not survey.blocks:
        return []
    always_listed = [
        access_faults.narrow_accesses(survey),
        access_faults.bank_conflicts(survey),
        launch_faults.spill(survey, definition),
    ]
    listed_if_costly = [
        access_faults.scattered_accesses(survey),
        access_faults.contended_atomics(survey),
        access_faults.unhidden_loads(survey, timing),
        access_faults.older_instructions(survey),
        launch_faults.tiny_blocks(survey, timing, definition),
        launch_faults.small_grid(survey, timing, definition),
        launch_faults.low_occupancy(survey, timing, definition),
        launch_faults.short_last_wave(survey, timing, definition),
    ]
    least = _NOTICEABLE * timing.seconds
    found = [each for faults in always_listed for each in _findings(faults, timing)]
    found += [each for faults in listed_if_costly for each in _findings(faults, timing) if each.seconds > least]
    return sorted(found, key=lambda finding: -finding.seconds)
