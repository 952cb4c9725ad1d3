"""The candidates of a `@pytile.kernel`: each combination of the values in its `tune`, traced for one call."""

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, cast

from pytile.core.errors import PytileError, SpecError
from pytile.kernel.call import Call
from pytile.kernel.constants import with_spellings
from pytile.kernel.decorator import Kernel, defaults_of
from pytile.kernel.passed import Passed
from pytile.kernel.spec import call_without_advice

_MOST_REASONS = 12  # in one error


def spelt(value: object) -> str:
    """The same in every process."""
    return re.sub(r" at 0x\w+", "", repr(value))


def name_of(candidate: Kernel) -> str:
    values = ", ".join(f"{name}={spelt(value)}" for name, value in (candidate.constants or {}).items())
    return f"{candidate.kernel_name}({values})"


def kernel_in(call: Call) -> Kernel:
    return cast(Kernel, call.kernel.spec)


class LeftOut(NamedTuple):
    name: str
    reason: str
    is_wrong: bool  # it ran, and differs from the reference


class Candidates:
    """Each is the kernel with every tuned constant in its `constants`. Those that the caller gave stay as given."""

    def __init__(self, spec: Kernel, passed: Passed) -> None:
        self.spec = spec
        self.passed = passed
        self.left_out: dict[Hashable, LeftOut] = {}  # by their constants
        self._first_error: Exception | None = None
        tune, arguments = spec.tune or {}, passed.arguments
        in_the_call = {name: arguments.constant(name) for name in tune if name in arguments}
        self.given = {**(spec.constants or {})}
        self.given |= {name: value for name, value in in_the_call.items() if value is not None}
        defaults = defaults_of(spec)
        self.open = {
            name: sorted(values, key=lambda value: repr(value) != repr(defaults[name]))  # the default first
            for name, values in tune.items()
            if name not in self.given
        }

    def choices(self) -> Iterator[dict[str, Hashable]]:
        return (dict(zip(self.open, values)) for values in itertools.product(*self.open.values()))

    def traced(self, choice: Mapping[str, Hashable]) -> Call | None:
        """None if the candidate is refused."""
        candidate = self.spec.replace(constants={**self.given, **choice})
        try:
            call = call_without_advice(candidate, self.passed)
            call.check("gpu", None, None)
        except Exception as error:  # a kernel may also refuse a value by its own `assert` or `raise`
            self._first_error = self._first_error or error
            self.leave_out(candidate, str(error) if isinstance(error, PytileError) else repr(error))
            return None
        return call

    def leave_out(self, candidate: Kernel, reason: str, is_wrong: bool = False) -> None:
        self.left_out[with_spellings(candidate.constants)] = LeftOut(name_of(candidate), reason, is_wrong)

    def none_is_left(self) -> SpecError:
        left_out = self.left_out.values()
        lines = [f"no candidate of {self.spec.kernel_name} can be chosen; mend it, or list other values in tune."]
        lines += [f"  {each.name}: {each.reason}" for each in itertools.islice(left_out, _MOST_REASONS)]
        if len(left_out) > _MOST_REASONS:
            lines.append(f"  and {len(left_out) - _MOST_REASONS} more.")
        if any(each.is_wrong for each in left_out):
            lines.append("If the kernel is meant to round more than its arrays do, give @pytile.kernel a tolerance.")
        error = SpecError("\n".join(lines))
        error.__cause__ = self._first_error
        return error
