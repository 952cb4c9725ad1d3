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
from collections.abc import Iterable, Mapping
from multiprocessing.pool import Pool
from pathlib import Path

import cliffs
import problems
import torch
from explain_model import cases, fit
from explain_model.faults import FAULTS
from measure import interleaved

import pytile as pt
from pytile.kernel.plan import surveys_of_plan

TIMES = Path(__file__).with_name("explain_model") / "h100.csv"
Times = dict[tuple[str, str], float]  # seconds, by group and case


def time_case(number: int) -> float:
    """Workers compile side by side, and take turns at the GPU."""
    case, problems.DEVICE = cases.all_cases()[number], "cuda"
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


def plan_without_arrays(case: cases.Case) -> pt.Plan:
    problems.DEVICE = "meta"
    return cases.plan_of(case.make())


def estimate_case(number: int) -> float:
    return plan_without_arrays(cases.all_cases()[number]).explain().seconds


def measure(chosen: Mapping[int, cases.Case], pool: Pool, path: Path) -> None:
    with path.open("w", buffering=1) as file:
        for case, seconds in zip(chosen.values(), pool.imap(time_case, chosen)):
            csv.writer(file, lineterminator="\n").writerow([case.group, case.name, f"{seconds * 1e6:.2f}"])


def refit(chosen: Iterable[cases.Case], times: Times) -> list[float]:
    """Prints the constants, and returns the estimates that they give."""
    timed = [
        fit.Timed(case.group, case.name, times[case.group, case.name], surveys_of_plan(plan_without_arrays(case)))
        for case in chosen
    ]
    rates = fit.fitted([each for each in timed if each.group in cases.FITTED_GROUPS])
    print(*(f"    {name}={value:.3g}," for name, value in rates._asdict().items()), sep="\n")
    return [each.estimate(rates) for each in timed]


def read_times(path: Path) -> Times:
    with path.open() as file:
        return {(group, name): float(microseconds) / 1e6 for group, name, microseconds in csv.reader(file)}


def print_faults(times: Times) -> None:
    print("\n| Fault | Planted, us | Estimate | Mended, us | Estimate | Named first |\n|---|---|---|---|---|---|")
    for cause, fault in FAULTS.items():
        planted, mended = (launch.plan("sm_90").explain() for launch in (fault.planted, fault.mended))
        seconds = (
            times["faults", f"{cause}: planted"],
            planted.seconds,
            times["faults", f"{cause}: mended"],
            mended.seconds,
        )
        cells = " | ".join(f"{each * 1e6:.0f}" for each in seconds)
        print(f"| {cause} | {cells} | {planted.findings[0].cause} at {planted.findings[0].line} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "check", "fit"])
    parser.add_argument("--groups", nargs="+", help="only these groups of cases, such as suites or faults")
    parser.add_argument("--times", type=Path, default=TIMES, help="another file of times")
    parser.add_argument("--each", action="store_true", help="print every case, and not only each group's scores")
    parser.add_argument("--workers", type=int, default=8, help="processes that trace and compile")
    options = parser.parse_args()
    if options.action == "measure" and not torch.cuda.is_available():
        parser.error("measuring needs a GPU")
    chosen = {at: case for at, case in enumerate(cases.all_cases()) if case.group in (options.groups or [case.group])}

    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with context.Pool(options.workers, cliffs.start_worker, [context.Lock()]) as pool:
        if options.action == "measure":
            measure(chosen, pool, options.times)
        times = read_times(options.times)
        chosen = {at: case for at, case in chosen.items() if (case.group, case.name) in times}
        if not chosen:
            sys.exit(f"{options.times} has none of these cases.")
        estimates = refit(chosen.values(), times) if options.action == "fit" else pool.map(estimate_case, chosen, 1)
    for case, estimate in zip(chosen.values(), estimates) if options.each else ():
        print(f"{times[case.group, case.name] * 1e6:9.1f} us, estimated at {estimate * 1e6:9.1f}: {case.name}")
    fit.print_scores((case.group, times[case.group, case.name], own) for case, own in zip(chosen.values(), estimates))
    if options.action != "fit" and any(case.group == "faults" for case in chosen.values()):
        print_faults(times)


if __name__ == "__main__":
    main()
