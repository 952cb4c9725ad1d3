"""Packed sequences, key lengths, pages, sinks, split keys and persistent blocks."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import FmhaForward
from tests.ops.attention.checks import BOTH, assert_right, check, ints, kept, on_pipelines, only_on_gpu, paged, qkv
from tests.ops.attention.exact import exact
from tests.support import BF16, F32, among_nan, normal, on

CAUSAL = FmhaForward(causal="bottom_right")


def packed_keywords(dtype=np.int64):
    """The sequences have: few queries; nothing; no keys; no queries; several tiles. Both arrays go on after them."""
    ends = {"q_offsets": (10, 10, 40, 40, 190), "kv_offsets": (140, 140, 140, 150, 290)}
    return {name: ints(*values, dtype=dtype) for name, values in ends.items()} | {"sinks": normal(2, dtype=F32)}


@on_pipelines("gfx942", "sm_90")
def test_packed_sequences_with_empty_ones_sinks_and_positions_past_the_last_end(where, pipeline):
    q, k, v = qkv(200, 300, batch=None, heads=(2, 1))
    q[:, 190:] = k[:, 290:] = v[:, 290:] = k[:, 140:150] = v[:, 140:150] = np.nan
    spec, atomic = CAUSAL.replace(pipeline=pipeline), BOTH if where.is_gpu else (False,)
    options = {"atomic": atomic, "gradients": ("sinks",), "crowded": True}
    found = check(where, spec, q, k, v, **options, **packed_keywords())
    assert not found["out"][:, 190:].any() and not found["dq"][:, 190:].any() and not found["dk"][:, 290:].any()


@on_pipelines("gfx942", "sm_90")
def test_nan_in_one_packed_sequence_stays_there(where, pipeline):
    spec, keywords = CAUSAL.replace(pipeline=pipeline), packed_keywords()
    keywords |= {
        "q_offsets": ints(10, 75, 80, 150, 200, dtype=int),
        "kv_offsets": ints(30, 99, 170, 200, 300, dtype=int),
    }
    (q, k, v), do = qkv(200, 300, batch=None, heads=(2, 1)), among_nan(normal(2, 200, 64, seed=3))
    clean = check(where, spec, q, k, v, atomic=(), **keywords)
    expected = exact(spec, q, k, v, keywords, do, clean["out"])
    queries, keys = np.r_[10:75, 80:150], np.r_[30:99, 170:200]
    q[:, queries] = do[:, queries] = k[:, keys] = v[:, keys] = np.nan
    out, lse = among_nan(clean["out"]), among_nan(clean["lse"])
    where.crowded(kept(where, spec), q, k, v, out=out, lse=lse, **keywords)
    for atomic in BOTH if where.is_gpu else (True,):
        own = "portable" if atomic and pipeline == "cdna" else pipeline  # which has no atomics
        backward = kept(where, spec.backward(pipeline=own, atomic=atomic, gradients=("sinks",)))
        results = dict(zip(("dq", "dk", "dv"), where.crowded(backward, q, k, v, out, lse, do, **keywords)))
        results |= {"out": out.copy(), "lse": lse.copy()}
        for name, result in results.items():
            spoilt = keys if name in ("dk", "dv") else queries
            result[:, spoilt] = expected[name].value[:, spoilt]
        assert_right(results, expected, f"with atomic={atomic}")


@on_pipelines("gfx942", "sm_90")
def test_nan_beyond_the_key_lengths_has_no_effect(where, pipeline):
    (q, k, v), lengths = qkv(40, 200, batch=4, heads=(1, 1), dtype=BF16), ints(129, 0, 200, 1)
    for sequence, length in enumerate(lengths):
        k[sequence, :, length:] = v[sequence, :, length:] = np.nan
    spec, atomic = CAUSAL.replace(pipeline=pipeline, split_kv=3), BOTH if where.is_gpu else (True,)
    check(where, spec, q, k, v, atomic=atomic, crowded=True, key_lengths=lengths, sinks=normal(1, dtype=BF16))


@on("sm_90")
@pytest.mark.parametrize("side", ["q_offsets", "kv_offsets"])
def test_only_one_side_may_be_packed(where, side):
    batched, packed = qkv(70, 70, batch=3, heads=(2, 1)), qkv(230, 230, batch=None, heads=(2, 1))
    arrays = [packed[0], *batched[1:]] if side == "q_offsets" else [batched[0], *packed[1:]]
    check(where, CAUSAL, *arrays, atomic=(True,), key_lengths=ints(3, 0, 70), **{side: ints(5, 30, 225)})


@on("gfx942")
def test_causal_needs_no_corner_where_each_packed_sequence_has_equal_lengths(where):
    ends = ints(3, 3, 70)
    arrays = qkv(80, 80, batch=None, heads=(2, 1))
    check(where, FmhaForward(causal=True), *arrays, atomic=(), q_offsets=ends, kv_offsets=ends)


@pytest.mark.parametrize(
    ("where", "page_size"),
    [("gfx942", 1), ("host:gfx942", 16), ("sm_90", 48), *(only_on_gpu("gpu", size) for size in (1, 16, 48, 256))],
    indirect=["where"],
)
def test_decoding_from_pages_that_are_shared_unused_or_partly_filled(where, page_size):
    (q, k, v), lengths = qkv(1, 600, batch=4, heads=(8, 2)), ints(600, 0, 97, 96)
    k, v = paged(k, lengths, page_size), paged(v, lengths, page_size, np.int64, seed=1)
    for cache in (k, v):
        cache.table[3, : 96 // page_size] = cache.table[0, : 96 // page_size]
    check(where, CAUSAL, q, k, v, atomic=(), key_lengths=lengths, sinks=normal(8))


@on("sm_90")
def test_packed_queries_against_paged_keys_and_plain_values(where):
    (_, k, v), lengths = qkv(1, 208, batch=3), ints(200, 50, 131)
    q = among_nan(normal(4, 100, 64))
    check(where, CAUSAL, q, paged(k, lengths, 16), v, atomic=(), q_offsets=ints(1, 1, 95), key_lengths=lengths)


@pytest.mark.parametrize(
    ("where", "splits"),
    [("gfx1100", 11), *(only_on_gpu("gpu", splits) for splits in (2, 8, 11, 128))],
    indirect=["where"],
)
def test_more_splits_than_tiles_add_nothing(where, splits):
    spec = FmhaForward(window=(100, 0), corner="bottom_right", split_kv=splits)
    for queries in (3, 150) if where.is_gpu else (3,):
        check(where, spec, *qkv(queries, 300, 80), atomic=(), key_lengths=ints(0, 290))


@on("gfx942")
def test_sinks_may_be_huge_or_minus_infinity(where):
    sinks = np.float32([-np.inf, 1e4, -1e4, 3])
    check(where, CAUSAL, *qkv(40, 30, batch=1), gradients=("sinks",), sinks=sinks)


@on_pipelines("sm_90")
def test_a_block_takes_several_even_items(where, pipeline):
    batch = 40 if where.is_gpu else 1
    arrays = qkv(140, 150, batch=batch, heads=(2, 2))
    check(where, FmhaForward(pipeline=pipeline), *arrays, atomic=BOTH, crowded=True)


@on_pipelines()
def test_hundreds_of_packed_sequences_of_which_many_are_empty(where, pipeline):
    lengths = np.random.default_rng(0).choice([0, 0, 1, 5, 64, 130, 200], (2, 300))
    q_offsets, kv_offsets = lengths.cumsum(1)
    arrays = qkv(q_offsets[-1] + 9, kv_offsets[-1] + 9, batch=None, heads=(2, 1))
    keywords = {"q_offsets": q_offsets, "kv_offsets": kv_offsets, "sinks": normal(2, dtype=F32)}
    check(where, CAUSAL.replace(pipeline=pipeline), *arrays, atomic=BOTH, gradients=("sinks",), **keywords)


def _with_bias(s, batch, head, query, key, bias):
    return s + bias[head, query - key + 100]


@on_pipelines()
def test_results_repeat_bit_for_bit_without_atomics(where, pipeline):
    spec = FmhaForward(causal=True, score=_with_bias, split_kv=2, pipeline=pipeline)
    keywords = {"bias": normal(8, 400, dtype=F32), "sinks": normal(8, dtype=F32)}
    (q, k, v), do = qkv(1100, 1100, batch=3, heads=(8, 2)), normal(3, 8, 1100, 64, seed=3)
    forward, backward = where.spec(spec), where.spec(spec.backward(pipeline=pipeline, gradients=("bias", "sinks")))

    def run():
        lse = np.empty(q.shape[:-1], F32)
        out = where(forward, q, k, v, lse=lse, **keywords)
        return [array.tobytes() for array in (out, lse, *where(backward, q, k, v, out, lse, do, **keywords))]

    first = run()
    for _ in range(4):
        assert [again == bits for again, bits in zip(run(), first)] == [True] * 7


@pytest.mark.gpu
def test_lengths_on_the_gpu_are_forced_into_range():
    torch = pytest.importorskip("torch")
    (q, k, v), lengths = qkv(70, 100, batch=3), ints(-5, 2**31 - 1, 101)
    tensors = [torch.from_numpy(array.copy()).cuda() for array in (q, k, v, lengths)]
    out = CAUSAL.replace()(*tensors[:3], key_lengths=tensors[3]).cpu().numpy()
    assert_right({"out": out}, exact(CAUSAL, q, k, v, {"key_lengths": lengths.clip(0, 100)}))


def test_a_table_may_serve_keys_and_values_and_need_no_lengths():
    (q, k, v), table = qkv(2, 32, heads=(2, 1)), ints([2, 0], [3, 1])
    caches = [pt.Paged(array.reshape(4, 1, 16, 64)[np.argsort(table.ravel())], table) for array in (k, v)]
    assert_right({"out": CAUSAL.replace(target="gfx950")(q, *caches, mode="sim")}, exact(CAUSAL, q, k, v, {}))
