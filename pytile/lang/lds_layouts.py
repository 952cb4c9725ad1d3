"""Layouts in LDS that suit the target's banks."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pytile.core.checks import is_int
from pytile.core.dtypes import DTypeLike, element_type
from pytile.core.evaluation import is_power_of_two
from pytile.core.origin import refuse
from pytile.lang.stores import with_fastest_axis
from pytile.lang.trace import kernel
from pytile.layout.descriptor import (
    TensorDescriptor,
    make_naive_tensor_descriptor,
    make_naive_tensor_descriptor_packed,
    merge_dimensions,
    transform_tensor_descriptor,
)
from pytile.layout.distribution import Digit, TileDistribution, digits_of
from pytile.layout.swizzle import make_panel_lds_descriptor, make_xor_lds_descriptor
from pytile.layout.transforms import make_pass_through_transform, make_xor_transform
from pytile.targets import Target

_SHIFTS = [(0,), *itertools.combinations(range(5), 2), (1,), (2,), (3,)]  # ck_tile's first


def _transposing_writer(like: TileDistribution, itemsize: int, width: int, lanes_down: int) -> TileDistribution | None:
    """Each thread loads a patch in vectors of `width` down the columns, and writes it in vectors along the rows.

    `lanes_down` lanes stack their patches. None if that does not tile evenly, or makes loads or writes too narrow.
    """
    rows, columns = like.lengths
    if like.slots % width or lanes_down > like.lanes:
        return None
    run = math.gcd(like.slots // width, 16 // itemsize)
    warp_rows = width * lanes_down
    warp_columns = run * like.lanes // lanes_down
    coalesced_bytes = min(64 if width == 1 else 32, rows * itemsize)
    if warp_rows * itemsize < coalesced_bytes or run * itemsize < 4:
        return None
    if rows % warp_rows or columns % warp_columns or rows * columns // (warp_rows * warp_columns) % like.warps:
        return None
    warps_down = math.gcd(like.warps, rows // warp_rows)
    warps_across = like.warps // warps_down
    block_rows = warp_rows * warps_down
    block_columns = warp_columns * warps_across
    return TileDistribution(
        (rows, columns),
        [Digit(warps_across, 1, warp_columns), Digit(warps_down, 0, warp_rows)],
        [Digit(like.lanes // lanes_down, 1, run), Digit(lanes_down, 0, width)],
        [
            Digit(columns // block_columns, 1, block_columns),
            Digit(rows // block_rows, 0, block_rows),
            Digit(run, 1, 1),
            Digit(width, 0, 1),
        ],
    )


def _cycles(layout: TensorDescriptor, held: TileDistribution, itemsize: int, target: Target, writing: bool) -> int:
    """Of the first warp's accesses."""
    slot_digits = digits_of(held)[2]
    fastest = slot_digits[-1] if slot_digits else Digit(1)
    width = math.gcd(fastest.size, 16 // itemsize) if (fastest.axis, fastest.stride) == (1, 1) else 1
    coordinates = held.coordinates(0, np.arange(held.lanes), np.arange(0, held.slots, width)[:, None])
    addresses = np.broadcast_to(layout.offset(*coordinates) * itemsize, (held.slots // width, held.lanes))
    return target.lds_cycles(addresses, width * itemsize, writing=writing)


def _row_major_layouts(
    rows: int,
    columns: int,
    itemsize: int,
    target: Target,
    piece_bytes: int = 16,
    keys: Sequence[Sequence[int]] = _SHIFTS,
) -> Iterator[TensorDescriptor]:
    """Swizzled; or padded, where the rows' length allows no swizzle."""
    row_bytes = columns * itemsize
    pack = math.gcd(piece_bytes, row_bytes) // itemsize
    if not is_power_of_two(row_bytes):
        yield make_naive_tensor_descriptor((rows, columns), (columns + pack, 1))
        return
    layers = math.gcd(rows, max(1, 4 * target.lds_banks // row_bytes))
    for shifts in keys:
        yield make_xor_lds_descriptor(rows, columns, pack, layers, shifts)


def _layouts_for_rows(rows: int, columns: int, itemsize: int, target: Target) -> list[TensorDescriptor]:
    """For a reader that runs along them."""
    layouts = list(_row_major_layouts(rows, columns, itemsize, target))
    if target.lds_banks > 32:  # whose wide reads take neighbouring pieces of different rows together
        layouts += _row_major_layouts(rows, columns, itemsize, target, piece_bytes=32, keys=[(0,)])
    return layouts


def _swizzled_in_runs(rows: int, columns: int, itemsize: int, shifts: Sequence[int]) -> TensorDescriptor:
    """For rows of an odd number of runs of 32 or 64 bytes. Neighbouring ones already start in different banks."""
    pack, pieces = 16 // itemsize, math.gcd(columns * itemsize, 64) // 16
    runs = columns // (pieces * pack)
    memory = make_naive_tensor_descriptor_packed((rows, runs, pieces, pack))
    transforms = [make_xor_transform((rows, pieces), shifts), *map(make_pass_through_transform, (runs, pack))]
    ids = [(0, 2), (1,), (3,)]
    return merge_dimensions(transform_tensor_descriptor(memory, transforms, ids, ids), [0], [1, 2, 3])


def _writers(given: TileDistribution, itemsize: int, widths: Sequence[int]) -> list[TileDistribution]:
    patches = itertools.product(widths, (8, 16, 4, 32, 64))
    transposing = (_transposing_writer(given, itemsize, width, lanes_down) for width, lanes_down in patches)
    return [*filter(None, transposing), given]


def choose_transposing_writer(
    given: TileDistribution, layout: TensorDescriptor, itemsize: int, widths: Sequence[int]
) -> TileDistribution:
    """As `choose_lds_layout`, for a layout that is settled."""
    if not widths:
        return given
    target = kernel().target
    return min(
        _writers(given, itemsize, widths),
        key=lambda writer: _cycles(layout, with_fastest_axis(writer, 1), itemsize, target, writing=True),
    )


@functools.lru_cache(maxsize=256)
def with_fewest_conflicts(
    given: TileDistribution,
    readers: tuple[TileDistribution, ...],
    itemsize: int,
    target: Target,
    widths: tuple[int, ...],
    pad: int | None,
) -> tuple[TileDistribution, TensorDescriptor]:
    rows, columns = given.lengths
    writers = _writers(given, itemsize, widths)
    if pad is None:
        layouts = _layouts_for_rows(rows, columns, itemsize, target)
        if target.vendor == "amd" and math.gcd(columns * itemsize, 128) in (32, 64) and not is_power_of_two(columns):
            layouts += [_swizzled_in_runs(rows, columns, itemsize, shifts) for shifts in _SHIFTS]
    else:
        layouts = [make_naive_tensor_descriptor((rows, columns), (columns + pad, 1))]
    options = []
    for layout in layouts:
        reads = sum(_cycles(layout, reader, itemsize, target, writing=False) for reader in readers)
        for writer in writers:
            writes = _cycles(layout, with_fastest_axis(writer, 1), itemsize, target, writing=True)
            options.append((reads + writes, writer, layout))
    _, writer, layout = min(options, key=lambda option: option[0])
    return writer, layout


def choose_lds_layout(
    writer: TileDistribution,
    reader: TileDistribution,
    dtype: DTypeLike,
    column_vectors: Sequence[int] = (),
    pad: int | None = None,
) -> tuple[TileDistribution, TensorDescriptor]:
    """The writers' distribution and the row-major layout that take a 2-D tile through LDS in the fewest cycles.

    The distribution is `writer`, unless the tile is transposed on its way: then `column_vectors` lists the widths of
    the vectors in which it may be loaded down its columns, and others that do so are tried too. Write the tile with
    `store_tile_along(window, tile, 1)`. The layout is swizzled, or with `pad` has that many more elements in each row.
    """
    for distribution in (writer, reader):
        if not isinstance(distribution, TileDistribution) or len(distribution.lengths) != 2:
            refuse(f"lang.choose_lds_layout got {distribution!r}; pass the distributions of a tile with two axes.")
    # A reader may take the tile in several parts.
    if any(whole % part for whole, part in zip(writer.lengths, reader.lengths)):
        refuse(f"the reader's lengths {reader.lengths} do not divide the writer's {writer.lengths}; make them equal.")
    if not isinstance(column_vectors, Sequence) or not all(is_int(width) and width > 0 for width in column_vectors):
        refuse(f"column_vectors={column_vectors!r}, but it must list positive widths in elements, such as (8, 4).")
    if pad is not None and not (is_int(pad) and pad >= 0):
        refuse(f"pad={pad!r}, but it must be a number of elements, or None for a swizzle.")
    itemsize = element_type(dtype).itemsize
    return with_fewest_conflicts(writer, (reader,), itemsize, kernel().target, tuple(column_vectors), pad)


def _transposed_read_cycles(layout: TensorDescriptor, reader: TileDistribution, itemsize: int, target: Target) -> int:
    """Of the first warp, for a reader whose slots run down the columns. See ir/passes/transposed_reads.py."""
    run = 8 // itemsize
    box, within = np.divmod(np.arange(reader.lanes), 16)
    row, piece = np.divmod(within, 16 // run)
    slots = np.minimum(np.arange(0, reader.slots, run)[:, None] + row, reader.slots - 1)
    addresses = layout.offset(*reader.coordinates(0, 16 * box + run * piece, slots)) * itemsize
    return target.lds_cycles(np.broadcast_to(addresses, slots.shape) // 8 * 8, 8)


def _runs_along_rows(reader: TileDistribution) -> bool:
    slot_digits = digits_of(reader)[2]
    return not slot_digits or slot_digits[-1].axis == 1


@functools.lru_cache(maxsize=256)
def _best_for_reader(
    rows: int, columns: int, itemsize: int, reader: TileDistribution, target: Target
) -> TensorDescriptor:
    is_transposed = not _runs_along_rows(reader) and itemsize <= 2 and target.has("transposed_lds_reads")

    def cycles(layout: TensorDescriptor) -> int:
        if is_transposed:
            return _transposed_read_cycles(layout, reader, itemsize, target)
        return _cycles(layout, reader, itemsize, target, writing=False)

    if _runs_along_rows(reader):
        return min(_layouts_for_rows(rows, columns, itemsize, target), key=cycles)
    # Lanes that read down the columns lie side by side in a row. Of two layouts that are as fast, the one with wider
    # pieces and a simpler key takes fewer registers for addresses.
    layouts = [make_naive_tensor_descriptor_packed((rows, columns))]
    for piece_bytes in (128, 64, 32, 16):
        layouts += _row_major_layouts(rows, columns, itemsize, target, piece_bytes, sorted(_SHIFTS, key=len))
    return min(layouts, key=cycles)


@functools.lru_cache(maxsize=256)
def without_conflicts(
    writer: TileDistribution, reader: TileDistribution, itemsize: int, target: Target
) -> TensorDescriptor:
    """The simplest row-major layout in which these two take the fewest cycles. At most, each row grows by 16 bytes."""
    rows, columns = writer.lengths
    layouts = [make_naive_tensor_descriptor((rows, columns), (columns + pad // itemsize, 1)) for pad in (0, 16)]
    if is_power_of_two(columns):
        for piece_bytes in (128, 64, 32, 16):
            layouts += _row_major_layouts(rows, columns, itemsize, target, piece_bytes, [(0,), (1,), (2,), (3,)])

    def cycles(layout: TensorDescriptor) -> int:
        return _cycles(layout, writer, itemsize, target, True) + _cycles(layout, reader, itemsize, target, False)

    return min(layouts, key=cycles)


def _divides(reader: object, lengths: Sequence[int]) -> bool:
    if not isinstance(reader, TileDistribution) or len(reader.lengths) != len(lengths):
        return False
    return not any(whole % part for whole, part in zip(lengths, reader.lengths))


def make_async_lds_descriptor(
    lengths: Sequence[int], itemsize: int, contiguous: int = 1, reader: TileDistribution | None = None
) -> TensorDescriptor:
    """A swizzled layout that `async_load_tile` can fill on this target, from memory whose axis `contiguous` is.

    On AMD the best swizzle depends on the `reader`: the distribution in which the tile, or each part of it, is loaded.
    """
    if not isinstance(lengths, Sequence) or len(lengths) != 2 or not all(is_int(n) and n > 0 for n in lengths):
        refuse(f"an LDS layout has the lengths {lengths!r}; give two positive constants.")
    if itemsize not in (1, 2, 4, 8) or contiguous not in (0, 1):
        refuse(f"an LDS layout has {itemsize=} and {contiguous=}; give 1, 2, 4 or 8 bytes, and the axis 0 or 1.")
    if reader is not None and not _divides(reader, lengths):
        refuse(
            f"an LDS layout of {tuple(lengths)} has reader={reader!r}; pass a distribution whose lengths divide those."
        )
    target = kernel().target
    if target.vendor == "nvidia":
        return make_panel_lds_descriptor(lengths, itemsize, contiguous)
    # AMD's copies can neither transpose nor pad.
    rows, columns = lengths[1 - contiguous], lengths[contiguous]
    if is_power_of_two(columns) and reader:
        layout = _best_for_reader(rows, columns, itemsize, reader if contiguous else reader.transposed(), target)
    elif is_power_of_two(columns):
        layout = next(_row_major_layouts(rows, columns, itemsize, target))
    else:
        layout = make_naive_tensor_descriptor_packed((rows, columns))
    return layout if contiguous else merge_dimensions(layout, [1], [0])
