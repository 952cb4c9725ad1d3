"""Features, sizes, dtypes, targets and tiles, drawn together. PYTILE_ATTENTION_SEEDS=100:400 runs other cases."""

import os
import random

import numpy as np
import pytest

import pytile as pt
from pytile.ops import FmhaForward
from tests.ops.attention.checks import TARGETS, check, paged, qkv
from tests.ops.attention.exact import tanh
from tests.support import BF16, F16, F32, Where, among_nan, normal

LENGTHS = (0, 1, 2, 15, 16, 17, 33, 63, 64, 65, 100, 127, 129, 150, 200, 257)
SIZES = (8, 24, 32, 40, 64, 64, 72, 80, 96, 128, 128, 160, 192, 224, 256, 1, 33)

SCORES = [
    (lambda s, b, h, i, j: 4 * tanh(s / 4), ()),
    (lambda s, b, h, i, j, slopes: s - slopes[h] * abs(i - j) / 50, ("slopes",)),
    (lambda s, b, h, i, j, dense: s + dense[b, i, j], ("dense",)),
    (lambda s, b, h, i, j, relative, gain: s * gain + relative[h, i - j + 30] + relative[0, j], ("relative", "gain")),
]
MASKS = [
    (lambda b, h, i, j: (i // 24 + j // 40 + h) % 3 != 0, ()),
    (lambda b, h, i, j: (abs(i - j) < 20 + b) | (j < 4), ()),
    (lambda b, h, i, j: ((i ^ j) & 64) == 0, ()),
    (lambda b, h, i, j, ids: ids[b, i] == ids[b, j], ("ids",)),
    (lambda b, h, i, j, ids, gain: (ids[b, j] * gain > h - 1) & ~(i > 2 * j + 50), ("ids", "gain")),
    (lambda b, h, i, j, shown: shown[h, i, j], ("shown",)),
]


def _function_arrays(seed, batch, heads):
    rng = np.random.default_rng(seed)
    blocks = np.kron(rng.integers(0, 3, (heads, 6, 6)), np.ones((40, 40)))
    return {
        "slopes": among_nan(normal(heads, dtype=F32)),
        "dense": among_nan(normal(batch, 140, 150, dtype=BF16)),
        "relative": among_nan(normal(heads, 70)),
        "gain": np.array(0.75, F32),
        "ids": np.sort(rng.integers(0, 4, (batch, 220))),
        "shown": blocks + rng.random(blocks.shape) > 1.5,
    }


def _draw_meaning(rng):
    """The spec's fields, and the names of the arrays that the score and the mask read."""
    fields, names = {}, {"score": (), "mask": ()}
    if rng.random() < 0.6:
        fields |= {"causal": rng.random() < 0.6, "corner": rng.choice(["top_left", "bottom_right"])}
        if not fields["causal"] or rng.random() < 0.4:
            fields["window"] = rng.choice([(0, 0), (20, None), (None, 5), (70, 64), (128, 1)])
    for field, functions in [("score", SCORES), ("mask", MASKS)]:
        if rng.random() < 0.35:
            fields[field], names[field] = rng.choice(functions)
    fields |= {"scale": rng.choice([None, None, None, 0.05, -0.1]), "dropout": rng.choice([0, 0, 0, 0.2])}
    return fields, names["score"], names["mask"]


def _draw_arrays(rng, target, batch, heads, has_pages):
    """NaN fills all that the lengths and offsets leave out."""
    size, dtype, keywords = rng.choice(SIZES), rng.choice([F16, F16, BF16, BF16, F32]), {}
    if (target, dtype) == ("gfx90a", F16):  # whose matrix units flush subnormal operands, which the rule forbids
        dtype = BF16
    value_size = rng.choice(SIZES) if rng.random() < 0.2 else size
    arrays, stored = [], None
    for name, side in [("q_offsets", slice(1)), ("kv_offsets", slice(1, 3))]:
        is_packed = rng.random() < 0.35 and not (has_pages and name == "kv_offsets")
        stored = rng.choices(LENGTHS, k=batch) if is_packed else [rng.choice(LENGTHS[1:])] * batch
        length = sum(stored) + rng.choice([0, 0, 70]) if is_packed else stored[0]
        options = {"batch": None if is_packed else batch, "heads": heads, "value_size": value_size, "dtype": dtype}
        arrays += qkv(length, length, size, **options)[side]
        if is_packed:
            keywords[name] = np.cumsum(stored).astype(rng.choice([np.int32, np.int64]))
            for array in arrays[side]:
                array[:, sum(stored) :] = np.nan
    if has_pages or rng.random() < 0.3:
        lengths = keywords["key_lengths"] = np.int32([rng.choice([most, rng.randint(0, most)]) for most in stored])
        for array in arrays[1:]:
            for at, (end, most, length) in enumerate(zip(np.cumsum(stored), stored, lengths)):
                (array[:, end - most : end] if array.ndim == 3 else array[at])[:, length:] = np.nan
    if has_pages:
        page_size = rng.choice([1, 5, 16, 48, 64])
        arrays[1:] = (paged(array, lengths, page_size) for array in arrays[1:])
    elif rng.random() < 0.15:
        at = rng.randrange(3)
        arrays[at] = among_nan(arrays[at], "F")
    return arrays, keywords


def _draw_tiles(rng):
    """The spec's own choice, the portable pipeline, or tiles so small that they suit every head."""
    tile, stages = rng.choice([(16, 16), (16, 32), (32, 16)]), rng.choice([None, 1])
    return rng.choices(
        [{}, {"pipeline": "portable"}, {"pipeline": "portable", "shape": pt.TileFmhaShape(tile, None, stages)}],
        [7, 2, 1],
    )[0]


def check_case(seed, place=None):
    rng = random.Random(seed)
    drawn = rng.choice([*TARGETS, "sm_90", "sm_90", "sm_90"])
    where, batch, key_heads = Where(place or drawn), rng.randint(1, 3), rng.randint(1, 2)
    heads, has_pages = key_heads * rng.choice([1, 1, 2, 3]), rng.random() < 0.12
    fields, score_names, mask_names = _draw_meaning(rng)
    arrays, keywords = _draw_arrays(rng, where.target, batch, (heads, key_heads), has_pages)
    known = _function_arrays(seed, batch, heads)
    keywords |= {name: known[name] for name in score_names + mask_names}
    if rng.random() < 0.3:
        keywords["sinks"] = normal(heads, dtype=rng.choice([F32, BF16]))
    if fields["dropout"]:
        keywords["seed"] = rng.choice([rng.getrandbits(64), np.array([rng.getrandbits(31)])])
    spec = FmhaForward(**fields, split_kv=rng.choice([None, None, 1, 2, 3, 9]))
    spec = spec.replace(**_draw_tiles(rng))
    options = {
        "gradients": tuple(name for name in (*score_names, "sinks") if name in keywords and rng.random() < 0.7),
        "atomic": () if has_pages else (rng.random() < 0.5,),
        "backward": _draw_tiles(rng),
        "crowded": rng.random() < 0.5,
    }
    shapes = [getattr(array, "pages", array).shape for array in arrays]
    print(where.target, spec, options, shapes, arrays[0].dtype, list(keywords))  # shown on a failure
    check(where, spec, *arrays, **options, **keywords)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("PYTILE_ATTENTION_SEEDS", "0:2").split(":"))))
def test_a_random_case_in_the_simulator(seed):
    check_case(seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_a_random_case_on_the_gpu(seed):
    check_case(seed, "gpu")
