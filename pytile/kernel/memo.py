"""What a spec remembers: its entries, its choices and its traces."""

import functools
from collections.abc import Hashable, Mapping

import attrs

from pytile.core.bounded_dicts import remember
from pytile.ir.program import Program
from pytile.kernel.captures import Captures
from pytile.kernel.digest import Digest, digest
from pytile.kernel.entries import Entries
from pytile.kernel.launcher import Launcher
from pytile.kernel.operator import Bucket, OperatorBase, check_class
from pytile.kernel.plan import Plan
from pytile.kernel.reading import Reading
from pytile.kernel.symbols import HostVariables
from pytile.kernel.traced import TracedKernel
from pytile.kernel.warning import warn_of_retracing
from pytile.runtime.device import Device

_MOST_PASSING = 256  # of what may never be asked for again, as it has a caller's new lambda or a repr that has changed


@attrs.define(slots=False)
class Trace:
    """The latest trace of some fields, for some kind."""

    kernel: TracedKernel
    program: Program  # before it was lowered
    changed_state: bool = False  # which the trace itself did
    plan: Plan | None = None  # the latest that was asked for

    @functools.cached_property
    def digest(self) -> Digest:
        """Most specs are never traced again, and never pay for it."""
        return digest(self.program)


@attrs.define
class Choices:
    """For one kind on one card, while a reading holds. Calls in equal buckets get the same kernel."""

    reading: Reading
    variables: HostVariables
    buckets: Mapping[str, Bucket]
    by_bucket: dict[tuple[int, ...], Trace] = attrs.Factory(dict)
    by_fields: dict[Hashable, Trace] = attrs.Factory(dict)
    launchers: dict[Device, dict[tuple[int, ...], Launcher]] = attrs.Factory(dict)

    def forget_buckets(self) -> None:
        """Their kernels stay, under their fields."""
        self.by_bucket.clear()
        for launchers in self.launchers.values():
            launchers.clear()


class State:
    """All that holds for as long as nothing changes that the spec's Python can reach."""

    def __init__(self, spec: OperatorBase) -> None:
        check_class(spec)
        self.captures = Captures(spec, "spec")
        self.entries = Entries()
        self._lasting: dict[Hashable, Choices] = {}
        self._passing: dict[Hashable, Choices] = {}

    def find(self, key: Hashable, objects: Mapping[str, object]) -> Choices | None:
        choices = (self._passing if objects else self._lasting).get(key)
        return choices if choices and choices.reading.holds_for(objects) else None

    def keep(self, key: Hashable, choices: Choices) -> None:
        if choices.reading.objects or not choices.reading.is_watchable:
            remember(self._passing, key, choices, _MOST_PASSING)
        else:
            self._lasting[key] = choices


class Memo:
    """A copy or a pickle of the spec starts with an empty one."""

    is_opaque_to_traces = True

    def __init__(self) -> None:
        self.state: State | None = None
        self.traces: dict[Hashable, Trace] = {}  # so that an equal trace is not lowered, compiled and loaded again
        self.attached: dict[str, object] = {}  # by later layers, to last as long as the spec does
        self._has_warned = False

    def __reduce__(self) -> tuple[type["Memo"], tuple[()]]:
        return Memo, ()

    def current_state(self, spec: OperatorBase) -> State:
        state = self.state
        if state is None or state.captures.changed():
            state = self.state = State(spec)
            for trace in list(self.traces.values()):
                trace.plan = None  # its entries may bind as the spec no longer does
        return state

    def keep_trace(self, key: Hashable, trace: Trace) -> None:
        remember(self.traces, key, trace, _MOST_PASSING)

    def warn_once(self, kernel: str, reading: Reading, changed_state_before: bool) -> None:
        """After a trace, if the next call will need one too. A trace may fill a cache, or import a module, once."""
        if self._has_warned:
            return
        for captures in reading.captures:
            change = captures.watches.first_change() if captures.changed() else None
            unwatchable = (captures.anew() if change and captures.unwatchable else captures).unwatchable
            if unwatchable:
                cause = f"{unwatchable.site} cannot be watched for changes, as it leads to {unwatchable.what}"
            elif change and changed_state_before:
                cause = f"each trace changes {change}, which the next one reads"
            else:
                continue
            self._has_warned = True
            warn_of_retracing(kernel, cause)
            return
