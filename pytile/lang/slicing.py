"""Parts and other shapes of a tile, which each thread can take from its own registers."""

import math
from collections.abc import Sequence

from pytile.core.checks import is_int
from pytile.core.origin import refuse
from pytile.ir.values import Slot
from pytile.lang.placement import slot_map
from pytile.lang.registers import compute_step, distribution_of, register_of, view_as
from pytile.lang.tile import Tile
from pytile.lang.trace import kernel
from pytile.layout.distribution import TileDistribution, digits_of, regrouped, relabel, sliced


def gather_slots(
    tile: Tile, distribution: TileDistribution, start: Sequence[int], name: str = "t", steps: Sequence[int] = ()
) -> Tile | None:
    """A copy of a part of the tile, if no element has to leave its thread."""
    index = slot_map(distribution_of(tile), distribution, tuple(start), tuple(steps))
    if index is None:
        return None
    return compute_step(Tile(tile.dtype, distribution, name), "copy", [Slot(register_of(tile), index)])


def _of_box(whole: TileDistribution, lengths: Sequence[int]) -> TileDistribution | None:
    """An axis whose slowest digit counts each thread's own slots can be cut after any value of that digit."""
    slowest = {
        digit: digit._replace(size=lengths[digit.axis] // digit.stride)
        for digit in digits_of(whole)[2]
        if digit.axis is not None
        and digit.size * digit.stride == whole.lengths[digit.axis]
        and lengths[digit.axis] % digit.stride == 0
    }
    axes = {digit.axis for digit in slowest}
    cut = [lengths[axis] if axis in axes else length for axis, length in enumerate(whole.lengths)]
    shortened = relabel(whole, cut, lambda digit: slowest.get(digit, digit))
    return sliced(shortened, lengths)


def slice_tile(tile: Tile, start: Sequence[int], lengths: Sequence[int], steps: Sequence[int] | None = None) -> Tile:
    """A copy of the box at `start`, of which every thread must hold an equal share.

    Along an axis that no threads share, the box may lie anywhere, and take every `steps[axis]`-th element.
    """
    if part := kernel().slice:
        part.require_whole((0, 1), "lang.slice_tile")
    if steps is not None and (len(steps) != len(lengths) or not all(is_int(step) and step > 0 for step in steps)):
        refuse(f"lang.slice_tile has steps={steps!r}; give a positive constant for each of the lengths {lengths}.")
    distribution = None
    if tile.distribution and len(start) == len(lengths) == len(tile.shape) and min(lengths) > 0:
        distribution = _of_box(tile.distribution, lengths)
    result = gather_slots(tile, distribution, start, "slice", steps or ()) if distribution else None
    if result is None:
        refuse(
            f"the box of {tuple(lengths)} at {tuple(start)} is not spread evenly over the threads that hold this "
            f"{tile.shape} tile; take a larger box, at a multiple of its own size."
        )
    return result


def reshape(tile: Tile, shape: Sequence[int]) -> Tile:
    """A new tile of the same elements in row-major order, as NumPy's. Each stays in its thread."""
    if part := kernel().slice:
        part.require_whole((0, 1), "lang.reshape")
    is_shape = isinstance(shape, Sequence) and len(shape) > 0 and all(is_int(n) and n > 0 for n in shape)
    if not isinstance(tile, Tile) or not tile.shape or not is_shape or math.prod(shape) != math.prod(tile.shape):
        refuse(f"lang.reshape got {tile!r} and {shape!r}; pass a tile with axes, and a shape of as many elements.")
    distribution = regrouped(distribution_of(tile), tuple(shape))
    if distribution is None:
        refuse(
            f"the shape {tuple(shape)} cuts across the runs in which threads hold this {tile.shape} tile; "
            "lang.redistribute it first."
        )
    return +view_as(tile, distribution)
