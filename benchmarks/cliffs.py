"""Hunts for problems on which default specs are slow: random ones, and the layers of a dozen models.

Needs a GPU, PyTorch, torchvision, timm and transformers. A ratio is the peer's time over ours.
"""

import argparse
import csv
import itertools
import multiprocessing
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.synchronize import Lock
from typing import NamedTuple

import torch
from measure import interleaved
from problems import Problem
from random_problems import draw, fits

SHORTEST_PEER = 10e-6  # seconds; below this, the time is mostly a launch's
SHARE_OF_LAYERS = 0.25
STEPS = (0.5, 0.8, 0.95, 1.05, 2)  # of the ratio, for the distribution
ROUND_SECONDS = 0.002

gpu_turn: Lock  # in a worker


class Timed(NamedTuple):
    problem: Problem
    plan: str
    ours: float  # seconds
    peers: float
    is_right: bool

    @property
    def ratio(self) -> float:
        return self.peers / self.ours


def problems(seed: int, models: Sequence[Sequence[Problem]]) -> Iterator[Problem]:
    """Without end, and none twice. `models` has each one's layers."""
    rng = random.Random(seed)
    seen = set()
    while True:
        problem = rng.choice(rng.choice(models)) if rng.random() < SHARE_OF_LAYERS else draw(rng)
        if fits(problem) and repr(problem) not in seen:
            seen.add(repr(problem))
            yield problem


def start_worker(turn: Lock) -> None:
    global gpu_turn
    gpu_turn = turn
    torch.backends.cudnn.benchmark = True


def time_problem(problem: Problem) -> Timed:
    """Workers compile side by side, and take turns at the GPU."""
    spec = problem.spec()
    with gpu_turn:
        torch.manual_seed(0)
        operands, keywords = problem.arguments()
        torch.cuda.synchronize()
    plan = spec.plan(*operands, **keywords)
    plan.compile()
    with gpu_turn:
        is_right = problem.agrees(spec(*operands, **keywords), *problem.expected(*operands))
        calls = [lambda: spec(*operands, **keywords), lambda: problem.peer(*operands)]
        ours, peers = map(statistics.median, interleaved(calls, rounds=3, round_seconds=ROUND_SECONDS))
        torch.cuda.empty_cache()
    return Timed(problem, plan.name, ours, peers, is_right)


def print_distribution(times: Sequence[Timed]) -> None:
    ratios = defaultdict(list)
    for timed in sorted(times, key=lambda timed: type(timed.problem).__name__):
        ratios[type(timed.problem).__name__].append(timed.ratio)
    ratios["All"] = [timed.ratio for timed in times]
    bands = list(itertools.pairwise([0, *STEPS, float("inf")]))
    heads = [f"Under {STEPS[0]}", *(f"To {step}" for step in STEPS[1:]), "Above"]
    print(f"\n| Problems | Count | {' | '.join(heads)} | Geometric mean |\n|{'---|' * (len(heads) + 3)}")
    for name, values in ratios.items():
        counts = " | ".join(str(sum(low <= value < high for value in values)) for low, high in bands)
        print(f"| {name} | {len(values)} | {counts} | {statistics.geometric_mean(values):.2f} |")
    print(f"\n{sum(ratio > 0.8 for ratio in ratios['All']) / len(times):.1%} are above 0.8.")


def print_worst(times: Sequence[Timed], count: int) -> None:
    print("\n| Ratio | pytile, us | Peer, us | Problem |\n|---|---|---|---|")
    for timed in sorted(times, key=lambda timed: timed.ratio)[:count]:
        print(f"| {timed.ratio:.2f} | {timed.ours * 1e6:.0f} | {timed.peers * 1e6:.0f} | `{timed.problem}` |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300, help="of problems that take the peer 10 us or more")
    parser.add_argument("--worst", type=int, default=15, help="how many to name")
    parser.add_argument("--workers", type=int, default=8, help="processes that compile")
    parser.add_argument(
        "--csv", type=argparse.FileType("w", bufsize=1), help="a file for every problem's times and plan"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, seed {options.seed}", flush=True)

    from model_layers import MODELS, layers_of

    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    times: list[Timed] = []
    with context.Pool(options.workers, start_worker, [context.Lock()]) as pool:
        drawn = problems(options.seed, [layers_of(model) for model in MODELS])
        while len(times) < options.count:
            for timed in pool.imap(time_problem, list(itertools.islice(drawn, options.count - len(times)))):
                if options.csv:
                    csv.writer(options.csv).writerow(timed)
                if timed.peers >= SHORTEST_PEER or not timed.is_right:
                    times.append(timed)
    print_distribution(times)
    print_worst(times, options.worst)
    if wrong := [str(timed.problem) for timed in times if not timed.is_right]:
        sys.exit("WRONG RESULTS:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()
