"""The function that a norm applies to each element of its result: its keywords, its calls and its gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import attrs
import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops.dtypes import is_float
from pytile.ops.rows.piece import Piece

_IS_MACHINERY = True  # so an error belongs to a line of the user's function
_OWN_NAMES = ("x", "weight", "bias", "residual", "total", "scales")
Values = TypeVar("Values", lang.Tile, np.ndarray)


def _widened(tile: lang.Tile) -> lang.Tile:
    if tile.dtype.kind == "b":
        return tile
    return lang.cast_tile(tile, "float32" if is_float(tile.dtype) else lang.arithmetic_type(tile.dtype))


@attrs.frozen
class NormEpilogue:
    who: str
    function: Callable[..., object]

    @property
    def keywords(self) -> list[ep.Keyword]:
        return ep.function_keywords(self.function, f"{self.who}'s epilogue")

    def check_keywords(self) -> None:
        for name, use, *_ in self.keywords:
            if use != "input":
                raise pt.SpecError(f"{self.who}'s epilogue takes *{name}; give each array a parameter of its own.")
            if name in _OWN_NAMES or name.startswith("d_") or pt.Arguments.is_reserved(name):
                raise pt.SpecError(
                    f"{self.who}'s epilogue asks for {name!r}, a name that calls use themselves; rename that "
                    f"parameter, as to 'my_{name}'."
                )

    def load_arguments(self, symbols: pt.Symbols, piece: Piece) -> dict[str, lang.Tile]:
        names = [keyword.name for keyword in self.keywords]
        numbers = {name: symbols.number(name) for name in names if name in symbols.scalars}
        return numbers | {name: _widened(piece.fetch(name)) for name in names if name in symbols.views}

    def pick_arguments(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> dict[str, np.ndarray]:
        """For a reference, which gets bools and narrow integers as float64."""
        arguments = {keyword.name: values[keyword.name] for keyword in self.keywords if keyword.name in values}
        for name, value in arguments.items():
            if given.is_array(name) and not is_float(dtype := given.array(name).dtype):
                arguments[name] = value != 0 if dtype.kind == "b" else lang.cast_tile(value, dtype)
        return arguments

    def _call(self, y: object, arguments: Mapping[str, object]) -> object:
        return ep.call_with_keywords(self.function, [y], arguments, arguments.__getitem__)

    def apply(self, y: Values, arguments: Mapping[str, Values]) -> Values:
        with lang.element_by_element(f"{self.who}'s epilogue", y):
            return cast(Values, self._call(y, arguments))

    def pull_back(
        self, y: Values, arguments: Mapping[str, Values], names: Sequence[str], d_out: Values
    ) -> tuple[Values, dict[str, Values]]:
        """The gradients of y and of the arguments that are named, each in y's shape."""

        def function(value: object, *chosen: object) -> object:
            return self._call(value, {**arguments, **dict(zip(names, chosen))})

        with lang.element_by_element(f"{self.who}'s epilogue", y):
            value, pullback = lang.vjp(function, y, *(arguments[name] for name in names))
        if value.shape != y.shape:
            raise pt.SpecError(f"{self.who}'s epilogue gives one value for all elements; let it depend on its first.")
        gradients = pullback(d_out)
        return gradients[0], dict(zip(names, gradients[1:]))
