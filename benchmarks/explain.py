"""Checks `plan.explain()` against an H100's times, and fits its constants. Needs PyTorch.

measure  On an H100: times the cases, writes them to explain_model/h100.csv, and checks.
check    Anywhere: compares the estimates with the times in that file.
fit      Anywhere: prints the constants that fit those times best, and checks with them.
"""

import argparse
import csv
import multiprocessing
import statistics
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import cliffs
import problems
import torch
from explain_model import cases, fit
from explain_model.faults import FAULTS
from measure import interleaved

from pytile.explain.rates import FITTED
from pytile.kernel.plan import surveys_of_plan

TIMES = Path(__file__).with_name("explain_model") / "h100.csv"
Times = dict[tuple[str, str], float]  # seconds, by group and case


def time_case(case: cases.Case) -> float:
    """Workers compile side by side, and take turns at the GPU."""
    with cliffs.gpu_turn:
        call = case.make()
        torch.cuda.synchronize()
    plan = cases.plan_of(call)
    with warnings.catch_warnings(action="ignore"):  # some cases are meant to spill
        plan.compile()
    with cliffs.gpu_turn:
        [rounds] = interleaved([lambda: plan(*call.args, **call.keywords)], rounds=2, round_seconds=0.001)
        torch.cuda.empty_cache()
    return statistics.median(rounds)


def measure(chosen: Sequence[cases.Case], workers: int, path: Path) -> None:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with context.Pool(workers, cliffs.start_worker, [context.Lock()]) as pool, path.open("w", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        for case, seconds in zip(chosen, pool.imap(time_case, chosen)):
            writer.writerow([case.group, case.name, f"{seconds * 1e6:.2f}"])


def read_times(path: Path) -> Times:
    with path.open() as file:
        return {(group, name): float(microseconds) / 1e6 for group, name, microseconds in csv.reader(file)}


def print_faults(times: Mapping[tuple[str, str], float]) -> None:
    print("\n| Fault | Planted, us | Estimate | Mended, us | Estimate | Named first |\n|---|---|---|---|---|---|")
    for cause, fault in FAULTS.items():
        planted, mended = (launch.plan("sm_90").explain() for launch in (fault.planted, fault.mended))
        seconds = times["faults", f"{cause}: planted"], planted.seconds, times["faults", f"{cause}: mended"], mended.seconds
        cells = " | ".join(f"{each * 1e6:.0f}" for each in seconds)
        print(f"| {cause} | {cells} | {planted.findings[0].cause} at {planted.findings[0].line} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "check", "fit"])
    parser.add_argument("--groups", nargs="+", help="only these groups of cases, such as suites or faults")
    parser.add_argument("--times", type=Path, default=TIMES, help="another file of times")
    parser.add_argument("--workers", type=int, default=8, help="processes that compile while measuring")
    options = parser.parse_args()
    chosen = [case for case in cases.all_cases() if not options.groups or case.group in options.groups]
    if options.action == "measure":
        if not torch.cuda.is_available():
            parser.error("measuring needs a GPU")
        measure(chosen, options.workers, options.times)

    times, problems.DEVICE = read_times(options.times), "meta"
    timed = [
        fit.Timed(case.group, case.name, times[case.group, case.name], surveys_of_plan(cases.plan_of(case.make())))
        for case in chosen
        if (case.group, case.name) in times
    ]
    if not timed:
        sys.exit(f"{options.times} has none of these cases.")
    rates = FITTED
    if options.action == "fit":
        rates = fit.fitted([each for each in timed if each.group in cases.FITTED_GROUPS], FITTED)
        print(*(f"{name} = {value:.3g}" for name, value in rates._asdict().items()), sep="\n")
    fit.print_scores(timed, rates)
    if any(each.group == "faults" for each in timed):
        print_faults(times)


if __name__ == "__main__":
    main()
