"""The line of Python that an op, or a mistake, belongs to."""

import os
import sys
import types
from typing import NamedTuple, NoReturn

from pytile.core.errors import SpecError

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Kernels are written in these layers' words, so a line inside them tells the author nothing. A module of a
# later layer says the same of itself with `_IS_MACHINERY = True`.
_MACHINERY = (*(PACKAGE + layer + os.sep for layer in ("core", "layout", "ir", "lang")), "<attrs generated")
_LIBRARIES = ("contextlib", "copy", "functools", "numpy", "attr")


class Origin(NamedTuple):
    file: str
    line: int
    part: str = ""  # the epilogue op or other named part that was being traced

    @property
    def is_built_in(self) -> bool:
        """Whether the line is one of pytile's own."""
        return self.file.startswith(PACKAGE)

    def __str__(self) -> str:
        name = "pytile/" + self.file[len(PACKAGE) :] if self.is_built_in else os.path.basename(self.file)
        return f"{name}:{self.line}" + (f" ({self.part})" if self.part else "")


def definition_of(function: object) -> Origin:
    code = getattr(function, "__code__", None)
    return Origin(code.co_filename, code.co_firstlineno) if code else Origin(repr(function), 0)


def is_built_in(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE)


def is_machinery(frame: types.FrameType) -> bool:
    return bool(
        frame.f_code.co_filename.startswith(_MACHINERY)
        or frame.f_globals.get("_IS_MACHINERY")
        or str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
    )


def here(part: str = "") -> Origin:
    frame = sys._getframe(1)
    while frame.f_back and is_machinery(frame):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno, part)


def refuse(reason: str) -> NoReturn:
    """Raises a SpecError at the kernel author's line."""
    raise SpecError(f"{here()}: {reason}")
