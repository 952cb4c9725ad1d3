"""A spec always runs what its Python now means; a plan, what it meant."""

import types

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm
from tests.support import F32, on, refusal

everywhere = on("gfx942", "host:gfx942")
ONES = np.ones((8, 8), np.float16)  # so that every sum is 8


def value(where, spec, **kwargs):
    [only] = np.unique(where(spec, ONES, ONES, **kwargs))
    return only


CHANGES = {
    "a global": ("SCALE = 2\ndef epilogue(c): return c * SCALE", "SCALE = 3"),
    "a helper": ("def helper(c): return c * 2\ndef epilogue(c): return helper(c)", "def helper(c): return c * 3"),
    "a helper's global": ("S = 2\ndef helper(c): return c * S\nepilogue = lambda c: helper(c)", "S = 3"),
    "a closure cell": (
        "def make(s):\n  def rebind(new):\n    nonlocal s\n    s = new\n  return rebind, lambda c: c * s\n"
        "rebind, epilogue = make(2)",
        "rebind(3)",
    ),
    "an item": ("config = {'scales': [2]}\nepilogue = lambda c: c * config['scales'][0]", "config['scales'][0] = 3"),
    "an attribute": ("class C: s = 2\nconfig = C()\nepilogue = lambda c: c * config.s", "config.s = 3"),
    "a class attribute": ("class C: s = 2\nconfig = C()\nepilogue = lambda c: c * config.s", "C.s = 3"),
    "a module's attribute": ("module.s = 2\nepilogue = lambda c: c * module.s", "module.s = 3"),
    "an array's element": ("table = np.array([2.0])\nepilogue = lambda c: c * float(table[0])", "table[0] = 3"),
    "code that was reloaded": ("def epilogue(c): return c * 2", "epilogue.__code__ = (lambda c: c * 3).__code__"),
    "a shadowed builtin": ("epilogue = lambda c: c * abs(-2)", "abs = lambda x: 3"),
}


@on("gfx942")
@pytest.mark.parametrize(("before", "change"), CHANGES.values(), ids=CHANGES)
def test_the_spec_follows_a_change_and_a_plan_does_not(where, before, change):
    names = {"np": np, "module": types.ModuleType("settings"), "__name__": "user"}
    exec(before, names)
    gemm = where.spec(Gemm(epilogue=names["epilogue"]))
    plan = gemm.plan(ONES, ONES)
    assert value(where, gemm) == 16
    assert gemm.plan(ONES, ONES) is plan
    exec(change, names)
    assert value(where, gemm) == 24
    assert np.all(plan(ONES, ONES, mode=where.mode) == 16)


@everywhere
def test_lambdas_that_differ_only_in_a_constant(where):
    def times(factor):
        return Gemm(epilogue=lambda c: 1 / (c * factor), out_dtype=F32)

    assert [value(where, times(factor)) for factor in (1, 2, 0.0, -0.0)] == [1 / 8, 1 / 16, np.inf, -np.inf]


@everywhere
def test_a_number_of_any_type_is_a_run_time_scalar(where):
    gemm = where.spec(Gemm(epilogue=lambda c, alpha: c * alpha))
    alphas = [1, 0.5, np.float32(2), True, np.int64(-3)]
    assert [value(where, gemm, alpha=alpha) for alpha in alphas] == [8, 4, 16, 8, -24]
    assert len({id(gemm.plan(ONES, ONES, alpha=alpha)) for alpha in alphas}) == 1


@everywhere
@pytest.mark.parametrize("constant", [np.inf, -np.inf, np.nan])
def test_constants_that_are_not_finite(where, constant):
    assert np.array_equal(value(where, Gemm(epilogue=lambda c: c + constant)), constant, equal_nan=True)


def test_a_closure_that_holds_an_array_is_refused():
    bias = np.ones(8, F32)
    for function in (lambda c: c + bias, lambda c: bias + c):
        refusal(Gemm(epilogue=function), "keyword", ONES, ONES)


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_a_good_call_follows_an_exception_in_a_trace_or_a_simulation():
    failures = [ZeroDivisionError("in the trace"), None, KeyError("in the simulation"), None]

    def perhaps_fail(*_):
        if failures and (failure := failures.pop(0)):
            raise failure

    def epilogue(c):
        perhaps_fail()
        lang.debug(perhaps_fail, c)
        return c + 1

    gemm = Gemm(epilogue=epilogue)
    for kind in (ZeroDivisionError, KeyError):
        with pytest.raises(kind):
            gemm(ONES, ONES)
    assert np.all(gemm(ONES, ONES) == 9)


def test_a_barrier_that_only_some_warps_reach_is_no_hang():
    @pt.kernel(grid=lambda x: 1, warps=2)
    def uneven(x: pt.InOut):
        with lang.when(lang.warp_id() == 0):
            lang.block_sync_lds()

    with pytest.raises(pt.DeadlockError):
        uneven(np.ones(4, F32))
