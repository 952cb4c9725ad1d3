"""Guards a user's function that is written for a whole operand, and is traced on a tile that has no place in it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import attrs

from pytile.core.origin import refuse
from pytile.lang.tile import Tile
from pytile.lang.trace import T, kernel
from pytile.layout.distribution import TileDistribution

_IS_MACHINERY = True


@attrs.define(eq=False)
class _SomeElements:
    """A `Slice` of which nothing may be asked."""

    who: str
    distribution: TileDistribution
    number: int

    def _refuse(self, what: str) -> NoReturn:
        refuse(f"{self.who} works element by element, so it cannot use {what}; pass what it needs as an array.")

    @property
    def origin(self) -> NoReturn:
        self._refuse("coordinates")

    @property
    def whole_shape(self) -> NoReturn:
        self._refuse("a shape")

    def require_whole(self, axes: Sequence[int], what: str, may_be_padded: bool = False) -> None:
        self._refuse(what)

    def without_padding(self, tile: T, fill: float) -> T:
        return tile


@contextlib.contextmanager
def element_by_element(who: str, values: object) -> Iterator[None]:
    """Refuses, inside it, whatever would depend on how a larger array was cut into tiles, and lookups of tiles.

    `who` names the function in errors. `values` is its tile, or in a reference its array.
    """
    if not isinstance(values, Tile) or values.distribution is None:
        yield
        return
    trace = kernel()
    outer = trace.slice, trace.refuses_lookups
    trace.slice = _SomeElements(who, values.distribution, number=-trace.op_count)
    trace.refuses_lookups = True
    yield
    trace.slice, trace.refuses_lookups = outer
