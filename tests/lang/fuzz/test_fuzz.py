"""Random kernels, traced, against the same Python run at once on NumPy, with real loops and branches.

For a longer search: `python -m tests.lang.fuzz.test_fuzz FIRST_SEED LAST_SEED`.
"""

import collections
import contextlib
import gc
import re
import sys

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.lang.fuzz import eager
from tests.lang.fuzz.programs import program
from tests.support import Where, on

X, H = np.arange(-9, 31, dtype="float32") / 2, (np.arange(12) * 171.5 - 300).astype("float16")
INTS = np.arange(-3, 5, dtype="int32")
SIZES = [(0, 0), (3, 1), (1, 4), (4, 3)]


def load(text, language):
    names = {"lang": language, "__name__": "program"}
    exec(compile(text, "program.py", "exec"), names)
    return names["kernel"]


def run_eagerly(text, n, m):
    out = np.full((96, 8), -77, "float32")
    kernel = load(re.sub(r"with lang\.when\((.*)\):", r"if \1:", text), eager)
    with np.errstate(all="ignore"), contextlib.suppress(eager.Exit):
        kernel(*map(eager.View, (X, H, INTS, out)), np.int64(n), np.int64(m))
    return out


def verdict(where, seed, sizes=SIZES):
    """Even seeds are advised programs, and odd ones wild."""
    gc.collect()
    gc.freeze()  # pytile searches the heap for iterators, and the imports and earlier programs' caches are most of it
    is_wild = seed % 2 == 1
    text = program(seed, is_wild)
    kernel = load(text, lang)
    kernel.__annotations__ = {"out": pt.InOut, "n": int, "m": int}
    try:
        plan = pt.kernel(grid=1, warps=1, target=where.target)(kernel).plan(
            X, H, INTS, np.empty((96, 8), "float32"), 0, 0
        )
    except pt.SpecError as error:
        assert is_wild, f"seed {seed} is written as the docs advise, and is refused: {error}"
        assert re.match(r"program\.py:\d+: ", str(error)), f"seed {seed} is refused at no line of its own: {error}"
        return "wild, refused"
    for n, m in sizes:
        result = where.run_plan(plan, X, H, INTS, np.full((96, 8), -77, "float32"), n, m)
        np.testing.assert_array_equal(result, run_eagerly(text, n, m), f"seed {seed}, with n={n} and m={m}")
    return "wild, right" if is_wild else "advised, right"


# Each program is traced just once, and some are made so that no change to what they read could be noticed.
pytestmark = pytest.mark.filterwarnings("ignore:.*at each call:UserWarning")


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (60, 120))])
def test_a_program_is_right_or_refused_at_its_line(first):
    verdicts = collections.Counter(verdict(Where("gfx942"), seed) for seed in range(first, first + 60))
    assert verdicts["advised, right"] == 30 and verdicts["wild, right"] >= 5 and verdicts["wild, refused"] >= 5


@on("host:gfx942")
@pytest.mark.parametrize("seed", range(1000, 1012, 2))
def test_the_printed_source_agrees(where, seed):
    assert verdict(where, seed) == "advised, right"


if __name__ == "__main__":
    verdicts, where = collections.Counter(), Where(sys.argv[3] if len(sys.argv) > 3 else "gfx942")
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            verdicts[verdict(where, seed)] += 1
        except Exception as error:
            verdicts["failed"] += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(dict(verdicts))
