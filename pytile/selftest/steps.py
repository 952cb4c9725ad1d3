"""What a worker does with a case: checks it, or times it."""

import importlib.util
import statistics
from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np

import pytile as pt
from pytile.kernel.benchmark import Timer
from pytile.runtime.driver import Device
from pytile.selftest.case import Call, Case, Inputs
from pytile.selftest.errors import WorstError, worst_error

Verdict = Literal["passed", "skipped", "wrong", "raised", "hung", "crashed"]
_PEERS_ROUNDS = 9  # as `pt.benchmark` takes


@attrs.frozen(kw_only=True)
class Outcome:
    """Of one step. It grows as the step goes on, so that a crash leaves what was known by then."""

    verdict: Verdict = "passed"
    details: str = ""
    arguments: str = ""
    kernel: str = ""
    worst: WorstError | None = None
    seconds: float | None = None
    peer_seconds: float | None = None

    @property
    def has_failed(self) -> bool:
        return self.verdict not in ("passed", "skipped")


def _described(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}".replace(" ", "")
    if isinstance(value, pt.Quantized):
        return f"{value.code_dtype}{list(value.shape)}/{value.block}".replace(" ", "")
    if isinstance(value, pt.Paged):
        return f"pages of {_described(value.pages)}"
    if isinstance(value, list):
        return f"[{', '.join(map(_described, value))}]"
    if hasattr(value, "unshuffle"):
        return f"preshuffled {_described(value.unshuffle())}"
    return repr(value)


def describe(call: Call) -> Outcome:
    keywords = [f"{name}={_described(value)}" for name, value in call.kwargs.items()]
    arguments = ", ".join([*map(_described, call.args), *keywords])
    return Outcome(arguments=arguments, kernel=call.spec.plan(*call.args, **call.kwargs).name)


def as_list(returned: object) -> list[np.ndarray]:
    return [np.asarray(array) for array in (returned if isinstance(returned, Sequence) else [returned])]


def make_call(case: Case, device: Device, is_large: bool) -> Call:
    with np.errstate(all="ignore"):
        return case.make(Inputs(case.name, device.target, is_large))


def check(call: Call, described: Outcome) -> Outcome:
    with np.errstate(all="ignore"):
        references = as_list(call.expected())  # first, since the call may change an argument
    results = as_list(call.spec(*call.args, mode="gpu", **call.kwargs))
    errors = [
        worst_error(f"Result {index}" if len(results) > 1 else "The result", result, reference, call.slack)
        for index, (result, reference) in enumerate(zip(results, references, strict=True))
    ]
    faults = "\n".join(error.fault for error in errors if error.fault)
    worst = max(errors, key=lambda error: error.share)
    return attrs.evolve(described, verdict="wrong" if faults else "passed", details=faults, worst=worst)


def time_alone(call: Call, described: Outcome) -> Outcome:
    return attrs.evolve(described, seconds=pt.benchmark(call.spec, *call.args, **call.kwargs).seconds)


def time_peer(peer: str, call: Call, device: Device, timed: Outcome) -> Outcome:
    """Whatever goes wrong in PyTorch is noted, and is no failure of the case."""
    if importlib.util.find_spec("torch") is None:
        return attrs.evolve(timed, details="PyTorch is not installed.")
    try:
        from pytile.selftest import peers

        if not peers.sees(device):
            return attrs.evolve(timed, details="PyTorch does not see this GPU.")
        args = [peers.as_tensor(value, "cuda") for value in call.args]
        kwargs = {name: peers.as_tensor(value, "cuda") for name, value in call.kwargs.items()}
        timer = Timer(device, getattr(peers, peer)(call.spec, *args, **kwargs), stream=0)
        return attrs.evolve(timed, peer_seconds=statistics.median(timer.round() for _ in range(_PEERS_ROUNDS)))
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return attrs.evolve(timed, details=f"PyTorch raised {type(error).__name__}: {first_line}")
