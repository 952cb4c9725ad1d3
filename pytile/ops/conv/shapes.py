"""A convolution's sizes, checked. Inside the package, arrays are indexed [N, C, *space] and weights [K, C, *filter]."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

import pytile as pt
from pytile.fields import is_int
from pytile.lang import TensorView

AXES = {"NCW": 1, "NCHW": 2, "NCDHW": 3, "NWC": 1, "NHWC": 2, "NDHWC": 3}
FLOAT_TYPES = (np.float32, np.float16, pt.bfloat16)  # all that a kernel other than the GEMM's takes
Sizes = int | tuple[int, ...]  # one for all spatial axes, or one for each
Pad = str | int | tuple[int, ...]  # of one axis
Padding = str | int | tuple[Pad, ...]
T = TypeVar("T")


# ---- One axis. torch.compile traces these, with symbolic sizes. ----


def filter_reach(taps: int, dilation: int) -> int:
    """The input elements from a filter's first tap to its last."""
    return dilation * (taps - 1) + 1


def output_length(size: int, taps: int, stride: int, dilation: int, left: int, right: int) -> int:
    """Below 1 if the filter reaches past the padded input."""
    return (left + size + right - filter_reach(taps, dilation)) // stride + 1


def pads_of(pad: Pad, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    """The left and the right pad. As in PyTorch, an odd one of "same" goes on the right."""
    if isinstance(pad, tuple):
        return pad[0], pad[1]
    if not isinstance(pad, str):
        return pad, pad
    if pad == "valid":
        return 0, 0
    if stride != 1:
        raise pt.SpecError(f"padding='same' needs a stride of 1, not {stride}; give the pads as numbers.")
    total = filter_reach(taps, dilation) - 1
    return total // 2, total - total // 2


def output_channels(channels: int, filters: int) -> int:
    """As in PyTorch, an input with no channels gives an output with none, however many filters there are."""
    return 0 if channels == 0 else filters


class Axis(NamedTuple):
    """Output `o` meets input `o * stride + tap * dilation - left`."""

    size: int
    taps: int
    stride: int
    dilation: int
    left: int
    right: int

    @property
    def outputs(self) -> int:
        return output_length(*self)


# ---- All axes ----


class Convolution(NamedTuple):
    """All that a kernel is specialised on."""

    groups: int
    channels: int  # in a group
    filters: int  # in a group
    space: tuple[Axis, ...]
    order: tuple[int, ...]  # which of the caller's axes are N, C and each spatial one

    def output_shape(self, batch: int, channels: int) -> tuple[int, ...]:
        """In the caller's order."""
        lengths = [batch, channels, *(axis.outputs for axis in self.space)]
        return tuple(lengths[self.order.index(at)] for at in range(len(lengths)))


def in_own_order(view: TensorView, conv: Convolution) -> TensorView:
    """As [N, C, *space], or [K, C, *filter]."""
    return view.merge(*([axis] for axis in conv.order))


def in_callers_order(view: TensorView, conv: Convolution) -> TensorView:
    return view.merge(*([conv.order.index(axis)] for axis in range(len(conv.order))))


class ConvFields(Protocol):
    @property
    def stride(self) -> Sizes: ...
    @property
    def padding(self) -> Padding: ...
    @property
    def dilation(self) -> Sizes: ...
    @property
    def groups(self) -> int: ...
    @property
    def axes(self) -> str | None: ...


def is_sizes(value: object, least: int = 1) -> bool:
    return all(is_int(n) and n >= least for n in (value if isinstance(value, tuple) else [value]))


def is_padding(value: object) -> bool:
    if isinstance(value, tuple):
        return all(is_sizes(pad, 0) and (is_int(pad) or len(pad) == 2) for pad in value)
    return value in ("same", "valid") if isinstance(value, str) else is_sizes(value, 0)


def for_each_axis(name: str, value: T | tuple[T, ...], rank: int) -> tuple[T, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        reason = f"{name}={value}, but there are {rank} spatial axes; give one value, or one for each."
        if name == "padding" and rank == 1 and len(value) == 2:
            reason += f" For a left and a right pad, write {name}=[{value}]."
        raise pt.SpecError(reason)
    return value


def convolution(spec: ConvFields, names: Sequence[str], x_shape: Sequence[int], w_shape: Sequence[int]) -> Convolution:
    """`names` are what the caller knows the input's and the weight's shapes by."""

    def refusal(reason: str) -> pt.SpecError:
        return pt.SpecError(f"{names[0]} is {tuple(x_shape)} and {names[1]} is {tuple(w_shape)}, {reason}")

    # 1. The axes.
    rank = len(x_shape) - 2
    if len(x_shape) != len(w_shape) or not 1 <= rank <= 3 or (spec.axes and rank != AXES[spec.axes]):
        wanted = f"{AXES[spec.axes] + 2} axes, for axes={spec.axes!r}" if spec.axes else "3, 4 or 5 axes alike"
        raise refusal(f"but both must have {wanted}.")
    is_channels_last = spec.axes is not None and spec.axes.endswith("C")
    order = (0, rank + 1, *range(1, rank + 1)) if is_channels_last else tuple(range(rank + 2))
    _, channels, *sizes = (x_shape[at] for at in order)
    filters, per_group, *taps = (w_shape[at] for at in order)
    if 0 in (*sizes, filters, *taps):
        raise refusal("but, as in PyTorch, only the batch and the input's channels may be empty.")

    # 2. The channels.
    groups = spec.groups
    if channels % groups or filters % groups:
        raise refusal(f"and groups={groups} must divide both the {channels} channels and the {filters} filters.")
    if per_group * groups != channels:
        advice = "" if spec.axes else f" If the channels come last, pass axes='N{'DHW'[-rank:]}C'."
        raise refusal(f"so a filter has {per_group} channels where a group has {channels // groups}.{advice}")

    # 3. The space.
    strides = for_each_axis("stride", spec.stride, rank)
    dilations = for_each_axis("dilation", spec.dilation, rank)
    pads: tuple[Pad, ...] = for_each_axis("padding", spec.padding, rank)
    space = []
    for size, count, stride, dilation, pad in zip(sizes, taps, strides, dilations, pads):
        left, right = pads_of(pad, count, stride, dilation)
        space.append(Axis(size, count, stride, dilation, left, right))
        if space[-1].outputs < 1:
            reach = filter_reach(count, dilation)
            raise refusal(f"so a filter reaches over {reach} of {left + size + right} padded elements; pad more.")
    return Convolution(groups, per_group, filters // groups, tuple(space), order)
