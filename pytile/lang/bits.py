"""A tile's bits: seen as another type, split into narrower elements, joined into wider ones, and multiplied."""

from typing import overload

import numpy as np

from pytile.core import bits, dtypes
from pytile.core.checks import is_int
from pytile.core.dtypes import I64, DType, DTypeLike, bit_count
from pytile.core.evaluation import substitute
from pytile.core.origin import refuse
from pytile.ir.values import Slot, counted, slot_variable
from pytile.lang.exchange import redistribute
from pytile.lang.placement import default_distribution, slot_map
from pytile.lang.promotion import common_type, type_of
from pytile.lang.recording import recorded
from pytile.lang.registers import compute_step, distribution_of, register_of
from pytile.lang.tile import Tile, Value, ValueOrArray, arithmetic, as_value, elementwise, with_dtype
from pytile.lang.trace import kernel
from pytile.lang.typed_arrays import are_arrays, as_integers, as_result, elements_of, type_in_reference, type_of_all
from pytile.layout.distribution import Digit, TileDistribution, digits_of, relabel


def _type_and_shape(value: object, function: str) -> tuple[DType, tuple[int, ...]]:
    if are_arrays(value):
        dtype = dtypes.element_type(type_in_reference(value), f"the operand of lang.{function}")
        return dtype, np.asarray(value).shape
    return type_of(value), value.shape if isinstance(value, Tile) else ()


@overload
def bitcast(tile: Value, dtype: DTypeLike) -> Tile: ...
@overload
def bitcast(tile: np.ndarray, dtype: DTypeLike) -> np.ndarray: ...
@recorded
def bitcast(tile: ValueOrArray, dtype: DTypeLike) -> ValueOrArray:
    """A new tile with the same bits, as another type of the same width. An index counts as an int32."""
    source, _ = _type_and_shape(tile, "bitcast")
    dtype = dtypes.element_type(dtype)
    if bit_count(source) != bit_count(dtype):
        refuse(
            f"lang.bitcast keeps every bit, but {source} has {bit_count(source)} and {dtype} has {bit_count(dtype)}. "
            "Arithmetic widens a narrow tile, and an epilogue gets its arrays widened, so cast it back first; or use "
            "lang.pack or lang.unpack."
        )
    if are_arrays(tile):
        return as_result(bits.from_bits(bits.to_bits(elements_of(tile)), dtype))
    return elementwise("bitcast", dtype, with_dtype(as_value(tile), source))


@overload
def mul_hi(a: Value, b: Value) -> Tile: ...
@overload
def mul_hi(a: np.ndarray, b: np.ndarray | int) -> np.ndarray: ...
@overload
def mul_hi(a: int, b: np.ndarray) -> np.ndarray: ...
@recorded
def mul_hi(a: ValueOrArray, b: ValueOrArray) -> ValueOrArray:
    """The upper half of the whole product of two integers, of which `a * b` is the lower half."""
    types = [_type_and_shape(value, "mul_hi")[0] for value in (a, b)]
    dtype = type_of_all([a, b]) if are_arrays(a, b) else common_type(a, b)
    if dtypes.is_float(dtype) or (dtype == I64 and I64 not in types):
        refuse(
            f"lang.mul_hi takes integers of one sign, not {types[0]} and {types[1]}; convert one with lang.cast_tile."
        )
    if are_arrays(a, b):
        with np.errstate(over="ignore"):
            return as_result(bits.mul_hi(as_integers(a, dtype), as_integers(b, dtype)))
    return arithmetic("mul_hi", as_value(a), as_value(b))


# ---- Packing ----


def _unpacked_distribution(packed: TileDistribution, count: int) -> TileDistribution:
    """Each element becomes `count` neighbours along the last axis, in neighbouring slots."""
    last = len(packed.lengths) - 1
    lengths = (*packed.lengths[:-1], packed.lengths[-1] * count)
    spread = relabel(packed, lengths, lambda d: d._replace(stride=d.stride * count) if d.axis == last else d)
    warp, lane, slot = digits_of(spread)
    return TileDistribution(lengths, warp, lane, [*slot, Digit(count, last, 1)])


def _packed_distribution(unpacked: TileDistribution, count: int) -> TileDistribution | None:
    """None unless each run of `count` elements along the last axis lies in one thread."""
    last = len(unpacked.lengths) - 1

    def of_runs(digit: Digit) -> Digit:
        if digit.axis != last:
            return digit
        stride, end = max(1, digit.stride // count), max(1, digit.size * digit.stride // count)
        return Digit(end // stride, last, stride)

    packed = relabel(unpacked, (*unpacked.lengths[:-1], unpacked.lengths[-1] // count), of_runs)
    runs = _unpacked_distribution(packed, count)
    is_alike = (runs.lengths, runs.slots) == (unpacked.lengths, unpacked.slots)
    return packed if is_alike and slot_map(unpacked, runs, (0,) * len(runs.lengths)) is not None else None


def make_packed_distribution(distribution: TileDistribution, count: int) -> TileDistribution:
    """For loading elements that hold `count` each, so that `unpack` leaves them in the threads of `distribution`."""
    if not isinstance(distribution, TileDistribution) or not is_int(count) or count < 1:
        refuse(f"lang.make_packed_distribution takes a distribution and a count, not {distribution!r} and {count!r}.")
    packed = _packed_distribution(distribution, count)
    if packed is None:
        refuse(
            f"in this distribution of {distribution.lengths}, no thread holds whole runs of {count} along the last "
            "axis; load narrower words, such as uint8, or lang.redistribute the unpacked tile."
        )
    return packed


def _ratio(function: str, wide: DType, narrow: DType, shape: tuple[int, ...]) -> int:
    if not shape:
        refuse(f"lang.{function} works along a tile's last axis, and a scalar has none.")
    if bit_count(wide) < bit_count(narrow):
        advice = "Arithmetic widens a narrow tile, so cast it back first" if function == "pack" else "Use lang.pack"
        refuse(
            f"lang.{function} needs whole elements of {narrow} in one of {wide}, but they have {bit_count(narrow)} and "
            f"{bit_count(wide)} bits. {advice}."
        )
    return bit_count(wide) // bit_count(narrow)


@overload
def unpack(tile: Tile, dtype: DTypeLike) -> Tile: ...
@overload
def unpack(tile: np.ndarray, dtype: DTypeLike) -> np.ndarray: ...
@recorded
def unpack(tile: Tile | np.ndarray, dtype: DTypeLike) -> Tile | np.ndarray:
    """Splits each element into narrower ones along the last axis, lowest bits first. They stay in its thread."""
    source, shape = _type_and_shape(tile, "unpack")
    dtype = dtypes.element_type(dtype)
    count = _ratio("unpack", source, dtype, shape)
    if count == 1:
        return bitcast(tile, dtype)
    if not isinstance(tile, Tile):
        parts = bits.unpack(elements_of(tile)[..., None], np.arange(count), dtype)
        return as_result(parts.reshape(*shape[:-1], shape[-1] * count))
    distribution = _unpacked_distribution(distribution_of(tile), count)
    slot = slot_variable(distribution.slots)
    operands = [Slot(register_of(tile), slot // count), slot % count]
    return compute_step(Tile(dtype, distribution, "unpacked"), "unpack", operands)  # type: ignore[arg-type]


@overload
def pack(tile: Tile, dtype: DTypeLike) -> Tile: ...
@overload
def pack(tile: np.ndarray, dtype: DTypeLike) -> np.ndarray: ...
@recorded
def pack(tile: Tile | np.ndarray, dtype: DTypeLike) -> Tile | np.ndarray:
    """Joins neighbours along the last axis into wider elements, the first in the lowest bits.

    Where neighbours lie in different threads it passes barriers, so all the threads must reach it.
    """
    source, shape = _type_and_shape(tile, "pack")
    dtype = dtypes.element_type(dtype)
    count = _ratio("pack", dtype, source, shape)
    if shape[-1] % count:
        refuse(
            f"lang.pack joins {count} of {source} into one {dtype}, and the last axis of {shape} is no multiple of it."
        )
    if count == 1:
        return bitcast(tile, dtype)
    if not isinstance(tile, Tile):
        elements = elements_of(tile)
        return as_result(bits.pack([elements[..., at::count] for at in range(count)], dtype))

    distribution = _packed_distribution(distribution_of(tile), count)
    if (part := kernel().slice) and distribution != part.distribution:  # which only undoes an `unpack`
        part.require_whole((0, 1), "lang.pack")
    distribution = distribution or default_distribution((*shape[:-1], shape[-1] // count))
    runs = _unpacked_distribution(distribution, count)
    start = (0,) * len(shape)
    if slot_map(distribution_of(tile), runs, start) is None:
        tile = redistribute(tile, runs)
    index = slot_map(distribution_of(tile), runs, start)
    assert index is not None
    first = counted(slot_variable(distribution.slots)) * count
    slots = [substitute(index, {slot_variable(runs.slots): first + at}) for at in range(count)]
    return compute_step(Tile(dtype, distribution, "packed"), "pack", [Slot(register_of(tile), at) for at in slots])
