"""Quantized matrices, each with the float64 matrix that it stands for, and a check of a call against NumPy."""

import ast
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.targets import get_target
from tests.support import (
    BF16,
    F32,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    fp32_steps,
    normal,
)

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90")
FORMATS = ("int4", "uint4", "int8", "fp8", "mxfp4", "codebook")
FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BOOK = normal(16, dtype=BF16).astype(F32)  # exact in both 16-bit types


class Codebook(pt.Quantized):
    @staticmethod
    def decode(codes, book):
        return book[codes]


def float8_of(target):
    return np.dtype(pt.float8_e4m3fnuz if target == "gfx942" else pt.float8_e4m3fn)


def skip_without_float8(where, name):
    """For a test in which both operands have this format."""
    if name == "fp8" and float8_of(where.target) not in get_target(where.target).operand_dtypes:
        pytest.skip("needs 8-bit floats")


def guarded(values, order="C"):
    """Among NaN, or if its type has none, among sentinels."""
    if values.dtype.kind not in "iu":
        return among_nan(values, order)
    array = among_sentinels(*values.shape, dtype=values.dtype, order=order)
    array[...] = values
    return array


def packed(nibbles):
    return ((nibbles[..., ::2] & 15) | (nibbles[..., 1::2] & 15) << 4).astype(np.uint8)


def spread(of_blocks, block, shape):
    return f64(of_blocks).repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def quantized(name, *shape, block=(1, 32), target=None, seed=0):
    """Of [..., rows, K], with codes that lie along K."""
    rng = np.random.default_rng([seed, *shape])
    blocks = (*shape[:-2], *(-(-length // size) for length, size in zip(shape[-2:], block)))
    nibbles, scales, zeros = rng.integers(0, 16, shape), rng.uniform(0.05, 0.2, blocks).astype(F32), None
    kind, fields = pt.Quantized, {}
    if name == "int8":
        values = codes = rng.integers(-128, 128, shape, np.int8)
        scales = (scales / 16).astype(BF16)
    elif name == "fp8":
        values = codes = normal(*shape, dtype=float8_of(target), seed=seed)
    else:
        codes, fields = packed(nibbles), {"code_dtype": pt.uint4}
    if name == "int4":
        values, fields = (nibbles ^ 8) - 8, {"code_dtype": pt.int4}
    elif name == "uint4":
        zeros, scales = guarded(rng.integers(0, 16, blocks, np.uint8)), scales.astype(np.float16)
        values = nibbles - spread(zeros, block, shape)
    elif name == "mxfp4":
        values, fields = FLOAT4[nibbles], {"code_dtype": pt.float4_e2m1fn}
        scales = rng.integers(122, 127, blocks, np.uint8).view(pt.float8_e8m0fnu)
    elif name == "codebook":
        kind, values, fields["tables"] = Codebook, BOOK[nibbles], {"book": among_nan(BOOK)}
    matrix = kind(guarded(codes), guarded(scales), zeros, block=block, **fields)
    return matrix, f64(values) * spread(scales, block, shape)


def microscaled(code_dtype, *shape, seed=0):
    """MXFP4 or MXFP8, of [..., rows, K]."""
    rng = np.random.default_rng([seed, *shape])
    scales = rng.integers(123, 130, (*shape[:-1], -(-shape[-1] // 32)), np.uint8).view(pt.float8_e8m0fnu)
    if np.dtype(code_dtype) == pt.float4_e2m1fn:
        nibbles = rng.integers(0, 16, shape)
        codes, values = packed(nibbles), FLOAT4[nibbles]
    else:
        codes = values = normal(*shape, dtype=code_dtype, seed=seed)
    matrix = pt.Quantized(guarded(codes), guarded(scales), block=(1, 32), code_dtype=code_dtype)
    return matrix, f64(values) * spread(scales, (1, 32), shape)


def weight(name, k, n, group=32, batch=(), columns=1, **options):
    """Of [..., K, N]. A scale serves `group` of K and `columns` of N."""
    matrix, values = quantized(name, *batch, n, k, block=(columns, group), **options)
    return matrix.mT, values.swapaxes(-1, -2)


def swiglu(gate, up):
    return lang.silu(gate) * up


def gated(sums, slack, pairing="halves"):
    """SwiGLU of the sums, and its slack. The slope of silu is 1.1 at most."""
    (gate, up), (gate_slack, up_slack) = (
        np.split(each, 2, -1) if pairing == "halves" else (each[..., ::2], each[..., 1::2]) for each in (sums, slack)
    )
    silu = gate * (1 + np.tanh(gate / 2)) / 2
    return silu * up, 1.1 * gate_slack * abs(up) + abs(silu) * up_slack + 4 * fp32_steps(gate * up)


def check(run, spec, a, b, expected, slack, dtype=F32, order="C", **keywords):
    """Of the kernel, which must write no other byte, and of the spec's reference."""
    out = among_sentinels(*expected.shape, dtype=dtype, order=order)
    assert run(spec, a, b, out=out, **keywords) is out
    assert_close(out, expected, slack)
    assert_only_wrote(out)
    assert np.all(abs(spec.reference(a, b, **keywords) - expected) <= slack + 2.0**-24 * abs(expected))
    return out


def example_pipeline():
    """That of example 04, without the example's runs."""
    [path] = (Path(__file__).parents[2] / "examples").glob("04_*.py")
    module, names = ast.parse(path.read_text()), {"__name__": __name__}
    module.body = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]
    exec(compile(module, path, "exec"), names)
    return names["DoubleBuffered"]()
