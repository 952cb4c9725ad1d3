"""Which probabilities are dropped. Equal scores, and the identity for values, show the pattern."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import FmhaForward
from tests.ops.attention.checks import BOTH, TINY_TILES, check, ints, kept, on_pipelines, qkv
from tests.support import F16, F32, Where, f64, normal, on

SHARE = 0.3
DROPPING = FmhaForward(dropout=SHARE)


def probe(queries, keys, batch, heads):
    zeros, identity = np.zeros((batch, heads, queries, 32), F16), np.tile(np.eye(keys, dtype=F16), (batch, 1, 1, 1))
    return zeros, np.zeros((batch, 1, keys, 32), F16), identity


def pattern(where, spec=DROPPING, seed=7):
    """True where a probability is kept."""
    return where(kept(where, spec), *probe(64, 64, 2, 2), seed=seed) != 0


def assert_independent(first, second):
    """Their correlation is within five standard deviations of 0."""
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 5 / np.sqrt(first.size)


@on("gfx942")
def test_the_share_is_dropped_independently_and_the_rest_is_scaled_up(where):
    out = where(kept(where, DROPPING), *probe(256, 128, 3, 3), seed=0)
    is_kept = out != 0
    np.testing.assert_allclose(f64(out[is_kept]), 1 / 128 / (1 - SHARE), rtol=2**-10)
    variance = SHARE * (1 - SHARE)
    assert abs(is_kept.mean() - (1 - SHARE)) < 5 * np.sqrt(variance / is_kept.size)
    for axis, length in enumerate(is_kept.shape):
        along = np.moveaxis(is_kept, axis, 0)
        for distance in (step for step in (1, 2, 4, 8, 16, 32, 64) if step < length):
            assert_independent(along[distance:], along[:-distance])
    for axis in (2, 3):  # no row or column is more even, or less, than chance has it
        assert is_kept.sum(axis).var() / (is_kept.shape[axis] * variance) == pytest.approx(1, abs=0.2)
    assert_independent(is_kept[:, :, 1:, 1:], is_kept[:, :, :-1, :-1])
    assert_independent(is_kept[0, 1:], is_kept[1:, 0])
    corners = is_kept[..., ::2, ::2] ^ is_kept[..., 1::2, ::2], is_kept[..., ::2, 1::2] ^ is_kept[..., 1::2, 1::2]
    assert_independent(*corners)


@on("gfx942")
def test_every_part_of_a_seed_counts_in_warm_calls(where):
    first = pattern(where, seed=0)
    for bit in (0, 21, 22, 31, 32, 43, 44, 63):
        assert_independent(pattern(where, seed=2**bit), first)
    np.testing.assert_array_equal(pattern(where, seed=0), first)


@on("gfx942")
def test_a_seed_means_the_same_as_an_int_and_in_an_array(where):
    for seed, others in [
        (5, [np.int64(5), np.array([5], np.int32)]),
        (2**64 - 3, [-3, np.array(-3, np.int64), np.array([2**64 - 3], np.uint64), np.array([-3], np.int32)]),
    ]:
        for other in others:
            np.testing.assert_array_equal(pattern(where, seed=other), pattern(where, seed=seed), repr(other))


@on("gfx1201", "sm_90")
def test_other_targets_tiles_and_splits_drop_the_same_elements(where):
    others = [DROPPING.replace(**TINY_TILES, split_kv=2), DROPPING.replace(shape=pt.TileFmhaShape((64, 32)))]
    for spec in [DROPPING, *others] if where.is_gpu else [others[where.target == "sm_90"]]:
        np.testing.assert_array_equal(pattern(where, spec), pattern(Where("gfx942")))


@on_pipelines("gfx942", "sm_90")
def test_the_backward_pass_drops_what_the_forward_dropped(where, pipeline):
    spec, arrays = DROPPING.replace(causal="bottom_right", pipeline=pipeline), qkv(70, 140, heads=(2, 1))
    keywords = {"key_lengths": ints(140, 77), "sinks": normal(2, dtype=F32), "gradients": ("sinks",)}
    for seed in (2**60 + 5, 1) if where.is_gpu else (2**60 + 5,):
        check(where, spec, *arrays, atomic=BOTH if where.is_gpu else (where.target == "sm_90",), seed=seed, **keywords)


@on("gfx942")
def test_a_share_of_one_drops_everything(where):
    found = check(where, FmhaForward(dropout=1), *qkv(20, 30, batch=1, heads=(1, 1)), seed=ints(3))
    assert not any(found[name].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.gpu
def test_a_graph_follows_the_seed_in_its_array():
    torch = pytest.importorskip("torch")
    arrays, seed = [torch.from_numpy(x).cuda() for x in probe(64, 64, 2, 2)], torch.tensor([0], device="cuda")
    spec, graph = DROPPING.replace(), torch.cuda.CUDAGraph()
    out = spec(*arrays, seed=seed)
    with torch.cuda.graph(graph):
        spec(*arrays, seed=seed, out=out)
    for value in (7, 2**40):
        seed.fill_(value)
        graph.replay()
        np.testing.assert_array_equal(out.cpu().numpy() != 0, pattern(Where("gfx942"), seed=value))
