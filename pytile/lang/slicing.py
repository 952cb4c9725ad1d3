"""Parts of a tile that each thread can take from its own registers."""

from collections.abc import Sequence

from pytile.core.checks import is_int
from pytile.core.dtypes import BOOL
from pytile.core.index import Index
from pytile.core.origin import refuse
from pytile.ir.values import Slot
from pytile.lang.placement import own_slot, slot_map
from pytile.lang.recording import recorded
from pytile.lang.registers import compute_step, distribution_of, register_of
from pytile.lang.tile import Tile, index_tile, with_dtype
from pytile.lang.trace import kernel
from pytile.layout.distribution import Digit, TileDistribution, digits_of, relabel, sliced


def pick_slots(tile: Tile, distribution: TileDistribution | None, slot: Index, name: str = "t") -> Tile:
    """A new tile. `slot` tells where each thread finds the element for `own_slot(distribution)` among its own."""
    return compute_step(Tile(tile.dtype, distribution, name), "copy", [Slot(register_of(tile), slot)])


def gather_slots(tile: Tile, distribution: TileDistribution, start: Sequence[int], name: str = "t") -> Tile | None:
    """A copy of a part of the tile, if no element has to leave its thread."""
    slot = slot_map(distribution_of(tile), distribution, tuple(start))
    return None if slot is None else pick_slots(tile, distribution, slot, name)


def only_slots(like: TileDistribution, count: int) -> TileDistribution:
    """For registers on their way from one distribution to another. It says only how many slots there are."""
    return TileDistribution((count,), [Digit(like.warps)], [Digit(like.lanes)], [Digit(count, 0, 1)])


def side_by_side(tiles: Sequence[Tile]) -> Tile:
    """Each thread's slots of the first tile, then those of the second, and so on. The tiles have one dtype."""
    if len(tiles) == 1:
        return tiles[0]
    half = len(tiles) // 2
    left, right = register_of(side_by_side(tiles[:half])), register_of(side_by_side(tiles[half:]))
    both = only_slots(distribution_of(tiles[0]), left.slots + right.slots)
    slot = own_slot(both)
    # Slots are unrolled, so the compiler makes this choice, and no instruction is left of it.
    is_left = register_of(with_dtype(index_tile(both, slot < left.slots), BOOL))
    operands = [Slot(is_left, slot), Slot(left, slot % left.slots), Slot(right, (slot - left.slots) % right.slots)]
    return compute_step(Tile(left.dtype, both), "select", operands)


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


def box_within_threads(
    whole: TileDistribution, start: Sequence[int], lengths: Sequence[int], steps: Sequence[int] = ()
) -> tuple[TileDistribution, Index] | None:
    """What `pick_slots` needs to take a box; None unless each thread holds an equal share of it."""
    distribution = _of_box(whole, lengths)
    slot = slot_map(whole, distribution, tuple(start), tuple(steps)) if distribution else None
    return None if distribution is None or slot is None else (distribution, slot)


@recorded
def slice_tile(tile: Tile, start: Sequence[int], lengths: Sequence[int], steps: Sequence[int] | None = None) -> Tile:
    """A copy of the box at `start`, of which every thread must hold an equal share.

    Along an axis that no threads share, the box may lie anywhere, and take every `steps[axis]`-th element.
    """
    if part := kernel().slice:
        part.require_whole((0, 1), "lang.slice_tile")
    if steps is not None and (len(steps) != len(lengths) or not all(is_int(step) and step > 0 for step in steps)):
        refuse(f"lang.slice_tile has steps={steps!r}; give a positive constant for each of the lengths {lengths}.")
    box = None
    if tile.distribution and len(start) == len(lengths) == len(tile.shape) and min(lengths) > 0:
        box = box_within_threads(tile.distribution, start, lengths, steps or ())
    if box is None:
        refuse(
            f"the box of {tuple(lengths)} at {tuple(start)} is not spread evenly over the threads that hold this "
            f"{tile.shape} tile; take a larger box, at a multiple of its own size."
        )
    return pick_slots(tile, *box, "slice")
