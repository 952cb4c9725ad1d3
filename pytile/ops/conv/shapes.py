"""A convolution's sizes, checked. Inside the package, arrays are indexed [N, C, *space] and weights [K, C, *filter]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pytile.core.checks import is_int
from pytile.core.errors import SpecError

AXES = {"NCW": 1, "NCHW": 2, "NCDHW": 3, "NWC": 1, "NHWC": 2, "NDHWC": 3}


class Axis(NamedTuple):
    """Output `o` meets input `o * stride + tap * dilation - left`."""

    size: int
    taps: int
    stride: int
    dilation: int
    left: int
    right: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def outputs(self) -> int:
        return (self.left + self.size + self.right - self.reach) // self.stride + 1


class Convolution(NamedTuple):
    """All that a kernel is specialised on."""

    groups: int
    channels: int  # in a group
    filters: int  # in a group
    space: tuple[Axis, ...]
    order: tuple[int, ...]  # which of the caller's axes are N, C and each spatial one

    @property
    def output_channels(self) -> int:
        """As in PyTorch, an input with no channels gives an output with none, however many filters there are."""
        return self.groups * self.filters if self.channels else 0

    def as_given(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """From [N, C, *space] to the caller's order."""
        return tuple(values[self.order.index(at)] for at in range(len(values)))


def is_sizes(value: Any, least: int = 1) -> bool:
    return all(is_int(n) and n >= least for n in (value if isinstance(value, tuple) else [value]))


def is_padding(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(is_sizes(pad, 0) and (is_int(pad) or len(pad) == 2) for pad in value)
    return value in ("same", "valid") if isinstance(value, str) else is_sizes(value, 0)


def _for_each_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        pair = f" For a left and a right pad, write {name}=[{value}]." * (
            name == "padding" and len(value) == 2 * rank == 2
        )
        raise SpecError(f"{name}={value}, but there are {rank} spatial axes; give one value, or one for each.{pair}")
    return value


def convolution(spec: Any, names: Sequence[str], x_shape: Sequence[int], w_shape: Sequence[int]) -> Convolution:
    """`names` are what the caller knows the input's and the weight's shapes by."""
    shapes, rank = f"{names[0]} is {tuple(x_shape)} and {names[1]} is {tuple(w_shape)}", len(x_shape) - 2
    if len(x_shape) != len(w_shape) or rank != AXES.get(spec.axes, rank) or not 1 <= rank <= 3:
        wanted = f"{AXES[spec.axes] + 2} axes, for axes={spec.axes!r}" if spec.axes else "3, 4 or 5 axes alike"
        raise SpecError(f"{shapes}, but both must have {wanted}.")
    order = (0, rank + 1, *range(1, rank + 1)) if spec.axes and spec.axes[-1] == "C" else tuple(range(rank + 2))
    (_, channels, *sizes), (filters, per_group, *taps) = ([shape[at] for at in order] for shape in (x_shape, w_shape))
    if 0 in (*sizes, filters, *taps):
        raise SpecError(f"{shapes}, but, as in PyTorch, only the batch and the input's channels may be empty.")
    if channels % spec.groups or filters % spec.groups:
        raise SpecError(
            f"{shapes}, and groups={spec.groups} must divide both the {channels} channels and the {filters} filters."
        )
    if per_group * spec.groups != channels:
        advice = "" if spec.axes else f" If the channels come last, pass axes='N{'DHW'[-rank:]}C'."
        raise SpecError(
            f"{shapes}, so a filter has {per_group} channels where a group has {channels // spec.groups}.{advice}"
        )
    fields = [_for_each_axis(name, getattr(spec, name), rank) for name in ("stride", "dilation", "padding")]
    space = []
    for size, count, stride, dilation, pad in zip(sizes, taps, *fields):
        if pad == "same" and stride != 1:
            raise SpecError(f"padding='same' needs a stride of 1, not {spec.stride}; give the pads as numbers.")
        total = dilation * (count - 1) * (pad == "same")
        left, right = (total // 2, total - total // 2) if isinstance(pad, str) else (pad, pad) if is_int(pad) else pad
        space.append(Axis(size, count, stride, dilation, left, right))
        if space[-1].outputs < 1:
            raise SpecError(
                f"{shapes}, so a filter reaches over {space[-1].reach} of {left + size + right} padded elements; pad "
                "more."
            )
    return Convolution(spec.groups, per_group, filters // spec.groups, tuple(space), order)
