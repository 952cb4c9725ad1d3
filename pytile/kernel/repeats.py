"""The short way for a call that has been made before, with the same arguments at the same addresses.

Every check has passed once and would pass again, so only the new arrays and the launch are left.
"""

import operator
import os
from collections.abc import Callable
from typing import Any

from pytile.kernel.arguments import Arguments
from pytile.kernel.call import Call
from pytile.kernel.workspace import refusing
from pytile.runtime.adapters import library_of

_MOST_REPEATS = 4096
_MOST_PACKED = 16
# The dict behind os.environ, whose own `get` takes a microsecond to miss.
_ENVIRONMENT, _MODE = os.environ._data, os.environ.encodekey("PYTILE_MODE")  # type: ignore[attr-defined]


def _each(values: Any) -> Any:
    return values.__class__, *[_fingerprints[value.__class__](value) for value in values]


class _Fingerprints(dict[type, Callable[[Any], Any]]):
    """For each type, a function that reads all that a call could depend on. Other types raise KeyError."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        library = library_of(kind)
        if not (found := _each if issubclass(kind, list | tuple) else library and library.fingerprint):
            raise KeyError(kind)
        self[kind] = found
        return found


# Numbers go by their spelling, which tells 1 from 1.0, and 0.0 from -0.0.
_fingerprints = _Fingerprints(dict.fromkeys((float, int, bool, str, type(None)), repr))


def fingerprint(args: Any, kwargs: Any) -> Any:
    """None if the call has to go the long way."""
    if _ENVIRONMENT.get(_MODE):
        return None
    try:
        values = (*args, *kwargs.values()) if kwargs else args
        return (*[_fingerprints[value.__class__](value) for value in values], *kwargs)
    except (KeyError, RuntimeError):
        return None


class Repeat:
    def __init__(self, call: Call, arguments: Arguments, names: list[str]) -> None:
        """`names` has one for each argument, in the order in which they are passed."""
        self._call, self._addresses, self._numbers = call, dict(arguments.addresses), arguments.numbers
        self._library, self._place, self._launch = call.library, call.place, call.loaded.launcher.launch
        self._fresh = call.fresh
        self._makers = [call.library.maker(layout) for layout in self._fresh.values()]
        if "workspace" in self._fresh:  # it comes last
            self._makers[-1] = refusing(self._makers[-1], call.loaded.workspace_bytes, call.loaded.device)
        names = [*("" if name in self._fresh else name for name in names), *self._fresh]  # as in out=None
        self._first, self._overwritten = names.index(call.first), [names.index(name) for name in call.overwritten]
        self._results = operator.itemgetter(*map(names.index, call.binding.results))
        self._packed: dict[Any, Any] = {}

    def __call__(self, args: Any, kwargs: Any) -> Any:
        values, library = [*args, *kwargs.values()], self._library
        addresses: tuple[int, ...] = ()
        for at in self._overwritten:
            library.will_overwrite(values[at])
        for make in self._makers:
            array, address = make(values[self._first])
            values.append(array)
            addresses += (address,)
        packed = self._packed.get(addresses)
        if packed is None:
            if len(self._packed) >= _MOST_PACKED:
                self._packed.clear()
            own = self._addresses | dict(zip(self._fresh, addresses))
            packed = self._packed[addresses] = self._call.pack(own, self._numbers)
        self._launch(packed, library.current_stream(self._place))
        return self._results(values)


class Repeats(dict[Any, Repeat]):
    def run_first(self, key: Any, kernel: Any, args: Any, kwargs: Any, *options: Any) -> Any:
        """Goes the long way, for a spec or a plan, and keeps the short one under the key, if there is one."""
        arguments = kernel._arguments(args, kwargs)
        call = kernel._call(arguments)
        result = call.run(arguments, *options)
        if key is not None and call.can_repeat and call.binding.results:
            names = [*call.plan.spec._positional()[: len(args)], *kwargs]
            if {call.first, *call.overwritten} <= set(names):  # and not inside a list
                if len(self) >= _MOST_REPEATS:
                    self.clear()
                self[key] = Repeat(call, arguments, names)
        return result
