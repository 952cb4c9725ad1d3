"""The op that reduces the result into a further output."""

import attrs

from pytile.core.errors import SpecError
from pytile.epilogue.chainer import EpilogueOp
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.keywords import Keyword, function_keywords
from pytile.epilogue.ops import Function, is_name
from pytile.epilogue.slices import SliceShape
from pytile.fields import at_least, is_int, one_of, plain, rule, spec_repr

_ATOMIC = ("atomic_add", "atomic_max")


def _is_axes(value: object) -> bool:
    return is_int(value) or (isinstance(value, tuple) and all(map(is_int, value)))


@attrs.frozen(repr=False)
class ReduceOp(EpilogueOp):
    """Reduces the values, or `fn` of them, along the result's `axis` (all, if None) into the further output `to`.

    "sum", "max" and "min" overwrite `to`, and repeat bit for bit. "atomic_add" and "atomic_max" combine with what it
    holds, and need no workspace. The value goes on down the chain unchanged.

    With `axis=-1` and a `block`, each run of so many columns is reduced, into [..., M, ceil(N / block)]. No op then
    needs a workspace.
    """

    op: str = attrs.field(validator=one_of("sum", "max", "min", *_ATOMIC))
    to: str = attrs.field(validator=is_name)
    fn: Function | None = None
    axis: int | tuple[int, ...] | None = attrs.field(
        default=None, converter=plain, validator=rule(_is_axes, "an int or ints")
    )
    block: int | None = attrs.field(default=None, converter=plain, validator=at_least(1))

    is_value_op = True
    __repr__ = spec_repr

    def __attrs_post_init__(self) -> None:
        if self.block is not None and self.axis not in (-1, (-1,)):
            raise SpecError(
                f"ReduceOp has block={self.block} and axis={self.axis}; blocks are of columns: give axis=-1."
            )
        self.declare_keywords()  # which refuses a function that cannot serve

    @property
    def _block(self) -> tuple[int, int] | None:
        return None if self.block is None else (1, self.block)

    def declare_keywords(self) -> list[Keyword]:
        use = "update" if self.op in _ATOMIC else "output"
        output = Keyword(self.to, use, reduces=True, axis=None if self.block else self.axis, block=self._block)
        return [output] if self.fn is None else [output, *function_keywords(self.fn, "ReduceOp")]

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return shape.lds_of_reduction(self.to, self._block)

    def __call__(self, ctx: EpilogueContext) -> None:
        if ctx.is_reference:  # which gives only the result
            return
        ctx.reduce_into(self.to, ctx.tile if self.fn is None else ctx.apply(self.fn), self.op)
