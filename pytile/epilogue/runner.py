"""Runs a chain over an accumulator, slice by slice, and in a reference over whole arrays."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import attrs
import numpy as np

from pytile import lang
from pytile.core.checks import plain
from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.epilogue.arguments import ChainArguments
from pytile.epilogue.chainer import EpilogueChainer, before_narrowing, labels, lds_of, narrowing_of, result_dtype_of
from pytile.epilogue.columns import interleaved_parts
from pytile.epilogue.context import EpilogueContext, Run, start_slice
from pytile.epilogue.keywords import has_own_shape
from pytile.epilogue.returns import call_op
from pytile.epilogue.slice_trace import SliceTrace, Windows
from pytile.epilogue.slices import SliceShape, contiguous_in_result, default_lengths, is_slice_lengths
from pytile.ir.values import LdsBuffer
from pytile.lang.trace import kernel
from pytile.lang.typed_arrays import typed
from pytile.lang.view import tensor_of
from pytile.lang.window import ArrayWindow
from pytile.layout.curve import SpaceFillingCurve

# For a slice's number, the windows that stand in for some of the inputs while it is worked on.
Feed = Callable[[int], contextlib.AbstractContextManager[Windows]]


@attrs.frozen
class Handover:
    """What a pipeline tells the chain, beside the accumulator. `GemmWork.finish` explains each."""

    slice_lengths: tuple[int, int] | None = attrs.field(default=None, converter=plain)
    feed: Feed | None = None
    lds_is_idle: bool = False
    is_only_tile: bool = False

    def __attrs_post_init__(self) -> None:
        if self.slice_lengths is not None and not is_slice_lengths(self.slice_lengths):
            raise SpecError(f"slice_lengths={self.slice_lengths!r}, but it must be a slice's rows and columns.")
        if self.feed is not None and not callable(self.feed):
            raise SpecError(f"feed={self.feed!r}, but it must be a function of a slice's number; see GemmWork.finish.")


def _check_feed(fed: object, arguments: ChainArguments, lengths: tuple[int, int]) -> None:
    if not isinstance(fed, Mapping):
        raise SpecError(f"the feed gave {fed!r}; it must give a dict of windows, by the names of the inputs.")
    for name, window in fed.items():
        if name not in arguments.inputs:
            raise SpecError(f"the feed gave {name!r}, but the epilogue's inputs are {list(arguments.inputs)}.")
        dtype = arguments.arrays[name].dtype
        if not isinstance(window, lang.TileWindow) or (window.lengths, window.dtype) != (lengths, dtype):
            raise SpecError(f"the feed gave {window!r} for {name}; give a window of {dtype}, of the lengths {lengths}.")


def _check_multiple(lengths: tuple[int, int], multiple: tuple[int, int]) -> None:
    if any(length % size for length, size in zip(lengths, multiple)):
        raise SpecError(
            f"the epilogue needs slices that are multiples of {multiple}, and the pipeline gives it {lengths}; choose "
            "its tile and its slice_lengths by problem.slice_multiple."
        )


def _undeclared_lds(chain: EpilogueChainer, shape: SliceShape, taken: Mapping[str, list[LdsBuffer]]) -> list[str]:
    """A sentence for each op that has taken more LDS than it declares."""
    teams = math.prod(role.copies for role in kernel().roles)
    sentences = []
    for label, op in zip(labels(chain), chain.ops):
        used = sum(buffer.nbytes for buffer in taken[label]) // teams
        declared = sum(lds_of(op, label, shape).values())
        if used > declared:
            names = ", ".join(buffer.name for buffer in taken[label])
            sentences.append(
                f"{label} takes {used} bytes ({names}) and declares {declared}; give them all in its declare_lds, "
                "and leave the pipeline's stages open, so that they make room."
            )
    return sentences


class _Sums:
    """An accumulator, from which the value for each slice of the result is taken."""

    def __init__(self, chain: EpilogueChainer, arguments: ChainArguments, accumulator: lang.Tile) -> None:
        self._chain = chain
        self._arguments = arguments
        self.parts = arguments.narrowing.parts
        rows, columns = accumulator.shape
        if columns % self.parts:
            raise SpecError(f"the epilogue makes a column from {self.parts}, and the accumulator has {columns}.")
        self.shape = rows, columns // self.parts
        self._boxes = lang.split(accumulator, self.parts, 1) if arguments.narrowing.is_in_halves else [accumulator]
        self._spread = self.parts // len(self._boxes)  # the columns of a box for each of the result

    def default_lengths(self) -> tuple[int, int]:
        distribution = self._boxes[0].distribution
        assert distribution is not None
        multiple = self._arguments.slice_multiple
        if multiple != (1, 1):
            multiple = multiple[0], multiple[1] * self._spread
        rows, columns = default_lengths(distribution, contiguous_in_result(self._arguments.out), multiple)
        return rows, self.shape[1] if columns % self._spread else columns // self._spread

    def _enter_box(self, ctx: EpilogueContext, number: int, corner: Sequence[Index], lengths: tuple[int, int]) -> None:
        """Gives the context windows with the width of the sums. The result's only tells coordinates and the mask."""
        batch, top, left = corner
        batches, rows, columns = self._arguments.out.shape
        origin = (batch, top, number * columns + left * self._spread)
        unstored = lang.make_naive_tensor_descriptor((batches, rows, columns * self.parts), (0, 0, 1))
        ctx.out_window = lang.make_tile_window(self._arguments.out.with_descriptor(unstored), lengths, origin)
        ctx.aux_windows = {}
        for name, view in self._arguments.wide.items():
            is_apart = len(self._boxes) > 1 and tensor_of(view).role != "input"
            own = (batch * self.parts + number, top, left) if is_apart else origin
            ctx.aux_windows[name] = lang.make_tile_window(view, lengths, own)

    def take(self, ctx: EpilogueContext, run: Run, access: int, corner: Sequence[Index]) -> list[lang.Tile]:
        """The parts of a slice, after the ops that come before a narrowing one."""
        out, (top, left) = ctx.out_window, ctx.curve.index(access)
        lengths = out.lengths[0], out.lengths[1] * self._spread
        values = []
        for number, box in enumerate(self._boxes):
            value = lang.slice_tile(box, (top, left * self._spread), lengths)
            if before_narrowing(self._chain).ops:
                self._enter_box(ctx, number, corner, lengths)
                start_slice(ctx, access, value)
                SliceTrace(self._chain, self._arguments, ctx, run, ctx.aux_windows).trace_before_narrowing()
                value = ctx.tile
            values.append(value)
        ctx.out_window = out
        return values if self._spread == 1 else interleaved_parts(values[0], self.parts)


def run_chain(
    chain: EpilogueChainer,
    arguments: ChainArguments,
    accumulator: lang.Tile,
    origin: Sequence[Index],
    handover: Handover,
) -> None:
    """`origin` is the accumulator's place among the sums, and a slice's lengths are those in the result."""
    if not isinstance(accumulator, lang.Tile) or accumulator.distribution is None or len(accumulator.shape) != 2:
        raise SpecError(f"the epilogue was given {accumulator!r}; pass the accumulator, a tile with two axes.")
    sums = _Sums(chain, arguments, accumulator)
    batch, top, left = origin = (*origin[:2], origin[2] // sums.parts)
    lengths = handover.slice_lengths or sums.default_lengths()
    _check_multiple(lengths, arguments.slice_multiple)
    curve = SpaceFillingCurve(sums.shape, (0, 1), lengths)
    aux = {name: lang.make_tile_window(view, lengths, origin) for name, view in arguments.arrays.items()}
    out = lang.make_tile_window(arguments.out, lengths, origin)
    run = Run(
        arguments.numbers,
        accumulator.dtype,
        chain.keywords,
        arguments.reductions,
        handover.lds_is_idle,
        handover.is_only_tile,
        makes_codes=result_dtype_of(chain) is not None,
    )
    pipeline_keeps_lds = bool(kernel().lds_live)  # only then do the ops' declarations matter
    ctx = EpilogueContext(out, aux, curve, run)
    for access in range(curve.num_access):
        start = curve.index(access)
        corner = (batch, top + start[0], left + start[1])
        place = lang.make_tile_window(arguments.out, lengths, corner)
        lang.comment(f"Slice {access}, at {start} in the tile.")
        with handover.feed(access) if handover.feed else contextlib.nullcontext({}) as fed:
            _check_feed(fed, arguments, lengths)
            values = sums.take(ctx, run, access, corner)
            ctx.aux_windows = {**aux, **fed}
            run.own_windows = {name: each.window_at(corner, lengths) for name, each in arguments.shaped.items()}
            start_slice(ctx, access, *values)
            moving = {"out": out} | {name: window for name, window in aux.items() if name not in fed}
            SliceTrace(chain, arguments, ctx, run, moving).trace(place, corner)
    if pipeline_keeps_lds and kernel().lds_top > lang.target().lds_bytes:
        shape = SliceShape(lengths, lang.num_warps(), out.dtype, accumulator.dtype)
        kernel().lds_advice += _undeclared_lds(chain, shape, run.lds_taken)


def evaluate_chain(
    chain: EpilogueChainer,
    product: np.ndarray,
    accumulator: DType,
    windows: Mapping[str, ArrayWindow],
    numbers: Mapping[str, object],
) -> None:
    """The chain's meaning, on whole arrays. It fills the windows of the outputs."""
    # Ops are written for tiles and windows, for which `lang` lets arrays stand in.
    aux = cast("dict[str, lang.TileWindow]", dict(windows))
    out = aux.pop("out")
    own = {name: aux.pop(name) for name, keyword in chain.keywords().items() if has_own_shape(keyword) and name in aux}
    run = Run(numbers, accumulator, chain.keywords, makes_codes=result_dtype_of(chain) is not None, own_windows=own)
    ctx = EpilogueContext(out, aux, SpaceFillingCurve((1, 1), (0, 1), (1, 1)), run)
    start_slice(ctx, 0, cast("lang.Tile", typed(product, accumulator, as_float64=True)))
    wide_ops, narrowing = before_narrowing(chain).ops, narrowing_of(chain)
    if narrowing.parts > 1:
        ctx.out_window = cast("lang.TileWindow", ArrayWindow(np.full(product.shape, np.nan), out.dtype))
        for op in wide_ops:
            call_op(op, ctx, run)
        sums = cast("np.ndarray", ctx.tile)
        parts = [sums[..., at :: narrowing.parts] for at in range(narrowing.parts)]
        if narrowing.is_in_halves:
            parts = np.split(sums, narrowing.parts, -1)
        ctx.out_window = out
        start_slice(ctx, 0, *cast("list[lang.Tile]", [part.copy() for part in parts]))
    for op in chain.ops[len(wide_ops) :]:
        call_op(op, ctx, run)
