"""The built-in epilogue ops, and the ready-made chains."""

from collections.abc import Callable

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.epilogue.chainer import EpilogueChainer, EpilogueOp
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.keywords import Keyword, function_keywords
from pytile.epilogue.slices import SliceShape
from pytile.fields import flag, one_of, rule, spec_repr

Function = Callable[..., object]
is_name = rule(lambda value: isinstance(value, str) and value != "", "the name of a keyword, as a string")


@attrs.frozen(init=False, repr=False)
class ScaleScalarOp(EpilogueOp):
    """Multiplies by each named scalar in turn."""

    names: tuple[str, ...]

    is_value_op = True

    def __init__(self, *names: str) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise SpecError(
                f"ScaleScalarOp got {names}; name its scalars, as in ScaleScalarOp('alpha'), and pass alpha= in the "
                "call."
            )
        object.__setattr__(self, "names", names)

    def declare_keywords(self) -> list[Keyword]:
        return [Keyword(name, "scalar") for name in self.names]

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return {}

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

    is_value_op = True

    def declare_keywords(self) -> list[Keyword]:
        return [Keyword(self.row, "row"), Keyword(self.col, "column")]

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return {}

    def __call__(self, ctx: EpilogueContext) -> None:
        ctx.tile = lang.cast_tile(ctx.tile, "float32") * ctx.read(self.row) * ctx.read(self.col)


def _optional_type(value: lang.DTypeLike | None) -> lang.DType | None:
    return None if value is None else lang.element_type(value)


@attrs.frozen(repr=False)
class CastAndStoreToLdsOp(EpilogueOp):
    """A barrier, then rounds the slice to the LDS type and writes it there.

    The type is by default the result's, or the accumulator's for an 8-bit result.
    """

    dtype: lang.DType | None = attrs.field(default=None, converter=_optional_type)
    rounding: str = attrs.field(default="nearest_even", validator=one_of("nearest_even", "truncate"))

    __repr__ = spec_repr

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return shape.lds_of_windows(self.dtype)

    def __call__(self, ctx: EpilogueContext) -> None:
        ctx.lds_dtype = self.dtype
        rounded = lang.cast_tile(ctx.tile, ctx.lds_dtype, self.rounding)
        if not ctx.lds_is_idle:
            lang.block_sync_lds()  # the main loop, or the slice before, may still be reading these bytes
        lang.store_tile(ctx.lds_write_window, rounded)
        ctx.leave_in_lds(rounded)


@attrs.frozen
class LoadFromLdsOp(EpilogueOp):
    """A barrier, then reads the slice back so that each thread holds a run that is contiguous in the result."""

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return {}  # it reads the buffer that the op before it declared

    def __call__(self, ctx: EpilogueContext) -> None:
        lang.block_sync_lds()
        ctx.out_tile = lang.load_tile(ctx.lds_read_window)


@attrs.frozen(repr=False)
class ElementwiseOp(EpilogueOp):
    """Replaces each value `c` by `fn(c, ...)`. The function's further parameters become keywords of the call."""

    fn: Function

    is_value_op = True
    __repr__ = spec_repr

    def __attrs_post_init__(self) -> None:
        self.declare_keywords()  # which refuses a function that cannot serve

    def declare_keywords(self) -> list[Keyword]:
        return function_keywords(self.fn, "ElementwiseOp")

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return {}

    def __call__(self, ctx: EpilogueContext) -> None:
        ctx.tile = ctx.apply(self.fn)


@attrs.frozen(repr=False)
class StoreOp(EpilogueOp):
    """Writes the slice to the result, or to the further output `to`: "set", "add", "atomic_add" or "atomic_max".

    Where TMA can write it, Hopper's pipeline has that do so, unless `by_threads`.
    """

    op: str = attrs.field(default="set", validator=one_of("set", "add", "atomic_add", "atomic_max"))
    to: str | None = attrs.field(default=None, validator=is_name)
    by_threads: bool = attrs.field(default=False, validator=flag, kw_only=True)

    __repr__ = spec_repr

    def declare_keywords(self) -> list[Keyword]:
        return [Keyword(self.to or "out", "output" if self.op == "set" else "update")]

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return {}

    def __call__(self, ctx: EpilogueContext) -> None:
        window = ctx.out_window if self.to is None or self.to == "out" else ctx.aux_windows[self.to]
        if self.op == "set":
            lang.store_tile(window, ctx.tile)
        else:
            lang.update_tile(window, ctx.tile, self.op)


@attrs.frozen
class MoveWindowsOp(EpilogueOp):
    """Moves the result's window and all the others on to the next slice."""

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return {}

    def __call__(self, ctx: EpilogueContext) -> None:
        for window in (ctx.out_window, *ctx.aux_windows.values()):
            lang.move_tile_window(window, ctx.step)


def _elementwise_ops(fn: Function | None) -> list[EpilogueOp]:
    return [] if fn is None else [ElementwiseOp(fn)]


def CShuffleEpilogue(fn: Function | None = None) -> EpilogueChainer:
    """ck_tile's: through LDS for wide stores. `fn` runs after the cast, so it sees rounded values."""
    return EpilogueChainer([CastAndStoreToLdsOp(), LoadFromLdsOp(), *_elementwise_ops(fn), StoreOp(), MoveWindowsOp()])


def Default2DEpilogue(fn: Function | None = None) -> EpilogueChainer:
    """ck_tile's: `fn` on the accumulator, then a store in the accumulator's own distribution."""
    return EpilogueChainer([*_elementwise_ops(fn), StoreOp(), MoveWindowsOp()])
