"""CDNA's pipeline. The lengths reach both of its loops: the one over full tiles, and the one that masks."""

import numpy as np
import pytest

import pytile as pt
from benchmarks.amd_loops import hot_loops
from pytile.ops import FmhaForward
from tests.ops.attention.checks import check, ints, only_on_gpu, paged, qkv
from tests.support import BF16, F16, F32, normal, refusal

CDNA = FmhaForward(pipeline="cdna", split_kv=1)
CAUSAL = CDNA.replace(causal="bottom_right")


def on_cdna(*places):
    return pytest.mark.parametrize("where", [*places, only_on_gpu("gpu", needs="warp_copy")], indirect=True)


def in_steps_of_32(rows, warps):
    """The shapes for the forward and the backward pass."""
    return pt.TileFmhaShape((rows, 32), warps), {"shape": pt.TileFmhaShape((32, rows), warps), "split_q": 1}


@on_cdna("gfx942", "gfx950", "host:gfx942", "host:gfx950")
def test_a_window_has_edges_before_and_after_its_full_tiles(where):
    shape, backward = in_steps_of_32(32, 1)
    spec = CAUSAL.replace(window=(165, 0), shape=shape)
    check(where, spec, *qkv(200, 230, 32, batch=1, heads=(1, 1), dtype=BF16), backward=backward)


@on_cdna("gfx90a", "gfx950")
def test_warps_of_16_rows_with_padded_heads_groups_and_splits(where):
    shape, backward = in_steps_of_32(32, 2)
    arrays = qkv(20, 250, 40, batch=1, heads=(2, 1), value_size=72)
    check(where, CAUSAL.replace(shape=shape, split_kv=2), *arrays, backward=backward, key_lengths=ints(241))


@on_cdna("gfx942")
@pytest.mark.parametrize("page_size", [16, 24, 64])
def test_pages_are_looked_up_ahead(where, page_size):
    (q, k, v), lengths = qkv(1, 210, 32, heads=(2, 1)), ints(210, 3)
    spec = CAUSAL.replace(window=(170, 0), shape=pt.TileFmhaShape((16, 32)))
    check(where, spec, q, paged(k, lengths, page_size), paged(v, lengths, page_size), atomic=(), key_lengths=lengths)


@on_cdna("gfx950")
def test_functions_dropout_and_sinks_with_their_gradients(where):
    shape, backward = in_steps_of_32(32, 1)
    spec = CDNA.replace(
        score=lambda s, batch, head, query, key, bias: s + bias[key],
        mask=lambda batch, head, query, key: (key < 40) | (key > 100 + query),
        dropout=0.25,
        shape=shape,
    )
    keywords = {"bias": normal(150, dtype=F32), "sinks": normal(1, dtype=F32), "seed": 7}
    arrays = qkv(40, 150, 32, batch=1, heads=(1, 1))
    check(where, spec, *arrays, gradients=("bias", "sinks"), backward=backward, **keywords)


def reads_of_each_kind(s, batch, head, query, key, slopes, kinds, table):
    """The same in every step; at a place that another read gives; and at one that the score gives."""
    return s * slopes[head] + table[kinds[key]] + table[(s > 1e6) * 1]


def in_one_document(batch, head, query, key, documents):
    return documents[query] == documents[key]


@on_cdna("gfx942", "host:gfx950")
def test_what_functions_read_may_be_read_early(where):
    spec = CDNA.replace(score=reads_of_each_kind, mask=in_one_document, shape=pt.TileFmhaShape((32, 32), 1))
    arrays = {"slopes": normal(1, dtype=F16), "table": normal(3, dtype=F16)}
    arrays |= {"kinds": np.arange(130, dtype=np.int32) % 3, "documents": np.int8(np.arange(130) // 75)}
    check(where, spec, *qkv(130, 130, 32, batch=1, heads=(1, 1)), atomic=(), **arrays)


def test_functions_leave_the_loads_in_flight(compiles):
    compiles("gfx942")
    q, bias = pt.TensorSpec((4, 16, 4096, 64), F16), pt.TensorSpec((4096, 4096), F16)
    spec = FmhaForward(score=lambda s, batch, head, query, key, bias: s + bias[query, key], mask=in_one_document)
    plan = spec.replace(target="gfx942").plan(q, q, q, bias=bias, documents=pt.TensorSpec((4096,), "int32"))
    assert not hot_loops(plan.compile().assembly)["pytile_fmha_forward"].waits_for_all_loads


def test_only_what_a_buffer_reaches_is_copied_straight_to_lds():
    spec, (q, k, v) = FmhaForward(target="gfx950"), qkv(70, 90)
    long = pt.TensorSpec((2, 2, 2**22, 64), F16)
    stages = [spec.plan(q, *others).spec.shape.stages for others in [(k, v), (k, v[:, :, ::-1]), (long, long)]]
    assert stages == [2, 1, 1]


def test_what_it_does_not_take_is_left_to_the_portable_pipeline():
    spec, (q, k, v) = FmhaForward(target="gfx942"), qkv(70, 90)
    for_backward = q, k, v, q, np.zeros(q.shape[:-1], F32), q
    assert spec.plan(q, k, v).spec.pipeline == spec.backward().plan(*for_backward).spec.pipeline == "cdna"
    plans = [
        spec.plan(*qkv(70, 90, dtype=F32)),
        spec.plan(*qkv(70, 90, 33)),
        spec.replace(shape=pt.TileFmhaShape((64, 48))).plan(q, k, v),
        spec.backward(atomic=True).plan(*for_backward),
    ]
    assert {plan.spec.pipeline for plan in plans} == {"portable"}
    refusal(spec.backward(pipeline="cdna", atomic=True), "leave out atomic=True", *for_backward)


@pytest.mark.parametrize(
    ("fields", "dtype", "message"),
    [
        ({"target": "gfx1201"}, F16, "matrix instructions of CDNA, which gfx1201 lacks"),
        ({}, F32, "16-bit floats, not float32"),
        ({"shape": pt.TileFmhaShape((64, 48))}, F16, "steps of 32, 64, 128 or 256"),
        ({"shape": pt.TileFmhaShape((256, 32))}, F16, "too small to share among 8 warps"),
        ({"shape": pt.TileFmhaShape((64, 64), stages=2)}, F16, "stages=2 only where gfx950"),
    ],
)
def test_it_says_why_it_cannot_serve(fields, dtype, message):
    refusal(CDNA.replace(**{"target": "gfx942", **fields}), message, *qkv(70, 90, 32, dtype=dtype))


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_the_default_loop_keeps_loads_in_flight_and_has_no_conflict(compiles, target):
    compiles(target)
    q = pt.TensorSpec((4, 16, 4099, 64), F16)
    plan = FmhaForward(causal=True, target=target).plan(q, q, q)
    (loop,) = hot_loops(plan.compile().assembly).values()
    assert not loop.waits_for_all_loads
    assert not {"bank conflict", "spill"} & {finding.cause for finding in plan.explain().findings}
    assert ("ds_read_b64_tr_b16" in {each.name for each in loop.instructions}) == (target == "gfx950")
