"""Tiles: blocks of values spread over threads' registers, with NumPy's operators."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import BF16, BOOL, F32, F64, I32, DType, arithmetic_type
from pytile.core.evaluation import evaluate
from pytile.core.index import INT32_MAX, Expr, Index, Var
from pytile.core.origin import here, refuse
from pytile.ir import ops
from pytile.ir.values import Constant, Operand, Register, Scalar, Slot, counted, slot_variable
from pytile.lang.control import lane_id, warp_id
from pytile.lang.trace import emit, in_reference, kernel
from pytile.layout.distribution import TileDistribution, make_raked_distribution, reshaped, sliced, slot_of

MAX_SLOTS = 1024


def _operator(function: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: arithmetic(function, *((other, self) if reflected else (self, other)))


def _in_place(function: str) -> Callable[[Any, Any], Any]:
    def update(self: "Tile", other: Any) -> "Tile":
        result = arithmetic(function, self, other)
        if (result.dtype, result.shape) != (self.dtype, self.shape):
            return result
        self.assign(result)
        return self

    return update


class Tile:
    """Arithmetic is fp32, or int32 until an integer meets a float. A tile of shape () is a run-time scalar."""

    def __init__(self, dtype: DType, distribution: TileDistribution | None, name: str = "t") -> None:
        if distribution is not None:
            have = (kernel().warps, kernel().target.warp_size)
            if (distribution.warps, distribution.lanes) != have:
                refuse(
                    f"the distribution is for {distribution.warps} warps of {distribution.lanes} lanes, but "
                    f"{have[0]} warps of {have[1]} run here; build it from lang.num_warps() and "
                    "lang.target().warp_size."
                )
            if distribution.slots > MAX_SLOTS:
                refuse(
                    f"a tile of shape {distribution.lengths} gives each thread {distribution.slots} elements, and "
                    f"{MAX_SLOTS} is the most; use a smaller tile in a lang.range loop, or more warps."
                )
        self.distribution = distribution
        self._register = Register(name, dtype, distribution.slots if distribution else 1)
        emit(ops.Declare, self._register)

    @property
    def dtype(self) -> DType:
        return self._register.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.distribution.lengths if self.distribution else ()

    @property
    def T(self) -> "Tile":
        """The transpose, which shares this tile's registers."""
        return view_as(self, self.distribution.transposed()) if self.distribution else self

    def assign(self, value: Any) -> None:
        """Overwrites the tile, converting to its dtype. This is how a run-time loop carries a value."""
        _compute(self, "copy", [_converted(value, self.dtype)])

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", True), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div"), _operator("div", True), _in_place("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __lt__, __gt__, __le__, __ge__ = _operator("lt"), _operator("lt", True), _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __hash__ = object.__hash__

    def __neg__(self) -> "Tile":
        return arithmetic("neg", self)

    def __pos__(self) -> "Tile":
        return self

    def __abs__(self) -> "Tile":
        return arithmetic("abs", self)

    def __invert__(self) -> "Tile":
        return arithmetic("not", self)

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, Real) or exponent not in range(1, 17):
            refuse(f"`**` takes a constant whole exponent from 1 to 16, not {exponent!r}; write lang.pow(x, y).")
        base = self if isinstance(exponent, Integral) else cast_tile(self, float_type(self))
        return functools.reduce(lambda product, _: product * base, range(int(float(exponent)) - 1), base * 1)

    def __bool__(self) -> NoReturn:
        refuse(
            "a tile's values are known only when the kernel runs, so Python cannot branch on them (`if`, `and`, `or`, "
            "`max`, `min`); write lang.where(condition, a, b), `&`, `|`, lang.maximum or lang.minimum."
        )

    def _not_python(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(
            "a tile lives in GPU registers, so NumPy, `math`, indexing and Python loops cannot read it; use the "
            "functions of pytile.lang (lang.exp, lang.where, lang.slice_tile, ...), or lang.debug(print, tile) to look."
        )

    __array__ = __array_function__ = __float__ = __index__ = __iter__ = _not_python

    def __getitem__(self, key: Any) -> "Tile":
        """Only `:` and None, as in `tile[:, None]`. The result shares this tile's registers."""
        entries = key if isinstance(key, tuple) else (key,)
        whole = [entry for entry in entries if isinstance(entry, slice) and entry == slice(None)]
        if (
            self.distribution is None
            or len(whole) != len(self.shape)
            or len(whole) + sum(e is None for e in entries) != len(entries)
        ):
            self._not_python()
        axes = iter(range(len(whole)))
        return view_as(self, reshaped(self.distribution, [None if entry is None else next(axes) for entry in entries]))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy routes `np.float32(2) * tile` here."""
        names = {"add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "less": "gt"}
        names |= {"greater": "lt", "less_equal": "ge", "greater_equal": "le", "equal": "eq", "not_equal": "ne"}
        if method == "__call__" and not kwargs and ufunc.__name__ in names and inputs[1] is self:
            return getattr(self, f"__{names[ufunc.__name__]}__")(inputs[0])
        self._not_python()

    def __repr__(self) -> str:
        return f"Tile(shape={self.shape}, dtype={self.dtype})"


def view_as(tile: Tile, distribution: TileDistribution | None) -> Tile:
    view = object.__new__(Tile)
    view.distribution, view._register = distribution, tile._register
    return view


def own_coordinates(distribution: TileDistribution) -> tuple[Any, ...]:
    """The element that this thread has in the slot that an op is working on."""
    return distribution.coordinates(warp_id(), lane_id(), counted(slot_variable(distribution.slots)))


@functools.lru_cache(maxsize=1024)
def slot_map(source: TileDistribution, result: TileDistribution, start: tuple[int, ...]) -> "Index | None":
    """Where each thread finds, among its slots of `source`, the element for its slot of `result`; None if it cannot."""
    slot = counted(slot_variable(result.slots))
    if source == result and not any(start):
        return slot
    missing = len(result.lengths) - len(source.lengths)

    def wanted(coordinates: Sequence[Any]) -> list[Any]:
        return [0 if n == 1 else x + at for n, x, at in zip(source.lengths, coordinates[missing:], start)]

    index = slot_of(source, wanted(result.coordinates(0, 0, slot)))
    if (source.warps, source.lanes) != (result.warps, result.lanes):
        return None
    warp, lane, slots = np.indices((result.warps, result.lanes, result.slots), sparse=True)
    found = source.coordinates(warp, lane, evaluate(index, {slot_variable(result.slots): slots}))
    return index if all(np.all(a == b) for a, b in zip(found, wanted(result.coordinates(warp, lane, slots)))) else None


def own_element(value: Tile, result: TileDistribution | None) -> Slot:
    """Where a thread holds the element of `value` that broadcasts to its slot of `result`."""
    if value.distribution is None:
        return Slot(value._register, 0)
    have, want = value.shape, result.lengths if result else ()
    if result is None or len(have) > len(want) or any(a not in (1, b) for a, b in zip(have[::-1], want[::-1])):
        refuse(f"a tile of shape {have} does not broadcast to {want}; give both one shape, or an axis of length 1.")
    index = slot_map(value.distribution, result, (0,) * len(have))
    if index is None:
        refuse(
            f"two tiles of shapes {have} and {want} keep their elements in different threads; load one with "
            "lang.load_tile(window, like=other), or move it with lang.redistribute(tile, other.distribution)."
        )
    return Slot(value._register, index)


def compute_step(result: Tile, function: str, operands: Sequence[Operand]) -> Tile:
    count = result._register.slots
    target = Slot(result._register, counted(slot_variable(count)))
    emit(ops.Compute, count, (ops.Step(target, function, tuple(operands), here(kernel().part)),))
    return result


def _compute(result: Tile, function: str, values: Sequence[Any]) -> Tile:
    operands = [own_element(value, result.distribution) if isinstance(value, Tile) else value for value in values]
    if any(
        isinstance(v, Tile) and v._register is result._register and v.distribution != result.distribution
        for v in values
    ):
        # Slots would be overwritten before they are read.
        return _compute(result, "copy", [_compute(Tile(result.dtype, result.distribution), function, values)])
    return compute_step(result, function, operands)


def elementwise(function: str, dtype: DType, *values: Any) -> Tile:
    layouts = [value.distribution for value in values if isinstance(value, Tile) and value.distribution]
    widest = max(layouts, key=lambda layout: (np.prod(layout.lengths), len(layout.lengths)), default=None)
    return _compute(Tile(dtype, widest), function, values)


def type_of(value: Any) -> DType:
    if isinstance(value, Tile):
        return value.dtype
    if isinstance(value, np.ndarray) and value.ndim:
        refuse(
            f"an array of shape {value.shape} was captured by a traced function. Make it a parameter of the "
            "function, and pass it to the call as a keyword."
        )
    kind = np.asarray(value).dtype if isinstance(value, Real | np.generic | np.ndarray) else None
    if isinstance(value, Expr | Integral) or (kind is not None and kind.kind in "biu"):
        return BOOL if kind == BOOL else I32
    if kind is None or not dtypes.is_float(kind):
        refuse(
            f"a tile cannot be combined with a {type(value).__name__}; pass arrays and tensors as keywords of the call."
        )
    return F32


def common_type(*values: Any) -> DType:
    found = {arithmetic_type(type_of(value)) for value in values}
    return F64 if F64 in found else F32 if F32 in found else I32


def float_type(*values: Any) -> DType:
    return F64 if common_type(*values) == F64 else F32


def _converted(value: Any, dtype: DType) -> Any:
    """A value as an operand of the given type."""
    source = type_of(value)
    if isinstance(value, Expr):
        return value if dtype == I32 else cast_tile(value, dtype)
    if isinstance(value, Tile):
        return value if source == dtype else cast_tile(value, dtype)
    if source == dtype == I32 and not -INT32_MAX - 1 <= value <= INT32_MAX:
        refuse(f"the constant {value} does not fit in int32; write it as a float.")
    return Constant(dtypes.convert(np.asarray(float(value)), dtype).astype(F64).item(), dtype)


def arithmetic(function: str, *values: Any) -> Tile:
    dtype = float_type(*values) if function in _FLOAT_ONLY else common_type(*values)
    if function in ("and", "or", "xor", "not"):
        if dtype != I32:
            refuse(
                "`&`, `|`, `^` and `~` take comparisons or integers, not floats; mind that `&` binds tighter than `<`."
            )
        dtype = BOOL if all(type_of(value) == BOOL for value in values) else I32
    if function in ("exp2", "log2", "reciprocal"):
        dtype = F32
    result = BOOL if function in ("lt", "le", "eq", "ne") else dtype
    return elementwise(function, result, *(_converted(value, dtype) for value in values))


_FLOAT_ONLY = ("div", "sqrt", "floor", "rint")


def select(condition: Any, a: Any, b: Any) -> Tile:
    tiles = {value.dtype for value in (a, b) if isinstance(value, Tile)}
    dtype = type_of(a) if type_of(a) == type_of(b) and (tiles or type_of(a) == BOOL) else common_type(a, b)
    return elementwise("select", dtype, _converted(condition, BOOL), _converted(a, dtype), _converted(b, dtype))


def cast_tile(tile: Any, dtype: Any, rounding: str = "nearest_even") -> Any:
    """Converts a tile, an index or a number. 8-bit floats and integers saturate; bf16 can also "truncate"."""
    dtype = dtypes.element_type(dtype)
    if rounding not in dtypes.ROUNDINGS or (rounding == "truncate" and dtype != BF16):
        refuse(f"rounding={rounding!r} to {dtype} is not offered; use 'nearest_even', or 'truncate' to bfloat16.")
    if in_reference():
        return tile if dtypes.is_float(dtype) else dtypes.convert(np.asarray(tile), dtype).astype(F64)
    if not isinstance(tile, Tile):
        tile = elementwise("copy", type_of(tile), _converted(tile, type_of(tile)))
    if tile.dtype == dtype:
        return tile
    # Narrow types convert only to and from their arithmetic type.
    for wide in (arithmetic_type(tile.dtype), F32 if arithmetic_type(dtype) == F32 else tile.dtype):
        if wide != tile.dtype and wide != dtype and (tile.dtype.itemsize < 4 or (wide == F32 and dtype.itemsize < 4)):
            tile = elementwise("cast", wide, tile)
    if dtype.itemsize < 4 and arithmetic_type(dtype) == I32 and dtype != BOOL and tile.dtype != I32:
        tile = elementwise("cast", I32, tile)
    return elementwise("truncate" if rounding == "truncate" else "cast", dtype, tile)


def default_distribution(lengths: Sequence[int]) -> TileDistribution:
    """Spreads a tile over the current warps, in vectors along its last axis, whatever its dtype."""
    if not isinstance(lengths, Sequence) or len(lengths) not in (1, 2):
        refuse(f"a tile of shape {lengths} has no default distribution; merge axes, or use make_tile_distribution.")
    rows = make_raked_distribution((1, *lengths)[-2:], kernel().warps, kernel().target.warp_size, 8, "block_raked")
    return rows if len(lengths) == 2 else reshaped(rows, [1])


def make_tile(layout: TileDistribution | Sequence[int], dtype: Any = F32, fill: Any = None, name: str = "t") -> Tile:
    """A tile to `assign` to, with a distribution or just a shape: uninitialised, or holding `fill`. () is a scalar."""
    distribution = layout if isinstance(layout, TileDistribution) else default_distribution(layout) if layout else None
    tile = Tile(dtypes.element_type(dtype), distribution, name)
    if fill is not None:
        tile.assign(fill)
    return tile


def scalar_tile(scalar: Scalar) -> Tile:
    return compute_step(Tile(scalar.dtype, None, scalar.name), "copy", [scalar])


def index_tile(distribution: TileDistribution, value: Index) -> Tile:
    """An int32 tile of an index that may depend on `own_coordinates`."""
    return compute_step(
        Tile(I32, distribution, "index"), "copy", [value if isinstance(value, Expr) else Constant(value, I32)]
    )


def to_index(scalar: Any, name: str = "index") -> Any:
    """Turns an int32 tile of one element into an index, for a loop's limit or a window's origin."""
    if not isinstance(scalar, Tile) or scalar.dtype != I32 or np.prod(scalar.shape) != 1:
        refuse(f"lang.to_index takes an int32 tile of one element, not {scalar!r}.")
    variable = Var(name)
    emit(ops.ReadIndex, variable, scalar._register)
    return variable


def gather_slots(tile: Tile, distribution: TileDistribution, start: Sequence[int], name: str = "t") -> Tile | None:
    """A copy of a part of the tile, if no element has to leave its thread."""
    assert tile.distribution is not None
    index = slot_map(tile.distribution, distribution, tuple(start))
    return (
        None
        if index is None
        else compute_step(Tile(tile.dtype, distribution, name), "copy", [Slot(tile._register, index)])
    )


def slice_tile(tile: Tile, start: Sequence[int], lengths: Sequence[int]) -> Tile:
    """A copy of the box at `start`, of which every thread must hold an equal share."""
    fits = tile.distribution is not None and len(start) == len(lengths) == len(tile.shape)
    distribution = sliced(tile.distribution, lengths) if tile.distribution and fits else None
    result = gather_slots(tile, distribution, start, "slice") if distribution else None
    if result is None:
        refuse(
            f"the box of {tuple(lengths)} at {tuple(start)} is not spread evenly over the threads that hold this "
            f"{tile.shape} tile; take a larger box, at a multiple of its own size."
        )
    return result


def debug(function: Callable[..., Any], *values: Any) -> None:
    """Has the simulator call `function` with the tiles as arrays and the indices as ints. A GPU does nothing."""
    if in_reference():
        return
    traced = [value for value in values if isinstance(value, Tile | Expr)]

    def call(*arrays: Any) -> None:
        found = iter(arrays)
        function(*(next(found) if isinstance(value, Tile | Expr) else value for value in values))

    emit(ops.Debug, call, tuple((v._register, v.distribution) if isinstance(v, Tile) else v for v in traced))
