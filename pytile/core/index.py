"""Integers that are known only when a kernel runs, with their range and a number that divides them.

An `Index` is a plain int or an `Expr`. Expressions are interned, so `is` compares their structure, and the
operators simplify as they build. With `lane` in [0, 64) and `r` in [0, 8):

    (8 * lane + r) // 32  ->  lane // 4
    (8 * lane + r) % 32   ->  8 * (lane % 4) + r
    8 * lane + r < k      ->  8 * lane < k          when k is a multiple of 8

Division rounds down, as in Python. A comparison is 0 or 1.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

import numpy as np

from pytile.core.origin import refuse

INT32_MAX = 2**31 - 1
Index: TypeAlias = "int | Expr"
Terms: TypeAlias = "tuple[tuple[Expr, int], ...]"

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def _memoised(function: Callable[..., Any]) -> Callable[..., Any]:
    # Types are part of the key, or an int that hashes like an expression would be compared with it by `==`.
    return functools.lru_cache(maxsize=1 << 14, typed=True)(function)


class Truth(int):
    """A comparison that was decided while tracing. Unlike a bool's, its `~` is the logical one."""

    def __invert__(self) -> Truth:
        return Truth(not self)

    def __and__(self, other: Any) -> Any:
        # As a bool, so that a boolean array stays a mask and does not turn into indices.
        return Truth(int(self) & int(other)) if isinstance(other, Truth | bool | np.bool_) else bool(self) & other

    def __or__(self, other: Any) -> Any:
        return Truth(int(self) | int(other)) if isinstance(other, Truth | bool | np.bool_) else bool(self) | other

    __rand__, __ror__ = __and__, __or__


def _binary(build: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Expr, other: Any) -> Any:
        if isinstance(other, Expr):
            return build(self, other)
        if isinstance(other, float | np.floating):
            refuse(
                f"the index {self} meets the float {other}; convert it first, with lang.cast_tile(index, 'float32')."
            )
        return build(self, int(other)) if isinstance(other, (int, Integral, np.bool_)) else NotImplemented

    return method


class Expr:
    """A traced integer."""

    __slots__ = ("__weakref__", "hi", "lo", "multiple", "order", "variables")
    __array_ufunc__ = None
    __hash__ = object.__hash__

    lo: int
    hi: int
    multiple: int
    variables: frozenset[Var]
    # Terms sort by their newest variable, so a sum starts with what is constant in the outermost loop.
    order: tuple[float, str]

    __add__ = __radd__ = _binary(lambda a, b: _add(a, b))
    __mul__ = __rmul__ = _binary(lambda a, b: _multiply(a, b))
    __sub__ = _binary(lambda a, b: _add(a, -b))
    __rsub__ = _binary(lambda a, b: _add(-a, b))
    __floordiv__ = _binary(lambda a, b: _divide(a, b))
    __rfloordiv__ = _binary(lambda a, b: _divide(b, a))
    __mod__ = _binary(lambda a, b: _modulo(a, b))
    __rmod__ = _binary(lambda a, b: _modulo(b, a))
    __xor__ = __rxor__ = _binary(lambda a, b: _xor(a, b))
    __and__ = __rand__ = _binary(lambda a, b: _and(a, b))
    __or__ = __ror__ = _binary(lambda a, b: _or(a, b))
    __lt__ = _binary(lambda a, b: _negative(a - b))
    __le__ = _binary(lambda a, b: _negative(a - b - 1))
    __gt__ = _binary(lambda a, b: _negative(b - a))
    __ge__ = _binary(lambda a, b: _negative(b - a - 1))
    __eq__ = _binary(lambda a, b: _zero(a - b))
    __ne__ = _binary(lambda a, b: ~_zero(a - b))

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __invert__(self) -> Any:
        if not is_condition(self):
            refuse(f"`~` negates a comparison, and {self} is not one; write `value == 0`.")
        return _negative(-1 - self.args[0]) if isinstance(self, Call) and self.name == "negative" else 1 - self

    def __bool__(self) -> NoReturn:
        refuse(
            f"`{self}` is known only when the kernel runs, so Python cannot branch on it; write "
            "`with lang.when(condition):`, `lang.where(condition, a, b)`, or `&` and `|` for `and` and `or`."
        )

    def __index__(self) -> NoReturn:
        refuse(
            f"`{self}` is known only when the kernel runs, so Python cannot count or index with it; "
            "loop with `for i in lang.range(n):`."
        )

    def __repr__(self) -> str:
        return self.order[1]


class Var(Expr):
    """A named integer. Two variables are the same only if they are one object."""

    __slots__ = ("name",)

    def __init__(
        self, name: str, lo: int = -INT32_MAX - 1, hi: int = INT32_MAX, multiple: int = 1, age: float | None = None
    ) -> None:
        self.name, self.multiple = name, int(multiple) or 1
        self.lo, self.hi = _inwards(int(lo), int(hi), self.multiple)
        self.variables = frozenset((self,))
        self.order = (next(_serials) if age is None else age, name)


class Sum(Expr):
    """`constant + coefficient * term + ...`, where no term is itself a sum."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Terms, constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.lo, self.hi = _span(terms, constant)
        self.multiple = math.gcd(constant, *(term.multiple * k for term, k in terms))
        self.variables = frozenset().union(*(term.variables for term, _ in terms))
        parts = [term.order[1] if k == 1 else f"{k} * {term.order[1]}" for term, k in terms]
        self.order = (terms[-1][0].order[0], f"({' + '.join([*parts, str(constant)] if constant else parts)})")


class Call(Expr):
    """Any other operation; `FUNCTIONS` in evaluation.py gives their meanings."""

    __slots__ = ("args", "name")

    def __init__(self, name: str, args: tuple[Index, ...], lo: int, hi: int, multiple: int) -> None:
        self.name, self.args, self.lo, self.hi, self.multiple = name, args, lo, hi, multiple
        traced = [arg for arg in args if isinstance(arg, Expr)]
        self.variables = frozenset().union(*(arg.variables for arg in traced))
        shown = [repr(arg) for arg in args]
        text = {"negative": f"({shown[0]} < 0)", "zero": f"({shown[0]} == 0)"}.get(name)
        text = text or (f"{name}({', '.join(shown)})" if name.isalpha() else f"({f' {name} '.join(shown)})")
        self.order = (max(arg.order[0] for arg in traced), text)


def bounds(x: Index) -> tuple[int, int]:
    return (x.lo, x.hi) if isinstance(x, Expr) else (x, x)


def multiple_of(x: Index) -> int:
    """A number that divides every value of `x`; 0 for the constant 0, which everything divides."""
    return x.multiple if isinstance(x, Expr) else abs(x)


def variables(x: Index) -> frozenset[Var]:
    return x.variables if isinstance(x, Expr) else frozenset()


def is_condition(x: Index) -> bool:
    lo, hi = bounds(x)
    return lo >= 0 and hi <= 1


def same(a: Index, b: Index) -> bool:
    """Whether two indices are known to be equal."""
    return a is b if isinstance(a, Expr) or isinstance(b, Expr) else a == b


def terms_of(x: Index) -> tuple[Terms, int]:
    if isinstance(x, Sum):
        return x.terms, x.constant
    return (((x, 1),), 0) if isinstance(x, Expr) else ((), int(x))


def linear(terms: Iterable[tuple[Expr, int]], constant: int = 0) -> Any:
    merged: dict[Expr, int] = {}
    for term, k in terms:
        merged[term] = merged.get(term, 0) + k
    kept = tuple(sorted(((term, k) for term, k in merged.items() if k), key=lambda pair: pair[0].order))
    if not kept:
        return constant
    if not constant and len(kept) == 1 and kept[0][1] == 1:
        return kept[0][0]
    key = (constant, *((id(term), k) for term, k in kept))
    found = _interned.get(key)
    return _interned.setdefault(key, Sum(kept, constant)) if found is None else found


def _call(name: str, args: tuple[Index, ...], lo: int, hi: int, multiple: int = 1) -> Any:
    lo, hi = _inwards(lo, hi, multiple or 1)
    if lo == hi:
        return lo
    key = (name, *((id(arg),) if isinstance(arg, Expr) else arg for arg in args))
    found = _interned.get(key)
    return _interned.setdefault(key, Call(name, args, lo, hi, multiple)) if found is None else found


def _inwards(lo: int, hi: int, multiple: int) -> tuple[int, int]:
    return lo + -lo % multiple, hi - hi % multiple


def _span(terms: Iterable[tuple[Expr, int]], constant: int) -> tuple[int, int]:
    lo = hi = constant
    for term, k in terms:
        lo += k * (term.lo if k > 0 else term.hi)
        hi += k * (term.hi if k > 0 else term.lo)
    return lo, hi


def _sorted(*args: Index) -> tuple[Index, ...]:
    return tuple(sorted(args, key=lambda x: x.order if isinstance(x, Expr) else (math.inf, "~")))


def _add(a: Index, b: Index) -> Any:
    if same(b, 0):
        return a
    (left, c), (right, d) = terms_of(a), terms_of(b)
    return linear(left + right, c + d)


def _multiply(a: Index, b: Index) -> Any:
    """Products are multiplied out, so that each term can move to its own loop."""
    if same(b, 1):
        return a
    (left, c), (right, d) = terms_of(a), terms_of(b)
    constant = c * d
    terms = [(term, k * d) for term, k in left] + [(term, k * c) for term, k in right]
    for (x, j), (y, k) in itertools.product(left, right):
        corners = [p * q for p in bounds(x) for q in bounds(y)]
        product = _call("*", _sorted(x, y), min(corners), max(corners), x.multiple * y.multiple)
        if isinstance(product, Expr):
            terms.append((product, j * k))
        else:
            constant += product * j * k
    return linear(terms, constant)


def _coarse_part(x: Index, limit: int) -> Any:
    """`x` rounded down to a multiple of some divisor of `limit`, where that just drops terms; else `x`."""
    terms, constant = terms_of(x)
    grain = limit
    steps = sorted({abs(k) * term.multiple for term, k in terms}, reverse=True)
    for step in [limit, *steps] if limit else steps:
        grain = math.gcd(grain, step)
        lo, hi = _span(((term, k) for term, k in terms if term.multiple * k % grain), constant)
        if lo // grain == hi // grain:
            return linear(((term, k) for term, k in terms if term.multiple * k % grain == 0), lo // grain * grain)
    return x


def _common_factor(x: Index, divisor: int) -> tuple[Any, int]:
    terms, constant = terms_of(x)
    factor = math.gcd(divisor, constant, *(k for _, k in terms))
    return linear(((term, k // factor) for term, k in terms), constant // factor), factor


def _constant_call(x: Index, name: str) -> tuple[Any, int] | None:
    """The operands of `x`, if it is `y name constant`."""
    if isinstance(x, Call) and x.name == name and isinstance(x.args[1], int):
        return x.args[0], x.args[1]
    return None


@_memoised
def _divide(x: Any, d: Any) -> Any:
    lo, hi = bounds(x)
    if isinstance(d, Expr):
        if lo >= 0 and hi < d.lo:
            return 0
        # (g a + r) // (g e) = g a // (g e), when 0 <= r < g and e > 0
        if d.lo >= 0 and not same(coarse := _coarse_part(x, d.multiple), x):
            return coarse // d
        largest = max(-lo, hi)
        return _call("//", (x, d), 0 if min(lo, d.lo) >= 0 else -largest, largest)
    if d == 0:
        refuse(f"{x} is divided by zero.")
    if d < 0:
        return -x // -d
    if d == 1 or lo // d == hi // d:
        return x if d == 1 else lo // d
    # (d a + b) // d = a + b // d
    terms, constant = terms_of(x)
    whole = linear(((term, k // d) for term, k in terms if k % d == 0), constant // d)
    if not same(whole, 0):
        return whole + (x - whole * d) // d
    # (g a + r) // (g e) = a // e, when 0 <= r < g
    reduced, factor = _common_factor(_coarse_part(x, d), d)
    if reduced is not x:
        return reduced // (d // factor)
    if inner := _constant_call(x, "//"):  # y // c // d = y // (c d)
        return inner[0] // (inner[1] * d)
    if (inner := _constant_call(x, "%")) and inner[1] % d == 0:  # y % (c d) // d = y // d % c
        return inner[0] // d % (inner[1] // d)
    return _call("//", (x, d), lo // d, hi // d, x.multiple // d if x.multiple % d == 0 else 1)


@_memoised
def _modulo(x: Any, d: Any) -> Any:
    lo, hi = bounds(x)
    if isinstance(d, Expr):
        if d.lo < 0:
            return x - x // d * d
        if lo >= 0 and hi < d.lo:
            return x
        # (g a + r) % (g e) = g a % (g e) + r, when 0 <= r < g and e > 0
        if not same(coarse := _coarse_part(x, d.multiple), x):
            return coarse % d + (x - coarse)
        return _call("%", (x, d), 0, min(hi, d.hi - 1) if lo >= 0 else d.hi - 1, math.gcd(multiple_of(x), d.multiple))
    if d <= 0:
        return x - x // d * d
    if lo // d == hi // d:
        return x - lo // d * d
    # (d a + b) % d = b % d
    terms, constant = terms_of(x)
    rest = linear(((term, k) for term, k in terms if term.multiple * k % d), constant % d)
    if rest is not x:
        return rest % d
    # (g a + r) % (g e) = g (a % e) + r, when 0 <= r < g
    coarse = _coarse_part(x, d)
    reduced, factor = _common_factor(coarse, d)
    if reduced is not x:
        return reduced % (d // factor) * factor + (x - coarse)
    if (inner := _constant_call(x, "%")) and inner[1] % d == 0:  # y % (c d) % d = y % d
        return inner[0] % d
    grain = math.gcd(x.multiple, d)
    return _call("%", (x, d), 0, d - grain, grain)


def _bit_bounds(a: Index, b: Index) -> tuple[int, int]:
    values = (*bounds(a), *bounds(b))
    size = 1 << max(value.bit_length() for value in values)
    return (0 if min(values) >= 0 else -size), size - 1


@_memoised
def _xor(a: Any, b: Any) -> Any:
    if same(a, 0) or same(b, 0):
        return a + b
    for x, y in ((a, b), (b, a)):
        lo, hi = bounds(y)
        if lo < 0:
            continue
        # The bits of x above y's pass through.
        size = 1 << hi.bit_length()
        terms, constant = terms_of(x)
        low = linear(((term, k) for term, k in terms if term.multiple * k % size), constant % size)
        if not same(low, x) and bounds(low)[0] >= 0 and bounds(low)[1] < size:
            return x - low + (low ^ y)
        # So do those below.
        grain = multiple_of(y) & -multiple_of(y)
        if grain > 1:
            return (x // grain ^ y // grain) * grain + x % grain
    return _call("^", _sorted(a, b), *_bit_bounds(a, b))


def _and(a: Any, b: Any) -> Any:
    if isinstance(b, int) and b >= 0 and b & (b + 1) == 0:
        return a % (b + 1) if b else Truth(0)
    return a if a is b else _call("&", _sorted(a, b), *_bit_bounds(a, b))


def _or(a: Any, b: Any) -> Any:
    if same(b, 0) or a is b:
        return a
    return Truth(1) if same(b, 1) and is_condition(a) else _call("|", _sorted(a, b), *_bit_bounds(a, b))


@_memoised
def _negative(x: Index) -> Any:
    lo, hi = bounds(x)
    if hi < 0 or lo >= 0:
        return Truth(hi < 0)
    # g a + r < 0 exactly when g a < 0, if 0 <= r < g
    coarse = _coarse_part(x, 0)
    return _call("negative", (x,), 0, 1) if coarse is x else _negative(coarse)


def _zero(x: Index) -> Any:
    lo, hi = bounds(x)
    return Truth(lo == hi == 0) if lo > 0 or hi < 0 or lo == hi else _call("zero", (x,), 0, 1)


def _extreme(name: str, a: Any, b: Any) -> Any:
    pick = min if name == "min" else max
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        arrays = isinstance(a, np.ndarray) or isinstance(b, np.ndarray)
        return (np.minimum if pick is min else np.maximum)(a, b) if arrays else pick(a, b)
    a, b = as_index(a, f"an operand of {name}"), as_index(b, f"an operand of {name}")
    lo, hi = bounds(a - b)
    if hi <= 0 or lo >= 0:
        return a if (hi <= 0) == (pick is min) else b
    lo, hi = map(pick, zip(bounds(a), bounds(b)))
    return _call(name, _sorted(a, b), lo, hi, math.gcd(multiple_of(a), multiple_of(b)))


def minimum(a: Any, b: Any) -> Any:
    return _extreme("min", a, b)


def maximum(a: Any, b: Any) -> Any:
    return _extreme("max", a, b)


def select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, a, b)
    if not isinstance(condition, Expr):
        return a if condition else b
    # Plain ints, since True and 1 are one key: whichever came first would be printed for both.
    a, b = as_index(a, "a selected value"), as_index(b, "a selected value")
    if same(a, b):
        return a
    values = (*bounds(a), *bounds(b))
    return _call("select", (condition, a, b), min(values), max(values), math.gcd(multiple_of(a), multiple_of(b)))


def element(array: Any, slot: Any) -> Any:
    """One of the ints that a variable holds for each thread; evaluated, `array` is [thread, slot]."""
    if isinstance(array, np.ndarray):
        return array[:, np.ravel(slot)]
    return _call("element", (array, slot), array.lo, array.hi)


def ceil_div(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def all_of(conditions: Iterable[Any]) -> Any:
    # A Truth goes on the left, where NumPy cannot take it for an int.
    return functools.reduce(lambda a, b: b & a if isinstance(b, Truth) else a & b, conditions, Truth(1))


def as_index(value: Any, what: str) -> Any:
    if isinstance(value, Expr):
        return value
    if isinstance(value, (int, Integral, np.bool_)):
        return int(value)
    refuse(f"{what} must be an int or a traced index, not {type(value).__name__} ({value!r}).")
