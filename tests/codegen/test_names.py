"""Users' names and paths reach the source, where they must break nothing and shadow nothing."""

import re

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.codegen.names import Names, comment
from tests.support import COMP_V3, F32, assert_close, f64, fp32_steps, normal, on, operands, product

ALPHA, BETA = "\N{GREEK SMALL LETTER ALPHA}", "\N{GREEK SMALL LETTER BETA}"
RESERVED = ["int", "default", "threadIdx", "half", "min", "linux", "NULL", "__device__", "_", ALPHA, BETA]
GENERATED = ["lane", "warp", "lds", "i", "t", "t_0", "acc_0", "block_x", "block", "m", "k_arg", "a_ptr", "pt", "Lane"]
NAMES = RESERVED + GENERATED
PATHS = ["/odd*/place/*/kernel.py", "C:\\new\\kernel.py\\", "two\nlines??/"]


def weighted_sum(path):
    """An epilogue with a parameter of each name, each weighted differently so that no two can change places."""
    terms = " + ".join(f"{at + 1} * {name}" for at, name in enumerate(NAMES))
    return eval(compile(f"lambda c, {', '.join(NAMES)}: c + {terms}", path, "eval"))


def arguments(arrays_first):
    """Arrays and numbers by turns."""
    values = normal(len(NAMES), 40, dtype=F32)
    return {name: values[at] if at % 2 != arrays_first else float(values[at, 0]) for at, name in enumerate(NAMES)}


def named_parts(name):
    """A kernel whose function, LDS, loop, variable and comment all have this name."""

    def body(x, out: pt.Out):
        lang.comment(name)
        window = lang.make_tile_window(lang.allocate_lds((64,), x.dtype, name), (64,))
        for step in lang.range(2, name=name):
            start = lang.let(name, 64 * step + lang.block_id())
            lang.block_sync_lds()
            lang.store_tile(window, lang.load_tile(lang.make_tile_window(x, (64,), (start,))))
            lang.block_sync_lds()
            lang.store_tile(lang.make_tile_window(out, (64,), (start,)), lang.load_tile(window))

    return body


def all_parts(x, out: pt.Out):
    for name in [*NAMES, *PATHS, "<lambda>", ""]:
        named_parts(name)(x, out)
        lang.block_sync_lds()


def declared_twice(source):
    """The names that the last kernel declares more than once, in whatever scopes."""
    body = re.sub(r"//.*", "", source[source.rindex('extern "C"') :])
    names = re.findall(r"\b(?:int|float|unsigned|bool|long|char\*|pt_address|auto) (?!long\b)(\w+)", body)
    return {name for name in names if names.count(name) > 1}


@on("host:gfx942")
@pytest.mark.parametrize("arrays_first", [False, True])
def test_an_epilogues_parameters_may_have_any_names(where, arrays_first):
    (a, b), given = operands(40, 40, 32), arguments(arrays_first)
    spec = where.spec(COMP_V3.replace(epilogue=weighted_sum(PATHS[arrays_first])))
    terms = [(at + 1) * f64(np.asarray(given[name])) for at, name in enumerate(NAMES)]
    exact, slack = product(a, b)
    assert_close(where(spec, a, b, **given), exact + sum(terms), slack + 4 * fp32_steps(exact, *terms))
    assert declared_twice(spec.plan(a, b, **given).source) == set()


@on("host:gfx1201")
@pytest.mark.parametrize("title", ["int", ALPHA, PATHS[0], PATHS[1]])
def test_a_kernel_and_its_parts_may_have_any_names(where, title, monkeypatch):
    monkeypatch.setattr(all_parts, "__name__", title)
    spec, x = where.spec(pt.kernel(grid=1, warps=1, makes={"out": "x"})(all_parts)), normal(128, dtype=F32)
    assert np.array_equal(where(spec, x), x)
    assert declared_twice(spec.plan(x).source) == set()


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_gpus_compilers_take_those_names(compiles, target):
    compiles(target)
    gemm = COMP_V3.replace(epilogue=weighted_sum(PATHS[2]), target=target)
    kernel = pt.kernel(grid=1, warps=1, makes={"out": "x"}, target=target)(all_parts)
    for plan in (gemm.plan(*operands(40, 40, 32), **arguments(False)), kernel.plan(normal(128, dtype=F32))):
        assert plan.compile().binary.startswith(b"\x7fELF")


def test_fresh_names_are_distinct_and_none_is_the_kernels_own():
    names = Names()
    made = [names.fresh(text, suffix) for text in 2 * NAMES for suffix in ("", "arg", "ptr", "lds")]
    assert len(set(made)) == len(made) and all(re.fullmatch(r"[a-z][a-z0-9_]*", name) for name in made)
    assert not set(made) & {"lane", "warp", "lds", "i", "block_x", "pt_lds", *RESERVED}


@pytest.mark.parametrize("path", PATHS)
def test_a_comment_can_neither_end_early_nor_swallow_the_next_line(path):
    assert not re.search(r"\*/|\\|\n|\?\?", comment(path))
