"""Each layer of the package imports only from itself and from the layers listed before it."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "pytile"
TOP = "the top level"
# Layers that share an entry are siblings, and never import one another.
ORDER = ["core", "layout", "targets", "ir", "lang sim codegen", "runtime", "kernel", "epilogue", "gemm", "ops"]
ORDER += ["torch"]
RANKS = {layer: rank for rank, layers in enumerate(ORDER) for layer in layers.split()} | {TOP: len(ORDER)}
# These are written in the kernel language, and know nothing of how a kernel is run.
HIDDEN = {layer: {"sim", "codegen", "runtime"} for layer in ("epilogue", "gemm")}


def layer_of(module):
    name = [*module.split("."), ""][1]
    return name if name in RANKS else TOP


def imports(source, package):
    """Every import, those inside functions too, as (line, absolute name)."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def violations(source, package):
    own = layer_of(package)
    allowed = {own, *(layer for layer, rank in RANKS.items() if rank < RANKS[own])} - HIDDEN.get(own, set())
    return [
        (line, name)
        for line, name in imports(source, package)
        if name.split(".")[0] == "pytile" and layer_of(name) not in allowed
    ]


def test_no_module_imports_from_a_later_layer():
    paths = [path.relative_to(PACKAGE.parent) for path in sorted(PACKAGE.rglob("*.py"))]
    assert paths
    found = [
        f"{path}:{line} imports {name}"
        for path in paths
        for line, name in violations((PACKAGE.parent / path).read_bytes(), ".".join(path.parent.parts))
    ]
    assert not found, "\n".join(found)


def test_every_subpackage_has_a_place_in_the_order():
    assert {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.glob("*/**/*.py")} <= {
        *RANKS,
        "tuning",
    }  # which is at the top level


@pytest.mark.parametrize(
    ("package", "source", "allowed"),
    [
        ("pytile.layout", "from pytile.core.index import Var", True),
        ("pytile.gemm", "from pytile import epilogue, lang", True),
        ("pytile.sim", "from . import memory", True),
        ("pytile", "import pytile.ops", True),
        ("pytile.core", "import pytile.layout.curve", False),
        ("pytile.sim", "from ..lang import tile", False),
        ("pytile.gemm", "def lazily():\n    from pytile import runtime", False),
        ("pytile.ops", "import pytile", False),
        ("pytile.ops", "from pytile import tuning", False),
    ],
)
def test_the_check_sees_every_form_of_import(package, source, allowed):
    assert (not violations(source, package)) == allowed
