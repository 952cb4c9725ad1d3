"""What a spec remembers of its calls, and whether that still holds."""

import functools
import types
from collections.abc import Hashable
from typing import TYPE_CHECKING

import attrs

from pytile.ir.program import Program
from pytile.kernel import lookup, watchable
from pytile.kernel.arguments import Literal
from pytile.kernel.binding import Binding
from pytile.kernel.call import Call
from pytile.kernel.captures import Captures
from pytile.kernel.digest import digest
from pytile.kernel.plan import MOST_CALLS, Plan
from pytile.kernel.repeats import Repeats
from pytile.kernel.warning import warn_of_retracing

if TYPE_CHECKING:
    from pytile.kernel.spec import KernelSpec

Signature = tuple[tuple[str, object], ...]
_MOST_PASSING_PLANS = 256
_MOST_DEPTH = 8


def _is_plain(value: object) -> bool:
    return type(value) in watchable.ATOMS or (type(value) is tuple and all(map(_is_plain, value)))


def objects_in(signature: Signature) -> dict[str, object]:
    """The constants that may hold more than `==` and `repr` show."""
    return {name: value.value for name, value in signature if type(value) is Literal and not _is_plain(value.value)}


def _are_alike(one: object, other: object, depth: int = 0) -> bool:
    """Whether two watchable values hold the same, as `Config(64)` does each time that it is made."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other) or depth > _MOST_DEPTH:
        return False
    if kind in watchable.ATOMS:
        return repr(one) == repr(other)
    ones, others = _parts(one), _parts(other)
    if ones is None or others is None or len(ones) != len(others):
        return False
    return all(_are_alike(part, counterpart, depth + 1) for part, counterpart in zip(ones, others))


def _parts(value: object) -> list[object] | None:
    if type(value) is types.MethodType:
        return [value.__func__, value.__self__]
    if type(value) is dict:
        return [*value, *value.values()]
    if type(value) in (tuple, list, frozenset) and isinstance(value, tuple | list | frozenset):
        return [*value]
    if attrs.has(kind := type(value)) and watchable.is_own(kind):  # and not what it has worked out from them
        return [getattr(value, field.name) for field in attrs.fields(kind)]
    if all(map(watchable.is_readable, type(value).__mro__[:-1])) and type(value) is not object:
        slots = [getattr(value, name, None) for name in lookup.slots(type(value))]
        return [getattr(value, "__dict__", None), *slots]
    return None


@attrs.define
class Reading:
    """The state of Python in which something was traced."""

    of_spec: Captures
    objects: dict[str, object]
    of_objects: list[Captures]
    has_constants: bool

    @staticmethod
    def of(captures: Captures, signature: Signature) -> "Reading":
        objects = objects_in(signature)
        of_objects = [Captures(value, name) for name, value in objects.items()]
        return Reading(captures, objects, of_objects, any(type(value) is Literal for _, value in signature))

    def changed(self) -> bool:
        return any(captures.changed() for captures in (self.of_spec, *self.of_objects))

    def holds(self, captures: Captures | None, signature: Signature) -> bool:
        """Whether a trace for this call would be the same. `captures` are the spec's latest."""
        if captures is not self.of_spec or self.of_spec.unwatchable or self.of_spec.changed():
            return False
        if not self.has_constants:
            return True
        for each in self.of_objects:
            if each.unwatchable or each.changed():
                return False
        objects = objects_in(signature)
        return not (objects or self.objects) or _are_alike(self.objects, objects)


@attrs.define(slots=False)
class Traced:
    plan: Plan
    trace: Program  # before it was lowered
    reading: Reading  # the latest that gave this trace

    @functools.cached_property
    def digest(self) -> bytes:
        """Most specs are never traced again, and never pay for it."""
        return digest(self.trace)


@attrs.frozen
class Known:
    """What was worked out for one signature."""

    call: Call
    reading: Reading
    binding: Binding
    choices: Hashable  # what the defaults were chosen by, beside the binding
    resolved: "KernelSpec"
    trace_changed_state: bool


class Memo:
    """A copy or a pickle of the spec starts with an empty one."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Traced] = {}
        self.calls: dict[Signature, Known] = {}
        self.repeats = Repeats()  # they hold for as long as the captures do
        self.captures: Captures | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[type["Memo"], tuple[()]]:
        return Memo, ()

    def current_captures(self, spec: object) -> Captures:
        captures = self.captures
        if captures is None or captures.changed():
            if captures is not None:
                # A new dict, since another thread may be about to add to the old one. It comes first, so that whoever
                # sees the new captures sees it too.
                self.repeats = Repeats()
            captures = self.captures = Captures(spec, "spec")
        return captures

    def keep_plan(self, key: Hashable, traced: Traced) -> None:
        if key not in self.plans and len(self.plans) >= _MOST_PASSING_PLANS:
            lasting = {other: kept for other, kept in self.plans.copy().items() if self._is_lasting(kept.reading)}
            if len(self.plans) - len(lasting) >= _MOST_PASSING_PLANS:
                self.plans, self.calls = lasting, {}
        self.plans[key] = traced

    def _is_lasting(self, reading: Reading) -> bool:
        """Otherwise its key may never come again: it has a caller's new lambda, or a repr that has since changed."""
        return reading.of_spec is self.captures and not reading.of_spec.unwatchable and not reading.objects

    def keep_call(self, signature: Signature, known: Known) -> None:
        if len(self.calls) >= MOST_CALLS:
            self.calls.clear()
        self.calls[signature] = known

    def warn_once(self, kernel: str, reading: Reading, last: Known | None) -> None:
        """After a trace, if the next call will need one too. A trace may fill a cache, or import a module, once."""
        if self._has_warned:
            return
        for captures in (reading.of_spec, *reading.of_objects):
            change = captures.watches.first_change() if captures.changed() else None
            unwatchable = (captures.anew() if change and captures.unwatchable else captures).unwatchable
            if unwatchable:
                cause = f"{unwatchable.site} cannot be watched for changes, as it leads to {unwatchable.what}"
            elif change and last and last.trace_changed_state:
                cause = f"each trace changes {change}, which the next one reads"
            else:
                continue
            self._has_warned = True
            warn_of_retracing(kernel, cause)
            return
