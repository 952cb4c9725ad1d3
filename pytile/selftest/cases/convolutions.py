"""Convolutions, as matrix products and by the direct kernels."""

from collections.abc import Iterator

import numpy as np

import pytile as pt
from pytile import ops
from pytile.core.dtypes import BF16, F16, F32, DType
from pytile.selftest.case import Call, Case, Inputs


def channels_last(inputs: Inputs, dtype: DType, n: int, channels: int, *space: int) -> np.ndarray:
    return np.moveaxis(inputs.normal(dtype, n, *space, channels), -1, 1)


def _convolution(way: str, dtype: DType, stride: int, is_depthwise: bool, inputs: Inputs) -> Call:
    n, channels, filters, height, width = inputs.size((2, 24, 40, 13, 11), (64, 256, 256, 28, 28))
    groups = 1
    if is_depthwise:
        groups = filters = channels
    x = channels_last(inputs, dtype, n, channels, height, width)
    w = channels_last(inputs, dtype, filters, channels // groups, 3, 3)
    dy = channels_last(inputs, dtype, n, filters, -(-height // stride), -(-width // stride))
    if way == "forward":
        return Call.of(ops.ConvForward(stride=stride, padding=1, groups=groups), x, w)
    if way == "backward-data":
        return Call.of(ops.ConvBackwardData(stride=stride, padding=1, groups=groups), dy, w, input_shape=x.shape)
    return Call.of(ops.ConvBackwardWeight(stride=stride, padding=1, groups=groups), x, dy, weight_shape=w.shape)


def _channels_first(inputs: Inputs) -> Call:
    x, w = inputs.normal(F32, 2, 3, 19, 21), inputs.normal(F32, 10, 3, 5, 5)
    return Call.of(ops.ConvForward(padding=2, dilation=2), x, w)


def cases(target: pt.Target) -> Iterator[Case]:
    for way in ("forward", "backward-data", "backward-weight"):
        yield Case.of(f"conv/{way}/float16", _convolution, way, F16, 1, False).timed(f"conv_{way.replace('-', '_')}")
        yield Case.of(f"conv/{way}/bfloat16-strided", _convolution, way, BF16, 2, False)
        yield Case.of(f"conv/{way}/depthwise", _convolution, way, F16, 1, True)
    yield Case.of("conv/forward/float32-channels-first", _channels_first)
