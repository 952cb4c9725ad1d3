"""Runs a chain's ops on one slice, and refuses a chain that cannot work."""

import itertools
from collections.abc import Mapping, Sequence

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index, same
from pytile.epilogue.arguments import ChainArguments
from pytile.epilogue.chainer import EpilogueChainer, EpilogueOp, before_narrowing, labels
from pytile.epilogue.context import EpilogueContext, Run
from pytile.epilogue.keywords import items_of
from pytile.epilogue.returns import call_op, current_value
from pytile.lang.control import part
from pytile.lang.trace import kernel
from pytile.lang.view import tensor_of
from pytile.lang.window import history_of, probe
from pytile.layout.distribution import digits_of

_WRITES = ("store", "update")
Windows = Mapping[str, lang.TileWindow]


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


def broken(chain: EpilogueChainer, reason: str) -> SpecError:
    return SpecError(f"the epilogue {' >> '.join(labels(chain))} {reason}")


class SliceTrace:
    """Runs the ops on one slice, and checks what they did with the windows that they have to move."""

    def __init__(
        self, chain: EpilogueChainer, arguments: ChainArguments, ctx: EpilogueContext, run: Run, windows: Windows
    ) -> None:
        self._chain = chain
        self._arguments = arguments
        self._ctx = ctx
        self._run = run
        self._windows = windows
        self._labelled = list(zip(labels(chain), chain.ops))
        self._wide_count = len(before_narrowing(chain).ops)

    def trace(self, place: lang.TileWindow, corner: Sequence[Index]) -> None:
        """`place` is a window that stands where the slice belongs, at `corner`, whatever the ops do with theirs."""
        if not self._ctx.parts:
            probe("accumulator", self._ctx.tile, place)
        for label, op in self._labelled[self._wide_count :]:
            self._note_late_reads(op)
            self._trace_op(label, op, place.lengths, place)
            self._check_windows(label, corner)
            self._check_lds(label)
        self._check_stores()
        self._check_reductions()
        self._check_own_windows()
        for window in self._windows.values():
            history_of(window).clear()

    def trace_before_narrowing(self) -> None:
        """The windows serve this slice alone, and the result has no place for these values."""
        out = self._ctx.out_window
        for label, op in self._labelled[: self._wide_count]:
            self._trace_op(label, op, out.lengths, None)
            self._check_lds(label)
            if set(_uses(out)) - {"look"}:
                narrowing, _ = self._labelled[self._wide_count]
                raise broken(self._chain, f"uses the result's window in {label}, before {narrowing}; put it after.")
        self._check_stores()

    def _trace_op(self, label: str, op: EpilogueOp, lengths: tuple[int, ...], place: lang.TileWindow | None) -> None:
        ctx = self._ctx
        with part(label):
            earlier_buffers = len(kernel().lds_live)
            call_op(op, ctx, self._run)
            self._run.lds_taken.setdefault(label, []).extend(kernel().lds_live[earlier_buffers:])
            value = current_value(ctx)
            if not isinstance(value, lang.Tile) or value.shape != lengths:
                reason = f"is left with {value!r} by {label}, not a tile of the slice's shape {lengths}."
                raise broken(self._chain, reason)
            if place is not None:
                probe(label, value, place)
            if any(name in self._arguments.inputs for name in _declared_arrays(op, ctx)):
                _wait_for_other_holders(value)

    def _note_late_reads(self, op: EpilogueOp) -> None:
        stored = [name for name, window in self._windows.items() if any(use in _WRITES for use in _uses(window))]
        self._arguments.read_late.update(itertools.product(_declared_arrays(op, self._ctx), stored))

    def _check_windows(self, label: str, corner: Sequence[Index]) -> None:
        chain = self._chain
        for uses in map(_uses, self._windows.values()):
            if "move" in uses and uses[-1] != "move":
                raise broken(chain, f"uses a window in {label} after moving it; put ep.MoveWindowsOp() last.")
        for name, window in self._windows.items():
            if any(use.kind != "move" and not all(map(same, use.origin, corner)) for use in history_of(window)):
                raise broken(
                    chain,
                    f"has not moved the window of {name} to slice {self._ctx.access}; end it with one "
                    "ep.MoveWindowsOp().",
                )

    def _check_lds(self, label: str) -> None:
        chain = self._chain
        lds_uses = [use for window in self._run.lds_windows for use in _uses(window)]
        if lds_uses and lds_uses[0] == "load":
            raise broken(
                chain, f"reads LDS in {label} before anything is there; put ep.CastAndStoreToLdsOp() before it."
            )

    def _check_stores(self) -> None:
        chain = self._chain
        for name, window in self._windows.items():
            role = tensor_of(window.view).role
            writes = [use for use in _uses(window) if use in _WRITES]
            if role != "input" and not writes and (name == "out" or role == "output"):
                store = "ep.StoreOp()" if name == "out" else f"ep.StoreOp(to={name!r})"
                raise broken(chain, f"never stores to {name}; add {store} before ep.MoveWindowsOp().")
            if role == "output" and writes[0] == "update":
                raise broken(chain, f"updates {name} before storing to it; declare `updates = ({name!r},)` in the op.")
            if writes.count("store") > 1:
                raise broken(chain, f"stores to {name} twice; drop one store, or send it elsewhere with to=.")
            if name == "out" and "move" not in _uses(window):
                raise broken(chain, "never moves its windows to the next slice; end it with ep.MoveWindowsOp().")

    def _check_own_windows(self) -> None:
        for name, window in self._run.own_windows.items():
            if "move" in _uses(window):
                raise broken(self._chain, f"moves the own window of {name}; leave that, as each slice gets a new one.")
            writes = [use for use in _uses(window) if use in _WRITES]
            if self._arguments.shaped[name].keyword.use == "output" and writes != ["store"]:
                raise broken(
                    self._chain, f"must store each slice's part of {name} once, to ctx.own_window({name!r}); do that."
                )

    def _check_reductions(self) -> None:
        for name, reduction in self._run.reductions.items():
            count = self._run.reduced_into.count(name)
            if count != 1 and not reduction.is_atomic:
                raise broken(
                    self._chain,
                    f"reduces slice {self._ctx.access} into {name} {count} times; call ctx.reduce_into once for each.",
                )
