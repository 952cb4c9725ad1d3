"""Catches a Python variable that is given a new value inside a run-time loop or branch.

The body is traced once, so `total = total + x` would start from the first total in every round, and a branch's `n = 1`
would hold whether or not it is taken. Neither leaves a mark in the IR, so this looks at the caller's variables.
"""

import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator
from numbers import Real
from typing import Any

from pytile.core.errors import SpecError
from pytile.core.index import Expr
from pytile.core.origin import Origin


@functools.lru_cache(maxsize=256)
def _accesses(code: types.CodeType) -> list[tuple[int, str, str]]:
    """Each read or write of a variable, in order: its offset, "LOAD" or "STORE", and the name."""
    found = []
    for instruction in dis.get_instructions(code):
        if re.search("FAST|DEREF|_NAME", instruction.opname) and "CLEAR" not in instruction.opname:
            names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            found += [(instruction.offset, *pair) for pair in zip(re.findall("LOAD|STORE", instruction.opname), names)]
    return found


def _read_first(frame: types.FrameType, name: str) -> bool:
    """Whether, from where the frame stands, the variable is read before it is written."""
    uses = (use for offset, use, own in _accesses(frame.f_code) if offset > frame.f_lasti and own == name)
    return next(uses, "") == "LOAD"


def _is_value(value: Any) -> bool:
    return isinstance(value, Real | Expr) or hasattr(type(value), "assign") or hasattr(type(value), "at")


def _callers(frame: Any) -> Iterator[types.FrameType]:
    """The kernel author's frame, and those of any generators through which it gets the loop."""
    while frame.f_back and frame.f_globals.get("__name__") == "contextlib":
        frame = frame.f_back
    yield frame
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
        yield frame


class Rebinding:
    """Make one before the body is traced. Call it afterwards, when a loop's frames are back at its top."""

    def __init__(self, where: Origin, what: str) -> None:
        self._where, self._what = where, what
        frames = _callers(sys._getframe(2))
        self._frames = [(frame, dict(frame.f_locals)) for frame in frames]

    def __call__(self) -> None:
        for frame, before in self._frames:
            after = frame.f_locals
            for name, old in before.items():
                if after.get(name, old) is not old and _is_value(old) and _read_first(frame, name):
                    raise SpecError(
                        f"{self._where}: `{name}` gets a new value inside this run-time {self._what}, whose body "
                        "Python runs just once. Update a tile with `+=` or `.assign(...)`, keep an index in a "
                        "lang.IndexVariable, and move a window with lang.move_tile_window."
                    )
