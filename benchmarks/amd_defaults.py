"""Checks that no default kernel for AMD spills, has a bank conflict in its hot loop, or waits there for all its loads.

Usage: python benchmarks/amd_defaults.py [--target gfx942] [--operator Norm] [--compiler zig] [--faults]

It prints a line for each kernel, and fails if any has a fault. A kernel that does most of its work outside any loop has
no hot loop, and its worst bank conflict is only noted. So is one whose addresses come from data, as a histogram's do.
These are counts, and not timings.
"""

import argparse
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from amd_loops import Loop, compilers_for, compiling_with, hot_loops
from amd_problems import TABLES, Problem

from pytile.codegen.kernel import symbol
from pytile.explain.explanation import hottest_work
from pytile.explain.survey import Survey
from pytile.explain.work import Work
from pytile.kernel.explaining import surveys_of

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


class Verdict(NamedTuple):
    kernel: str
    registers: int
    loop: str
    faults: list[str]


def _conflict(works: Iterable[Work]) -> float:
    """How many times as long as they could the worst of the accesses to LDS take."""
    bankings = [work.banking for work in works if work.banking and work.banking.least_cycles]
    return max((banking.cycles / banking.least_cycles for banking in bankings), default=1)


def _verdict(survey: Survey, loop: Loop | None) -> Verdict:
    hottest = hottest_work(survey)
    repeats = any(placed.loop and placed.runs > 1 for placed in hottest)
    foreseen = [work for work, _, _ in hottest if work.banking and not work.banking.is_looked_up]
    faults = []
    if survey.spills:
        faults.append(f"spills {survey.spills} bytes")
    if repeats and (ways := _conflict(foreseen)) > 1:
        faults.append(f"bank conflict x{ways:.3g}")
    if repeats and loop and loop.waits_for_all_loads:
        faults.append("waits for all loads")

    note = f"loop {loop.counts['matrix']} matrix + {loop.others}" if repeats and loop else "no hot loop"
    if not faults and (ways := _conflict(work for work, _, _ in hottest)) > 1:
        note += f" (conflict x{ways:.3g})"
    return Verdict(survey.launch.name, survey.registers, note, faults)


def verdicts(problem: Problem, target: str) -> list[Verdict]:
    plan = problem.spec.replace(target=target).plan(*problem.args, **problem.kwargs)
    loops = hot_loops(plan.compile().assembly)
    surveys = surveys_of(plan._kernel, plan._binding, plan._compute_units)
    return [_verdict(survey, loops.get(symbol(survey.launch))) for survey in surveys]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", action="append", choices=TARGETS, help="may be repeated; by default all")
    parser.add_argument("--operator", default="", help="a regular expression, to be found in a problem's name")
    parser.add_argument("--compiler", choices=("zig", "hiprtc"), help="by default both")
    parser.add_argument("--faults", action="store_true", help="print only the kernels that have one")
    options = parser.parse_args()

    kernels = faulty = 0
    for target in options.target or TARGETS:
        problems = [each for table in TABLES for each in table(target) if re.search(options.operator, each.name)]
        for compiler in [name for name in compilers_for(target) if options.compiler in (None, name)]:
            for problem in problems:
                with compiling_with(compiler):
                    found = verdicts(problem, target)
                kernels += len(found)
                faulty += sum(bool(verdict.faults) for verdict in found)
                for kernel, registers, loop, faults in found:
                    if faults or not options.faults:
                        figures = f"{registers:3} registers, {loop:30} {'; '.join(faults) or 'ok'}"
                        print(f"{target:7} {compiler:6} {problem.name:44} {kernel:32} {figures}", flush=True)
    print(f"{faulty} of {kernels} kernels have a fault.")
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
