"""How an accumulator is cut into slices, and how a slice lies in LDS."""

import math

import attrs

from pytile import lang
from pytile.core.checks import at_least, is_int, plain, rule
from pytile.core.dtypes import DType, DTypeLike
from pytile.lang.lds_layouts import without_conflicts
from pytile.layout.descriptor import merge_dimensions
from pytile.layout.distribution import digits_of, sliced

_ROW_PAD = 16  # bytes, which move the next row's start to other banks
_MOST_GROWN = 4096  # elements of a slice of whole blocks, which may cross LDS twice; the smallest may have more
_WARP_ROWS, _WARP_COLUMNS = 16, 8  # in which the threads of one of Hopper's warps repeat


def is_slice_lengths(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(is_int(length) and length > 0 for length in value)


def default_lds_dtype(out_dtype: DType, accumulator_dtype: DType) -> DType:
    return accumulator_dtype if out_dtype.itemsize == 1 else out_dtype


@attrs.frozen
class SliceShape:
    """What an op is told when it is asked for the LDS that it needs: `warps` warps hold a slice of these `lengths`."""

    lengths: tuple[int, int] = attrs.field(converter=plain, validator=rule(is_slice_lengths, "two positive integers"))
    warps: int = attrs.field(converter=plain, validator=at_least(1))
    out_dtype: DType = attrs.field(converter=lang.element_type)
    accumulator_dtype: DType = attrs.field(converter=lang.element_type)

    def lds_of_windows(self, dtype: DTypeLike | None = None) -> dict[str, int]:
        """What to declare for `ctx.lds_write_window` and `ctx.lds_read_window`, with `ctx.lds_dtype = dtype`."""
        if dtype is None:
            dtype = default_lds_dtype(self.out_dtype, self.accumulator_dtype)
        itemsize = lang.element_type(dtype).itemsize
        rows, columns = self.lengths
        return {f"slice of {itemsize}-byte elements": rows * columns * itemsize + _ROW_PAD * max(rows, columns)}

    def lds_of_reduction(self, name: str, block: tuple[int, int] | None = None) -> dict[str, int]:
        """What to declare for `ctx.reduce_into(name, ...)`, or for any reduction over each `block` of the slice."""
        if block is None:  # each warp hands the others a padded row
            return {f"reduction into {name}": (4 * self.warps + _ROW_PAD) * self.lengths[1]}
        rows, columns = map(math.gcd, block, self.lengths)
        count = math.prod(self.lengths) // (rows * columns)
        is_power_of_two = [size & (size - 1) == 0 for size in (rows, columns)]
        if not is_power_of_two[0] or not (is_power_of_two[1] or columns % _WARP_COLUMNS == 0):
            return {f"reduction into {name}": 4 * math.prod(self.lengths) + _ROW_PAD * count}  # all changes threads
        return {} if rows <= _WARP_ROWS else {f"reduction into {name}": (4 * self.warps + _ROW_PAD) * count}


def contiguous_in_result(out: lang.TensorView) -> int:
    """The last axis, unless the other is known to be contiguous."""
    return 0 if lang.contiguous_axis(out) == 0 else 1


def slice_layout(
    writer: lang.TileDistribution | None, reader: lang.TileDistribution, dtype: DType, contiguous: int
) -> lang.TensorDescriptor:
    """Rows are padded, but on AMD, whose wide reads group their lanes so that a pad makes conflicts."""
    lengths, target = reader.lengths, lang.target()
    if target.vendor == "amd" and writer and writer.lengths == lengths:
        if contiguous:
            return without_conflicts(writer, reader, dtype.itemsize, target)
        return merge_dimensions(
            without_conflicts(writer.transposed(), reader.transposed(), dtype.itemsize, target), [1], [0]
        )
    pitch = lengths[contiguous] + _ROW_PAD // dtype.itemsize
    return lang.make_naive_tensor_descriptor(lengths, (pitch, 1) if contiguous else (1, pitch))


def _raked(lengths: tuple[int, ...], contiguous: int, run: int) -> lang.TileDistribution:
    shape = lengths if contiguous else lengths[::-1]
    raked = lang.make_raked_distribution(shape, lang.num_warps(), lang.target().warp_size, run, "block_raked")
    return raked if contiguous else raked.transposed()


def storing_distribution(out: lang.TileWindow) -> lang.TileDistribution:
    """Each thread holds runs as long as one store. Longer ones would scatter a warp's stores over many cache lines."""
    contiguous = contiguous_in_result(out.view)
    widest = _raked(out.lengths, contiguous, 16 // out.dtype.itemsize)
    return _raked(out.lengths, contiguous, lang.vector_width(out, widest))


def default_lengths(distribution: lang.TileDistribution, contiguous: int, multiple: tuple[int, int]) -> tuple[int, int]:
    """The smallest slice that all threads share, grown until its rows in memory and its share per thread are long."""
    long_row, long_share = 64, 16  # elements
    warp, lane, _ = digits_of(distribution)
    smallest = [max((d.size * d.stride for d in warp + lane if d.axis == axis), default=1) for axis in (0, 1)]
    if multiple != (1, 1):
        smallest = list(map(math.lcm, smallest, multiple))
        if not sliced(distribution, smallest):
            smallest = list(distribution.lengths)
    threads = distribution.warps * distribution.lanes
    lengths = smallest
    for axis in (contiguous, 1 - contiguous):
        for size in range(smallest[axis], distribution.lengths[axis] + 1, smallest[axis]):
            has_long_shares = lengths[0] * lengths[1] >= long_share * threads
            if has_long_shares and (axis != contiguous or lengths[axis] >= long_row):
                break
            if axis == contiguous and size > long_row:
                break
            grown = [size, lengths[1]] if axis == 0 else [lengths[0], size]
            if multiple != (1, 1) and math.prod(grown) > _MOST_GROWN:
                break
            if sliced(distribution, grown):
                lengths = grown
    return lengths[0], lengths[1]
