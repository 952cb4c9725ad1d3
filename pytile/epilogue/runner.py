"""Runs a chain over an accumulator, and refuses one that cannot work."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from pytile import lang
from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.core.index import same
from pytile.epilogue.chainer import EpilogueChainer, EpilogueOp, labels
from pytile.epilogue.context import EpilogueContext
from pytile.ir.values import Scalar
from pytile.lang.control import part
from pytile.lang.window import ArrayWindow, probe
from pytile.layout.curve import SpaceFillingCurve
from pytile.layout.distribution import digits_of, sliced

_WRITES = ("store", "update")
# For a slice's number, the windows that stand in for some of the inputs while it is worked on.
Feed = Callable[[int], contextlib.AbstractContextManager[Mapping[str, lang.TileWindow]]]


@attrs.frozen
class ChainArguments:
    """Views are [batch, row, column], like the result."""

    out: lang.TensorView
    arrays: Mapping[str, lang.TensorView]
    numbers: Mapping[str, Scalar]
    # Filled while tracing: inputs that are read after an output was stored, and so may not be that output.
    read_late: set[tuple[str, str]]
    reductions: Mapping[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Handover:
    """What a pipeline tells the chain, beside the accumulator."""

    lengths: tuple[int, int] | None = None  # of a slice
    feed: Feed | None = None
    lds_is_idle: bool = False  # no thread can still be using the chain's LDS, so its first write needs no barrier
    is_only_tile: bool = False  # of this block


def slice_lengths(distribution: lang.TileDistribution, contiguous: int) -> tuple[int, int]:
    """The smallest slice that all threads share, grown until its rows in memory and its share per thread are long."""
    warp, lane, _ = digits_of(distribution)
    lengths = [max((d.size * d.stride for d in warp + lane if d.axis == axis), default=1) for axis in (0, 1)]
    threads = distribution.warps * distribution.lanes
    for axis in (contiguous, 1 - contiguous):
        for size in range(lengths[axis], distribution.lengths[axis] + 1, lengths[axis]):
            if lengths[0] * lengths[1] >= 16 * threads and (axis != contiguous or lengths[axis] >= 64):
                break
            trial = [size if at == axis else length for at, length in enumerate(lengths)]
            lengths = trial if (size <= 64 or axis != contiguous) and sliced(distribution, trial) else lengths
    return lengths[0], lengths[1]


def slice_curve(tile: tuple[int, ...], lengths: tuple[int, int]) -> SpaceFillingCurve:
    return SpaceFillingCurve(tile, (0, 1), lengths)


def _inputs(op: EpilogueOp, arrays: Iterable[str]) -> list[str]:
    declared = {keyword.name for keyword in op._keywords()}
    return [name for name in arrays if name.partition("[")[0] in declared]


def _broken(chain: EpilogueChainer, reason: str) -> SpecError:
    return SpecError(f"the epilogue {' >> '.join(labels(chain))} {reason}")


def _check_op(
    chain: EpilogueChainer, label: str, ctx: EpilogueContext, windows: Mapping[str, Any], corner: Any
) -> None:
    moves = [[use == "move" for use, _ in window._history] for window in windows.values()]
    if any(any(moved) and not moved[-1] for moved in moves):
        raise _broken(chain, f"uses a window in {label} after moving it; put ep.MoveWindowsOp() last.")
    for name, window in windows.items():
        if any(use != "move" and not all(map(same, origin, corner)) for use, origin in window._history):
            raise _broken(
                chain, f"has not moved the window of {name} to slice {ctx.access}; end it with one ep.MoveWindowsOp()."
            )
    uses = [use for window in ctx._lds_windows for use, _ in window._history]
    if uses[:1] == ["load"]:
        raise _broken(chain, f"reads LDS in {label} before anything is there; put ep.CastAndStoreToLdsOp() before it.")


def _check_slice(chain: EpilogueChainer, windows: Mapping[str, Any]) -> None:
    for name, window in windows.items():
        uses, role = [use for use, _ in window._history], window.view._memory.role
        writes = [use for use in uses if use in _WRITES]
        if role != "input" and not writes and (name == "out" or role == "output"):
            store = "ep.StoreOp()" if name == "out" else f"ep.StoreOp(to={name!r})"
            raise _broken(chain, f"never stores to {name}; add {store} before ep.MoveWindowsOp().")
        if role == "output" and writes[0] == "update":
            raise _broken(chain, f"updates {name} before storing to it; declare `updates = ({name!r},)` in the op.")
        if writes.count("store") > 1:
            raise _broken(chain, f"stores to {name} twice; drop one store, or send it elsewhere with to=.")
        if name == "out" and "move" not in uses:
            raise _broken(chain, "never moves its windows to the next slice; end it with ep.MoveWindowsOp().")


def run_chain(
    chain: EpilogueChainer,
    arguments: ChainArguments,
    accumulator: lang.Tile,
    origin: tuple[Any, ...],
    handover: Handover,
) -> None:
    """`origin` is the accumulator's place in the result."""
    assert accumulator.distribution is not None
    contiguous = 0 if lang.contiguous_axis(arguments.out) == 0 else 1
    lengths, feed = handover.lengths or slice_lengths(accumulator.distribution, contiguous), handover.feed
    curve = slice_curve(accumulator.shape, lengths)
    aux = {name: lang.make_tile_window(view, lengths, origin) for name, view in arguments.arrays.items()}
    out = lang.make_tile_window(arguments.out, lengths, origin)
    ctx = EpilogueContext(out, aux, arguments.numbers, accumulator.dtype, curve)
    ctx._lds_is_idle, ctx._is_only_tile = handover.lds_is_idle, handover.is_only_tile
    ctx._reductions = arguments.reductions
    for access in range(curve.num_access):
        start = curve.index(access)
        corner = (*origin[:-2], origin[-2] + start[0], origin[-1] + start[1])
        here = lang.make_tile_window(arguments.out, lengths, corner)
        lang.comment(f"Slice {access}, at {start} in the tile.")
        with feed(access) if feed else contextlib.nullcontext({}) as fed:
            ctx.aux_windows = aux | dict(fed)
            ctx._start(access, lang.slice_tile(accumulator, start, lengths))
            windows = {"out": out} | {name: window for name, window in aux.items() if name not in fed}
            probe("accumulator", ctx.tile, here)
            for label, op in zip(labels(chain), chain.ops):
                stored = [name for name, window in windows.items() if any(use in _WRITES for use, _ in window._history)]
                arguments.read_late.update(itertools.product(_inputs(op, aux), stored))
                with part(label):
                    op(ctx)
                    value = ctx.working_tile if ctx.out_tile is None else ctx.out_tile
                    if getattr(value, "shape", None) != lengths:
                        raise _broken(
                            chain, f"is left with {value!r} by {label}, not a tile of the slice's shape {lengths}."
                        )
                    probe(label, value, here)
                _check_op(chain, label, ctx, windows, corner)
            _check_slice(chain, windows)
            for window in windows.values():
                window._history.clear()


def evaluate_chain(
    chain: EpilogueChainer, product: np.ndarray, accumulator: DType, windows: Mapping[str, ArrayWindow], numbers: Any
) -> None:
    """The chain's meaning, on whole arrays. It fills the windows of the outputs."""
    aux = {name: window for name, window in windows.items() if name != "out"}
    ctx = EpilogueContext(windows["out"], aux, numbers, accumulator, slice_curve((1, 1), (1, 1)))
    ctx._start(0, product)
    for op in chain.ops:
        op(ctx)
