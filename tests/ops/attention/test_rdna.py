"""What the portable pipeline does only on RDNA, which is short of registers."""

import pytest

import pytile as pt
from benchmarks.amd_loops import hot_loops
from pytile.ops import FmhaForward
from tests.ops.attention.checks import check, qkv
from tests.support import BF16, on


@pytest.mark.parametrize(("where", "size"), [("gfx1100", 256), ("gfx1201", 192)], indirect=["where"])
def test_large_heads_of_a_group_take_turns_at_each_step(where, size):
    check(where, FmhaForward(causal="bottom_right"), *qkv(35, 40, size, batch=1, heads=(3, 1)))


@on("gfx1201")
def test_heads_that_a_mask_tells_apart_keep_their_own_steps(where):
    spec = FmhaForward(mask=lambda batch, head, query, key: query // 16 == head)
    check(where, spec, *qkv(40, 20, 32, batch=1, heads=(2, 1)))


def test_a_large_head_neither_spills_nor_waits_for_all_its_loads(compiles):
    compiles("gfx1100")
    q = pt.TensorSpec((4, 16, 4099, 192), BF16)
    plan = FmhaForward(causal=True, target="gfx1100").plan(q, q, q)
    (loop,) = hot_loops(plan.compile().assembly).values()
    assert not loop.waits_for_all_loads and not plan.compile().resources.spills
