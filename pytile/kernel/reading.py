"""The state of Python in which something was traced, and whether it still holds."""

import types
from collections.abc import Mapping

import attrs

from pytile.kernel import lookup, watchable
from pytile.kernel.arguments import Arguments, Constant, described_in, wrappers_in
from pytile.kernel.captures import Captures
from pytile.kernel.names import Part

_MOST_DEPTH = 8
USERS_CODE = "decode()"  # names a wrapper's function, as if it were one of its parts


def _is_plain(value: object) -> bool:
    return type(value) in watchable.ATOMS or (type(value) is tuple and all(map(_is_plain, value)))


def objects_in(arguments: Arguments) -> dict[str, object]:
    """The constants, and the wrappers' functions, that may hold more than `==` and `repr` show."""
    constants = {name: each.value for name, each in described_in(arguments).items() if isinstance(each, Constant)}
    constants |= {Part(name, USERS_CODE): each.form.users_code for name, each in wrappers_in(arguments).items()}
    return {name: value for name, value in constants.items() if not _is_plain(value)}


def _are_alike(one: object, other: object, depth: int = 0) -> bool:
    """Whether two watchable values hold the same, as `Config(64)` does each time that it is made."""
    if one is other or (watchable.is_opaque(type(one)) and type(one) is type(other)):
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


class Reading:
    """Made before a trace, of a spec and of the objects among a call's constants."""

    def __init__(self, of_spec: Captures, objects: dict[str, object]) -> None:
        self.objects = objects
        self._of_objects = [Captures(value, name) for name, value in objects.items()]
        self.captures = [of_spec, *self._of_objects]
        self.is_watchable = not any(captures.unwatchable for captures in self.captures)

    def changed(self) -> bool:
        return any(captures.changed() for captures in self.captures)

    def holds_for(self, objects: Mapping[str, object]) -> bool:
        """Whether a trace with these objects would be the same, if the spec's own captures hold."""
        if not self.is_watchable or any(captures.changed() for captures in self._of_objects):
            return False
        return list(self.objects) == list(objects) and _are_alike([*self.objects.values()], [*objects.values()])
