"""Attention, forward and backward."""

from collections.abc import Iterator

import numpy as np

import pytile as pt
from pytile import ops
from pytile.core.dtypes import BF16, F16, F32, DType
from pytile.selftest.case import Call, Case, Inputs

_LONG = (4, 16, 4096)  # batch, heads and positions


def _operands(inputs: Inputs, dtype: DType, size: int) -> list[np.ndarray]:
    batch, heads, length, key_heads = inputs.size((1, 2, 203, 1), (*_LONG, _LONG[1]))
    return [inputs.normal(dtype, batch, count, length, size) for count in (heads, key_heads, key_heads)]


def _forward(dtype: DType, size: int, causal: bool, inputs: Inputs) -> Call:
    return Call.of(ops.FmhaForward(causal=causal), *_operands(inputs, dtype, size)).rounding_to(dtype)


def _large_tiles(dtype: DType, size: int, causal: bool, inputs: Inputs) -> Call:
    """The kernel of long sequences, on short ones."""
    spec, long = ops.FmhaForward(causal=causal), pt.TensorSpec((*_LONG, size), dtype)
    chosen = spec.plan(long, long, long).spec
    spec = spec.replace(shape=chosen.shape, pipeline=chosen.pipeline, split_kv=chosen.split_kv)
    return Call.of(spec, *_operands(inputs, dtype, size)).rounding_to(dtype)


def _backward(dtype: DType, size: int, causal: bool, atomic: bool, inputs: Inputs) -> Call:
    forward, (q, k, v) = ops.FmhaForward(causal=causal), _operands(inputs, dtype, size)
    lse = np.full(q.shape[:-1], np.nan, F32)
    o = forward(q, k, v, lse=lse, mode="gpu")  # so this case checks `lse` too
    return Call.of(forward.backward(atomic=atomic), q, k, v, o, lse, inputs.normal(dtype, *o.shape)).rounding_to(dtype)


def _own_functions(inputs: Inputs) -> Call:
    spec = ops.FmhaForward(
        score=lambda s, batch, head, query, key, slopes: s - slopes[head] * abs(query - key),
        mask=lambda batch, head, query, key: (key <= query) | (key < 20),
    )
    return Call.of(spec, *_operands(inputs, F16, 40), slopes=np.array([0.25, 0.03], F32)).rounding_to(F16)


def _packed(inputs: Inputs) -> Call:
    q, k, v = (array[0] for array in _operands(inputs, BF16, 64))
    ends = np.array([5, 5, 140, q.shape[1]], np.int32)
    spec = ops.FmhaForward(causal=True, window=(50, 0), dropout=0.1)
    return Call.of(spec, q, k, v, q_offsets=ends, kv_offsets=ends, seed=7).rounding_to(BF16)


def _decode(inputs: Inputs) -> Call:
    batch, key_heads, pages = inputs.size((3, 2, 20), (32, 8, 256))
    q = inputs.normal(F16, batch, 4 * key_heads, 1, 128)
    table = inputs.random.permutation(batch * pages).astype(np.int32).reshape(batch, pages)
    k, v = (pt.Paged(inputs.normal(F16, batch * pages, key_heads, 16, 128), table) for _ in range(2))
    lengths = inputs.random.integers(8 * pages, 16 * pages, batch, np.int32)
    return Call.of(ops.FmhaForward(causal="bottom_right"), q, k, v, key_lengths=lengths).rounding_to(F16)


def cases(target: pt.Target) -> Iterator[Case]:
    yield Case.of("attention/forward/float16-128", _forward, F16, 128, False).timed("attention")
    yield Case.of("attention/forward/bfloat16-64-causal", _forward, BF16, 64, True).timed("attention")
    yield Case.of("attention/forward/float32-32", _forward, F32, 32, False)
    yield Case.of("attention/forward/large-tiles/bfloat16-128-causal", _large_tiles, BF16, 128, True)
    yield Case.of("attention/forward/large-tiles/float16-64", _large_tiles, F16, 64, False)
    yield Case.of("attention/forward/score-and-mask", _own_functions)
    yield Case.of("attention/forward/packed-window-dropout", _packed)
    yield Case.of("attention/forward/paged-decode", _decode).timed()
    yield Case.of("attention/backward/float16-128-causal", _backward, F16, 128, True, False).timed("attention_backward")
    yield Case.of("attention/backward/bfloat16-64-atomic", _backward, BF16, 64, False, True).timed("attention_backward")
