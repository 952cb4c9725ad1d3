"""Matrix products of plain operands."""

from collections.abc import Iterator

import attrs
import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import lang, ops
from pytile.core.dtypes import BF16, F16, F32, I8, DType
from pytile.selftest.case import FP32_SLACK, HALVES, Call, Case, Inputs, float8_types

_RAGGED = (264, 152, 336)  # M, N and K: no multiples of a tile, but aligned for the widest loads
_LARGE = (4096, 4096, 4096)
_TF32_SLACK = 2**-8


def slack_of_sums(dtype: DType, target: pt.Target) -> float:
    """Hopper's wgmma keeps fewer bits of the sums of 8-bit floats."""
    return 64 * FP32_SLACK if target.has("wgmma") and dtype in float8_types(target) else FP32_SLACK


def _operands(inputs: Inputs, dtype: DType, sizes: tuple[int, int, int], layout: str = "rc") -> list[np.ndarray]:
    """`layout` says of A and of B whether its rows or its columns are contiguous."""
    m, n, k = sizes
    return [
        inputs.operand(dtype, *shape) if order == "r" else inputs.operand(dtype, *shape[::-1]).T
        for shape, order in zip([(m, k), (k, n)], layout)
    ]


def tiled_as_for(spec: ops.Gemm, a: object, b: object) -> ops.Gemm:
    """The tiles and the pipeline that these operands get, for any others."""
    chosen = spec.plan(a, b).spec
    return spec.replace(shape=chosen.shape, pipeline=chosen.pipeline)


def _default(dtype: DType, inputs: Inputs) -> Call:
    a, b = _operands(inputs, dtype, inputs.size(_RAGGED, _LARGE))
    return Call.of(ops.Gemm(), a, b).within(slack_of_sums(dtype, inputs.target))


def _large_tiles(spec: ops.Gemm, dtype: DType, layout: str, inputs: Inputs) -> Call:
    """A small product would otherwise get other kernels than those that do most of the real work."""
    side = _LARGE[0]
    a, b = (pt.TensorSpec((side, side), dtype, (side, 1) if order == "r" else (1, side)) for order in layout)
    operands = _operands(inputs, dtype, _RAGGED, layout)
    return Call.of(tiled_as_for(spec, a, b), *operands).within(slack_of_sums(dtype, inputs.target))


def _sized(spec: ops.Gemm, sizes: tuple[int, int, int], layout: str, inputs: Inputs) -> Call:
    return Call.of(spec, *_operands(inputs, F16, sizes, layout))


def _one_row(inputs: Inputs) -> Call:
    return Call.of(ops.Gemm(), *_operands(inputs, BF16, inputs.size((1, 200, 1000), (1, 14336, 8192))))


def _tf32(inputs: Inputs) -> Call:
    return Call.of(ops.Gemm(precision="tf32"), *_operands(inputs, F32, _RAGGED)).within(_TF32_SLACK)


def _batched(inputs: Inputs) -> Call:
    return Call.of(ops.Gemm(), inputs.normal(BF16, 3, 70, 72), inputs.normal(BF16, 3, 72, 40))


def _prepared(inputs: Inputs) -> Call:
    spec, (a, b) = ops.Gemm(), _operands(inputs, F16, inputs.size((136, 400, 272), (256, 8192, 4096)))
    return Call.of(spec, a, spec.prepare(b)).giving(lambda: spec.reference(a, b))


def _bias_and_gelu(inputs: Inputs) -> Call:
    a, b = _operands(inputs, F16, inputs.size(_RAGGED, _LARGE))
    spec = ops.Gemm(epilogue=lambda c, bias: lang.gelu(c + bias))
    return Call.of(spec, a, b, bias=inputs.normal(F16, b.shape[1]))


def _gated(inputs: Inputs) -> Call:
    spec = ops.Gemm(epilogue=ep.GatedEpilogue(lambda gate, up: lang.silu(gate) * up))
    return Call.of(spec, *_operands(inputs, BF16, (70, 208, 136)))


def _grouped_by_rows(inputs: Inputs) -> Call:
    ends, n, k = inputs.size(([50, 50, 53, 190], 88, 136), (list(range(1024, 8193, 1024)), 4096, 2048))
    a, b = inputs.normal(BF16, ends[-1], k), inputs.normal(BF16, len(ends), n, k).swapaxes(1, 2)
    return Call.of(ops.GroupedGemm(), a, b, offsets=np.array(ends, np.int32))


def _grouped_by_depth(inputs: Inputs) -> Call:
    a, b = _operands(inputs, F16, (72, 88, 190), "cr")
    return Call.of(ops.GroupedGemm(), a, b, offsets=np.array([50, 50, 53, 190], np.int32))


def _grouped_lists(inputs: Inputs) -> Call:
    (a, b), (c, d) = (_operands(inputs, F16, sizes) for sizes in [(70, 40, 72), (9, 136, 200)])
    return Call.of(ops.GroupedGemm(), [a, c], [b, d])


def _contraction(inputs: Inputs) -> Call:
    shape = inputs.size((2, 75, 3, 40), (4, 1024, 16, 128))
    return Call.of(ops.BatchedContraction("bshd,bthd->bhst"), inputs.normal(F16, *shape), inputs.normal(F16, *shape))


def _pipelines() -> Iterator[Case]:
    """Whichever pytile exports. That for quantized weights is among their cases."""
    for name in pt.__all__:
        if name.startswith("GemmPipeline") and name not in ("GemmPipeline", "GemmPipelineMixedInput"):
            spec, title = ops.Gemm(pipeline=getattr(pt, name)()), f"gemm/pipeline/{name.removeprefix('GemmPipeline')}"
            if name == "GemmPipelineSkinny":
                case = Case.of(title, _sized, spec, (5, *_RAGGED[1:]), "rc")
            else:
                case = Case.of(title, _large_tiles, spec, F16, "rc")
            yield attrs.evolve(case, may_be_refused=True)


def cases(target: pt.Target) -> Iterator[Case]:
    eight_bits = float8_types(target)
    for dtype in (*HALVES, F32):
        yield Case.of(f"gemm/{dtype}", _default, dtype).timed("matmul")
    yield Case.of("gemm/int8", _default, I8).timed("int8_matmul")
    for dtype in eight_bits:
        yield Case.of(f"gemm/{dtype}", _default, dtype).timed("float8_matmul", when=dtype == eight_bits[0])
    if target.has("tf32"):
        yield Case.of("gemm/tf32", _tf32)
    for dtype, layout in [(F16, "rc"), (BF16, "rr"), (F16, "cr"), (BF16, "cc"), *((d, "rc") for d in eight_bits[:1])]:
        yield Case.of(f"gemm/large-tiles/{dtype}-{layout}", _large_tiles, ops.Gemm(), dtype, layout)
    yield from _pipelines()
    yield Case.of("gemm/odd-sizes", _sized, ops.Gemm(), (131, 267, 75), "rr")
    yield Case.of("gemm/split-k", _sized, ops.Gemm(split_k=3), (40, 72, 1000), "rc")
    yield Case.of("gemm/stream-k", _sized, ops.Gemm(partitioner=pt.StreamKTilePartitioner()), (136, 72, 1000), "rc")
    yield Case.of("gemm/one-row", _one_row).timed("matmul")
    yield Case.of("gemm/batched", _batched)
    yield Case.of("gemm/prepared", _prepared).timed()
    yield Case.of("gemm/bias-gelu", _bias_and_gelu).timed("matmul_bias_gelu")
    yield Case.of("gemm/swiglu", _gated)
    yield Case.of("grouped-gemm/rows", _grouped_by_rows).timed("grouped_matmul")
    yield Case.of("grouped-gemm/depth", _grouped_by_depth)
    yield Case.of("grouped-gemm/lists", _grouped_lists)
    yield Case.of("contraction/float16", _contraction).timed("einsum")
