"""What a pooling means, which it shares with its gradient. Inside the package, arrays are indexed [N, C, *space]."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import attrs

import pytile as pt
from pytile import fields, lang
from pytile.ops.conv.shapes import (
    AXES,
    Axis,
    Pad,
    Padding,
    Sizes,
    filter_reach,
    for_each_axis,
    is_padding,
    is_sizes,
    pads_of,
)
from pytile.ops.reductions.matrix import valid_tiling

_is_sizes = fields.rule(is_sizes, "a positive int, or one for each spatial axis")


class Geometry(NamedTuple):
    """All that a kernel is specialised on."""

    channels: int
    space: tuple[Axis, ...]
    order: tuple[int, ...]  # which of the caller's axes are N, C and each spatial one
    is_channels_last: bool  # in memory

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.space)

    @property
    def sizes(self) -> list[int]:
        return [axis.size for axis in self.space]

    @property
    def outputs(self) -> list[int]:
        return [axis.outputs for axis in self.space]

    @property
    def is_one_window(self) -> bool:
        """Whether the window is the whole image."""
        return all(
            axis.taps == axis.size and (axis.dilation, axis.left, axis.right) == (1, 0, 0) for axis in self.space
        )

    @property
    def memory_order(self) -> list[int]:
        """The slowest axis first."""
        spatial = range(2, 2 + len(self.space))
        return [0, *spatial, 1] if self.is_channels_last else [0, 1, *spatial]

    def new_array(self, batch: int, space: Sequence[int], dtype: lang.DType) -> pt.TensorSpec:
        """In the caller's order."""
        lengths, strides, stride = [batch, self.channels, *space], {}, 1
        for axis in reversed(self.memory_order):
            strides[axis] = stride
            stride = stride * (lengths[axis] if axis and lengths[axis] else 1)
        own = [self.order.index(at) for at in range(len(lengths))]
        return pt.TensorSpec([lengths[axis] for axis in own], dtype, [strides[axis] for axis in own])

    def view(self, layout: pt.ArrayLayout, space: Sequence[int], is_output: bool = False) -> pt.View:
        """The batch's stride is kept for a single image too, so that every batch gets the same kernel."""
        axes: list[str | int] = ["batch", self.channels or 1, *space]
        strides = [layout.strides[self.order[0]], *(layout.used_strides[at] for at in self.order[1:])]
        return pt.View(layout, axes, strides, "output" if is_output else "input", is_static=True)

    def binding(self, batch: int, views: Mapping[str, pt.View], results: Mapping[str, pt.ArrayLayout]) -> pt.Binding:
        """The kernels see images with no channels as no images."""
        constants = self._replace(channels=self.channels or 1)
        return pt.Binding({"batch": batch if self.channels else 0}, views, results, constants=constants)


def geometry_of(symbols: pt.Symbols) -> Geometry:
    return cast(Geometry, symbols.constants)


def _has_empty_window(axis: Axis) -> bool:
    """Only those that start in the left pad can be, and the last."""
    starts = [*range(-axis.left, 0, axis.stride)[: axis.outputs], (axis.outputs - 1) * axis.stride - axis.left]
    firsts = [start % axis.dilation if start < 0 else start for start in starts]
    reach = filter_reach(axis.taps, axis.dilation)
    return any(first >= min(axis.size, start + reach) for start, first in zip(starts, firsts))


@attrs.frozen(repr=False)
class PoolFields(pt.Operator):
    op: str = attrs.field(validator=fields.one_of("max", "mean", "avg"))
    window: Sizes = attrs.field(converter=fields.plain, validator=_is_sizes)
    stride: Sizes | None = attrs.field(default=None, kw_only=True, converter=fields.plain, validator=_is_sizes)
    padding: Padding = attrs.field(
        default=0,
        kw_only=True,
        converter=fields.plain,
        validator=fields.rule(is_padding, "an int, an int or a (left, right) for each axis, 'same' or 'valid'"),
    )
    dilation: Sizes = attrs.field(default=1, kw_only=True, converter=fields.plain, validator=_is_sizes)
    axes: str | None = attrs.field(default=None, kw_only=True, validator=fields.one_of(*AXES))
    tiling: tuple[int, ...] | None = attrs.field(
        default=None, kw_only=True, converter=fields.plain, validator=valid_tiling
    )

    tuned_fields = ("tiling",)

    def find_geometry(self, name: str, shape: Sequence[int], like: pt.ArrayLayout) -> Geometry:
        """For an input of this shape, which the caller knows by `name`. Results lie in memory as `like` does."""
        # 1. The axes.
        rank = len(shape) - 2
        if not 1 <= rank <= 3 or (self.axes and rank != AXES[self.axes]):
            wanted = f"{AXES[self.axes] + 2} axes, for axes={self.axes!r}" if self.axes else "3, 4 or 5 axes"
            raise pt.SpecError(f"{name} is {tuple(shape)}, but it must have {wanted}: a batch, channels and space.")
        is_indexed_last = self.axes is not None and self.axes.endswith("C")
        order = (0, rank + 1, *range(1, rank + 1)) if is_indexed_last else tuple(range(rank + 2))
        channels, *sizes = (pt.Arguments.specialize(shape[at]) for at in order[1:])

        # 2. The windows.
        windows = for_each_axis("window", self.window, rank)
        strides = for_each_axis("stride", self.window if self.stride is None else self.stride, rank)
        dilations = for_each_axis("dilation", self.dilation, rank)
        pads: tuple[Pad, ...] = for_each_axis("padding", self.padding, rank)
        space = []
        for size, taps, stride, dilation, pad in zip(sizes, windows, strides, dilations, pads):
            axis = Axis(size, taps, stride, dilation, *pads_of(pad, taps, stride, dilation))
            if size == 0 or axis.outputs < 1:
                raise pt.SpecError(
                    f"{name} is {tuple(shape)}, so a window reaches over {filter_reach(taps, dilation)} elements of an "
                    f"axis of {size}, with pads of {axis.left} and {axis.right}; use a smaller window."
                )
            if self.op == "max" and _has_empty_window(axis):
                raise pt.SpecError(
                    f"with padding={self.padding!r}, a window on {name}, which is {tuple(shape)}, holds only padding "
                    "and has no maximum; pad less."
                )
            space.append(axis)

        # 3. The order in memory. An image of one position does not tell it, unless the input is one too.
        is_last = False
        if len(like.shape) == len(shape) and (channel_step := like.used_strides[order[1]]) is not None:
            steps = [step for at in order[2:] if (step := like.used_strides[at]) is not None]
            is_last = all(abs(channel_step) < abs(step) for step in steps) if steps else math.prod(sizes) == 1
        return Geometry(channels, tuple(space), order, is_last)

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        return {"batch": pt.Bucket(symbols.sizes["batch"]), "compute_units": pt.Bucket(symbols.compute_units, None)}

    def name_plan(self, symbols: pt.Symbols) -> str:
        window = "x".join(str(axis.taps) for axis in geometry_of(symbols).space)
        tiling = "" if self.tiling is None else "_tiling_" + "x".join(map(str, self.tiling))
        return f"{self.kernel_name}_{self.op}_{window}{tiling}_{self.target}"
