"""The ops that look across neighbouring columns: RotaryOp, QuantizeOp and ReduceOp by blocks."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm, GroupedGemm
from tests.gemm.formats import float8_of, skip_without_float8
from tests.support import (
    BF16,
    COMP_V3,
    F32,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    normal,
    on,
    on_hopper,
    operands,
)

E4M3, INT8 = np.dtype(pt.float8_e4m3fn), np.dtype(np.int8)
ENDS = np.array([10, 10, 47, 65], np.int32)


def exact_operands(m, n, k=32, batch=()):
    """Their product is exact in fp32, in any order, so that codes can be compared bit for bit."""
    rng = np.random.default_rng([m, n, k])
    a, b = rng.integers(-8, 9, (*batch, m, k)), rng.integers(-8, 9, (n, k))
    return (a / 4).astype(BF16), (b / 8).astype(BF16).T


def grouped_product(a, b):
    result = np.zeros((len(a), b.shape[-1]))
    for group, (start, end) in enumerate(zip([0, *ENDS], ENDS)):
        result[start:end] = f64(a[start:end]) @ f64(b[group])
    return result


# ---- RotaryOp ----


def angles(*shape):
    angle = 3 * normal(*shape, dtype=F32)
    return {"cos": among_nan(np.cos(angle)), "sin": among_nan(np.sin(angle))}


def rotated(x, cos, sin, pairing="halves"):
    """As complex numbers."""
    turn = (f64(cos) + 1j * f64(sin))[..., None, :]
    heads = x.reshape(*x.shape[:-1], -1, 2 * turn.shape[-1])
    if pairing == "interleaved":
        return (np.ascontiguousarray(heads).view(complex) * turn).view(float).reshape(x.shape)
    first, second = np.split(heads, 2, -1)
    turned = (first + 1j * second) * turn
    return np.concatenate([turned.real, turned.imag], -1).reshape(x.shape)


def rotary(head_size, pairing="halves", **fields):
    return ep.RotaryOp("cos", "sin", head_size, pairing, **fields)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    ("head_size", "pairing"),
    [(32, "halves"), (80, "halves"), (256, "halves"), (96, "interleaved"), (64, "interleaved")],
)
def test_heads_are_rotated(where, head_size, pairing):
    (a, b), tables = operands(37, 3 * head_size, 32), angles(37, head_size // 2)
    gemm, out = Gemm(epilogue=rotary(head_size, pairing)), among_sentinels(37, 3 * head_size)
    expected = rotated(f64(a) @ f64(b), **tables, pairing=pairing)
    assert_close(where(gemm, a, b, out=out, **tables), expected, 1e-4)
    assert_only_wrote(out)
    np.testing.assert_allclose(gemm.reference(a, b, **tables), expected, atol=1e-9)


@on("host:gfx942", "sm_90")
def test_a_fused_qkv_takes_the_tables_of_transformers(where):
    a, b = exact_operands(9, 192, batch=(2,))
    bias = normal(192)
    cos, sin = (np.concatenate([table, table], -1).astype(BF16) for table in angles(1, 9, 32).values())
    gemm = Gemm(epilogue=ep.ElementwiseOp(lambda c, bias: c + bias) >> rotary(64, columns=128))
    x = (f64(a) @ f64(b) + bias).reshape(2, 9, 3, 64)
    expected = x * f64(cos)[:, :, None] + np.concatenate([-x[..., 32:], x[..., :32]], -1) * f64(sin)[:, :, None]
    expected[:, :, 2] = x[:, :, 2]
    assert_close(where(gemm, a, b, bias=bias, cos=cos, sin=sin), expected.reshape(2, 9, 192), 1e-4)
    np.testing.assert_allclose(gemm.reference(a, b, bias=bias, cos=cos, sin=sin), expected.reshape(2, 9, 192))


@on("gfx1201", "sm_90")
def test_positions_gather_the_tables_under_groups(where):
    a, b, tables = normal(70, 32), normal(4, 64, 32).mT, angles(20, 16)
    positions = np.random.default_rng(0).integers(0, 20, 70)
    given = {"cos": pt.Gathered(tables["cos"], positions), "sin": pt.Gathered(tables["sin"].repeat(2, -1), positions)}
    gemm = GroupedGemm(epilogue=rotary(32, "interleaved"))
    expected = rotated(grouped_product(a, b), tables["cos"][positions], tables["sin"][positions], "interleaved")
    assert_close(where(gemm, a, b, offsets=ENDS, **given), expected, 1e-4)
    np.testing.assert_allclose(gemm.reference(a, b, offsets=ENDS, **given), expected, atol=1e-9)


@on("sm_80", "sm_90")
def test_a_quantized_weight_is_rotated_after_a_split(where):
    a, weight, tables = normal(5, 512), pt.quantize(normal(128, 512).T, pt.int4, (128, 1)), angles(5, 64)
    expected = rotated(f64(a) @ f64(weight.dequantize()), **tables)
    for split_k in (1, 2):
        assert_close(where(Gemm(epilogue=rotary(128), split_k=split_k), a, weight, **tables), expected, 1e-3)


@pytest.mark.parametrize("pairing", ["halves", "interleaved"])
def test_hopper_rotates_in_registers_and_stores_by_tma(pairing):
    (a, b), tables = operands(128, 256, 64), angles(128, 64)
    plan = Gemm(epilogue=rotary(128, pairing), split_k=1, target="sm_90").plan(a, b, **tables)
    steps = [line.split("(")[0].strip() for line in plan.ir.splitlines() if "rotary.py" in line]
    assert "Load" in steps and not {"Store", "Shuffle", "Barrier"} & set(steps)
    assert "BulkStore" in plan.ir


# ---- QuantizeOp ----


def float8(where):
    skip_without_float8(where, "fp8")
    return float8_of(where.target)


def largest_code(dtype):
    return {"int8": 127, "float8_e4m3fn": 448, "float8_e4m3fnuz": 240}[dtype.name]


def scales_for(shape, block, order="C"):
    counts = [-(-length // size) for length, size in zip(shape[-2:], block)]
    return among_sentinels(*shape[:-2], *counts, dtype=F32, order=order)


def assert_quantized(codes, scales, values, dtype, block):
    """Bit for bit what `pt.quantize` gives, whose rule is spelt out for the scales."""
    assert codes.dtype == dtype
    wanted = pt.quantize(values.astype(F32), dtype, block)
    np.testing.assert_array_equal(f64(pt.Quantized(codes, scales, block=block).dequantize()), f64(wanted.dequantize()))
    np.testing.assert_allclose(
        scales[..., 0, 0], abs(values[..., : block[0], : block[1]]).max((-2, -1)) / largest_code(dtype), 1e-6
    )


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    ("dtype", "block", "split_k"), [(E4M3, (1, 128), 1), (INT8, (1, 24), 1), (E4M3, (128, 128), 1), (INT8, (32, 1), 2)]
)
def test_ragged_blocks_ignore_the_padding(where, dtype, block, split_k):
    dtype = float8(where) if dtype == E4M3 else dtype
    a, b = exact_operands(133, 144, 128)
    values, scales = abs(f64(a) @ f64(b)) - 64, scales_for((133, 144), block, "F")
    chain = ep.ElementwiseOp(lambda c: abs(c) - 64) >> ep.QuantizeOp(dtype, block)  # padding would be the largest
    gemm = Gemm(epilogue=chain, split_k=split_k)
    codes = where(gemm, a, b, scales=scales)
    assert_quantized(codes, scales, values, dtype, block)
    assert_only_wrote(scales)
    unrounded = gemm.reference(a, b, scales=scales)
    assert (abs(f64(codes) - unrounded) <= (1.001 if dtype == INT8 else abs(unrounded) / 15.9 + 2**-9)).all()


@on("host:gfx942", "sm_90")
@pytest.mark.parametrize("pairing", ["halves", "interleaved"])
def test_experts_gate_and_then_quantize(where, pairing):
    a, rows = exact_operands(40, 8)[0], np.random.default_rng(0).integers(0, 40, 70)
    b = exact_operands(320, 8, batch=(4,))[0].mT
    sums = grouped_product(a[rows], b)
    gate, up = np.split(sums, 2, -1) if pairing == "halves" else (sums[:, ::2], sums[:, 1::2])
    chain = ep.GatedOp(lambda gate, up: lang.maximum(gate, up) + up, pairing) >> ep.QuantizeOp(float8(where), 128)
    scales = scales_for((70, 160), (1, 128))
    codes = where(GroupedGemm(epilogue=chain), pt.Gathered(a, rows), b, offsets=ENDS, scales=scales)
    assert_quantized(codes, scales, np.maximum(gate, up) + up, float8(where), (1, 128))
    assert_only_wrote(scales)


@on_hopper
def test_codes_feed_the_next_gemm(where):
    (a, b), scales = exact_operands(20, 256), np.empty((20, 2), F32)
    hidden = pt.Quantized(
        where(Gemm(epilogue=ep.QuantizeOp(float8(where), 128)), a, b, scales=scales), scales, block=(1, 128)
    )
    weight = pt.quantize(normal(64, 256).T, float8(where), (128, 128))
    assert_close(where(Gemm(), hidden, weight), f64(hidden.dequantize()) @ f64(weight.dequantize()), 0.5)


@on("gfx942")
def test_zeros_infinities_and_powers_of_two(where):
    a, b = exact_operands(4, 64)
    a[0], bias = 0, np.zeros((4, 64), F32)
    bias[1, 3], bias[2, 40] = np.inf, np.nan
    scales = np.empty((4, 2), pt.float8_e8m0fnu)
    gemm = Gemm(epilogue=ep.ElementwiseOp(lambda c, bias: c + bias) >> ep.QuantizeOp(float8(where), 32))
    codes = where(gemm, a, b, bias=bias, scales=scales)
    values = (f64(a) @ f64(b) + bias).reshape(4, 2, 32)
    amax = np.where(np.isfinite(values).all(-1), abs(values).max(-1), np.nan)
    wanted = 2 ** np.ceil(np.log2(np.maximum(amax / largest_code(float8(where)), 2.0**-126)))
    np.testing.assert_array_equal(f64(scales), wanted)
    unrounded = np.nan_to_num(values / wanted[..., None]).reshape(4, 64)
    np.testing.assert_array_equal(f64(codes), f64(unrounded.astype(float8(where))))
    np.testing.assert_allclose(gemm.reference(a, b, bias=bias, scales=scales), unrounded)


@on("gfx942")
def test_codes_of_integer_sums_cross_lds_unharmed(where):
    a, b = ((8 * f64(each)).astype(np.int8) for each in exact_operands(20, 64))
    scales = np.empty((20, 2), F32)
    quantize = ep.QuantizeOp(float8(where), 32)
    gemm = Gemm(epilogue=quantize >> ep.CShuffleEpilogue())
    assert_quantized(where(gemm, a, b, scales=scales), scales, f64(a) @ f64(b), float8(where), (1, 32))
    references = [spec.reference(a, b, scales=scales) for spec in (gemm, Gemm(epilogue=quantize))]
    np.testing.assert_array_equal(*references)


# ---- ReduceOp ----


def by_blocks(ufunc, values, block):
    return ufunc.reduceat(values, np.arange(0, values.shape[-1], block), -1)


@on("gfx942", "sm_90")
def test_blocks_are_reduced_in_the_one_launch(where):
    a, b = exact_operands(37, 200, batch=(2,))
    chain = ep.ReduceOp("sum", "squares", lambda c: c * c, -1, 64) >> ep.ReduceOp(
        "min", "least", lambda c: c + 99, -1, 16
    )
    chain >>= ep.ReduceOp("atomic_max", "most", axis=-1, block=150)
    outputs = {"squares": scales_for((2, 37, 200), (1, 64)), "least": scales_for((2, 37, 200), (1, 16), "F")}
    outputs["most"] = np.full((2, 37, 2), 9, F32)
    gemm, values = Gemm(epilogue=chain), f64(a) @ f64(b)
    assert_close(where(gemm, a, b, **outputs), values, 0)
    np.testing.assert_allclose(outputs["squares"], by_blocks(np.add, values**2, 64), 1e-6)
    np.testing.assert_array_equal(outputs["least"], by_blocks(np.minimum, values + 99, 16))
    np.testing.assert_array_equal(outputs["most"], np.maximum(9, by_blocks(np.maximum, values, 150)))
    assert_only_wrote(outputs["least"])
    assert where.spec(gemm).plan(a, b, **outputs).workspace_bytes == 0


@on("gfx942", "sm_90")
def test_blocks_are_reduced_under_groups(where):
    a, b = exact_operands(70, 8)[0], exact_operands(104, 8, batch=(4,))[0].mT
    chain = ep.ReduceOp("max", "most", axis=-1, block=48) >> ep.ReduceOp("atomic_add", "total", axis=-1, block=80)
    most, total = np.empty((70, 3), F32), np.ones((70, 2), F32)
    where(GroupedGemm(epilogue=chain), a, b, offsets=ENDS, most=most, total=total)
    np.testing.assert_array_equal(most, by_blocks(np.maximum, grouped_product(a, b), 48))
    np.testing.assert_array_equal(total, 1 + by_blocks(np.add, grouped_product(a, b), 80))


# ---- Together ----


@on("gfx942", "sm_90")
def test_all_three_under_stream_k(where):
    a, b = exact_operands(70, 384, 256)
    turns = np.random.default_rng(0).integers(-1, 2, (2, 70, 16)).astype(F32)
    chain = rotary(32) >> ep.ReduceOp("max", "most", abs, -1, 64) >> ep.StoreOp(to="plain") >> ep.QuantizeOp(INT8, 128)
    most, scales, plain = np.empty((70, 6), F32), np.empty((70, 3), F32), np.empty((70, 384), F32)
    gemm = Gemm(epilogue=chain, partitioner=pt.StreamKTilePartitioner())
    codes = where.crowded(gemm, a, b, cos=turns[0], sin=turns[1], most=most, scales=scales, plain=plain)
    values = rotated(f64(a) @ f64(b), *turns)
    np.testing.assert_array_equal(plain, values)
    np.testing.assert_array_equal(most, by_blocks(np.maximum, abs(values), 64))
    assert_quantized(codes, scales, values, INT8, (1, 128))


@on("gfx942")
def test_a_vector_and_lists(where):
    (a, b), tables = operands(3, 64, 32), angles(3, 16)
    chain, expected = rotary(32) >> ep.ReduceOp("max", "most", axis=-1, block=32), rotated(f64(a) @ f64(b), **tables)
    most = np.empty((3, 2), F32)
    first = {name: table[0] for name, table in tables.items()}
    assert_close(where(Gemm(epilogue=chain), a[0], b, most=most[0], **first), expected[0], 1e-4)
    rest = {name: [table[1:]] for name, table in tables.items()}
    assert_close(where(GroupedGemm(epilogue=chain), [a[1:]], [b], most=[most[1:]], **rest)[0], expected[1:], 1e-4)
    np.testing.assert_allclose(most, by_blocks(np.maximum, expected, 32), atol=1e-4)


class ScaleBlocksAndSwap(ep.EpilogueOp):
    """Multiplies each block of 4 x 24 by a factor, and exchanges the halves of each 16 columns."""

    is_value_op = True

    def declare_keywords(self):
        return [ep.Keyword("factors", "input", block=(4, 24))]

    def declare_slice_multiple(self):
        return 1, 16

    def __call__(self, ctx):
        (rows, columns), (down, across) = ctx.tile.shape, ctx.own_window("factors").lengths
        blocks = lang.reshape(ctx.tile, (down, rows // down, across, columns // across))
        factors = lang.load_tile(ctx.own_window("factors"), like=lang.reduce(blocks, "max", (1, 3)))
        scaled = lang.reshape(blocks * lang.reshape(factors, (down, 1, across, 1)), (rows, columns // 16, 2, 8))
        ctx.tile = lang.reshape(lang.join(lang.split(scaled, 2, 2)[::-1], 2), (rows, columns))


@on("gfx942")
def test_an_op_of_ones_own(where):
    (a, b), factors = exact_operands(20, 96), normal(5, 4, dtype=F32)
    scaled = (f64(a) @ f64(b)) * factors.repeat(4, 0).repeat(24, 1)
    gemm, expected = Gemm(epilogue=ScaleBlocksAndSwap()), scaled.reshape(20, 6, 2, 8)[:, :, ::-1].reshape(20, 96)
    assert_close(where(gemm, a, b, factors=factors), expected, 1e-5)
    np.testing.assert_allclose(gemm.reference(a, b, factors=factors), expected)


# ---- Refusals ----

A, B = exact_operands(8, 128)
SCALES = np.empty((8, 1), F32)
QUANTIZE = ep.QuantizeOp(INT8, 128)


def call(chain, *operands, spec=Gemm(), **keywords):  # noqa: B008
    return spec.replace(epilogue=chain, target="gfx942")(*(operands or (A, B)), **keywords)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: rotary(7), "positive even"),
        (lambda: rotary(64, columns=96), "whole heads"),
        (lambda: call(rotary(96), **angles(8, 48)), "multiple of head_size=96"),
        (lambda: Gemm(epilogue=rotary(96)).reference(A, B, **angles(8, 48)), "multiple of head_size=96"),
        (lambda: call(rotary(64, columns=192), **angles(8, 32)), "that or more"),
        (lambda: call(rotary(64), **angles(8, 16)), "last axis must be 32 or 64"),
        (lambda: call(rotary(64), **angles(9, 32)), "does not broadcast"),
        (lambda: call(rotary(64), cos=1.0, sin=0.0), "must be an array"),
        (lambda: call(rotary(64) >> ep.GatedOp(max_of)), "do that after it"),
        (lambda: call(QUANTIZE, spec=COMP_V3, scales=SCALES), "multiples of 1 and 128; give such a tile"),
        (lambda: call(ep.QuantizeOp(INT8, 4096), scales=SCALES), "no tile holds"),
        (lambda: ep.QuantizeOp(pt.int4, 32), "pt.quantize"),
        (lambda: ep.QuantizeOp(INT8, (1, 0)), "share a scale"),
        (lambda: call(QUANTIZE, scales=np.empty((8, 2), F32)), r"has \(8, 1\) blocks"),
        (lambda: call(QUANTIZE, scales=SCALES.astype(BF16)), "array of float32"),
        (lambda: call(QUANTIZE, spec=Gemm(out_dtype=BF16), scales=SCALES), "but out_dtype is bfloat16"),
        (lambda: call(QUANTIZE, scales=SCALES, out=np.empty((8, 128), F32)), "but out is float32"),
        (lambda: call(QUANTIZE >> ep.StoreOp("add") >> ep.MoveWindowsOp(), scales=SCALES), "old ones"),
        (lambda: ep.ReduceOp("sum", "to", block=8), "give axis=-1"),
        (lambda: pt.ops.ConvForward(epilogue=QUANTIZE), "use Gemm or GroupedGemm"),
        (
            lambda: call(
                ep.QuantizeOp(INT8, (8, 128)), A, B[None], spec=GroupedGemm(), offsets=ENDS[:1] - 2, scales=SCALES[:1]
            ),
            "blocks of one row",
        ),
    ],
)
def test_what_cannot_work_is_refused(mistake, message):
    with pytest.raises(pt.SpecError, match=message):
        mistake()


def max_of(gate, up):
    return lang.maximum(gate, up)
