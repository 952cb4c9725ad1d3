"""Score and mask functions: their arguments, their gradients, and extreme scores."""

import ml_dtypes
import numpy as np
import pytest

from pytile import lang
from pytile.ops import FmhaForward
from tests.ops.attention.checks import BOTH, check, ints, kept, on_pipelines, only_on_gpu, qkv
from tests.ops.attention.exact import exp, log, tanh
from tests.support import BF16, F16, F32, among_nan, among_sentinels, assert_only_wrote, normal, on


def capped(s, batch, head, query, key, slopes, gain, shift, cap=5.0):
    return cap * tanh(s * gain / cap) - slopes[head] * abs(query - key) + shift * batch * key


def in_document(batch, head, query, key, documents, reach=50):
    return (documents[batch, query] == documents[batch, key]) & (key <= query + reach + head)


@on_pipelines("gfx942")
def test_functions_take_arrays_scalars_numbers_and_defaults(where, pipeline):
    spec, arrays = FmhaForward(score=capped, mask=in_document, pipeline=pipeline), qkv(40, 100, heads=(2, 1))
    documents = np.sort(np.random.default_rng(0).integers(0, 3, (2, 100)))
    keywords = {"slopes": np.float16([0.1, 0.02]), "gain": np.array(1.5, F32), "shift": 0.01, "documents": documents}
    check(where, spec, *arrays, atomic=BOTH if where.is_gpu else (False,), gradients=("slopes", "gain"), **keywords)
    for numbers in [{"cap": 2, "reach": 3}, {"cap": 30, "reach": -10, "shift": -0.02}]:
        check(where, spec, *arrays, atomic=(), **keywords | numbers)


def biased(s, batch, head, query, key, dense, relative, buckets):
    """`dense` is shared by the batch and too narrow. `relative` is read twice, often out of range, once by a table."""
    return s + dense[head, query, key] + relative[query - key + 20] * relative[buckets[key]] / 2


@on_pipelines("sm_90")
def test_gradients_of_arrays_that_are_shared_read_twice_or_out_of_range(where, pipeline):
    spec = FmhaForward(causal="bottom_right", score=biased, pipeline=pipeline)
    keywords = {"dense": among_nan(normal(2, 70, 75, dtype=BF16), "F"), "relative": among_nan(normal(50, dtype=F32))}
    keywords["buckets"], arrays = np.arange(90) // 3 * 2 - 4, qkv(70, 90, heads=(2, 1), dtype=BF16)
    atomic = BOTH if where.is_gpu else (False,)
    check(where, spec, *arrays, atomic=atomic, gradients=("relative", "dense"), key_lengths=ints(90, 61), **keywords)


def with_bias(s, batch, head, query, key, bias):
    return s + bias[query, key]


@on("gfx942")
def test_an_arrays_gradient_may_be_given_and_is_overwritten(where):
    spec, (q, k, v), bias = FmhaForward(score=with_bias), qkv(20, 30, 32, heads=(1, 1)), normal(20, 30, dtype=F32)
    found, do = check(where, spec, q, k, v, gradients=("bias",), bias=bias), normal(2, 1, 20, 32, seed=3)
    d_bias = among_sentinels(20, 30, dtype=F32)
    arrays = q, k, v, found["out"], found["lse"], do
    assert where(kept(where, spec.backward(gradients=("bias",))), *arrays, bias=bias, d_bias=d_bias)[3] is d_bias
    np.testing.assert_array_equal(d_bias, found["d_bias"])
    assert_only_wrote(d_bias)


@pytest.mark.parametrize(
    ("where", "dtype", "pipeline"),
    [
        ("gfx942", F16, "portable"),
        ("sm_90", BF16, "warp_specialized"),
        *(only_on_gpu("gpu", dtype, "portable") for dtype in (F16, BF16, F32)),
        *(only_on_gpu("gpu", dtype, "warp_specialized", needs="wgmma") for dtype in (F16, BF16)),
    ],
    indirect=["where"],
    ids=str,
)
def test_a_bias_of_minus_infinity_or_the_least_number_along_whole_rows(where, dtype, pipeline):
    bias, least = normal(70, 140, dtype=dtype), ml_dtypes.finfo(dtype).min
    bias[3], bias[5], bias[69] = -np.inf, least, least
    bias[7, :130], bias[8, 10:], bias[9, :130], bias[10, 10:] = -np.inf, -np.inf, least, least
    bias[11, ::2], bias[11, 1::2] = least, -np.inf
    spec, arrays = FmhaForward(score=with_bias, pipeline=pipeline), qkv(70, 140, batch=1, heads=(2, 1), dtype=dtype)
    found = check(where, spec, *arrays, atomic=BOTH if where.is_gpu else (False,), gradients=("bias",), bias=bias)
    assert not found["out"][:, :, 3].any() and not found["d_bias"][3].any()


@on_pipelines("gfx942", "sm_90")
def test_scores_of_ten_thousand_either_way_and_a_negative_scale(where, pipeline):
    q, k, v = qkv(70, 140, batch=1, heads=(2, 1))
    q[..., 0], k[..., 0] = 100, 800
    q[:, :, ::2, 0] = -100
    k[:, :, 70:100, 0] = -800  # so a row's largest may come late, and dwarf all that went before
    for scale in (None, -0.125) if where.is_gpu else (None if where.target == "sm_90" else -0.125,):
        spec = FmhaForward(causal="bottom_right", scale=scale, pipeline=pipeline)
        check(where, spec, q, k, v, atomic=BOTH if where.is_gpu else (False,))


@on("gfx942")
def test_a_scale_of_zero_averages_the_values(where):
    check(where, FmhaForward(causal=True, scale=0), *qkv(20, 20, batch=1, heads=(1, 1)))


def undefined_where_hidden(s, batch, head, query, key, weights):
    """The logarithm is NaN above the diagonal, and in the branch that is not taken."""
    return lang.where(s > 0.01, log(s + 0.5), s) * weights[head] + log(query - key + 1.0) + exp(-s * s)


@on_pipelines("gfx942")
def test_nan_where_a_score_is_hidden_or_a_branch_not_taken_has_no_effect(where, pipeline):
    q, k, v = qkv(70, 70, batch=1, heads=(2, 1))
    q[...], k[...] = np.rint(q), np.rint(k)  # so that no rounding decides the branch
    spec = FmhaForward(causal=True, score=undefined_where_hidden, pipeline=pipeline)
    check(where, spec, q, k, v, atomic=(True,), gradients=("weights",), weights=np.float32([0.5, 2]))


@on("gfx942")
def test_functions_need_not_use_the_score_or_the_positions(where):
    spec = FmhaForward(score=lambda s, batch, head, query, key: 0, mask=lambda batch, head, query, key: head == 1)
    found = check(where, spec, *qkv(20, 40, batch=1, heads=(2, 1)), atomic=(True,))
    assert not found["dq"].any() and not found["dk"].any()


@on("sm_90")
def test_positions_count_from_zero_in_each_packed_sequence(where):
    spec = FmhaForward(
        score=lambda s, batch, head, query, key, bias: s + bias[batch, query - key + 10],
        mask=lambda batch, head, query, key, prefix: (key <= query) | (key < prefix[batch]),
    )
    keywords = {"q_offsets": ints(70, 70, 75, 220), "kv_offsets": ints(20, 30, 180, 330), "prefix": ints(5, 1, 140, 0)}
    arrays = qkv(230, 340, batch=None, heads=(2, 1))
    check(where, spec, *arrays, atomic=(True,), gradients=("bias",), crowded=True, bias=normal(4, 99), **keywords)


@on("gfx942")
def test_a_function_that_reads_a_rebound_variable_is_traced_again(where):
    reach = 3
    spec = FmhaForward(mask=lambda batch, head, query, key: abs(query - key) < reach)
    arrays = qkv(20, 40, batch=1, heads=(1, 1))
    narrow = check(where, spec, *arrays, atomic=())["out"]
    reach = 9
    assert np.any(check(where, spec, *arrays, atomic=())["out"] != narrow)


@on("gfx942")
def test_an_int_stays_an_int_and_so_can_index(where):
    spec = where.spec(FmhaForward(mask=lambda batch, head, query, key, shown, shift: shown[key + shift]))
    (q, k, v), shown = qkv(3, 20, batch=1, heads=(1, 1)), np.arange(30) == 12
    for shift in (0, 7, -5):
        assert np.array_equal(where(spec, q, k, v, shown=shown, shift=shift)[0, 0, 0], v[0, 0, 12 - shift])
    assert np.array_equal(spec.reference(q, k, v, shown=shown, shift=3)[0, 0, 0], v[0, 0, 9])


def in_last_block(batch, head, query, key, key_lengths, shown):
    head //= 2  # after which it may index a shorter axis
    return (lang.floor(key / 41) == lang.floor((key_lengths[batch] - 1) / 41)) & shown[head]


@on("gfx942")
def test_a_mask_may_read_the_lengths_change_its_positions_and_divide_exactly(where):
    q, k, v = qkv(1, 50, batch=1, heads=(2, 1))
    o = where(FmhaForward(mask=in_last_block), q, k, v, key_lengths=ints(42), shown=np.array([True]))
    assert np.array_equal(o[0, :, 0], v[0, [0, 0], 41])
