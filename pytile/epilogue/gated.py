"""The op that makes one column of the result from two columns of sums."""

from collections.abc import Callable, Sequence

import attrs

from pytile import lang
from pytile.epilogue.chainer import EpilogueChainer, NarrowingOp
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.keywords import Keyword, function_keywords
from pytile.fields import one_of, spec_repr

Function = Callable[..., object]


@attrs.frozen(repr=False)
class GatedOp(NarrowingOp):
    """`fn(gate, up)`, which halves the columns. The function's further parameters become keywords of the call.

    With "halves" the gate is the first half of the columns; with "interleaved" it is the even ones.
    """

    fn: Function
    pairing: str = attrs.field(default="halves", validator=one_of("halves", "interleaved"))

    __repr__ = spec_repr

    def __attrs_post_init__(self) -> None:
        self.declare_keywords()  # which refuses a function that cannot serve

    def declare_keywords(self) -> list[Keyword]:
        return function_keywords(self.fn, "GatedOp", values=2)

    def combine(self, ctx: EpilogueContext, parts: Sequence[lang.Tile]) -> lang.Tile:
        return ctx.apply(self.fn, *parts)


def GatedEpilogue(fn: Function, pairing: str = "halves") -> EpilogueChainer:
    """A chain of one `GatedOp`, whose result the target stores in its fastest way. Put a bias of 2N before it."""
    return EpilogueChainer([GatedOp(fn, pairing)])
