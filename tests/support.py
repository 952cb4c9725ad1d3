"""The tolerance rule, guarded arrays, and a runner that takes one test to the simulator and to the GPU."""

import ast
import contextlib
import math
import re

import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.runtime.device import find_device
from pytile.targets import get_target
from tests.amd_host.device import host_device

F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
SENTINEL = 0x7B  # as the bytes of any float type, a large finite number
_MARGIN = 16  # elements; keeps a guarded array as aligned as a plain one

# ---- The tolerance rule ----


def f64(array):
    if not isinstance(array, np.ndarray | np.generic):
        array = array.double().cpu().numpy()
    return np.asarray(array).astype(np.float64)


def unit(dtype):
    """The largest relative error of one rounding to nearest."""
    return float(ml_dtypes.finfo(np.dtype(str(dtype).removeprefix("torch."))).eps) / 2


def product(a, b):
    """The exact product, and how far from it a sum in fp32 may be."""
    a, b = f64(a), f64(b)
    return a @ b, 2.0**-18 * (np.abs(a) @ np.abs(b))


def excess(out, expected, slack):
    """The worst error as a multiple of its bound, which is one rounding to out's type plus `slack`. NaN fails."""
    assert tuple(out.shape) == np.shape(expected)
    tiny = float(ml_dtypes.finfo(np.dtype(str(out.dtype).removeprefix("torch."))).smallest_subnormal)
    ratios = np.abs(f64(out) - expected) / (unit(out.dtype) * np.abs(expected) + slack + tiny)
    return float(np.max(np.where(np.isnan(ratios), np.inf, ratios), initial=0))


def assert_close(out, expected, slack):
    worst = excess(out, expected, slack)
    assert worst <= 1, f"the worst element is {worst:.3g} times further off than the rule allows"


def assert_product(out, a, b):
    assert_close(out, *product(a, b))


def fp32_steps(*terms):
    """The slack for a few steps of fp32 arithmetic on these terms."""
    return 2.0**-21 * sum(np.abs(f64(np.asarray(term))) for term in terms)


def gelu(x):
    """Its slope is 1.13 at most."""
    return 0.5 * x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))


# ---- Arrays ----


def _inside(shape, dtype, order, fill):
    """A view with a margin on every side, whose rows (order "C") or columns ("F") are contiguous and aligned."""
    if order == "F":
        return _inside((*shape[:-2], shape[-1], shape[-2]), dtype, "C", fill).swapaxes(-1, -2)
    outer = (*(n + 2 for n in shape[:-1]), (shape[-1] // _MARGIN + 3) * _MARGIN)
    whole = np.empty(outer, dtype)
    fill(whole)
    return whole[(*(slice(1, n + 1) for n in shape[:-1]), slice(_MARGIN, _MARGIN + shape[-1]))]


def normal(*shape, dtype=F16, seed=0):
    """Contiguous standard normal values."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)).astype(dtype)


def among_nan(values, order="C"):
    """A copy that is surrounded by NaN, so that a stray read spoils the result."""
    array = _inside(values.shape, values.dtype, order, lambda whole: whole.fill(np.nan))
    array[...] = values
    return array


def operands(m, n, k, dtype=F16, orders="CF", batch=()):
    a, b = normal(*batch, m, k, dtype=dtype, seed=1), normal(*batch, k, n, dtype=dtype, seed=2)
    return among_nan(a, orders[0]), among_nan(b, orders[1])


def operands_of(dtype, m, n, k, orders="CF"):
    """As `operands`, but int8 fills its range."""
    if dtype != np.int8:
        return operands(m, n, k, dtype, orders)
    rng = np.random.default_rng([m, n, k])
    return [np.asarray(rng.integers(-128, 128, shape, np.int8), order=o) for shape, o in zip([(m, k), (k, n)], orders)]


def among_sentinels(*shape, dtype=F16, order="C"):
    """An output that holds, and is surrounded by, sentinels."""
    return _inside(shape, dtype, order, lambda whole: whole.view(np.uint8).fill(SENTINEL))


def is_untouched(out):
    """Whether the whole buffer that `among_sentinels` made still holds them."""
    return bool(np.all(out.base.view(np.uint8) == SENTINEL))


def assert_only_wrote(out):
    kept = out.copy()
    out[...] = np.full(out.itemsize, SENTINEL, np.uint8).view(out.dtype)[0]
    assert is_untouched(out), "bytes outside the output have changed"
    out[...] = kept


# ---- Where a test runs ----


class Where:
    """Calls a spec in the simulator ("gfx942"), as AMD source compiled for the CPU ("host:gfx942"), or on the "gpu"."""

    def __init__(self, place):
        self.is_gpu, self.is_host = place == "gpu", place.startswith("host:")
        self.target = find_device().target.name if self.is_gpu else place.removeprefix("host:")
        self.mode = "gpu" if self.is_gpu or self.is_host else "sim"
        self._host = host_device(self.target) if self.is_host else None
        self._copies = {}

    def spec(self, spec):
        """The spec for this target. Keep it, to reuse its plans."""
        return spec if spec.target == self.target else spec.replace(target=self.target)

    def __call__(self, spec, /, *args, **kwargs):
        if self.is_host:
            return self._on_host(self._host, spec, args, kwargs)
        return self.spec(spec)(*args, mode=self.mode, **kwargs)

    def has(self, feature):
        return get_target(self.target).has(feature)

    def require(self, feature):
        """For a test that only some of its parameters tie to a feature, which a GPU may lack."""
        if not self.has(feature):
            pytest.skip(f"needs {feature}, which {self.target} lacks")

    def run_plan(self, plan, /, *args):
        """The plan must be for this target, and run nowhere else."""
        with self._host.installed() if self.is_host else contextlib.nullcontext():
            return plan(*args, mode=self.mode)

    def _on_host(self, device, spec, args, kwargs):
        """A spec remembers the device that it ran on, so each device gets a copy."""
        _, copy = self._copies.setdefault((device, id(spec)), (spec, spec.replace(target=self.target)))
        with device.installed():
            return copy(*args, mode="gpu", **kwargs)

    @property
    def compute_units(self):
        """Of `crowded`."""
        return find_device().compute_units if self.is_gpu else 2

    def crowded(self, spec, /, *args, **kwargs):
        """Simulates a GPU so small that a persistent block takes several tiles of a small problem."""
        if self.is_gpu:
            return self(spec, *args, **kwargs)
        if self.is_host:
            return self._on_host(host_device(self.target, 2), spec, args, kwargs)
        return self.spec(spec).simulate(*args, options=pt.SimulationOptions(compute_units=2), **kwargs).output

    def coarseness(self, dtype):
        """How many times the rule's slack a sum may need. Hopper's wgmma keeps fewer bits of fp8 products."""
        return 64 if self.is_gpu and self.target == "sm_90" and dtype.itemsize == 1 else 1

    def check(self, spec, a, b, order="C", dtype=None):
        """Requires the plain product, and no other byte written."""
        out = among_sentinels(*product(a, b)[0].shape, dtype=dtype or a.dtype, order=order)
        assert self(spec, a, b, out=out) is out
        assert_product(out, a, b)
        assert_only_wrote(out)


def places(*targets, needs=None):
    """Each place as `Where` spells it, then the GPU if it has the feature that the test needs."""
    return [*targets, pytest.param("gpu", marks=pytest.mark.gpu(needs=needs))]


def on(*targets):
    return pytest.mark.parametrize("where", places(*targets), indirect=True)


on_hopper = pytest.mark.parametrize("where", places("sm_90", needs="wgmma"), indirect=True)

COMP_V3 = pt.ops.Gemm(shape=pt.TileGemmShape((64, 64, 32), (2, 2, 1), (32, 32, 16)), pipeline=pt.GemmPipelineCompV3())
WARP_SPECIALIZED = pt.ops.Gemm(
    shape=pt.TileGemmShape((64, 128, 64), (4, 1, 1), (16, 128, 16)),
    pipeline=pt.GemmPipelineWarpSpecialized(stages=3, cluster=1, pingpong=False),
)
_VARIANTS = {
    pt.GemmPipelineMem: [{"scheduler": "intrawave"}, {"scheduler": "interwave"}],
    pt.GemmPipelineAsync: [{"stages": 2}, {"stages": 3}],
    pt.GemmPipelineCompV6: [{"tiles_in_flight": 2}],
    pt.GemmPipelineWarpSpecialized: [
        {"stages": 2, "cluster": 1, "pingpong": False},
        {"stages": 3, "cluster": 2, "pingpong": False},
        {"stages": 2, "cluster": 1, "pingpong": True},
    ],
}


def pipelines():
    """Every pipeline that pytile exports for plain operands, in each variant that has a schedule of its own."""
    exported = [getattr(pt, name) for name in pt.__all__ if name not in ("GemmPipeline", "GemmPipelineMixedInput")]
    kinds = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, pt.GemmPipeline)]
    return [kind(**fields) for kind in kinds for fields in _VARIANTS.get(kind, [{}])]


def staging_pipelines():
    """Those that feed the matrix units through LDS."""
    return [pipeline for pipeline in pipelines() if not isinstance(pipeline, pt.GemmPipelineSkinny)]


def small_spec(pipeline):
    is_specialized = isinstance(pipeline, pt.GemmPipelineWarpSpecialized)
    return (WARP_SPECIALIZED if is_specialized else COMP_V3).replace(pipeline=pipeline)


def on_every_pipeline(*targets):
    """Gives a test `where`, and as `gemm` a spec with small tiles. Hopper's pipeline runs on sm_90 instead."""
    rows = []
    for pipeline in pipelines():
        needs = {pt.GemmPipelineWarpSpecialized: "wgmma", pt.GemmPipelineAsync: "async_copy"}.get(type(pipeline))
        for place in ["sm_90"] if needs == "wgmma" else targets:
            rows.append(pytest.param(place, small_spec(pipeline), id=f"{pipeline}-{place}"))
        rows.append(pytest.param("gpu", small_spec(pipeline), id=f"{pipeline}-gpu", marks=pytest.mark.gpu(needs=needs)))
    return pytest.mark.parametrize(("where", "gemm"), rows, indirect=["where"])


# Gives a test `where`, and as `gemm` a spec with small tiles.
on_both_pipelines = pytest.mark.parametrize(
    ("where", "gemm"),
    [
        pytest.param("gfx942", COMP_V3, id="CompV3-gfx942"),
        pytest.param("sm_90", WARP_SPECIALIZED, id="WarpSpecialized-sm_90"),
        pytest.param("gpu", COMP_V3, id="CompV3-gpu", marks=pytest.mark.gpu),
        pytest.param("gpu", WARP_SPECIALIZED, id="WarpSpecialized-gpu", marks=pytest.mark.gpu(needs="wgmma")),
    ],
    indirect=["where"],
)


@pt.kernel(grid=lambda x: lang.ceil_div(x.shape[0], 256), warps=1)
def _map(x, out: pt.Out, function: pt.Const):
    source, result = (lang.make_tile_window(view, (256,), (256 * lang.block_id(),)) for view in (x, out))
    lang.store_tile(result, function(lang.load_tile(source)))


def elementwise(where, function, x, dtype=None):
    """Runs a traced function on the elements of a vector."""
    return where(_map, x, np.empty(len(x), dtype or x.dtype), function)


# ---- Refusals ----


def refusal(spec, match, /, *args, **kwargs):
    """Requires a SpecError that `why_unsupported` foretells, with no argument changed. Returns its text."""
    arrays = [value for value in (*args, *kwargs.values()) if isinstance(value, np.ndarray)]
    before = [array.tobytes() for array in arrays]
    with pytest.raises(pt.SpecError, match=match) as caught:
        spec(*args, **kwargs)
    assert spec.why_unsupported(*args, **kwargs) == caught.value.reasons
    assert [array.tobytes() for array in arrays] == before
    return str(caught.value)


def advised(text, start, **names):
    """Evaluates, as it is written, the longest expression that begins where `start` matches the text."""
    line = text[re.search(start, text).start() :].partition("\n")[0]
    for end in range(len(line), 0, -1):
        try:
            ast.parse(line[:end], mode="eval")
        except SyntaxError:
            continue
        return eval(line[:end], vars(pt) | {"ep": pt.epilogue} | names)
    raise AssertionError(f"no expression in {line!r}")
