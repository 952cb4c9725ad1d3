"""lang.staggered: what its phases order, and what it refuses."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import normal, on

ROUNDS, WIDTH = 3, 256


@pt.kernel(grid=lambda x: 1, warps=4)
def reverse_rows(x, out: pt.Out, phases: pt.Const = (2, 2), inside: pt.Const = lambda tile: None):
    """Each row crosses LDS, with so many phases after it is written, and after it is read."""
    lds = lang.allocate_lds((WIDTH,), x.dtype)
    with lang.staggered() as next_phase:
        for row in lang.range(ROUNDS):
            tile = lang.load_tile(lang.make_tile_window(x, (WIDTH,), (row, 0)))
            inside(tile)
            lang.store_tile(lang.make_tile_window(lds, (WIDTH,)), tile)
            for _ in range(phases[0]):
                next_phase()
            (places,) = lang.tile_coordinates(tile)
            lang.store_tile(lang.make_tile_window(out, (WIDTH,), (row, 0)), lds[WIDTH - 1 - places])
            for _ in range(phases[1]):
                next_phase()


def arrays():
    return normal(ROUNDS, WIDTH, dtype=np.float32), np.empty((ROUNDS, WIDTH), np.float32)


@on("gfx942", "sm_80", "host:gfx942", "host:gfx1100")
def test_two_phases_order_lds(where):
    x, out = arrays()
    assert np.array_equal(where(reverse_rows, x, out), x[:, ::-1])


@pytest.mark.parametrize("phases", [(1, 2), (2, 1)])
def test_one_phase_does_not(phases):
    with pytest.raises(pt.RaceError, match="end two phases between them"):
        reverse_rows.replace(target="gfx942")(*arrays(), phases=phases)


@pytest.mark.parametrize("where", ["host:gfx942"], indirect=True)
def test_the_halves_really_are_a_phase_apart(where):
    x, out = arrays()
    assert not np.array_equal(where(reverse_rows, x, out, phases=(1, 2)), x[:, ::-1])


@pytest.mark.parametrize(
    "inside",
    [
        lambda tile: lang.block_sync_lds(),
        lambda tile: lang.reduce(tile, "sum", 0),
        lambda tile: lang.exit_if(lang.warp_id() > 2),
    ],
    ids=["a barrier", "a reduction across warps", "an exit"],
)
def test_nothing_else_in_it_may_wait_for_other_warps(inside):
    with pytest.raises(pt.PytileError, match="a phase behind"):
        reverse_rows.replace(target="gfx942")(*arrays(), inside=inside)


def test_an_odd_number_of_warps_is_refused():
    with pytest.raises(pt.PytileError, match="use an even number"):
        reverse_rows.replace(target="gfx942", warps=1)(*arrays())


@pytest.mark.parametrize(
    ("hint", "advice"), [(("s_setprio", 1), r"in a list, as in \[1\]"), (("wait_for_loads", [-1]), "0 or more")]
)
def test_a_hint_with_wrong_arguments_is_refused(hint, advice):
    @pt.kernel(grid=1, warps=1, target="gfx942")
    def hinting(out: pt.InOut):
        lang.schedule_hint(*hint)

    with pytest.raises(pt.SpecError, match=advice):
        hinting(np.zeros(1, "float32"))
