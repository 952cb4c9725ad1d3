"""What attention refuses, and that its advice works."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import FmhaBackward, FmhaForward
from tests.ops.attention.checks import check, ints, qkv
from tests.support import BF16, F16, F32, Where, normal, refusal

PLAIN = FmhaForward(target="gfx942")
Q, K, V = normal(2, 4, 10, 32), normal(2, 2, 12, 32, seed=1), normal(2, 2, 12, 32, seed=2)
LSE, PAGES, TABLE = np.zeros((2, 4, 10), F32), normal(6, 2, 4, 32), ints([0, 1, 2], [3, 4, 5])
PACKED = {"q": Q[0], "k": K[0], "v": V[0], "q_offsets": ints(4, 10), "kv_offsets": ints(4, 12)}


def refuse(spec, match, **changes):
    named = {"q": Q, "k": K, "v": V} | ({"o": Q, "lse": LSE, "do": Q} if isinstance(spec, FmhaBackward) else {})
    named |= changes
    return refusal(spec, match, *(named.pop(name) for name in spec.operand_names), **named)


@pytest.mark.parametrize(
    "fields", [{"causal": True}, {"window": (3, 3)}, {"causal": True, "window": (3, None)}], ids=str
)
def test_unequal_lengths_need_a_corner_and_both_that_are_named_serve(fields):
    spec, arrays = PLAIN.replace(**fields), qkv(1, 100, 32, batch=1, heads=(1, 1))
    text = refusal(spec, "1 queries and 100 keys.*'bottom_right'.*'top_left'", *arrays)
    field = "causal" if "causal='top_left'" in text else "corner"
    for corner in ("bottom_right", "top_left"):
        assert f"{field}={corner!r}" in text
        check(Where("gfx942"), spec.replace(**{field: corner}), *arrays, atomic=())


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"q": Q[0]}, r"q has the shape \(4, 10, 32\); pass \[batch, head, position, size\]"),
        ({"q": Q.astype(np.float64)}, "q is float64"),
        ({"v": V.astype(BF16)}, "q is float16 and v is bfloat16"),
        ({"v": V[:, :, :5]}, "k and v may differ only in their last axis"),
        ({"k": K[..., :16]}, "the same head size"),
        ({"q": Q[:, :3]}, "2 key heads must divide the 3 query heads"),
        ({"v": normal(2, 2, 12, 257)}, "from 1 to 256"),
        ({"q": Q[:1]}, "q has 1, k has 2"),
        ({"out": np.empty(Q.shape, F32)}, "out is float32"),
        ({"out": np.empty(K.shape, F16)}, "out .*shape"),
        ({"out": Q[:, ::-1]}, "overlaps"),
        ({"k": Q, "v": Q.copy(), "q": Q.copy(), "out": Q}, "overlaps"),
        ({"lse": LSE.astype(F16)}, r"lse is float16.*pass float32 of \(2, 4, 10\)"),
        ({"lse": np.broadcast_to(LSE, LSE.shape)}, "read-only"),
        ({"sinks": normal(2)}, "each of the 4 query heads"),
        ({"seed": 1}, "seed is for dropout"),
        ({"key_length": ints(1, 1)}, "did you mean 'key_lengths'"),
        ({"key_lengths": np.float32([1, 1])}, "int32 or int64"),
        ({"key_lengths": ints(1, 1, 1)}, "key_lengths has 3"),
        ({"key_lengths": ints(1, 13)}, r"key_lengths\[1\] is 13.*0 to 12"),
        ({"key_lengths": ints(-1, 3)}, r"key_lengths\[0\] is -1"),
        ({"q_offsets": ints(4, 10)}, r"with q_offsets, pass \[head, position, size\]"),
        (PACKED | {"q_offsets": ints(0, 4, 10)}, "with no 0 in front"),
        (PACKED | {"q_offsets": ints(4, 3)}, r"q_offsets\[1\] is 3.*cumulative sum"),
        (PACKED | {"kv_offsets": ints(4, 13)}, r"kv_offsets\[1\] is 13.*12 positions of k"),
        (PACKED | {"kv_offsets": ints(4, 2**32 + 5, dtype=np.int64)}, rf"kv_offsets\[1\] is {2**32 + 5}"),
        (PACKED | {"key_lengths": ints(5, 1)}, r"key_lengths\[0\] is 5, but k holds 4"),
        (PACKED | {"k": pt.Paged(PAGES, TABLE)}, "pass key_lengths, not kv_offsets"),
        ({"k": pt.Paged(PAGES, TABLE + 1)}, r"k\.table\[1, 2\] is 6, but the pages are 0 to 5"),
        ({"v": pt.Paged(PAGES, TABLE - 1), "key_lengths": ints(1, 0)}, r"v\.table\[0, 0\] is -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(changes, match):
    refuse(PLAIN, match, **changes)


@pytest.mark.parametrize(
    ("fields", "changes", "match"),
    [
        (
            {"causal": True},
            PACKED | {"k": Q[0], "v": Q[0], "kv_offsets": ints(5, 10)},
            "sequence 0 has 4 queries and 5",
        ),
        ({"causal": True}, {"q": Q[0], "q_offsets": ints(4, 10)}, "only one of q and k is packed"),
        ({"dropout": 0.1}, {}, "needs a seed"),
        ({"dropout": 0.1}, {"seed": 1.5}, "seed"),
        ({"dropout": 0.1}, {"seed": ints(1, 2)}, "an array of one"),
        ({"pipeline": "warp_specialized"}, {}, "needs wgmma, which gfx942 lacks"),
        ({"pipeline": "warp_specialized", "target": "sm_90"}, {"k": pt.Paged(PAGES, TABLE)}, "k is paged"),
        (
            {"pipeline": "warp_specialized", "target": "sm_90", "shape": pt.TileFmhaShape((32, 32))},
            {},
            "64, 128 or 192",
        ),
        ({"shape": pt.TileFmhaShape((48, 32), warps=2)}, {}, "each warp needs a multiple of 16"),
        ({"shape": pt.TileFmhaShape((64, 256), stages=4)}, {}, "LDS"),
        ({"score": lambda s, b, h, i, j, bias: s + bias[j]}, {}, "bias"),
        ({"score": lambda s, b, h, i, j, bias: s + bias[j]}, {"bias": normal(3, 3)}, "2 axes, and is indexed by 1"),
        ({"score": lambda s, b, h, i, j, bias: s + bias[:, j]}, {"bias": normal(3, 3)}, "with no slices"),
        ({"score": lambda s, b, h, i, j, bias: s + bias}, {"bias": normal(3)}, "bias is an array, so index it"),
        ({"score": lambda s, b, h, i, j, bias: bias * s}, {"bias": normal(3)}, "bias is an array, so index it"),
        ({"score": lambda s, b, h, i, j, bias: s + bias[h]}, {"bias": 0.5}, "bias|tile"),
        ({"score": lambda s, b, h, i, j: None}, {}, "the score function returned None"),
        ({"mask": lambda b, h, i, j: i >= j and j > 0}, {}, "&"),
        ({"mask": lambda b, h, i, j, shown: (i >= j) & shown}, {"shown": np.ones(3, bool)}, "shown is an array"),
        ({"mask": lambda b, h, i, j, ids: ids == 1}, {"ids": ints(1, 2)}, "ids is an array, so index it"),
        ({"mask": lambda b, h, i, j: pt.lang.where(i >= j, 0.0, -np.inf)}, {}, "returned float32, but it must return"),
        ({"mask": lambda b, h, i, j, pad: ~pad[j]}, {"pad": ints(0, 1)}, "`!= 0` before"),
        ({"score": lambda s, b, h, i, j: i >= j}, {}, "did you mean mask="),
        ({"mask": lambda b, h, i, j: (i >= j) | (h // 2 in {0, 1})}, {}, "a set or a dict cannot look one up"),
        ({"score": lambda s, b, h, i, j, w: s + w[b, j]}, {"w": normal(1, 99)}, "axis 0 of w is too short"),
        ({"score": lambda s, b, h, i, j, w: s + w[i, j]}, {"w": normal(1, 99)}, "indexed by `query`"),
        ({"score": lambda s, b, h, i, j, w: s * w[h]}, {"w": normal(1)}, "indexed by `head`"),
        ({}, {"causal": True}, "is a field of the spec"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_that_the_call_does_not_suit(fields, changes, match):
    refuse(PLAIN.replace(**fields), match, **changes)


BIASED = PLAIN.replace(score=lambda s, batch, head, query, key, bias: s + bias[key])


@pytest.mark.parametrize(
    ("spec", "changes", "match"),
    [
        (PLAIN.backward(), {"k": pt.Paged(PAGES, TABLE)}, "only the forward pass"),
        (PLAIN.backward(), {"lse": Q, "do": LSE}, r"The arguments are \(q, k, v, o, lse, do\)"),
        (PLAIN.backward(), {"do": Q.astype(F32)}, "do is float32"),
        (PLAIN.backward(), {"dk": np.empty_like(Q)}, "dk .*shape"),
        (PLAIN.backward(), dict.fromkeys(("dk", "dv"), np.empty_like(K)), "overlaps"),
        (PLAIN.backward(), {"dv": V}, "overlaps"),
        (PLAIN.backward(causal=True), {}, "ambiguous"),
        (PLAIN.backward(gradients=("sinks",)), {}, "sinks"),
        (BIASED.backward(gradients=("bias",)), {"bias": ints(1, 2)}, "only floats have gradients"),
        (BIASED.backward(gradients=("bias",)), {"bias": 0.5}, "bias"),
        (BIASED.backward(), {"bias": normal(3), "d_bias": normal(3)}, "d_bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_of_the_backward_pass(spec, changes, match):
    refuse(spec, match, **changes)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: FmhaForward(causal="lower"), "'top_left'"),
        (lambda: FmhaForward(window=(-1, 0)), "None for no limit"),
        (lambda: FmhaForward(window=5), r"\(left, right\)"),
        (lambda: FmhaForward(corner="top_left"), "there is none"),
        (lambda: FmhaForward(causal="top_left", corner="bottom_right"), "differ"),
        (lambda: FmhaForward(scale=float("nan")), "a finite number"),
        (lambda: FmhaForward(dropout=1.5), "a share from 0 to 1"),
        (lambda: FmhaForward(split_kv=0), "from 1 to"),
        (lambda: FmhaForward(shape=(64, 64)), "TileFmhaShape"),
        (lambda: pt.TileFmhaShape((64, 40)), "a multiple of 16"),
        (lambda: FmhaForward(mask=np.ones(3, bool)), "a function"),
        (lambda: FmhaForward(score=lambda s: s), r"\(s, batch, head, query, key\)"),
        (lambda: FmhaForward(mask=lambda b, h, i, j, *more: True), "a name of its own"),
        (lambda: FmhaForward(mask=lambda b, h, i, j, seed: True), "rename"),
        (lambda: FmhaForward(mask=lambda b, h, i, j, out: True), "rename"),
        (lambda: BIASED.backward(gradients="bias"), "a tuple of names"),
        (lambda: BIASED.backward(gradients=("slopes",)), "choose from bias, sinks"),
        (lambda: BIASED.backward(split_kv=2), "split_kv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_fields(make, match):
    with pytest.raises(pt.SpecError, match=match):
        make()


def test_a_warm_spec_refuses_bad_contents_too():
    spec = PLAIN.replace()
    spec(Q, K, V, key_lengths=ints(1, 12))
    refuse(spec, r"key_lengths\[1\] is 13", key_lengths=ints(1, 13))


def test_too_many_keys():
    q, k = pt.TensorSpec((1, 1, 1, 32), F16), pt.TensorSpec((1, 1, 2**29 + 1, 32), F16)
    with pytest.raises(pt.SpecError, match=f"there are {2**29 + 1} keys"):
        PLAIN.plan(q, k, k)
