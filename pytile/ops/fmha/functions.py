"""The user's `score` and `mask`: the keywords that they ask for, and how they are called."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, cast

import attrs
import numpy as np

import pytile as pt
from pytile import lang

_IS_MACHINERY = True  # so a read belongs to the line of the function that asks for it
_LEADING = {"score": ("s", "batch", "head", "query", "key"), "mask": ("batch", "head", "query", "key")}
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Keyword(NamedTuple):
    name: str
    is_optional: bool


def keywords_of(field: str, function: Callable[..., object] | None) -> list[Keyword]:
    """The parameters that follow those which every such function has."""
    if function is None:
        return []
    leading = _LEADING[field]
    if not callable(function):
        example = f"lambda {', '.join(leading)}, table: {'s + ' if field == 'score' else ''}table[query, key]"
        raise pt.SpecError(
            f"{field} is a {type(function).__name__}, but it must be a function. Pass an array in the call, and index "
            f"it, as {field}={example} does."
        )
    wanted = f"it must take ({', '.join(leading)}), and then any arrays and numbers, each under a name of its own"
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise pt.SpecError(f"{field}={function!r} is no Python function; {wanted}.") from None
    parameters = list(signature.parameters.values())
    first, further = parameters[: len(leading)], parameters[len(leading) :]
    takes_leading = len(first) == len(leading) and all(parameter.kind in _BY_POSITION for parameter in first)
    if field == "mask" and parameters and parameters[0].name in ("s", "score"):
        raise pt.SpecError(f"mask is a function with the parameters {signature}, but {wanted}. Did you mean score=?")
    if not takes_leading or any(parameter.kind not in _BY_NAME for parameter in further):
        raise pt.SpecError(f"{field} is a function with the parameters {signature}, but {wanted}.")
    return [Keyword(parameter.name, parameter.default is not parameter.empty) for parameter in further]


def integer_size(keyword: str) -> str:
    """The name of the size as which an int reaches the kernel."""
    return f"{keyword}_integer"


def checked_result(field: str, result: object) -> object:
    """A number may look like a mask, and mean the opposite: an additive one is 0 where it shows a key."""
    dtype = getattr(result, "dtype", np.dtype(type(result)) if isinstance(result, int | float) else None)
    if result is None or isinstance(result, tuple | list | str | IndexedArray):
        raise pt.SpecError(f"the {field} function returned {result!r}; it must return one value for each score.")
    if dtype is None:  # an index, made of an array's lengths
        return result
    if field == "mask" and dtype.kind != "b":
        raise pt.SpecError(
            f"the mask function returned {dtype}, but it must return bools, true where the query sees the key. Compare "
            "an array of 0 and 1 with `!= 0` before `~`, `&` or `|`; add an array of 0 and -inf in a score function."
        )
    if field == "score" and dtype.kind == "b":
        raise pt.SpecError("the score function returned bools, but it must return the new score; did you mean mask=?")
    return result


@attrs.frozen(eq=False, repr=False)
class IndexedArray:
    """An array as the functions get it. It can only be indexed, so each read of it is known."""

    name: str
    shape: Sequence[lang.Index]
    dtype: lang.DType
    read: Callable[[tuple[object, ...]], object]

    def __getitem__(self, key: object) -> object:
        coordinates = key if isinstance(key, tuple) else (key,)
        are_integers = not any(at is None or at is ... or isinstance(at, slice | float) for at in coordinates)
        if len(coordinates) != len(self.shape) or not are_integers:
            raise pt.SpecError(
                f"{self.name} has {len(self.shape)} axes, and is indexed by {len(coordinates)}; give one integer for "
                f"each, in one pair of brackets and with no slices, as in {self.name}[batch, key]."
            )
        return self.read(coordinates)

    def _refuse_whole(self, *_: object, **__: object) -> NoReturn:
        raise pt.SpecError(f"{self.name} is an array, so index it, as in {self.name}[head]; or pass a number.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse_whole
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __neg__ = __abs__ = _refuse_whole
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refuse_whole
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse_whole
    __iter__ = __bool__ = __float__ = __index__ = __array__ = _refuse_whole
    __array_ufunc__ = None  # so tiles and NumPy's arrays leave their operators to those above
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"the array {self.name}"


# Gets an array's name, the coordinates of a read and what it gave, and returns what the function should see.
Watcher = Callable[[str, tuple[object, ...], lang.Tile], lang.Tile]


def _unwatched(name: str, coordinates: tuple[object, ...], value: lang.Tile) -> lang.Tile:
    return value


class _BarePosition(lang.Tile):
    """A function's own `batch`, `head`, `query` or `key`, for as long as it has not changed it."""

    axis_name: str

    @staticmethod
    def of(axis_name: str, tile: lang.Tile) -> "_BarePosition":
        copy = cast(_BarePosition, +tile)
        copy.__class__, copy.axis_name = _BarePosition, axis_name
        return copy

    def assign(self, value: lang.Tile | lang.Index | float) -> None:
        super().assign(value)
        self.axis_name = ""


class Position(NamedTuple):
    """For each score, as int32 tiles. What all share is a scalar."""

    batch: lang.Tile
    head: lang.Tile
    query: lang.Tile
    key: lang.Tile


@attrs.frozen(eq=False)
class UserFunction:
    field: str
    function: Callable[..., object]
    symbols: pt.Symbols
    ranks: Mapping[str, int]  # of the arrays; one with no axes has a view of one element

    def _require_long_enough(self, name: str, coordinates: tuple[object, ...]) -> None:
        """Whoever expects an axis to broadcast would get zeros."""
        sizes, shape = self.symbols.sizes, self.symbols.views[name].shape
        for axis, (at, length) in enumerate(zip(coordinates, shape)):
            position = at.axis_name if isinstance(at, _BarePosition) else ""
            if position in ("batch", "head"):
                is_enough = length >= sizes["sequences" if position == "batch" else "heads"]
            elif position:
                is_enough = (length != 1) | (sizes["queries" if position == "query" else "keys"] <= 1)
            else:
                continue
            advice = " Offsets have no 0 in front, which would be one more sequence." if position == "batch" else ""
            lang.expect(
                is_enough,
                f"axis {axis} of {name} is too short to be indexed by `{position}`, and does not broadcast. Index an "
                f"axis of length 1 by 0, or write `+{position}` to read zeros beyond its end.{advice}",
            )

    def _argument(self, name: str, watch: Watcher) -> object:
        if integer_size(name) in self.symbols.sizes:
            return lang.make_tile((), "int32", self.symbols.sizes[integer_size(name)])
        if name not in self.ranks:
            return self.symbols.number(name)
        view = self.symbols.views[name]

        def read(coordinates: tuple[object, ...]) -> lang.Tile:
            self._require_long_enough(name, coordinates)
            value = view[coordinates]
            assert isinstance(value, lang.Tile)
            return watch(name, coordinates, value)

        return IndexedArray(name, view.shape, view.dtype, read) if self.ranks[name] else read((0,))

    def __call__(self, *leading: lang.Tile, watch: Watcher = _unwatched) -> lang.Tile:
        """The result is laid out as the last of the tiles. The function gets copies, which it may change."""
        asked = [keyword.name for keyword in keywords_of(self.field, self.function)]
        given = (*self.ranks, *self.symbols.scalars)
        names = [name for name in asked if name in given or integer_size(name) in self.symbols.sizes]
        like = leading[-1]
        named = zip(_LEADING[self.field], leading)
        copies = [+tile if axis_name == "s" else _BarePosition.of(axis_name, tile) for axis_name, tile in named]
        divisions = lang.fast_division() if self.field == "score" else contextlib.nullcontext()
        with lang.element_by_element(f"the {self.field} function", like), divisions:
            arguments = {name: self._argument(name, watch) for name in names}
            result = checked_result(self.field, self.function(*copies, **arguments))
        dtype = "float32" if self.field == "score" else "bool"
        return lang.make_tile(like.distribution or (), dtype, cast(lang.Tile, result))
