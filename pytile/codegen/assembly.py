"""A user's assembly as a C++ function of its own, so that no line of the kernel holds its text."""

import hashlib
import re
from typing import NamedTuple

from pytile.codegen.expressions import c_type
from pytile.core.dtypes import BOOL, F32, F64, DType
from pytile.ir.steps import AssemblyStep
from pytile.ir.values import Slot


class _Held(NamedTuple):
    """How the assembly holds a value."""

    type: str
    constraint: str


def _held(dtype: DType, vendor: str) -> _Held:
    type = "unsigned" if dtype == BOOL else c_type(dtype)
    if vendor == "amd":
        return _Held(type, "v")
    if dtype in (F32, F64):
        return _Held(type, "f" if dtype == F32 else "d")
    if dtype.itemsize == 2:
        return _Held("unsigned short", "h")
    return _Held(type, "l" if dtype.itemsize == 8 else "r")


def _string(text: str) -> str:
    """The text as a literal. Whatever could end it, or start an escape, a trigraph or a comment, goes by its code."""
    text = re.sub(r"%%|%(?!\d)", "%%", text)  # such as PTX's %laneid
    return '"' + re.sub(r"[^\w %.,;:+\-=()\[\]{}<>|@!]", lambda found: f"\\{ord(found[0]):03o}", text) + '"'


def assembly_function(step: AssemblyStep, vendor: str) -> tuple[str, dict[str, object]]:
    """Its name, and the values for its template."""
    result = _held(step.result.register.dtype, vendor)
    operands = [_held(x.register.dtype, vendor) for x in step.operands if isinstance(x, Slot)]
    name = "pt_asm_" + hashlib.blake2b(repr((step.text, result, operands)).encode(), digest_size=6).hexdigest()
    return name, {"result": result, "operands": operands, "text": _string(step.text)}
