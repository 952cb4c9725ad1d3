"""An operand of Hopper's pipeline: its stages in LDS, and whether TMA or the producer's threads fill them."""

import math
from collections.abc import Sequence

from pytile import lang
from pytile.gemm.pipelines.layouts import copy_distribution
from pytile.gemm.pipelines.warp_specialized_turning import (
    must_be_turned,
    why_not_turned,
)
from pytile.gemm.shape import TileGemmShape


def lds_axis(view: lang.TensorView) -> int:
    """The operand's contiguous axis in LDS. wgmma reads only 16-bit elements transposed."""
    return 0 if lang.contiguous_axis(view) == 0 and view.dtype.itemsize == 2 else 1


def box_axis(view: lang.TensorView) -> int:
    """The contiguous axis of the boxes that TMA would bring."""
    return 0 if must_be_turned(view) else lds_axis(view)


def why_gathered(view: lang.TensorView, lengths: tuple[int, int]) -> str | None:
    """Why the producer's threads must copy an operand; None if TMA can bring it."""
    if must_be_turned(view):
        return why_not_turned(lengths) or lang.why_no_bulk_copy(view, lengths)
    if lang.contiguous_axis(view) == 0 and lds_axis(view) == 1:
        return f"its {8 * view.dtype.itemsize}-bit elements have to be transposed"
    return lang.why_no_bulk_copy(view, lengths)


def is_copied_in_vectors(view: lang.TensorView) -> bool:
    """Whether the producer can gather it straight to LDS, 16 bytes at a time, and not through its registers."""
    axis = lds_axis(view)
    if lang.is_computed(view):
        return False
    return view.dtype.itemsize < 4 and lang.contiguous_axis(view) == axis and lang.vector_bytes(view, axis - 2) == 16


def shared_axis(view: lang.TensorView, rows: int, sharers: int) -> int:
    """Along which the blocks of a cluster cut a tile. Each fetches whole panels, or whole groups of 8 rows."""
    return 1 if box_axis(view) == 0 and rows % (sharers * math.gcd(64, rows)) else 0


def gathered_together(views: Sequence[lang.TensorView], causes: Sequence[str | None]) -> list[str | None]:
    """Why A and B are gathered, given each one's own cause. A producer that gathers has no warp left to turn tiles."""
    beside = "its 32-bit elements have to be transposed, while the other operand is gathered" if any(causes) else None
    return [cause or (beside if must_be_turned(view) else None) for view, cause in zip(views, causes)]


def gathered(shape: TileGemmShape, a: lang.TensorView, b: lang.TensorView) -> list[str | None]:
    m, n, k = shape.block_tile
    return gathered_together((a, b), (why_gathered(a, (m, k)), why_gathered(b, (n, k))))


class StagedOperand:
    """A or B, and its stages in LDS."""

    def __init__(
        self,
        name: str,
        view: lang.TensorView,
        lengths: tuple[int, int],
        stages: int,
        sharers: int,
        is_streamed: bool,
        is_gathered: bool,
    ) -> None:
        self.lengths = lengths
        self.nbytes = math.prod(lengths) * view.dtype.itemsize
        self.is_gathered = is_gathered
        self.is_turned = must_be_turned(view) and not is_gathered
        self.is_async = self.is_gathered and is_copied_in_vectors(view)
        self._shared_axis = shared_axis(view, lengths[0], sharers)
        self.sharers = sharers  # blocks that each fetch a part of a tile for all
        self.is_streamed = is_streamed
        self.is_tf32 = view.dtype.itemsize == 4  # rounded on its way to LDS, as wgmma would only cut the low bits off
        layout = lang.make_panel_lds_descriptor(lengths, view.dtype.itemsize, lds_axis(view))
        self._lds = lang.allocate_lds(layout, view.dtype, name, stages)

    def stage(self, number: lang.Index) -> lang.TileWindow:
        return lang.make_tile_window(self._lds.stage(number), self.lengths)

    @property
    def _part(self) -> tuple[int, int]:
        """Of a tile, which the producer's threads gather at a time."""
        return math.gcd(self.lengths[0], 64), self.lengths[1]

    def view_for_item(self, first: lang.TileWindow) -> lang.TensorView:
        """With the numbers of gathered rows in registers, where they stay for all the item's steps."""
        view = first.view
        for top in range(0, self.lengths[0], self._part[0]) if self.is_async else ():
            part = lang.make_tile_window(view, self._part, first.at((top, 0)).origin)
            view = lang.load_gathered_rows(part, copy_distribution(self._part, view, lds_axis(view)))
        return view

    def gather(self, stage: lang.Index, source: lang.TileWindow) -> None:
        destination, rows, part = self.stage(stage), self.lengths[0], self._part
        in_lds = lds_axis(source.view)
        distribution = copy_distribution(part, source.view, in_lds)
        if self.is_async:
            for first in range(0, rows, part[0]):
                lang.async_load_tile(destination.at((first, 0), part), source.at((first, 0), part), distribution)
            return
        for top in lang.range(0, rows, part[0], name="top"):
            tile = lang.load_tile(source.at((top, 0), part), distribution=distribution)
            if self.is_tf32:
                tile = lang.round_to_tf32(tile)
            lang.store_tile_along(destination.at((top, 0), part), tile, in_lds)

    def own_share(self, window: lang.TileWindow) -> lang.TileWindow:
        """The part of a tile that this block fetches by TMA."""
        start: list[lang.Index] = [0, 0]
        lengths = list(self.lengths)
        lengths[self._shared_axis] //= self.sharers
        start[self._shared_axis] = lang.cluster_rank() % self.sharers * lengths[self._shared_axis]
        return window.at(start, lengths)
