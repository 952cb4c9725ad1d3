"""Convolutions as GEMMs, by descriptors alone. The group is the GEMM's batch.

direction        M             N             K
forward          (n, output)   filter        (tap, channel)
backward weight  filter        (tap, channel) (n, output)
backward data    (n, input)    channel       (tap, filter), for each phase of the stride
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pytile import lang
from pytile.lang import TensorView
from pytile.lang.view import simplified
from pytile.ops.conv.shapes import Axis, Convolution

keep = lang.make_pass_through_transform


def _grouped(length: int, groups: int) -> Any:
    return lang.make_unmerge_transform((groups, length // groups))


def _transformed(view: TensorView, transforms: Sequence[Any]) -> TensorView:
    """One transform for each axis; the new axes follow in order."""
    numbers = itertools.count()
    upper = [[next(numbers) for _ in transform.upper_lengths] for transform in transforms]
    return view.transform(transforms, [[axis] for axis in range(len(transforms))], upper)


def _padded(view: TensorView, pads: Sequence[tuple[int, int] | None]) -> TensorView:
    space = [lang.make_pad_transform(size, *pad) if pad else keep(size) for size, pad in zip(view.shape[2:], pads)]
    return _transformed(view, [*map(keep, view.shape[:2]), *space])


def patches(x: TensorView, conv: Convolution) -> TensorView:
    """[group, (n, output), (tap, channel)] is x[n, (group, channel), output * stride + tap * dilation - left]."""
    if all((axis.taps, axis.stride, axis.left, axis.right) == (1, 1, 0, 0) for axis in conv.space):
        return pixels(x, conv)
    padded = _padded(x, [(axis.left, axis.right) if axis.left or axis.right else None for axis in conv.space])
    sweeps = [lang.make_embed_transform((a.taps, a.outputs), (a.dilation, a.stride)) for a in conv.space]
    swept = _transformed(padded, [keep(x.shape[0]), _grouped(x.shape[1], conv.groups), *sweeps])
    n, group, channel, *space = range(len(swept.shape))
    return swept.merge([group], [n, *space[1::2]], [*space[::2], channel])


def pixels(image: TensorView, conv: Convolution) -> TensorView:
    """[group, (n, position), channel]."""
    split = _transformed(
        image, [keep(image.shape[0]), _grouped(image.shape[1], conv.groups), *map(keep, image.shape[2:])]
    )
    n, group, channel, *space = range(len(split.shape))
    return simplified(split.merge([group], [n, *space], [channel]))


def filters(w: TensorView, conv: Convolution) -> TensorView:
    """[group, filter, (tap, channel)]."""
    split = _transformed(w, [_grouped(w.shape[0], conv.groups), *map(keep, w.shape[1:])])
    group, number, channel, *taps = range(len(split.shape))
    return simplified(split.merge([group], [number], [*taps, channel]))


def without_channels(
    first: TensorView, second: TensorView, result: TensorView, is_weight: bool
) -> tuple[TensorView, TensorView, Callable[[TensorView], TensorView]]:
    """An empty GEMM, in any direction. It is traced all the same, since its epilogue may reduce the nothing."""
    space = range(2, len(result.shape))
    rows, columns = ([0], [1, *space]) if is_weight else ([0, *space], [1])

    def like_result(view: TensorView) -> TensorView:
        return view.merge([], rows, columns)

    a, b = (lang.make_naive_tensor_descriptor((1, size, 0), (0, 16, 1)) for size in like_result(result).shape[1:])
    return first.with_descriptor(a), second.with_descriptor(b), like_result


class Phases(NamedTuple):
    """Along one axis, the inputs that equally many taps reach. With g = gcd(stride, dilation), phase p has

    input  = step * stride + p * dilation + gap - left      for gaps below g; no tap reaches a gap other than 0
    tap    = j * stride / g + p                             for j below `taps`
    output = step - j * dilation / g
    """

    axis: Axis
    phases: range
    gaps: range
    taps: int

    @property
    def steps(self) -> range:
        """Those for which some phase has an input."""
        axis = self.axis
        first, last = (self.phases[end] * axis.dilation + self.gaps[end] - axis.left for end in (0, -1))
        return range(-(last // axis.stride), (axis.size - 1 - first) // axis.stride + 1)


def _phases(axis: Axis) -> list[Phases]:
    common = math.gcd(axis.stride, axis.dilation)
    count = axis.stride // common
    taps, longer = divmod(axis.taps, count)
    classes = [
        (range(longer), range(1), taps + 1),
        (range(longer, count), range(1), taps),
        (range(count), range(1, common), 0),
    ]
    return [own for fields in classes if fields[0] and fields[1] and (own := Phases(axis, *fields)).steps]


def _swept(view: TensorView, groups: int, sweeps: Sequence[tuple[Sequence[int], Sequence[int], int]]) -> TensorView:
    """Each spatial axis as several, by (lengths, coefficients, offset). It is masked where they could leave it."""
    pads = []
    for size, (lengths, coefficients, offset) in zip(view.shape[2:], sweeps):
        spans = [(length - 1) * coefficient for length, coefficient in zip(lengths, coefficients)]
        lowest, highest = (offset + sum(pick(span, 0) for span in spans) for pick in (min, max))
        pads.append((0, 0) if lowest < 0 or highest >= size else None)
    embeds = [lang.make_embed_transform(*sweep) for sweep in sweeps]
    return _transformed(_padded(view, pads), [keep(view.shape[0]), _grouped(view.shape[1], groups), *embeds])


def _backward_data(dy: TensorView, w: TensorView, conv: Convolution, own: Sequence[Phases]) -> tuple[Any, ...]:
    """The GEMM's batch is (group, phase)."""
    inputs, outputs, taps = [], [], []
    for phases in own:
        axis, steps, count, first = phases.axis, phases.steps, len(phases.phases), phases.phases.start
        common = math.gcd(axis.stride, axis.dilation)
        start = steps.start * axis.stride + first * axis.dilation + phases.gaps.start - axis.left
        inputs.append(((count, len(phases.gaps), len(steps)), (axis.dilation, 1, axis.stride), start))
        outputs.append(((count, phases.taps, len(steps)), (0, -axis.dilation // common, 1), steps.start))
        taps.append(lang.make_embed_transform((count, phases.taps), (1, axis.stride // common), first))
    n, group, channel, *space = range(3 + 3 * len(own))

    def like_dx(view: TensorView) -> TensorView:
        return simplified(
            _swept(view, conv.groups, inputs).merge([group, *space[::3], *space[1::3]], [n, *space[2::3]], [channel])
        )

    if not all(phases.taps for phases in own):  # K is 0, so any aligned strides will do
        batch, rows = (
            conv.groups * math.prod(a * b for (a, b, _), _, _ in inputs),
            dy.shape[0] * math.prod(len(p.steps) for p in own),
        )
        a, b = (lang.make_naive_tensor_descriptor((batch, size, 0), (0, 16, 1)) for size in (rows, conv.channels))
        return dy.with_descriptor(a), w.with_descriptor(b), like_dx
    a_view = _swept(dy, conv.groups, outputs).merge([group, *space[::3]], [n, *space[2::3]], [*space[1::3], channel])
    is_pointwise = all(phases.taps == 1 and len(phases.steps) == phases.axis.outputs for phases in own)
    b_view = _transformed(w, [_grouped(w.shape[0], conv.groups), keep(w.shape[1]), *taps])
    group_of_w, number, channel_of_w, *rest = range(len(b_view.shape))
    b_view = b_view.merge([group_of_w, *rest[::2]], [channel_of_w], [*rest[1::2], number])
    return simplified(a_view) if is_pointwise else a_view, simplified(b_view), like_dx


def backward_data(dy: TensorView, w: TensorView, conv: Convolution) -> Iterator[tuple[Any, ...]]:
    """One problem for each count of taps, so that nothing multiplies the zeros between strides."""
    return (_backward_data(dy, w, conv, own) for own in itertools.product(*map(_phases, conv.space)))
