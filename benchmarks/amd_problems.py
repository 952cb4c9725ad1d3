"""Typical problems of every operator, as arguments without data. amd_defaults.py checks their default kernels."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

import pytile as pt
from pytile import lang, ops
from pytile.core.dtypes import FLOAT8
from pytile.quantization.quantizer import Quantizer, kernels_length
from pytile.targets import get_target


class Problem(NamedTuple):
    name: str  # it starts with the operator's
    spec: pt.Operator
    args: tuple[object, ...]
    kwargs: Mapping[str, object]


def problem(note: str, spec: pt.Operator, *args: object, **kwargs: object) -> Problem:
    return Problem(f"{type(spec).__name__} {note}", spec, args, kwargs)


def array(*shape: int, dtype: lang.DTypeLike = pt.bfloat16) -> pt.TensorSpec:
    return pt.TensorSpec(shape, dtype)


def by_columns(*shape: int, dtype: lang.DTypeLike = pt.bfloat16) -> pt.TensorSpec:
    """A matrix, or a stack of them."""
    *batch, rows, columns = shape
    return pt.TensorSpec(shape, dtype, (*(rows * columns for _ in batch), 1, rows))


def channels_last(n: int, channels: int, height: int, width: int) -> pt.TensorSpec:
    strides = (height * width * channels, 1, width * channels, channels)
    return pt.TensorSpec((n, channels, height, width), pt.bfloat16, strides)


def float8_of(target: str) -> np.dtype | None:
    return next((dtype for dtype in get_target(target).operand_dtypes if dtype in FLOAT8), None)


def gemms(target: str) -> Iterator[Problem]:
    gemm, layouts = ops.Gemm(), {"r": array, "c": by_columns}
    for a, b in ("rc", "rr", "cr"):
        yield problem(f"8192^3 {a}{b}", gemm, layouts[a](8192, 8192), layouts[b](8192, 8192))
    yield problem("1000^3 fp16 rr", gemm, *[array(1000, 1000, dtype="float16")] * 2)
    for rows in (1, 16, 256):
        yield problem(f"{rows}x4096x4096 rc", gemm, array(rows, 4096), by_columns(4096, 4096))
    yield problem("16x4096x4096 rr", gemm, array(16, 4096), array(4096, 4096))
    for dtype in map(np.dtype, ["float32", "int8", *filter(None, [float8_of(target)])]):
        yield problem(f"4096^3 {dtype} rc", gemm, array(4096, 4096, dtype=dtype), by_columns(4096, 4096, dtype=dtype))
    codes, scales = by_columns(2048, 4096, dtype="uint8"), by_columns(32, 4096, dtype="float32")
    weight = pt.Quantized(codes, scales, block=(128, 1), code_dtype=pt.int4, packed_axis=-2)
    for rows in (16, 4096):
        yield problem(f"{rows}x4096x4096 int4 weights", gemm, array(rows, 4096), weight)
    ends = array(8, dtype="int32")
    yield problem("8 groups of rows", ops.GroupedGemm(), array(16384, 4096), by_columns(8, 4096, 4096), offsets=ends)
    yield problem("8 groups along K", ops.GroupedGemm(), by_columns(4096, 16384), array(16384, 4096), offsets=ends)
    yield problem("64 of 1024^3", ops.BatchedContraction("bmk,bnk->bmn"), *[array(64, 1024, 1024)] * 2)


def convolutions(target: str) -> Iterator[Problem]:
    # The channels in and out, the image's side, the filter's side, the stride and the groups.
    layers = {
        "3x3": (128, 128, 56, 3, 1, 1),
        "stem": (3, 64, 224, 7, 2, 1),
        "depthwise 3x3": (256, 256, 56, 3, 1, 256),
        "depthwise 7x7": (192, 192, 28, 7, 1, 192),
        "grouped": (128, 128, 56, 3, 1, 32),
    }
    for name, (channels, filters, side, taps, stride, groups) in layers.items():
        for layout, make in (("NHWC", channels_last), ("NCHW", array)):
            x, y = make(32, channels, side, side), make(32, filters, side // stride, side // stride)
            w = make(filters, channels // groups, taps, taps)
            note, fields = f"{name} {layout}", {"stride": stride, "padding": taps // 2, "groups": groups}
            yield problem(note, ops.ConvForward(**fields), x, w)
            yield problem(note, ops.ConvBackwardData(**fields), y, w, input_shape=x.shape)
            yield problem(note, ops.ConvBackwardWeight(**fields), x, y, weight_shape=w.shape)


def _both_passes(
    note: str, spec: ops.FmhaForward, q: pt.TensorSpec, k: pt.TensorSpec, **kwargs: object
) -> Iterator[Problem]:
    yield problem(note, spec, q, k, k, **kwargs)
    yield problem(note, spec.backward(), q, k, k, q, array(*q.shape[:-1], dtype="float32"), q, **kwargs)


def attention(target: str) -> Iterator[Problem]:
    plain, causal = ops.FmhaForward(), ops.FmhaForward(causal=True)
    for size in (64, 128):
        q = array(4, 16, 4096, size)
        yield from _both_passes(f"head {size}", plain, q, q)
    for size in (80, 96, 128, 160, 192, 256):
        q = array(4, 16, 4096, size)
        yield from _both_passes(f"head {size} causal", causal, q, q)

    q, k, ends = array(4, 16, 4096, 128), array(4, 4, 4096, 128), array(4, dtype="int32")
    packed = array(16, 16384, 128), array(4, 16384, 128)
    yield from _both_passes("packed", causal, *packed, q_offsets=ends, kv_offsets=ends)
    yield from _both_passes("window", causal.replace(window=(1024, 0)), q, k)
    biased = plain.replace(score=lambda s, batch, head, query, key, bias: s + bias[head, query, key])
    yield from _both_passes("bias", biased, q, k, bias=array(16, 4096, 4096))
    alibi = causal.replace(score=lambda s, batch, head, query, key, slopes: s + slopes[head] * (key - query))
    yield from _both_passes("ALiBi", alibi, q, k, slopes=array(16, dtype="float32"))
    prefix = plain.replace(mask=lambda batch, head, query, key: (key <= query) | (key < 256))
    yield from _both_passes("prefix mask", prefix, q, k)
    documents = causal.replace(mask=lambda batch, head, query, key, ids: ids[batch, query] == ids[batch, key])
    yield from _both_passes("document mask", documents, q, k, ids=array(4, 4096, dtype="int32"))

    for size in (64, 128, 256):
        q, cache, lengths = array(16, 32, 1, size), array(16, 8, 8192, size), array(16, dtype="int32")
        pages = pt.Paged(array(8192, 8, 16, size), array(16, 512, dtype="int32"))
        yield problem(f"decode {size}", plain, q, cache, cache)
        yield problem(f"paged decode {size}", plain, q, pages, pages, key_lengths=lengths)
    chunk, pages = array(16, 32, 512, 128), pt.Paged(array(8192, 8, 16, 128), array(16, 512, dtype="int32"))
    yield problem("paged prefill", ops.FmhaForward(causal="bottom_right"), chunk, pages, pages, key_lengths=lengths)


def experts(target: str) -> Iterator[Problem]:
    for tokens, count, k in ((16, 128, 8), (8192, 8, 2), (8192, 128, 8)):
        note, ids = f"{tokens} tokens, {k} of {count}", array(tokens, k, dtype="int32")
        yield problem(note, ops.TopkSoftmax(k), array(tokens, count))
        yield problem(note, ops.MoeSorting(count), ids)
        weights = array(count, 1536, 2048), array(count, 2048, 768)
        yield problem(note, ops.FusedMoe(), array(tokens, 2048), *weights, ids, array(tokens, k, dtype="float32"))


def rows(target: str) -> Iterator[Problem]:
    for count, length in ((16384, 768), (16384, 4096), (8192, 8192), (4096, 4095)):
        note, x, vector = f"{count}x{length}", array(count, length), array(length)
        yield problem(note, ops.RmsNorm(), x, vector, residual=x, total=x)
        yield problem(note, ops.RmsNorm().backward(), x, vector, x)
        yield problem(note, ops.LayerNorm(), x, vector, bias=vector)
        yield problem(note, ops.LayerNorm().backward(gradients=("x", "weight", "bias")), x, vector, x, bias=vector)
    for length in (1024, 8192, 50257, 128256):
        note, x, classes = f"4096x{length}", array(4096, length), array(4096, dtype="int64")
        yield problem(note, ops.Softmax(), x)
        yield problem(note, ops.Softmax().backward(), x, x)
        yield problem(note, ops.CrossEntropy(), x, classes)
        yield problem(note, ops.CrossEntropy().backward(), x, classes, 1.0)


def reductions(target: str) -> Iterator[Problem]:
    x = array(8192, 8192)
    for op, axis in (("sum", None), ("sum", 0), ("sum", 1), ("max", 0), ("max", 1)):
        yield problem(f"{op} of 8192x8192 along {axis}", ops.Reduce(op, axis), x)
    yield problem("mean of 65536x64 along 1", ops.Reduce("mean", 1), array(65536, 64))
    for k, count, length in ((8, 8192, 256), (40, 8192, 512), (50, 64, 128256)):
        yield problem(f"{k} of {count}x{length}", ops.TopK(k), array(count, length))
    for layout, make in (("NHWC", channels_last), ("NCHW", array)):
        x, y = make(32, 64, 112, 112), make(32, 64, 56, 56)
        for op, window, padding in (("max", 3, 1), ("mean", 2, 0)):
            note, pool = f"{op} {window}x{window} {layout}", ops.Pool(op, window, stride=2, padding=padding)
            yield problem(note, pool, x)
            forward = {"x": x, "y": y} if op == "max" else {"input_shape": x.shape}
            yield problem(note, pool.backward(), y, **forward)
        yield problem(f"mean 7x7 {layout}", ops.Pool("mean", 7), make(256, 2048, 7, 7))


def copies(target: str) -> Iterator[Problem]:
    for dtype in map(np.dtype, (pt.bfloat16, "float32", "int8")):
        yield problem(f"8192x8192 {dtype}", ops.Permute((1, 0)), array(8192, 8192, dtype=dtype))
    yield problem("4095x4095", ops.Permute((1, 0)), array(4095, 4095))
    yield problem("NCHW to NHWC", ops.Permute((0, 2, 3, 1)), array(32, 64, 56, 56))
    yield problem("of heads", ops.Permute((0, 2, 1, 3)), array(8, 4096, 32, 128))
    x, swiglu = array(8192, 8192), ops.Elementwise(lambda gate, up: lang.silu(gate) * up)
    yield problem("SwiGLU", swiglu, x, x)
    yield problem("with a vector", swiglu, x, array(8192))
    yield problem("with a transpose", swiglu, x, by_columns(8192, 8192))
    float8 = float8_of(target) or np.dtype(pt.float8_e4m3fn)
    formats = [(float8, (1, 128)), (float8, (128, 128)), ("int8", (1, 8192)), (pt.uint4, (1, 128))]
    for named, (down, across) in [*formats, (pt.float4_e2m1fn, (1, 32))]:
        dtype, is_packed = np.dtype(named), named in (pt.uint4, pt.float4_e2m1fn)
        quantizer = Quantizer(
            dtype=dtype,
            block=(down, kernels_length(across, 8192)),
            stored_dtype=np.dtype("uint8") if is_packed else dtype,
            packed_axis=-1 if is_packed else None,
        )
        yield problem(f"to {dtype} by {down}x{across}", quantizer, x)


TABLES: tuple[Callable[[str], Iterator[Problem]], ...] = (
    gemms,
    convolutions,
    attention,
    experts,
    rows,
    reductions,
    copies,
)
