"""How CDNA's attention lays a step's tile of 16-bit elements out in LDS, and which threads bring it.

A matrix instruction of 32 x 32 leaves each lane every other run of 4 columns of the scores. The next product takes
them where they lie, so its lanes need the same runs of its other operand. A *turned* copy, which is [size, column],
therefore keeps each lane's two runs together, for one read of 16 bytes:

    the columns of lanes 0 to 31     0 1 2 3    8  9 10 11
    and then of lanes 32 to 63       4 5 6 7   12 13 14 15
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import attrs
import numpy as np

import pytile as pt
from pytile import lang

LANES = 64
PIECE = 8  # the elements of 16 bytes, which a swizzle keeps together
_ITEMSIZE = 2
_RUN = 4  # neighbouring columns that a lane has of the scores
_SEGMENT = 32  # elements
_MOST_LANES_ACROSS = 8  # so that the 16 lanes which LDS serves together can fill whole pieces of a turned copy

_Coordinate = TypeVar("_Coordinate", lang.Index, np.ndarray)


def padded_width(size: int) -> int:
    """Of a row in LDS. What lies beyond the head's size is neither loaded from memory nor multiplied."""
    return 1 << (size - 1).bit_length()


def _bits(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


class _Field(NamedTuple):
    """Some bits of the number of a line of LDS, and the bits of a piece's number within the line that they flip."""

    first: int
    length: int
    flipped: int


class _Access(NamedTuple):
    """One instruction. A swizzle treats all those of a tile alike."""

    rows: np.ndarray  # for each lane
    columns: np.ndarray
    nbytes: int
    is_write: bool


def _stacked(row: _Coordinate, column: _Coordinate, width: int) -> tuple[_Coordinate, _Coordinate]:
    """Exchanges digits of the two, so that a line of 256 bytes has a segment of 64 bytes from each of four rows.

    That is what a transposed read takes at once. A swizzle could do the same, but with an address for each segment.
    """
    count = min(_RUN, width // _SEGMENT)
    unit, segment = _RUN // count, column // _SEGMENT
    new_row = row // _RUN * _RUN + segment % count * unit + row % unit
    return new_row, (segment // count * count + row // unit % count) * _SEGMENT + column % _SEGMENT


@attrs.frozen(eq=False)
class _Swizzle(lang.Transform):
    width: int
    line_pieces: int  # which cover all the banks
    stacks_rows: bool
    fields: tuple[_Field, ...] = ()

    def lower(self, upper: Sequence[_Coordinate]) -> Sequence[_Coordinate]:  # type: ignore[override]
        row, column = _stacked(upper[0], upper[1], self.width) if self.stacks_rows else upper
        piece = row * (self.width // PIECE) + column // PIECE
        line, within = piece // self.line_pieces, piece % self.line_pieces
        keys = [line // 2**first % 2**length * 2**flipped for first, length, flipped in self.fields]
        swizzled = line * self.line_pieces + functools.reduce(operator.xor, keys, within)
        return (swizzled * PIECE + column % PIECE,)


def _count_cycles(swizzle: _Swizzle, accesses: Sequence[_Access], target: pt.Target) -> int:
    cycles = 0
    for rows, columns, nbytes, is_write in accesses:
        (offsets,) = swizzle.lower((rows, columns))
        cycles += target.lds_cycles(offsets[None] * _ITEMSIZE, nbytes, writing=is_write)
    return cycles


def _without_conflicts(
    lengths: tuple[int, int], accesses: Sequence[_Access], target: pt.Target, stacks_rows: bool = False
) -> lang.TensorDescriptor:
    """Adds the field that saves the most cycles, for as long as one saves any."""
    elements, line_pieces = lengths[0] * lengths[1], target.lds_banks * 4 // (PIECE * _ITEMSIZE)
    line_bits, piece_bits = _bits(elements // (line_pieces * PIECE)), _bits(line_pieces)
    lines_together = max(1, lengths[1] * (_RUN if stacks_rows else 1) // (line_pieces * PIECE))
    fields = [
        _Field(first, length, flipped)
        for first in range(_bits(lines_together), line_bits)
        for length in range(1, min(piece_bits, line_bits - first) + 1)
        for flipped in range(piece_bits - length + 1)
    ]
    cycles_of = functools.cache(functools.partial(_count_cycles, accesses=accesses, target=target))
    fewest = sum(max(1, access.nbytes * LANES // (4 * target.lds_banks)) for access in accesses)
    best = _Swizzle(lengths, (elements,), lengths[1], line_pieces, stacks_rows)
    while cycles_of(best) > fewest:
        better = min((attrs.evolve(best, fields=(*best.fields, field)) for field in fields), key=cycles_of)
        if cycles_of(better) >= cycles_of(best):
            break
        best = better
    return lang.transform_tensor_descriptor(
        lang.make_naive_tensor_descriptor_packed((elements,)), [best], [(0,)], [(0, 1)]
    )


# ---- The threads that bring a tile through registers ----


class Writer(NamedTuple):
    """Each thread has patches of a few neighbouring rows and columns."""

    distribution: lang.TileDistribution
    patch: tuple[int, int]

    @property
    def first_corners(self) -> list[np.ndarray]:
        """The row and the column of each lane's first patch."""
        return [np.asarray(at) for at in self.distribution.coordinates(0, np.arange(LANES), 0)]


def make_row_writer(lengths: tuple[int, int], warps: int) -> Writer:
    vector = min(PIECE, lengths[0] * lengths[1] // (warps * LANES))
    return Writer(lang.make_raked_distribution(lengths, warps, LANES, vector, "block_raked"), (1, vector))


def make_turning_writer(lengths: tuple[int, int], warps: int, instruction_size: int) -> Writer:
    """A thread loads its patch by rows, and writes it to a turned copy by columns."""
    elements = lengths[0] * lengths[1] // (warps * LANES)
    height = _RUN if elements >= _RUN * PIECE else 2
    width = min(PIECE, elements // height)

    # The bits of each coordinate, the lowest first, as make_tile_distribution names them.
    down, across = ([(axis + 1, at) for at in reversed(range(_bits(lengths[axis])))] for axis in (0, 1))
    down.insert(_bits(_RUN), down.pop(_bits(_RUN * LANES // instruction_size)))  # into the turned copy's order
    of_patch = across[: _bits(width)] + down[: _bits(height)]
    near = _bits(width * _MOST_LANES_ACROSS)
    others = across[_bits(width) : near] + down[_bits(height) : _bits(PIECE)] + across[near:] + down[_bits(PIECE) :]
    lane_bits, thread_bits = _bits(LANES), _bits(warps * LANES)
    lane, warp, slot = others[:lane_bits], others[lane_bits:thread_bits], of_patch + others[thread_bits:]
    factors = [[2] * _bits(length) for length in lengths]
    return Writer(lang.make_tile_distribution(factors, [warp[::-1], lane[::-1]], slot[::-1]), (height, width))


# ---- The layouts ----


def _read_by_rows(instruction_size: int) -> _Access:
    group, member = np.divmod(np.arange(LANES), instruction_size)
    return _Access(member, group * PIECE, 16, False)


def _read_transposed(instruction_size: int) -> _Access:
    """Each 16 lanes name a box of 4 rows and 16 columns, 8 bytes each."""
    group, member = np.divmod(np.arange(LANES), instruction_size)
    return _Access(group * _RUN + member % 16 // 4, member // 16 * 16 + member % 4 * 4, 8, False)


@functools.lru_cache(maxsize=64)
def make_copied_layout(
    lengths: tuple[int, int], instruction_size: int, is_read_by_rows: bool, is_read_turned: bool, target: pt.Target
) -> lang.TensorDescriptor:
    """[column, size], for a copy straight to LDS. That writes whole lines, so only the reads can conflict."""
    reads = [_read_by_rows(instruction_size)] if is_read_by_rows else []
    if is_read_turned:
        reads.append(_read_transposed(instruction_size))
    return _without_conflicts(lengths, reads, target, stacks_rows=True)


@functools.lru_cache(maxsize=64)
def make_row_layout(instruction_size: int, writer: Writer, target: pt.Target) -> lang.TensorDescriptor:
    """[column, size]"""
    (columns, width), (down, across) = writer.distribution.lengths, writer.first_corners
    write = _Access(down, across, writer.patch[1] * _ITEMSIZE, True)
    return _without_conflicts((columns, width), [_read_by_rows(instruction_size), write], target)


@functools.lru_cache(maxsize=64)
def make_turned_layout(instruction_size: int, writer: Writer, target: pt.Target) -> lang.TensorDescriptor:
    """[size, column], with the columns in the order of the lanes."""
    (columns, width), (down, across) = writer.distribution.lengths, writer.first_corners
    places = np.arange(columns).reshape(-1, LANES // instruction_size, 2, _RUN).swapaxes(1, 2).ravel()
    write = _Access(across, places[down], writer.patch[0] * _ITEMSIZE, True)
    return _without_conflicts((width, columns), [_read_by_rows(instruction_size), write], target)


def _with_digits_exchanged(view: lang.TensorView, first: int, second: int) -> lang.TensorView:
    width, columns = view.shape
    digits = lang.make_unmerge_transform([columns // (first * second * _RUN), first, second, _RUN])
    split = view.transform([lang.make_pass_through_transform(width), digits], [[0], [1]], [[0], [1, 2, 3, 4]])
    return split.merge([0], [1, 3, 2, 4])


def as_in_memory(turned: lang.TensorView, instruction_size: int) -> lang.TensorView:
    """A turned copy as [column, size], with the columns in their own order."""
    return _with_digits_exchanged(turned, LANES // instruction_size, 2).mT


def as_turned(rows: lang.TensorView, instruction_size: int) -> lang.TensorView:
    """The opposite of `as_in_memory`."""
    return _with_digits_exchanged(rows.mT, 2, LANES // instruction_size)


def in_order_of_lanes(scores: lang.Tile, instruction_size: int) -> lang.Tile:
    """With the columns in the order of a turned copy. That only renames registers."""
    rows, groups = scores.shape[0], LANES // instruction_size
    runs = lang.split(lang.reshape(scores, (rows, -1, 2, groups, _RUN)), 2, axis=2)
    return lang.reshape(lang.join([lang.reshape(run, (rows, -1, _RUN)) for run in runs], axis=2), scores.shape)
