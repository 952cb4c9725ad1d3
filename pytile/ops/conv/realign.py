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
_BYTES_FOR_A_BOX = 25  # that can be copied in the time that TMA takes to bring one pixel's box
_WIDEST_TILE = 256
Copy = Callable[[TensorView, Sequence[Index]], TensorView]
Views = dict[str, TensorView]  # "x", "w" and "y"


def _transformed(view: TensorView, axis: int, transform: lang.Transform) -> TensorView:
    """The new axes take the place of the old."""
    rank, added = len(view.shape), len(transform.upper_lengths) - 1
    transforms = [transform if at == axis else lang.make_pass_through_transform(view.shape[at]) for at in range(rank)]
    upper = [[at] for at in range(axis)] + [[*range(axis, axis + added + 1)]]
    upper += [[at + added] for at in range(axis + 1, rank)]
    return view.transform(transforms, [[at] for at in range(rank)], upper)


def _reordered(view: TensorView, order: Sequence[int]) -> TensorView:
    return view.merge(*([axis] for axis in order))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _has_adjacent_channels(view: TensorView) -> bool:
    return lang.contiguous_axis(view.merge([], [0, *range(2, len(view.shape))], [1])) == 1


def _is_readable(view: TensorView) -> bool:
    axes = lang.strided_axes(view)
    return axes is not None and len(axes[1]) == 1 and _has_adjacent_channels(view) and pt.Realigner.is_aligned(view)


def _is_a_matrix(conv: Convolution) -> bool:
    """Whether each element of x meets one tap at most, and no tap leaves x."""
    return all(axis.left == axis.right == 0 and axis.taps <= axis.stride for axis in conv.space)


def _pitch(channels: int, itemsize: int, uses_tma: bool) -> int:
    """Of a group's channels in a copy. TMA takes as long for part of a line as for all of it, and longer for zeros."""
    power_of_two = 1 << (channels * itemsize - 1).bit_length()
    if uses_tma:
        return _rounded_up(channels, max(_LEAST_BOX_BYTES, min(_LINE_BYTES, power_of_two)) // itemsize)
    return _rounded_up(channels, min(_VECTOR_BYTES, power_of_two) // itemsize)


def _copied_with_axis_last(view: TensorView, axis: int, groups: int, length: int, pitch: int, copy: Copy) -> TensorView:
    """A copy in which the `axis` lies last. Each of its groups is seen as `length` long, and starts at a `pitch`."""
    others = [at for at in range(len(view.shape)) if at != axis]
    lengths = [view.shape[at] for at in others]
    view = _reordered(view, [*others, axis])
    if groups == 1:
        space = copy(view, [*lengths, pitch])
    else:
        by_groups = lang.make_unmerge_transform((groups, view.shape[-1] // groups))
        space = copy(_transformed(view, len(others), by_groups), [*lengths, groups, pitch])
    strides = [groups * pitch * math.prod(lengths[at + 1 :]) for at in range(len(lengths))]
    lengths.insert(axis, groups * length)
    strides.insert(axis, 1)
    return space.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides))


class _Channels:
    """How copies hold the channels that a tap runs over, which are part of `gemm_axis`: `length` for each group."""

    def __init__(self, image: TensorView, groups: int, gemm_axis: str, realigner: pt.Realigner) -> None:
        count, itemsize = int(image.shape[1]) // groups, image.dtype.itemsize
        pitch = _pitch(count, itemsize, realigner.uses_tma)
        if realigner.uses_tma:  # it reads zeros past the last channel of all
            is_whole = groups == 1 or count * itemsize % _LEAST_BOX_BYTES == 0
        else:
            is_whole = count * itemsize % _VECTOR_BYTES == 0
        is_kept = (is_whole and _is_readable(image)) or gemm_axis not in realigner.may_lengthen
        self.length = count if is_kept else pitch
        self.is_lengthened = self.length != count
        self._pitch = pitch if groups == 1 else self.length
        self._realigner = realigner

    def copied(self, view: TensorView, axis: int, groups: int) -> TensorView:
        """They are the view's `axis`, in so many groups."""
        return _copied_with_axis_last(view, axis, groups, self.length, self._pitch, self._realigner.copy_operand)

    def of_operand(self, view: TensorView, groups: int) -> TensorView:
        """The view itself, if it will do."""
        return view if _is_readable(view) and not self.is_lengthened else self.copied(view, 1, groups)

    def of_weight_gradient(self, dw: TensorView) -> TensorView:
        if self.is_lengthened or (self._realigner.is_overwritten(dw) and not _has_adjacent_channels(dw)):
            return _copied_with_axis_last(dw, 1, 1, self.length, self._pitch, self._realigner.copy_result)
        return dw


# ---- Few channels ----


def _gains_by_rows_of_taps(x: TensorView, conv: Convolution) -> bool:
    """Whether TMA saves more boxes than the longer copy costs. Both are counted in bytes, for one output pixel."""
    *outer, last = conv.space
    itemsize, pixels = x.dtype.itemsize, math.prod(axis.stride for axis in outer)
    box_bytes = _BYTES_FOR_A_BOX * math.prod(axis.taps for axis in outer) * lang.ceil_div(conv.filters, _WIDEST_TILE)
    tap, row = (_pitch(count, itemsize, True) * itemsize for count in (conv.channels, last.taps * conv.channels))
    by_taps = box_bytes * last.taps * lang.ceil_div(tap, _LINE_BYTES)
    if not _is_readable(x):
        by_taps += pixels * last.stride * tap
    by_rows = box_bytes * lang.ceil_div(row, _LINE_BYTES) + pixels * row
    return conv.groups == 1 and tap < _LINE_BYTES and bool(by_rows < by_taps)


def _by_rows_of_taps(x: TensorView, w: TensorView, conv: Convolution) -> tuple[TensorView, TensorView, Convolution]:
    """The taps of the last axis join the channels, and each output along it gets a pixel. The GEMM stays the same."""
    *outer, axis = conv.space
    *outer_axes, last = range(2, len(x.shape))
    padded = _transformed(x, last, lang.make_pad_transform(axis.size, axis.left, axis.right))
    sweep = lang.make_embed_transform((axis.outputs, axis.taps), (axis.stride, axis.dilation))
    x = _transformed(padded, last, sweep).merge([0], [last + 1, 1], *([at] for at in outer_axes), [last])
    w = w.merge([0], [last, 1], *([at] for at in outer_axes), [])
    return x, w, conv._replace(channels=axis.taps * conv.channels, space=(*outer, Axis(axis.outputs, 1, 1, 1, 0, 0)))


# ---- The three directions ----


def forward(views: Mapping[str, TensorView], conv: Convolution, realigner: pt.Realigner) -> tuple[Views, Convolution]:
    x, w = views["x"], views["w"]
    if _is_a_matrix(conv):
        return {}, conv
    if realigner.uses_tma and "k" in realigner.may_lengthen and _gains_by_rows_of_taps(x, conv):
        x, w, conv = _by_rows_of_taps(x, w, conv)
    channels = _Channels(x, conv.groups, "k", realigner)
    copies = {"x": channels.of_operand(x, conv.groups), "w": channels.of_operand(w, 1)}
    return copies, conv._replace(channels=channels.length)


def backward_weight(
    views: Mapping[str, TensorView], conv: Convolution, realigner: pt.Realigner
) -> tuple[Views, Convolution]:
    x, dw = views["x"], views["w"]
    if _is_a_matrix(conv) or (realigner.uses_tma and x.dtype.itemsize == 1):  # wgmma would want the pixels adjacent
        return {}, conv
    if realigner.uses_tma and "n" in realigner.may_lengthen and _gains_by_rows_of_taps(x, conv):
        x, dw, conv = _by_rows_of_taps(x, dw, conv)
    channels = _Channels(x, conv.groups, "n", realigner)
    copies = {"x": channels.of_operand(x, conv.groups), "w": channels.of_weight_gradient(dw)}
    return copies, conv._replace(channels=channels.length)


def backward_data(
    views: Mapping[str, TensorView], conv: Convolution, realigner: pt.Realigner
) -> tuple[Views, Convolution]:
    dx, w, dy = views["x"], views["w"], views["y"]
    copies = {}

    # 1. A phase of a stride would store to every so-manyth pixel of a row.
    fills_sectors = conv.channels * dx.dtype.itemsize >= _LEAST_BOX_BYTES
    is_scattered = conv.space[-1].stride > 1 and not _has_adjacent_channels(dx)
    if is_scattered and fills_sectors and realigner.is_overwritten(dx):
        count = int(dx.shape[1])
        pitch = _rounded_up(count, _LEAST_BOX_BYTES // dx.dtype.itemsize)
        copies["x"] = _copied_with_axis_last(dx, 1, 1, count, pitch, realigner.copy_result)
    if all((axis.taps, axis.stride, axis.left, axis.right) == (1, 1, 0, 0) for axis in conv.space):
        return copies, conv

    # 2. The sum runs over the filters. The weights may have their channels adjacent instead, but not for any wgmma.
    filters = _Channels(dy, conv.groups, "k", realigner)
    copies["y"] = filters.of_operand(dy, conv.groups)
    may_be_turned = w.dtype.itemsize == 2 or not realigner.uses_tma
    if filters.is_lengthened or not (may_be_turned and _is_readable(w)):
        copies["w"] = filters.copied(w, 0, conv.groups)
    return copies, conv._replace(filters=filters.length)


BY_WANTED = {"y": forward, "x": backward_data, "w": backward_weight}
