"""A mistake in a kernel is refused at its own line, with what to write instead."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F32, normal

MISTAKES = []


def mistake(advice):
    """The line that is to blame ends with `# here`."""
    return lambda function: MISTAKES.append(pytest.param(function, advice, id=function.__name__))


def load(x, lengths=(8, 64), **options):
    return lang.load_tile(lang.make_tile_window(x, lengths), **options)


@mistake("with lang.when")
def if_on_an_index(x, out):
    if lang.block_id() < x.shape[0]:  # here
        load(x)


@mistake("lang.where")
def if_on_a_tile(x, out):
    return max(load(x), 0)  # here


@mistake(r"for i in lang.range\(n\)")
def for_over_a_run_time_size(x, out):
    for _ in range(x.shape[0]):  # here
        load(x)


@mistake(r"shape \(8, 32\) does not broadcast to \(8, 64\)")
def shapes_that_differ(x, out):
    load(x) + load(x, (8, 32))  # here


@mistake("like=other.*lang.redistribute")
def distributions_that_differ(x, out):
    load(x, (64, 64)) + load(x, (64, 64)).T  # here


@mistake("outside the loop, branch or role that made it.*assign")
def a_value_that_escapes(x, out):
    for _ in lang.range(x.shape[0]):
        tile = load(x)
    lang.store_tile(lang.make_tile_window(out, (8, 64)), tile)  # here


@mistake(r"`total` gets a new value inside this run-time loop.*\+=")
def a_tile_rebound_in_a_loop(x, out):
    total = load(x)
    for row in lang.range(x.shape[0]):  # here
        total = total + 1
        lang.store_tile(lang.make_tile_window(out, (8, 64), (8 * row, 0)), total)


@mistake("`row` gets a new value.*IndexVariable")
def a_python_counter_in_a_loop(x, out):
    row = 0
    for _ in lang.range(x.shape[0]):  # here
        lang.store_tile(lang.make_tile_window(out, (8, 64), (row, 0)), 1)
        row += 8


@mistake("`row` gets a new value inside this run-time branch")
def an_index_rebound_in_a_branch(x, out):
    row = 0
    with lang.when(x.shape[0] > 8):  # here
        row = 8
    lang.store_tile(lang.make_tile_window(out, (8, 64), (row, 0)), 1)


@mistake("`break` or `return` left this run-time loop")
def a_break(x, out):
    for _ in lang.range(x.shape[0]):  # here
        break


@mistake("x is an input.*pytile.Out")
def a_store_to_an_input(x, out):
    lang.store_tile(lang.make_tile_window(x, (8, 64)), 0)  # here


@mistake("lang.exp")
def a_numpy_function(x, out):
    np.exp(load(x))  # here


@mistake("lang.slice_tile")
def indexing_a_tile(x, out):
    load(x)[0]  # here


@mistake("lang.make_tile_window")
def indexing_an_array(x, out):
    x[0, :]  # here


@mistake("passed 20000 ops.*lang.range")
def a_loop_that_unrolls_for_ever(x, out):
    tile = load(x)
    for _ in range(10**9):
        tile += 1  # here


@mistake("gives each thread 131072 elements")
def a_huge_tile(x, out):
    lang.make_tile((4096, 4096))  # here


@mistake("pass its window, or move it with lang.redistribute")
def an_operand_in_the_wrong_threads(x, out):
    gemm = lang.BlockGemm((64, 64, 64), F32)
    gemm(gemm.zeros(), load(x, (64, 64)), load(x, (64, 64)))  # here


@pytest.mark.parametrize(("body", "advice"), MISTAKES)
def test_it_is_refused_at_its_line(body, advice):
    @pt.kernel(grid=2, warps=2, target="gfx942")
    def kernel(x, out: pt.Out):
        body(x, out)

    with open(__file__) as source:
        line = next(
            n for n, text in enumerate(source, 1) if n > body.__code__.co_firstlineno and text.endswith("# here\n")
        )
    out = np.zeros((64, 64), F32)
    with pytest.raises(pt.SpecError, match=rf"^test_mistakes.py:{line}: .*{advice}"):
        kernel(normal(64, 64, dtype=F32), out)
    assert not out.any()
