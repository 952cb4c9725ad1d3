"""Reprs that can be pasted into code."""

import ast
import functools
import linecache
import types
from typing import Any

import attrs
import numpy as np

from pytile.core.parsing import PARSING


@functools.lru_cache(maxsize=256)
def _lambda_source(code: types.CodeType, filename: str) -> str | None:
    """The outermost lambda whose body is what the code was compiled from."""
    spans = [span for span in code.co_positions() if None not in span and span[:3:2] != span[1::2]]
    try:
        with PARSING:
            tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and (node.body.lineno, node.body.end_lineno, node.body.col_offset, node.body.end_col_offset) in spans
    ]
    return ast.unparse(found[0]) if found else None


def _spelt(value: Any) -> str:
    if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
        return _lambda_source(value.__code__, value.__code__.co_filename) or repr(value)
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return "lang." * str(value.__module__).startswith("pytile.lang") + value.__name__
    return repr(str(value) if isinstance(value, np.dtype) else value)


def spec_repr(spec: Any) -> str:
    """Only the fields that differ from their defaults, so that it reads as it was written."""
    fields = [f for f in attrs.fields(type(spec)) if f.repr and getattr(spec, f.name) is not f.default]
    return f"{type(spec).__name__}({', '.join(f'{f.alias}={_spelt(getattr(spec, f.name))}' for f in fields)})"
