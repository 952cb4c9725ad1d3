"""NVIDIA's compute-sanitizer, as a second opinion on what the simulator has passed."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile import lang, ops
from tests.support import normal, pipelines, small_spec

ROOT = Path(__file__).resolve().parents[1]


def launch_one_of_each():
    def run(spec, *args, **kwargs):
        spec(*args, mode="gpu", **kwargs)

    a, b, fused = normal(136, 328), normal(200, 328).T, lambda c, bias, residual: lang.relu(c + bias) + residual
    for pipeline in pipelines():
        run(small_spec(pipeline).replace(epilogue=fused), a, b, bias=normal(200), residual=normal(136, 200))
    for fields in ({"split_k": 2}, {"partitioner": pt.StreamKTilePartitioner()}):
        run(ops.Gemm(**fields), a, b)
    run(ops.Gemm(traits=pt.TileGemmTraits(realign=True)), normal(67, 131), normal(131, 77))
    run(ops.GroupedGemm(), a, normal(2, 328, 64), offsets=np.array([50, 136], np.int32))
    run(ops.BatchedContraction("akb,ck->acb"), normal(3, 64, 64), normal(40, 64))
    x, w, dy = normal(2, 9, 9, 64), normal(64, 3, 3, 64), normal(2, 5, 5, 64)
    geometry = {"stride": 2, "padding": 1, "axes": "NHWC"}
    run(ops.ConvForward(**geometry), x, w)
    run(ops.ConvForward(**geometry, algorithm="naive"), x, w)
    run(ops.ConvBackwardData(**geometry), dy, w, input_shape=x.shape)
    run(ops.ConvBackwardWeight(**geometry), x, dy, weight_shape=w.shape)
    run(ops.Permute((1, 0)), a)


@pt.kernel(grid=lambda x: 1, warps=2)
def racy(x, out: pt.Out):
    shared = lang.allocate_lds(lang.make_naive_tensor_descriptor_packed((64, 64)), x.dtype, "shared")
    lang.store_tile(lang.make_tile_window(shared, (64, 64)), lang.load_tile(lang.make_tile_window(x, (64, 64))))
    turned = lang.make_tile_window(shared.mT, (64, 64))
    tile = lang.load_tile(turned, distribution=lang.make_raked_distribution((64, 64), 2, 32, 1))
    lang.store_tile(lang.make_tile_window(out, (64, 64)), tile)


def launch_a_race():
    racy(normal(64, 64), normal(64, 64), mode="gpu")


def sanitized(tool, function):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    script = f"from tests.test_sanitizer import *; {function.__name__}()"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=9", "--report-api-errors=no", sys.executable]
    return subprocess.run([*command, "-c", script], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.gpu(needs="wgmma")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_it_finds_nothing_in_any_pipeline_or_operator(tool):
    result = sanitized(tool, launch_one_of_each)
    assert result.returncode == 0, (result.stdout + result.stderr)[:4000]


@pytest.mark.gpu(needs="wgmma")
def test_it_does_find_a_race():
    result = sanitized("racecheck", launch_a_race)
    assert result.returncode == 9 and "Race reported" in result.stdout, result.stdout + result.stderr
