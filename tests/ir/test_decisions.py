"""What the passes settle for the target's instructions, so that the printer has nothing to decide."""

import pytest

import pytile as pt
from pytile import lang
from pytile.core.evaluation import evaluate
from pytile.core.index import same
from pytile.ir import ops
from pytile.ir.walk import walk
from pytile.kernel.plan import kernel_of
from tests.amd_host.kernels import through_lds
from tests.support import F16, F32


def ops_of(kind, spec, target, *args, **kwargs):
    return [
        op
        for op in walk(kernel_of(spec.replace(target=target).plan(*args, **kwargs)).program.main.body)
        if isinstance(op, kind)
    ]


@pt.kernel(grid=4, warps=1, makes={"out": "x"})
def copy_rows(x, out: pt.Out, width: pt.Const, masked: pt.Const):
    source, result = (view if masked else view.in_bounds(0, 1) for view in (x, out))
    tile = lang.load_tile(lang.make_tile_window(source, (width,), (lang.block_id(), 0)))
    lang.store_tile(lang.make_tile_window(result, (width,), (lang.block_id(), 0)), tile)


@pytest.mark.parametrize(
    ("target", "rows", "strides", "buffered"),
    [
        ("gfx942", 4, None, True),
        ("gfx942", 4, (-512, 1), False),
        ("gfx942", 2**21, None, False),
        ("gfx1201", 4, None, True),
        ("sm_90", 4, None, False),
    ],
)
def test_a_buffer_serves_a_small_forward_array_where_ranges_are_checked(target, rows, strides, buffered):
    [load] = ops_of(ops.Load, copy_rows, target, pt.TensorSpec((rows, 512), F16, strides), width=512, masked=True)
    assert load.access.buffered == buffered


@pytest.mark.parametrize(
    ("width", "masked", "load_has_one", "store_has_one"),
    [(512, False, True, False), (64, False, True, True), (64, True, False, False)],
)
def test_no_masked_access_and_no_store_of_words_has_a_scalar_offset(width, masked, load_has_one, store_has_one):
    load, store = ops_of(
        ops.Load | ops.Store, copy_rows, "gfx942", pt.TensorSpec((4, 512), F16), width=width, masked=masked
    )
    assert [not same(op.access.scalar_offset, 0) for op in (load, store)] == [load_has_one, store_has_one]


def test_amd_waits_for_instructions_and_copies_to_one_address_for_each_warp():
    x = pt.TensorSpec((32, 64), F32)
    # A group is 16 x 64 words, of which an instruction of two waves copies 128.
    assert [op.instructions for op in ops_of(ops.WaitGroups, through_lds, "gfx942", x)] == [8, 0]
    for copy in ops_of(ops.AsyncCopy, through_lds, "gfx942", x):
        assert repr(copy.destination.offset - copy.warp_destination) == "lane"
    assert [op.instructions for op in ops_of(ops.WaitGroups, through_lds, "sm_80", x)] == [None, None]
    assert [op.warp_destination for op in ops_of(ops.AsyncCopy, through_lds, "sm_80", x)] == [None, None]


@pt.kernel(grid=1, warps=12)
def in_teams(x: pt.InOut):
    lang.block_sync_lds()
    with lang.role("few", 4, registers=40):
        with lang.role("alone", 1):
            lang.block_sync_lds()
        with lang.role("pair", 2):
            lang.block_sync_lds()
    with lang.role("many", 4, copies=2, registers=232):
        lang.block_sync_lds()


def test_each_team_of_several_warps_has_a_barrier_of_its_own():
    x = pt.TensorSpec((1,), F32)
    block, alone, pair, many = (op.number for op in ops_of(ops.Barrier, in_teams, "sm_90", x))
    assert (block, alone, pair) == (0, None, 1)
    assert [evaluate(many, dict.fromkeys(many.variables, team)) for team in (0, 1)] == [2, 3]


def test_a_role_raises_its_registers_if_it_wants_more_than_the_launch_starts_with():
    roles = ops_of(ops.Role, in_teams, "sm_90", pt.TensorSpec((1,), F32))
    assert [role.name for role in roles if role.raises_registers] == ["many"]


def test_more_teams_than_barriers_are_refused():
    @pt.kernel(grid=1, warps=32, target="sm_90")
    def pairs(x: pt.InOut, teams: pt.Const):
        with lang.role("pair", 2, copies=teams):
            lang.block_sync_lds()

    assert "pt_team_sync" in pairs.plan(pt.TensorSpec((1,), F32), 15).source
    with pytest.raises(pt.SpecError, match=r"test_decisions.py:\d+: .*16 teams each need a barrier"):
        pairs.plan(pt.TensorSpec((1,), F32), 16)
