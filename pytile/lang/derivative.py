"""Gradients of elementwise functions, in reverse mode.

Each element of the value depends on one element of each argument. So one sweep back from the value, right after the
function, finds a slope for each argument, and the pullback only multiplies by it. It reads none of the function's
registers, which the caller is therefore free to change.
"""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple, cast, overload

import numpy as np

from pytile.core.dtypes import F32, F64, DType, is_float
from pytile.core.errors import SpecError
from pytile.core.index import Expr
from pytile.core.origin import definition_of, refuse
from pytile.lang.array_tape import ArrayTape, Followed
from pytile.lang.promotion import float_type, type_of
from pytile.lang.recording import current_tape, recording_on
from pytile.lang.selection import where
from pytile.lang.slopes import RULES, Node, Obstacle, Slope, Source, Term
from pytile.lang.tile import Tile, Value, ValueOrArray, as_value, make_tile, with_dtype
from pytile.lang.tile_tape import TileTape
from pytile.lang.typed_arrays import are_arrays, type_in_reference, typed


def _times(a: Term | float, b: Term | float) -> Term | float:
    if isinstance(a, float) and a == 1:
        return b
    return a if isinstance(b, float) and b == 1 else a * b


def _chained(outer: Slope, inner: Slope) -> Slope:
    factor = _times(outer.factor, inner.factor)
    if outer.mask is None or inner.mask is None:
        return Slope(factor, inner.mask if outer.mask is None else outer.mask)
    return Slope(factor, outer.mask & inner.mask)


def _masked(factor: Term | float, mask: Term | None) -> Term | float:
    return factor if mask is None else where(mask, factor, 0.0)


def _summed(a: Slope, b: Slope) -> Slope:
    """The mask is kept, since what comes before an unchosen branch may have an infinite slope too."""
    if a.mask is b.mask:
        return Slope(a.factor + b.factor, a.mask)
    return Slope(_masked(*a) + _masked(*b), None if a.mask is None or b.mask is None else a.mask | b.mask)


def _sweep(nodes: Sequence[Node], last: Source, prepare: Callable[[object], object]) -> dict[Node, Slope]:
    """The slope of `last` by each node that it depends on. Rules get `prepare` of each value."""
    if isinstance(last, Obstacle):
        raise SpecError(
            f"{last.origin}: lang.vjp cannot differentiate {last.what}, which lies between an argument and the "
            "function's value. Keep to operators and elementwise functions of pytile.lang, choose with lang.where, "
            "and do the rest before or after the call."
        )
    slopes = {last: Slope(1.0)} if last else {}
    for node in reversed(nodes):
        if node not in slopes or not node.sources:
            continue
        values = [prepare(value) for value in (node.value, *node.operands)]
        for source, rule in zip(node.sources, RULES[node.function]):
            if source and rule:
                slope = _chained(slopes[node], rule(*values))
                slopes[source] = _summed(slopes[source], slope) if source in slopes else slope
    return slopes


def _require_floats(arguments: Sequence[object], dtype_of: Callable[[object], DType]) -> None:
    for position, argument in enumerate(arguments):
        if not isinstance(argument, Real) and not is_float(dtype_of(argument)):
            refuse(
                f"argument {position} of lang.vjp's function has the dtype {dtype_of(argument)}, and only floats have "
                "gradients; convert it with lang.cast_tile, or let the function capture it as a constant."
            )


def _require_one_value(function: object, value: object) -> None:
    if not isinstance(value, Tile | Expr | Followed | np.ndarray | np.generic | Real):
        raise SpecError(
            f"{definition_of(function)}: the function given to lang.vjp returned {value!r}; it must return one tile."
        )


class Differentiated(NamedTuple):
    value: Tile
    slopes: list[Slope | None]  # by each argument; two that are bound to be equal may share their tiles
    functions: set[str]  # all that it called, by their names in slopes.py if they have any


def differentiate(function: Callable[..., object], arguments: Sequence[Tile]) -> Differentiated:
    """The function may change the arguments in place."""
    tape = TileTape(arguments)
    with recording_on(tape):
        returned = function(*arguments)
    _require_one_value(function, returned)
    value = returned if isinstance(returned, Tile) else with_dtype(cast(Value, returned), type_of(returned))
    layout = value.distribution

    def spread(term: object) -> object:
        """A row and a column do not broadcast to one another, though both do to the value."""
        if isinstance(term, Tile) and term.distribution not in (None, layout):
            return make_tile(layout or (), term.dtype, term)
        return term

    found = _sweep(tape.nodes, tape.finish(value), spread)
    slopes = [found.get(node) for node in tape.nodes[: len(arguments)]]
    return Differentiated(value, slopes, tape.functions)


def _of_tiles(
    function: Callable[..., object], given: Sequence[Value]
) -> tuple[Tile, Callable[[Value], tuple[Tile, ...]]]:
    _require_floats(given, type_of)
    arguments = [+tile if isinstance(tile, Tile) else with_dtype(tile, F32) for tile in given]
    dtypes = [float_type(tile) for tile in arguments]
    value, shared_slopes, _ = differentiate(function, arguments)
    layout = value.distribution

    def own(slope: Slope) -> Slope:
        """A copy, since either part may be the value, or a tile of the caller's."""
        factor, mask = slope
        return Slope(+factor if isinstance(factor, Tile) else factor, +mask if isinstance(mask, Tile) else mask)

    slopes = [None if slope is None else own(slope) for slope in shared_slopes]

    def gradient(cotangent: Value, slope: Slope | None, dtype: DType) -> Tile:
        scaled = make_tile(layout or (), dtype, cotangent)
        if slope is None:
            return make_tile(layout or (), dtype, 0.0)
        return with_dtype(_masked(_times(scaled, slope.factor), slope.mask), dtype)

    def pullback(cotangent: Value) -> tuple[Tile, ...]:
        return tuple(gradient(cotangent, slope, dtype) for slope, dtype in zip(slopes, dtypes))

    return value, pullback


def _of_arrays(
    function: Callable[..., object], given: Sequence[object]
) -> tuple[np.ndarray, Callable[[np.ndarray | float], tuple[np.ndarray, ...]]]:
    _require_floats(given, type_in_reference)
    dtypes = [F32 if isinstance(array, Real) else type_in_reference(array) for array in given]
    tape = ArrayTape([typed(array, dtype) for array, dtype in zip(given, dtypes)])
    with np.errstate(all="ignore"):
        with recording_on(tape):
            returned = function(*tape.arguments)
        _require_one_value(function, returned)
        value, last = tape.finish(returned)
        found = _sweep(tape.nodes, last, lambda term: term)
    slopes = [found.get(node) for node in tape.nodes[: len(given)]]
    shape = value.shape

    def gradient(cotangent: np.ndarray, slope: Slope | None, dtype: DType) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = 0.0 if slope is None else _masked(cast(Term, cotangent) * slope.factor, slope.mask)
        return typed(np.broadcast_to(np.asarray(result), shape), F64 if dtype == F64 else F32)

    def pullback(cotangent: np.ndarray | float) -> tuple[np.ndarray, ...]:
        array = np.asarray(cotangent, F64)
        if array.ndim > len(shape) or any(a not in (1, b) for a, b in zip(array.shape[::-1], shape[::-1])):
            refuse(f"a cotangent of shape {array.shape} does not broadcast to the value's, which is {shape}.")
        return tuple(gradient(array, slope, dtype) for slope, dtype in zip(slopes, dtypes))

    return value, pullback


@overload
def vjp(  # type: ignore[overload-overlap]  # numbers alone give a tile in a kernel, and an array outside
    function: Callable[..., object], *tiles: Value
) -> tuple[Tile, Callable[[Value], tuple[Tile, ...]]]: ...
@overload
def vjp(
    function: Callable[..., object], *tiles: np.ndarray | float
) -> tuple[np.ndarray, Callable[[np.ndarray | float], tuple[np.ndarray, ...]]]: ...
def vjp(function: Callable[..., object], *tiles: ValueOrArray) -> tuple[object, Callable[..., tuple[object, ...]]]:
    """The value of an elementwise `function(*tiles)`, which is traced once, and its pullback, as from `jax.vjp`.

    `pullback(cotangent)` gives a gradient for each argument: a new tile of fp32, or of fp64 for an fp64 argument. Each
    is laid out as the value, so the caller sums it over any axis along which the argument was broadcast.

    The function gets copies of the tiles, and whatever else it reads is a constant. Anything without a derivative
    between an argument and the value is refused. On arrays, as in `spec.reference`, it computes in float64.
    """
    if not callable(function):
        refuse(f"lang.vjp takes a function and then its arguments, not {function!r} first.")
    if current_tape() is not None:
        refuse("lang.vjp was called by a function that it is differentiating; second derivatives are not offered.")
    if are_arrays(*tiles):
        return _of_arrays(function, tiles)
    return _of_tiles(function, [as_value(tile) for tile in tiles])
