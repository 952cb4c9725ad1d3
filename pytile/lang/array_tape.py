"""Finds how a function's value depends on its arguments in a reference, where arrays stand for tiles.

The function gets stand-ins that are no arrays, since `np.asarray` would strip a subclass of its history unnoticed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pytile.core.dtypes import BOOL, F64, DType, is_float
from pytile.core.origin import here, refuse
from pytile.lang.recording import StandIn, recording_on
from pytile.lang.slopes import Node, Obstacle, Source, follow
from pytile.lang.typed_arrays import cast_array, type_in_reference

# The IR's names for NumPy's. For a comparison it matters only that it is one.
_FUNCTIONS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "remainder": "mod",
    "power": "pow",
    "negative": "neg",
    "positive": "copy",
    "absolute": "abs",
    "maximum": "max",
    "minimum": "min",
    "equal": "eq",
    "not_equal": "ne",
    **dict.fromkeys(("less", "greater"), "lt"),
    **dict.fromkeys(("less_equal", "greater_equal"), "le"),
}


class Followed(StandIn, NDArrayOperatorsMixin):
    """An array that depends on an argument. An update in place gives it another array, and changes none."""

    def __init__(self, tape: "ArrayTape", array: np.ndarray, source: Source) -> None:
        self.tape, self.array, self.source = tape, array, source

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.array)

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def T(self) -> NoReturn:
        refuse("lang.vjp cannot differentiate a transpose or a new axis; make the view before the call.")

    def __getitem__(self, key: object) -> "Followed":
        return self if isinstance(key, tuple) and not key else self.T

    def assign(self, value: object) -> None:
        dtype = type_in_reference(self.array)
        spread = np.broadcast_to(np.asarray(_array_of(value)), self.shape)
        self._become(self.tape.note("copy", [value], cast_array(spread, dtype), "assign"))

    def _become(self, value: object) -> None:
        self.array, self.source = _array_of(value), _source_of(value)

    def __copy__(self) -> "Followed":
        return Followed(self.tape, self.array, self.source)

    def __deepcopy__(self, memo: object) -> "Followed":
        return self.__copy__()

    def __bool__(self) -> NoReturn:
        refuse("Python cannot branch on a tile's values; write lang.where(condition, a, b).")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(
            "lang.vjp cannot follow a value into memory or into NumPy. Compute with operators and the functions of "
            "pytile.lang, and store the value after the call."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        (out,) = cast("tuple[object]", options.pop("out", (None,)))
        result = getattr(ufunc, method)(*map(_array_of, inputs), **options)
        name = _FUNCTIONS.get(ufunc.__name__, ufunc.__name__) if method == "__call__" and not options else method
        if ufunc is np.floor_divide and is_float(type_in_reference(result)):
            name = "whole_quotient"
        value = self.tape.note(name, inputs, result, f"np.{ufunc.__name__}")
        if isinstance(out, Followed):
            out._become(value)
            return out
        if isinstance(out, np.ndarray):
            return self.tape.overwrite(out, value)
        return value

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if function is not np.where or len(args) != 3:
            refuse(f"lang.vjp cannot differentiate np.{function.__name__}; use the functions of pytile.lang.")
        return self.tape.note("select", args, function(*map(_array_of, args)), "lang.where")


def _array_of(value: object) -> np.ndarray:
    """Whatever is no stand-in stays as it is, in lists and tuples too."""
    if isinstance(value, list | tuple):
        return cast(np.ndarray, type(value)(map(_array_of, value)))
    return value.array if isinstance(value, Followed) else cast(np.ndarray, value)


def _source_of(value: object) -> Source:
    return value.source if isinstance(value, Followed) else None


def _flattened(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def _kept(value: object) -> object:
    """An operand as the rules take it. A constant is copied, since the function may yet change it."""
    if isinstance(value, Followed):
        return np.asarray(value.array)
    return np.array(value, F64)[()] if isinstance(value, np.ndarray | np.generic) else value


class ArrayTape:
    def __init__(self, arguments: Sequence[np.ndarray]) -> None:
        self.nodes = [Node("argument", None) for _ in arguments]  # each comes after its sources
        self.arguments = [Followed(self, array, node) for array, node in zip(arguments, self.nodes)]
        self._overwritten: list[tuple[np.ndarray, object]] = []

    def call(self, function: Callable[..., object], arguments: Sequence[object], options: dict[str, object]) -> object:
        with recording_on(None):
            result = function(*map(_array_of, arguments), **options)
        name = function.__name__
        if name == "cast_array":
            source, dtype = type_in_reference(_array_of(arguments[0])), arguments[1]
            is_flat = dtype == BOOL or (is_float(source) and not is_float(cast(DType, dtype)))
            name = "to_integer" if is_flat else "cast"
            arguments = arguments[:1]
        return self.note(name, list(_flattened(arguments)), result, f"lang.{name}")

    def note_step(self, function: str, operands: Sequence[object], result: object) -> None:
        """Arrays emit no steps."""

    def note(self, function: str, operands: Sequence[object], result: object, what: str) -> object:
        """The result, as a stand-in if it depends on an argument."""
        if isinstance(result, list | tuple):
            return type(result)(self.note(function, operands, part, what) for part in result)
        sources = [_source_of(operand) for operand in operands]
        if all(source is None for source in sources):
            return result
        kept = [_kept(operand) for operand in operands]
        if function == "select":
            kept[0] = np.asarray(kept[0]) != 0
        source = follow(function, np.asarray(result), tuple(kept), sources, what, here())
        if isinstance(source, Node):
            self.nodes.append(source)
        return result if source is None else Followed(self, cast(np.ndarray, result), source)

    def overwrite(self, constant: np.ndarray, value: object) -> object:
        """For `constant += x`, which binds the name to a stand-in.

        Another name for the same array would lose the dependence, so the array holds NaN until the function ends.
        """
        if constant.dtype == F64 and constant.shape == np.shape(_array_of(value)):
            constant[...] = np.nan
            self._overwritten.append((constant, value))
        return value

    def finish(self, value: object) -> tuple[np.ndarray, Node | Obstacle | None]:
        for constant, last in self._overwritten:
            constant[...] = _array_of(last)
        return np.asanyarray(_array_of(value)).copy(), _source_of(value)
