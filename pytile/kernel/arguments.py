"""Splits a call's arguments into what decides the kernel (a hashable signature) and what only feeds it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pytile.core import dtypes
from pytile.core.checks import plain
from pytile.core.errors import SpecError
from pytile.kernel.binding import NUMBER, Binding
from pytile.runtime.adapters import library_of
from pytile.runtime.arrays import Layout, Place, TensorSpec, array_at, spec_layout

_FLOAT32_LIMIT = float.fromhex("0x1.ffffffp127")  # from here on, float32 rounds to infinity
_MOST_OVERLAP_WORK: Any = 100_000


class Literal(NamedTuple):
    """An argument whose value matters to the kernel."""

    value: Any
    spelling: str  # tells 1 from 1.0, and 0.0 from -0.0

    def __repr__(self) -> str:
        return self.spelling


class Arguments:
    """An array in a list is named as `ds[0]` is."""

    __slots__ = ("addresses", "arrays", "numbers", "signature")

    def __init__(
        self,
        who: str,
        names: Sequence[str],
        is_literal: Callable[[str], bool],
        args: Any,
        kwargs: Any,
        may_be_none: Collection[str] = (),
    ) -> None:
        """None is as good as leaving an argument out, except for those that `may_be_none`."""
        if len(args) > len(names):
            raise SpecError(
                f"{who} takes {', '.join(names)} by position, but got {len(args)}; pass the rest as keywords."
            )
        named = dict(zip(names, args), **kwargs)
        if len(named) < len(args) + len(kwargs):
            twice = next(name for name in names[: len(args)] if name in kwargs)
            raise SpecError(f"{who} got {twice!r} both by position and as a keyword; pass it once.")
        self.arrays: dict[str, Any] = {}
        self.addresses: dict[str, int] = {}
        self.numbers: dict[str, float] = {}
        self.signature = tuple(
            [
                (name, self._describe(name, value, is_literal))
                for name, value in named.items()
                if value is not None or name in may_be_none
            ]
        )

    def _describe(self, name: str, value: Any, is_literal: Callable[[str], bool]) -> Any:
        if (library := library_of(value.__class__)) is not None:
            self.arrays[name] = value
            layout, self.addresses[name] = library.describe(name, value)
            return layout
        if is_literal(name):
            value = plain(value)
            try:
                hash(value)
            except TypeError:
                raise SpecError(
                    f"{name}={value!r} is a constant, so it must be hashable; pass a number or a tuple."
                ) from None
            return Literal(value, repr(value))
        if isinstance(value, float | Real | np.bool_) or (
            isinstance(value, np.generic) and dtypes.is_float(value.dtype)
        ):
            number = float(value)
            self.numbers[name] = math.copysign(math.inf, number) if abs(number) >= _FLOAT32_LIMIT else number
            return NUMBER
        if isinstance(value, TensorSpec):
            return spec_layout(value)
        if isinstance(value, list | tuple):
            return tuple(self._describe(f"{name}[{at}]", item, is_literal) for at, item in enumerate(value))
        raise SpecError(f"{name} is a {type(value).__name__}; pass a NumPy array, a tensor or a real number.")


def layouts(signature: Any) -> Iterator[tuple[str, Layout]]:
    for name, value in signature:
        if isinstance(value, Layout):
            yield name, value
        elif type(value) is tuple:
            yield from layouts((f"{name}[{at}]", item) for at, item in enumerate(value))


def common_place(signature: Any) -> Place:
    places = {layout.place: name for name, layout in reversed(list(layouts(signature))) if layout.library}
    if len(places) > 1:
        where = " and ".join(
            f"{name} is on {f'GPU {place[1]}' if place else 'the host'}" for place, name in places.items()
        )
        raise SpecError(f"{where}; move all the arrays to one device.")
    return next(iter(places), None)


def check_overlaps(binding: Binding, addresses: Mapping[str, int], workspace: tuple[Layout, int] | None = None) -> None:
    """Blocks run in any order, so nothing that is written may share a byte with another argument."""
    arrays = {name: (view.layout, addresses[name]) for name, view in binding.views.items() if name in addresses}
    written = [name for name in arrays if binding.views[name].role != "input"]
    if workspace:
        arrays["workspace"] = workspace
        written.append("workspace")
    spans = {name: (at + layout.extent[0], at + layout.extent[1]) for name, (layout, at) in arrays.items()}
    for output in written:
        for name, (start, stop) in spans.items():
            if name == output or max(start, spans[output][0]) >= min(stop, spans[output][1]):
                continue
            if (name, output) in binding.in_place and addresses[name] == addresses[output]:
                one, other = binding.views[name], binding.views[output]
                alike = all(a == b or b is None for a, b in zip(one.strides, other.strides))
                if alike and one.layout.dtype.itemsize == other.layout.dtype.itemsize:
                    continue
            try:  # only addresses are compared, so this is safe for device memory too
                overlaps = np.shares_memory(array_at(*arrays[name]), array_at(*arrays[output]), _MOST_OVERLAP_WORK)
            except np.exceptions.TooHardError:
                overlaps = True
            if overlaps:
                raise SpecError(
                    f"{output} overlaps {name}, so elements could be overwritten before they are read; "
                    f"pass a separate array as {output}, or a copy of {name}."
                )
