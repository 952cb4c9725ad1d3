"""Runs a chain over an accumulator, and refuses one that cannot work."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import attrs
import numpy as np

from pytile import lang
from pytile.core.checks import plain
from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.core.index import Index, same
from pytile.epilogue.chainer import EpilogueChainer, EpilogueOp, labels, lds_of
from pytile.epilogue.context import EpilogueContext, Run, start_slice
from pytile.epilogue.keywords import items_of
from pytile.epilogue.reductions import Reduction
from pytile.epilogue.returns import call_op, current_value
from pytile.epilogue.slices import SliceShape, contiguous_in_result, default_lengths, is_slice_lengths
from pytile.ir.values import LdsBuffer, Scalar
from pytile.lang.control import part
from pytile.lang.trace import kernel
from pytile.lang.typed_arrays import typed
from pytile.lang.view import tensor_of
from pytile.lang.window import ArrayWindow, history_of, probe
from pytile.layout.curve import SpaceFillingCurve
from pytile.layout.distribution import digits_of

_WRITES = ("store", "update")
Windows = Mapping[str, lang.TileWindow]
# For a slice's number, the windows that stand in for some of the inputs while it is worked on.
Feed = Callable[[int], contextlib.AbstractContextManager[Windows]]


@attrs.frozen
class ChainArguments:
    """Views are [batch, row, column], like the result."""

    out: lang.TensorView
    arrays: Mapping[str, lang.TensorView]
    numbers: Mapping[str, Scalar]
    # Filled while tracing: inputs that are read after an output was stored, and so may not be that output.
    read_late: set[tuple[str, str]]
    reductions: Mapping[str, Reduction] = attrs.Factory(dict)

    @property
    def inputs(self) -> dict[str, lang.TensorView]:
        """The arrays that are only read."""
        return {name: view for name, view in self.arrays.items() if tensor_of(view).role == "input"}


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


def _uses(window: lang.TileWindow) -> list[str]:
    return [use.kind for use in history_of(window)]


def _declared_arrays(op: EpilogueOp, ctx: EpilogueContext) -> list[str]:
    names: list[str] = []
    for keyword in op.declare_keywords():
        names += items_of(keyword.name, ctx) if keyword.use == "inputs" else [keyword.name]
    return [name for name in names if name in ctx.aux_windows]


def _wait_for_other_holders(tile: lang.Tile) -> None:
    """An input may be the result itself, so threads that hold copies all have to read it before the first writes."""
    assert tile.distribution
    warp, lane, _ = digits_of(tile.distribution)
    if any(digit.axis is None for digit in warp):
        lang.block_sync_lds()
    elif any(digit.axis is None for digit in lane):
        lang.warp_sync()


def _broken(chain: EpilogueChainer, reason: str) -> SpecError:
    return SpecError(f"the epilogue {' >> '.join(labels(chain))} {reason}")


def _check_feed(fed: object, arguments: ChainArguments, lengths: tuple[int, int]) -> None:
    if not isinstance(fed, Mapping):
        raise SpecError(f"the feed gave {fed!r}; it must give a dict of windows, by the names of the inputs.")
    for name, window in fed.items():
        if name not in arguments.inputs:
            raise SpecError(f"the feed gave {name!r}, but the epilogue's inputs are {list(arguments.inputs)}.")
        dtype = arguments.arrays[name].dtype
        if not isinstance(window, lang.TileWindow) or (window.lengths, window.dtype) != (lengths, dtype):
            raise SpecError(f"the feed gave {window!r} for {name}; give a window of {dtype}, of the lengths {lengths}.")


class _Slice:
    """Runs the ops on one slice, and checks what they did with the windows that they have to move."""

    def __init__(
        self, chain: EpilogueChainer, arguments: ChainArguments, ctx: EpilogueContext, run: Run, windows: Windows
    ) -> None:
        self._chain = chain
        self._arguments = arguments
        self._ctx = ctx
        self._run = run
        self._windows = windows

    def trace(self, place: lang.TileWindow, corner: Sequence[Index]) -> None:
        """`place` is a window that stands where the slice belongs, at `corner`, whatever the ops do with theirs."""
        ctx = self._ctx
        probe("accumulator", ctx.tile, place)
        for label, op in zip(labels(self._chain), self._chain.ops):
            self._note_late_reads(op)
            with part(label):
                earlier_buffers = len(kernel().lds_live)
                call_op(op, ctx, self._run)
                self._run.lds_taken.setdefault(label, []).extend(kernel().lds_live[earlier_buffers:])
                value = current_value(ctx)
                if not isinstance(value, lang.Tile) or value.shape != place.lengths:
                    reason = f"is left with {value!r} by {label}, not a tile of the slice's shape {place.lengths}."
                    raise _broken(self._chain, reason)
                probe(label, value, place)
                if any(name in self._arguments.inputs for name in _declared_arrays(op, ctx)):
                    _wait_for_other_holders(value)
            self._check_op(label, corner)
        self._check_stores()
        self._check_reductions()
        for window in self._windows.values():
            history_of(window).clear()

    def _note_late_reads(self, op: EpilogueOp) -> None:
        stored = [name for name, window in self._windows.items() if any(use in _WRITES for use in _uses(window))]
        self._arguments.read_late.update(itertools.product(_declared_arrays(op, self._ctx), stored))

    def _check_op(self, label: str, corner: Sequence[Index]) -> None:
        chain = self._chain
        for uses in map(_uses, self._windows.values()):
            if "move" in uses and uses[-1] != "move":
                raise _broken(chain, f"uses a window in {label} after moving it; put ep.MoveWindowsOp() last.")
        for name, window in self._windows.items():
            if any(use.kind != "move" and not all(map(same, use.origin, corner)) for use in history_of(window)):
                raise _broken(
                    chain,
                    f"has not moved the window of {name} to slice {self._ctx.access}; end it with one "
                    "ep.MoveWindowsOp().",
                )
        lds_uses = [use for window in self._run.lds_windows for use in _uses(window)]
        if lds_uses and lds_uses[0] == "load":
            raise _broken(
                chain, f"reads LDS in {label} before anything is there; put ep.CastAndStoreToLdsOp() before it."
            )

    def _check_stores(self) -> None:
        chain = self._chain
        for name, window in self._windows.items():
            role = tensor_of(window.view).role
            writes = [use for use in _uses(window) if use in _WRITES]
            if role != "input" and not writes and (name == "out" or role == "output"):
                store = "ep.StoreOp()" if name == "out" else f"ep.StoreOp(to={name!r})"
                raise _broken(chain, f"never stores to {name}; add {store} before ep.MoveWindowsOp().")
            if role == "output" and writes[0] == "update":
                raise _broken(chain, f"updates {name} before storing to it; declare `updates = ({name!r},)` in the op.")
            if writes.count("store") > 1:
                raise _broken(chain, f"stores to {name} twice; drop one store, or send it elsewhere with to=.")
            if name == "out" and "move" not in _uses(window):
                raise _broken(chain, "never moves its windows to the next slice; end it with ep.MoveWindowsOp().")

    def _check_reductions(self) -> None:
        for name, reduction in self._run.reductions.items():
            count = self._run.reduced_into.count(name)
            if count != 1 and not reduction.is_atomic:
                raise _broken(
                    self._chain,
                    f"reduces slice {self._ctx.access} into {name} {count} times; call ctx.reduce_into once for each.",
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


def run_chain(
    chain: EpilogueChainer,
    arguments: ChainArguments,
    accumulator: lang.Tile,
    origin: Sequence[Index],
    handover: Handover,
) -> None:
    """`origin` is the accumulator's place in the result."""
    if not isinstance(accumulator, lang.Tile) or accumulator.distribution is None or len(accumulator.shape) != 2:
        raise SpecError(f"the epilogue was given {accumulator!r}; pass the accumulator, a tile with two axes.")
    lengths = handover.slice_lengths or default_lengths(accumulator.distribution, contiguous_in_result(arguments.out))
    curve = SpaceFillingCurve(accumulator.shape, (0, 1), lengths)
    aux = {name: lang.make_tile_window(view, lengths, origin) for name, view in arguments.arrays.items()}
    out = lang.make_tile_window(arguments.out, lengths, origin)
    run = Run(
        arguments.numbers,
        accumulator.dtype,
        chain.keywords,
        arguments.reductions,
        handover.lds_is_idle,
        handover.is_only_tile,
    )
    pipeline_keeps_lds = bool(kernel().lds_live)  # only then do the ops' declarations matter
    ctx = EpilogueContext(out, aux, curve, run)
    batch, top, left = origin
    for access in range(curve.num_access):
        start = curve.index(access)
        corner = (batch, top + start[0], left + start[1])
        place = lang.make_tile_window(arguments.out, lengths, corner)
        lang.comment(f"Slice {access}, at {start} in the tile.")
        with handover.feed(access) if handover.feed else contextlib.nullcontext({}) as fed:
            _check_feed(fed, arguments, lengths)
            ctx.aux_windows = {**aux, **fed}
            start_slice(ctx, access, lang.slice_tile(accumulator, start, lengths))
            moving = {"out": out} | {name: window for name, window in aux.items() if name not in fed}
            _Slice(chain, arguments, ctx, run, moving).trace(place, corner)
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
    run = Run(numbers, accumulator, chain.keywords)
    ctx = EpilogueContext(out, aux, SpaceFillingCurve((1, 1), (0, 1), (1, 1)), run)
    start_slice(ctx, 0, cast("lang.Tile", typed(product, accumulator, as_float64=True)))
    for op in chain.ops:
        call_op(op, ctx, run)
