"""A snapshot of the Python state that a kernel's frames can reach: it tells what has changed, and can undo that."""

import array
import collections
import contextvars
import functools
import gc
import io
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.index import Expr
from pytile.core.objects import MISSING
from pytile.lang.bytecode import APPENDING_METHODS, Use, bytecode
from pytile.lang.objects import (
    PLAIN_TYPES,
    attributes_of,
    cached_objects,
    cells_of,
    defaults_of,
    is_plain,
    is_same,
    items_of,
    package_of,
    progress_of,
    public_attributes,
    refill,
    set_attribute,
    set_cell,
    set_entry,
    set_local,
)

# What these packages' objects hold is their own affair (a logger's records, a cache), but for the containers below.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "ml_dtypes", "attr", "attrs", "torch", "jax"}) - {"__main__"}
_CONTAINER_MODULES = ("types", "collections", "argparse", "queue")
_CACHED_FUNCTION = type(functools.cache(print))
_SEES_UNBOUND = ("NameError", "UnboundLocalError", "locals", "vars")


class Change(NamedTuple):
    name: str  # of the variable or attribute that has a new value, or that holds the object which has changed
    is_rebinding: bool
    before: object
    after: object
    undo: Callable[[], None] | None  # does nothing if there has been a further change; an iterator has none


@attrs.frozen(eq=False)
class _Names:
    """Variables or attributes."""

    owner: object
    before: Mapping[str, object]
    read: Callable[[], Mapping[str, object]]
    write: Callable[[str, object], None]
    are_variables: bool

    def undo(self, name: str, after: object) -> None:
        if is_same(self.read().get(name, MISSING), after):
            self.write(name, self.before.get(name, MISSING))


@attrs.frozen(eq=False)
class _Contents:
    """A container's items, or whatever stands for an iterator's progress."""

    owner: object
    before: Sequence[object]
    read: Callable[[], Sequence[object]]
    write: Callable[[Sequence[object]], None] | None

    def undo(self, after: Sequence[object]) -> None:
        now = self.read()
        if self.write and len(now) == len(after) and all(map(is_same, now, after)):
            self.write(self.before)


class Snapshot:
    """Follows variables, attributes and containers from the frames outwards, through the user's code."""

    def __init__(self, frames: Sequence[types.FrameType]) -> None:
        self._names: list[_Names] = []
        self._contents: list[_Contents] = []
        self._codes: set[types.CodeType] = set()
        self._modules: list[types.ModuleType] = []
        self._seen: dict[int, object] = {}
        # For each object, who holds it: a variable's or an attribute's name, or the id of a container.
        self._holders: dict[int, set[str | int]] = collections.defaultdict(set)
        self._queue: list[object] = []
        for frame in frames:
            self._watch_frame(frame)
        self._drain()
        while self._modules:  # last, since only the attributes that some code mentions are followed
            self._watch_namespace(vars(self._modules.pop()), self._mentioned())
            self._drain()
        if "random" in self._mentioned():
            self._reach(random.random, "random")
            self._reach(np.random.random, "random")
            self._drain()

    def _mentioned(self) -> set[object]:
        return {name for code in self._codes for name in bytecode(code).uses}

    # ---- Taking it ----

    def _reach(self, value: object, holder: str | int) -> None:
        if type(value) not in PLAIN_TYPES and not isinstance(value, Expr):
            self._holders[id(value)].add(holder)
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append(value)

    def _reach_parts(self, owner: object, parts: Iterable[object]) -> None:
        for part in parts:
            self._reach(part, id(owner))

    def _drain(self) -> None:
        while self._queue:
            self._follow(self._queue.pop())

    def _watch_names(
        self,
        owner: object,
        read: Callable[[], Mapping[str, object]],
        write: Callable[[str, object], None],
        are_variables: bool = False,
    ) -> None:
        self._names.append(_Names(owner, read(), read, write, are_variables))
        for name, value in self._names[-1].before.items():
            self._reach(value, name)

    def _watch_frame(self, frame: types.FrameType) -> None:
        self._watch_names(frame, lambda: dict(frame.f_locals), functools.partial(set_local, frame), are_variables=True)
        self._watch_code(frame.f_code, frame.f_globals)

    def _watch_code(self, code: types.CodeType, namespace: dict[str, object]) -> None:
        if code not in self._codes:
            self._codes.add(code)
            self._watch_namespace(namespace, namespace if bytecode(code).is_reflective else bytecode(code).uses)
            for name in bytecode(code).imports:
                self._reach(sys.modules.get(name), name)

    def _watch_namespace(self, namespace: dict[str, object], mentioned: Collection[object]) -> None:
        # pytest rewrites each `assert` to call a module under a name with "@", from which all of pytest is reached.
        names = [name for name in mentioned if isinstance(name, str) and not name.startswith(("__", "@"))]
        self._watch_names(
            namespace,
            lambda: {name: namespace[name] for name in names if name in namespace},
            functools.partial(set_entry, namespace),
        )

    def _follow(self, value: object) -> None:
        kind = type(value)
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            self._follow_definition(value)
            return
        if isinstance(value, tuple | frozenset):
            self._reach_parts(value, value)
        elif isinstance(value, list | dict | set | collections.deque | bytearray | array.array | np.ndarray):
            read = functools.partial(items_of, value)
            self._contents.append(_Contents(value, read(), read, functools.partial(refill, value)))
            self._reach_parts(value, self._contents[-1].before)
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            if value.__name__ not in APPENDING_METHODS:
                self._reach_parts(value, [value.__self__])
        elif isinstance(value, types.MethodType | functools.partial | property | staticmethod | classmethod):
            self._reach_parts(value, gc.get_referents(value))
        elif isinstance(value, random.Random | contextvars.ContextVar | queue.SimpleQueue) or (
            package_of(kind) == "numpy" and isinstance(value, np.random.Generator | np.random.RandomState)
        ):
            self._watch_progress(value)
        elif hasattr(kind, "__next__") and package_of(kind) in _LIBRARIES and not isinstance(value, io.IOBase):
            self._follow_iterator(value)
        self._follow_attributes(value)

    def _watch_progress(self, iterator: object) -> None:
        read = functools.partial(progress_of, iterator)
        self._contents.append(_Contents(iterator, read(), read, None))

    def _follow_iterator(self, iterator: object) -> None:
        if isinstance(iterator, types.GeneratorType):
            if iterator.gi_running:  # its frame is among those that we started from
                return
            # A generator's referents include the iterators of its own loops, and its globals, which are not its state.
            parts = [part for part in gc.get_referents(iterator) if not isinstance(part, dict)]
        else:
            parts = gc.get_referents(iterator)
        self._watch_progress(iterator)
        self._reach_parts(iterator, parts)

    def _follow_attributes(self, value: object) -> None:
        kind = type(value)
        write = functools.partial(set_attribute, value)
        if package_of(kind) == "pytile":
            # The language's own updates are legal. What is left is what users can set, such as `ctx.out_tile`.
            if kind.__dictoffset__:
                self._watch_names(value, functools.partial(public_attributes, value), write)
        elif isinstance(value, threading.local):
            self._watch_names(value, vars(value).copy, functools.partial(set_entry, vars(value)))
        elif package_of(kind) not in _LIBRARIES or package_of(kind) in _CONTAINER_MODULES:
            self._watch_names(value, lambda: {**attributes_of(value), "__class__": type(value)}, write)
            if any(package_of(base) in ("collections", "queue") for base in kind.__mro__):  # whose code is not read
                self._reach_parts(value, attributes_of(value).values())
        elif isinstance(value, _CACHED_FUNCTION):
            # Clearing the cache would undo too much. Whether a later round sees the change is still tried.
            read = functools.partial(cached_objects, value)
            self._contents.append(_Contents(value, read(), read, lambda items: None))
            self._reach_parts(value, [vars(value)["__wrapped__"], *self._contents[-1].before])

    def _follow_definition(self, value: object) -> None:
        is_users = package_of(value) not in _LIBRARIES and package_of(value) != "pytile"
        if isinstance(value, types.FunctionType):
            # A decorator copies the name of the module, so the function's globals tell whose code it is.
            package = str(value.__globals__.get("__name__")).partition(".")[0]
            if package in _LIBRARIES or package == "pytile":
                self._reach_parts(value, [vars(value).get("__wrapped__")])
                return
            self._watch_code(value.__code__, value.__globals__)
            self._watch_names(
                value, functools.partial(cells_of, value), functools.partial(set_cell, value), are_variables=True
            )
            self._watch_names(value, vars(value).copy, functools.partial(set_entry, vars(value)))
            for name, default in defaults_of(value).items():
                self._reach(default, name)
        elif is_users and isinstance(value, types.ModuleType):
            self._modules.append(value)
        elif is_users and isinstance(value, type):

            def read() -> dict[str, object]:
                return {
                    name: item
                    for name, item in vars(value).items()
                    if not name.startswith(("__", "_abc")) or isinstance(item, types.FunctionType)
                }

            self._watch_names(value, read, functools.partial(set_attribute, value))
            self._reach_parts(value, value.__bases__)

    # ---- Comparing with it ----

    def changes(self) -> Iterator[Change]:
        """What differs now, but for variables that are dead and for what no code reads, such as a log."""
        for names in self._names:
            now = names.read()
            for name in {**names.before, **now}:
                before, after = names.before.get(name, MISSING), now.get(name, MISSING)
                if not is_same(before, after) and self._may_see_rebinding(names, name, before, after):
                    yield Change(name, True, before, after, functools.partial(names.undo, name, after))
        for contents in self._contents:
            if change := self._change_of(contents):
                yield change

    def _change_of(self, contents: _Contents) -> Change | None:
        old, new = contents.before, contents.read()
        differing = [value for pair in zip(old, new) if not is_same(*pair) for value in pair]
        if not differing and len(old) == len(new):
            return None
        harmless: set[Use] = {"store"}
        if all(map(is_plain, differing)) and len(new) >= len(old):
            harmless |= {"append", "report"}
            if all(map(is_plain, new[len(old) :])):
                harmless |= {"augment"}
        holders = self._names_holding(contents.owner)
        if contents.write is not None and all(self._uses(name) <= harmless for name in holders):
            return None
        shortest_name = min(holders, key=lambda name: (len(name), name))
        undo = functools.partial(contents.undo, new) if contents.write else None
        return Change(shortest_name, False, old, new, undo)

    def _may_see_rebinding(self, names: _Names, name: str, before: object, after: object) -> bool:
        owner = names.owner
        if names.are_variables and before is MISSING and self._mentioned().isdisjoint(_SEES_UNBOUND):
            return False  # had the body not run, reading the variable would be an error
        if isinstance(owner, types.FrameType):
            code = bytecode(owner.f_code)
            if not code.may_be_read(name, code.position(owner)):
                return False
        elif package_of(type(owner)) == "pytile" or name == "__class__":
            return True
        # Unless it is a number or the like, even `x.append(value)` and `x += value` depend on which object x is.
        return "read" in self._uses(name) if is_plain(before) and is_plain(after) else bool(self._uses(name))

    def _uses(self, name: str) -> set[Use]:
        uses: set[Use] = set()
        for code in map(bytecode, self._codes):
            uses |= {"read"} if code.is_reflective else code.uses.get(name, set())
        return uses

    def _names_holding(self, value: object) -> set[str]:
        """The variables and attributes that hold the object, or a container with the object in it."""
        found = set(self._holders[id(value)])
        pending = list(found)
        while pending:
            if isinstance(holder := pending.pop(), int):
                pending += self._holders[holder] - found
                found |= self._holders[holder]
        return {holder for holder in found if isinstance(holder, str)}
