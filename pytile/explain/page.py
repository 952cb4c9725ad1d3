"""An explanation as a page of text: the verdict, what to try, and then the figures."""

import textwrap
from collections.abc import Iterator, Sequence

from pytile.explain.guesses import ENDLESS_ROUNDS
from pytile.explain.rates import is_measured
from pytile.explain.records import Finding, LaunchExplanation
from pytile.explain.survey import Survey
from pytile.explain.timing import busiest
from pytile.targets import Target, bank_rules

_WIDTH = 100
_TIME_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6}
_BAR = 30  # characters
_WORTH_TRYING = 0.03  # of the time
_MOST_CHEAP = 4  # findings that cost less than that are printed
_WHEN_BUSIEST = {
    "matrix units": ("its matrix products", "Only fewer products, or a narrower dtype, can make it much faster."),
    "instructions": ("arithmetic: issuing instructions", "Do less for each element; the hot loop shows what it does."),
    "special functions": ("arithmetic: exp, log, roots and divisions", "Use fewer of them for each element."),
    "LDS": ("LDS", "Give each warp a larger tile, so that it uses what it reads from LDS more often."),
    "L1": ("memory: its many small pieces", "Let neighbouring lanes touch neighbouring elements."),
    "L2": ("memory: what it asks of L2", "Use larger tiles, so that the blocks read the same data less often."),
    "atomics": ("memory: atomics that meet at a few addresses", "Make fewer updates, or spread them out."),
    "starting blocks": ("latency: its blocks are so short that starting them counts", "Give each block more work."),
    "memory": ("memory", "Only moving fewer bytes, by a narrower dtype or by fusing kernels, can make it much faster."),
}
_LIMITS = {
    "registers": "registers",
    "lds": "LDS",
    "warps": "the hardware's most warps",
    "blocks": "the hardware's most blocks",
    "grid": "the grid, which has no more blocks",
}
_GUESSES = {
    "loops": "A loop's count depends on data, at {}. A plan has none, so the time is a guess.",
    "endless_loops": f"The loop at {{}} is taken to run {ENDLESS_ROUNDS} rounds.",
    "branches": "A branch depends on data, at {}. All that it might skip is taken to run.",
    "indices": "An index depends on data, at {}. Its values are taken to be spread evenly.",
}


def _time(seconds: float) -> str:
    unit, size = next((unit, size) for unit, size in _TIME_UNITS.items() if seconds >= size or unit == "us")
    rounded = float(f"{seconds / size:.3g}")
    return f"{rounded:g} {unit}"


def _count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def _wrapped(text: str, first: str = "", later: str | None = None) -> str:
    later = " " * len(first) if later is None else later
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )


def _verdict(launch: LaunchExplanation) -> tuple[str, str]:
    """What binds it, and what that leaves to try."""
    part = busiest(launch.busy)
    if launch.bound != "latency" or part == "starting blocks":
        return _WHEN_BUSIEST[part]
    if launch.start_seconds > launch.seconds / 3:
        return "latency: it is so short that starting it counts", "Give each call more work, or fuse it with another."
    return (
        "latency: much of the time, the card waits",
        "Keep more loads in flight: larger tiles, or more stages.",
    )


def _findings(findings: Sequence[Finding], seconds: float, fallback: str) -> Iterator[str]:
    costly = [finding for finding in findings if finding.seconds >= _WORTH_TRYING * seconds]
    yield "What to try" if costly else _wrapped(f"No fault costs much. {fallback}")
    for number, finding in enumerate(costly, 1):
        share = finding.seconds / seconds
        yield f"  {number}. {finding.cause.capitalize()} at {finding.line}: about {share:.0%} of the time"
        yield _wrapped(finding.description[0].upper() + finding.description[1:], "     ")
        yield _wrapped(finding.advice, "     ")
    if cheap := findings[len(costly) :]:
        yield "\nWhat costs little here"
        for finding in cheap[:_MOST_CHEAP]:
            yield _wrapped(f"{finding.cause.capitalize()} at {finding.line}: {finding.description}", "  ", "    ")
        if rest := cheap[_MOST_CHEAP:]:
            yield f"  {len(rest)} more can be found in .findings."


def _figures(launch: LaunchExplanation) -> Iterator[str]:
    occupancy, loop = launch.occupancy, launch.hot_loop
    for part, share in sorted(launch.busy.items(), key=lambda item: -item[1]):
        if share >= 0.005:
            moved = f"  {launch.memory_bytes / 1e6:,.1f} MB" if part == "memory" else ""
            yield f"  {part:<19}{'#' * round(share * _BAR):.<{_BAR}} {share:4.0%} busy{moved}"
    mix = ", ".join(f"{count:.0f} {kind}" for kind, count in loop.instructions.items() if count >= 0.5)
    where = "none. A warp's instructions"
    if loop.line:
        where = f"{loop.line}, {_count(loop.rounds, 'round')}. A warp's instructions in each"
    waves = f"{launch.waves:,.2f} waves" if launch.waves >= 0.01 else "a small part of a wave"
    rows = {
        "Grid": f"{_count(launch.blocks, 'block')} of {_count(launch.warps, 'warp')}, in {waves}",
        "Occupancy": f"{_count(occupancy.blocks, 'block')} on a compute unit, {occupancy.warps} of "
        f"{occupancy.most_warps} warps; limited by {_LIMITS[occupancy.limit]}",
        "Resources": f"{launch.registers} registers, {launch.spills} bytes spilled, {launch.lds_bytes:,} bytes of LDS",
        "Hot loop": f"{where}: {mix or 'none'}",
    }
    for label, text in rows.items():
        yield _wrapped(text, f"  {label:<19}")


def as_text(name: str, launches: Sequence[LaunchExplanation], notes: Sequence[str]) -> str:
    seconds = sum(launch.seconds for launch in launches)
    if not seconds:
        return f"{name}\nThis call launches nothing."
    bound, fallback = _verdict(max(launches, key=lambda launch: launch.seconds))
    findings = sorted((each for launch in launches for each in launch.findings), key=lambda each: -each.seconds)
    several = f" in {len(launches)} launches" if len(launches) > 1 else ""
    lines = [name, f"About {_time(seconds)}{several}, bound by {bound}.", "", *_findings(findings, seconds, fallback)]
    for launch in launches:
        lines += ["", f"Launch {launch.name}: {_time(launch.seconds)}", *_figures(launch)]
    return "\n".join([*lines, "", *map(_wrapped, notes)])


def notes_on(surveys: Sequence[Survey], target: Target, compiler: str | None) -> list[str]:
    """What the estimate rests on."""
    card = target.card
    if is_measured(target):
        notes = ["The rates are fitted to times measured on an H100, from an empty L2."]
    else:
        notes = [
            f"The rates for {target} are the vendor's, and unmeasured: {card.compute_units} compute units, "
            f"{card.memory_bandwidth / 1e9:,.0f} GB/s and {card.matrix_rate / 1e12:,.0f} TFLOP/s. The latencies, and "
            "the shares of those peaks that a kernel reaches, are an H100's. Trust the causes more than the time."
        ]
    if (assumed := bank_rules(target).assumed) and any(survey.launch.lds_bytes for survey in surveys):
        notes.append(f"For bank conflicts, {assumed}.")
    if compiler is None:
        notes.append(
            f"No compiler for {target} was found, so the registers and spills are guessed from the live tiles."
        )
    for kind, note in _GUESSES.items():
        if lines := dict.fromkeys(str(origin) for survey in surveys for origin in getattr(survey.guesses, kind)):
            notes.append(note.format(", ".join(lines)))
    return notes
