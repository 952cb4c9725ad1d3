"""The package's structure: layers in order, no circles, no foreign private names, and public seams."""

import ast
import graphlib
import importlib
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "pytile"
TOP = "the top level"
# Layers that share an entry are siblings, and never import one another.
ORDER = ["core", "fields", "layout", "targets", "ir", "lang sim codegen", "runtime", "explain", "kernel"]
ORDER += ["quantization", "epilogue", "gemm", "ops", "torch selftest"]
RANKS = {layer: rank for rank, layers in enumerate(ORDER) for layer in layers.split()} | {TOP: len(ORDER)}
# These are written in the kernel language, and know nothing of how a kernel is run.
HIDDEN = {layer: {"sim", "codegen", "runtime", "explain"} for layer in ("epilogue", "gemm")}
# What users could have written: each of these imports only from its own part, and what is public.
ON_THE_SEAMS = {
    "ops": ["ops"],
    "pipelines": ["gemm/pipelines"],
    "epilogue ops": [f"epilogue/{name}.py" for name in ("ops", "reduce", "gated", "rotary", "quantize")],
}
PUBLIC_MODULES = ["pytile", "pytile.lang", "pytile.epilogue", "pytile.fields", "pytile.ops"]
# Documented, though they start with an underscore: those of named tuples, ctypes and `sys`. And the dict behind
# os.environ, which every call reads.
STANDARD_NAMES = {"_replace", "_make", "_asdict", "_fields", "_fields_", "_getframe", "_data"}
# PyTorch has no public way to these that is quick enough, or none at all.
TORCH_NAMES = {"_C", "_cuda_getCurrentRawStream", "_current_level", "_reversed_padding_repeated_twice"}
TORCH_NAMES |= {"_are_functorch_transforms_active", "_is_torch_function_mode_enabled", "_len_torch_dispatch_stack"}
TORCH_NAMES |= {"_has_storage", "_is_alias_of", "_is_any_autocast_enabled", "_is_tracing", "_is_zerotensor"}
TORCH_NAMES |= {"_dynamo", "_empty_strided_cuda", "_cuda_getDevice", "_maybe_min_seqlen", "_maybe_max_seqlen"}
TORCH_NAMES |= {"_int_mm", "_scaled_mm", "_softmax_backward_data"}


def sources(*parts):
    """Each file under these paths of the package, as (its module, its package, its text)."""
    for part in parts:
        for path in sorted((PACKAGE / part).rglob("*.py")) if (PACKAGE / part).is_dir() else [PACKAGE / part]:
            names = path.relative_to(PACKAGE.parent).with_suffix("").parts
            yield ".".join(names).removesuffix(".__init__"), ".".join(names[:-1]), path.read_text("utf-8")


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
        if name.split(".")[0] == "pytile"
        and layer_of(name) not in allowed
        and not (name == "pytile" and own in ("ops", "torch", "selftest"))  # these are built on the public package
    ]


def test_no_module_imports_from_a_later_layer():
    found = [
        f"{module}:{line} imports {name}"
        for module, package, source in sources(".")
        for line, name in violations(source, package)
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
        ("pytile.gemm", "import pytile", False),
        ("pytile.ops", "import pytile", True),
        ("pytile.ops", "from pytile import tuning", False),
    ],
)
def test_the_check_sees_every_form_of_import(package, source, allowed):
    assert (not violations(source, package)) == allowed


def circle_in(modules):
    """Imports inside functions, and those for annotations alone, count too. `pytile` itself only gathers names."""
    graph = {}
    for module, package, source in modules:
        names = [name for _, name in imports(source, package)]
        graph[module] = {*names, *(name.rpartition(".")[0] for name in names if name not in {m[0] for m in modules})}
    graph = {module: (needs & graph.keys()) - {module, "pytile"} for module, needs in graph.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.mark.parametrize("part", sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py")))
def test_no_package_has_a_circle_of_imports(part):
    assert circle_in(list(sources(part))) is None


def test_the_check_sees_a_circle_through_a_late_import():
    one = ("pytile.p.one", "pytile.p", "from pytile.p import two")
    assert circle_in([one, ("pytile.p.two", "pytile.p", "def f():\n    from .one import name")])
    assert not circle_in([one, ("pytile.p.two", "pytile.p", "import math")])


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(source):
    """Underscore names that a module imports, or uses as attributes without defining them itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {a.attr for a in attributes if isinstance(a.ctx, ast.Store) and getattr(a.value, "id", "") == "self"}
    used = [(node.lineno, node.attr) for node in attributes if node.attr not in own]
    used += [(node.lineno, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    return sorted((line, name) for line, name in used if is_private(name) and name not in STANDARD_NAMES | TORCH_NAMES)


@pytest.mark.parametrize("part", sorted(path.name for path in PACKAGE.glob("[!_]*") if path.suffix in ("", ".py")))
def test_no_module_reads_the_private_names_of_another(part):
    found = [
        f"{module}:{line} {name}" for module, _, text in sources(part) for line, name in foreign_private_names(text)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("from pytile.lang.tile import _helper", False),
        ("def f(tile):\n    return tile._register", False),
        ("def f(ctx):\n    ctx._lds = 1", False),
        ("class Mine(Base):\n    def f(self):\n        return self._of_the_base", False),
        ("class Mine:\n    def f(self, other):\n        self._own = other._own", True),
        ("def f(row):\n    return row._replace(x=row.__class__)", True),
    ],
)
def test_the_check_sees_each_use_of_a_private_name(source, allowed):
    assert (not foreign_private_names(source)) == allowed


def unexported_imports(source, package, own_modules):
    """A public name may be imported from the module that defines it, since `pytile` imports these parts in turn."""
    exported = {name: getattr(m, name) for m in map(importlib.import_module, PUBLIC_MODULES) for name in m.__all__}
    for line, name in imports(source, package):
        module, _, member = name.rpartition(".")
        if name.split(".")[0] != "pytile" or name in PUBLIC_MODULES or {name, module} & own_modules:
            continue
        if member not in exported or getattr(importlib.import_module(module), member, None) is not exported[member]:
            yield line, name


@pytest.mark.parametrize("part", ON_THE_SEAMS)
def test_the_built_in_parts_import_only_public_names(part):
    modules = list(sources(*ON_THE_SEAMS[part]))
    own = {module for module, _, _ in modules}
    found = [
        f"{module}:{line} imports {name}"
        for module, package, source in modules
        for line, name in unexported_imports(source, package, own)
    ]
    assert not found, "\n".join(found)


def test_the_check_tells_a_public_name_from_its_neighbours():
    source = (
        "from pytile.core.errors import SpecError\nfrom pytile.core.index import Var\nfrom pytile.lang import trace"
    )
    assert [line for line, _ in unexported_imports(source, "pytile.ops", set())] == [2, 3]


@pytest.mark.parametrize("part", sorted(path.name for path in PACKAGE.glob("[!_]*") if path.suffix in ("", ".py")))
def test_no_annotation_is_any(part):
    found = [
        f"{module}:{node.lineno}"
        for module, _, source in sources(part)
        for node in ast.walk(ast.parse(source))
        if "Any" in (getattr(node, "id", None), getattr(node, "attr", None))
    ]
    assert not found, " ".join(found)
