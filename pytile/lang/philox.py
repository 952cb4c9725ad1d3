"""Random bits that depend only on a seed and a counter, and so are alike on every target."""

from numbers import Integral
from typing import overload

import numpy as np

from pytile.core import bits, dtypes
from pytile.core.dtypes import I64, U32, U64
from pytile.core.origin import refuse
from pytile.ir.values import Constant
from pytile.lang.promotion import type_of
from pytile.lang.tile import Tile, Value, ValueOrArray, as_value, elementwise, with_dtype
from pytile.lang.typed_arrays import are_arrays, as_integers, as_result, type_in_reference


def _require_integers(name: str, value: ValueOrArray, dtype: dtypes.DType) -> None:
    if dtype not in dtypes.INTEGERS:
        refuse(
            f"the {name} of lang.random must be of an integer type, not {dtype}. A number that is passed to a call is "
            "a float, unless its parameter is annotated `int`; in an epilogue, pass an array of integers."
        )
    if isinstance(value, Integral) and not -(2**63) <= int(value) < 2**64:
        refuse(f"the {name} of lang.random must fit in 64 bits, and {value} does not.")


def _as_uint64(value: Value) -> Tile | Constant:
    """A negative value counts as 2**64 more."""
    if isinstance(value, Integral):
        return Constant(dtypes.wrapped(int(value), U64), U64)
    if isinstance(value, Tile) and value.dtype == U64:
        return value
    return elementwise("bitcast", U64, with_dtype(value, I64))


@overload
def random(seed: Value, counters: Value) -> Tile: ...
@overload
def random(seed: np.ndarray | int, counters: np.ndarray) -> np.ndarray: ...
def random(seed: ValueOrArray, counters: ValueOrArray) -> ValueOrArray:
    """A uint32 for each counter n: word `n % 4` of Philox4x32-10 on the block `n // 4`, keyed by the 64-bit seed.

    Each is a constant, an index or a tile of integers. A thread's neighbouring counters share their block's work.
    """
    on_arrays = are_arrays(seed, counters)
    for name, value in (("seed", seed), ("counters", counters)):
        _require_integers(name, value, type_in_reference(value) if on_arrays else type_of(value))
    if on_arrays:
        return as_result(bits.random(as_integers(seed, U64), as_integers(counters, U64)))
    key = _as_uint64(as_value(seed))
    if isinstance(counters, Tile):
        return elementwise("random", U32, key, with_dtype(counters, dtypes.arithmetic_type(counters.dtype)))
    return elementwise("random", U32, key, _as_uint64(as_value(counters)))
