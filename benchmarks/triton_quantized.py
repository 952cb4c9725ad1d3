"""Quantized GEMMs as they are usually written in Triton, and their compilation for an AMD GPU that need not be there.

A and B both run along K. Rows past the end wrap round, and N and K are multiples of the tile, so that no load in the
loops has a mask. Every pointer and stride is promised to be aligned, and every array to be under 2 GiB.
"""

from collections.abc import Mapping

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel


@triton.jit
def _rows_and_columns(m, n, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    return rows % m, columns


@triton.jit
def _store(out, sums, m, n, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    tl.store(out + rows * n + columns, sums.to(out.dtype.element_ty), mask=rows < m)


@triton.jit
def int4(
    a, b, scales, zeros, out, m, n, k,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, SCALES_SUMS: tl.constexpr,
):  # fmt: skip
    """Two codes in each byte, and a scale and a zero for each 128. The scale multiplies the weights, or the sums."""
    rows, columns = _rows_and_columns(m, n, TILE_M, TILE_N)
    a += rows[:, None] * k + tl.arange(0, TILE_K)[None, :]
    b += columns[:, None] * tl.multiple_of(k // 2, 16) + tl.arange(0, TILE_K // 2)[None, :]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        x, pairs = tl.load(a), tl.load(b)
        codes = tl.interleave(pairs & 15, pairs >> 4).T
        scale = tl.load(scales + start // 128 * n + columns)[None, :]
        zero = tl.load(zeros + start // 128 * n + columns)[None, :]
        if x.dtype == tl.float16:
            weights = codes.to(tl.float16) - zero.to(tl.float16)
        else:
            weights = codes.to(tl.float32) - zero.to(tl.float32)
        if SCALES_SUMS:
            sums += tl.dot(x, weights.to(x.dtype)) * scale.to(tl.float32)
        else:
            sums = tl.dot(x, (weights * scale).to(x.dtype), sums)
        a += TILE_K
        b += TILE_K // 2
    _store(out, sums, m, n, TILE_M, TILE_N)


@triton.jit
def fp8(a, b, a_scale, b_scale, out, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    """One scale for each operand."""
    rows, columns = _rows_and_columns(m, n, TILE_M, TILE_N)
    a += rows[:, None] * k + tl.arange(0, TILE_K)[None, :]
    b += columns[None, :] * k + tl.arange(0, TILE_K)[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(0, k, TILE_K):
        sums = tl.dot(tl.load(a), tl.load(b), sums)
        a += TILE_K
        b += TILE_K
    _store(out, sums * tl.load(a_scale) * tl.load(b_scale), m, n, TILE_M, TILE_N)


@triton.jit
def block_fp8(a, b, a_scales, b_scales, out, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    """A has a scale for each 1 x 128, and B for each 128 x 128, within which the tile lies."""
    rows, columns = _rows_and_columns(m, n, TILE_M, TILE_N)
    a += rows[:, None] * k + tl.arange(0, TILE_K)[None, :]
    b += columns[None, :] * k + tl.arange(0, TILE_K)[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        of_a = tl.load(a_scales + rows * (k // 128) + start // 128)
        of_b = tl.load(b_scales + tl.program_id(1) * TILE_N // 128 * (k // 128) + start // 128)
        sums += tl.dot(tl.load(a), tl.load(b)) * (of_a * of_b)[:, None]
        a += TILE_K
        b += TILE_K
    _store(out, sums, m, n, TILE_M, TILE_N)


@triton.jit
def microscaled(
    a, b, a_scales, b_scales, out, m, n, k,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """MXFP4 or MXFP8: an exponent for each 32 along K."""
    PER_BYTE: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    rows, columns = _rows_and_columns(m, n, TILE_M, TILE_N)
    row_bytes, blocks = tl.multiple_of(k // PER_BYTE, 16), tl.multiple_of(k // 32, 4)
    a += rows[:, None] * row_bytes + tl.arange(0, TILE_K // PER_BYTE)[None, :]
    b += columns[None, :] * row_bytes + tl.arange(0, TILE_K // PER_BYTE)[:, None]
    a_scales += rows[:, None] * blocks + tl.arange(0, TILE_K // 32)[None, :]
    b_scales += columns[:, None] * blocks + tl.arange(0, TILE_K // 32)[None, :]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(0, k, TILE_K):
        sums = tl.dot_scaled(tl.load(a), tl.load(a_scales), FORMAT, tl.load(b), tl.load(b_scales), FORMAT, sums)
        a += TILE_K // PER_BYTE
        b += TILE_K // PER_BYTE
        a_scales += TILE_K // 32
        b_scales += TILE_K // 32
    _store(out, sums, m, n, TILE_M, TILE_N)


def compile_for(
    target: str,
    kernel: triton.JITFunction,
    pointers: tuple[str, ...],
    constants: Mapping[str, object],
    options: Mapping[str, int],
) -> CompiledKernel:
    """`pointers` are the element types of the first arguments. M is not promised to be a multiple of anything."""
    types = [*(f"*{name}" for name in pointers), "i32", "i32", "i32", *["constexpr"] * len(constants)]
    aligned = [["tt.divisibility", 16]]
    promises = {(at,): [*aligned, ["tt.pointer_range", 32]] for at in range(len(pointers))}
    promises |= {(len(pointers) + at,): aligned for at in (1, 2)}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types)), dict(constants), promises)
    return triton.compile(source, GPUTarget("hip", target, 64), dict(options))
