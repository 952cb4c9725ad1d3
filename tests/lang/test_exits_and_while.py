import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.lang import load_tile as load
from pytile.lang import make_tile_window as window
from pytile.lang import store_tile as store
from pytile.sim import endless
from tests.support import on, refusal

EVERYWHERE = on("sm_80", "host:gfx942")


def own_element(view):
    """A window that is another for each thread."""
    threads = lang.num_warps() * lang.target().warp_size
    each = lang.make_raked_distribution((threads, 1), lang.num_warps(), lang.target().warp_size, 1)
    return window(view, (threads, 1), distribution=each)


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


@pt.kernel(grid=1, warps=2)
def collatz(out: pt.InOut, most: int):
    n, steps = lang.IndexVariable(lang.thread_id() + 1), lang.IndexVariable(0)
    for step in lang.while_loop(lambda: n.get() != 1):
        lang.exit_if(step == most)
        n.set(lang.where(n.get() % 2 == 1, 3 * n.get() + 1, n.get() // 2))
        steps.set(step + 1)
    store(own_element(out), steps.get())


@EVERYWHERE
def test_each_thread_leaves_after_its_own_last_round_or_exits(where):
    steps = np.array([[collatz_steps(n)] for n in range(1, 51)])
    assert np.array_equal(where(collatz, np.full((50, 1), -1, np.int32), 30), np.where(steps <= 30, steps, -1))


@pt.kernel(grid=lambda x: x.shape[0], warps=2)
def halvings(x, out: pt.InOut, far: int):
    """Halves a row until it is small. Rows that start with a negative number are left out."""
    row = lang.block_id()
    tile = load(window(x, (256,), (row, 0)))
    for _ in lang.range(far):
        with lang.when(row % 2 == 1):
            lang.exit_if(load(window(x, (1,), (row, 0))) < 0)
        lang.exit_if(row == 4)
    for _ in lang.while_loop(lambda: lang.reduce(abs(tile), "max") > 1):  # noqa: B023
        tile /= 2
    store(window(out, (256,), (row, 0)), tile)


@EVERYWHERE
def test_whole_blocks_exit_and_a_reduction_steers_a_loop(where):
    x = (np.arange(6 * 200, dtype="float32").reshape(6, 200) + 1) * [[1], [-1], [-1], [1], [1], [1]]
    expected = x / 2 ** np.ceil(np.log2(abs(x).max(1, keepdims=True)))
    expected[[1, 4]] = 7
    assert np.array_equal(where(halvings, x.astype("float32"), np.full(x.shape, 7, "float32"), 3), expected)


def simulate(body, target="sm_90", n=5):
    return pt.kernel(grid=1, warps=2, target=target)(_running(body))(np.zeros(8, np.int32), n)


def _running(body):
    def kernel(out: pt.InOut, n: int):
        body(window(out, (8,)), n)

    return kernel


def test_an_exit_ends_a_long_loop_at_once_and_guards_what_the_host_checks():
    def body(out, n):
        for step in lang.range(2**30):
            store(out, step)
            lang.block_sync_lds()
            lang.exit_if(step == n)

    def guarded(out, n):
        lang.exit_if(n > 3)
        store(out, lang.bounded(n, 0, 3))

    assert simulate(body).tolist() == [5] * 8
    assert (simulate(guarded, n=2)[0], simulate(guarded, n=9)[0]) == (2, 0)


@pytest.mark.parametrize(
    ("leaves", "needs_all", "what"),
    [
        (lambda: lang.warp_id() == 1, lang.block_sync_lds, "this barrier needs block 0, warp 1, lane 0"),
        (lambda: lang.lane_id() == 3, lambda: lang.reduce(lang.make_tile((32,), fill=1), "sum"), "warp 0, lane 3"),
    ],
)
def test_needing_a_thread_that_has_exited_is_a_deadlock(leaves, needs_all, what):
    def body(out, n):
        for _ in lang.range(n):
            lang.exit_if(leaves())
        needs_all()

    with pytest.raises(pt.DeadlockError, match=f"{what}, which has left the kernel by the exit at test_exits"):
        simulate(body)


def test_roles_run_without_those_that_have_exited():
    def body(out, n):
        lang.exit_if(lang.warp_id() == 0)
        for number in (1, 2):
            with lang.role(f"team {number}", 1):
                lang.update_tile(window(out.view, (8,)), number, "atomic_add")
                lang.exit_if(n == 5)
                lang.update_tile(window(out.view, (8,)), 10, "atomic_add")

    assert (simulate(body)[0], simulate(body, n=0)[0]) == (2, 12)


def test_an_endless_loop_is_reported(monkeypatch):
    def forgets(out, n):
        left, total = lang.IndexVariable(n), lang.make_tile((8,), fill=0)
        for _ in lang.while_loop(lambda: left.get() > 0):
            total += 1

    def overshoots(out, n):
        left = lang.IndexVariable(n)
        for _ in lang.while_loop(lambda: left.get() != 0):
            left.set(left.get() - 2)

    def waits(out, n):
        for _ in lang.while_loop(lambda: lang.fetch_update(out.view, 0, 0, order="acquire") == 0):
            pass

    with pytest.raises(pt.DeadlockError, match="If it waits for another block"):
        simulate(waits)
    with pytest.raises(pt.DeadlockError, match="round 0 changed nothing that its condition depends on"):
        simulate(forgets)
    monkeypatch.setattr(endless, "MOST_ROUNDS", 50)
    with pytest.raises(pt.DeadlockError, match="after 50 rounds"):
        simulate(overshoots)
    simulate(overshoots, n=100)


def counts_in_python(out, n):
    done = 0
    for _ in lang.while_loop(lambda: done < n):  # noqa: B023
        done = done + 1


def asks_in_python(out, n):
    answers = [True, True, False]
    for _ in lang.while_loop(lambda: answers.pop(0)):
        store(out, 1)


def breaks(out, n):
    for _ in lang.while_loop(lambda: n > 0):
        break


def goes_on_after_roles(out, n):
    with lang.role("all", 2):
        lang.exit_if(n > 0)
    store(out, 1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (counts_in_python, "`done` gets a new value"),
        (asks_in_python, "what `answers` holds is changed"),
        (breaks, "`break` or `return` left"),
        (goes_on_after_roles, "goes on after its roles"),
        (lambda out, n: lang.while_loop(n > 0), "pass a function"),
        (lambda out, n: lang.exit_if(load(out) > 0), "not a tile of shape"),
    ],
)
def test_what_one_trace_cannot_mean_is_refused(body, reason):
    kernel = pt.kernel(grid=1, warps=2, target="sm_90")(_running(body))
    assert "test_exits_and_while.py:" in refusal(kernel, reason, np.zeros(8, np.int32), 3)
