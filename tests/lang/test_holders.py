"""Stores of an element that several threads hold: made once, made by each that has its own place, or refused."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.lang import load_tile as load
from pytile.lang import make_tile_window as window
from pytile.lang import store_tile as store
from pytile.lang import thread_id
from tests.support import on, on_hopper

THREADS = 128
X = np.arange(100, 100 + THREADS, dtype="int32")


@pt.kernel(grid=1, warps=lambda target: THREADS // target.warp_size)
def run(x, out: pt.InOut, body: pt.Const):
    body(x, out)


def cell(out, at=0):
    return window(out, (1,), (at,))


def in_own_cell(x, out):
    store(cell(out, thread_id()), x[thread_id()])


def by_scatter(x, out):
    lang.scatter(out, x[thread_id()], THREADS - 1 - thread_id())


def counted_in_a_loop_over_threads(x, out):
    for at in lang.range(thread_id(), 100, THREADS):
        lang.fetch_update(out, 1, x[at] % 4)


def in_the_place_of_a_ticket(x, out):
    ticket = lang.fetch_update(out, 1, THREADS - 1 - thread_id() % 2)
    lang.scatter(out, 1, ticket % 4, op="atomic_add")


def by_the_last_thread(x, out):
    with lang.when(thread_id() == THREADS - 1):
        store(cell(out), 7)


def once_by_some_threads(x, out):
    with lang.when(thread_id() < 96):
        lang.update_tile(cell(out), 5, "atomic_add")


def once_at_a_reduced_place(x, out):
    least = lang.reduce(load(window(x, (THREADS,))), "min")
    lang.update_tile(cell(out, lang.to_index(least) - 99), 5, "atomic_add")


def padded(*values):
    return [*values, *[0] * (THREADS - len(values))]


@on("sm_80", "host:gfx942")
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (in_own_cell, X.tolist()),
        (by_scatter, X[::-1].tolist()),
        (counted_in_a_loop_over_threads, padded(25, 25, 25, 25)),
        (in_the_place_of_a_ticket, [*padded(32, 32, 32, 32)[:-2], 64, 64]),
        (by_the_last_thread, padded(7)),
        (once_by_some_threads, padded(5)),
        (once_at_a_reduced_place, padded(0, 5)),
    ],
)
def test_threads_with_places_of_their_own_each_store_and_the_others_store_once(where, body, expected):
    assert where(run, X, np.zeros_like(X), body).tolist() == expected


@on("sm_80")
def test_each_warp_stores_a_box_of_its_own(where):
    def body(x, out):
        left = 4 * lang.warp_id()
        store(window(out, (4,), (left,)), load(window(x, (4,), (left,))))

    assert where(run, X, np.zeros_like(X), body)[:8].tolist() == X[:8].tolist()


def by_the_thread_that_finds_it(x, out):
    with lang.when(x[thread_id()] == 105):
        store(cell(out), thread_id())


def with_a_value_for_each_thread(x, out):
    lang.update_tile(cell(out), x[thread_id()], "atomic_add")


def at_a_place_that_drifts_apart(x, out):
    at = lang.IndexVariable(0)
    for _ in lang.range(2):
        store(cell(out, at.get()), 1)
        at.set(1 + thread_id())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (by_the_thread_that_finds_it, "lane 5 holds a copy .* does not reach this line"),
        (with_a_value_for_each_thread, "another value or place"),
        (at_a_place_that_drifts_apart, "another value or place"),
    ],
)
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_simulator_reports_a_store_that_would_be_lost(target, body, words):
    with pytest.raises(pt.SimulationError, match=rf"test_holders.py:\d+: .*{words}"):
        run.replace(target=target).simulate(X, np.zeros_like(X), body)


def test_a_count_of_updates_that_would_depend_on_the_warps_size_is_refused():
    def body(x, out):
        lang.fetch_update(out, 1, thread_id() // 32)

    assert run.replace(target="gfx942").simulate(X, np.zeros_like(X), body).output.tolist() == padded(32, 32, 32, 32)
    with pytest.raises(pt.SpecError, match="the same throughout a warp of sm_90"):
        run.replace(target="sm_90").plan(X, np.zeros_like(X), body)


@on_hopper
def test_each_team_of_a_role_stores_once_or_by_its_own_threads(where):
    def body(x, out):
        with lang.role("team", warps=2, copies=2) as team:
            lang.update_tile(cell(out, team), 1 + team, "atomic_add")
            with lang.when(thread_id() < 3):
                store(cell(out, 2 + 3 * team + thread_id()), x[thread_id()])

    assert where(run, X, np.zeros_like(X), body).tolist() == padded(1, 2, 100, 101, 102, 100, 101, 102)
