"""FusedMoe against a loop over the tokens' choices in float64."""

import json

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.kernel.choosing import exact_context
from pytile.kernel.spec import call_of_spec
from pytile.ops import FusedMoe, GroupedGemm
from pytile.targets import TARGET_NAMES
from pytile.tuning import records
from tests.support import BF16, F16, F32, among_nan, among_sentinels, assert_only_wrote, f64, normal, on, refusal, unit

MOE = FusedMoe()


def layer(tokens=21, experts=4, top_k=2, hidden=64, intermediate=40, dtype=BF16):
    """Expert 1 is idle, the first token has one expert twice, and the last has an id of -1 whose weight is NaN."""
    ids = np.random.default_rng(tokens).choice([0, *range(2, experts)], (tokens, top_k)).astype("int32")
    weights = normal(tokens, top_k, dtype=F32)
    ids[:1], ids[-1:, 0], weights[-1:, 0] = 2, -1, np.nan
    w_up = (normal(experts, 2 * intermediate, hidden, dtype=F32) / hidden**0.5).astype(dtype)
    w_down = (normal(experts, hidden, intermediate, dtype=F32, seed=1) / intermediate**0.5).astype(dtype)
    x = among_nan(normal(tokens, hidden, dtype=dtype))
    return {"x": x, "w_up": w_up, "w_down": w_down, "ids": ids, "weights": weights}


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def by_loop(x, w_up, w_down, ids, weights, bias_up=None, bias_down=None, activation=swiglu, is_interleaved=False):
    w_up, w_down = (f64(w.dequantize() if isinstance(w, pt.Quantized) else w) for w in (w_up, w_down))
    result = np.zeros(x.shape)
    for choice in np.ndindex(ids.shape):
        if 0 <= (expert := ids[choice]) < len(w_up):
            z = w_up[expert] @ f64(x[choice[:-1]]) + (0 if bias_up is None else f64(bias_up[expert]))
            y = activation(*(z.reshape(-1, 2).T if is_interleaved else z.reshape(2, -1)))
            row = w_down[expert] @ y + (0 if bias_down is None else f64(bias_down[expert]))
            result[choice[:-1]] += float(weights[choice]) * row
    return result


def assert_rows(out, expected):
    """Each token's row as a vector, which three roundings have moved. A row of zeros must be exact."""
    assert out.shape == expected.shape
    errors, lengths = (np.linalg.norm(each, axis=-1) for each in (f64(out) - expected, expected))
    assert np.all(errors <= max(3 * unit(out.dtype), 1e-5) * lengths)


@on("gfx942", "host:gfx942", "sm_90")
def test_every_routing(where):
    spec, named = where.spec(MOE), layer()
    out = among_sentinels(*named["x"].shape, dtype=BF16)
    assert where(spec, **named, out=out) is out
    assert_rows(out, by_loop(**named))
    assert_only_wrote(out)
    assert where(spec, **named, out=among_sentinels(*out.shape, dtype=BF16)).tobytes() == out.tobytes()
    np.testing.assert_allclose(spec.reference(**named), by_loop(**named), atol=1e-12)
    for expert in (3, -1):
        named |= {"ids": np.full_like(named["ids"], expert), "weights": np.nan_to_num(named["weights"])}
        assert_rows(where(spec, **named, out=out), by_loop(**named))
    assert where(spec, **layer(tokens=0)).shape == (0, 64)


@pytest.mark.parametrize("target", sorted(set(TARGET_NAMES) - {"gfx942", "sm_90"}))
def test_the_other_targets(target):
    named = layer(tokens=5, experts=3, hidden=32, intermediate=16, dtype=F16)
    assert_rows(FusedMoe(target=target)(**named), by_loop(**named))


@on("sm_90")
@pytest.mark.parametrize("copy_rows", [False, True])
def test_biases_pairs_numbers_and_batches(where, copy_rows):
    def gpt_oss(gate, up, limit, alpha=1.702):
        gate = lang.minimum(gate, limit)
        return gate * lang.sigmoid(alpha * gate) * (lang.clip(up, -limit, limit) + 1)

    def by_numpy(gate, up):
        return np.minimum(gate, 1) / (1 + np.exp(-1.702 * np.minimum(gate, 1))) * (up.clip(-1, 1) + 1)

    spec, named = FusedMoe(gpt_oss, "interleaved", copy_rows=copy_rows), layer(dtype=F16)
    named |= {name: named[name].reshape(3, 7, -1) for name in ("x", "ids", "weights")}
    named |= {"ids": named["ids"].astype("int64"), "bias_up": normal(4, 80), "bias_down": normal(4, 64, dtype=F32)}
    if not copy_rows:  # axes that do not merge
        named["x"] = among_nan(named["x"])
    expected = by_loop(**named, activation=by_numpy, is_interleaved=True)
    assert_rows(where(spec, **named, limit=1), expected)
    np.testing.assert_allclose(spec.reference(**named, limit=1), expected, atol=1e-6)


@on("sm_90")
def test_odd_sizes_and_transposed_arrays_in_place(where):
    named = layer(tokens=9, top_k=3, hidden=13, intermediate=5, dtype=F32)
    named |= {name: among_nan(named[name], "F") for name in ("x", "w_up", "w_down", "weights")}
    expected = by_loop(**named)
    assert_rows(where(MOE, **named, out=named["x"]), expected)


@on("gfx942", "sm_90")
def test_prepared_quantized_experts(where):
    spec, named, rng = where.spec(MOE), layer(tokens=7, experts=3, intermediate=32), np.random.default_rng(0)
    for name in ("w_up", "w_down"):
        *leading, k = named[name].shape
        codes = rng.integers(0, 256, (*leading, k // 2), np.uint8)
        scales = (rng.random((*leading, k // 32)) / 16).astype(F16)
        named[name] = pt.Quantized(codes, scales, block=(1, 32), code_dtype=pt.int4)
    prepared = {name: spec.prepare(named[name]) for name in ("w_up", "w_down")}
    assert prepared["w_down"].shape == (3, 64, 32)
    assert_rows(where(spec, **named | prepared), by_loop(**named))


def stand_ins(tokens, experts=128, top_k=8, hidden=2048, intermediate=768):
    shapes = (tokens, hidden), (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
    routing = [pt.TensorSpec((tokens, top_k), dtype) for dtype in ("int32", F32)]
    return [*(pt.TensorSpec(shape, BF16) for shape in shapes), *routing]


def test_few_kernels_serve_every_number_of_tokens():
    spec = FusedMoe(target="sm_90")
    assert len({spec.plan(*stand_ins(tokens)).spec for tokens in (1, 2, 7, 33, 64, 100, 250, 4100, 5555, 8192)}) <= 3
    assert spec.outputs(*stand_ins(5)).shape == (5, 2048)


def test_given_tilings_are_obeyed_and_records_fill_in_the_rest():
    spec = FusedMoe(target="sm_90", down=GroupedGemm(shape=pt.TileGemmShape((64, 64, 64))), copy_rows=True)
    chosen = spec.plan(*stand_ins(512)).spec
    assert chosen.down.shape.block_tile == (64, 64, 64) and chosen.copy_rows
    record = json.loads(json.dumps(records.record_of({}, chosen, 1.0, 1.0)))
    assert records.applied(record, FusedMoe(target="sm_90")) == chosen
    assert records.applied(record, spec).plan(*stand_ins(512)).spec == chosen


def test_the_tuner_gets_candidates_for_each_product():
    spec = FusedMoe(target="sm_90")
    call = call_of_spec(spec, stand_ins(8192), {})
    candidates = list(spec.list_candidates(exact_context(spec, call)))
    assert {each.get("copy_rows", "down") for each in candidates} == {False, True, "down"}
    assert {name for each in spec.list_refinements(call.kernel.spec) for name in each} == {"up", "down"}


def test_it_compiles_without_spills_and_exports(compiles, tmp_path):
    compiles("gfx942")
    plan = FusedMoe(target="gfx942").plan(*stand_ins(8192))
    assert plan.compile().resources.spills == 0
    plan.export(tmp_path / "moe")
    assert any("moe_down" in path.read_text(errors="ignore") for path in tmp_path.rglob("*") if path.is_file())


NAMED = layer()


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"w_up": NAMED["w_up"].mT}, r"w_up seems to be transposed; pass w_up\.mT"),
        ({"w_down": NAMED["w_down"].mT}, r"pass w_down\.mT"),
        ({"w_up": NAMED["w_up"].mT, "w_down": NAMED["w_down"].mT}, "Both seem"),
        ({"w_up": NAMED["w_up"][0]}, r"\[E, 2I, H\]"),
        ({"w_down": NAMED["w_down"].astype(F16)}, "w_down is float16"),
        ({"ids": NAMED["weights"], "weights": NAMED["ids"]}, "weights after the ids"),
        ({"ids": NAMED["ids"][1:]}, "same leading axes"),
        ({"ids": NAMED["ids"] + 1}, "is 4, but the experts are 0 to 3"),
        ({"ids": NAMED["ids"] - 1}, "is -2"),
        ({"bias_up": normal(80)}, r"pass \(4, 80\)"),
        ({"limit": 7}, "unexpected keyword 'limit'"),
    ],
)
def test_bad_arguments_are_refused(changes, match):
    refusal(MOE, match, **NAMED | changes)


def test_bad_fields_are_refused():
    for fields, match in [
        ({"activation": lambda gate: gate}, "its 2 values"),
        ({"activation": lambda gate, up, weights: gate}, "FusedMoe reserves"),
        ({"up": GroupedGemm(epilogue=lang.relu)}, "sets only"),
    ]:
        with pytest.raises(pt.SpecError, match=match):
            FusedMoe(**fields)
    refusal(FusedMoe(lambda gate, up, gain: gate * gain), "those are numbers", **NAMED, gain=normal(40))


@pytest.mark.gpu
@pytest.mark.parametrize("copy_rows", [False, True])
def test_many_tokens(copy_rows):
    named = layer(tokens=2100, experts=24, top_k=4, hidden=256, intermediate=320)
    assert_rows(FusedMoe(copy_rows=copy_rows)(**named, mode="gpu"), by_loop(**named))


@pytest.mark.gpu
def test_it_is_tuned_and_recorded(tmp_path):
    torch = pytest.importorskip("torch")
    named = layer(tokens=500, experts=8, hidden=256, intermediate=128, dtype=F16)
    tensors = [torch.from_numpy(array.copy()).cuda() for array in named.values()]
    tuned = pt.tune(MOE, *tensors, budget=10, records=tmp_path / "records.json")
    assert pt.tune(MOE, *tensors, budget=10, records=tmp_path / "records.json") == tuned
    assert_rows(tuned(*tensors).cpu().numpy(), by_loop(**named))
