"""Puts values in for an index expression's variables. Shared parts are visited once, without recursion."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, cast, overload

import numpy as np

from pytile.core.index import (
    Call,
    Evaluated,
    Expr,
    Index,
    IndexOrArray,
    Sum,
    Var,
    as_index,
    bounds,
    element,
    grouped,
    linear,
    maximum,
    minimum,
    select,
    terms_of,
    variables,
)


def _as_number(condition: Evaluated) -> Evaluated:
    """A truth value as 1 or 0. NumPy's sum of two bools would be their `or`."""
    return condition * 1


# Each works alike on ints, NumPy arrays and expressions.
FUNCTIONS: dict[str, Callable[..., IndexOrArray]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "^": operator.xor,
    "&": operator.and_,
    "|": operator.or_,
    "<<": operator.lshift,  # of 0 or 1; the count of either shift is from 0 to 63
    ">>": operator.rshift,
    "negative": lambda x: _as_number(x < 0),
    "zero": lambda x: _as_number(x == 0),
    "min": minimum,
    "max": maximum,
    "select": select,
    "element": element,
    "group": grouped,
}
LARGE = 256  # nodes; up to this size, an expression can be treated as a tree
Values: TypeAlias = Mapping[Var, Evaluated]
Evaluator: TypeAlias = Callable[[Values], Evaluated]


def operands_of(x: Expr) -> Sequence[Expr]:
    if isinstance(x, Call):
        return [arg for arg in x.args if isinstance(arg, Expr)]
    return [term for term, _ in x.terms] if isinstance(x, Sum) else ()


def parts_of(x: Index, is_wanted: Callable[[Expr], bool] = lambda part: True) -> Iterator[Expr]:
    """Each distinct part of `x` after its own parts, and `x` last. What is not wanted is not entered."""
    seen: set[Expr] = set()
    stack = [(x, False)] if isinstance(x, Expr) else []
    while stack:
        part, is_entered = stack.pop()
        if is_entered:
            yield part
        elif part not in seen and is_wanted(part):
            seen.add(part)
            stack += [(part, True), *((operand, False) for operand in reversed(operands_of(part)))]


def factors_of(x: Index) -> Iterator[Index]:
    if isinstance(x, Call) and x.name == "*":
        for arg in x.args:
            yield from factors_of(arg)
    else:
        yield x


def rebuilt(x: Expr, new: Mapping[Expr, Index]) -> Index:
    """`x` with some of its own operands replaced, simplified again."""
    if isinstance(x, Call):
        args = [new.get(arg, arg) if isinstance(arg, Expr) else arg for arg in x.args]
        return as_index(FUNCTIONS[x.name](*args), x.name)
    old_terms, constant = terms_of(x)
    terms: list[tuple[Expr, int]] = []
    for old_term, k in old_terms:
        inner_terms, inner_constant = terms_of(new.get(old_term, old_term))
        terms += [(term, j * k) for term, j in inner_terms]
        constant += inner_constant * k
    return linear(terms, constant)


def substitute(x: Index, values: Mapping[Var, Index]) -> Index:
    """`x` with variables replaced, simplified again."""
    done: dict[Expr, Index] = {var: as_index(values[var], var.name) for var in variables(x) if var in values}
    if not done or not isinstance(x, Expr):
        return x
    replaced = frozenset(done)
    for part in parts_of(x, lambda part: part not in done and not replaced.isdisjoint(part.variables)):
        done[part] = rebuilt(part, done)
    return done[x]


def magnitude(x: Index) -> int:
    """The largest that `abs(x)` can be."""
    return max(map(abs, bounds(x)))


def is_power_of_two(x: Index) -> bool:
    """Whether it is a constant, and one with a single bit. 0 passes too."""
    return isinstance(x, int) and x & (x - 1) == 0


def needs_only_low_bits(x: Call) -> bool:
    """Whether `x` is right even if its operands have wrapped round."""
    if x.name == "%":
        return is_power_of_two(x.args[-1])
    return x.name in ("*", "&", "|", "^", "group")


def may_pass_64_bits(x: Index) -> bool:
    return magnitude(x) >= 2**63


def _checked(x: Index, evaluator_of: Callable[[Index], Evaluator]) -> Evaluator:
    """Raises OverflowError where the generated code's 64 bits would not hold the value."""
    compute = evaluator_of(x)
    if not may_pass_64_bits(x):
        return compute
    terms, constant = terms_of(x)
    products = [(k, [evaluator_of(factor) for factor in factors_of(term)]) for term, k in terms]

    def checked(values: Values) -> Evaluated:
        # Arrays of int64 would wrap, and arrays of Python's ints do not.
        exact = (k * math.prod(np.asarray(factor(values), object) for factor in factors) for k, factors in products)
        if np.any(abs(constant + sum(exact)) >= 2**63):
            raise OverflowError(f"the index {x} does not fit in 64 bits")
        return compute(values)

    return checked


def _remainder_by_power_of_two(x: Evaluated, divisor: int) -> Evaluated:
    return x & (divisor - 1) if isinstance(x, np.ndarray) else x % divisor  # NumPy's `%` is ten times as slow


def _call_evaluator(x: Call, evaluator_of: Callable[[Index], Evaluator]) -> Evaluator:
    function = cast(Callable[..., Evaluated], FUNCTIONS[x.name])  # it gets no expressions here
    args = [evaluator_of(arg) if needs_only_low_bits(x) else _checked(arg, evaluator_of) for arg in x.args]
    if len(args) != 2:
        return lambda values: function(*[arg(values) for arg in args])
    (first, second), constant = args, x.args[1]
    if isinstance(constant, Expr) or may_pass_64_bits(constant):
        return lambda values: function(first(values), second(values))
    if x.name == "%" and is_power_of_two(constant):
        function = _remainder_by_power_of_two
    return lambda values: function(first(values), constant)


def _node_evaluator(x: Index, evaluator_of: Callable[[Index], Evaluator]) -> Evaluator:
    if isinstance(x, Var):
        return operator.itemgetter(x)
    if isinstance(x, Call):
        return _call_evaluator(x, evaluator_of)
    terms, constant = terms_of(x)
    parts = [(evaluator_of(term), k) for term, k in terms]

    def total(values: Values) -> Evaluated:
        result: Evaluated = constant
        for part, k in parts:
            result = result + (part(values) if k == 1 else part(values) * k)
        return result

    return total


@functools.lru_cache(maxsize=1 << 14, typed=True)  # typed, or an int could be compared with an expression
def evaluator(x: Index) -> Evaluator:
    """A function from the variables' values, ints or NumPy arrays, to the value of `x`."""
    if not isinstance(x, Expr) or x.size <= LARGE:
        return _node_evaluator(x, evaluator)

    def looked_up(part: Index) -> Evaluator:
        return operator.itemgetter(part) if isinstance(part, Expr) else evaluator(part)

    steps = [(part, _node_evaluator(part, looked_up)) for part in parts_of(x)]

    def in_order(values: Values) -> Evaluated:
        known: dict[Expr, Evaluated] = dict(values.items())
        for part, compute in steps:
            known[part] = compute(cast(Values, known))  # the parts so far serve as variables
        return known[x]

    return in_order


def checked_evaluator(x: Index) -> Evaluator:
    """As `evaluator`, for a value of which every bit counts."""
    return _checked(x, evaluator)


@overload
def evaluate(x: Index, values: Mapping[Var, int]) -> int: ...
@overload
def evaluate(x: Index, values: Values) -> Evaluated: ...
def evaluate(x: Index, values: Values) -> Evaluated:
    return evaluator(x)(values)
