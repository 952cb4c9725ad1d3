"""Targets, dtypes, sizes, bands and layouts."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import FmhaForward
from tests.ops.attention.checks import BOTH, assert_right, check, ints, kept, on_pipelines, only_on_gpu, qkv
from tests.ops.attention.exact import exact
from tests.support import (
    BF16,
    F16,
    F32,
    Where,
    among_nan,
    among_sentinels,
    assert_only_wrote,
    normal,
    on,
    refusal,
    unit,
)

CAUSAL = FmhaForward(causal="bottom_right")

# Each simulated row has a target, a dtype and sizes of its own.
_HEADS = [
    ("gfx90a", BF16, 32, 32),
    ("gfx942", F16, 256, 256),
    ("gfx950", BF16, 192, 128),
    ("gfx1100", F16, 80, 80),
    ("gfx1201", BF16, 96, 96),
    ("sm_80", F16, 128, 128),
    ("sm_90", BF16, 128, 128),
    ("sm_90", F16, 256, 256),
    ("gfx942", F32, 20, 7),
    ("host:gfx942", BF16, 64, 64),
    ("host:gfx950", BF16, 32, 32),
    ("host:gfx1201", F16, 32, 32),
]


@pytest.mark.parametrize(("where", "dtype", "size", "value_size"), _HEADS, indirect=["where"], ids=str)
def test_each_target_dtype_and_head_size(where, dtype, size, value_size):
    arrays = qkv(70, 90, size, batch=1, heads=(2, 1), value_size=value_size, dtype=dtype)
    check(where, CAUSAL, *arrays, atomic=(size in (32, 96, 128, 192),))


@pytest.mark.parametrize(
    ("where", "dtype", "size", "queries", "atomic"),
    [("gfx942", F16, 160, 20, (True,)), ("gfx1100", F32, 256, 1, ()), ("gfx1201", F32, 256, 40, (False,))],
    indirect=["where"],
    ids=str,
)
def test_the_default_tiles_suit_awkward_heads(where, dtype, size, queries, atomic):
    check(where, CAUSAL, *qkv(queries, 20, size, batch=1, heads=(1, 1), dtype=dtype), atomic=atomic)


def test_a_warp_of_cdna_that_owns_32_queries_needs_steps_of_32_keys():
    spec = CAUSAL.replace(shape=pt.TileFmhaShape((64, 48), warps=2), target="gfx942")
    arrays = qkv(70, 70, batch=1, heads=(1, 1))
    refusal(spec, "steps of a multiple of 32 too, and not 48; change that length, or use 4 warps", *arrays)
    check(Where("gfx942"), spec.replace(shape=pt.TileFmhaShape((64, 48), warps=4)), *arrays, atomic=())


@on_pipelines()
@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [(BF16, 32, 32), (F16, 80, 80), (BF16, 96, 96), (BF16, 128, 128), (F16, 192, 128), (BF16, 256, 256), (F16, 8, 136)],
    ids=str,
)
def test_each_head_size_at_length(where, pipeline, dtype, size, value_size):
    arrays = qkv(530, 700, size, value_size=value_size, dtype=dtype)
    check(where, CAUSAL.replace(pipeline=pipeline), *arrays, atomic=BOTH)


@on()
@pytest.mark.parametrize("size", [1, 20, 96, 128, 256])
def test_float32_keeps_all_its_bits(where, size):
    check(where, CAUSAL, *qkv(150, 210, size, dtype=F32), atomic=BOTH)


@on_pipelines("gfx942", "sm_90")
def test_lengths_of_one_and_around_a_tile(where, pipeline):
    spec = CAUSAL.replace(pipeline=pipeline, shape=pt.TileFmhaShape((64, 64)), split_kv=1)
    lengths = [(1, 1), (63, 65), (64, 64), (65, 63)]
    if where.is_gpu:
        lengths += [(queries, keys) for queries in (127, 128, 129, 257) for keys in (127, 128, 129, 191, 192, 193, 321)]
    for queries, keys in lengths:
        check(where, spec, *qkv(queries, keys, heads=(1, 1), batch=1), backward={"shape": spec.shape})


@pytest.mark.parametrize("where", ["gfx90a"], indirect=True)
def test_small_probabilities_survive_matrix_units_that_flush_subnormals(where):
    """Among 2048 keys, many a probability is below fp16's least normal number."""
    (q, k, v), do = qkv(16, 2048, 32, batch=1, heads=(1, 1)), normal(1, 1, 16, 32, seed=3)
    spec, expected = FmhaForward(), exact(FmhaForward(), q, k, v, {}, do)
    o, lse = expected["out"].value.astype(F16), expected["lse"].value.astype(F32)
    for name, gradient in zip(("dq", "dk", "dv"), where(spec.backward(atomic=True), q, k, v, o, lse, do)):
        value = expected[name].value
        assert np.linalg.norm(gradient - value) < 2 * unit(F16) * np.linalg.norm(value), name


@on("gfx942")
def test_28_heads_on_4(where):
    check(where, CAUSAL, *qkv(70 if where.is_gpu else 5, 40, batch=1, heads=(28, 4)))


_BANDS = [
    {"causal": "top_left", "window": (40, 7)},
    {"window": (3, 70), "corner": "bottom_right"},
]
_MORE_BANDS = [
    {"causal": True, "window": (0, None), "corner": "bottom_right"},
    {"window": (None, 17), "corner": "top_left"},
    {"window": (130, None), "corner": "bottom_right"},
    {"window": (2**40, 2**31), "corner": "top_left"},
]


@pytest.mark.parametrize(
    ("where", "band"),
    [("gfx942", _BANDS[0]), ("sm_90", _BANDS[1]), *(only_on_gpu("gpu", band) for band in _BANDS + _MORE_BANDS)],
    indirect=["where"],
    ids=str,
)
def test_a_window_counts_from_its_corner(where, band):
    for queries, keys in [(70, 300), (300, 70)] if where.is_gpu else [(40, 200), (200, 40)]:
        check(where, FmhaForward(**band), *qkv(queries, keys, batch=1, heads=(2, 1)))


@on_pipelines("gfx942", "sm_90")
def test_a_query_that_sees_no_key_gets_zeros(where, pipeline):
    found = check(where, CAUSAL.replace(pipeline=pipeline), *qkv(200, 30, batch=1, heads=(2, 1)), atomic=BOTH)
    assert not found["out"][:, :, :170].any() and not found["dq"][:, :, :170].any()
    assert np.all(found["lse"][:, :, :170] == -np.inf) and np.isfinite(found["lse"][:, :, 170:]).all()


@on("gfx942", "sm_90")
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 70, 70), (2, 0, 70), (2, 70, 0), (2, 0, 0)])
def test_no_batches_queries_or_keys(where, batch, queries, keys):
    found = check(where, CAUSAL, *qkv(queries, keys, batch=batch), atomic=BOTH if where.is_gpu else (False,))
    assert not any(found[name].any() for name in ("out", "dq", "dk", "dv")) and np.all(found["lse"] == -np.inf)


# ---- Layouts ----


def heads_inside(array):
    return among_nan(array.swapaxes(1, 2)).swapaxes(1, 2)


def transposed(array):
    return among_nan(array, "F")


def unaligned(array):
    return among_nan(np.concatenate([np.full_like(array[..., :1], np.nan), array], -1))[..., 1:]


def backwards(array):
    return among_nan(array[::-1, ::-1, ::-1, ::-1])[::-1, ::-1, ::-1, ::-1]


def broadcast(array):
    return np.broadcast_to(array[:1, :1], array.shape)


_LAYOUTS = [
    (heads_inside, broadcast, broadcast, heads_inside),
    (transposed, unaligned, backwards, transposed),
    (unaligned, transposed, transposed, broadcast),
    (backwards, backwards, unaligned, unaligned),
]


@pytest.mark.parametrize(
    ("where", "layouts"),
    [("sm_90", _LAYOUTS[0]), ("gfx942", _LAYOUTS[1]), *(only_on_gpu("gpu", layouts) for layouts in _LAYOUTS)],
    indirect=["where"],
)
def test_any_strides(where, layouts):
    plain = [*qkv(70, 80), normal(2, 4, 70, 64, seed=3)]
    q, k, v, do = (lay_out(array) for lay_out, array in zip(layouts, plain))
    out, lse = among_sentinels(*q.shape, order="F")[:, ::-1], among_sentinels(*q.shape[:-1], dtype=F32, order="F")
    assert where(CAUSAL, q, k, v, out=out, lse=lse) is out
    dq = among_sentinels(2, 4, 70, 129)[..., 1::2]
    gradients = where(CAUSAL.backward(atomic=layouts[0] is transposed), q, k, v, out, lse, do, dq=dq)
    results = {"out": out, "lse": lse} | dict(zip(("dq", "dk", "dv"), gradients))
    assert_right(results, exact(CAUSAL, q, k, v, {}, do, out))
    for array in (out, lse, dq):
        assert_only_wrote(array)


@on("sm_90")
def test_a_warm_spec_notices_an_array_that_tma_cannot_copy(where):
    q, k, v = qkv(200, 30, batch=1, heads=(2, 1))
    for values in (v, unaligned(v)):
        check(where, CAUSAL, q, k, values, atomic=())


@on_pipelines("sm_90")
def test_one_array_may_be_q_k_and_v(where, pipeline):
    x = normal(2, 2, 70, 64)
    check(where, FmhaForward(causal=True, pipeline=pipeline), x, x, x, atomic=())


# ---- Past 2^31 elements ----


def far_apart(array):
    """Its two batches lie 2^31 elements apart. Untouched pages take no memory."""
    memory = np.zeros(2**31 + array[0].size, array.dtype)
    spread = np.lib.stride_tricks.as_strided(memory, array.shape, (2**31 * array.itemsize, *array.strides[1:]))
    spread[...] = array
    return spread


@pytest.mark.parametrize("where", ["gfx942", "sm_90"], indirect=True)
def test_batches_2_to_the_31_elements_apart(where):
    q, k, v, do, out, dq, dk = (far_apart(normal(2, 1, 70, 64, seed=seed)) for seed in range(7))
    lse = np.empty((2, 1, 70), F32)
    where(CAUSAL, q, k, v, out=out, lse=lse)
    *_, dv = where(CAUSAL.backward(atomic=True), q, k, v, out, lse, do, dq=dq, dk=dk)
    assert_right({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, exact(CAUSAL, q, k, v, {}, do, out))


@pytest.mark.parametrize("where", ["gfx942"], indirect=True)
def test_a_simulated_cache_past_2_to_the_31_elements(where):
    q, k, v = qkv(1, 48, 128, heads=(8, 8))
    pages, table = np.zeros((2**17 + 12, 8, 16, 128), F16), 2**17 + np.arange(12, dtype=np.int32).reshape(2, 2, 3)
    table[:, 0, 0] = 5, 6
    for array, entries in zip((k, v), table):
        pages[entries] = array.reshape(2, 8, 3, 16, 128).swapaxes(1, 2)
    out = where(CAUSAL, q, pt.Paged(pages, table[0]), pt.Paged(pages, table[1]))
    assert_right({"out": out}, exact(CAUSAL, q, k, v, {}))


def _torch_with_room(gibibytes):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs PyTorch with {gibibytes} GiB of free GPU memory")
    return torch


@pytest.mark.gpu
def test_a_cache_past_2_to_the_31_elements():
    torch = _torch_with_room(6)
    (q, k, v), lengths = qkv(1, 48, 128, heads=(32, 8)), ints(48, 37)
    table = 2**17 + np.arange(12, dtype=np.int32).reshape(2, 2, 3)
    table[:, 0, 0] = 5, 6
    pages = torch.full((2**17 + 12, 8, 16, 128), np.nan, dtype=torch.float16, device="cuda")

    def on_gpu(array):
        return torch.from_numpy(array.copy()).cuda()

    for array, entries in zip((k, v), table):
        for page, values in zip(entries.ravel(), array.reshape(2, 8, 3, 16, 128).swapaxes(1, 2).reshape(6, 8, 16, 128)):
            pages[int(page)] = on_gpu(values)
    caches = [pt.Paged(pages, on_gpu(entries)) for entries in table]
    out = CAUSAL.replace()(on_gpu(q), *caches, key_lengths=on_gpu(lengths)).cpu().numpy()
    del pages, caches
    torch.cuda.empty_cache()
    assert_right({"out": out}, exact(CAUSAL, q, k, v, {"key_lengths": lengths}))


@on_pipelines()
def test_both_passes_on_arrays_past_2_to_the_31_elements(where, pipeline):
    """To save memory, one array is both q and do, and all batches share their keys."""
    torch = _torch_with_room(28)
    spec, batch = kept(where, FmhaForward(causal="top_left", pipeline=pipeline)), 2**11 + 1
    x = torch.randn((batch, 8, 1024, 128), dtype=torch.float16, device="cuda")
    k, v = (normal(1, 1, 40, 128, seed=seed) for seed in (1, 2))
    shared = [torch.from_numpy(array).cuda().expand(batch, 1, 40, 128) for array in (k, v)]
    lse = torch.empty(x.shape[:-1], dtype=torch.float32, device="cuda")
    out = spec(x, *shared, lse=lse)
    for atomic in BOTH:
        gradients = spec.backward(pipeline=pipeline, atomic=atomic)(x, *shared, out, lse, x)
        for at in (0, batch // 2, batch - 1):
            own_x, *own = [array[at : at + 1].cpu().numpy() for array in (x, out, lse, *gradients)]
            results = dict(zip(("out", "lse", "dq", "dk", "dv"), own))
            assert_right(results, exact(spec, own_x, k, v, {}, own_x, results["out"]), f"in batch {at}")
        del gradients
    del x, out
    torch.cuda.empty_cache()


@on_pipelines("gfx942", "sm_90")
def test_blocks_may_share_the_queries_of_a_tile_of_keys(where, pipeline):
    spec = FmhaForward(causal="bottom_right", pipeline=pipeline)
    arrays, ends = qkv(300, 150, batch=None, heads=(2, 1)), {"q_offsets": ints(40, 290), "kv_offsets": ints(130, 145)}
    check(where, spec, *arrays, atomic=(where.target == "sm_90",), backward={"split_q": 3}, **ends)
