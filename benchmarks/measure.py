"""Checks a result, and times it beside its peers."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence

import torch

ROUNDS = 7
ROUND_SECONDS = 0.03
CYCLES_PER_SECOND = 2e9  # no less than the card's
UNIT_ROUNDOFF = {torch.float32: 2.0**-24, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


@dataclasses.dataclass
class Case:
    name: str
    ours: functools.partial[torch.Tensor]  # a spec with its arguments
    peers: dict[str, Callable[[], object]]  # the fastest one counts
    check: Callable[[torch.Tensor], bool]
    group: str = ""  # cases of one group also get a mean of their own
    beside: dict[str, Callable[[], object]] = dataclasses.field(default_factory=dict)  # shown, but not counted
    check_peer: Callable[[torch.Tensor], bool] | None = None
    host_seconds: float = 0  # that a call may take on the host, if that is more than clearing L2 hides


def within_tolerance(
    result: torch.Tensor, expected: torch.Tensor, magnitude: torch.Tensor, slack: float = 2.0**-18
) -> bool:
    """`magnitude` is the sum of the products' sizes, times the epilogue's slope. A NaN fails."""
    tiny = torch.finfo(result.dtype).smallest_normal * torch.finfo(result.dtype).eps
    bound = UNIT_ROUNDOFF[result.dtype] * expected.abs() + slack * magnitude + tiny
    return result.shape == expected.shape and bool(((result.double() - expected).abs() <= bound).all())


def roughly_equal(result: torch.Tensor, expected: torch.Tensor, axis: int = -1, tolerance: float = 2.0**-4) -> bool:
    """Each vector along `axis` is off by at most that part of its length. The default is for peers. A NaN fails."""
    if result.shape != expected.shape:
        return False
    return bool(((result - expected).norm(dim=axis) <= tolerance * expected.norm(dim=axis)).all())


def _times(call: Callable[[], object], count: int, flush: torch.Tensor, pause: float) -> list[float]:
    """Seconds by device events. Clearing a buffer first empties L2, and keeps the GPU busy while the host launches.

    Before that, the GPU spins for `pause` seconds.
    """
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        if pause:
            torch.cuda._sleep(int(pause * CYCLES_PER_SECOND))
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


def interleaved(
    calls: Sequence[Callable[[], object]],
    rounds: int = ROUNDS,
    round_seconds: float = ROUND_SECONDS,
    host_seconds: float = 0,
) -> list[list[float]]:
    """Each call's median in each round. The card throttles as it warms, so the calls take turns at going first."""
    flush = torch.empty(2**27, dtype=torch.int32, device="cuda")
    estimates = [min(_times(call, 3, flush, host_seconds)) for call in calls]
    # While the GPU takes longer over a turn than the host does, it never waits for a launch between two events.
    pause = max(0, host_seconds - min(estimates))
    counts = [max(5, int(round_seconds / (seconds + pause + 2e-4))) for seconds in estimates]
    medians: list[list[float]] = [[] for _ in calls]
    for number in range(rounds):
        for turn in range(len(calls)):
            at = (turn + number) % len(calls)
            medians[at].append(statistics.median(_times(calls[at], counts[at], flush, pause)))
    return medians
