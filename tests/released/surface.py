"""Describes the public surface of whichever pytile is imported, as JSON, and compares two descriptions."""

import argparse
import fnmatch
import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytile as pt
from pytile import cli

MODULES = ["pytile", "pytile.lang", "pytile.epilogue", "pytile.ops", "pytile.torch", "pytile.plots"]
# Classes that no module exports, but whose instances a public call returns.
RETURNED = {
    "pytile.kernel()": "pytile.kernel.decorator:Kernel",
    "pytile.Plan.compile()": "pytile.runtime.compilers:CompiledKernel",
    "pytile.Plan.compile().resources": "pytile.runtime.compilers:Resources",
}
# Their constructors take private objects, so that no program can call them.
MADE_BY_PYTILE = (pt.Plan, pt.Report, pt.lang.Tile, pt.lang.TensorView, pt.epilogue.EpilogueContext)
# Each way in which a user names a call's keyword, as a function of the function that names it.
NAMERS = {
    "Gemm": lambda function: pt.ops.Gemm(epilogue=function),
    "GroupedGemm": lambda function: pt.ops.GroupedGemm(epilogue=function),
    "BatchedContraction": lambda function: pt.ops.BatchedContraction("mk,kn", epilogue=function),
    "ConvForward": lambda function: pt.ops.ConvForward(epilogue=function),
    "ConvBackwardData": lambda function: pt.ops.ConvBackwardData(epilogue=function),
    "ConvBackwardWeight": lambda function: pt.ops.ConvBackwardWeight(epilogue=function),
    "Permute": lambda function: pt.ops.Permute((1, 0), elementwise=function),
    "kernel": pt.kernel(grid=1, warps=1),
}
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = "call getitem setitem iter len neg pos abs invert lt le gt ge enter exit".split()  # noqa: SIM905
_OPERATORS = {f"__{name}__" for name in _OTHERS} | {f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")}

# ---- Names ----


def parameters(function):
    """As "name:kind" or "name:kind=default"."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        text = f"{parameter.name}:{parameter.kind.name.lower()}"
        if parameter.default is not parameter.empty:
            text += "=" + re.sub(r" at 0x\w+", "", repr(parameter.default))
        found.append(text)
    return found


def _members(kind):
    """With the attributes that its methods set, which `dir` does not list."""
    names = set(dir(kind))
    for base in kind.__mro__:
        if base.__module__.startswith("pytile"):
            for targets in re.findall(r"(?m)^ +(self\.[\w., ]+?)(?::[^=\n]+)? = ", inspect.getsource(base)):
                names |= set(re.findall(r"self\.(\w+)", targets))
            names |= inspect.get_annotations(base).keys()
    names -= set(dir(Exception if issubclass(kind, Exception) else object))
    return sorted(name for name in names if not name.startswith("_") or name in _OPERATORS)


def describe(path, value, exported):
    """Yields an entry for the value, and one for each public member of a class."""
    if not (inspect.isclass(value) and value.__module__.startswith("pytile")):
        yield path, {"parameters": parameters(value)} if inspect.isfunction(value) else {}
        return
    bases = [base.__name__ for base in value.__mro__[1:-1] if base in exported or base.__module__ == "builtins"]
    entry = {"bases": bases, "abstract": sorted(getattr(value, "__abstractmethods__", ()))}
    has_constructor = inspect.isfunction(value.__init__) or inspect.isfunction(value.__new__)
    if has_constructor and value in exported and value not in MADE_BY_PYTILE:
        entry["parameters"] = parameters(value)
    yield path, entry
    for name in _members(value):
        member = getattr(value, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        has_signature = is_method and (name == "__call__" or name not in _OPERATORS)
        yield f"{path}.{name}", {"parameters": parameters(member)} if has_signature else {}


def names(module_name):
    exported = [getattr(pt, name) for name in pt.__all__]
    module = importlib.import_module(module_name)
    values = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    exported += values.values()
    if module is pt:
        values |= {path: pkgutil.resolve_name(place) for path, place in RETURNED.items()}
    classes = [value for value in exported if inspect.isclass(value)]
    return dict(entry for path, value in values.items() for entry in describe(path, value, classes))


def _split(parameter):
    name, kind, default = re.fullmatch(r"(\w+):(\w+)(?:=(.*))?", parameter).groups()
    return name, kind, default


def _broken_parameters(old, new):
    old, new = [*map(_split, old)], [*map(_split, new)]
    kept = []
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("var_"):
            fitting = [other for other in new if other[1] == kind]
        elif kind == "keyword_only":
            fitting = [other for other in new if other[0] == name and other[1] in (kind, "positional_or_keyword")]
        elif kind == "positional_only":
            fitting = [other for other in new[position : position + 1] if other[1].startswith("positional")]
        else:
            fitting = [other for other in new[position : position + 1] if other[:2] == (name, kind)]
        kept += fitting
        if not fitting:
            yield f"the parameter {name} is gone, has moved or is passed in another way"
        elif default is not None and fitting[0][2] != default:
            yield f"the default of {name} was {default}, and is {fitting[0][2]}"
    old_kinds = {kind for _, kind, _ in old}
    for name, kind, default in new:
        if (name, kind, default) in kept or kind.startswith("var_"):
            continue
        if default is None:
            yield f"the new parameter {name} is required"
        elif "var_keyword" in old_kinds and kind != "positional_only":
            yield f"the new parameter {name} takes a keyword that callers were free to use"
        elif "var_positional" in old_kinds and kind != "keyword_only":
            yield f"the new parameter {name} takes a position that callers were free to use"


def broken_names(old, new):
    """What a program written against `old` could trip over in `new`."""
    reasons = []
    for path, before in old.items():
        if path not in new:
            reasons.append(f"{path} is gone")
            continue
        after = new[path]
        found = [f"it is no longer a {base}" for base in before.get("bases", ()) if base not in after.get("bases", ())]
        found += [f"subclasses need {name}" for name in after.get("abstract", ()) if name not in before["abstract"]]
        if "parameters" in before and "parameters" not in after:
            found.append("it cannot be called")
        elif "parameters" in before:
            found += _broken_parameters(before["parameters"], after["parameters"])
        reasons += [f"{path}: {reason}" for reason in found]
    return reasons


# ---- The command ----


def commands(parser=None, path="pytile"):
    """An entry for each command, each flag and each position."""
    found, position = {path: {}}, 0
    for action in (parser or cli._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= commands(command, f"{path} {name}")
            continue
        entry = {"count": action.nargs, "default": action.default, "choices": action.choices and [*action.choices]}
        entry["required"] = action.required and action.nargs not in ("*", "?")
        if not action.option_strings:
            position += 1
        found |= {f"{path} {flag}": entry for flag in action.option_strings or [f"#{position}"]}
    return found


def broken_commands(old, new):
    reasons = [f"{path} is gone" for path in old if path not in new]
    for path, after in new.items():
        before = old.get(path, {})
        if after.get("required") and not before.get("required") and path.rpartition(" ")[0] in old:
            reasons.append(f"{path} is required")
        if not before:
            continue
        reasons += [f"{path} has another {key}" for key in ("count", "default") if before[key] != after[key]]
        if after["choices"] and not (before["choices"] and set(before["choices"]) <= set(after["choices"])):
            reasons.append(f"{path} has lost choices")
    return reasons


# ---- Reserved keywords ----


@functools.cache
def _function_naming(name):
    """None if Python refuses the name. It serves as an epilogue and as a kernel."""
    scope = {"pt": pt}
    try:
        exec(f"def function(the_result: pt.Out, {name}): pass", scope)
    except SyntaxError:
        return None
    return scope["function"]


def _is_refused(namer, name):
    try:
        if function := _function_naming(name):
            namer(function)
    except pt.SpecError:
        return True
    return False


def reserved():
    """The names, and patterns of names, that each operator refuses, among all the strings in pytile's source."""
    sources = [path.read_text(encoding="utf-8") for path in Path(pt.__file__).parent.rglob("*.py")]
    words = {word for source in sources for word in re.findall(r'"([A-Za-z_]\w*)"', source)}
    words |= {f"*{word}" for word in words if word[0] == "_"} | {f"{word}*" for word in words if word[-1] == "_"}
    found = {}
    for operator, namer in NAMERS.items():
        refused = [word for word in words if _is_refused(namer, word.replace("*", "anything"))]
        found[operator] = sorted(word for word in refused if not _matches(word, set(refused) - {word}))
    return found


def _matches(word, patterns):
    return any(fnmatch.fnmatchcase(word, pattern) for pattern in patterns)


def broken_keywords(old, new):
    return [f"{name} reserves {word}" for name in old for word in new[name] if not _matches(word, old[name])]
