"""Norms, softmax and cross-entropy."""

from collections.abc import Iterator

import numpy as np

import pytile as pt
from pytile import ops
from pytile.core.dtypes import BF16, F16, F32, I8, DType
from pytile.selftest.case import Call, Case, Inputs, unrounded_int8

_LARGE = (16384, 4096)


def _rows(inputs: Inputs, dtype: DType, length: int) -> np.ndarray:
    return inputs.normal(dtype, *inputs.size((19, length), _LARGE))


def _norm(spec: ops.RmsNorm | ops.LayerNorm, dtype: DType, length: int, inputs: Inputs) -> Call:
    x = _rows(inputs, dtype, length)
    return Call.of(spec, x, inputs.normal(dtype, x.shape[1]))


def _norm_backward(spec: ops.RmsNorm | ops.LayerNorm, dtype: DType, inputs: Inputs) -> Call:
    x, d_out = _rows(inputs, dtype, 1000), _rows(inputs, dtype, 1000)
    return Call.of(spec.backward(), x, inputs.normal(dtype, x.shape[1]), d_out)


def _quantizing_norm(inputs: Inputs) -> Call:
    x, residual = _rows(inputs, F16, 520), _rows(inputs, F16, 520)
    call = Call.of(ops.RmsNorm(out_dtype=I8), x, residual=residual, scales=np.empty((len(x), 1), F32))
    return call.giving(lambda: unrounded_int8(np.asarray(ops.RmsNorm().reference(x, residual=residual))))


def _softmax(dtype: DType, length: int, inputs: Inputs) -> Call:
    return Call.of(ops.Softmax(), _rows(inputs, dtype, length))


def _long_softmax(inputs: Inputs) -> Call:
    return Call.of(ops.Softmax(log=True), inputs.normal(F32, 2, 150_001))


def _softmax_backward(inputs: Inputs) -> Call:
    y = ops.Softmax()(_rows(inputs, BF16, 1000), mode="gpu")
    return Call.of(ops.Softmax().backward(), y, _rows(inputs, BF16, 1000))


def _loss(is_backward: bool, inputs: Inputs) -> Call:
    rows, classes = inputs.size((7, 5003), (2048, 32768))
    logits, targets = inputs.normal(BF16, rows, classes), inputs.random.integers(0, classes, rows)
    targets[1] = -100  # ignored
    if is_backward:
        return Call.of(ops.CrossEntropy().backward(), logits, targets, inputs.normal(F32, rows))
    return Call.of(ops.CrossEntropy(), logits, targets)


def cases(target: pt.Target) -> Iterator[Case]:
    for name, spec in {"rms": ops.RmsNorm(), "layer": ops.LayerNorm()}.items():
        yield Case.of(f"{name}-norm/forward/bfloat16", _norm, spec, BF16, 1000).timed(f"{name}_norm")
        yield Case.of(f"{name}-norm/forward/float32", _norm, spec, F32, 77)
        yield Case.of(f"{name}-norm/backward/float16", _norm_backward, spec, F16).timed(f"{name}_norm_backward")
    yield Case.of("rms-norm/forward/int8-result", _quantizing_norm)
    yield Case.of("softmax/forward/float16", _softmax, F16, 1000).timed("softmax")
    yield Case.of("softmax/forward/long-rows", _long_softmax)
    yield Case.of("softmax/backward/bfloat16", _softmax_backward).timed("softmax_backward")
    yield Case.of("cross-entropy/forward", _loss, False).timed("cross_entropy")
    yield Case.of("cross-entropy/backward", _loss, True).timed("cross_entropy_backward")
