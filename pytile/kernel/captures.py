"""Notices when something that a spec's Python code reads has changed, so that a stale kernel is never run.

It follows globals, closure cells, defaults, attributes and containers from the spec outwards, through the user's code
only. Where that cannot settle the matter, the spec is traced again at every call.
"""

import builtins
import enum
import functools
import operator
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MISSING = object()
_MOST_WATCHED = 2000
_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice),
    *(np.generic, np.dtype, np.ufunc, enum.Enum),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
)
_PURE_PACKAGES = {
    *("pytile", "numpy", "ml_dtypes", "attr", "attrs", "math", "operator", "functools", "itertools", "builtins"),
    *("abc", "collections", "contextlib", "dataclasses", "enum", "typing", "_operator", "_functools", "_abc"),
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _is_pure(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in _PURE_PACKAGES and "random" not in str(module)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):  # getattr(config, "scale")
            yield constant


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Captures:
    def __init__(self, root: object) -> None:
        self._entries: list[tuple[Any, str, Any]] = []  # a namespace, a key and its value
        self._readers: list[tuple[Callable[[], Any], list[Any]]] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._opaque = False
        self._seen: dict[int, object] = {}
        self._attributes: set[str] = set()  # that the code mentions
        self._modules: dict[types.ModuleType, set[str]] = {}
        self._queue = [root]
        while self._queue and not self._opaque:
            while self._queue and not self._opaque:
                self._follow(self._queue.pop())
                self._opaque |= len(self._seen) > _MOST_WATCHED
            for module, done in self._modules.items():
                for name in (self._attributes & vars(module).keys()) - done:
                    done.add(name)
                    self._watch_entry(vars(module), name)
        del self._seen, self._queue

    def changed(self) -> bool:
        for namespace, key, value in self._entries:
            if namespace.get(key, _MISSING) is not value:
                return True
        for read, values in self._readers:
            now = list(read())
            if len(now) != len(values) or not all(map(operator.is_, now, values)):
                return True
        return self._opaque or (bool(self._arrays) and any(array.tobytes() != data for array, data in self._arrays))

    def _watch_entry(self, namespace: Any, key: str) -> None:
        value = namespace.get(key, _MISSING)
        self._entries.append((namespace, key, value))
        self._queue.append(value)

    def _watch(self, read: Callable[[], Any]) -> None:
        self._readers.append((read, list(read())))
        self._queue += self._readers[-1][1]

    def _follow(self, value: Any) -> None:
        if value is _MISSING or isinstance(value, _IMMUTABLE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, tuple | frozenset):
            self._queue += value
        elif isinstance(value, list | set):
            self._watch(value.__iter__)
        elif isinstance(value, dict):
            self._watch(lambda: (*value, *value.values()))
        elif isinstance(value, np.ndarray):
            self._opaque |= value.nbytes > 1 << 16
            self._arrays.append((value, b"" if self._opaque else value.tobytes()))
        elif isinstance(value, types.MethodType):
            self._queue += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._queue += [value.func, value.args, value.keywords]
        elif isinstance(value, staticmethod | classmethod | property):
            self._queue.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, types.BuiltinFunctionType):
            self._opaque |= not _is_pure(value)
        elif isinstance(value, types.FunctionType):
            self._follow_function(value)
        elif isinstance(value, types.ModuleType):
            if not _is_pure(value):
                self._modules[value] = set()
        elif isinstance(value, type):
            if not _is_pure(value):
                self._queue += value.__bases__
                names = [name for name in vars(value) if not name.startswith(("__", "_abc")) or name == "__call__"]
                for name in names:
                    self._watch_entry(vars(value), name)
        else:
            self._follow_object(value)

    def _follow_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if function.__globals__.get("__name__", "").partition(".")[0] in _PURE_PACKAGES:
            self._queue += map(_cell_contents, function.__closure__ or ())  # it may wrap the user's function
            return
        # The standard library's own state (the clock, the environment, files) cannot be watched.
        self._opaque |= (
            code.co_filename.startswith(("<frozen", _STANDARD_LIBRARY)) and "-packages" not in code.co_filename
        )
        names = set(_names(code))
        self._attributes |= names
        self._queue += [
            sys.modules[name] for name in code.co_names if name in sys.modules and name not in function.__globals__
        ]
        for name in names & (function.__globals__.keys() | vars(builtins).keys()):
            self._watch_entry(function.__globals__, name)
        self._opaque |= bool({"open", "input", "globals", "eval"} & set(code.co_names))
        cells = function.__closure__ or ()
        self._watch(
            lambda: (function.__code__, function.__defaults__, function.__kwdefaults__, *map(_cell_contents, cells))
        )
        if vars(function):
            self._queue.append(vars(function))

    def _follow_object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, types.CodeType) or getattr(kind, "_unwatched", False):
            return
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if not name.startswith("__")]
        if str(kind.__module__).startswith("pytile."):  # frozen, so only what its fields hold can change
            self._queue += [getattr(value, name, None) for name in slots] + list(
                getattr(value, "__dict__", {}).values()
            )
            return
        # An object of a C type keeps its state where it cannot be seen.
        in_python = all(
            base is object or base is types.SimpleNamespace or base.__flags__ & 1 << 9 for base in kind.__mro__
        )
        self._opaque |= not in_python or not (hasattr(value, "__dict__") or hasattr(kind, "__slots__"))
        self._queue += [kind, getattr(value, "__dict__", None)]
        if slots:
            self._watch(lambda: [getattr(value, name, _MISSING) for name in slots])
