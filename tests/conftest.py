import functools
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
