"""Keeps rendered source in the disk cache, since loading Mako and rendering would be half of a warm start."""

import functools
import hashlib
import io
import pickle
import types
from pathlib import Path
from typing import Any

from pytile.core.index import Expr
from pytile.ir.program import Program
from pytile.runtime import cache

_PACKAGE = Path(__file__).parents[1]
_DERIVED = ("__weakref__", "order", "variables")  # from the rest of an expression, and different in each process


class _Speller(pickle.Pickler):
    """Spells out every field of every op, whatever is added later. Its output is hashed, and never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            return str, ()  # a closure or a lambda, which only the simulator would call
        if not isinstance(value, Expr):
            return NotImplemented
        names = [name for name in (*Expr.__slots__, *type(value).__slots__) if name not in _DERIVED]
        return type(value), tuple(getattr(value, name) for name in names)


@functools.cache
def _own_code() -> str:
    """A digest of all that rendering runs or reads."""
    folders = [_PACKAGE / layer for layer in ("core", "layout", "targets", "ir", "codegen")]
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".mako", ".hip"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest() if paths else ""


def rendered(program: Program, title: str) -> str:
    from pytile.codegen import render

    return render(program, title)


def cached_source(program: Program, title: str) -> str:
    spelt = io.BytesIO()
    try:
        _Speller(spelt).dump(program.launches)
    except Exception:  # lang.debug takes any callable
        return rendered(program, title)
    if not _own_code():  # the package is not in plain files
        return rendered(program, title)
    key = cache.make_key(
        "source", _own_code(), program.target.name, title, hashlib.sha256(spelt.getvalue()).hexdigest()
    )
    if (stored := cache.load(key)) is None:
        cache.store(key, stored := rendered(program, title).encode())
    return stored.decode()
