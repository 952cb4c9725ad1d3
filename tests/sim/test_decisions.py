"""What the passes decide is checked: each kernel runs as lowered, and is refused once a decision is spoilt."""

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.core.index import same
from pytile.ir import ops, passes
from pytile.ir.values import lane_variable, warp_variable
from pytile.ir.walk import map_ops
from pytile.lang import load_tile, store_tile
from tests.sim.twins import LINE, ROW, X, kernel, row
from tests.support import F32

ROWS = np.arange(4 * ROW, dtype="float32").reshape(4, ROW)
LANE, WAVE = lane_variable(64), warp_variable(2)


@pytest.fixture
def spoil(monkeypatch):
    """From the call on, the last pass also applies `change` to each op of a kind."""
    last_pass = passes.settle_roles

    def spoil(kind, change):
        def spoilt(launch, target):
            return map_ops(last_pass(launch, target), lambda op: change(op) if isinstance(op, kind) else op)

        monkeypatch.setattr(passes, "settle_roles", spoilt)

    return spoil


def setting(**fields):
    return lambda op: attrs.evolve(op, **fields)


def setting_access(**fields):
    return lambda op: attrs.evolve(op, access=attrs.evolve(op.access, **fields))


def refused(error, words):
    return pytest.raises(error, match=rf"{LINE}.*{words}.* a bug in pytile")


def copy_two_rows_ahead(second_copiers=2):
    """Waits for one copy while another, which only the first `second_copiers` waves make, is in flight."""

    @kernel("gfx942")
    def copy(x, out: pt.Out):
        first, second = (row(lang.allocate_lds((1, ROW), F32)) for _ in range(2))
        lang.async_load_tile(first, row(x, 0), first.distribution)
        lang.commit_group("copy")
        with lang.when(lang.warp_id() < second_copiers):
            lang.async_load_tile(second, row(x, 1), second.distribution)
        lang.commit_group("copy")
        lang.wait_group("copy", 1)
        store_tile(row(out), load_tile(first))
        lang.wait_group("copy")

    return copy(ROWS, 0 * X)


@pytest.mark.parametrize(("second_copiers", "most"), [(2, 1), (1, 0)])
def test_a_wait_may_leave_only_the_instructions_that_each_wave_issued_later(spoil, second_copiers, most):
    assert np.array_equal(copy_two_rows_ahead(second_copiers), ROWS[:1])
    spoil(ops.WaitGroups, lambda op: attrs.evolve(op, instructions=op.pending * most))
    assert np.array_equal(copy_two_rows_ahead(second_copiers), ROWS[:1])
    spoil(ops.WaitGroups, lambda op: attrs.evolve(op, instructions=op.pending * (most + 1)))
    with refused(pt.RaceError, rf"leaves {most + 1} instructions in flight, .* wave \d has issued only {most} since"):
        copy_two_rows_ahead(second_copiers)


def test_the_count_of_the_asynchronous_pipeline_has_no_room_to_spare(spoil):
    def multiply():
        a = np.ones((128, 256), "float16")
        shape = pt.TileGemmShape((128, 128, 32), (2, 2, 1), (32, 32, 16))
        return pt.ops.Gemm(shape=shape, pipeline=pt.GemmPipelineAsync(stages=3), target="gfx942")(a, a.T)

    assert (multiply() == 256).all()
    spoil(ops.WaitGroups, lambda op: attrs.evolve(op, instructions=op.instructions + 1) if op.pending else op)
    with pytest.raises(pt.RaceError, match="instructions in flight"):
        multiply()


@pytest.mark.parametrize(
    "change",
    [setting(warp_destination=0), setting(warp_destination=None)],
    ids=["the same for both waves", "each lane's own"],
)
def test_a_copy_must_land_where_it_is_meant_to(spoil, change):
    assert np.array_equal(copy_two_rows_ahead(), ROWS[:1])
    spoil(ops.AsyncCopy, change)
    with refused(pt.SimulationError, r"would land at element \d+ of its buffer, and not at \d+"):
        copy_two_rows_ahead()


def sum_rows(x=ROWS, masked=False):
    @kernel("gfx942")
    def add(x, out: pt.Out):
        total = lang.make_tile(row(x).distribution, F32, fill=0)
        for top in lang.range(x.shape[0]):
            total += load_tile(row(x if masked else x.in_bounds(0, 1), top))
        store_tile(row(out.in_bounds(0, 1)), total)

    return add(x, 0 * X)


def test_the_pass_gives_that_loop_a_scalar_offset(spoil):
    loads = []
    spoil(ops.Load, lambda op: loads.append(op.access) or op)
    assert np.array_equal(sum_rows(), ROWS.sum(0, keepdims=True))
    assert [access.buffered and not same(access.scalar_offset, 0) for access in loads] == [True]


@pytest.mark.parametrize(
    ("kind", "scalar", "masked", "error", "words"),
    [
        (ops.Load, -1, False, pt.OutOfBoundsError, "the scalar part of the offset into x is -1"),
        (ops.Load, 1, False, pt.OutOfBoundsError, "a lane's own part of the offset into x is -1"),
        (ops.Load, -WAVE, False, pt.OutOfBoundsError, "the scalar part of the offset into x is -1"),
        (ops.Load, 65 * WAVE, False, pt.OutOfBoundsError, "a lane's own part of the offset into x is -1"),
        (ops.Load, LANE, False, pt.SimulationError, "first lane, but block 0, wave 0, lane 1 has another value"),
        (ops.Load, 1, True, pt.SimulationError, "a masked access to x has a scalar offset"),
        (ops.Store, 1, False, pt.SimulationError, "a store of 4 bytes to out has a scalar offset"),
    ],
)
def test_a_scalar_offset_must_be_one_that_the_hardware_can_add(spoil, kind, scalar, masked, error, words):
    assert np.array_equal(sum_rows(masked=masked), ROWS.sum(0, keepdims=True))
    spoil(kind, setting_access(scalar_offset=scalar, mask_parts=()))
    with refused(error, words):
        sum_rows(masked=masked)


def test_a_scalar_offset_may_differ_between_waves(spoil):
    spoil(ops.Load, setting_access(scalar_offset=64 * WAVE))
    assert np.array_equal(sum_rows(), ROWS.sum(0, keepdims=True))


def test_a_pointer_takes_no_scalar_offset(spoil):
    spoil(ops.Load, setting_access(buffered=False, scalar_offset=0))
    assert np.array_equal(sum_rows(), ROWS.sum(0, keepdims=True))
    spoil(ops.Load, setting_access(buffered=False))
    with refused(pt.SimulationError, "has a scalar offset, but goes through no buffer"):
        sum_rows()


def test_a_buffer_does_not_reach_backwards(spoil):
    assert np.array_equal(sum_rows(ROWS[::-1]), ROWS.sum(0, keepdims=True))
    spoil(ops.Load, setting_access(buffered=True))
    with refused(pt.OutOfBoundsError, "reaches bytes -512 to 0 of x through a buffer"):
        sum_rows(ROWS[::-1])


def test_a_buffer_ends_at_one_gibibyte(spoil):
    far_apart = np.zeros((2, 1 << 28), "float32")[:, :ROW]  # of which only two pages are ever touched
    far_apart[:] = ROWS[:2]
    assert np.array_equal(sum_rows(far_apart), ROWS[:2].sum(0, keepdims=True))
    spoil(ops.Load, setting_access(buffered=True))
    with refused(pt.OutOfBoundsError, f"reaches bytes {1 << 30} to {(1 << 30) + 512} of x through a buffer"):
        sum_rows(far_apart)


def pick_rows(tops):
    @kernel("gfx942")
    def pick(x, tops, out: pt.Out):
        store_tile(row(out), lang.gather(x, load_tile(row(tops)), 5))

    return pick(ROWS, tops.astype("int32")[None], 0 * X)


def test_an_index_is_taken_from_the_first_lane_only_where_the_lanes_agree(spoil):
    threads = np.arange(ROW)
    by_wave, by_lane = threads // 64, threads % 2
    assert np.array_equal(pick_rows(by_lane)[0], ROWS[by_lane, 5])
    spoil(ops.ReadIndex, setting(scalar=True))
    assert np.array_equal(pick_rows(by_wave)[0], ROWS[by_wave, 5])
    with refused(pt.SimulationError, "first lane, but block 0, wave 0, lane 1 has another value"):
        pick_rows(by_lane)


def two_teams():
    @kernel("sm_90", warps=12)
    def teams(x, out: pt.Out):
        with lang.role("idle", warps=4, registers=40):
            pass
        with lang.role("copier", warps=4, copies=2, registers=232) as team:
            staged = row(lang.allocate_lds((1, ROW), F32))
            store_tile(staged, load_tile(row(x, team)))
            lang.block_sync_lds()
            store_tile(row(out, team), load_tile(staged))

    return teams(ROWS, 0 * ROWS[:2])


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (None, "warps 4 to 7 .* are given only a warp barrier"),
        (0, "warps 4 to 7 .* are given the whole block's barrier"),
        (3, "warps 8 to 11 .* are given barrier 3, which is that of warps 4 to 7 too"),
        (16, "the barrier 16, which is not one number below 16"),
    ],
)
def test_each_team_needs_a_barrier_of_its_own(spoil, number, words):
    assert np.array_equal(two_teams(), ROWS[:2])
    spoil(ops.Barrier, setting(number=number))
    with refused(pt.SimulationError, words):
        two_teams()


@pytest.mark.parametrize(
    ("raises", "words"),
    [(True, "'idle' would raise its registers from 168 to 40"), (False, "'copier' would lower .* from 168 to 232")],
)
def test_registers_must_move_the_way_that_the_instruction_goes(spoil, raises, words):
    assert np.array_equal(two_teams(), ROWS[:2])
    spoil(ops.Role, setting(raises_registers=raises))
    with refused(pt.SimulationError, words):
        two_teams()
