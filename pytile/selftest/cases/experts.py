"""Routing, and the layer of experts."""

from collections.abc import Iterator

import numpy as np

import pytile as pt
from pytile import ops
from pytile.core.dtypes import BF16, F16, F32, U4, DType
from pytile.selftest.case import Call, Case, Inputs


def _ids(inputs: Inputs, tokens: int, experts: int, k: int) -> np.ndarray:
    """No token has an expert twice."""
    return inputs.random.random((tokens, experts)).argsort()[:, :k].astype(np.int32)


def _router(inputs: Inputs) -> Call:
    return Call.of(ops.TopkSoftmax(4), inputs.normal(F32, *inputs.size((77, 60), (65536, 128))))


def _router_backward(inputs: Inputs) -> Call:
    tokens, experts = inputs.size((77, 60), (65536, 128))
    logits, ids = inputs.normal(F32, tokens, experts), _ids(inputs, tokens, experts, 4)
    return Call.of(ops.TopkSoftmax(4).backward(), logits, ids, inputs.normal(F32, tokens, 4))


def _sorting(tokens: int, inputs: Inputs) -> Call:
    return Call.of(ops.MoeSorting(60), _ids(inputs, inputs.size(tokens, 65536), 60, 4))


def _layer(dtype: DType, is_quantized: bool, inputs: Inputs) -> Call:
    tokens, experts, hidden, inner = inputs.size((45, 5, 128, 192), (4096, 16, 2048, 1024))
    spec, x = ops.FusedMoe(), inputs.normal(dtype, tokens, hidden)
    up = inputs.normal(dtype, experts, 2 * inner, hidden, scale=hidden**-0.5)
    down = inputs.normal(dtype, experts, hidden, inner, scale=inner**-0.5)
    matrices = [spec.prepare(pt.quantize(w, U4, (1, 64))) if is_quantized else w for w in (up, down)]
    weights = inputs.random.random((tokens, 2), np.float32)
    return Call.of(spec, x, *matrices, _ids(inputs, tokens, experts, 2), weights).rounding_to(dtype)


def cases(target: pt.Target) -> Iterator[Case]:
    yield Case.of("topk-softmax/forward", _router).timed("topk_softmax")
    yield Case.of("topk-softmax/backward", _router_backward).timed()
    yield Case.of("moe-sorting/few", _sorting, 77)
    yield Case.of("moe-sorting/many", _sorting, 2500).timed("sort_by_expert")
    yield Case.of("fused-moe/bfloat16", _layer, BF16, False).timed("experts")
    yield Case.of("fused-moe/uint4", _layer, F16, True)
