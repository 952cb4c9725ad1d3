import functools
import gc
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from pytile import CompileError
from pytile.runtime.compilers import find_compiler
from pytile.runtime.device import find_device
from pytile.targets import get_target
from tests.support import Where

GOLDEN = Path(__file__).resolve().parents[2] / "shared" / "golden"

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# Read when PyTorch is imported. Every core has a worker already, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Tracing makes so many objects that Python's own full collections are costly. `small_heap` does one for each module.
gc.set_threshold(1000, 10, 1000)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        device, feature = find_device(), mark.kwargs.get("needs")
        if device is None:
            pytest.skip("needs a GPU")
        if feature and not device.target.has(feature):
            pytest.skip(f"needs {feature}, which {device.target} lacks")


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """pytile searches the heap for iterators, and the imports and what earlier tests cached are most of it."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def where(request):
    """Set by `on`, `on_hopper` or `on_both_pipelines` of tests/support.py."""
    return Where(request.param)


@pytest.fixture(scope="session")
def golden():
    """Loads, by name, the outputs of ck_tile's own code and of AMD's matrix instruction calculator."""
    if not GOLDEN.is_dir():
        pytest.skip(f"the reference outputs are not in {GOLDEN}")
    return functools.cache(lambda name: json.loads((GOLDEN / f"{name}.json").read_text()))


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Keeps compiled kernels out of the user's cache, and the user's out of the tests."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTILE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def compiles():
    """Skips the test unless a compiler for the target is installed."""

    def require(target):
        try:
            find_compiler(get_target(target))
        except CompileError as error:
            pytest.skip(str(error).splitlines()[0])

    return require
