"""Where the tile of a copy lies in LDS: in the destination's order, and padded against bank conflicts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytile.core.index import Index, IndexOrArray, as_index, ceil_div, same
from pytile.lang.copy_tiles import Order, Sides
from pytile.lang.copy_walks import Walk
from pytile.targets import Target

_WIDEST_BYTES = 16
_PADS = 8  # that are tried on each axis
_MOST_PADDING = 1.5  # the size with them over that without


class LdsAxis(NamedTuple):
    """Strides count elements."""

    axis: int
    side: int
    packed: Index | None = None  # if it has this length, the next axis follows on without a gap
    skew: Index = 0  # is added to the stride, and is less than the layout's alignment
    pad: int = 0  # is left free after each group of rows
    group: int = 1


class LdsLayout(NamedTuple):
    axes: tuple[LdsAxis, ...]  # the fastest first
    alignment: int = 1  # of the strides, before they are skewed

    @staticmethod
    def plain(tile: Sides, order: Order) -> "LdsLayout":
        return LdsLayout(tuple(LdsAxis(axis, tile[axis]) for axis in order))

    def _strides(self) -> tuple[list[Index], int]:
        """And the size."""
        strides: list[Index] = []
        size = 1
        following: Index = 1
        for at, axis in enumerate(self.axes):
            packed = self.axes[at - 1].packed if at else 1
            if packed is None:
                size = ceil_div(size, self.alignment) * self.alignment
            strides.append(size + axis.skew if packed is None else following * packed)
            following = strides[-1]
            most_skew = 0 if same(axis.skew, 0) else self.alignment - 1
            size = axis.side * (size + most_skew) + ceil_div(axis.side, axis.group) * axis.pad
        return strides, size

    @property
    def size(self) -> int:
        """With room for a start that is skewed too."""
        return self._strides()[1] + self.alignment - 1

    def offset(self, coordinates: Sequence[IndexOrArray]) -> IndexOrArray:
        return sum(
            coordinates[axis.axis] * stride + coordinates[axis.axis] // axis.group * axis.pad
            for axis, stride in zip(self.axes, self._strides()[0])
        )

    def traced_offset(self, coordinates: Sequence[Index]) -> Index:
        return as_index(self.offset(coordinates), "an offset in LDS")

    def with_axis(self, at: int, axis: LdsAxis) -> "LdsLayout":
        return self._replace(axes=(*self.axes[:at], axis, *self.axes[at + 1 :]))

    def padded_for(self, writer: Walk, reader: Walk | None, itemsize: int, target: Target) -> "LdsLayout":
        """Pads one axis after another, for the fewest bank conflicts. Those that follow on from another get none."""
        widths = [walk.vector.size for walk in (writer, reader) if walk and walk.vector.axis == self.axes[0].axis]
        unit = max(*widths, self.alignment, 4 // itemsize)
        best = self
        for at, axis in enumerate(self.axes):
            if at == 0 or axis.side == 1 or self.axes[at - 1].packed is not None:
                continue
            # The rows of one patch stay together, since it is the distance between lanes that matters.
            group = writer.across.size if writer.across.axis == axis.axis else 1
            padded = (best.with_axis(at, axis._replace(pad=unit * count, group=group)) for count in range(_PADS + 1))
            small = (layout for layout in padded if layout.size <= _MOST_PADDING * self.size)
            best = min(small, key=lambda layout: layout._typical()._cycles(writer, reader, itemsize, target))
        return best

    def _typical(self) -> "LdsLayout":
        """With constants for what is known only at run time: odd multiples of what is known to divide it."""
        axes = []
        for axis in self.axes:
            packed, skew = axis.packed, axis.skew
            if packed is not None and not isinstance(packed, int):
                step = packed.multiple
                packed = axis.side - step if axis.side > 8 and axis.side % (2 * step) == 0 else axis.side
            axes.append(axis._replace(packed=packed, skew=skew if isinstance(skew, int) else skew.multiple))
        return self._replace(axes=tuple(axes))

    def _cycles(self, writer: Walk, reader: Walk | None, itemsize: int, target: Target) -> int:
        """Judged by each warp's first access."""
        total = 0
        for walk, writing in ((writer, True), (reader, False)):
            if walk is not None:
                thread = np.arange(ceil_div(walk.busy_threads, target.warp_size) * target.warp_size)
                offsets = np.asarray(self.offset(walk.coordinates(thread, np.zeros_like(thread))))
                width = walk.vector.size if walk.vector.axis == self.axes[0].axis else 1
                width = min(width, _WIDEST_BYTES // itemsize)  # elements that were widened take several accesses
                addresses = np.where(thread < walk.busy_threads, offsets // width * width * itemsize, -1)
                cycles = target.lds_cycles(addresses.reshape(-1, target.warp_size), width * itemsize, writing=writing)
                total += cycles * walk.slots // width
        return total
