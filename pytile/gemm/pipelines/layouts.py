"""How an operand's tile is dealt to the threads that copy it, and laid out in LDS."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pytile import lang
from pytile.core.dtypes import DType
from pytile.lang.slicing import gather_slots
from pytile.layout.descriptor import TensorDescriptor, merge_dimensions
from pytile.layout.distribution import Digit, TileDistribution, digits_of
from pytile.targets import Target, bank_rules

_IS_MACHINERY = True
_SHIFTS = [(0,), *itertools.combinations(range(5), 2), (1,), (2,), (3,)]  # ck_tile's first


def copy_distribution(
    lengths: tuple[int, ...], dtype: DType, contiguous: int, pattern: str = "block_raked"
) -> TileDistribution:
    """Lanes run along the axis that is contiguous in memory."""
    threads = (lang.num_warps(), lang.target().warp_size, 16 // dtype.itemsize, pattern)
    if contiguous:
        return lang.make_raked_distribution(lengths, *threads)
    return lang.make_raked_distribution(lengths[::-1], *threads).transposed()


def _fastest(distribution: TileDistribution, axis: int) -> TileDistribution:
    warp, lane, slot = digits_of(distribution)
    return TileDistribution(distribution.lengths, warp, lane, sorted(slot, key=lambda digit: digit.axis == axis))


def with_fastest(tile: lang.Tile, axis: int) -> lang.Tile:
    """Reorders each thread's registers so that neighbouring slots run along an axis."""
    assert tile.distribution is not None
    ordered = _fastest(tile.distribution, axis)
    result = tile if ordered == tile.distribution else gather_slots(tile, ordered, (0, 0), "transposed")
    assert result is not None
    return result


def _patches(like: TileDistribution, itemsize: int, widths: Sequence[int]) -> Iterator[TileDistribution]:
    """Each thread loads a patch in vectors along the rows, and writes it in vectors along K."""
    (rows, depth), warps, lanes = like.lengths, like.warps, like.lanes
    for width, across in itertools.product(widths, (8, 16, 4, 32, 64)):
        run = math.gcd(like.slots // width, 16 // itemsize) if like.slots % width == 0 else 0
        tall, deep = width * across, run * lanes // across
        is_coalesced = across <= lanes and tall * itemsize >= min(32 * max(2 // width, 1), rows * itemsize)
        if (
            not is_coalesced
            or run * itemsize < 4
            or rows % tall
            or depth % deep
            or rows * depth // (tall * deep) % warps
        ):
            continue
        down = math.gcd(warps, rows // tall)
        yield TileDistribution(
            (rows, depth),
            [Digit(warps // down, 1, deep), Digit(down, 0, tall)],
            [Digit(lanes // across, 1, run), Digit(across, 0, width)],
            [
                Digit(depth // (deep * warps // down), 1, deep * warps // down),
                Digit(rows // (tall * down), 0, tall * down),
                Digit(run, 1, 1),
                Digit(width, 0, 1),
            ],
        )


def _cycles(layout: TensorDescriptor, held: TileDistribution, itemsize: int, target: Target, writing: bool) -> int:
    """Of the first warp's accesses."""
    size, axis, stride = (Digit(1), *digits_of(held)[2])[-1]
    width = math.gcd(size, 16 // itemsize) if (axis, stride) == (1, 1) else 1
    coordinates = held.coordinates(0, np.arange(held.lanes), np.arange(0, held.slots, width)[:, None])
    addresses = np.broadcast_to(layout.offset(*coordinates) * itemsize, (held.slots // width, held.lanes))
    return bank_rules(target).cycles(addresses, width * itemsize, writing)[0]


def _xor_layouts(lengths: tuple[int, ...], itemsize: int, target: Target) -> Iterator[TensorDescriptor]:
    rows, columns = lengths
    row_bytes = columns * itemsize
    pack = math.gcd(16, row_bytes) // itemsize
    if row_bytes & (row_bytes - 1):
        yield lang.make_naive_tensor_descriptor(lengths, (columns + pack, 1))
        return
    layers = math.gcd(rows, max(1, 4 * bank_rules(target).banks // row_bytes))
    yield from (lang.make_xor_lds_descriptor(rows, columns, pack, layers, shifts) for shifts in _SHIFTS)


@functools.lru_cache(maxsize=256)
def with_fewest_conflicts(
    raked: TileDistribution,
    reader: TileDistribution,
    itemsize: int,
    target: Target,
    widths: tuple[int, ...],
    pad: int | None = None,
) -> tuple[TileDistribution, TensorDescriptor]:
    """The writers' distribution, and the row-major layout, that cost the fewest LDS cycles.

    With `widths`, the writers transpose: they load vectors of such a width down the columns.
    """
    writers, (_, columns) = [*_patches(raked, itemsize, widths), raked], raked.lengths
    padded = [] if pad is None else [lang.make_naive_tensor_descriptor(raked.lengths, (columns + pad, 1))]
    options = [
        (reads + _cycles(layout, _fastest(writer, 1), itemsize, target, True), writer, layout)
        for layout in padded or _xor_layouts(raked.lengths, itemsize, target)
        for reads in [_cycles(layout, reader, itemsize, target, False)]
        for writer in writers
    ]
    return min(options, key=lambda option: option[0])[1:]


def as_in_memory(lengths: tuple[int, ...], itemsize: int, contiguous: int, target: Target) -> TensorDescriptor:
    """For AMD's asynchronous copies, which can neither transpose nor pad."""
    rows, columns = lengths if contiguous else lengths[::-1]
    packed = lang.make_naive_tensor_descriptor_packed((rows, columns))
    layout = packed if columns & (columns - 1) else next(_xor_layouts((rows, columns), itemsize, target))
    return layout if contiguous else merge_dimensions(layout, [1], [0])
