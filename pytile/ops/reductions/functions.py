"""A reduction's `elementwise`: its keywords, and how it is called on tiles and in a reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops.dtypes import widened

Function = Callable[..., lang.Tile]
_Values = TypeVar("_Values", lang.Tile, np.ndarray)


def keywords_of(function: Function | None) -> list[ep.Keyword]:
    return [] if function is None else ep.function_keywords(function, "Reduce")


def check_keywords(function: Function | None) -> None:
    for keyword in keywords_of(function):
        if keyword.use != "input":
            raise pt.SpecError(f"elementwise takes *{keyword.name}, but Reduce passes inputs by name; name each one.")
        if pt.Arguments.is_reserved(keyword.name) or keyword.name in ("x", "dy", "dx"):
            raise pt.SpecError(f"elementwise uses the name {keyword.name!r}, which Reduce reserves; rename it.")


def check_names(function: Function | None, given: pt.Arguments, required: list[str], optional: list[str]) -> None:
    """Of the call, which has the function's keywords beside these."""
    keywords = keywords_of(function)
    given.check_names(
        required + [keyword.name for keyword in keywords if not keyword.optional],
        optional + [keyword.name for keyword in keywords if keyword.optional],
    )


def sort_keywords(function: Function | None, given: pt.Arguments) -> tuple[list[str], list[str]]:
    """The names of the function's arrays in this call, and of its numbers."""
    names = [keyword.name for keyword in keywords_of(function) if keyword.name in given]
    return [name for name in names if not given.is_number(name)], [name for name in names if given.is_number(name)]


def call(function: Function | None, inputs: Mapping[str, _Values]) -> _Values:
    """Its result for each element of `inputs["x"]`, even if it does not depend on that."""
    x = inputs["x"]
    if function is None:
        return x
    with lang.element_by_element("elementwise", x):
        result = cast(_Values, ep.call_with_keywords(function, [x], inputs, inputs.__getitem__))
    return lang.where(x == 0, result, result)  # spreads it, in a way that vjp can follow on arrays too


def apply_to_windows(
    function: Function | None, symbols: pt.Symbols, names: Sequence[str], windows: Sequence[lang.TileWindow]
) -> lang.Tile:
    """The windows lie on the arrays so named."""
    arrays = {name: widened(lang.load_tile(window), window.dtype) for name, window in zip(names, windows)}
    return call(function, arrays | {name: symbols.number(name) for name in symbols.scalars})


def inputs_in_reference(
    function: Function | None, values: Mapping[str, np.ndarray], given: pt.Arguments
) -> dict[str, np.ndarray]:
    """`x`, and the function's keywords."""
    arrays, numbers = sort_keywords(function, given)
    inputs = {name: widened(values[name], given.array(name).dtype) for name in ("x", *arrays)}
    return inputs | {name: values[name] for name in numbers}
