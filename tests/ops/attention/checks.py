"""Guarded arrays for attention, and one check of everything that a forward and a backward call write."""

import functools

import numpy as np
import pytest

import pytile as pt
from tests.ops.attention.exact import exact
from tests.support import F16, F32, among_nan, among_sentinels, assert_only_wrote, excess, normal

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90")
BOTH = (False, True)  # for `atomic`
TINY_TILES = {"pipeline": "portable", "shape": pt.TileFmhaShape((16, 16))}


def only_on_gpu(*values, needs=None):
    return pytest.param(*values, marks=pytest.mark.gpu(needs=needs))


def on_pipelines(*places):
    """Gives a test `where` and `pipeline`. "sm_90" stands for Hopper's pipeline, and the GPU runs all it has."""
    rows = [(place, "warp_specialized" if place == "sm_90" else "portable") for place in places]
    rows += [only_on_gpu("gpu", "portable"), only_on_gpu("gpu", "warp_specialized", needs="wgmma")]
    rows.append(only_on_gpu("gpu", "cdna", needs="warp_copy"))
    return pytest.mark.parametrize(("where", "pipeline"), rows, indirect=["where"])


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def qkv(queries, keys, size=64, *, batch=2, heads=(4, 2), value_size=None, dtype=F16):
    """Each lies among NaN. With a batch of None they are packed."""
    leading = () if batch is None else (batch,)
    shapes = [(heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, value_size or size)]
    return [among_nan(normal(*leading, *shape, dtype=dtype, seed=seed)) for seed, shape in enumerate(shapes)]


def paged(array, lengths, page_size, dtype=np.int32, seed=0):
    """In shuffled pages. Unused pages and positions hold NaN, and unused entries of the table -1."""
    batch, heads, positions, size = array.shape
    width = -(-positions // page_size)
    table = np.random.default_rng(seed).permutation(batch * width + 2)[2:].reshape(batch, width).astype(dtype)
    pages = among_nan(np.full((batch * width + 2, heads, page_size, size), np.nan, array.dtype))
    for sequence, length in enumerate(lengths):
        at = np.arange(length)
        pages[table[sequence, at // page_size], :, at % page_size] = array[sequence, :, :length].swapaxes(0, 1)
        table[sequence, -(-length // page_size) :] = -1
    return pt.Paged(pages, table)


@functools.cache
def _first_equal(spec, mode):
    return spec


def kept(where, spec):
    """Equal specs share their kernels from test to test."""
    return _first_equal(where.spec(spec), (where.mode, where.is_host))


def worst(result, expected):
    """The largest error as a multiple of its bound. Where -inf is expected, nothing else will do."""
    is_infinite = expected.value == -np.inf
    if np.any((result == -np.inf) != is_infinite):
        return np.inf
    result = np.where(is_infinite, np.zeros((), result.dtype), result)
    return excess(result, np.where(is_infinite, 0, expected.value), expected.slack)


def assert_right(results, expected, note=""):
    errors = {name: worst(result, expected[name]) for name, result in results.items()}
    wrong = {name: f"{error:.3g}" for name, error in errors.items() if error > 1}
    assert not wrong, f"so many times further off than the rule allows: {wrong} {note}"


def check(where, spec, q, k, v, *, atomic=(False,), gradients=(), backward=None, crowded=False, **keywords):
    """Runs the forward pass, and the backward for each value of `atomic`. Returns what they wrote, by name.

    The backward pass keeps the forward's pipeline; `backward` has its other fields.
    """
    run = where.crowded if crowded else where
    out, lse = among_sentinels(*q.shape[:-1], v_size(v), dtype=q.dtype), among_sentinels(*q.shape[:-1], dtype=F32)
    assert run(kept(where, spec), q, k, v, out=out, lse=lse, **keywords) is out
    do = among_nan(normal(*out.shape, dtype=q.dtype, seed=3)) if atomic else None
    expected, results = exact(spec, q, k, v, keywords, do, out, gradients), {"out": out, "lse": lse}
    assert_right(results, expected)
    assert_only_wrote(out)
    assert_only_wrote(lse)
    for each in atomic:
        pipeline = "portable" if each and spec.pipeline == "cdna" else spec.pipeline  # which has no atomics
        fields = {"pipeline": pipeline, "atomic": each, "gradients": gradients} | (backward or {})
        given = {f"d{name}": among_sentinels(*x.shape, dtype=q.dtype) for name, x in zip("qkv", (q, k, v))}
        arrays = q, k, v, among_nan(out), among_nan(lse), do
        returned = run(kept(where, spec.backward(**fields)), *arrays, **given, **keywords)
        found = dict(zip([*given, *(f"d_{name}" for name in gradients)], returned, strict=True))
        assert_right(found, expected, f"with atomic={each}")
        for name, array in given.items():
            assert found[name] is array
            assert_only_wrote(array)
        results |= found
    return results


def v_size(v):
    return (v.pages if isinstance(v, pt.Paged) else v).shape[-1]
