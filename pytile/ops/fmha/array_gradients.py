"""Gradients of the arrays that a score function reads.

Each read gets a zero added to it, and `lang.vjp` gives the gradient of that zero. It is then added to the array's
gradient at the coordinates of the read, which any number of scores may share.

Sums of floats depend on their order. So unless atomics may change the last bits, the sums are of 64-bit integers: one
kernel finds the largest term, which sets their unit, and a later one adds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, cast

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.functions import Position, UserFunction
from pytile.ops.fmha.problem import Problem

Task = Literal["add floats", "find peaks", "add integers"]

_ELEMENTS = 1024  # for a block that clears or converts
_ROOM = 2.0**56  # for a term of each score, which leaves room for a function to read an array over a hundred times
_LEAST_PEAK = 1e-30  # whose reciprocal is finite


class Read(NamedTuple):
    name: str
    coordinates: tuple[lang.Tile | lang.Index, ...]
    is_scalar: bool


def differentiate(
    function: UserFunction, names: Sequence[str], scores: lang.Tile, position: Position
) -> tuple[lang.Tile, Callable[[lang.Tile], tuple[lang.Tile, ...]], list[Read]]:
    """The function's value, its pullback, and its reads of the named arrays, whose gradients follow the scores'."""
    reads: list[Read] = []

    def note(name: str, coordinates: tuple[object, ...], value: lang.Tile) -> lang.Tile:
        if name in names:
            kept = tuple(+at if isinstance(at, lang.Tile) else cast(lang.Index, at) for at in coordinates)
            reads.append(Read(name, kept, not value.shape))
        return value

    def with_zeros(score: lang.Tile, *zeros: lang.Tile) -> lang.Tile:
        unused = iter(zeros)
        return function(score, *position, watch=lambda name, _, value: value + next(unused) if name in names else value)

    if names:  # the compiler drops what this call computes twice
        function(scores, *position, watch=note)
    value, pullback = lang.vjp(with_zeros, scores, *[-0.0] * len(reads))
    return value, pullback, reads


def _flat(view: lang.TensorView) -> lang.TensorView:
    return view.merge(range(len(view.shape)))


@attrs.frozen(eq=False)
class ArrayGradients:
    problem: Problem
    sums: Mapping[str, lang.TensorView]
    peaks: lang.TensorView | None  # the bits of each array's largest term; None where the sums are of floats

    def units(self, name: str) -> tuple[lang.Tile, lang.Tile]:
        """A term is divided by the first and multiplied by the second. Their quotient might overflow."""
        assert self.peaks is not None
        peak = lang.bitcast(lang.gather(self.peaks, list(self.sums).index(name)), "float32")
        queries, keys = self.problem.queries, self.problem.keys
        scores = (
            lang.make_tile((), fill=1.0) * queries.batches * self.problem.heads * queries.positions * keys.positions
        )
        return lang.maximum(peak, _LEAST_PEAK), _ROOM / lang.maximum(scores, 1.0)

    def _each_window(self, program: pt.ProgramTrace, launch: str, work: Callable[[str, lang.TileWindow], None]) -> None:
        most: lang.Index = 1
        for view in self.sums.values():
            most = lang.maximum(most, _flat(view).shape[0])
        with program.launch(launch, [lang.ceil_div(most, _ELEMENTS)], warps=4, auxiliary=True):
            for name, view in self.sums.items():
                work(name, lang.make_tile_window(_flat(view), (_ELEMENTS,), (lang.block_id() * _ELEMENTS,)))

    def clear(self, program: pt.ProgramTrace) -> None:
        def work(name: str, window: lang.TileWindow) -> None:
            lang.store_tile(window, 0)
            if self.peaks:
                with lang.when(lang.block_id() == 0):
                    lang.scatter(self.peaks, 0, list(self.sums).index(name))

        self._each_window(program, "fmha_clear_sums", work)

    def convert(self, program: pt.ProgramTrace) -> None:
        def work(name: str, window: lang.TileWindow) -> None:
            gradient = lang.cast_tile(lang.load_tile(window), "float32")
            if self.peaks:
                peak, room = self.units(name)
                gradient = gradient / room * peak
            result = _flat(self.problem.views[f"d_{name}"])
            lang.store_tile(lang.make_tile_window(result, window.lengths, window.origin), gradient)

        self._each_window(program, "fmha_convert_sums", work)


def plan_array_gradients(
    program: pt.ProgramTrace, problem: Problem, names: Sequence[str], in_any_order: bool
) -> ArrayGradients:
    sums = {}
    for name in names:
        view = problem.views[name]
        reason = f"{name} has {{}} elements, and one that gets a gradient may have {pt.MAX_SIZE}; split the problem."
        program.require_at_most(_flat(view).shape[0], pt.MAX_SIZE, reason)
        sums[name] = program.workspace(f"sums of {name}", "float32" if in_any_order else "int64", view.shape)
    return ArrayGradients(problem, sums, None if in_any_order else program.workspace("peaks", "int32", [len(names)]))


class Collector:
    """Takes the terms of one item."""

    def __init__(self, gradients: ArrayGradients, task: Task, scores: lang.TileDistribution) -> None:
        self._gradients, self._task = gradients, task
        self.names = list(gradients.sums)
        seeks_peaks = self.names if task == "find peaks" else []
        self._peaks = {name: lang.make_tile(scores.reduced(1), "int32", 0) for name in seeks_peaks}

    def take(self, read: Read, terms: lang.Tile) -> None:
        if self._task == "find peaks":
            bits = lang.bitcast(abs(terms), "int32")  # they are in the order of the values, and NaN is largest
            self._peaks[read.name].assign(
                lang.maximum(self._peaks[read.name], lang.reduce(bits, "max", 1, keepdims=True))
            )
            return
        if read.is_scalar:  # or a whole tile's atomics would queue for one address
            terms = lang.reduce(terms, "sum", 1, keepdims=True)
        if self._task == "add integers":
            peak, room = self._gradients.units(read.name)
            terms = lang.cast_tile(lang.rint(terms * lang.reciprocal(peak) * room), "int64")
        lang.scatter(self._gradients.sums[read.name], terms, *read.coordinates, op="atomic_add")

    def finish(self) -> None:
        for name, peaks in self._peaks.items():
            assert self._gradients.peaks is not None
            lang.scatter(self._gradients.peaks, peaks, self.names.index(name), op="atomic_max")
