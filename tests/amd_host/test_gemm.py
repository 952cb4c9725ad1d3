"""The generated AMD source, run on the CPU and compared with float64."""

import contextlib

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from pytile.runtime import staging
from pytile.targets import TARGETS, instructions
from tests.support import (
    BF16,
    COMP_V3,
    F16,
    F32,
    Where,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    f64,
    fp32_steps,
    gelu,
    normal,
    operands,
    product,
    unit,
)

AMD = [name for name, target in TARGETS.items() if target.vendor == "amd"]
TYPED = [(name, dtype) for name in AMD for dtype in TARGETS[name].operand_dtypes]
ORDERS = ("CF", "CC", "FC", "FF")


def on_host(*targets):
    return pytest.mark.parametrize("where", [f"host:{name}" for name in targets], indirect=True)


def check(where, spec, m, n, k, dtype, orders):
    dtype = np.dtype(dtype.name)
    if dtype == np.int8:
        random = np.random.default_rng(0)
        a, b = (np.asarray(random.integers(-128, 128, s, dtype), order=o) for s, o in zip([(m, k), (k, n)], orders))
        np.testing.assert_array_equal(where(spec, a, b), a.astype(np.int64) @ b)
    else:
        where.check(spec, *operands(m, n, k, dtype, orders), dtype=BF16 if dtype.itemsize == 1 else dtype)


@pytest.mark.parametrize(("target", "dtype"), TYPED, ids=lambda value: getattr(value, "name", value))
def test_the_default_gemm_is_right(target, dtype):
    check(Where(f"host:{target}"), Gemm(), 100, 72, 208, dtype, "CF")


@pytest.mark.parametrize(("target", "dtype"), TYPED, ids=lambda value: getattr(value, "name", value))
def test_comp_v3_is_right_on_ragged_sizes(target, dtype):
    check(Where(f"host:{target}"), COMP_V3, 67, 93, 131, dtype, ORDERS[TYPED.index((target, dtype)) % 4])


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (name, instruction)
        for name, dtype in TYPED
        for instruction in instructions(TARGETS[name], dtype)
        if instruction.family == "mfma" and instruction.shape[0] == 16
        if name == "gfx942" or instruction not in instructions(TARGETS["gfx942"], dtype)
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_small_mfma_is_right(target, instruction):
    spec = Gemm(
        shape=pt.TileGemmShape((32, 32, max(64, instruction.shape[2])), (1, 1, 1), instruction.shape), target=target
    )
    a = pt.TensorSpec((64, 64), np.dtype(instruction.dtype.name))
    assert f"__builtin_amdgcn_{instruction.name}(" in spec.plan(a, a).source
    check(Where(f"host:{target}"), spec, 40, 48, 80, instruction.dtype, "CF")


@on_host("gfx942", "gfx1201")
@pytest.mark.parametrize("orders", ORDERS[1:])
def test_each_layout_is_right_with_whole_vectors(where, orders):
    where.check(COMP_V3, *operands(72, 80, 104, orders=orders), order=orders[0])


@on_host("gfx942")
def test_the_default_for_a_large_problem_is_right(where):
    large = pt.TensorSpec((4096, 4096), F16)
    chosen = where.spec(Gemm()).plan(large, large).spec
    where.check(chosen.replace(traits=pt.TileGemmTraits()), *operands(264, 136, 200))


@on_host("gfx942", "gfx1100")
def test_a_batch_is_right(where):
    where.check(COMP_V3, *operands(70, 130, 40, batch=(3,)))


@on_host("gfx942")
def test_persistent_blocks_take_several_tiles(where):
    a, b = operands(200, 200, 40)
    assert_product(where.crowded(COMP_V3.replace(traits=pt.TileGemmTraits(persistent=True)), a, b), a, b)


@on_host(*AMD)
def test_a_fused_chain_is_right(where):
    chain = (
        ep.ScaleScalarOp("alpha")
        >> ep.CastAndStoreToLdsOp(dtype=F32)
        >> ep.LoadFromLdsOp()
        >> ep.ElementwiseOp(lambda c, bias, residual: lang.gelu(c + bias) + residual)
        >> ep.StoreOp()
        >> ep.MoveWindowsOp()
    )
    (a, b), bias, residual = operands(70, 88, 50), normal(88, dtype=F32), normal(70, 88, dtype=BF16)
    out = where(COMP_V3.replace(epilogue=chain), a, b, alpha=0.5, bias=bias, residual=residual)
    exact, slack = product(a, b)
    expected = gelu(0.5 * exact + f64(bias)) + f64(residual)
    assert_close(out, expected, slack + fp32_steps(exact, bias, residual))


@pytest.mark.parametrize(("op", "combine"), [("atomic_add", np.add), ("atomic_max", np.maximum)])
@pytest.mark.parametrize(("target", "dtype"), [("gfx90a", F32), ("gfx942", F16), ("gfx1201", BF16)], ids=str)
def test_atomic_stores_combine_with_what_is_there(target, dtype, op, combine):
    chain = ep.CastAndStoreToLdsOp(dtype=F32) >> ep.LoadFromLdsOp() >> ep.StoreOp(op) >> ep.MoveWindowsOp()
    (a, b), out = operands(70, 67, 40), among_sentinels(70, 67, dtype=dtype)
    out[...] = before = normal(70, 67, dtype=dtype)
    Where(f"host:{target}")(COMP_V3.replace(epilogue=chain), a, b, out=out)
    exact, slack = product(a, b)
    assert_close(out, combine(exact, f64(before)), slack + unit(dtype) * np.abs(exact))
    assert_only_wrote(out)


@on_host("gfx942", "gfx1100")
def test_reversed_and_broadcast_operands_are_right(where):
    a, b = operands(70, 72, 96)
    where.check(COMP_V3, a[::-1, ::-2], np.broadcast_to(b[:48, :1], (48, 72)))


@on_host("gfx942", "gfx1201")
def test_rows_that_lie_gigabytes_apart_are_right(where, monkeypatch):
    # Staging would touch every page between the rows, so the kernel reads the array where it is.
    a = np.lib.stride_tricks.as_strided(np.empty(2**31 + 64, F16), (3, 64), (2**31, 2))
    a[...], b = normal(3, 64), normal(64, 40)

    def in_place(device, arrays, written, stream):
        spans = [(address + layout.extent[0], address + layout.extent[1]) for layout, address in arrays.values()]
        monkeypatch.setattr(device, "spans", lambda: spans)
        return contextlib.nullcontext({name: address for name, (_, address) in arrays.items()})

    monkeypatch.setattr(staging, "on_device", in_place)
    assert_product(where(COMP_V3, a, b), a, b)
