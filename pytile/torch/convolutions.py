"""`conv1d`, `conv2d` and `conv3d`: their arguments, checked. torch.compile traces these functions too."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.ops.conv.shapes import pads_of
from pytile.torch.convolve import Convolution, convolution_of, convolution_op, is_eager_convolution
from pytile.torch.operands import FAILURES, LAYER_NAMES, cast_operands, check_operands
from pytile.torch.tensors import is_autocasting

Sizes = int | Sequence[int]  # one for all spatial axes, or one for each
_Options = tuple[Sizes, Sizes | str, Sizes, int]  # the stride, padding, dilation and groups
_convolutions: dict[tuple[object, ...], Convolution] = {}  # by all that the checks look at


def _each(name: str, value: object, rank: int, least: int) -> list[int]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    sizes = [int(size) for size in values if isinstance(size, (int, np.integer)) and size >= least]
    if len(values) not in (1, rank) or len(sizes) != len(values):
        raise SpecError(f"{name}={value!r}, but it must be an int of {least} or more, or {rank} of them.")
    return sizes if len(sizes) == rank else sizes * rank


def _geometry(taps: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int) -> list[int]:
    rank = len(taps)
    strides, dilations = _each("stride", stride, rank, 1), _each("dilation", dilation, rank, 1)
    pads: Sequence[int | str]
    if isinstance(padding, str) and padding in ("same", "valid"):
        pads = [padding] * rank
    else:
        pads = _each("padding", padding, rank, 0)
    if not isinstance(groups, (int, np.integer, torch.SymInt)) or groups < 1:
        raise SpecError(f"groups={groups!r}, but it must be an int of 1 or more.")
    geometry = [int(groups)]
    for axis in range(rank):
        left, right = pads_of(pads[axis], taps[axis], strides[axis], dilations[axis])
        geometry += [strides[axis], dilations[axis], left, right]
    return geometry


def _checked_geometry(rank: int, x: Tensor, w: Tensor, bias: Tensor | None, options: _Options) -> list[int]:
    if x.dim() - rank not in (1, 2) or w.dim() != rank + 2 or (bias is not None and bias.shape != w.shape[:1]):
        raise SpecError(
            f"input has the shape {x.shape} and weight {w.shape}, but conv{rank}d takes {rank + 2} axes (the input may "
            "lack its batch), and a bias for each filter."
        )
    if any([length == 0 for length in (*x.shape[2:], *w.shape[2:])]):
        raise SpecError(f"input has the shape {x.shape} and weight {w.shape}, but no spatial axis may be empty.")
    geometry = _geometry(w.shape[2:], *options)
    groups = geometry[0]
    if w.shape[0] == 0 or w.shape[0] % groups != 0:
        raise SpecError(f"weight has the shape {w.shape}; its filters must be a positive multiple of groups={groups}.")
    if x.shape[1] != w.shape[1] * groups:
        raise SpecError(
            f"input has {x.shape[1]} channels, but a weight of the shape {w.shape} with groups={groups} takes "
            f"{w.shape[1] * groups}. If the channels come last, pass input.movedim(-1, {-rank - 1})."
        )
    return geometry


def _suggests_channels_last(tensor: Tensor) -> bool:
    """Whether each axis steps over the whole of the one before, in the order of channels, width, height and batch.

    Unlike `is_contiguous`, this heeds the strides of axes of length 1, and allows gaps.
    """
    if tensor.stride(1) == 0:
        return False
    inner = 1
    for axis in [*range(tensor.dim() - 1, 1, -1), 0]:
        reach = tensor.stride(inner) * tensor.shape[inner]
        is_one_element = axis == 0 and reach == tensor.stride(1)  # such an image leaves the order open
        if tensor.stride(axis) < reach or is_one_element:
            return False
        inner = axis
    return True


def _pytorch_gives_channels_last(x: Tensor, w: Tensor) -> bool:
    """It does if either operand suggests so. In 1-D, it makes the input contiguous and gives both a height of 1."""
    operands = [x, w]
    if x.dim() == 3:
        operands = [x.unsqueeze(2), w.unsqueeze(2)] if x.is_contiguous() else [w.unsqueeze(2)]
    return any([_suggests_channels_last(operand) for operand in operands])


def convolve(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, options: _Options, is_module: bool, precision: str = "exact"
) -> Tensor:
    """A module's result has the strides of PyTorch's. A function's is channels-last whenever an operand is."""
    is_eager = is_eager_convolution(x, w, bias)
    if not is_eager or is_autocasting():
        x, w, bias = cast_operands(LAYER_NAMES, (x, w, bias))
    try:
        if x.dim() == rank + 1 and w.dim() == rank + 2:
            return convolve(rank, x[None], w, bias, options, is_module, precision)[0]
        if not is_eager:
            geometry = _checked_geometry(rank, x, w, bias, options)
            is_channels_last = _pytorch_gives_channels_last(x, w) if is_module else None
            return convolution_op(x, w, bias, geometry, is_channels_last, precision)
        strides = (x.stride(), w.stride()) if is_module else None
        # The text takes lists, and tells a stride of (2, 2) from one of (2.0, 2.0), which is refused.
        key = (rank, x.shape, w.shape, None if bias is None else bias.shape, repr(options), strides, precision)
        convolution = _convolutions.get(key)
        if convolution is None:
            geometry = _checked_geometry(rank, x, w, bias, options)
            is_channels_last = _pytorch_gives_channels_last(x, w) if is_module else None
            convolution = convolution_of(x.shape, w.shape, tuple(geometry), is_channels_last, precision)
            remember(_convolutions, key, convolution)
        return convolution.call("y", x, w, bias, None)
    except FAILURES:
        check_operands(LAYER_NAMES, (x, w, bias))
        raise


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return convolve(1, input, weight, bias, (stride, padding, dilation, groups), is_module=False)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return convolve(2, input, weight, bias, (stride, padding, dilation, groups), is_module=False)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    return convolve(3, input, weight, bias, (stride, padding, dilation, groups), is_module=False)
