"""Matrix products of quantized operands."""

from collections.abc import Iterator

import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import ops
from pytile.core.dtypes import BF16, E2M1, E8M0, F16, F32, I4, I8, U4, DType
from pytile.quantization.quantizer import Quantizer
from pytile.selftest.case import Call, Case, Inputs, float8_types, unrounded_int8
from pytile.selftest.cases.products import slack_of_sums, tiled_as_for

_RAGGED = (72, 240, 384)  # M, N and K; `prepare` preshuffles only a multiple of 16 columns
_FEW_ROWS, _MANY_ROWS = 64, 2**17
_MX_BLOCK = 32


def _quantized(inputs: Inputs, dtype: DType, rows: int, depth: int, block: tuple[int, int]) -> pt.Quantized:
    """Its scales differ widely from block to block, so that a wrong one shows."""
    spread = np.exp2(inputs.random.integers(-2, 3, (rows, -(-depth // block[1])))).astype(F32)
    return pt.quantize(inputs.normal(F32, rows, depth) * spread.repeat(block[1], axis=1)[:, :depth], dtype, block)


def _weights(activations: DType, codes: DType, group: int, rows: int, is_prepared: bool, inputs: Inputs) -> Call:
    n, k = inputs.size(_RAGGED[1:], (8192, 4096))
    spec, x, w = ops.Gemm(), inputs.normal(activations, rows, k), _quantized(inputs, codes, n, k, (1, group)).mT
    if not is_prepared:
        return Call.of(spec, x, w)
    prepared = spec.prepare(w)
    if rows > _FEW_ROWS:
        spec = tiled_as_for(spec, pt.TensorSpec((_MANY_ROWS, k), activations), prepared)
    return Call.of(spec, x, prepared).giving(lambda: spec.reference(x, w))


def _of_both(a: pt.Quantized, b: pt.Quantized, codes: DType, inputs: Inputs) -> Call:
    """Small operands get the kernel of a far taller product."""
    spec = ops.Gemm()
    if a.shape[0] == _RAGGED[0]:
        tall_codes, tall_scales = (
            pt.TensorSpec((_MANY_ROWS, array.shape[1]), array.dtype) for array in map(np.asarray, (a.codes, a.scales))
        )
        spec = tiled_as_for(spec, pt.Quantized(tall_codes, tall_scales, block=a.block, code_dtype=codes), b)
    return Call.of(spec, a, b).within(slack_of_sums(codes, inputs.target))


def _both(codes: DType, a_block: tuple[int, int], b_block: tuple[int, int], inputs: Inputs) -> Call:
    m, n, k = inputs.size(_RAGGED, (4096, 4096, 4096))
    a, b = _quantized(inputs, codes, m, k, a_block), _quantized(inputs, codes, n, k, b_block).mT
    return _of_both(a, b, codes, inputs)


def _mx_float8(codes: DType, inputs: Inputs) -> Call:
    m, n, k = inputs.size(_RAGGED, (4096, 4096, 4096))

    def matrix(rows: int) -> pt.Quantized:
        scales = np.exp2(inputs.random.integers(-2, 3, (rows, k // _MX_BLOCK))).astype(E8M0)
        return pt.Quantized(inputs.normal(codes, rows, k), scales, block=(1, _MX_BLOCK))

    return _of_both(matrix(m), ops.Gemm().prepare(matrix(n).mT), codes, inputs)


def _quantized_result(codes: DType, inputs: Inputs) -> Call:
    a, b = inputs.normal(F16, 70, 72), inputs.normal(F16, 72, 128)
    spec = ops.Gemm(epilogue=ep.QuantizeOp(codes, (1, 32), scales="scales"))
    call = Call.of(spec, a, b, scales=np.empty((70, 4), F32))
    if codes != I8:
        return call
    return call.giving(lambda: unrounded_int8(np.reshape(ops.Gemm().reference(a, b), (70, 4, 32))).reshape(70, 128))


def _quantizing(codes: DType, block: tuple[int, int], inputs: Inputs) -> Call:
    """The kernel that `pt.quantize` runs for an array on a GPU, which has to give the host's bits."""
    x = inputs.normal(BF16, 150, 384)
    on_host = pt.quantize(x, codes, block)
    spec = Quantizer(
        dtype=codes, block=block, stored_dtype=np.asarray(on_host.codes).dtype, packed_axis=on_host.packed_axis
    )
    return Call.of(spec, x).giving(lambda: tuple(map(np.asarray, on_host.arrays.values()))).exactly()


def cases(target: pt.Target) -> Iterator[Case]:
    yield Case.of("quantized/uint4-prepared", _weights, F16, U4, 128, 16, True).timed()
    yield Case.of("quantized/int4-prepared", _weights, BF16, I4, 128, 150, True)
    yield Case.of("quantized/uint4", _weights, BF16, U4, 64, 40, False)
    yield Case.of("quantized/int8-weights", _weights, F16, I8, 128, 3, True)
    yield Case.of("quantized/int8", _both, I8, (1, 384), (1, 384))
    yield Case.of("quantized/int8-result", _quantized_result, I8)
    yield Case.of("quantized/mxfp4-weights", _weights, BF16, E2M1, _MX_BLOCK, 40, True)
    yield Case.of("quantized/mxfp4", _both, E2M1, (1, _MX_BLOCK), (1, _MX_BLOCK)).timed()
    yield Case.of("quantize/uint4", _quantizing, U4, (1, 128))
    yield Case.of("quantize/mxfp4", _quantizing, E2M1, (1, _MX_BLOCK))
    for codes in float8_types(target)[:1]:
        yield Case.of("quantize/float8", _quantizing, codes, (128, 128))
        yield Case.of("quantized/float8-weights", _weights, BF16, codes, 128, 40, True)
        yield Case.of("quantized/float8-blocks", _both, codes, (1, 128), (128, 128)).timed()
        yield Case.of("quantized/float8-result", _quantized_result, codes)
        yield Case.of("quantized/mxfp8", _mx_float8, codes).timed()
