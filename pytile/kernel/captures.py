"""Finds all that a spec's Python can reach, and watches it, so that a stale kernel is never run.

The search starts at the spec's fields. Of a function it follows what the code reads (reads.py), and of anything else,
everything: items, attributes, the class and its methods. It ends at the closed list of watchable.py, or at the first
value of no known kind, which makes the spec unwatchable.
"""

import abc
import collections
import enum
import functools
import importlib.util
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.objects import MISSING, cell_contents
from pytile.core.origin import Origin
from pytile.kernel import lookup, watchable
from pytile.kernel.operator import OperatorBase
from pytile.kernel.reads import Path, reads, words
from pytile.kernel.special_names import BOOKKEEPING, CONSTRUCTORS, DESCRIPTIONS, WAYS_OUT, WAYS_TO_A_CLASS
from pytile.kernel.warning import is_library_file
from pytile.kernel.watches import Site, Watches
from pytile.lang import debug
from pytile.runtime.adapters import library_of

_OUTSIDE_TRACES = ("compute_reference", "compute_product")  # methods of operators
_MOST_COST = 4000  # comparisons at each call
_MOST_ARRAY_BYTES = 1 << 16
_ARRAY_METADATA = ("shape", "ndim", "dtype")
_COLLECTORS = ((list, "append"), (collections.deque, "append"), (set, "add"))  # they read nothing


class Unwatchable(NamedTuple):
    site: Site
    what: str


class Captures:
    """Made before a trace, so that what the trace itself changes counts as a change."""

    def __init__(self, root: object, name: str) -> None:
        self.watches = Watches()
        self._root = root
        self._name = name
        self.unwatchable: Unwatchable | None = None
        try:
            _Search(self.watches).run(root, Site(name))
        except _GiveUp as stop:
            self.unwatchable = stop.unwatchable
        except Exception as error:  # such as a metaclass whose classes cannot be hashed
            self.unwatchable = Unwatchable(Site(name), f"an object that raises {error!r} when it is looked at")
        self.changed = self.watches.checker()

    def anew(self) -> "Captures":
        return Captures(self._root, self._name)


class _GiveUp(Exception):
    def __init__(self, site: Site, what: str) -> None:
        self.unwatchable = Unwatchable(site, what)


class _Deferred(NamedTuple):
    """What is to be done if the code turns out to use one of some words."""

    words: set[str]
    action: Callable[[], None]


def _described(value: object) -> str:
    kind = type(value)
    if issubclass(kind, type) or kind in (types.BuiltinFunctionType, *watchable.C_DESCRIPTORS):
        return str(getattr(value, "__qualname__", ""))
    return f"an object of the type {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")


def _inside(site: Site, name: str) -> Site:
    """A field of the spec is named by its whole path. Past a line of code, that line says more."""
    return site if site.origin else Site(f"{site.expression}.{name}")


def _is_enum_table(name: str) -> bool:
    """Whether it is a name such as `_member_map_`, under which `enum` keeps its records."""
    return name.startswith("_") and name.endswith("_") and not name.endswith("__") and name != "_missing_"


class _Search:
    def __init__(self, watches: Watches) -> None:
        self._watches = watches
        self._queue: collections.deque[tuple[object, Site]] = collections.deque()
        self._seen: dict[int, object] = {}  # it holds the values, so that their ids stay theirs
        self._methods: set[tuple[int, int]] = set()
        self._classes: set[int] = set()
        self._words: set[str] = set()
        self._deferred: list[_Deferred] = []

    def run(self, root: object, site: Site) -> None:
        self._reach([root], site)
        while self._queue:
            value, site = self._queue.popleft()
            self._follow(value, site)
            if self._watches.cost > _MOST_COST:
                raise _GiveUp(site, f"more than {_MOST_COST} values")
            self._do_what_is_due()

    def _defer(self, names: Iterable[str], action: Callable[[], None]) -> None:
        self._deferred.append(_Deferred(set(names), action))

    def _do_what_is_due(self) -> None:
        """While there is no value to follow. An action may bring up words that make others due."""
        while not self._queue:
            due = [deferred for deferred in self._deferred if deferred.words & self._words]
            if not due:
                return
            self._deferred = [deferred for deferred in self._deferred if not deferred.words & self._words]
            for deferred in due:
                deferred.action()

    def _reach(self, values: Iterable[object], site: Site) -> None:
        """The code may do anything with these."""
        for value in values:
            if type(value) is str:
                self._mention(value.split("."), site)
            elif type(value) not in watchable.ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append((value, site))

    def _mention(self, names: Iterable[str], site: Site) -> None:
        self._words.update(names)
        if ways_out := self._words & WAYS_OUT:
            raise _GiveUp(site, f"the attribute {min(ways_out)}")

    def _when_named(self, owner: object, names: Iterable[str], site: Site) -> None:
        def watch(name: str) -> None:
            if isinstance(getattr(owner, name, None), str):
                self._watches.equal_attribute(owner, name, site)
            else:
                self._reach([self._watches.attribute(owner, name, site)], site)

        for name in names:
            self._defer([name], functools.partial(watch, name))

    # ---- The kinds of values ----

    def _follow(self, value: object, site: Site) -> None:
        kind = type(value)
        if watchable.is_opaque(kind) or watchable.is_own_cached_function(value):
            return
        if watchable.is_listed(value):
            self._mention([getattr(value, "__name__", "")], site)
        elif type(value) is types.FunctionType:
            self._function(value, MISSING, site)
        elif type(value) is types.MethodType:
            self._method(value, site)
        elif issubclass(kind, type):
            self._callable_class(typing.cast(type, value), site)
        elif type(value) is types.ModuleType:
            self._module(value, site)
        elif type(value) is np.ndarray:
            self._array(value, site)
        elif kind in watchable.HOLDERS:
            self._reach([self._watches.attribute(value, name, site) for name in watchable.HOLDERS[kind]], site)
            if kind is classmethod:
                self._mention(["__class__"], site)
        elif (parts := watchable.fixed_parts(value)) is not None:
            self._reach(parts, site)
        elif watchable.is_own_record(kind):
            for field in attrs.fields(typing.cast(type[attrs.AttrsInstance], kind)):
                self._reach([getattr(value, field.name, None)], _inside(site, field.name))
        elif all(map(watchable.shows_its_state, kind.__mro__)):
            self._instance(value, site)
        else:
            raise _GiveUp(site, _described(value))

    def _module(self, module: types.ModuleType, site: Site) -> None:
        """One that is passed around, as to `getattr`, and not just asked for some names."""
        namespace = vars(module)
        self._watches.attribute(module, "__class__", site)
        self._watches.length(namespace, site)
        names = [name for name in namespace if name == "__getattr__" or not name.startswith("__")]
        if module.__name__.startswith("pytile."):  # its submodules are private
            names = namespace.get("__all__", names)
        self._reach([self._watches.entry(namespace, name, site) for name in names], site)

    def _array(self, array: np.ndarray, site: Site) -> None:
        if array.nbytes > _MOST_ARRAY_BYTES:
            raise _GiveUp(site, f"an array of more than {_MOST_ARRAY_BYTES} bytes")
        if array.dtype.hasobject or array.dtype.kind == "T":  # its bytes are only addresses
            raise _GiveUp(site, "an array of objects")
        self._watches.result(lambda: (array.shape, array.strides, array.dtype, array.tobytes()), site)
        self._reach([array.dtype], site)
        self._when_named(array, ["base"], site)

    def _instance(self, value: object, site: Site) -> None:
        kind = type(value)
        if not lookup.is_ordinary(kind):
            raise _GiveUp(site, _described(value))
        self._contents(value, site)
        if kind not in watchable.TRANSPARENT:
            self._watches.attribute(value, "__class__", site)
            self._class(kind, site)
        for name, slot in lookup.slots(kind).items():
            if inspect.getattr_static(kind, name) is not slot:
                raise _GiveUp(site, f"the hidden slot {kind.__qualname__}.{name}")
            self._reach([self._watches.attribute(value, name, site)], _inside(site, name))
        if kind.__dictoffset__:
            self._namespace(value, site)

    def _namespace(self, owner: object, site: Site) -> None:
        namespace = typing.cast(dict[str, object], self._watches.attribute(owner, "__dict__", site))
        self._watches.length(namespace, site)
        for name in list(namespace):
            if not issubclass(type(owner), enum.Enum) or name not in ("_name_", "__objclass__", "_sort_order_"):
                self._reach([self._watches.entry(namespace, name, site)], _inside(site, str(name)))
        self._defer(["__dict__"], lambda: self._reach([namespace], site))  # for its order

    def _contents(self, value: object, site: Site) -> None:
        read_items = lookup.reader_of_items(value)
        if read_items is None:
            return
        if issubclass(type(value), tuple | frozenset):
            self._reach(read_items(), site)
        else:
            self._reach(self._watches.items(read_items, site), site)
        if issubclass(type(value), collections.defaultdict):
            self._reach([self._watches.attribute(value, "default_factory", site)], site)

    def _class(self, kind: type, site: Site) -> None:
        """All that its instances can do."""
        if id(kind) in self._classes or watchable.is_listed(kind) or kind in watchable.TRANSPARENT:
            return
        self._classes.add(id(kind))
        if watchable.is_own(kind):
            return
        if not watchable.is_readable(kind):
            raise _GiveUp(site, _described(kind))
        namespace = vars(kind)
        # pytile never calls these for a trace, so they count only if the user's own code names them.
        only_if_named = (*DESCRIPTIONS, *_OUTSIDE_TRACES) if issubclass(kind, OperatorBase) else DESCRIPTIONS
        self._watches.attribute(kind, "__mro__", site)
        self._watches.length(namespace, site)
        for name, member in list(namespace.items()):
            is_enum_part = issubclass(kind, enum.Enum) and (_is_enum_table(name) or name in kind.__members__)
            is_slot = type(member) in (types.MemberDescriptorType, watchable.TUPLE_FIELD)
            if is_slot:
                self._watches.entry(namespace, name, site)
            elif not is_enum_part and name not in (*CONSTRUCTORS, *only_if_named, *BOOKKEEPING):
                self._reach([self._watches.entry(namespace, name, site)], _inside(site, name))
        self._when_named(kind, only_if_named, site)
        for base in (*kind.__bases__, type(kind)):
            self._class(base, site)
        if any(watchable.is_own(base) and attrs.has(base) for base in kind.__mro__):  # pytile makes changed copies
            self._reach([kind], site)
        self._defer(WAYS_TO_A_CLASS, lambda: self._reach([kind], site))

    def _callable_class(self, kind: type, site: Site) -> None:
        if watchable.is_own(kind) or watchable.is_opaque(kind):
            return
        if kind in (np.ndarray, types.NoneType):  # which are named for isinstance
            return
        self._class(kind, site)
        self._watches.attribute(kind, "__class__", site)
        self._reach([*kind.__bases__, type(kind)], site)
        self._reach([self._watches.entry(vars(kind), name, site) for name in CONSTRUCTORS if name in vars(kind)], site)
        if issubclass(kind, enum.Enum):
            self._reach(kind.__members__.values(), site)
        if isinstance(kind, abc.ABCMeta):  # registering a class changes what isinstance says
            self._watches.result(abc.get_cache_token, site)

    # ---- Code ----

    def _method(self, method: types.MethodType, site: Site) -> None:
        function, owner = method.__func__, method.__self__
        if (
            type(function) is types.FunctionType
            and watchable.needs_reading(function)
            and _names_its_owner(function.__code__)
        ):
            if (id(function), id(owner)) not in self._methods:
                self._methods.add((id(function), id(owner)))
                self._function(function, owner, site)
        else:
            self._reach([function, owner], site)

    def _function(self, function: types.FunctionType, first_argument: object, site: Site) -> None:
        """`first_argument` is MISSING if it may be anything that the code can reach."""
        if watchable.is_wrapper(function):
            self._reach([vars(function)["__wrapped__"]], site)
            return
        if watchable.is_own(function) and not watchable.is_global_of(function.__module__, function):
            self._reach(map(cell_contents, function.__closure__ or ()), site)  # it may wrap the user's function
        if not watchable.needs_reading(function):
            return
        self._watches.attribute(function, "__code__", site)
        for name in ("__defaults__", "__kwdefaults__"):
            self._reach([self._watches.attribute(function, name, site)], site)
        self._namespace(function, site)
        self._when_named(function, DESCRIPTIONS, site)
        self._defer(["__closure__"], lambda: self._cells(function, site))
        self._code(function, first_argument, site)

    def _code(self, function: types.FunctionType, first_argument: object, site: Site) -> None:
        code = function.__code__

        def site_of(expression: str, line: int) -> Site:
            """Inside a library, the user's way into it says more."""
            if site.origin and is_library_file(code.co_filename):
                return site
            return Site(expression, Origin(code.co_filename, line))

        self._mention(words(code), site_of(code.co_name, code.co_firstlineno))
        for read in reads(code):
            if read.path.name.startswith("@py"):  # pytest adds these to an `assert`, to explain its failure
                continue
            here = site_of(str(read.path), read.line)
            resolve = functools.partial(self._resolve, function, first_argument, site=here)
            # The trace only passes on what lang.debug is given. The simulator calls it, on the state of that moment.
            is_passed_on = read.only_for is not None and resolve(read.only_for)[0] is debug
            if is_passed_on and read.is_in_callback:
                continue
            value, rest = resolve(read.path)
            is_unread = (is_passed_on and lookup.is_whole(value, rest)) or (type(value), *rest) in _COLLECTORS
            if not is_unread:
                self._reach([value], here)

    def _cells(self, function: types.FunctionType, site: Site) -> None:
        self._reach([self._cell(cell, site) for cell in function.__closure__ or ()], site)

    def _cell(self, cell: types.CellType, site: Site) -> object:
        if cell_contents(cell) is MISSING:  # the attribute would raise
            self._watches.items(lambda: [cell_contents(cell)], site)
            return MISSING
        return self._watches.attribute(cell, "cell_contents", site)

    def _resolve(
        self, function: types.FunctionType, first_argument: object, path: Path, site: Site
    ) -> tuple[object, tuple[str, ...]]:
        """Watches each step of a path for as long as it is a plain one. Gives the last value, and the steps left."""
        value = self._root(function, first_argument, path, site)
        for at, name in enumerate(path.attributes):
            kind: type = type(value)
            if kind in watchable.ATOMS:
                break
            if name in _ARRAY_METADATA and library_of(kind) and lookup.has_c_attribute(value, name):
                self._watches.equal_attribute(value, name, site)
                return None, ()
            if type(value) is types.ModuleType and name not in vars(value):
                self._watches.entry(vars(value), name, site)
                return self._watches.entry(vars(value), "__getattr__", site), path.attributes[at:]
            if not lookup.has_plain_attribute(value, name):
                return value, path.attributes[at:]
            owner = value
            value = getattr(owner, name, MISSING)
            if type(value) is types.MethodType:
                self._watches.equal_attribute(owner, name, site)
            else:
                self._watches.attribute(owner, name, site)
        return value, ()

    def _root(self, function: types.FunctionType, first_argument: object, path: Path, site: Site) -> object:
        """Watches the name that a path starts with, and gives its value."""
        if path.scope == "global":
            value = self._watches.entry(function.__globals__, path.name, site)
            if value is not MISSING:
                return value
            return self._watches.entry(function.__builtins__, path.name, site)  # type: ignore[attr-defined,unused-ignore]
        if path.scope == "cell":
            assert function.__closure__
            return self._cell(function.__closure__[function.__code__.co_freevars.index(path.name)], site)
        if path.scope == "import":
            return self._imported(path.name, function.__globals__.get("__package__"), site)
        return first_argument

    def _imported(self, name: str, package: str | None, site: Site) -> object:
        if name.startswith(".") and package:
            name = importlib.util.resolve_name(name, package)
        module = self._watches.entry(sys.modules, name, site)
        if module is MISSING:
            raise _GiveUp(site, f"the module {name}, which has not been imported")
        return module


def _names_its_owner(code: types.CodeType) -> bool:
    """Whether a method gets at its object only by its first parameter's name, and not by *args or super()."""
    return code.co_argcount > 0 and "super" not in words(code)
