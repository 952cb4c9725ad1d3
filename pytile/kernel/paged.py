"""`Paged`, the wrapper whose arrays an operator binds itself."""

from collections.abc import Mapping

import attrs

from pytile.core.dtypes import I32, I64
from pytile.core.errors import SpecError
from pytile.kernel.wrappers import Form, Wrapper, can_check_arrays, outline_of, tagged_like
from pytile.runtime.arrays import ArrayLayout


@attrs.frozen
class PagedForm(Form):
    @property
    def title(self) -> str:
        return "pt.Paged"

    def describe(self, layouts: Mapping[str, ArrayLayout]) -> ArrayLayout:
        pages = layouts["pages"]
        (_, heads, page_length, size), (batch, page_count) = pages.shape, layouts["table"].shape
        return tagged_like((batch, heads, page_count * page_length, size), pages.dtype, pages)


_PAGED = PagedForm()  # torch.compile could not trace its making


def _check_paged(pages: object, table: object) -> None:
    stored, numbers = outline_of("Paged: pages", pages), outline_of("Paged: table", table)
    if len(stored.shape) != 4:
        raise SpecError(f"Paged: pages has the shape {stored.shape}; pass a view of [page, head, position, size].")
    if len(numbers.shape) != 2 or numbers.dtype not in (I32, I64):
        raise SpecError(
            f"Paged: table is {numbers.dtype} of the shape {numbers.shape}; pass [batch, pages of a sequence], of "
            "int32 or int64."
        )


class Paged(Wrapper):
    """Stands for a [batch, head, position, size] array whose positions lie in pages, as a cache of keys or values does.

    `pages` is [page, head, position, size]. `table` is [batch, pages of a sequence], of int32 or int64, and lists each
    sequence's pages in order. Several may share one table.
    """

    def __init__(self, pages: object, table: object) -> None:
        if can_check_arrays():
            _check_paged(pages, table)
        self.form = _PAGED
        self.arrays = {"pages": pages, "table": table}

    @property
    def pages(self) -> object:
        return self.arrays["pages"]

    @property
    def table(self) -> object:
        """Its contents may change between calls. For another array, make another `Paged`."""
        return self.arrays["table"]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it stands for."""
        return self.form.describe({part: outline_of(part, array) for part, array in self.arrays.items()}).shape

    def __repr__(self) -> str:
        return f"Paged(shape={self.shape}, page_length={outline_of('pages', self.pages).shape[2]})"
