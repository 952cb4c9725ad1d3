"""Index tables, computed once for each pattern.

Blocks and K steps repeat their patterns. `(m0 + lane // 4) * stride + k` is `m0 * stride + k`, the same for every
thread, plus a table that depends only on `stride`. A mask's table depends only on how near the edge the tile is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from pytile.core.evaluation import evaluator
from pytile.core.index import Call, Expr, Index, Sum, Var, bounds, linear, terms_of
from pytile.ir.values import is_per_thread
from pytile.sim.threads import Threads

T = TypeVar("T")
Values = Mapping[Var, Any]
_MOST_PATTERNS = 256


def _varies(x: Index) -> bool:
    return isinstance(x, Expr) and any(map(is_per_thread, x.variables))


def split(x: Index) -> tuple[Index, Index]:
    """The terms that all threads and slots share, and the rest."""
    terms, constant = terms_of(x)
    return linear([pair for pair in terms if not _varies(pair[0])], constant), linear(p for p in terms if _varies(p[0]))


def _inputs(x: Index) -> list[Callable[[Values], Any]]:
    """Functions whose values settle the table of `x`."""
    if not isinstance(x, Expr) or all(map(is_per_thread, x.variables)):
        return []
    if not _varies(x):
        return [evaluator(x)]
    if isinstance(x, Sum):
        return [*_inputs(split(x)[0]), *(f for term, _ in x.terms if _varies(term) for f in _inputs(term))]
    assert isinstance(x, Call)
    if x.name != "negative":
        return [function for arg in x.args for function in _inputs(arg)]
    shared, rest = split(x.args[0])
    distance, (lo, hi) = evaluator(shared), bounds(rest)

    def nearness(values: Values) -> Any:
        value = distance(values)
        return value if isinstance(value, np.ndarray) else min(max(value, -hi - 1), -lo)

    return [nearness, *_inputs(rest)]


class Patterns(Generic[T]):
    """Remembers what `build` made of the tables of some indices."""

    def __init__(self, indices: Sequence[Index], build: Callable[..., T]) -> None:
        self._inputs = [function for index in indices for function in _inputs(index)]
        self._evaluators = [evaluator(index) for index in indices]
        self._build = build
        self._known: dict[Any, T] = {}

    def __call__(self, threads: Threads) -> T:
        values = threads.values
        key = (threads.active, *[function(values) for function in self._inputs])
        try:
            return self._known[key]
        except KeyError:
            pass
        except TypeError:  # some index differs between threads
            key = tuple(part.tobytes() if isinstance(part, np.ndarray) else part for part in key)
            if key in self._known:
                return self._known[key]
        if len(self._known) >= _MOST_PATTERNS:
            self._known.clear()
        found = self._known[key] = self._build(threads, *[function(values) for function in self._evaluators])
        return found
