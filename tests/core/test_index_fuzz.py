"""Random index expressions against Python's integers.

For a longer search: `python -m tests.core.test_index_fuzz FIRST_SEED LAST_SEED`.
"""

import operator
import random
import sys
from typing import Any, NamedTuple

import pytest

from pytile.core import evaluation, index
from pytile.core.index import INT32_MAX, Call, Expr, Sum, Var

CONSTANTS = (0, 1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 15, 16, 24, 32, 64, -1, -2, -3, -8)
POINTS = 12


def infix(function):
    return function, function


# name: (on traced values, on ints)
OPERATORS = {
    **{name: infix(getattr(operator, name)) for name in ("add", "sub", "mul", "floordiv", "mod", "xor", "and_", "or_")},
    **{name: infix(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "minimum": (index.minimum, min),
    "maximum": (index.maximum, max),
    "ceil_div": (lambda a, b: index.ceil_div(a, index.maximum(b, 1)), lambda a, b: -(-a // max(b, 1))),
    "neg": infix(operator.neg),
    "not": (lambda a: ~(a != 0) if isinstance(a, Expr) else not a, operator.not_),
    "not_less": (lambda a, b: ~(a < b) if isinstance(a - b, Expr) else a >= b, operator.ge),
    "select": (index.select, lambda condition, a, b: a if condition else b),
}
ARITY = {"neg": 1, "not": 1, "select": 3}
NAMES = [*OPERATORS, *["add", "mul", "floordiv", "mod"] * 4, "sub", "xor", "xor", "lt"]


class Node(NamedTuple):
    traced: Any
    exact: Any  # from the variables' values to an int
    text: str


def constant(value):
    return Node(value, lambda _: value, str(value))


def apply(name, *args):
    traced, exact = OPERATORS[name]
    return Node(
        traced(*(arg.traced for arg in args)),
        lambda point: int(exact(*(arg.exact(point) for arg in args))),
        f"{name}({', '.join(arg.text for arg in args)})",
    )


def random_variable(rng, name):
    multiple = rng.choice((1, 1, 1, 1, 2, 3, 4, 8, 16))
    first = rng.choice((0, 0, 0, 0, 1, 1, 2, -1, -3, -20))
    last = first + rng.choice((0, 1, 1, 2, 3, 3, 7, 7, 15, 63, INT32_MAX // 32))
    # A bound need not be a value that the variable takes.
    slack = rng.choice((0, multiple - 1))
    return Var(name, first * multiple - rng.choice((0, slack)), last * multiple + slack, multiple)


def steps(var):
    return -(-var.lo // var.multiple), var.hi // var.multiple


def random_value(rng, var):
    first, last = steps(var)
    return var.multiple * rng.choice((first, last, rng.randint(first, last), rng.randint(first, min(last, first + 40))))


def random_nodes(rng, variables):
    """Later nodes are built from earlier ones, so that terms repeat and cancel."""
    nodes = [Node(var, operator.itemgetter(var), var.name) for var in variables]

    def operand():
        return rng.choice(rng.choice((nodes, nodes[-2:], nodes[: len(variables)])))

    for _ in range(12):
        name = rng.choice(NAMES)
        args = [operand() for _ in range(ARITY.get(name, 2))]
        if name == "add" and rng.random() < 0.6:
            args[0] = apply("mul", args[0], constant(rng.choice(CONSTANTS)))
        elif len(args) > 1 and rng.random() < 0.6:
            args[-1 if rng.random() < 0.85 else 0] = constant(rng.choice(CONSTANTS))
        if name in ("floordiv", "mod") and index.bounds(args[1].traced) == (0, 0):
            continue
        if sum(len(arg.text) for arg in args) < 400:
            nodes.append(apply(name, *args))
    return nodes[len(variables) :]


def parts(x):
    """`x` and everything in it. Code generation trusts the range of each."""
    yield x
    for part in x.args if isinstance(x, Call) else [term for term, _ in x.terms] if isinstance(x, Sum) else ():
        yield from parts(part)


def check(node, points):
    """Returns the number of points at which the node is defined."""
    defined, expected = [], []
    for point in points:
        try:
            expected.append(node.exact(point))
        except ZeroDivisionError:
            continue
        defined.append(point)
    if not defined:
        return 0
    case = f"{node.text} became {node.traced}, for {[(v.name, v.lo, v.hi, v.multiple) for v in points[0]]}"
    assert [evaluation.evaluate(node.traced, point) for point in defined] == expected, f"{case} at {defined}"
    for part in {id(part): part for part in parts(node.traced) if isinstance(part, Sum | Call)}.values():
        for point in defined:
            value = evaluation.evaluate(part, point)
            assert part.lo <= value <= part.hi, f"{case}: {part} is {value} at {point}"
            assert value % part.multiple == 0, f"{case}: {part} is {value} at {point}"
    return len(defined)


def substituted(rng, node, variables, nodes):
    """Replaces some variables, all at once, by constants or expressions that keep to their ranges."""
    new = {}
    for var in rng.sample(variables, rng.randint(1, len(variables))):
        first, last = steps(var)
        step = apply("add", apply("mod", rng.choice(nodes), constant(last - first + 1)), constant(first))
        new[var] = rng.choice((constant(random_value(rng, var)), apply("mul", step, constant(var.multiple))))

    def exact(point):
        return node.exact(point | {var: value.exact(point) for var, value in new.items()})

    text = f"{node.text} with { {var.name: value.text for var, value in new.items()} }"
    try:
        return Node(evaluation.substitute(node.traced, {var: value.traced for var, value in new.items()}), exact, text)
    except (ZeroDivisionError, ValueError):
        # A divisor became the constant 0, which `check` confirms by finding the node defined nowhere.
        return Node(None, exact, text)


def fuzz(seed):
    rng = random.Random(seed)
    variables = [random_variable(rng, name) for name in "abcd"[: rng.randint(2, 4)]]
    points = [{var: random_value(rng, var) for var in variables} for _ in range(POINTS)]
    nodes = random_nodes(rng, variables)
    nodes += [substituted(rng, node, variables, nodes[:4]) for node in nodes[-3:]]
    return sum(check(node, points) for node in nodes)


@pytest.mark.parametrize("first", range(0, 800, 200))
def test_random_expressions_keep_their_value_range_and_divisor(first):
    assert sum(map(fuzz, range(first, first + 200))) > 200 * POINTS * 10


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            fuzz(seed)
        except Exception as error:
            print(f"seed {seed}: {type(error).__name__}: {error}")
