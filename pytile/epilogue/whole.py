"""An epilogue's function is written for the whole result, and runs on one slice at a time.

That is the same for anything that works element by element. What looks across elements, as a reduction does, needs
the slice to hold them all.
"""

import contextlib
from collections.abc import Iterator, Sequence

from pytile import lang
from pytile.core.index import Index, marked, variables
from pytile.epilogue.context import EpilogueContext
from pytile.lang.trace import T, in_reference, kernel

_IS_MACHINERY = True


class _Slice:
    def __init__(self, ctx: EpilogueContext) -> None:
        self._ctx, self.distribution, self.number = ctx, ctx.tile.distribution, ctx.access

    @property
    def origin(self) -> tuple[Index, ...]:
        origin: tuple[Index, ...] = self._ctx.out_window.origin[-2:]
        return origin

    @property
    def whole_shape(self) -> tuple[Index, ...]:
        return tuple(map(marked, self._ctx.out_window.view.shape[-2:]))

    def require_whole(self, axes: Sequence[int], what: str, may_be_padded: bool = False) -> None:
        window = self._ctx.out_window
        for axis in axes:
            size, length = window.view.shape[axis - 2], window.lengths[axis]
            fits = size <= length if may_be_padded else size == length
            lang.expect(
                variables(fits) <= kernel().host_variables and fits,
                f"{what} looks across elements, and an epilogue's function sees only {length} of the result's "
                f"{('rows', 'columns')[axis]} at a time. Reduce with ep.ReduceOp into a further output, or in a kernel "
                "of its own.",
            )

    def without_padding(self, tile: T, fill: float) -> T:
        masked: T = lang.where(self._ctx.valid, tile, fill)
        return masked


@contextlib.contextmanager
def standing_for_the_whole(ctx: EpilogueContext) -> Iterator[None]:
    if in_reference():
        yield
        return
    kernel().slice = _Slice(ctx)
    yield
    kernel().slice = None
