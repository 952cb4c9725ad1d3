"""The arguments that epilogue ops ask a call for."""

import inspect
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from pytile import lang
from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.errors import SpecError
from pytile.core.origin import definition_of
from pytile.kernel.names import ListItem

_IS_MACHINERY = True
_USES = ("input", "inputs", "scalar", "row", "column", "output", "update")


class Keyword(NamedTuple):
    """An argument that an op asks the call for. Its `use` is one of these:

    - "input": an array that broadcasts against the result, or a number; "inputs": a list of them;
    - "scalar": a number, or an array of one element; "row" and "column": an array of M, and of N;
    - "output": an array of the result's shape; "update": one whose old contents count.

    An `optional` one may be left out; ask `name in ctx`. An output or update that `reduces` lacks the result's `axis`,
    or all its axes if that is None, and is written by `ctx.reduce_into`.

    Two kinds of array have a shape of their own, and are reached by `ctx.own_window`. One with a `block` of (rows,
    columns) has an element for each such block of the result; if it is an "output", slices hold whole blocks. An
    "input" with `widths` has the result's rows, and one of those numbers of columns.
    """

    name: str
    use: str
    optional: bool = False
    reduces: bool = False
    axis: int | tuple[int, ...] | None = None
    block: tuple[int, int] | None = None
    widths: tuple[int, ...] | None = None


def has_own_shape(keyword: Keyword) -> bool:
    return keyword.block is not None or keyword.widths is not None


def _are_lengths(value: object) -> bool:
    return isinstance(value, tuple) and len(value) > 0 and all(is_int(length) and length > 0 for length in value)


def _check_own_shape(keyword: Keyword, owner: str) -> None:
    if keyword.name == "out" or keyword.use not in ("input", "output", "update") or keyword.axis is not None:
        raise SpecError(
            f"{owner} declares {keyword}, but a shape of its own is for a further 'input', 'output' or 'update', with "
            "no axis."
        )
    if keyword.block is not None and not (_are_lengths(keyword.block) and len(keyword.block) == 2):
        raise SpecError(f"{owner} declares {keyword}, but a block is a tuple of its rows and its columns.")
    if keyword.widths is not None and not (_are_lengths(keyword.widths) and keyword.use == "input"):
        raise SpecError(f"{owner} declares {keyword}, but widths are a tuple of positive ints, for an 'input'.")
    if keyword.block and keyword.widths:
        raise SpecError(f"{owner} declares {keyword}; give a block or widths, and not both.")


def check_keyword(keyword: object, owner: str) -> None:
    if not isinstance(keyword, Keyword):
        raise SpecError(f"{owner} declares {keyword!r}; return a list such as [ep.Keyword('bias', 'input')].")
    if not isinstance(keyword.name, str):
        raise SpecError(f"{owner} has the name {keyword.name!r}; give a string, and pass the value in the call.")
    if keyword.use not in _USES:
        raise SpecError(f"{owner} declares {keyword}, but the use must be one of {', '.join(map(repr, _USES))}.")
    if keyword.reduces and (keyword.optional or keyword.use not in ("output", "update")):
        raise SpecError(f"{owner} declares {keyword}, but a reduction needs an 'output' or 'update', and is required.")
    axes = keyword.axis if isinstance(keyword.axis, tuple) else (keyword.axis,)
    if keyword.axis is not None and not (keyword.reduces and all(map(is_int, axes))):
        raise SpecError(f"{owner} declares {keyword}, but an axis is an int or a tuple of ints, with reduces=True.")
    if has_own_shape(keyword):
        _check_own_shape(keyword, owner)


def joined(earlier: Keyword, later: Keyword) -> Keyword:
    """The one argument that serves two ops which ask for the same name."""
    uses = {earlier.use, later.use}
    if len(uses) > 1 and uses not in ({"input", "scalar"}, {"output", "update"}):
        raise SpecError(f"{later.name!r} is both {' and '.join(sorted(uses))} in the chain; rename one use.")
    if earlier.reduces or later.reduces:
        raise SpecError(f"{later.name!r} takes a reduction and has another use in the chain; rename one.")
    if (earlier.block, earlier.widths) != (later.block, later.widths):
        raise SpecError(f"{later.name!r} is asked for with two shapes in the chain; rename one use.")
    use = "scalar" if "scalar" in uses else earlier.use
    return later._replace(use=use, optional=earlier.optional and later.optional)


def items_of(list_name: str, given: Container[str]) -> list[ListItem]:
    """The names of a list's items, among those that a call was given."""
    items: list[ListItem] = []
    while ListItem(list_name, len(items)) in given:
        items.append(ListItem(list_name, len(items)))
    return items


def function_keywords(function: Callable[..., object], owner: str, values: int = 1) -> list[Keyword]:
    """A function's parameters after those that take the `values`: an "input" each, and "inputs" for `*ds`.

    `owner` is the name by which errors call whatever was given the function.
    """
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise SpecError(
            f"{owner} got {function!r}; pass a Python function, such as lambda c, bias: c + bias."
        ) from None
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    takes_values = len(kinds) >= values and kinds[values - 1] <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    if not takes_values or inspect.Parameter.VAR_KEYWORD in kinds:
        first, example = "the value", "c, bias: c + bias"
        if values > 1:
            first, example = f"its {values} values", "gate, up: lang.silu(gate) * up"
        raise SpecError(
            f"{owner} got a function with the parameters {signature}; it must take {first} first, "
            f"then named inputs or *ds, as in lambda {example}."
        )
    keywords = []
    for parameter in list(signature.parameters.values())[values:]:
        use = "inputs" if parameter.kind == parameter.VAR_POSITIONAL else "input"
        keywords.append(Keyword(parameter.name, use, optional=parameter.default is not parameter.empty))
    return keywords


def call_with_keywords(
    function: Callable[..., object], values: Sequence[object], given: Container[str], read: Callable[[str], object]
) -> object:
    """`function(*values, ...)`, whose further parameters are read by name. Refuses a result that is no one value."""
    args, kwargs = list(values), {}
    for parameter in list(inspect.signature(function).parameters.values())[len(values) :]:
        name = parameter.name
        if parameter.kind == parameter.VAR_POSITIONAL:
            args += [read(item) for item in items_of(name, given)]
        elif name not in given and parameter.default is not parameter.empty:
            if parameter.kind != parameter.KEYWORD_ONLY:
                args.append(parameter.default)
        elif parameter.kind == parameter.KEYWORD_ONLY:
            kwargs[name] = read(name)
        else:
            args.append(read(name))
    result = function(*args, **kwargs)
    if result is None or isinstance(result, tuple | list | str):
        raise SpecError(
            f"{definition_of(function)}: the function returned {result!r}; it must return the one new value."
        )
    return result


def widened(value: lang.Tile, stored: lang.DType) -> lang.Tile:
    """An array's elements as a function gets them."""
    if stored == dtypes.BOOL:
        return value != 0
    return lang.cast_tile(value, dtypes.F32 if dtypes.is_float(stored) else dtypes.arithmetic_type(stored))
