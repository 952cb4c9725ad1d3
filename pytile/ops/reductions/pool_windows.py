"""Reduces each window of an image: a small one in a thread, and a large one as a row of a matrix."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pytile as pt
from pytile import lang
from pytile.ops.conv.mapping import digits, each, mapped
from pytile.ops.conv.shapes import filter_reach
from pytile.ops.reductions.layouts import THREADS, power_of_two, vector_of
from pytile.ops.reductions.matrix import COMBINE, MatrixReduction, Tiling, choose_tiling, identity, load_padded
from pytile.ops.reductions.patches import Patches, aligned_span, slice_positions
from pytile.ops.reductions.pool_fields import Geometry, geometry_of

_MOST_TAPS = 128  # of a window that one thread reduces
_MOST_IN_SPAN = 64  # elements that a thread loads from one row of its windows
_MOST_UNROLLED = 128  # elements that a thread loads, up to which the rows of its windows are unrolled
_BYTES_IN_FLIGHT = 32  # for each thread, at the least

# From some of a window's elements, whether they lie inside the image, their taps' numbers, and the window's result in
# the forward pass: what is reduced in their place.
Score = Callable[[lang.Tile, lang.Tile, lang.Tile | lang.Index, lang.Tile], lang.Tile]


class _Span(NamedTuple):
    """What a patch reads of one row."""

    run: int
    channels: int
    start: int  # from the first window's corner, were there no padding
    length: int


def _span(geometry: Geometry, x: lang.TensorView) -> _Span | None:
    """The longest run that fits, or None if the windows are too large for a thread. Overlapping ones share loads."""
    last, channels = geometry.space[-1], vector_of(x, 1) if geometry.is_channels_last else 1
    reach = filter_reach(last.taps, last.dilation)
    if geometry.is_channels_last:
        vector, run = 1, 2 if reach > last.stride else 1
    else:
        vector = vector_of(x, -1)
        run = max(vector, 4 if reach > last.stride else 1)
    run = min(run, power_of_two(last.outputs))
    while run and geometry.taps <= _MOST_TAPS:
        end = (run - 1) * last.stride + reach - 1 - last.left
        start, length = aligned_span(-last.left, end, math.gcd(vector, run * last.stride))
        if length * channels <= _MOST_IN_SPAN:
            return _Span(run, channels, start, length)
        run //= 2
    return None


def _flat(geometry: Geometry, y: lang.TensorView) -> lang.TensorView:
    return lang.coalesce_view(y.merge(geometry.memory_order))


def _as_matrix(geometry: Geometry, x: lang.TensorView) -> lang.TensorView:
    """[window, tap], with the windows in the order of memory."""
    if geometry.is_one_window:
        return lang.coalesce_view(x.merge([0, 1], range(2, len(x.shape))))
    order, counts = geometry.memory_order, [geometry.channels, *geometry.outputs]

    def locate(window: lang.Index, tap: lang.Index) -> tuple[list[lang.Index], lang.Index]:
        found = digits(window, [counts[axis - 1] for axis in order[1:]])
        number, channel, *outputs = (found[order.index(axis)] for axis in range(len(order)))
        taps = digits(tap, [axis.taps for axis in geometry.space[1:]])
        coordinates = [number, channel]
        exists: lang.Index = 1
        for axis, output, own_tap in zip(geometry.space, outputs, taps):
            coordinates.append(output * axis.stride + own_tap * axis.dilation - axis.left)
            exists = exists & (coordinates[-1] >= 0) & (coordinates[-1] < axis.size)
        return coordinates, exists

    return mapped(x, (x.shape[0] * math.prod(counts), geometry.taps), locate)


def choose_window_fields(context: pt.ChoiceContext) -> Mapping[str, object]:
    """Small windows need no tiling."""
    geometry, x = geometry_of(context.symbols), context.symbols.views["x"]
    if _span(geometry, x) and not geometry.is_one_window:
        return {}
    windows = context.sizes["batch"] * geometry.channels * math.prod(geometry.outputs)
    kept_run = geometry.channels if geometry.is_channels_last else None
    tiling = choose_tiling(_as_matrix(geometry, x), windows, geometry.taps, kept_run, context.sizes["compute_units"])
    return {"tiling": tuple(tiling)}


class WindowReduction(NamedTuple):
    """`out` gets `finish` of the "sum" or "max" of each window of `x`, or of the `score`s of its elements."""

    op: str
    geometry: Geometry
    x: lang.TensorView
    out: lang.TensorView
    finish: Callable[[lang.Tile], lang.Tile] = operator.pos
    scored: tuple[Score, lang.TensorView] | None = None  # with the forward pass's results

    def launch(
        self, program: pt.ProgramTrace, name: str, tiling: Sequence[int] | None, auxiliary: bool = False
    ) -> None:
        if tiling is not None:
            self._as_rows(Tiling(*tiling)).launch(program, name, auxiliary=auxiliary)
            return
        span, geometry = _span(self.geometry, self.x), self.geometry
        assert span
        loaded = span.length * span.channels * geometry.taps // geometry.space[-1].taps
        per_thread = min(power_of_two(_BYTES_IN_FLIGHT // (loaded * self.x.dtype.itemsize)), 4)
        patches = Patches(geometry, self.x.shape[0], geometry.outputs, span.run, span.channels, per_thread)
        with program.launch(name, patches.grid(program), THREADS // program.target.warp_size, auxiliary=auxiliary):
            self._reduce_patches(patches, span, is_unrolled=loaded <= _MOST_UNROLLED)

    def _as_rows(self, tiling: Tiling) -> MatrixReduction:
        geometry, inputs = self.geometry, [_as_matrix(self.geometry, self.x)]
        elements: Callable[..., lang.Tile] = functools.partial(load_padded, self.op)
        if self.scored:
            score, y = self.scored[0], _flat(geometry, self.scored[1])
            inputs.append(mapped(y, (y.shape[0], geometry.taps), lambda window, _: ([window], 1)))

            def elements(x: lang.TileWindow, y: lang.TileWindow) -> lang.Tile:
                return score(lang.load_tile(x), lang.tile_mask(x), lang.tile_coordinates(x)[1], lang.load_tile(y))

        out = _flat(geometry, self.out)
        return MatrixReduction(self.op, inputs, out, tiling, geometry.is_channels_last, elements, self.finish)

    def _reduce_patches(self, patches: Patches, span: _Span, is_unrolled: bool) -> None:
        *outer, last = self.geometry.space
        results = lang.load_tile(patches.own_window(self.scored[1])) if self.scored else None
        dtype = lang.arithmetic_type("int32" if self.scored else self.x.dtype)
        total = lang.make_tile(patches.distribution(span.run), dtype, identity(self.op, dtype))

        def add_row(row: lang.Index) -> None:
            def start(place: Sequence[lang.Index]) -> list[lang.Index]:
                taps = digits(row, [axis.taps for axis in outer[1:]])
                corner = [
                    at * axis.stride + tap * axis.dilation - axis.left for axis, at, tap in zip(outer, place, taps)
                ]
                return [*corner, place[-1] * span.run * last.stride + span.start]

            window = patches.window(self.x, start, span.length)
            loaded = load_padded(self.op, window)
            for tap in range(last.taps):
                where = tap * last.dilation - last.left - span.start, span.run, last.stride
                elements = slice_positions(loaded, *where)
                if self.scored and results is not None:
                    is_inside = slice_positions(lang.tile_mask(window), *where)
                    elements = self.scored[0](elements, is_inside, row * last.taps + tap, results)
                total.assign(COMBINE[self.op](total, elements))

        for row in each(self.geometry.taps // last.taps, "row", is_unrolled):
            add_row(row)
        lang.store_tile(patches.own_window(self.out), self.finish(total))
