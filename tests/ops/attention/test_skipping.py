"""A tile of scores is skipped, or left unmasked, exactly where that can be proved."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import FmhaForward
from tests.ops.attention.checks import BOTH, TINY_TILES, assert_right, check, kept, on_pipelines, qkv
from tests.ops.attention.exact import exact
from tests.support import F32, Where, normal, on

BY_DOCUMENT = FmhaForward(mask=lambda batch, head, query, key, ids: ids[batch, query] == ids[batch, key])
BY_ELEMENT = FmhaForward(mask=lambda batch, head, query, key, shown: shown[head, query, key])
BY_KEY = FmhaForward(mask=lambda batch, head, query, key, shown: shown[key] > 0)


def products(report):
    return sum(report.matrix_instructions.values())


def simulate_both_passes(spec, length, **keywords):
    arrays, lse = qkv(length, length, 32, batch=1, heads=(1, 1)), np.empty((1, 1, length), F32)
    where = Where("gfx942")
    forward = kept(where, spec.replace(**TINY_TILES)).simulate(*arrays, lse=lse, **keywords)
    backward = kept(where, spec.backward(**TINY_TILES, atomic=True))
    return forward, backward.simulate(*arrays, forward.output, lse, arrays[0], **keywords)


@pytest.fixture(scope="module")
def products_of_a_tile():
    return [products(report) for report in simulate_both_passes(BY_KEY, 16, shown=np.ones(16, np.int32))]


_QUERY, _KEY = np.indices((64, 64))
_IDS = np.repeat([[0, 1, 0, 2]], [16, 20, 12, 16], axis=1)
_SPARSE = (_QUERY * 64 + _KEY) % 701 == 0


@pytest.mark.parametrize(
    ("spec", "keywords", "visible"),
    [
        (FmhaForward(causal=True, window=(16, None)), {}, (_KEY <= _QUERY) & (_KEY >= _QUERY - 16)),
        (BY_DOCUMENT, {"ids": _IDS}, _IDS.T == _IDS),
        (BY_ELEMENT.replace(causal=True), {"shown": _SPARSE[None]}, _SPARSE & (_KEY <= _QUERY)),
    ],
    ids=["a band", "documents", "single elements"],
)
def test_only_tiles_with_a_visible_score_are_multiplied(products_of_a_tile, spec, keywords, visible):
    tiles = visible.reshape(4, 16, 4, 16).any((1, 3)).sum()
    reports = simulate_both_passes(spec, 64, **keywords)
    assert tiles < 16 and [products(report) for report in reports] == [tiles * each for each in products_of_a_tile]


def test_a_tile_that_is_proved_full_does_not_evaluate_the_mask():
    def reads(shown):
        reports = simulate_both_passes(BY_KEY, 64, shown=shown)
        return [sum(row.nbytes for row in report.traffic if row.memory == "shown") for report in reports]

    empty, full, with_hole = (reads(np.int32(shown)) for shown in (np.zeros(64), np.ones(64), np.arange(64) != 20))
    assert full == empty and all(more > fewer > 0 for more, fewer in zip(with_hole, full))


@on_pipelines("sm_90")
def test_one_hidden_or_shown_element_counts_and_so_does_a_change_of_the_array(where, pipeline):
    spec, shown = BY_ELEMENT.replace(pipeline=pipeline), np.ones((2, 140, 270), bool)
    q, k, v = qkv(140, 270, batch=1, heads=(2, 1))
    k[0, 0, 150] = q[0, 1, 37]  # which gives that one score most of its row's weight
    shown[1, 37, 150] = False
    check(where, spec, q, k, v, atomic=BOTH if where.is_gpu else (True,), shown=shown)
    np.logical_not(shown, out=shown)
    check(where, spec, q, k, v, atomic=BOTH if where.is_gpu else (), crowded=True, shown=shown)


def check_with_nan_in_hidden_keys(where, spec, backward, queries, shown, is_poisoned):
    (q, k, v), do = qkv(queries, len(shown), 32, batch=1, heads=(1, 1)), normal(1, 1, queries, 32, seed=3)
    clean, lse = (k.copy(), v.copy()), np.empty((1, 1, queries), F32)
    k[:, :, is_poisoned] = v[:, :, is_poisoned] = np.nan
    out = where(kept(where, spec), q, k, v, lse=lse, shown=shown)
    gradients = where(kept(where, backward), q, k, v, out, lse, do, shown=shown) if backward else ()
    results = dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *gradients)))
    assert_right(results, exact(spec, q, *clean, {"shown": shown}, do, out))


@on_pipelines("sm_90")
def test_nan_in_a_hole_of_whole_tiles_has_no_effect(where, pipeline):
    shown, fields = np.ones(700, np.int32), {"pipeline": pipeline, "shape": pt.TileFmhaShape((64, 64))}
    shown[120:390] = shown[640:] = 0
    is_poisoned = np.r_[128:384, 640:700]
    check_with_nan_in_hidden_keys(where, BY_KEY.replace(**fields), BY_KEY.backward(**fields), 70, shown, is_poisoned)


@on("gfx942")
def test_holes_among_more_tiles_than_a_list_has_entries(where):
    """With 1031 tiles an entry stands for three, and the last one for two."""
    shown = np.zeros(1030 * 16 + 5, np.int32)
    shown[:48] = shown[5000] = shown[9590:9700] = shown[-3:] = 1
    is_poisoned = np.r_[48:4992, 5040:9552, 9744:16464]
    spec, backward = BY_KEY.replace(**TINY_TILES, split_kv=2), BY_KEY.backward(**TINY_TILES) if where.is_gpu else None
    check_with_nan_in_hidden_keys(where, spec, backward, 5, shown, is_poisoned)


@on()
def test_more_tiles_of_queries_than_a_list_has_entries(where):
    spec = FmhaForward(mask=lambda batch, head, query, key: (query < 40) | (query > 8150 + key), **TINY_TILES)
    check(where, spec, *qkv(8200, 10, 32, batch=1, heads=(1, 1)), atomic=(True,), backward=TINY_TILES)


@on_pipelines()
def test_many_documents_in_long_sequences(where, pipeline):
    ids = np.sort(np.random.default_rng(0).integers(0, 9, (3, 2100)))
    spec = BY_DOCUMENT.replace(causal=True, pipeline=pipeline)
    check(where, spec, *qkv(2100, 2100, batch=3, heads=(2, 1)), atomic=BOTH, ids=ids)


def test_the_workspace_grows_no_faster_than_the_length():
    spec = BY_DOCUMENT.replace(target="sm_90", split_kv=2)
    backward = spec.backward(atomic=True)

    def workspaces(length):
        x, lse = pt.TensorSpec((2, 4, length, 64), "float16"), pt.TensorSpec((2, 4, length), F32)
        ids = pt.TensorSpec((2, length), "int32")
        plans = spec.plan(x, x, x, ids=ids), backward.plan(x, x, x, x, lse, x, ids=ids)
        return np.array([plan.workspace_bytes for plan in plans])

    short, long = workspaces(2**13), workspaces(2**19)
    assert np.all((short > 0) & (long <= 64 * short))
