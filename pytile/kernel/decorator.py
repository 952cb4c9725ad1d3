"""`@pytile.kernel`: a function written in `pytile.lang`, as a spec."""

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import attrs

from pytile.core.checks import at_least, is_int, one_of, plain, rule
from pytile.core.dtypes import F32
from pytile.core.errors import SpecError
from pytile.core.origin import definition_of
from pytile.ir.values import Scalar
from pytile.kernel.arguments import Arguments, Literal
from pytile.kernel.binding import (
    MAX_SIZE,
    NUMBER,
    Binding,
    View,
    check_keywords,
    check_output,
    is_reserved,
    need_array,
    own_strides,
)
from pytile.kernel.kind import Symbols
from pytile.kernel.spec import KernelSpec
from pytile.lang.tile import scalar_tile
from pytile.lang.trace import ProgramTrace
from pytile.lang.view import TensorView
from pytile.runtime.arrays import Layout, TensorSpec, spec_layout

T = TypeVar("T")
Out: TypeAlias = Annotated[TensorView, "output"]  # an array of which the kernel writes every element
InOut: TypeAlias = Annotated[TensorView, "update"]  # one whose old contents count, or stay
Const: TypeAlias = Annotated[T, "constant"]  # a Python value; each gets a kernel of its own


@functools.lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> dict[str, tuple[str, inspect.Parameter]]:
    """Each parameter with its use: "input", "integer", or what its annotation says."""
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except NameError as error:
        raise SpecError(
            f"{definition_of(function)}: an annotation cannot be evaluated: {error}; import that name."
        ) from None
    found = {}
    for name, parameter in parameters.items():
        marks = [m for m in getattr(parameter.annotation, "__metadata__", ()) if m in ("output", "update", "constant")]
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD, parameter.POSITIONAL_ONLY):
            raise SpecError(
                f"{definition_of(function)}: a kernel's parameters need names; replace {parameter} by named ones."
            )
        if is_reserved(name) and name != "out":
            raise SpecError(
                f"{definition_of(function)}: calls reserve the name {name!r}; rename it, say to 'my_{name}_value'."
            )
        found[name] = (marks[0] if marks else "integer" if parameter.annotation is int else "input", parameter)
    if not any(use in ("output", "update") for use, _ in found.values()):
        raise SpecError(f"{definition_of(function)}: the kernel has no output; annotate one, as in `out: pytile.Out`.")
    return found


@functools.lru_cache(maxsize=256)
def _constants_without_default(function: Callable[..., object]) -> list[str]:
    return [name for name, (use, p) in _parameters(function).items() if use == "constant" and p.default is p.empty]


def _items(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is tuple:
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
    else:
        yield name, value


def _is_grid(value: Any) -> bool:
    return callable(value) or is_int(value) or (isinstance(value, tuple) and all(map(is_int, value)))


@attrs.frozen(kw_only=True, repr=False)
class Kernel(KernelSpec):
    """Made by `@pytile.kernel`."""

    function: Callable[..., Any] = attrs.field(validator=rule(inspect.isfunction, "a Python function"))
    grid: Any = attrs.field(converter=plain, validator=rule(_is_grid, "one to three sizes, or a function giving them"))
    warps: Any = attrs.field(
        converter=plain, validator=rule(lambda v: callable(v) or (is_int(v) and v > 0), "a count, or a function")
    )
    cluster: int = attrs.field(default=1, converter=plain, validator=one_of(1, 2, 4, 8))
    blocks_per_cu: int = attrs.field(default=1, converter=plain, validator=at_least(1))
    makes: Any = attrs.field(default=None, eq=False, validator=rule(lambda v: isinstance(v, Mapping), "a dict"))
    constant_axes: Any = attrs.field(default=None, eq=False, validator=rule(lambda v: isinstance(v, Mapping), "a dict"))

    def __attrs_post_init__(self) -> None:
        for name in self.makes or ():
            if self._uses.get(name) != "output":
                raise SpecError(
                    f"{definition_of(self.function)}: makes names {name!r}, which is no parameter marked Out."
                )
        for name, axes in (self.constant_axes or {}).items():
            if name not in self._uses or not isinstance(axes, tuple | list) or not all(map(is_int, axes)):
                raise SpecError(
                    f"{definition_of(self.function)}: constant_axes has {name!r}: {axes!r}; give a parameter's name, "
                    "and a list of its axes."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is, since the decorator has taken the function's own name."""
        module, name = self.function.__module__, self.function.__qualname__
        original = getattr(sys.modules.get(module), name, None)
        if getattr(original, "function", None) is not self.function:
            raise SpecError(f"the kernel {name} cannot be pickled; define it at the top level of a module.")
        fields = [field.name for field in attrs.fields(Kernel) if field.init]
        changes = {key: getattr(self, key) for key in fields if getattr(self, key) != getattr(original, key)}
        return _by_name, (module, name, changes)

    def __deepcopy__(self, memo: Any) -> "Kernel":
        return self.replace()

    @property
    def _uses(self) -> dict[str, str]:
        return {name: use for name, (use, _) in _parameters(self.function).items()}

    @property
    def _symbol(self) -> str:
        return self.function.__name__

    def _positional(self) -> tuple[str, ...]:
        return tuple(name for name, (_, p) in _parameters(self.function).items() if p.kind != p.KEYWORD_ONLY)

    def _is_literal(self, name: str) -> bool:
        found = _parameters(self.function).get(name)
        return found is not None and found[0] in ("constant", "integer")

    def _arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        may_be_none = _constants_without_default(self.function)
        return Arguments(self._symbol, self._positional(), self._is_literal, args, kwargs, may_be_none)

    def _given_by_name(self, field: str, function: Any, values: Mapping[str, Any]) -> Any:
        """Calls a field's function with those of the kernel's arguments that it names."""
        if not callable(function):
            return function
        names = list(inspect.signature(function).parameters)
        if unknown := [name for name in names if name not in values]:
            raise SpecError(
                f"{definition_of(self.function)}: the function for {field} asks for {unknown[0]!r}; it may name any of "
                f"{', '.join(values)}."
            )
        return function(**{name: values[name] for name in names})

    def _defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters  # not cached, since defaults can be changed
        return {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    def _bind(self, given: Mapping[str, Any]) -> Binding:
        uses, defaults, makes = self._uses, self._defaults(), self.makes or {}
        optional = [*defaults, *makes]
        check_keywords(self._symbol, given, [name for name in uses if name not in optional], optional)
        plain_values = defaults | {n: v.value if isinstance(v, Literal) else v for n, v in given.items()}
        given = {**{name: self._made(name, plain_values) for name in makes if name not in given}, **given}
        sizes, views, scalars, constants = {}, {}, [], []
        for name in (name for name in uses if name in given):
            use, value = uses[name], given[name]
            if use in ("constant", "integer") and not isinstance(value, Literal):
                raise SpecError(f"{name} is an array, but it is marked as {use}; pass a Python value.")
            if use == "integer":
                if not is_int(value.value) or abs(value.value) > MAX_SIZE:
                    raise SpecError(f"{name}={value.value!r}, but it must be an int between ±{MAX_SIZE}.")
                sizes[name] = value.value
                continue
            constants.append((name, value if use == "constant" else len(value) if type(value) is tuple else None))
            for key, item in () if use == "constant" else _items(name, value):
                if item is NUMBER and use == "input":
                    scalars.append(key)
                    continue
                layout = need_array(key, item)
                if use != "input":
                    check_output(key, layout, layout.shape)
                constant, rank = (self.constant_axes or {}).get(name, ()), len(layout.shape)
                axes = tuple(
                    n if at in constant or at - rank in constant else f"{key}.shape[{at}]"
                    for at, n in enumerate(layout.shape)
                )
                sizes |= {axis: n for axis, n in zip(axes, layout.shape) if isinstance(axis, str)}
                views[key] = View(layout, axes, own_strides(layout), use)
        results = [name for name, view in views.items() if view.role != "input"]
        signed = [name for name in sizes if name in uses]
        return Binding(sizes, views, results, scalars, tuple(constants), signed=signed)

    def _made(self, name: str, values: Mapping[str, Any]) -> Layout:
        arrays = {key: TensorSpec(v.shape, v.dtype) if isinstance(v, Layout) else v for key, v in values.items()}
        like = self.makes[name]
        spec = arrays.get(like) if isinstance(like, str) else self._given_by_name(f"makes[{name!r}]", like, arrays)
        if not isinstance(spec, TensorSpec):
            raise SpecError(
                f"{definition_of(self.function)}: makes[{name!r}] gives {spec!r}; it must be the name of an array "
                "argument, or a function that returns a pytile.TensorSpec."
            )
        return spec_layout(spec)

    def _trace(self, program: ProgramTrace, symbols: Symbols) -> None:
        kind: Any = symbols.kind
        found = symbols.views | {name: Scalar(name, F32) for name in kind.scalars}
        values = self._defaults() | {name: symbols.sizes[name] for name in kind.signed}
        for name, form in kind.constants:
            if isinstance(form, Literal):
                values[name] = form.value
            else:
                values[name] = found[name] if form is None else [found[f"{name}[{at}]"] for at in range(form)]
        known = {"compute_units": symbols.compute_units, "target": program.target} | values
        grid, warps = (self._given_by_name(field, getattr(self, field), known) for field in ("grid", "warps"))
        if not is_int(warps) or warps < 1:
            raise SpecError(f"{definition_of(self.function)}: warps is {warps!r}; give a positive constant.")
        grid = grid if isinstance(grid, tuple | list) else (grid,)
        with program.launch(self._symbol, grid, warps, self.cluster, self.blocks_per_cu):
            if self.function(**{name: _traced(value) for name, value in values.items()}) is not None:
                raise SpecError(
                    f"{definition_of(self.function)}: a kernel returns nothing; store to a parameter marked Out."
                )

    def _reference(self, binding: Binding, values: Mapping[str, Any]) -> Any:
        raise SpecError(f"{self._symbol} is written with tiles, so it has no reference; compare it with NumPy.")


def _by_name(module: str, name: str, changes: Mapping[str, Any]) -> Any:
    return getattr(importlib.import_module(module), name).replace(**changes)


def _traced(value: Any) -> Any:
    if isinstance(value, list):
        return [_traced(item) for item in value]
    return scalar_tile(value) if isinstance(value, Scalar) else value


def kernel(
    *,
    grid: Any,
    warps: Any,
    makes: Mapping[str, Any] | None = None,
    constant_axes: Mapping[str, Sequence[int]] | None = None,
    cluster: int = 1,
    blocks_per_cu: int = 1,
    target: str | None = None,
) -> Callable[[Callable[..., None]], KernelSpec]:
    """Turns a function written in `pytile.lang` into a spec, which returns the outputs when called.

    A parameter is an array or a float known at run time, unless it is annotated `Out`, `InOut`, `int` (an index known
    at run time) or `Const`. `grid` and `warps` may be functions of any of the parameters, of `compute_units` and of
    `target`. `makes` says how to make outputs that the caller leaves out: like another argument, as in
    `{"out": "x"}`, or by a function of the parameters that returns a `TensorSpec`. Lengths are run-time indices, but
    for those that `constant_axes` lists, as in `{"q": [-1]}`: they are Python ints, and each gets its own kernel.
    """
    fields: dict[str, Any] = {"cluster": cluster, "blocks_per_cu": blocks_per_cu, "target": target}
    fields |= {"makes": copy.copy(makes), "constant_axes": copy.copy(constant_axes)}

    def decorate(function: Callable[..., None]) -> KernelSpec:
        spec = Kernel(function=function, grid=grid, warps=warps, **fields)
        _parameters(function)
        return spec

    return decorate
