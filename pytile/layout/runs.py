"""Pads the runs of a dimension that merges several axes, so that no box of a bulk copy straddles two runs.

A convolution's K merges (tap, channel). With 2 taps of 3 channels, and runs padded to 4:

    coordinate   0  1  2  3  4  5  6  7
    before       0  1  2  .  3  4  5  .
"""

import itertools

from pytile.core.index import same
from pytile.layout.affine import AffineForm, Part, affine_form
from pytile.layout.descriptor import (
    TensorDescriptor,
    make_naive_tensor_descriptor,
    merge_dimensions,
    transform_tensor_descriptor,
)
from pytile.layout.transforms import make_embed_transform, make_pad_transform, make_pass_through_transform


def run_length(descriptor: TensorDescriptor, dimension: int) -> int | None:
    """Of the dimension's fastest part; None unless it has several, and that is a constant."""
    form = affine_form(descriptor)
    length = form.dimensions[dimension][-1].length if form and len(form.dimensions[dimension]) > 1 else None
    return length if isinstance(length, int) else None


def _descriptor_of(form: AffineForm) -> TensorDescriptor:
    """The inverse of `affine_form`, for a form in which every part has an axis."""
    each_axis = [[axis] for axis in range(len(form.lengths))]
    masks = [
        make_pad_transform(length, 0, 0) if axis in form.padded else make_pass_through_transform(length)
        for axis, length in enumerate(form.lengths)
    ]
    memory = make_naive_tensor_descriptor(form.lengths, form.strides)
    masked = transform_tensor_descriptor(memory, masks, each_axis, each_axis)

    parts = [part for parts in form.dimensions for part in parts]
    on_axes = [[number for number, part in enumerate(parts) if part.axis == axis] for [axis] in each_axis]
    embeds = [
        make_embed_transform([parts[number].length for number in own], [parts[number].step for number in own], start)
        for own, start in zip(on_axes, form.starts)
    ]
    numbers = itertools.count()
    groups = [[next(numbers) for _ in parts] for parts in form.dimensions]
    return merge_dimensions(transform_tensor_descriptor(masked, embeds, each_axis, on_axes), *groups)


def with_padded_runs(descriptor: TensorDescriptor, dimension: int, run: int, length: int) -> TensorDescriptor | None:
    """Masked elements bring each `run` of the dimension up to `length`.

    None unless its fastest part is a whole axis of memory, of whole runs: only there does TMA mask a run's end.
    """
    form = affine_form(descriptor)
    if form is None:
        return None
    whole, axis, step = form.dimensions[dimension][-1]
    if axis is None or not isinstance(whole, int) or whole == 0 or whole % run:
        return None
    if not (same(step, 1) and same(whole, form.lengths[axis]) and same(form.starts[axis], 0)):
        return None
    lengths, strides, starts = list(form.lengths), list(form.strides), list(form.starts)

    def on_new_axis(part: Part) -> Part:
        lengths.append(part.length)
        strides.append(part.step)
        starts.append(0)
        return Part(part.length, len(lengths) - 1, 1)

    # A single group's part moves nowhere along that axis, and one that repeats gets an axis of stride 0.
    dimensions = []
    for at, parts in enumerate(form.dimensions):
        others = parts[:-1] if at == dimension else parts
        kept = [part for part in others if part.axis != axis or not same(part.length, 1)]
        dimensions.append([on_new_axis(part) if part.axis is None else part for part in kept])
    if whole > run:
        dimensions[dimension].append(on_new_axis(Part(whole // run, None, run * strides[axis])))
    lengths[axis] = run
    dimensions[dimension].append(Part(length, axis, 1))
    return _descriptor_of(AffineForm(dimensions, starts, form.padded | {axis}, tuple(lengths), tuple(strides)))
