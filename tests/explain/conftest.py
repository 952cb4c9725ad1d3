import importlib
from pathlib import Path

import pytest

from pytile.kernel import explaining


@pytest.fixture
def benchmark_module(monkeypatch):
    """Imports a module of benchmarks/explain_model."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return lambda name: importlib.import_module(f"explain_model.{name}")


@pytest.fixture
def no_compiler(monkeypatch):
    """Which also saves the time of compiling."""
    monkeypatch.setattr(explaining, "_compiler_name", lambda kernel: None)
