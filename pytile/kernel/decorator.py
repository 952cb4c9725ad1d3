"""`@pytile.kernel`: a function written in `pytile.lang`, as a spec."""

import copy
import functools
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, TypeAlias, TypeVar, cast

import attrs
import numpy as np

from pytile.core.checks import at_least, is_int, one_of, plain, rule
from pytile.core.dtypes import F32
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.core.origin import definition_of
from pytile.ir.values import Scalar
from pytile.kernel.arguments import Arguments, Constant, Described, described_in
from pytile.kernel.binding import Binding, View
from pytile.kernel.constants import as_candidates, as_values, with_spellings
from pytile.kernel.names import ListItem, is_reserved
from pytile.kernel.operator import Reference
from pytile.kernel.reference import ReferenceFunction, as_reference, checked_results, for_a_reference
from pytile.kernel.spec import KernelSpec, Operator
from pytile.kernel.symbols import Symbols
from pytile.lang.trace import ProgramTrace
from pytile.lang.view import TensorView
from pytile.runtime.arrays import ArrayLayout, TensorSpec

T = TypeVar("T")
Out: TypeAlias = Annotated[TensorView, "output"]  # an array of which the kernel writes every element
InOut: TypeAlias = Annotated[TensorView, "update"]  # one whose old contents count, or stay
Const: TypeAlias = Annotated[T, "constant"]  # a Python value; each gets a kernel of its own


Use = Literal["input", "output", "update", "integer", "constant"]
Function: TypeAlias = Callable[..., object]
Grid: TypeAlias = int | tuple[int, ...] | Callable[..., Index | Sequence[Index]]
Warps: TypeAlias = int | Callable[..., int]
Maker: TypeAlias = str | Callable[..., TensorSpec]


class _Parameter(NamedTuple):
    use: Use
    is_positional: bool


class _Form(NamedTuple):
    """How one argument was passed, which the trace depends on."""

    name: str
    constant: Constant | None = None
    list_length: int | None = None


def _refusal(function: Function, reason: str) -> SpecError:
    return SpecError(f"{definition_of(function)}: {reason}")


def _use_of(annotation: object) -> Use:
    for mark in getattr(annotation, "__metadata__", ()):
        if mark in ("output", "update", "constant"):
            return cast(Use, mark)
    return "integer" if annotation is int else "input"


@functools.lru_cache(maxsize=256)
def _parameters(function: Function) -> dict[str, _Parameter]:
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except NameError as error:
        raise _refusal(function, f"an annotation cannot be evaluated: {error}; import that name.") from None
    found = {}
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD, parameter.POSITIONAL_ONLY):
            raise _refusal(function, f"a kernel's parameters need names; replace {parameter} by named ones.")
        if is_reserved(name) and name != "out":
            raise _refusal(function, f"calls reserve the name {name!r}; rename it, say to 'my_{name}_value'.")
        found[name] = _Parameter(_use_of(parameter.annotation), parameter.kind != parameter.KEYWORD_ONLY)
    if not any(parameter.use in ("output", "update") for parameter in found.values()):
        raise _refusal(function, "the kernel has no output; annotate one, as in `out: pytile.Out`.")
    return found


def _is_grid(value: object) -> bool:
    return callable(value) or is_int(value) or (isinstance(value, tuple) and all(map(is_int, value)))


def _is_warps(value: object) -> bool:
    return callable(value) or (is_int(value) and value > 0)


def _is_tolerance(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _for_a_maker(described: Described) -> object:
    """An argument as a function in `makes` gets it."""
    if isinstance(described, ArrayLayout):
        return TensorSpec(described.shape, described.dtype)
    if isinstance(described, list):
        return tuple(map(_for_a_maker, described))
    return described.value if isinstance(described, Constant) else described


_is_a_dict = rule(lambda value: isinstance(value, Mapping), "a dict")


@attrs.frozen(kw_only=True, repr=False)
class Kernel(Operator):
    """Made by `@pytile.kernel`."""

    function: Function = attrs.field(validator=rule(inspect.isfunction, "a Python function"))
    grid: Grid = attrs.field(converter=plain, validator=rule(_is_grid, "one to three sizes, or a function giving them"))
    warps: Warps = attrs.field(converter=plain, validator=rule(_is_warps, "a count, or a function"))
    cluster: int = attrs.field(default=1, converter=plain, validator=one_of(1, 2, 4, 8))
    blocks_per_cu: int = attrs.field(default=1, converter=plain, validator=at_least(1))
    makes: Mapping[str, Maker] | None = attrs.field(default=None, eq=False, validator=_is_a_dict)
    constant_axes: Mapping[str, Sequence[int]] | None = attrs.field(default=None, eq=False, validator=_is_a_dict)
    tune: Mapping[str, Sequence[Hashable]] | None = attrs.field(default=None, converter=as_candidates)
    _reference: ReferenceFunction | None = attrs.field(default=None, converter=as_reference)  # `reference` is a method
    tolerance: float | None = attrs.field(default=None, validator=rule(_is_tolerance, "a number of 0 or more"))
    # These replace the function's defaults. `pytile.tune` fills them in.
    constants: Mapping[str, Hashable] | None = attrs.field(default=None, converter=as_values, eq=with_spellings)

    exports_other_sizes = True  # each length is a size of its own, and `lang.expect` relates them

    def __attrs_post_init__(self) -> None:
        for name in self.makes or ():
            if name not in self._named("output"):
                raise _refusal(self.function, f"makes names {name!r}, which is no parameter marked Out.")
        for name, axes in (self.constant_axes or {}).items():
            is_axes = isinstance(axes, tuple | list) and all(map(is_int, axes))
            if name not in _parameters(self.function) or not is_axes:
                advice = "give a parameter's name, and a list of its axes."
                raise _refusal(self.function, f"constant_axes has {name!r}: {axes!r}; {advice}")
        for field, names in (("tune", self.tune), ("constants", self.constants)):
            for name in names or ():
                if name not in self.constant_names:
                    advice = f"annotate it, as in `{name}: pytile.Const`."
                    raise _refusal(
                        self.function, f"{field} names {name!r}, which is no parameter marked Const; {advice}"
                    )
        if self._reference:
            self._asked_for("reference", self._reference.function, _parameters(self.function))

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        """By name, as a function is, since the decorator has taken the function's own name."""
        module, name = self.function.__module__, self.function.__qualname__
        original = getattr(sys.modules.get(module), name, None)
        if getattr(original, "function", None) is not self.function:
            raise SpecError(f"the kernel {name} cannot be pickled; define it at the top level of a module.")
        fields = {field.alias: field.name for field in attrs.fields(Kernel) if field.init}
        changes = {
            alias: getattr(self, key) for alias, key in fields.items() if getattr(self, key) != getattr(original, key)
        }
        return _by_name, (module, name, changes)

    def __deepcopy__(self, memo: object) -> "Kernel":
        return self.replace()

    def _named(self, use: Use) -> list[str]:
        return [name for name, parameter in _parameters(self.function).items() if parameter.use == use]

    def _defaults(self) -> dict[str, object]:
        parameters = inspect.signature(self.function).parameters  # not cached, since defaults can be changed
        own = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        first_candidates = {name: values[0] for name, values in (self.tune or {}).items()}
        return {**first_candidates, **own, **(self.constants or {})}

    def _asked_for(self, field: str, function: Function, known: Collection[str]) -> list[str]:
        """The names among `known` that a field's function has as parameters. Its others need defaults."""
        advice = f"it may name any of {', '.join(known)}."
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise _refusal(self.function, f"{function!r} names no parameters; for {field}, {advice}") from None
        for each in parameters:
            is_named = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            if not is_named:
                raise _refusal(self.function, f"the function for {field} cannot take {each} by name; {advice}")
            if each.name not in known and each.default is each.empty:
                raise _refusal(self.function, f"the function for {field} asks for {each.name!r}; {advice}")
        return [each.name for each in parameters if each.name in known]

    def _field_value(self, field: str, value: object, arguments: Mapping[str, object]) -> object:
        """A field that is a function is called with those of the kernel's arguments that it names."""
        if not callable(value):
            return value
        return value(**{name: arguments[name] for name in self._asked_for(field, value, arguments)})

    # ---- Binding ----

    @property
    def kernel_name(self) -> str:
        return self.function.__name__

    @property
    def operand_names(self) -> Sequence[str]:
        return [name for name, parameter in _parameters(self.function).items() if parameter.is_positional]

    @property
    def constant_names(self) -> Sequence[str]:
        return self._named("constant")

    @property
    def integer_names(self) -> Sequence[str]:
        return self._named("integer")

    def _without_nones(self, given: Arguments) -> Arguments:
        """None is a value only for a constant that has no default."""
        defaults = self._defaults()
        with_defaults = [name for name in self.constant_names if name in given and name in defaults]
        left_out = [name for name in with_defaults if given.constant(name) is None]
        return given.renamed({name: name for name in given if name not in left_out})

    def bind_arguments(self, given: Arguments) -> Binding:
        parameters, defaults, makes = _parameters(self.function), self._defaults(), self.makes or {}
        optional = [*defaults, *makes]
        given = self._without_nones(given)
        given.check_names([name for name in parameters if name not in optional], optional)

        sizes: dict[str, int] = {}
        views: dict[str, View] = {}
        scalars, forms = [], []
        for name, (use, _) in parameters.items():
            if name not in given:
                if name in makes:
                    forms.append(_Form(name))
                    views[name] = self._view(name, name, self._made(name, makes[name], given), "output", sizes)
            elif use == "integer":
                sizes[name] = given.integer(name)
            elif use == "constant":
                value = given.constant(name)
                forms.append(_Form(name, constant=Constant(value, repr(value))))
            else:
                items: Sequence[str] = given.items_of(name) if given.is_list(name) else [name]
                forms.append(_Form(name, list_length=len(items) if given.is_list(name) else None))
                for item in items:
                    if use == "input" and given.is_number(item):
                        scalars.append(item)
                    else:
                        views[item] = self._view(name, item, given.array(item), use, sizes)
        results = {name: view.layout for name, view in views.items() if view.role != "input"}
        signed = [name for name in sizes if name in parameters]
        return Binding(sizes, views, results, scalars, tuple(forms), signed=signed)

    def _view(
        self,
        parameter: str,
        name: str,
        layout: ArrayLayout,
        role: Literal["input", "output", "update"],
        sizes: dict[str, int],
    ) -> View:
        """Adds the array's run-time lengths to `sizes`."""
        constant_axes, rank = (self.constant_axes or {}).get(parameter, ()), len(layout.shape)
        axes: list[str | int] = []
        for axis, length in enumerate(layout.shape):
            if axis in constant_axes or axis - rank in constant_axes:
                axes.append(length)
            else:
                axes.append(f"{name}.shape[{axis}]")
                sizes[f"{name}.shape[{axis}]"] = length
        return View(layout, axes, role=role)

    def _made(self, name: str, maker: Maker, given: Arguments) -> ArrayLayout:
        arguments = self._defaults() | {key: _for_a_maker(each) for key, each in described_in(given).items()}
        spec = (
            arguments.get(maker) if isinstance(maker, str) else self._field_value(f"makes[{name!r}]", maker, arguments)
        )
        if not isinstance(spec, TensorSpec):
            advice = "it must be the name of an array argument, or a function that returns a pytile.TensorSpec."
            raise _refusal(self.function, f"makes[{name!r}] gives {spec!r}; {advice}")
        return ArrayLayout.of(spec)

    # ---- Tracing ----

    def _arguments(self, symbols: Symbols, number: Callable[[str], object]) -> dict[str, object]:
        def value(name: str) -> object:
            return symbols.views[name] if name in symbols.views else number(name)

        arguments = self._defaults()
        arguments |= {name: symbols.sizes[name] for name in self.integer_names if name in symbols.sizes}
        for name, constant, list_length in cast(Sequence[_Form], symbols.constants):
            if constant is not None:
                arguments[name] = constant.value
            elif list_length is not None:
                arguments[name] = [value(ListItem(name, position)) for position in range(list_length)]
            else:
                arguments[name] = value(name)
        return arguments

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        known: dict[str, object] = {"compute_units": symbols.compute_units, "target": program.target}
        known |= self._arguments(symbols, lambda name: Scalar(name, F32))
        grid, warps = self._field_value("grid", self.grid, known), self._field_value("warps", self.warps, known)
        if not is_int(warps) or warps < 1:
            raise _refusal(self.function, f"warps is {warps!r}; give a positive constant.")
        sizes = cast(Sequence[Index], grid if isinstance(grid, tuple | list) else (grid,))
        with program.launch(self.kernel_name, sizes, warps, self.cluster, self.blocks_per_cu):
            if self.function(**self._arguments(symbols, symbols.number)) is not None:
                raise _refusal(self.function, "a kernel returns nothing; store to a parameter marked Out.")

    # ---- The reference ----

    def compute_reference(self, values: Mapping[str, np.ndarray], given: Arguments) -> Reference:
        if self._reference is None:
            advice = "give @pytile.kernel one, as in reference=lambda a, b: a @ b.T."
            raise _refusal(self.function, f"{self.kernel_name} has no reference; {advice}")

        def value(name: str, described: Described) -> object:
            if isinstance(described, list):
                return [value(ListItem(name, position), item) for position, item in enumerate(described)]
            if isinstance(described, ArrayLayout):
                return for_a_reference(values[name], described.dtype)
            return described.value if isinstance(described, Constant) else values.get(name, described)

        results = self.bind_arguments(given).results
        arguments = self._defaults()
        made = {name: layout for name, layout in results.items() if name not in given}
        arguments |= {name: for_a_reference(np.zeros(each.shape), each.dtype) for name, each in made.items()}
        arguments |= {name: value(name, each) for name, each in described_in(self._without_nones(given)).items()}
        returned = self._field_value("reference", self._reference.function, arguments)
        return checked_results(self._reference, returned, results)


def defaults_of(spec: Kernel) -> dict[str, object]:
    return spec._defaults()


def reference_of(spec: Kernel) -> Function | None:
    return spec._reference.function if spec._reference else None


def _by_name(module: str, name: str, changes: Mapping[str, object]) -> Kernel:
    original: Kernel = getattr(importlib.import_module(module), name)
    return original.replace(**changes)


def kernel(
    *,
    grid: Grid,
    warps: Warps,
    makes: Mapping[str, Maker] | None = None,
    constant_axes: Mapping[str, Sequence[int]] | None = None,
    cluster: int = 1,
    blocks_per_cu: int = 1,
    target: str | None = None,
    tune: Mapping[str, Sequence[Hashable]] | None = None,
    reference: Callable[..., object] | None = None,
    tolerance: float | None = None,
) -> Callable[[Callable[..., None]], KernelSpec]:
    """Turns a function written in `pytile.lang` into a spec, which returns the outputs when called.

    A parameter is an array or a float known at run time, unless it is annotated `Out`, `InOut`, `int` (an index known
    at run time) or `Const`. `grid` and `warps` may be functions of any of the parameters, of `compute_units` and of
    `target`. `makes` says how to make outputs that the caller leaves out: like another argument, as in
    `{"out": "x"}`, or by a function of the parameters that returns a `TensorSpec`. Lengths are run-time indices, but
    for those that `constant_axes` lists, as in `{"q": [-1]}`: they are Python ints, and each gets its own kernel.

    `tune` lists the values that `pytile.tune` may choose for parameters marked `Const`, as in `{"rows": [4, 8]}`.
    `reference` is a NumPy function of any of the parameters, which returns what the kernel leaves in each output.
    `spec.reference` runs it, and the tuner holds each candidate to it, within `tolerance` (see docs/tuning.md).
    """
    makes, constant_axes = copy.copy(makes), copy.copy(constant_axes)

    def decorate(function: Callable[..., None]) -> KernelSpec:
        spec = Kernel(
            function=function,
            grid=grid,
            warps=warps,
            makes=makes,
            constant_axes=constant_axes,
            cluster=cluster,
            blocks_per_cu=blocks_per_cu,
            target=target,
            tune=tune,
            reference=reference,
            tolerance=tolerance,
        )
        _parameters(function)  # which refuses bad ones now, and not at the first call
        return spec

    return decorate
