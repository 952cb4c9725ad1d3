"""The values that `@pytile.kernel` holds for a kernel's constants: those to choose among, and those that are chosen."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

import attrs

from pytile.core.checks import plain
from pytile.core.errors import SpecError

T = TypeVar("T")


@attrs.frozen(repr=False, eq=False)
class ByName(Mapping[str, T], Generic[T]):
    """A dict that cannot change, so that no call has to look at it again."""

    _pairs: tuple[tuple[str, T], ...]

    def __getitem__(self, name: str) -> T:
        return dict(self._pairs)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __hash__(self) -> int:
        return hash(frozenset(self._pairs))

    def __repr__(self) -> str:
        return repr(dict(self._pairs))


def _hashable(field: str, name: str, value: object) -> Hashable:
    """With lists as tuples, as in a call."""
    constant = plain(value)
    try:
        hash(constant)
    except TypeError:
        raise SpecError(
            f"{field} gives {name} the value {value!r}, but a constant must be hashable; give a number or a tuple."
        ) from None
    return constant


def as_values(given: object) -> ByName[Hashable] | None:
    """The field `constants`."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise SpecError(f"constants={given!r}, but it must be a dict, such as {{'rows': 8}}.")
    return ByName(tuple((name, _hashable("constants", name, value)) for name, value in given.items()))


def with_spellings(values: Mapping[str, Hashable] | None) -> frozenset[tuple[str, Hashable, str]]:
    """For comparing specs: 1 and 1.0 are equal, and yet may give different kernels."""
    return frozenset((name, value, repr(value)) for name, value in (values or {}).items())


def as_candidates(given: object) -> ByName[tuple[Hashable, ...]] | None:
    """The field `tune`."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise SpecError(f"tune={given!r}, but it must be a dict of lists, such as {{'rows': [4, 8]}}.")
    pairs = []
    for name, values in given.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise SpecError(f"tune gives {name} the candidates {values!r}; give a list of one or more values.")
        constants = [_hashable("tune", name, value) for value in values]
        distinct = {(constant, repr(constant)): constant for constant in constants}
        pairs.append((name, tuple(distinct.values())))
    return ByName(tuple(pairs))
