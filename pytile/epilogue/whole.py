"""An epilogue's function is written for the whole result, and runs on one slice at a time.

That is the same for anything that works element by element. What looks across elements, as a reduction does, needs
the slice to hold them all.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import attrs

from pytile import lang
from pytile.core.index import Index, marked, variables
from pytile.lang.trace import T, kernel

_IS_MACHINERY = True


@attrs.define(eq=False)
class SliceOfResult:
    """What `lang` is told of the slice. See `Slice` in lang/trace.py."""

    window: lang.TileWindow  # the result's
    distribution: lang.TileDistribution
    number: int
    valid: Callable[[], lang.Tile]  # traces the mask of the elements that lie inside the result

    @property
    def origin(self) -> tuple[Index, ...]:
        kernel().has_looked_around = True
        return self.window.origin[-2:]

    @property
    def whole_shape(self) -> tuple[Index, ...]:
        kernel().has_looked_around = True
        return tuple(map(marked, self.window.view.shape[-2:]))

    def require_whole(self, axes: Sequence[int], what: str, may_be_padded: bool = False) -> None:
        kernel().has_looked_around = True
        for axis in axes:
            size, length = self.window.view.shape[axis - 2], self.window.lengths[axis]
            fits = size <= length if may_be_padded else size == length
            lang.expect(
                variables(fits) <= kernel().host_variables and fits,
                f"{what} looks across elements, and an epilogue's function sees only {length} of the result's "
                f"{('rows', 'columns')[axis]} at a time. Reduce with ep.ReduceOp into a further output, or in a kernel "
                "of its own.",
            )

    def without_padding(self, tile: T, fill: float) -> T:
        assert isinstance(tile, lang.Tile)  # a type that lang/trace.py comes too early to name
        return cast("T", lang.where(self.valid(), tile, fill))


@contextlib.contextmanager
def standing_for_the_whole(part: SliceOfResult) -> Iterator[None]:
    kernel().slice = part
    yield
    kernel().slice = None
