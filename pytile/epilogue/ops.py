"""The built-in epilogue ops, and the ready-made chains."""

import inspect
from collections.abc import Callable
from typing import Any

import attrs

from pytile import lang
from pytile.core import dtypes
from pytile.core.checks import one_of, rule
from pytile.core.errors import SpecError
from pytile.core.origin import definition_of
from pytile.core.reprs import spec_repr
from pytile.epilogue.chainer import EpilogueChainer, EpilogueOp, Keyword
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.whole import standing_for_the_whole
from pytile.lang.window import UPDATES

Function = Callable[..., Any]
is_name = rule(lambda value: isinstance(value, str) and value != "", "the name of a keyword, as a string")


@attrs.frozen(init=False, repr=False)
class ScaleScalarOp(EpilogueOp):
    """Multiplies by each named scalar in turn."""

    names: tuple[str, ...]

    def __init__(self, *names: str) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise SpecError(
                f"ScaleScalarOp got {names}; name its scalars, as in ScaleScalarOp('alpha'), and pass alpha= in the "
                "call."
            )
        object.__setattr__(self, "names", names)

    def _keywords(self) -> list[Keyword]:
        return [Keyword(name, "scalar") for name in self.names]

    def __call__(self, ctx: EpilogueContext) -> None:
        for name in self.names:
            ctx.tile = ctx.tile * ctx.read(name)

    def __repr__(self) -> str:
        return f"ScaleScalarOp({', '.join(map(repr, self.names))})"


@attrs.frozen
class ScaleRowColOp(EpilogueOp):
    """Multiplies by a scale for each row (an array of M) and one for each column (an array of N)."""

    row: str = attrs.field(validator=is_name)
    col: str = attrs.field(validator=is_name)

    def _keywords(self) -> list[Keyword]:
        return [Keyword(self.row, "row"), Keyword(self.col, "column")]

    def __call__(self, ctx: EpilogueContext) -> None:
        ctx.tile = lang.cast_tile(ctx.tile, dtypes.F32) * ctx.read(self.row) * ctx.read(self.col)


def optional_type(value: Any) -> Any:
    return None if value is None else dtypes.element_type(value)


@attrs.frozen(repr=False)
class CastAndStoreToLdsOp(EpilogueOp):
    """A barrier, then rounds the slice to the LDS type and writes it there.

    The type is by default the result's, or the accumulator's for an 8-bit result.
    """

    dtype: Any = attrs.field(default=None, converter=optional_type)
    rounding: str = attrs.field(default="nearest_even", validator=one_of(*dtypes.ROUNDINGS))

    __repr__ = spec_repr

    def __call__(self, ctx: EpilogueContext) -> None:
        ctx._lds_dtype = ctx._default_lds_dtype if self.dtype is None else self.dtype
        rounded = lang.cast_tile(ctx.tile, ctx._lds_dtype, self.rounding)
        if not ctx._lds_is_idle:
            lang.block_sync_lds()  # the main loop, or the slice before, may still be reading these bytes
        lang.store_tile(ctx.lds_write_window, rounded)
        ctx.working_tile, ctx.out_tile, ctx._waits_in_lds = rounded, None, True


@attrs.frozen
class LoadFromLdsOp(EpilogueOp):
    """A barrier, then reads the slice back so that each thread holds a run that is contiguous in the result."""

    def __call__(self, ctx: EpilogueContext) -> None:
        lang.block_sync_lds()
        ctx.out_tile = lang.load_tile(ctx.lds_read_window)


def function_keywords(function: Function, owner: str) -> list[Keyword]:
    """A function's parameters after the first, which takes the value."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise SpecError(
            f"{owner} got {function!r}; pass a Python function, such as lambda c, bias: c + bias."
        ) from None
    kinds = [parameter.kind for parameter in parameters]
    if not kinds or kinds[0] > inspect.Parameter.POSITIONAL_OR_KEYWORD or inspect.Parameter.VAR_KEYWORD in kinds:
        raise SpecError(
            f"{owner} got a function with the parameters {inspect.signature(function)}; it must take the value first, "
            "then named inputs or *ds, as in lambda c, bias: c + bias."
        )
    return [
        Keyword(p.name, "inputs" if p.kind == p.VAR_POSITIONAL else "input", p.default is not p.empty)
        for p in parameters[1:]
    ]


def _called(function: Function, ctx: EpilogueContext) -> object:
    value = ctx.tile
    args, kwargs = [lang.cast_tile(value, dtypes.arithmetic_type(value.dtype))], {}
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        name = parameter.name
        if parameter.kind == parameter.VAR_POSITIONAL:
            first = len(args)
            while f"{name}[{len(args) - first}]" in ctx:
                args.append(ctx.read(f"{name}[{len(args) - first}]"))
        elif parameter.kind != parameter.KEYWORD_ONLY:
            args.append(ctx.read(name) if name in ctx else parameter.default)
        elif name in ctx:
            kwargs[name] = ctx.read(name)
    return function(*args, **kwargs)


def apply(function: Function, ctx: EpilogueContext) -> Any:
    with standing_for_the_whole(ctx):
        result = _called(function, ctx)
    if result is None or isinstance(result, tuple | list | str):
        raise SpecError(
            f"{definition_of(function)}: the epilogue's function returned {result!r}; it must return the one new value."
        )
    return result


@attrs.frozen(repr=False)
class ElementwiseOp(EpilogueOp):
    """Replaces each value `c` by `fn(c, ...)`. The function's further parameters become keywords of the call."""

    fn: Function

    __repr__ = spec_repr

    def __attrs_post_init__(self) -> None:
        self._keywords()

    def _keywords(self) -> list[Keyword]:
        return function_keywords(self.fn, "ElementwiseOp")

    def __call__(self, ctx: EpilogueContext) -> None:
        ctx.tile = apply(self.fn, ctx)


@attrs.frozen(repr=False)
class StoreOp(EpilogueOp):
    """Writes the slice to the result, or to the further output `to`: "set", "add", "atomic_add" or "atomic_max"."""

    op: str = attrs.field(default="set", validator=one_of("set", *UPDATES))
    to: str | None = attrs.field(default=None, validator=is_name)

    __repr__ = spec_repr

    def _keywords(self) -> list[Keyword]:
        return [Keyword(self.to or "out", "output" if self.op == "set" else "update")]

    def __call__(self, ctx: EpilogueContext) -> None:
        window = ctx.out_window if self.to in (None, "out") else ctx.aux_windows[self.to]
        if self.op == "set":
            lang.store_tile(window, ctx.tile)
        else:
            lang.update_tile(window, ctx.tile, self.op)


@attrs.frozen
class MoveWindowsOp(EpilogueOp):
    """Moves the result's window and all the others on to the next slice."""

    def __call__(self, ctx: EpilogueContext) -> None:
        for window in (ctx.out_window, *ctx.aux_windows.values()):
            lang.move_tile_window(window, ctx.step)


def elementwise_ops(fn: Function | None) -> list[EpilogueOp]:
    return [] if fn is None else [ElementwiseOp(fn)]


def CShuffleEpilogue(fn: Function | None = None) -> EpilogueChainer:
    """ck_tile's: through LDS for wide stores. `fn` runs after the cast, so it sees rounded values."""
    return EpilogueChainer([CastAndStoreToLdsOp(), LoadFromLdsOp(), *elementwise_ops(fn), StoreOp(), MoveWindowsOp()])


def Default2DEpilogue(fn: Function | None = None) -> EpilogueChainer:
    """ck_tile's: `fn` on the accumulator, then a store in the accumulator's own distribution, with no LDS."""
    return EpilogueChainer([*elementwise_ops(fn), StoreOp(), MoveWindowsOp()])
