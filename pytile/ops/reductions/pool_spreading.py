"""Spreads each window's gradient over its elements: every element sums those of the windows that cover it.

Along the last axis a patch spans whole strides, so which windows cover each position is known when tracing. Along the
others, and along a last one whose stride or window is large, a thread works that out.
"""

import math
from collections.abc import Sequence

import pytile as pt
from pytile import lang
from pytile.ops.conv.mapping import digits, each, mapped
from pytile.ops.conv.shapes import Axis, filter_reach
from pytile.ops.reductions.layouts import THREADS, vector_of
from pytile.ops.reductions.matrix import load_widened
from pytile.ops.reductions.patches import Patches, aligned_span, slice_positions
from pytile.ops.reductions.pool_fields import Geometry

_MOST_IN_PATCH = 32  # elements
_MOST_REACH = 16  # of a window along the last axis, for its taps to be unrolled
_MOST_UNROLLED = 96  # elements that a thread loads, up to which the rows of covering windows are unrolled
_ONE_POSITION = Axis(1, 1, 1, 1, 0, 0)


def _covering(axis: Axis) -> int:
    """The most windows whose reach includes one position."""
    return min(-(-filter_reach(axis.taps, axis.dilation) // axis.stride), axis.outputs)


def _cover(axis: Axis, position: lang.Index, step: lang.Index) -> tuple[lang.Index, lang.Index]:
    """One of those windows, or -1 if none of its taps meets the position; and that tap."""
    window = lang.minimum((position + axis.left) // axis.stride, axis.outputs - 1) - step
    offset = position + axis.left - window * axis.stride
    is_tap = (offset % axis.dilation == 0) & (offset < axis.taps * axis.dilation)
    return lang.where(is_tap, window, -1), offset // axis.dilation


def _choose_run(geometry: Geometry, dx: lang.TensorView, channels: int) -> int | None:
    last = geometry.space[-1]
    if filter_reach(last.taps, last.dilation) > _MOST_REACH:
        return None
    vector = 1 if geometry.is_channels_last else vector_of(dx, -1)
    for run in (math.lcm(last.stride, vector), last.stride):
        # Longer runs share the work of finding their place, but scatter the stores that are no vectors.
        while run * channels < min(4 * vector * channels, _MOST_IN_PATCH // 2) and run < last.size:
            run *= 2
        if run * channels <= _MOST_IN_PATCH:
            return run
    return None


def _spread_over_images(
    program: pt.ProgramTrace, name: str, geometry: Geometry, dy: lang.TensorView, dx: lang.TensorView
) -> None:
    """A mean of whole images, as a copy whose source repeats."""
    source = mapped(dy, dx.shape, lambda image, channel, *space: ([image, channel, *(0 for _ in space)], 1))
    groups = [0], [1], range(2, len(dx.shape))
    source, destination = (lang.coalesce_view(view.merge(*groups)) for view in (source, dx))
    order = [0, 2, 1] if geometry.is_channels_last else [0, 1, 2]
    copy = lang.StridedCopy(
        source, destination, None, order, order, elementwise=lambda tile: tile * (1 / geometry.taps)
    )
    copy.launch(program, name)


def spread_gradient(
    program: pt.ProgramTrace,
    name: str,
    geometry: Geometry,
    dy: lang.TensorView,
    winners: lang.TensorView | None,
    dx: lang.TensorView,
) -> None:
    """To the tap that `winners` names for each window, or if there are none, evenly."""
    if geometry.is_one_window and winners is None:
        _spread_over_images(program, name, geometry, dy, dx)
        return

    # 1. The patches. Without a run, a further axis of one position stands in for the last.
    channels = vector_of(dx, 1) if geometry.is_channels_last else 1
    run = _choose_run(geometry, dx, channels)
    if run is None:
        run, geometry = 1, geometry._replace(space=(*geometry.space, _ONE_POSITION))
        groups = [*([axis] for axis in range(len(dx.shape))), []]
        dy, dx, winners = dy.merge(*groups), dx.merge(*groups), winners.merge(*groups) if winners else None
    *outer, last = geometry.space
    patches = Patches(geometry, dx.shape[0], geometry.sizes, run, channels)

    # 2. A tap meets the positions of one phase of the stride, from windows that lie some way from the patch's first.
    count = run // last.stride
    shifts, phases = zip(*(divmod(tap * last.dilation - last.left, last.stride) for tap in range(last.taps)))
    vector = 1 if geometry.is_channels_last else math.gcd(count, vector_of(dy, -1))
    first, length = aligned_span(-max(shifts), count - 1 - min(shifts), vector)
    coverings = [_covering(axis) for axis in outer]

    def add_row(totals: Sequence[lang.Tile], row: lang.Index) -> None:
        steps = digits(row, coverings[1:])

        def start(place: Sequence[lang.Index]) -> list[lang.Index]:
            return [*(_cover(*each)[0] for each in zip(outer, place, steps)), place[-1] * count + first]

        gradients = load_widened(patches.window(dy, start, length))
        if winners:
            row_tap: lang.Index = 0
            for axis, position, step in zip(outer, patches.own_place(), steps):
                row_tap = row_tap * axis.taps + _cover(axis, position, step)[1]
            first_tap = lang.make_tile(patches.distribution(1).reduced(2), "int32", row_tap * last.taps)
            taps = lang.load_tile(patches.window(winners, start, length)) - first_tap
        for tap, (shift, phase) in enumerate(zip(shifts, phases)):
            terms = slice_positions(gradients, -shift - first, count)
            if winners:
                terms = lang.where(slice_positions(taps, -shift - first, count) == tap, terms, 0)
            totals[phase].assign(totals[phase] + terms)

    with program.launch(name, patches.grid(program), THREADS // program.target.warp_size):
        # 3. Sum each phase, and interleave them.
        dtype, rows = lang.arithmetic_type(dy.dtype), math.prod(coverings)
        totals = [lang.make_tile(patches.distribution(count), dtype, 0) for _ in range(last.stride)]
        for row in each(rows, "row", is_unrolled=rows * length * channels <= _MOST_UNROLLED):
            add_row(totals, row)
        columns = [slice_positions(totals[at % last.stride], at // last.stride, 1) for at in range(run)]
        total = lang.join(columns, 1)
        lang.store_tile(patches.own_window(dx), total if winners else total * (1 / geometry.taps))
