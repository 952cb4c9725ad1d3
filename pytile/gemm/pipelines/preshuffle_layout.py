"""A's layout in LDS, where a lane reads several vectors side by side to meet one vector of B's narrower codes.

The usual swizzles spread the rows of one column of vectors over the banks. Here a wave's lanes read columns that are
two or four apart, so some of the row's bits have to stay out of the swizzle.
"""

import functools
import itertools

import numpy as np

from pytile import lang
from pytile.gemm.pipelines.preshuffle_parts import VECTOR_BYTES
from pytile.targets import Target

_IS_MACHINERY = True
_ROW_BITS = 4  # that may take part
_MOST_COLUMN_BITS = 4  # of a vector's number; no LDS is wider


def _swizzled(lengths: tuple[int, int], vector: int, sources: tuple[int | None, ...]) -> lang.TensorDescriptor:
    """Bit i of a vector's number in its row is flipped by the bit `sources[i]` of the row."""
    rows, columns = lengths
    bits = len(sources)
    digits = [rows >> _ROW_BITS, *[2] * _ROW_BITS, columns // vector >> bits, *[2] * bits, vector]
    first_of_columns = 1 + _ROW_BITS
    pairs = [(_ROW_BITS - row, first_of_columns + bits - bit) for bit, row in enumerate(sources) if row is not None]
    alone = [(axis,) for axis in range(len(digits)) if not any(axis in pair for pair in pairs)]
    transforms = [lang.make_xor_transform((2, 2))] * len(pairs)
    transforms += [lang.make_pass_through_transform(digits[axis]) for (axis,) in alone]
    packed = lang.make_naive_tensor_descriptor_packed(digits)
    flipped = lang.transform_tensor_descriptor(packed, transforms, [*pairs, *alone], [*pairs, *alone])
    groups = [range(first_of_columns), range(first_of_columns, len(digits))]
    merges = [lang.make_merge_transform([digits[axis] for axis in group]) for group in groups]
    return lang.transform_tensor_descriptor(flipped, merges, groups, [(0,), (1,)])


@functools.lru_cache(maxsize=256)
def _best_sources(
    reader: lang.TileDistribution, columns: int, itemsize: int, target: Target
) -> tuple[int, tuple[int | None, ...]]:
    """The cycles of a wave's first read, and the `sources` that give them."""
    row, column = reader.coordinates(0, np.arange(reader.lanes), 0)
    bits = min(_MOST_COLUMN_BITS, (columns * itemsize // VECTOR_BYTES).bit_length() - 1)

    def cycles(sources: tuple[int | None, ...]) -> int:
        flips = sum((row >> source & 1) << bit for bit, source in enumerate(sources) if source is not None)
        addresses = row * columns * itemsize + (column * itemsize ^ flips * VECTOR_BYTES)
        return target.lds_cycles(np.reshape(addresses, (1, -1)), VECTOR_BYTES)

    choices = dict.fromkeys(itertools.permutations([*[None] * bits, *range(_ROW_BITS)], bits))
    return min(((cycles(sources), sources) for sources in choices), key=lambda pair: pair[0])


def with_fewer_conflicts(
    layout: lang.TensorDescriptor, lengths: tuple[int, int], reader: lang.TileDistribution, itemsize: int
) -> lang.TensorDescriptor:
    """`layout`, unless the reader has bank conflicts in it that another swizzle avoids."""
    (rows, columns), vector, target = lengths, VECTOR_BYTES // itemsize, lang.target()
    row, column = reader.coordinates(0, np.arange(reader.lanes), 0)
    if rows % (1 << _ROW_BITS) or columns.bit_count() != 1 or columns < vector or np.any(column % vector):
        return layout
    usual = target.lds_cycles(np.reshape(layout.offset(row, column) * itemsize, (1, -1)), VECTOR_BYTES)
    least = reader.lanes * VECTOR_BYTES // (4 * target.lds_banks)
    if usual <= least:
        return layout
    cycles, sources = _best_sources(reader, columns, itemsize, target)
    return _swizzled(lengths, vector, sources) if cycles < usual else layout
