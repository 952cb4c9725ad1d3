"""A convolution on copies whose channels lie last and start on whole vectors. Arrays are [N, C, *space] throughout.

Only an image whose taps overlap or leave it is copied here, with its weights. Other operands are plain strided
matrices, which every GEMM knows how to copy.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import pytile as pt
from pytile import lang
from pytile.lang import Index, TensorView
from pytile.ops.conv.shapes import Axis, Convolution

_VECTOR_BYTES = 16
_LEAST_BOX_BYTES = 32  # of the channels that TMA brings for one wgmma
_LINE_BYTES = 128
Views = dict[str, TensorView]  # "x", "w" and "y"


def _transformed(view: TensorView, axis: int, transform: lang.Transform) -> TensorView:
    """The new axes take the place of the old."""
    rank, added = len(view.shape), len(transform.upper_lengths) - 1
    transforms = [transform if at == axis else lang.make_pass_through_transform(view.shape[at]) for at in range(rank)]
    upper = [[at] for at in range(axis)] + [[*range(axis, axis + added + 1)]]
    upper += [[at + added] for at in range(axis + 1, rank)]
    return view.transform(transforms, [[at] for at in range(rank)], upper)


def _by_groups(view: TensorView, axis: int, groups: int) -> TensorView:
    return _transformed(view, axis, lang.make_unmerge_transform((groups, view.shape[axis] // groups)))


def _reordered(view: TensorView, order: Sequence[int]) -> TensorView:
    return view.merge(*([axis] for axis in order))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _has_adjacent_channels(view: TensorView) -> bool:
    return lang.contiguous_axis(view.merge([], [0, *range(2, len(view.shape))], [1])) == 1


def _is_readable(view: TensorView) -> bool:
    return _has_adjacent_channels(view) and pt.Realigner.is_aligned(view)


def _is_a_matrix(conv: Convolution) -> bool:
    """Whether each element of x meets one tap at most, and no tap leaves x."""
    return all(axis.left == axis.right == 0 and axis.taps <= axis.stride for axis in conv.space)


def _pitch(channels: int, itemsize: int, realigner: pt.Realigner) -> int:
    """Of a group's channels in a copy. TMA takes as long for part of a line as for all of it, and twice if in two."""
    power_of_two = 1 << (channels * itemsize - 1).bit_length()
    if realigner.uses_tma:
        return _rounded_up(channels, max(_LEAST_BOX_BYTES, min(_LINE_BYTES, power_of_two)) // itemsize)
    return _rounded_up(channels, min(_VECTOR_BYTES, power_of_two) // itemsize)


class _Channels:
    """How copies hold the channels that a tap runs over: `length` for each group, and a group every `pitch`."""

    def __init__(self, image: TensorView, groups: int, gemm_axis: str, realigner: pt.Realigner) -> None:
        count, itemsize = int(image.shape[1]) // groups, image.dtype.itemsize
        pitch = _pitch(count, itemsize, realigner)
        is_whole = count * itemsize % (_LEAST_BOX_BYTES if realigner.uses_tma else _VECTOR_BYTES) == 0
        ends_by_itself = realigner.uses_tma and groups == 1  # TMA reads zeros past the last channel
        length = count if is_whole or ends_by_itself or gemm_axis not in realigner.may_lengthen else pitch
        self.length = length
        self.pitch = pitch if groups == 1 else length
        self.is_lengthened = length != count

    def copied(
        self, view: TensorView, axis: int, groups: int, copy: Callable[[TensorView, Sequence[Index]], TensorView]
    ) -> TensorView:
        """A copy of the view in which they lie last. They are its `axis`, in so many groups."""
        split = _by_groups(view, axis, groups)
        others = [at for at in range(len(split.shape)) if at not in (axis, axis + 1)]
        lengths = [split.shape[at] for at in others]
        space = copy(_reordered(split, [*others, axis, axis + 1]), [*lengths, groups, self.pitch])
        return _with_axis_last(space, lengths, axis, groups * self.length, groups * self.pitch)


def _with_axis_last(space: TensorView, others: Sequence[Index], axis: int, length: int, pitch: int) -> TensorView:
    """Sees memory as row-major `others` and then rows of `pitch` elements, of which `length` are the view's `axis`."""
    lengths = list(others)
    strides = [pitch * math.prod(others[at + 1 :]) for at in range(len(others))]
    lengths.insert(axis, length)
    strides.insert(axis, 1)
    return space.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides))


# ---- Few channels ----


def _has_few_channels(x: TensorView, conv: Convolution, realigner: pt.Realigner) -> bool:
    is_short = conv.channels * x.dtype.itemsize < _LEAST_BOX_BYTES
    return realigner.uses_tma and conv.groups == 1 and is_short and conv.space[-1].taps > 1


def _with_row_as_channels(w: TensorView) -> TensorView:
    """The taps of the last axis join the channels. The GEMM's own axes stay as they are."""
    *outer, last = range(2, len(w.shape))
    return w.merge([0], [last, 1], *([axis] for axis in outer), [])


def _copied_rows_of_taps(x: TensorView, conv: Convolution, realigner: pt.Realigner) -> tuple[TensorView, Convolution]:
    """Each output along the last axis gets a pixel, whose channels are all that its taps meet along that axis."""
    *outer, axis = conv.space
    last = len(x.shape) - 1
    padded = _transformed(x, last, lang.make_pad_transform(axis.size, axis.left, axis.right))
    swept = _transformed(
        padded, last, lang.make_embed_transform((axis.outputs, axis.taps), (axis.stride, axis.dilation))
    )
    rows = swept.merge([0], *([at] for at in range(2, last + 1)), [last + 1, 1])
    *pixels, _ = rows.shape
    channels = axis.taps * conv.channels
    pitch = _rounded_up(channels, _VECTOR_BYTES // x.dtype.itemsize)
    copy = _with_axis_last(realigner.copy_operand(rows, [*pixels, pitch]), pixels, 1, channels, pitch)
    return copy, conv._replace(channels=channels, space=(*outer, Axis(axis.outputs, 1, 1, 1, 0, 0)))


def _copied_weights_of_rows(w: TensorView, realigner: pt.Realigner) -> TensorView:
    rows = _reordered(w, [0, *range(2, len(w.shape)), 1])
    *taps, channels = rows.shape
    pitch = _pitch(int(channels), w.dtype.itemsize, realigner)
    return _with_axis_last(realigner.copy_operand(rows, [*taps, pitch]), taps, 1, int(channels), pitch)


# ---- The three directions ----


def _copied_image(image: TensorView, groups: int, channels: _Channels, realigner: pt.Realigner) -> TensorView:
    if _is_readable(image) and not channels.is_lengthened:
        return image
    return channels.copied(image, 1, groups, realigner.copy_operand)


def forward(views: Mapping[str, TensorView], conv: Convolution, realigner: pt.Realigner) -> tuple[Views, Convolution]:
    x, w = views["x"], views["w"]
    if _is_a_matrix(conv):
        return {}, conv
    if _has_few_channels(x, conv, realigner):
        x, conv = _copied_rows_of_taps(x, conv, realigner)
        return {"x": x, "w": _copied_weights_of_rows(_with_row_as_channels(w), realigner)}, conv
    channels = _Channels(x, conv.groups, "k", realigner)
    copies = {"x": _copied_image(x, conv.groups, channels, realigner), "w": _copied_image(w, 1, channels, realigner)}
    return copies, conv._replace(channels=channels.length)


def backward_weight(
    views: Mapping[str, TensorView], conv: Convolution, realigner: pt.Realigner
) -> tuple[Views, Convolution]:
    x, dw = views["x"], views["w"]
    if _is_a_matrix(conv) or (realigner.uses_tma and x.dtype.itemsize != 2):  # wgmma would want the pixels adjacent
        return {}, conv
    if _has_few_channels(x, conv, realigner) and "n" in realigner.may_lengthen:
        x, conv = _copied_rows_of_taps(x, conv, realigner)
        return {"x": x, "w": _with_row_as_channels(dw)}, conv
    channels = _Channels(x, conv.groups, "n", realigner)
    if channels.is_lengthened or (realigner.is_overwritten(dw) and not _has_adjacent_channels(dw)):
        dw = channels.copied(dw, 1, 1, realigner.copy_result)
    return {"x": _copied_image(x, conv.groups, channels, realigner), "w": dw}, conv._replace(channels=channels.length)


def backward_data(
    views: Mapping[str, TensorView], conv: Convolution, realigner: pt.Realigner
) -> tuple[Views, Convolution]:
    dx, w, dy = views["x"], views["w"], views["y"]
    copies = {}

    # 1. A phase of a stride would store to every so-manyth pixel of a row.
    fills_sectors = conv.channels * dx.dtype.itemsize >= _LEAST_BOX_BYTES
    is_scattered = conv.space[-1].stride > 1 and not _has_adjacent_channels(dx)
    if is_scattered and fills_sectors and realigner.is_overwritten(dx):
        pixels = _reordered(dx, [0, *range(2, len(dx.shape)), 1])
        *others, count = pixels.shape
        pitch = _rounded_up(int(count), _LEAST_BOX_BYTES // dx.dtype.itemsize)
        copies["x"] = _with_axis_last(realigner.copy_result(pixels, [*others, pitch]), others, 1, int(count), pitch)
    if all((axis.taps, axis.stride, axis.left, axis.right) == (1, 1, 0, 0) for axis in conv.space):
        return copies, conv

    # 2. The sum runs over the filters. The weights may have their channels adjacent instead, but not for any wgmma.
    filters = _Channels(dy, conv.groups, "k", realigner)
    copies["y"] = _copied_image(dy, conv.groups, filters, realigner)
    may_be_turned = w.dtype.itemsize == 2 or not realigner.uses_tma
    if filters.is_lengthened or not (may_be_turned and _is_readable(w)):
        copies["w"] = filters.copied(w, 0, conv.groups, realigner.copy_operand)
    return copies, conv._replace(filters=filters.length)


BY_WANTED = {"y": forward, "x": backward_data, "w": backward_weight}
