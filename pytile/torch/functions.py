"""Tells users' functions apart by what they compute, so that a lambda made anew at each call is known again."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import cast

import numpy as np
import torch

from pytile.core.errors import SpecError
from pytile.core.objects import MISSING, cell_contents

_PLAIN_TYPES = (type(None), bool, int, float, str, np.generic, np.dtype)
_COMPILER_READS_CAPTURES = bool(torch.__version__ >= "2.7")


def key_of(value: object, outer: tuple[object, ...] = ()) -> Hashable:
    """Equal for functions with one code, and equal defaults and captures. Keep `snapshot(value)` while the key is used.

    Any other object counts by its address, and the spec watches what it holds. `outer` are the functions around it.
    """
    if isinstance(value, _PLAIN_TYPES):
        return type(value).__name__, repr(value)
    if type(value) is tuple:
        return tuple(key_of(item, outer) for item in value)
    if type(value) is types.MethodType:
        return "method", id(value.__func__), id(value.__self__)
    if type(value) is functools.partial:
        return "partial", key_of((value.func, value.args, tuple(value.keywords.items())), outer)
    if type(value) is types.FunctionType and value not in outer and not vars(value):
        captures = tuple(map(cell_contents, value.__closure__ or ()))
        held = captures, value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        return value.__code__, id(value.__globals__), key_of(held, (*outer, value))
    return id(value)


def snapshot(value: object, outer: tuple[object, ...] = ()) -> object:
    """With the values that its captured variables have now. A loop may rebind them before the backward pass runs."""
    if type(value) is tuple:
        return tuple(snapshot(item, outer) for item in value)
    if type(value) is functools.partial:
        function, args = cast(
            "tuple[Callable[..., object], tuple[object, ...]]", snapshot((value.func, value.args), outer)
        )
        return functools.partial(
            function, *args, **{name: snapshot(each, outer) for name, each in value.keywords.items()}
        )
    if type(value) is not types.FunctionType or not value.__closure__ or value in outer or vars(value):
        return value
    captures = [snapshot(cell_contents(cell), (*outer, value)) for cell in value.__closure__]
    cells = tuple(types.CellType() if each is MISSING else types.CellType(each) for each in captures)
    copy = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


def captured_by(function: object) -> list[object]:
    """For torch.compile, which guards what it sees read. A function that it has seen made shows no `__closure__`."""
    if not _COMPILER_READS_CAPTURES:
        return []
    if isinstance(function, functools.partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.FunctionType):
        try:
            values = [cell.cell_contents for cell in function.__closure__ or ()]
        except AttributeError:
            return []
        values += function.__defaults__ or ()
        values += (function.__kwdefaults__ or {}).values()
    else:
        return []
    return [each for value in values if value is not function for each in (fixed_number(value), *captured_by(value))]


def fixed_number(value: object) -> object:
    """A number that has changed between calls becomes symbolic, and a kernel needs its value."""
    if isinstance(value, float) and _COMPILER_READS_CAPTURES:
        return float.fromhex(value.hex())
    if isinstance(value, float):  # an older compiler cannot trace that, and meets only finite numbers here
        numerator, denominator = value.as_integer_ratio()
        return numerator / denominator
    return range(value).stop if isinstance(value, int) and not isinstance(value, bool) else value


def refuse_unguarded_captures(function: object) -> None:
    """A graph would go on running with the values that the first such function had."""
    while isinstance(function, functools.partial):
        function = function.func
    if _COMPILER_READS_CAPTURES or not isinstance(function, types.FunctionType):
        return
    is_made_anew = "<" in function.__qualname__  # a lambda, or a local function
    if function.__closure__ or (is_made_anew and (function.__defaults__ or function.__kwdefaults__)):
        raise SpecError(
            f"{function.__qualname__} captures values, whose changes the compiler of PyTorch {torch.__version__} "
            "cannot see; make them parameters with no defaults, and pass them as keywords."
        )
