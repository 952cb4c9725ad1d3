import re
from collections import Counter

import pytest


@pytest.fixture(params=["zig", "hiprtc"])
def assembly(request, monkeypatch, compiles):
    """Compiles a spec with one compiler, or skips if that cannot serve the target."""

    def assembly(spec, target, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setenv("PYTILE_COMPILER", request.param)
            compiles(target)
            return spec.replace(target=target).plan(*args, **kwargs).compile().assembly

    return assembly


@pytest.fixture
def instructions(assembly):
    """As `assembly`, but counts the instructions by name, whatever their encoding."""

    def instructions(*args, **kwargs):
        names = re.findall(r"^\t([a-z]+_\w+)", assembly(*args, **kwargs), re.M)
        return Counter(re.sub(r"_(e32|e64|sdwa)$", "", name) for name in names)

    return instructions
