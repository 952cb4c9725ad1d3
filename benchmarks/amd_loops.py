"""Finds the hot loop in AMD's assembly, pytile's or a peer's, and counts its instructions."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

from pytile.runtime.inspection.assembly import WAVE_BARRIER, Function, Instruction, read_functions, reversed_edges

# By the start of an instruction's name. The first that fits counts.
KINDS = {
    "matrix": ("v_mfma", "v_wmma"),
    "LDS read": ("ds_read", "ds_load"),
    "LDS write": ("ds_write", "ds_store"),
    "global load": ("buffer_load", "global_load", "flat_load"),
    "wait": ("s_wait", "s_nop", "s_delay_alu"),
    "barrier": ("s_barrier",),
    "vector": ("v_",),
    "scalar": ("s_",),
}


def _kind(instruction: Instruction) -> str:
    return next((kind for kind, starts in KINDS.items() if instruction.name.startswith(starts)), "other")


def _waits_for_all_loads(instruction: Instruction) -> bool:
    if instruction.name.startswith("s_wait_loadcnt"):  # gfx12's, whose low byte may be that of another counter
        shift = 8 if instruction.name.endswith("dscnt") else 0
        return int(instruction.operands[0], 0) >> shift == 0
    return instruction.name == "s_waitcnt" and "vmcnt(0)" in instruction.operands


class Loop(NamedTuple):
    """One wave's instructions in one round, with those of every branch in it."""

    instructions: list[Instruction]

    @property
    def counts(self) -> Counter[str]:
        return Counter(map(_kind, self.instructions))

    @property
    def others(self) -> int:
        """All but the matrix instructions."""
        return len(self.instructions) - self.counts["matrix"]

    @property
    def waits_for_all_loads(self) -> bool:
        """Whether at some point it waits until no load from global memory is in flight."""
        return any(map(_waits_for_all_loads, self.instructions))


def _backward_branches(function: Function) -> dict[int, list[int]]:
    """By a loop's first instruction, those that lead back to it. Blocks may lie anywhere, so this follows the paths."""
    found: dict[int, list[int]] = {}
    seen, path = {0}, {0: iter(function.successors[0])}  # a dict keeps the order of the path
    while path:
        at, successors = next(reversed(path.items()))
        following = next(successors, None)
        if following is None:
            del path[at]
        elif following in path:
            found.setdefault(following, []).append(at)
        elif following not in seen:
            seen.add(following)
            path[following] = iter(function.successors[following])
    return found


def _loops(function: Function) -> list[set[int]]:
    """The positions of each loop's instructions."""
    predecessors, loops = reversed_edges(function.successors), []
    for first, pending in _backward_branches(function).items():
        body = {first}
        while pending:
            if (at := pending.pop()) not in body:
                body.add(at)
                pending += predecessors[at]
        loops.append(body)
    return loops


def hot_loop(function: Function) -> Loop | None:
    """Of the innermost loops that multiply, the one that does so most; failing those, of the ones that load."""

    def as_loop(body: set[int]) -> Loop:
        instructions = (function.instructions[at] for at in sorted(body))
        return Loop([each for each in instructions if each.name != WAVE_BARRIER])

    for kind in ("matrix", "global load"):
        working = [body for body in _loops(function) if as_loop(body).counts[kind]]
        if innermost := [as_loop(body) for body in working if not any(other < body for other in working)]:
            return max(innermost, key=lambda loop: loop.counts[kind])
    return None


def hot_loops(assembly: str) -> dict[str, Loop]:
    """By kernel, for those that have one."""
    return {name: loop for name, function in read_functions(assembly).items() if (loop := hot_loop(function))}


def main_loop(assembly: str) -> Loop:
    """The hot loop of the kernel that multiplies most."""
    return max(hot_loops(assembly).values(), key=lambda loop: loop.counts["matrix"])


def compilers_for(target: str) -> tuple[str, ...]:
    """hiprtc 6.3 does not know gfx950."""
    return ("zig",) if target == "gfx950" else ("zig", "hiprtc")


@contextlib.contextmanager
def compiling_with(compiler: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, PYTILE_COMPILER=compiler):
        yield
