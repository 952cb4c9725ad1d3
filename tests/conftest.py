import argparse
import collections
import functools
import gc
import importlib.util
import json
import os
import re
import zlib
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


def share(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/9")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    about = "run only the I-th of N shares of each file's tests, as on an emulator; together they have every test"
    parser.addoption("--share", type=share, metavar="I/N", help=about)


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if config.getoption("share") is None:
        return
    index, count = config.getoption("share")
    by_file = collections.defaultdict(list)
    for item in items:
        by_file[item.path].append(item.nodeid)
    # Shuffled, so that no share keeps to one value of a parameter.
    dealt = [name for names in by_file.values() for name in sorted(names, key=lambda name: zlib.crc32(name.encode()))]
    kept = set(dealt[index - 1 :: count])
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in kept])
    items[:] = [item for item in items if item.nodeid in kept]


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        device, feature = find_device(), mark.kwargs.get("needs")
        if device is None:
            pytest.skip("needs a GPU")
        if feature and not device.target.has(feature):
            pytest.skip(f"needs {feature}, which {device.target} lacks")


@pytest.fixture(scope="session", autouse=True)
def tensors_on_the_gpu(request):
    """Where pytile has a GPU that PyTorch cannot use, a test is skipped when it first asks PyTorch for it."""
    has_gpu_tests = any(item.get_closest_marker("gpu") for item in request.session.items)
    torch = importlib.import_module("torch") if has_gpu_tests and importlib.util.find_spec("torch") else None
    with pytest.MonkeyPatch.context() as patch:
        if torch and not torch.backends.cuda.is_built():
            patch.setattr(torch.cuda, "_lazy_init", functools.partial(pytest.skip, "needs a PyTorch for the GPU"))
        yield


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
