"""Atomic adds of 16-bit floats go in pairs where they can, and an integer maximum is one instruction."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import BF16, F16, among_sentinels, assert_only_wrote, on


@pt.kernel(grid=lambda x: x.shape[0], warps=1)
def combine(x, out: pt.InOut, op: pt.Const = "atomic_add"):
    tile = lang.load_tile(lang.make_tile_window(x, (8, 64), (lang.block_id(), 0, 0)))
    lang.update_tile(lang.make_tile_window(out, (8, 64)), tile, op)


@on("gfx942", "host:gfx90a", "host:gfx942", "host:gfx1201")
@pytest.mark.parametrize(("dtype", "columns"), [(F16, 62), (BF16, 62), (F16, 61)], ids=str)
def test_sums_are_right_in_pairs_and_where_an_edge_cuts_one(where, dtype, columns):
    x = np.random.default_rng(0).integers(-20, 20, (3, 7, columns)).astype(dtype)
    out = among_sentinels(7, columns, dtype=dtype)
    out[...] = 1
    is_paired = "pt_atomic_add_pair" in where.spec(combine).plan(x, out).source
    assert is_paired == (columns % 2 == 0 and not where.target.startswith("sm_"))
    where(combine, x, out)
    assert np.array_equal(out, 1 + x.sum(0))
    assert_only_wrote(out)


@on("host:gfx942")
def test_an_integer_maximum_is_signed(where):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 8, 64), np.int32)
    out = np.full((8, 64), -(2**31), np.int32)
    where(combine, x, out, "atomic_max")
    assert np.array_equal(out, x.max(0))


@pytest.mark.parametrize(("dtype", "instruction"), [("int32", "smax"), ("float32", "cmpswap")])
def test_only_an_integer_maximum_is_left_to_the_hardware(instructions, dtype, instruction):
    counts = instructions(
        combine, "gfx942", pt.TensorSpec((3, 8, 64), dtype), pt.TensorSpec((8, 64), dtype), "atomic_max"
    )
    assert {name for name in counts if "atomic" in name} == {f"global_atomic_{instruction}"}
