"""A tile's values, for the kernel's indices and for the simulator's Python."""

from collections.abc import Callable

import numpy as np

from pytile.core.dtypes import BOOL, I32, is_float
from pytile.core.index import Expr, Index, Var, as_index, marked
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.control import as_condition
from pytile.lang.registers import register_of
from pytile.lang.tile import Tile, with_dtype
from pytile.lang.trace import emit, in_reference


def to_index(scalar: Tile, name: str = "index") -> Index:
    """Turns a tile of one integer or bool into an index, for a loop's limit or a window's origin."""
    if not isinstance(scalar, Tile) or is_float(scalar.dtype) or np.prod(scalar.shape) != 1:
        refuse(f"lang.to_index takes an int32 tile of one element, or one of another integer type, not {scalar!r}.")
    variable = Var(name, 0, 1) if scalar.dtype == BOOL else Var(name)
    emit(ops.ReadIndex, variable, register_of(with_dtype(scalar, I32)))
    return marked(variable, is_comparison=scalar.dtype == BOOL)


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
