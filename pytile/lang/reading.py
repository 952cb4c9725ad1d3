"""A tile's values, for the kernel's indices and for the simulator's Python."""

from collections.abc import Callable

import numpy as np

from pytile.core.dtypes import BOOL, I32, arithmetic_type, integer_range, is_float
from pytile.core.index import INT32_MAX, Expr, Index, Var, as_index, element, marked
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.control import as_condition, let
from pytile.lang.registers import register_of
from pytile.lang.tile import Tile, with_dtype
from pytile.lang.trace import emit, in_reference


def _read(tile: Tile, slot: Index, variable: Var, typical: Index | None = None) -> Index:
    register = register_of(with_dtype(tile, I32))
    emit(ops.ReadIndex, variable, register, typical=typical)
    return element(variable, slot) if register.slots > 1 else variable


def index_in_slot(tile: Tile, slot: Index, name: str, saturates: bool) -> Index:
    """The integer that each thread has in a slot. Unless it `saturates` to int32, it is exact within 2**62 of 0."""
    if saturates or arithmetic_type(tile.dtype) == I32:
        return _read(tile, slot, Var(name))
    least, greatest = (end >> 31 for end in integer_range(tile.dtype))
    high = _read(tile >> 31, slot, Var(f"{name}_high", max(least, -INT32_MAX - 1), min(greatest, INT32_MAX)))
    return high * 2**31 + _read(tile & INT32_MAX, slot, Var(f"{name}_low", 0, INT32_MAX))


def to_index(scalar: Tile, name: str = "index", typical: Index | None = None) -> Index:
    """Turns a tile of one integer into an index, for a loop's limit or a window's origin. A bool gives a condition.

    `plan.explain()` has no data. For an int32, it takes the value to be `typical`, and else guesses.
    """
    if not isinstance(scalar, Tile) or is_float(scalar.dtype) or np.prod(scalar.shape) != 1:
        refuse(f"lang.to_index takes an int32 tile of one element, or one of another integer type, not {scalar!r}.")
    if typical is not None:
        if scalar.dtype != I32:
            refuse(f"lang.to_index takes `typical` for an int32, not {scalar!r}; convert it with lang.cast_tile.")
        return _read(scalar, 0, Var(name), as_index(typical, "the typical value"))
    if scalar.dtype == BOOL:
        return marked(_read(scalar, 0, Var(name, 0, 1)), is_comparison=True)
    index = index_in_slot(scalar, 0, name, saturates=False)
    return index if isinstance(index, Var) else let(name, index)


@as_condition.register
def _condition_of_tile(tile: Tile, what: str) -> Index:
    if np.prod(tile.shape) != 1:
        refuse(
            f"{what} is a comparison of indices, or one element, not a tile of shape {tile.shape}; choose elements "
            "with lang.where(tile, a, b), or ask whether any is true with lang.reduce(tile, 'max')."
        )
    return as_index(to_index(tile if tile.dtype == BOOL else tile != 0, "condition"), what)


def debug(function: Callable[..., object], *values: object) -> None:
    """Has the simulator call `function` with the tiles as arrays and the indices as ints. A GPU does nothing."""
    if in_reference():
        return
    traced = [value for value in values if isinstance(value, Tile | Expr)]

    def call(*arrays: object) -> None:
        found = iter(arrays)
        function(*(next(found) if isinstance(value, Tile | Expr) else value for value in values))

    emit(ops.Debug, call, tuple((register_of(v), v.distribution) if isinstance(v, Tile) else v for v in traced))
