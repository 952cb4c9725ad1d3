"""How a problem's tiles are numbered: batch by batch, or by its groups."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pytile import lang
from pytile.core.index import Index

Sizes = tuple[Index, Index, Index, Index]  # the batch, M, N and K


class Region(NamedTuple):
    """A matrix of tiles, within a problem."""

    number: Index  # of the wanted tile among the region's
    m_tiles: Index
    n_tiles: Index
    k: Index
    batch: Index = 0
    top: Index = 0
    b_batch: Index | None = None  # where it is not `batch`
    k_start: Index | None = None  # of a group along K, which is then the batch of both operands


class Regions(Protocol):
    """Numbers a problem's tiles, of `height` x `width`."""

    def most(self, height: int, width: int) -> Index:
        """A host expression that the number of tiles does not pass."""

    def open(self, height: int, width: int) -> tuple[Index, Callable[[Index], Region]]:
        """In a kernel: the number of tiles, and a function that finds the region of each."""


class Groups(Regions, Protocol):
    """GEMMs of different sizes. The problem's views are valid once a region has been found."""

    @property
    def typical(self) -> Sequence[Index]:
        """The batch, M, N and K to choose defaults by."""

    @property
    def each(self) -> Sequence[Sequence[Index | None]]:
        """Each group's M, N and K; None where only the device knows it."""


def _lie_side_by_side(out: lang.TensorView) -> bool:
    """Whether each row of memory runs through all the batches, as it does through a convolution's groups."""
    axes = lang.strided_axes(out)
    if axes is None:
        return False
    batch_stride, row_stride = axes[0][-1].stride, axes[1][-1].stride
    return isinstance(batch_stride, int) and isinstance(row_stride, int) and 0 < batch_stride < row_stride


class Batches:
    """The regions of a problem without groups. Batches that share rows of memory take turns, tile by tile."""

    def __init__(self, out: lang.TensorView, sizes: Sizes) -> None:
        self._count, self._m, self._n, self._k = sizes
        self._take_turns = _lie_side_by_side(out)

    def tile_number(self, batch: Index, within: Index, each: Index) -> Index:
        """The inverse of what `open` finds, with `each` tiles in a batch."""
        return within * self._count + batch if self._take_turns else batch * each + within

    def most(self, height: int, width: int) -> Index:
        return self._count * lang.ceil_div(self._m, height) * lang.ceil_div(self._n, width)

    def open(self, height: int, width: int) -> tuple[Index, Callable[[Index], Region]]:
        m_tiles = lang.let("m_tiles", lang.ceil_div(self._m, height))
        n_tiles = lang.let("n_tiles", lang.ceil_div(self._n, width))

        def find(tile: Index) -> Region:
            if isinstance(self._count, int) and self._count == 1:
                return Region(tile, m_tiles, n_tiles, self._k)
            each = m_tiles * n_tiles
            if self._take_turns:
                batch, within = tile % self._count, tile // self._count
            else:
                batch, within = tile // each, tile % each
            return Region(lang.let("tile", within), m_tiles, n_tiles, self._k, lang.let("batch", batch))

        return self._count * m_tiles * n_tiles, find
