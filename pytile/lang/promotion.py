"""The dtype of each kind of operand, and the dtype in which several are combined."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import TypeVar

import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import BOOL, F32, F64, I32, I64, SIGNED, U32, U64, DType, arithmetic_type
from pytile.core.index import Expr, is_comparison_value
from pytile.core.origin import refuse
from pytile.lang.control import IndexVariable
from pytile.lang.registers import TileBase, register_of
from pytile.lang.trace import kernel

_Tile = TypeVar("_Tile", bound=TileBase)


def type_of(value: object) -> DType:
    """Refuses what cannot be combined with a tile."""
    if isinstance(value, TileBase):
        return value.dtype
    if is_comparison_value(value):
        return BOOL
    if isinstance(value, np.ndarray) and value.ndim:
        refuse(
            f"an array of shape {value.shape} was captured by a traced function. Make it a parameter of the "
            "function, and pass it to the call as a keyword."
        )
    kind = np.asarray(value).dtype if isinstance(value, Real | np.generic | np.ndarray) else None
    if isinstance(value, Expr | Integral) or (kind is not None and kind in (BOOL, *dtypes.INTEGERS)):
        return BOOL if kind == BOOL else I32
    if isinstance(value, IndexVariable):
        refuse("an IndexVariable is not its value; write `variable.get()`.")
    if kind is None or not dtypes.is_float(kind):
        refuse(
            f"a tile cannot be combined with a {type(value).__name__}; give a tile, an index or a number. Load an "
            "array with lang.load_tile, or in an epilogue pass it as a keyword of the call."
        )
    return F32


def promoted(types: Collection[DType]) -> DType:
    """The type in which tiles of these types are combined. For integers it is NumPy's, but never below int32."""
    found = {arithmetic_type(dtype) for dtype in types}
    signed = [dtype for dtype in types if dtype in SIGNED]
    if F64 in found:
        return F64
    if F32 in found:
        return F32
    if U64 in found:
        if signed:
            refuse(
                f"no integer type holds both uint64 and {signed[0]}; convert one with lang.cast_tile or lang.bitcast."
            )
        return U64
    if U32 in found:
        return I64 if signed else U32
    return I64 if I64 in found else I32


def with_wide_constants(types: list[DType], values: Collection[object]) -> list[DType]:
    """A `np.uint64` widens unsigned tiles. NumPy's signed scalars are mostly sizes, and count as Python's ints."""
    are_unsigned = bool(types) and all(dtype in dtypes.UNSIGNED for dtype in types)
    return [*types, U64] if are_unsigned and any(isinstance(value, np.uint64) for value in values) else types


def common_type(*values: object) -> DType:
    """Whole numbers and indices have no say: they take the type of the tiles that they meet."""
    types = [type_of(value) for value in values if isinstance(value, TileBase) or type_of(value) == F32]
    return promoted(with_wide_constants(types, values))


def float_type(*values: object) -> DType:
    return F64 if F64 in [type_of(value) for value in values] else F32


def is_truth(value: object) -> bool:
    """Whether it is a mask, or was made of masks by a maximum, a minimum or a product. In NumPy that is a mask too."""
    return isinstance(value, TileBase) and (value.dtype == BOOL or register_of(value) in kernel().truths)


def as_truth_if(condition: bool, tile: _Tile) -> _Tile:
    if condition:
        kernel().truths.add(register_of(tile))
    return tile
