"""Reductions of the result. No block waits for another: each slice leaves its share, and a last launch joins them."""

import math
import operator
from typing import Any

import attrs

from pytile import lang
from pytile.core import dtypes
from pytile.core.checks import is_int, one_of, plain, rule
from pytile.core.errors import SpecError
from pytile.core.reprs import spec_repr
from pytile.epilogue.chainer import EpilogueOp, Keyword
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.ops import Function, apply, function_keywords, is_name
from pytile.lang.exchange import identity
from pytile.lang.trace import ProgramTrace, in_reference
from pytile.lang.view import repeats_along
from pytile.layout.transforms import packed_strides

_ATOMIC = {"atomic_add": "sum", "atomic_max": "max"}
_COMBINE = {"sum": operator.add, "max": lang.maximum, "min": lang.minimum}


@attrs.frozen(repr=False)
class ReduceOp(EpilogueOp):
    """Reduces the values, or `fn` of them, along the result's `axis` (all, if None) into the further output `to`.

    "sum", "max" and "min" overwrite `to`, and repeat bit for bit. "atomic_add" and "atomic_max" combine with what it
    holds, and need no workspace. The value goes on down the chain unchanged.
    """

    op: str = attrs.field(validator=one_of(*_COMBINE, *_ATOMIC))
    to: str = attrs.field(validator=is_name)
    fn: Function | None = None
    axis: Any = attrs.field(
        default=None,
        converter=plain,
        validator=rule(lambda v: is_int(v) or (isinstance(v, tuple) and all(map(is_int, v))), "an int or ints"),
    )

    __repr__ = spec_repr

    def __attrs_post_init__(self) -> None:
        self._keywords()

    def _keywords(self) -> list[Keyword]:
        own = Keyword(self.to, "update" if self.op in _ATOMIC else "output", reduces=True, axis=self.axis)
        return [own, *(function_keywords(self.fn, "ReduceOp") if self.fn is not None else [])]

    def __call__(self, ctx: EpilogueContext) -> None:
        if in_reference():
            return
        value = ctx.tile if self.fn is None else ctx._spread(apply(self.fn, ctx))
        op, reduction = _ATOMIC.get(self.op, self.op), ctx._reductions[self.to]
        value = lang.cast_tile(value, dtypes.arithmetic_type(value.dtype))
        axes = [axis for axis in (0, 1) if reduction.reduced[1 + axis]]
        share = lang.reduce(lang.where(ctx.valid, value, identity(op, value.dtype)), op, axes, keepdims=True)
        if self.op in _ATOMIC:
            lang.update_tile(lang.make_tile_window(reduction.view, share.shape, ctx.out_window.origin), share, self.op)
        else:
            reduction.leave(op, share, ctx.out_window)


class Reduction:
    """One further output, seen as [batch, m, n] with a stride of 0 along what is reduced."""

    def __init__(self, name: str, view: lang.TensorView, program: ProgramTrace | None) -> None:
        """Without a program there is no last launch, so only atomics can serve."""
        self.name, self.view, self._program = name, view, program
        self.reduced = [zeros == {True} for zeros in repeats_along(view)]
        self.slice: tuple[int, ...] | None = None
        self._op = ""
        self._shares: Any = None

    def leave(self, op: str, share: lang.Tile, window: lang.TileWindow) -> None:
        if self._program is None or {True, False} in repeats_along(self.view):
            raise SpecError(
                f"ReduceOp({op!r}, to={self.name!r}) needs one problem, and axes that take all or none of its rows, of "
                "its columns and of its batch; use 'atomic_add' or 'atomic_max', which take any."
            )
        grains = [size if reduced else 1 for size, reduced in zip((1, *window.lengths), self.reduced)]
        if self._shares is None:
            counts = [lang.ceil_div(length, grain) for length, grain in zip(self.view.shape, grains)]
            order = sorted(range(3), key=lambda axis: not self.reduced[axis])
            space = self._program.workspace(self.name, share.dtype, [counts[axis] for axis in order])
            strides = dict(zip(order, packed_strides(space.shape)))
            self._shares = space.with_descriptor(
                lang.make_naive_tensor_descriptor(counts, [strides[n] for n in range(3)])
            )
            self._op, self.slice = op, window.lengths
        origin = [at // grain for at, grain in zip(window.origin, grains)]
        lang.store_tile(lang.make_tile_window(self._shares, share.shape, origin), share)

    def join(self, name: str) -> None:
        """Traces the last launch, if there are shares to join."""
        if self._program is None or self._shares is None:
            return
        gone, kept = ([axis for axis in range(3) if self.reduced[axis] == wanted] for wanted in (True, False))
        count, width = (math.prod(self._shares.shape[axis] for axis in axes) for axes in (gone, kept))
        shares = self._shares.with_descriptor(lang.make_naive_tensor_descriptor_packed((count, width)))
        freezes = [lang.make_freeze_transform(0)] * len(gone)
        row = [lang.make_insert_transform(1), lang.make_merge_transform([self.view.shape[axis] for axis in kept])]
        result = self.view.transform(
            freezes + row, [*([axis] for axis in gone), [], kept], [[]] * len(gone) + [[0], [1]]
        )
        tile, start = (64, 32) if kept else (2048, 1), identity(self._op, shares.dtype)
        with self._program.launch(name, [lang.ceil_div(width, tile[1])], 4, auxiliary=True):
            left = lang.block_id() * tile[1]
            total = lang.make_tile(lang.default_distribution(tile), shares.dtype, start, "total")
            for top in lang.range(0, count, tile[0], name="top"):
                total.assign(
                    _COMBINE[self._op](total, lang.load_tile(lang.make_tile_window(shares, tile, (top, left)), start))
                )
            total = lang.reduce(total, self._op, 0, keepdims=True)
            lang.store_tile(lang.make_tile_window(result, total.shape, (0, left)), total)
