"""Checks that each LDS access is between the same barriers in the assembly as in the program.

The line tables say which statement an instruction came from, and the outline says which barriers can be the last one
before that statement. The check follows every path from the kernel's start, carrying the last barrier passed, and
drops a path at the first instruction that disagrees. An instruction at which every path is dropped is a fault. The
same walk from the kernel's end, with the next barrier, finds what has moved the other way:

    program    loop { | R }         loop { W | }
    assembly   loop { R | }         loop { | W }
    fault      the first R comes    the last W is followed
               after no barrier     by no barrier

One path that agrees is enough, because compilers add paths that never run: they turn a branch into a flag, and test
the flag later. Nothing is counted, so accesses may be merged, split, copied or removed.
"""

from collections.abc import Iterable, Iterator, Mapping

import attrs

from pytile.ir.outline import Kind, Landmark, Outline, Scope
from pytile.runtime.inspection.assembly import WAVE_BARRIER, Function, Instruction, reversed_edges

Barriers = frozenset[int]  # the numbers of landmarks
_NO_BARRIER: Barriers = frozenset({0})  # where a walk begins
_BARRIER_HALVES = ("s_barrier_signal", "s_barrier_wait")
# Where LLVM cannot tell that a pointer is into LDS, only the line does.
_FLAT_ACCESSES = {"LDS read": "flat_load", "LDS write": "flat_store"}


@attrs.frozen
class _Event:
    """An instruction that stands for one of `candidates`. There are several if the compiler lost its line."""

    candidates: tuple[Landmark, ...]
    is_barrier: bool
    may_be_hint: bool = False


def misplaced_accesses(function: Function, outline: Outline, by_line: Mapping[int, Landmark]) -> Iterator[str]:
    code = function.instructions
    barrier_kinds = _visible_barriers(code, outline)
    successors = _with_idle_stretches(function)
    ends = [at for at, instruction in enumerate(code) if instruction.name == "s_endpgm"]
    # gfx12 splits a barrier in two. Each half is checked as if it were the whole, so no access may lie between them.
    is_split = any(instruction.name in _BARRIER_HALVES for instruction in code)
    for barrier_name in _BARRIER_HALVES if is_split else ("s_barrier",):
        events = {
            at: event
            for at, instruction in enumerate(code)
            if (event := _event(instruction, barrier_name, outline, by_line))
        }
        for backwards, starts, edges in ((False, [0], successors), (True, ends, reversed_edges(successors))):
            nearest: dict[int, Barriers] = {}
            _find_nearest(outline.body, _NO_BARRIER, barrier_kinds, backwards, nearest)
            arriving = _walk(starts, edges, events, nearest)
            for at, event in events.items():
                if arriving[at] and not _passing(event, arriving[at], nearest):
                    yield _describe(code[at], event, arriving[at], outline, backwards)


def _visible_barriers(code: list[Instruction], outline: Outline) -> set[Kind]:
    """A warp's barrier is no instruction, and nor need a block's be if it has one warp. A comment may mark them."""
    names = {instruction.name for instruction in code}
    if WAVE_BARRIER in names:
        return {"barrier", "warp barrier"}
    if outline.warps > 1 or names & {"s_barrier", *_BARRIER_HALVES}:
        return {"barrier"}
    return set()


def _find_nearest(
    body: tuple[Landmark | Scope, ...], last: Barriers, kinds: set[Kind], backwards: bool, nearest: dict[int, Barriers]
) -> Barriers:
    """Notes in `nearest` the barriers that can be the last before each landmark. Returns those at the end."""
    for item in reversed(body) if backwards else body:
        if isinstance(item, Scope):
            last |= _find_nearest(item.body, last, kinds, backwards, nearest)
            if item.repeats:
                _find_nearest(item.body, last, kinds, backwards, nearest)
        else:
            nearest[item.number] = nearest.get(item.number, frozenset()) | last
            if item.kind in kinds:
                last = frozenset({item.number})
    return last


def _event(
    instruction: Instruction, barrier_name: str, outline: Outline, by_line: Mapping[int, Landmark]
) -> _Event | None:
    def of_kinds(*kinds: Kind) -> tuple[Landmark, ...]:
        return tuple(landmark for landmark in outline.landmarks if landmark.kind in kinds)

    name, landmark = instruction.name, by_line.get(instruction.line)
    if kind := instruction.lds_access:
        return _Event((landmark,) if landmark and landmark.kind == kind else of_kinds(kind), is_barrier=False)
    if landmark and landmark.kind in _FLAT_ACCESSES and name.startswith(_FLAT_ACCESSES[landmark.kind]):
        return _Event((landmark,), is_barrier=False)

    if name == barrier_name:
        if landmark and landmark.kind == "barrier hint":
            return None
        if landmark and landmark.kind == "barrier":
            return _Event((landmark,), is_barrier=True)
        return _Event(of_kinds("barrier"), is_barrier=True, may_be_hint=bool(of_kinds("barrier hint")))
    if name == WAVE_BARRIER and outline.warps == 1:
        return _Event(of_kinds("warp barrier", "barrier"), is_barrier=True, may_be_hint=bool(of_kinds("barrier hint")))
    if name == WAVE_BARRIER:
        return _Event(of_kinds("warp barrier"), is_barrier=True)
    return None


def _with_idle_stretches(function: Function) -> list[list[int]]:
    """A short branch has no jump: it runs with its lanes switched off. This adds a path that skips it."""
    successors = [list(following) for following in function.successors]
    masked_at = None
    for at, instruction in enumerate(function.instructions):
        name, operands = instruction.name, instruction.operands
        if "saveexec" in name or name.startswith("v_cmpx") or (operands and operands[0] in ("exec", "exec_lo")):
            if masked_at is not None:
                successors[masked_at].append(at)
            masked_at = at
        elif name.startswith("s_barrier") or function.successors[at] != [at + 1]:
            masked_at = None
    return successors


def _walk(
    starts: Iterable[int], edges: list[list[int]], events: Mapping[int, _Event], nearest: Mapping[int, Barriers]
) -> list[Barriers]:
    """For each instruction, the last barrier of each path that reaches it in agreement with the program."""
    arriving: list[Barriers] = [frozenset()] * len(edges)
    pending = [(start, _NO_BARRIER) for start in starts]
    while pending:
        at, last = pending.pop()
        if not last <= arriving[at]:
            arriving[at] |= last
            leaving = _passing(events[at], last, nearest) if at in events else last
            pending += [(position, leaving) for position in edges[at]]
    return arriving


def _passing(event: _Event, last: Barriers, nearest: Mapping[int, Barriers]) -> Barriers:
    """The last barriers, after the event, of the paths on which the program allows it."""
    if not event.is_barrier:
        return frozenset().union(*(last & nearest[access.number] for access in event.candidates))
    passed = frozenset(barrier.number for barrier in event.candidates if last & nearest[barrier.number])
    return passed | last if event.may_be_hint else passed


def _describe(instruction: Instruction, event: _Event, last: Barriers, outline: Outline, backwards: bool) -> str:
    what = str(instruction)
    if len(event.candidates) == 1:
        what += f", the {event.candidates[0].kind} at {event.candidates[0].origin},"
    places = [f"the barrier at {barrier.origin}" for barrier in outline.landmarks if barrier.number in last]
    if last >= _NO_BARRIER:
        places.append("the kernel's end" if backwards else "the kernel's start")
    side = "precedes" if backwards else "follows"
    return f"{what} {side} {' or '.join(places)} with no barrier between, which it does not in the program"
