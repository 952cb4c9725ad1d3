"""Puts values in for an index expression's variables."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from pytile.core.index import (
    Call,
    Expr,
    Index,
    Var,
    as_index,
    element,
    linear,
    maximum,
    minimum,
    select,
    terms_of,
    variables,
)

# Each works alike on ints, NumPy arrays and expressions.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "^": operator.xor,
    "&": operator.and_,
    "|": operator.or_,
    "negative": lambda x: (x < 0) * 1,
    "zero": lambda x: (x == 0) * 1,
    "min": minimum,
    "max": maximum,
    "select": select,
    "element": element,
}


def substitute(x: Index, values: Mapping[Var, Index]) -> Any:
    """`x` with variables replaced, simplified again."""
    done: dict[Expr, Any] = {var: as_index(values[var], var.name) for var in variables(x) if var in values}
    replaced = frozenset(done)

    def visit(node: Index) -> Any:
        if not isinstance(node, Expr) or replaced.isdisjoint(node.variables):
            return node
        if node not in done:
            if isinstance(node, Call):
                done[node] = FUNCTIONS[node.name](*map(visit, node.args))
            else:
                old, constant = terms_of(node)
                new = [(*terms_of(visit(term)), k) for term, k in old]
                terms = [(term, j * k) for inner, _, k in new for term, j in inner]
                done[node] = linear(terms, constant + sum(c * k for _, c, k in new))
        return done[node]

    return visit(x)


@functools.lru_cache(maxsize=1 << 14, typed=True)  # typed, or an int could be compared with an expression
def evaluator(x: Index) -> Callable[[Mapping[Var, Any]], Any]:
    """A function from the variables' values, ints or NumPy arrays, to the value of `x`."""
    if isinstance(x, Var):
        return operator.itemgetter(x)
    if isinstance(x, Call):
        function, args = FUNCTIONS[x.name], [evaluator(arg) for arg in x.args]
        return lambda values: function(*[arg(values) for arg in args])
    terms, constant = terms_of(x)
    parts = [(evaluator(term), k) for term, k in terms]

    def total(values: Mapping[Var, Any]) -> Any:
        result = constant
        for part, k in parts:
            result = result + part(values) * k
        return result

    return total


def evaluate(x: Index, values: Mapping[Var, Any]) -> Any:
    return evaluator(x)(values)
