"""Flash attention in Triton, as a peer for amd_attention.py. It serves any length, and masks only tiles at an edge.

The arrays are [head, position, size], with a stride for the heads and one for the positions. `lse` is in base 2.
"""

from collections.abc import Mapping

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel


@triton.jit
def _load(matrix, top, length, stride, ROWS: tl.constexpr, SIZE: tl.constexpr, MASKED: tl.constexpr):
    rows = tl.arange(0, ROWS)
    places = matrix + top * stride + (rows[:, None] * stride + tl.arange(0, SIZE)[None, :])
    return tl.load(places, (top + rows < length)[:, None], 0.0) if MASKED else tl.load(places)


@triton.jit
def _store(matrix, tile, top, length, stride, ROWS: tl.constexpr, SIZE: tl.constexpr):
    rows = top + tl.arange(0, ROWS)
    places = matrix + rows[:, None] * stride + tl.arange(0, SIZE)[None, :]
    tl.store(places, tile.to(matrix.dtype.element_ty), (rows < length)[:, None])


@triton.jit
def _hidden(scores, queries, keys, length, CAUSAL: tl.constexpr):
    visible = (queries < length) & (keys < length)
    if CAUSAL:
        visible &= keys <= queries
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _key_ranges(top, length, OWNED: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr):
    """Where the keys end that a tile of queries sees in full, and where those end that it sees at all."""
    if CAUSAL:
        full, end = top // STEP * STEP, tl.minimum(top + OWNED, length)
    else:
        full, end = length // STEP * STEP, length
    return full, end


@triton.jit
def forward(
    q, k, v, out, lse, head_stride, stride, length, scale,
    OWNED: tl.constexpr, STEP: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    top, head = tl.program_id(0) * OWNED, tl.program_id(1) * head_stride
    queries = top + tl.arange(0, OWNED)
    own = _load(q + head, top, length, stride, OWNED, SIZE, True)
    largest, total = tl.full((OWNED,), float("-inf"), tl.float32), tl.zeros((OWNED,), tl.float32)
    sums = tl.zeros((OWNED, SIZE), tl.float32)
    full, end = _key_ranges(top, length, OWNED, STEP, CAUSAL)
    for edge in tl.static_range(2):
        for left in range(full if edge else 0, end if edge else full, STEP):
            scores = tl.dot(own, tl.trans(_load(k + head, left, length, stride, STEP, SIZE, edge)))
            if edge:
                scores = _hidden(scores, queries[:, None], left + tl.arange(0, STEP)[None, :], length, CAUSAL)
            larger = tl.maximum(largest, tl.max(scores, 1) * scale)
            powers, shrink = tl.exp2(scores * scale - larger[:, None]), tl.exp2(largest - larger)
            largest, total = larger, total * shrink + tl.sum(powers, 1)
            values = _load(v + head, left, length, stride, STEP, SIZE, edge)
            sums = tl.dot(powers.to(values.dtype), values, sums * shrink[:, None])
    _store(out + head, sums / total[:, None], top, length, stride, OWNED, SIZE)
    tl.store(lse + tl.program_id(1) * length + queries, largest + tl.log2(total), queries < length)


@triton.jit
def backward_dq(
    q, k, v, do, dq, lse, delta, head_stride, stride, length, scale,
    OWNED: tl.constexpr, STEP: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    top, head = tl.program_id(0) * OWNED, tl.program_id(1) * head_stride
    queries = top + tl.arange(0, OWNED)
    own_q = _load(q + head, top, length, stride, OWNED, SIZE, True)
    own_do = _load(do + head, top, length, stride, OWNED, SIZE, True)
    own_lse = tl.load(lse + tl.program_id(1) * length + queries, queries < length, 0.0)
    own_delta = tl.load(delta + tl.program_id(1) * length + queries, queries < length, 0.0)
    sums = tl.zeros((OWNED, SIZE), tl.float32)
    full, end = _key_ranges(top, length, OWNED, STEP, CAUSAL)
    for edge in tl.static_range(2):
        for left in range(full if edge else 0, end if edge else full, STEP):
            keys = _load(k + head, left, length, stride, STEP, SIZE, edge)
            values = _load(v + head, left, length, stride, STEP, SIZE, edge)
            scores = tl.dot(own_q, tl.trans(keys))
            if edge:
                scores = _hidden(scores, queries[:, None], left + tl.arange(0, STEP)[None, :], length, CAUSAL)
            weights = tl.exp2(scores * scale - own_lse[:, None])
            d_scores = weights * (tl.dot(own_do, tl.trans(values)) - own_delta[:, None])
            sums = tl.dot(d_scores.to(keys.dtype), keys, sums)
    _store(dq + head, sums * (scale * 0.6931471805599453), top, length, stride, OWNED, SIZE)


@triton.jit
def _add_to_dk_dv(
    dk, dv, own_k, own_v, keys, q, do, lse, delta, start, end, stride, length, scale,
    STEP: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    for left in range(start, end, STEP):
        queries = left + tl.arange(0, STEP)
        q_tile = _load(q, left, length, stride, STEP, SIZE, EDGE)
        do_tile = _load(do, left, length, stride, STEP, SIZE, EDGE)
        scores = tl.dot(own_k, tl.trans(q_tile))
        if EDGE:
            scores = _hidden(scores, queries[None, :], keys[:, None], length, CAUSAL)
            lses, deltas = (
                tl.load(lse + queries, queries < length, 0.0),
                tl.load(delta + queries, queries < length, 0.0),
            )
        else:
            lses, deltas = tl.load(lse + queries), tl.load(delta + queries)
        weights = tl.exp2(scores * scale - lses[None, :])
        dv = tl.dot(weights.to(do_tile.dtype), do_tile, dv)
        d_scores = weights * (tl.dot(own_v, tl.trans(do_tile)) - deltas[None, :])
        dk = tl.dot(d_scores.to(q_tile.dtype), q_tile, dk)
    return dk, dv


@triton.jit
def backward_dk_dv(
    q, k, v, do, dk, dv, lse, delta, head_stride, stride, length, scale,
    OWNED: tl.constexpr, STEP: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    top, head = tl.program_id(0) * OWNED, tl.program_id(1) * head_stride
    keys = top + tl.arange(0, OWNED)
    own_k = _load(k + head, top, length, stride, OWNED, SIZE, True)
    own_v = _load(v + head, top, length, stride, OWNED, SIZE, True)
    of_k, of_v = tl.zeros((OWNED, SIZE), tl.float32), tl.zeros((OWNED, SIZE), tl.float32)
    q, do = q + head, do + head
    lse, delta = lse + tl.program_id(1) * length, delta + tl.program_id(1) * length
    start = 0
    if CAUSAL:
        start = top + OWNED
        of_k, of_v = _add_to_dk_dv(
            of_k, of_v, own_k, own_v, keys, q, do, lse, delta, top, tl.minimum(start, length), stride, length, scale,
            STEP, SIZE, CAUSAL, True,
        )  # fmt: skip
    full = tl.maximum(length // STEP * STEP, start)
    for edge in tl.static_range(2):
        of_k, of_v = _add_to_dk_dv(
            of_k, of_v, own_k, own_v, keys, q, do, lse, delta, full if edge else start, length if edge else full,
            stride, length, scale, STEP, SIZE, CAUSAL, edge,
        )  # fmt: skip
    _store(dk + head, of_k * (scale * 0.6931471805599453), top, length, stride, OWNED, SIZE)
    _store(dv + head, of_v, top, length, stride, OWNED, SIZE)


def compile_for(
    target: str, name: str, dtype: str, constants: Mapping[str, object], options: Mapping[str, int]
) -> CompiledKernel:
    """With what Triton's launcher would find out: aligned pointers and strides, and arrays that buffers can reach."""
    kernel = {"forward": forward, "dq": backward_dq, "dk_dv": backward_dk_dv}[name]
    types = dict.fromkeys(kernel.arg_names, {"float16": "*fp16", "bfloat16": "*bf16"}[dtype])
    others = {"lse": "*fp32", "delta": "*fp32", "head_stride": "i32", "stride": "i32", "length": "i32", "scale": "fp32"}
    types |= {argument: kind for argument, kind in others.items() if argument in types}
    types |= dict.fromkeys(constants, "constexpr")
    promises = {}
    for at, (argument, kind) in enumerate(types.items()):
        if kind.startswith("*"):
            promises[at,] = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
        elif argument.endswith("stride"):
            promises[at,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, types, dict(constants), promises)
    return triton.compile(source, GPUTarget("hip", target, 64), {"enable_fp_fusion": True, **options})
