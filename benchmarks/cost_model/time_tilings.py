"""Times Hopper's pipeline in many tilings, on a GPU with PyTorch, and writes the times for fit.py.

Usage: python benchmarks/cost_model/time_tilings.py [file]

Each time is the median of 9 launches, by device events, from an empty L2. A problem's tilings take turns.
"""

import itertools
import multiprocessing
import statistics
import sys
from pathlib import Path

import torch
from cases import TIMES, Tiling, Times, list_problems, ranked_tilings, stand_ins, weight_of, write_times
from problems import Problem

import pytile as pt

ROUNDS = 9
BEST_TILINGS = 12  # of the model's, for each problem
GPU = multiprocessing.get_context("fork").Lock()


def list_tilings(problems: list[Problem]) -> dict[Problem, list[Tiling]]:
    """For problems that differ only in M: the model's best, and whatever is best for another M."""
    ranked = {problem: list(ranked_tilings(problem)) for problem in problems}
    winners = {own[0][:7] for own in ranked.values()}  # but for the streaming
    work = {}
    for problem, own in ranked.items():
        others = [tiling for tiling in own if tiling[:7] in winners]
        unstreamed = own[0]._replace(stream_a=False, stream_b=False)
        work[problem] = list(dict.fromkeys([*own[:BEST_TILINGS], *others, unstreamed]))
    return work


def time_problem(problem: Problem, plans: list[pt.Plan]) -> list[float]:
    operands, keywords = problem.arguments()
    flush = torch.empty(2**27, dtype=torch.int32, device="cuda")
    for plan in plans:
        plan(*operands, **keywords)
    events = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUNDS)] for _ in plans]
    for number, turn in itertools.product(range(ROUNDS), range(len(plans))):
        at = (turn + 5 * number) % len(plans)
        start, end = events[at][number]
        flush.zero_()  # which also keeps the GPU busy while the host launches
        start.record()
        plans[at](*operands, **keywords)
        end.record()
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in own) * 1000 for own in events]


def time_problems(problems: list[Problem]) -> tuple[str, Times]:
    """Processes compile side by side, and take turns on the GPU."""
    times = {}
    for problem, tilings in list_tilings(problems).items():
        operands, keywords = stand_ins(problem)
        plans = [tiling.spec_for(problem).plan(*operands, **keywords) for tiling in tilings]
        for plan in plans:
            plan.compile()
        with GPU:
            times[problem] = dict(zip(tilings, time_problem(problem, plans)))
    return torch.cuda.get_device_name(), times


def main() -> None:
    path = Path(sys.argv[1]) if sys.argv[1:] else TIMES
    weights = [list(same) for _, same in itertools.groupby(list_problems(), weight_of)]
    times = {}
    with multiprocessing.get_context("fork").Pool() as pool:  # so this process must not start the driver
        for card, own in pool.imap(time_problems, weights):
            times |= own
            write_times(path, card, times)
    print(f"wrote {len(times)} problems to {path}")


if __name__ == "__main__":
    main()
