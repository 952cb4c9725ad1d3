"""Reductions, top-k, pooling, elementwise functions and permutations."""

from collections.abc import Iterator

import numpy as np

import pytile as pt
from pytile import lang, ops
from pytile.core.dtypes import BF16, F16, F32, I8, DType
from pytile.selftest.case import Call, Case, Inputs
from pytile.selftest.cases.convolutions import channels_last

_MATRIX = ((150, 1000), (16384, 4096))  # to check, and to time


def _reduce(op: str, axis: int | None, dtype: DType, inputs: Inputs) -> Call:
    return Call.of(ops.Reduce(op, axis), inputs.operand(dtype, *inputs.size(*_MATRIX)))


def _reduce_backward(inputs: Inputs) -> Call:
    x = inputs.normal(F16, *inputs.size(*_MATRIX))
    return Call.of(ops.Reduce("max", -1).backward(), x, inputs.normal(F16, len(x)))


def _top(k: int, dtype: DType, length: int, inputs: Inputs) -> Call:
    return Call.of(ops.TopK(k), inputs.normal(dtype, *inputs.size((3, length), (1024, 32768)))).exactly()


def _top_backward(inputs: Inputs) -> Call:
    rows, length = inputs.size((5, 1000), (1024, 32768))
    indices = np.stack([inputs.random.choice(length, 8, replace=False) for _ in range(rows)]).astype(np.int32)
    return Call.of(ops.TopK(8).backward(), indices, inputs.normal(F32, rows, 8), length=length).exactly()


def _pool(op: str, dtype: DType, is_backward: bool, inputs: Inputs) -> Call:
    spec = ops.Pool(op, 3, stride=2, padding=1)
    x = channels_last(inputs, dtype, *inputs.size((2, 24, 13, 11), (64, 64, 112, 112)))
    if not is_backward:
        return Call.of(spec, x)
    y = spec(x, mode="gpu")
    dy = channels_last(inputs, dtype, *y.shape)
    return Call.of(spec.backward(), dy, x, y) if op == "max" else Call.of(spec.backward(), dy, input_shape=x.shape)


def _elementwise(is_backward: bool, inputs: Inputs) -> Call:
    spec, shape = ops.Elementwise(lambda x, scale: lang.silu(x) * scale), inputs.size(*_MATRIX)
    x, scale = inputs.normal(BF16, *shape), inputs.normal(BF16, shape[1])
    if is_backward:
        return Call.of(spec.backward(gradients=("x", "scale")), x, scale, d_out=inputs.normal(BF16, *shape))
    return Call.of(spec, x, scale)


def _functions(inputs: Inputs) -> Call:
    spec = ops.Elementwise(
        lambda x: lang.tanh(x) + lang.sin(3 * x) * lang.exp(x / 4) + lang.log(1 + x * x) + lang.gelu(x)
    )
    return Call.of(spec, inputs.normal(F32, 4001))


def _permute(dtype: DType, inputs: Inputs) -> Call:
    x = inputs.operand(dtype, *inputs.size((3, 45, 7, 11), (64, 256, 56, 56)))
    return Call.of(ops.Permute((0, 2, 3, 1)), x).exactly()


def cases(target: pt.Target) -> Iterator[Case]:
    yield Case.of("reduce/forward/sum-of-rows", _reduce, "sum", -1, BF16).timed("sum_of_rows")
    yield Case.of("reduce/forward/max-of-columns", _reduce, "max", 0, F32)
    yield Case.of("reduce/forward/sum-of-int8", _reduce, "sum", None, I8)
    yield Case.of("reduce/backward/max", _reduce_backward).timed("max_backward")
    yield Case.of("topk/forward/few", _top, 8, F16, 1000).timed("topk")
    yield Case.of("topk/forward/many", _top, 100, F32, 20_011)
    yield Case.of("topk/backward", _top_backward).timed("topk_backward")
    yield Case.of("pool/forward/max", _pool, "max", F16, False).timed("max_pool")
    yield Case.of("pool/forward/mean", _pool, "mean", F32, False)
    yield Case.of("pool/backward/max", _pool, "max", F16, True).timed("max_pool_backward")
    yield Case.of("pool/backward/mean", _pool, "mean", BF16, True)
    yield Case.of("elementwise/forward", _elementwise, False).timed("scaled_silu")
    yield Case.of("elementwise/functions", _functions)
    yield Case.of("elementwise/backward", _elementwise, True).timed("scaled_silu_backward")
    yield Case.of("permute/float16", _permute, F16).timed("permute")
    yield Case.of("permute/int8", _permute, I8)
