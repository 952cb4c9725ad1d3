"""What Hopper's pipeline uses is a user's too: the problem's views, and the slices and feeds of `finish`."""

import contextlib

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm
from tests.gemm.copies import load_copies
from tests.support import F32, WARP_SPECIALIZED, assert_close, fp32_steps, normal, operands, product, refusal

M, N = 200, 136
HOPPERS_FILES = [
    "layouts",
    "bulk_epilogue",
    "warp_specialized_operands",
    "warp_specialized_kernel",
    "warp_specialized_epilogue",
    "warp_specialized",
]


def fused(c, bias, residual):
    return lang.relu(c + bias) + residual


@pytest.mark.parametrize(
    ("fields", "k", "split_k"),
    [
        ({"cluster": 1, "pingpong": True}, 136, 1),
        ({"cluster": 2, "pingpong": False}, 136, 2),
        ({"cluster": 1, "pingpong": False}, 137, 1),
    ],
    ids=["pingpong", "split in clusters", "gathered"],
)
@pytest.mark.filterwarnings("error:.*traced again")
def test_a_copy_of_hoppers_pipeline_gives_the_same_bits(fields, k, split_k, tmp_path, monkeypatch):
    copied = load_copies(tmp_path, monkeypatch, "pytile.gemm.pipelines", HOPPERS_FILES)["warp_specialized"]
    a, b = normal(M, k), normal(N, k).T
    inputs = {"bias": normal(N), "residual": normal(M, N)}
    traits = pt.TileGemmTraits(persistent=True, realign=False)
    gemm = WARP_SPECIALIZED.replace(target="sm_90", epilogue=fused, traits=traits, split_k=split_k)

    def run(module):
        spec = gemm.replace(pipeline=module.GemmPipelineWarpSpecialized(stages=2, **fields))
        return spec.simulate(a, b, **inputs, options=pt.SimulationOptions(compute_units=2)).output

    out = run(copied)
    c, slack = product(a, b)
    assert_close(out, np.maximum(c + inputs["bias"], 0) + inputs["residual"], slack + fp32_steps(c, *inputs.values()))
    assert np.array_equal(out, run(pt))


class Finishing(pt.GemmPipeline):
    """A plain main loop, whose `finish` gets the keywords that `options(work, item)` gives."""

    def __init__(self, options):
        self.options = options

    def __call__(self, work):
        gemm = lang.BlockGemm(work.shape.block_tile, work.a.dtype, work.shape.block_warps, work.shape.warp_tile)
        for item in work.items():
            total = gemm.zeros()
            for step in lang.range(item.steps):
                gemm(total, item.a_window(step), item.b_window(step))
            work.finish(item, total, **self.options(work, item))


def finishing(options):
    shape = pt.TileGemmShape((64, 64, 32), (1, 1, 1), (32, 32, 16))
    return Gemm(target="gfx942", shape=shape, pipeline=Finishing(options), epilogue=lambda c, d: c + d, out_dtype=F32)


A, B = operands(72, 72, 40)
D = normal(72, 72, dtype=F32)


def test_a_feed_stands_in_for_an_input_in_the_order_of_the_slices():
    def options(work, item):
        @contextlib.contextmanager
        def feed(number):
            top, left = [(0, 0), (0, 32), (32, 32), (32, 0)][number]
            batch, row, column = item.origin
            transposed = work.problem.inputs["d"].mT
            yield {"d": lang.make_tile_window(transposed, (32, 32), (batch, row + top, column + left))}

        return {"slice_lengths": (32, 32), "feed": feed}

    c, slack = product(A, B)
    assert_close(finishing(options)(A, B, d=D), c + D.T, slack + fp32_steps(c, D.T))


def feeding(windows):
    return lambda work, item: {"feed": lambda number: contextlib.nullcontext(windows(work.problem))}


@pytest.mark.parametrize(
    ("options", "match"),
    [
        (lambda work, item: {"slice_lengths": 32}, "a slice's rows and columns"),
        (lambda work, item: {"slice_lengths": (48, 64)}, "must divide"),
        (lambda work, item: {"slice_lengths": (1, 1)}, "not spread evenly"),
        (lambda work, item: {"feed": {}}, "a function of a slice's number"),
        (feeding(lambda problem: None), "a dict of windows"),
        (feeding(lambda problem: {"out": None}), r"the epilogue's inputs are \['d'\]"),
        (feeding(lambda problem: {"d": lang.make_tile_window(problem.inputs["d"], (1, 8))}), "of the lengths"),
    ],
)
def test_bad_slices_and_feeds_are_refused(options, match):
    refusal(finishing(options), match, A, B, d=D)
