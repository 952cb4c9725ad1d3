"""Times pytile's default specs beside their peers, on a GPU, with PyTorch.

Usage: python benchmarks/run.py [suite ...]

A ratio is the peer's time over ours, so above 1 is a win: the median over the rounds, then their range.
The suite int4 needs the package humming-kernels, and moe and rows need liger-kernel.
"""

import statistics
import sys
from collections import defaultdict

import attention_suite
import everyday_suites
import gradients_suite
import language_suite
import model_suites
import moe_suite
import rows_suite
import suites
import torch
from measure import Case, interleaved

SUITES = suites.SUITES | everyday_suites.SUITES | language_suite.SUITES | model_suites.SUITES | moe_suite.SUITES
SUITES |= rows_suite.SUITES
SUITES |= attention_suite.SUITES | gradients_suite.SUITES


def wrong_results(case: Case) -> list[str]:
    wrong = [] if case.check(case.ours()) else ["pytile"]
    if case.check_peer:
        wrong += [key for key, peer in case.peers.items() if not case.check_peer(peer())]
    return wrong


def run_suite(name: str) -> bool:
    ratios, right = defaultdict(list), True
    print(f"\n{name}\n\n| Case | Ratio | Range | pytile, us | Others, us |\n|---|---|---|---|---|")
    for case in SUITES[name]():
        if wrong := wrong_results(case):
            print(f"| {case.name} | WRONG RESULT of {' and '.join(wrong)} | | | |", flush=True)
            right = False
            continue
        calls = [case.ours, *case.peers.values(), *case.beside.values()]
        ours, *rest = interleaved(calls, host_seconds=case.host_seconds)
        times = dict(zip([*case.peers, *case.beside], rest))
        peer = min(case.peers, key=lambda key: statistics.median(times[key]))
        by_round = {key: [theirs / own for theirs, own in zip(seconds, ours)] for key, seconds in times.items()}
        ratio = statistics.median(by_round[peer])
        for group in filter(None, ("all", case.group)):
            ratios[group].append(ratio)
            for key in case.beside:
                ratios[f"{group}, against {key}"].append(statistics.median(by_round[key]))
        others = ", ".join(f"{key} {statistics.median(seconds) * 1e6:.1f}" for key, seconds in times.items())
        spread, own = f"{min(by_round[peer]):.2f}-{max(by_round[peer]):.2f}", statistics.median(ours) * 1e6
        print(f"| {case.name} | {ratio:.2f} | {spread} | {own:.1f} | {others} |", flush=True)
    for group, values in ratios.items():
        print(f"| Geometric mean, {group} | {statistics.geometric_mean(values):.3f} | | | |")
    return right


def main() -> int:
    if not set(sys.argv[1:]) <= SUITES.keys() or not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a GPU. The suites are {', '.join(SUITES)}.")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    results = [run_suite(name) for name in sys.argv[1:] or SUITES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
