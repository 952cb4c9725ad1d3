"""Defaults are chosen for buckets of sizes: few kernels, the same for the same call, and no stricter plans."""

import csv
import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytile as pt
from pytile.gemm.menu import pick_menu
from pytile.gemm.rounding import Rounding, values_between
from pytile.ops import BatchedContraction, Gemm
from pytile.targets import TARGETS
from tests.gemm.choices import Choices
from tests.support import BF16, F16, assert_product, normal

ROOT = Path(__file__).resolve().parents[2]
# Both ends of every bucket of M, for tiles of any multiple of 32 rows.
BUCKET_ENDS = sorted({1, 8, 9, 16, 17, *(m + step for m in range(32, 4097, 32) for step in (-31, -1, 0))})


def weight(n, k, order="F"):
    return pt.TensorSpec((k, n), BF16, (1, k) if order == "F" else (n, 1))


def kernels(target, b, rows):
    choices = Choices(Gemm(target=target))
    return {m: choices(pt.TensorSpec((m, b.shape[0]), BF16), b) for m in rows}


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_m_to_4096_shares_ten_kernels(target):
    assert 5 <= len(set(kernels(target, weight(4096, 4096), range(1, 4097)).values())) <= 10


@pytest.mark.parametrize(
    ("target", "n", "k", "order"),
    [
        *(("sm_90", n, k, "F") for n, k in [(14336, 4096), (2048, 8192), (128256, 2048), (1000, 1000)]),
        *((target, 512, 2048, "C") for target in TARGETS),
    ],
)
def test_any_weight_has_ten_kernels_at_most(target, n, k, order):
    assert len(set(kernels(target, weight(n, k, order), BUCKET_ENDS).values())) <= 10


SHUFFLED = """
import random
from tests.gemm.test_buckets import BUCKET_ENDS, kernels, weight
rows = random.Random(0).sample(BUCKET_ENDS, len(BUCKET_ENDS))
for target in ("sm_90", "gfx942"):
    found = kernels(target, weight(2048, 8192), rows)
    print(*(found[m][1] for m in BUCKET_ENDS), sep="\\n")
"""


def test_another_process_gets_the_same_kernels_in_another_order():
    """The same kernel gives the same bits."""
    printed = subprocess.run([sys.executable, "-c", SHUFFLED], cwd=ROOT, capture_output=True, text=True, check=True)
    upwards = [kernels(target, weight(2048, 8192), BUCKET_ENDS).values() for target in ("sm_90", "gfx942")]
    assert printed.stdout.splitlines() == [repr(spec) for found in upwards for _, spec in found]


def test_the_order_of_calls_changes_no_bit():
    a, b = normal(130, 1024), normal(1024, 32)
    rows = [1, 32, 33, 130]
    upwards, downwards = Gemm(target="gfx942"), Gemm(target="gfx942")
    results = {m: upwards(a[:m], b) for m in rows}
    for m in reversed(rows):
        assert np.array_equal(downwards(a[:m], b), results[m])
        assert_product(results[m], a[:m], b)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("changing", ["batch", "m", "n", "k"])
def test_a_size_that_changes_does_not_choose_anew_each_time(target, changing):
    choices = Choices(Gemm(target=target))
    for size in range(20008, 20248, 8):
        batch, m, n, k = ({"batch": 2, "m": 256, "n": 256, "k": 256} | {changing: size}).values()
        extra = 1 if changing == "batch" else 0  # a multiple of 8 batches is a bucket of its own
        choices(pt.TensorSpec((batch + extra, m, k), F16), pt.TensorSpec((batch + extra, k, n), F16))
    # Without TMA, so is a multiple of the smallest tile.
    assert len(choices.chosen) <= (6 if target == "sm_90" else 12)


def test_no_plan_refuses_a_size_that_the_releases_accepted():
    lines = Path(__file__).with_name("released-tiles.csv").read_text().splitlines()
    choices, released, kept = {}, 0, 0
    for row in csv.DictReader(lines[1:]):
        batch, m, n, k = (int(row[name]) for name in ("batch", "m", "n", "k"))
        traits = pt.TileGemmTraits(**{f"pad_{axis}": False for axis in row["given_unpadded"]})
        own = choices.setdefault((row["target"], traits), Choices(Gemm(target=row["target"], traits=traits)))
        _, spec = own(pt.TensorSpec((batch, m, k), row["dtype"]), pt.TensorSpec((k, n), row["dtype"]))
        if isinstance(spec.pipeline, pt.GemmPipelineCompV6):  # in whose loop pads cost nothing
            assert spec.traits.pad_m and spec.traits.pad_n and spec.traits.pad_k
            continue
        for axis, tile in zip("mnk", spec.shape.block_tile):
            released += axis in row["unpadded"]
            if not getattr(spec.traits, f"pad_{axis}"):
                assert axis in row["unpadded"] and int(row[f"tile_{axis}"]) % tile == 0, (row, spec)
                kept += 1
    assert kept > released / 2  # padding everything would pass too, and be slow


def test_an_inner_axis_that_the_release_gave_to_tma_is_padded():
    a, b = pt.TensorSpec((4, 24, 4, 64), F16), pt.TensorSpec((24, 24, 24, 64), F16)
    _, spec = Choices(BatchedContraction("akbl,ckdl->acbd", target="sm_90"))(a, b)
    assert spec.traits.pad_m and spec.traits.pad_n and spec.traits.pad_k


@pytest.mark.parametrize("size", [4096, 8192, 16384])
def test_large_round_sizes_need_no_masks(size):
    _, spec = Choices(Gemm(target="gfx942", pipeline=pt.GemmPipelineCompV3()))(
        pt.TensorSpec((size, size), BF16), weight(size, size)
    )
    assert spec.shape.block_tile == (256, 256, 32)
    assert not (spec.traits.pad_m or spec.traits.pad_n or spec.traits.pad_k)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_given_pad_of_false_gets_a_tile_that_divides(target):
    choices = Choices(Gemm(target=target, traits=pt.TileGemmTraits(pad_m=False, pad_n=False)))
    for m in [*range(64, 4097, 64), 64 * 1001]:
        _, spec = choices(pt.TensorSpec((m, 1024), BF16), weight(64 * 33, 1024))
        assert m % spec.shape.block_tile[0] == 64 * 33 % spec.shape.block_tile[1] == 0


def test_a_weight_that_few_rows_read_once_is_streamed():
    assert all(spec.pipeline.stream_b for _, spec in kernels("sm_90", weight(14336, 4096), [1, 16, 64, 256]).values())


def test_a_weight_that_is_read_again_is_not_streamed_beside_an_epilogues_matrix():
    a = pt.TensorSpec((4096, 4096), BF16)
    gemm = Gemm(target="sm_90", epilogue=lambda c, gate, residual: c * gate + residual)
    assert not gemm.plan(a, weight(4096, 4096), gate=a, residual=a).spec.pipeline.stream_b


@given(st.sampled_from([1, 16, 48, 64]), st.sampled_from([2, 5, 8]), st.booleans(), st.integers(1, 2**31))
def test_a_bucket_holds_its_size_and_keeps_what_divides_it(grain, bits, keeps, size):
    rounding = Rounding(grain, bits, grain if keeps else None)
    smallest, largest = rounding.smallest(size), rounding.largest(size)
    assert smallest <= size <= largest < size + max(grain, size / 2 ** (bits - 2))
    assert (rounding.smallest(largest), rounding.largest(smallest)) == (smallest, largest)
    if keeps:
        assert largest == size if size % grain == 0 else largest % grain


def test_the_buckets_of_a_range_are_listed():
    assert values_between(Rounding(64, 2), 1, 1536) == (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536)


def test_a_menu_is_nearly_the_best_of_all_menus():
    numbers = random.Random(0)
    cycles = np.array([[numbers.uniform(1e4, 2e4) for _ in range(30)] for _ in range(12)])

    def harm(menu):
        return ((cycles[list(menu)].min(axis=0) / cycles.min(axis=0) - 1) ** 3).sum()

    menu = pick_menu(cycles, np.ones(30), most=5, first=7)
    assert 7 in menu and len(menu) == 5
    assert harm(menu) <= 1.1 * min(harm(other) for other in itertools.combinations(range(12), 5) if 7 in other)
