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
import hashlib
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, ClassVar, NoReturn, SupportsIndex, TypeAlias

import numpy as np

from pytile.core.known import Known, Truth
from pytile.core.origin import refuse

INT32_MAX = 2**31 - 1
WIDE_MAX = 2**62  # of an index that needs 64 bits; it leaves room to add two
_LONGEST_TEXT = 1000
_MOST_BITS = 1 << 16
_MOST_TERMS = 12  # that all threads share, in one sum
_MOST_PRODUCTS = 64  # that one multiplication is multiplied out into
Index: TypeAlias = "int | Expr"
Terms: TypeAlias = "tuple[tuple[Expr, int], ...]"

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def _memoised(function: Callable[..., Any]) -> Callable[..., Any]:
    # Types are part of the key, or an int that hashes like an expression would be compared with it by `==`.
    return functools.lru_cache(maxsize=1 << 14, typed=True)(function)


def _operator(name: str, build: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The method `name`. Only its result is marked as a comparison or as known; `build` works on bare indices."""
    is_comparison, is_bitwise = name in ("lt", "le", "gt", "ge", "eq", "ne"), name in ("and", "or", "xor")

    def method(self: Expr, other: object) -> object:
        if not isinstance(other, (Expr, int, Truth, Integral, np.bool_)):
            return _on_tile(self, name, other)
        result = build(_bare(self), other if type(other) is int else _bare(other))
        if is_comparison or (is_bitwise and is_comparison_value(self) and is_comparison_value(other)):
            return as_comparison(result)
        return result if isinstance(result, Expr) else Known(result)

    return method


def _on_tile(x: Expr, name: str, other: object) -> object:
    """The operator on `x` as a scalar tile, since the result is a float."""
    if not isinstance(other, Expr | Real | np.bool_):
        return NotImplemented
    tile = Expr.as_float_tile(x)
    if tile is None:
        refuse(f"the index {x} meets the float {other}, or `/`, outside a kernel; use `//` or lang.ceil_div.")
    return getattr(tile, f"__{name}__")(other)


def _not_offered(advice: str) -> Callable[..., NoReturn]:
    return lambda self, *_: refuse(f"`{self}` is an index, which has no {advice}.")


class Expr:
    """A traced integer."""

    __slots__ = ("__weakref__", "hi", "lo", "multiple", "order", "size", "variables")
    __array_ufunc__ = None
    __hash__ = object.__hash__

    lo: int
    hi: int
    multiple: int
    size: int  # its nodes, if it were written out with nothing shared
    variables: frozenset[Var]
    # Terms sort by their newest variable, so a sum starts with what is constant in the outermost loop.
    order: tuple[float, str]
    # Tiles belong to a later layer, which sets this. It gives None where no kernel is being traced.
    as_float_tile: ClassVar[Callable[[Expr], object]] = staticmethod(lambda x: None)

    __add__ = __radd__ = _operator("add", lambda a, b: _add(a, b))
    __mul__ = __rmul__ = _operator("mul", lambda a, b: _multiply(a, b))
    __sub__ = _operator("sub", lambda a, b: _add(a, -b))
    __rsub__ = _operator("rsub", lambda a, b: _add(-a, b))
    __floordiv__ = _operator("floordiv", lambda a, b: _divide(a, b))
    __rfloordiv__ = _operator("rfloordiv", lambda a, b: _divide(b, a))
    __mod__ = _operator("mod", lambda a, b: _modulo(a, b))
    __rmod__ = _operator("rmod", lambda a, b: _modulo(b, a))
    __xor__ = __rxor__ = _operator("xor", lambda a, b: _xor(a, b))
    __and__ = __rand__ = _operator("and", lambda a, b: _and(a, b))
    __or__ = __ror__ = _operator("or", lambda a, b: _or(a, b))
    __lt__ = _operator("lt", lambda a, b: _negative(a - b))
    __le__ = _operator("le", lambda a, b: _negative(a - b - 1))
    __gt__ = _operator("gt", lambda a, b: _negative(b - a))
    __ge__ = _operator("ge", lambda a, b: _negative(b - a - 1))
    __eq__ = _operator("eq", lambda a, b: _zero(a - b))
    __ne__ = _operator("ne", lambda a, b: 1 - _zero(a - b))
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _not_offered("shifts; write `* 2**n` or `// 2**n`")

    def __truediv__(self, other: Index | float) -> object:
        return _on_tile(self, "truediv", other)

    def __rtruediv__(self, other: Index | float) -> object:
        return _on_tile(self, "rtruediv", other)

    def __pow__(self, exponent: Index | float) -> object:
        if isinstance(exponent, Expr):
            return exponent.__rpow__(self)
        if isinstance(exponent, Integral) and int(exponent) >= 0:
            return math.prod([self] * int(exponent), start=Known(1))
        return _on_tile(self, "pow", exponent)

    def __rpow__(self, base: Index | float) -> object:
        if isinstance(base, Expr | Integral):
            refuse(f"the exponent `{self}` is known only when the kernel runs; give the power a float as its base.")
        return _on_tile(self, "rpow", base)

    def __divmod__(self, other: Index) -> tuple[Index, Index]:
        return self // other, self % other

    def __rdivmod__(self, other: Index) -> tuple[Index, Index]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __pos__(self) -> Index:
        return _bare(self)

    def __abs__(self) -> Index:
        return maximum(self, -self)

    def __invert__(self) -> Comparison | Truth:
        refuse(f"`~` negates a comparison, and {self} is not one; write `value == 0`, or `-1 - value` for its bits.")

    def __copy__(self) -> Expr:
        return self

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def __bool__(self) -> NoReturn:
        refuse(
            f"`{self}` is known only when the kernel runs, so Python cannot branch on it; write "
            "`with lang.when(condition):`, `lang.where(condition, a, b)`, or `&` and `|` for `and` and `or`."
        )

    def __index__(self) -> NoReturn:
        refuse(
            f"`{self}` is known only when the kernel runs, so Python cannot count or index with it; "
            "loop with `for i in lang.range(n):`, or compute with the functions of pytile.lang, such as lang.sqrt."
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
        self.variables, self.size = frozenset((self,)), 1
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
        text = f"({' + '.join([*parts, str(constant)] if constant else parts)})"
        self.order, self.size = (terms[-1][0].order[0], _abridged(text)), 1 + sum(term.size for term, _ in terms)


class Comparison(Sum):
    """`number`, which is 0 or 1, as a truth value: `~` negates it, and it meets a tile as a bool."""

    __slots__ = ("number",)

    def __init__(self, number: Expr) -> None:
        self.number, (self.terms, self.constant) = number, terms_of(number)
        self.lo, self.hi, self.multiple = number.lo, number.hi, number.multiple
        self.variables, self.order, self.size = number.variables, number.order, number.size

    def __invert__(self) -> Comparison | Truth:
        number = self.number
        is_sign = isinstance(number, Call) and number.name == "negative"
        return as_comparison(_negative(-1 - number.args[0]) if is_sign else 1 - number)  # type: ignore[attr-defined]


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
        self.order = (max(arg.order[0] for arg in traced), _abridged(text))
        self.size = 1 + sum(arg.size for arg in traced)


def _abridged(text: str) -> str:
    """Shared parts are written out each time, so the whole text could double with each step of a chain."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}...{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def _bare(x: Expr | SupportsIndex | np.bool_) -> Index:
    return x.number if type(x) is Comparison else x if isinstance(x, Expr) else int(x)


def is_comparison_value(x: object) -> bool:
    return isinstance(x, (Comparison, Truth, bool, np.bool_))


def refuse_inverted_bool(condition: object) -> None:
    """Python's `~True` is -2, which is true. Its `~False` is true too, as was meant."""
    parts = condition.args if isinstance(condition, Call) and condition.name in ("|", "^") else [condition]
    if any(type(part) is int and part == -2 for part in parts) and all(
        is_condition(x) for x in parts if isinstance(x, Expr)
    ):
        refuse("this condition has a -2, which is what Python makes of `~True`; negate a Python bool with `not`.")


def as_comparison(x: Index) -> Comparison | Truth:
    """An index that is 0 or 1, as a truth value."""
    if not isinstance(x, Expr):
        return Truth(x)
    x = x.number if isinstance(x, Comparison) else x
    key = ("comparison", id(x))
    found = _interned.get(key)
    return _interned.setdefault(key, Comparison(x)) if found is None else found  # type: ignore[return-value]


def marked(x: Index, is_comparison: bool = False) -> Any:
    """`x` as a kernel's author gets it, which behaves alike whether or not its value has been decided."""
    if is_comparison:
        return as_comparison(x)
    return x if isinstance(x, Expr) else Known(int(x))


def bounds(x: Index) -> tuple[int, int]:
    return (x.lo, x.hi) if isinstance(x, Expr) else (int(x), int(x))


def multiple_of(x: Index) -> int:
    """A number that divides every value of `x`; 0 for the constant 0, which everything divides."""
    return x.multiple if isinstance(x, Expr) else abs(int(x))


def variables(x: Index) -> frozenset[Var]:
    return x.variables if isinstance(x, Expr) else frozenset()


def fits_int32(x: Index) -> bool:
    lo, hi = bounds(x)
    return lo >= -INT32_MAX - 1 and hi <= INT32_MAX


def saturated(x: Index) -> Index:
    """The nearest value that int32 holds."""
    return minimum(maximum(x, -INT32_MAX - 1), INT32_MAX)


def is_condition(x: Index) -> bool:
    lo, hi = bounds(x)
    return lo >= 0 and hi <= 1


def same(a: Index, b: Index) -> bool:
    """Whether two indices are known to be equal."""
    return a is b if isinstance(a, Expr) or isinstance(b, Expr) else bool(a == b)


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
    if name in ("select", "min", "max", "//"):  # whose operands may not pass 64 bits, so a chain's range stays small
        lo, hi = (min(max(end, 1 - 2**63), 2**63 - 1) for end in (lo, hi))
    lo, hi = _inwards(lo, hi, multiple or 1)
    if lo == hi:
        return lo
    args = tuple(map(_bare, args))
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


@_memoised
def _add(a: Index, b: Index) -> Any:
    if same(b, 0):
        return a
    (left, c), (right, d) = terms_of(a), terms_of(b)
    total = linear(left + right, c + d)
    return _shortened(total) if isinstance(total, Sum) and len(total.terms) > _MOST_TERMS else total


def _shortened(total: Sum) -> Index:
    """In a chain of additions, each sum would repeat the terms of the last. So they become one term, to be shared."""
    common = [pair for pair in total.terms if 0 <= pair[0].order[0] < math.inf]
    if len(common) <= _MOST_TERMS:
        return total
    rest = [*total.terms, *((term, -k) for term, k in common)]
    terms, constant = terms_of(grouped(linear(common)))
    return linear([*rest, *terms], total.constant + constant)


def grouped(x: Index) -> Index:
    """A sum as one term."""
    return _call("group", (x,), x.lo, x.hi, x.multiple) if isinstance(x, Sum) else x


@_memoised
def _multiply(a: Index, b: Index) -> Any:
    """Products are multiplied out, so that each term can move to its own loop."""
    if same(b, 1):
        return a
    (left, c), (right, d) = terms_of(a), terms_of(b)
    if len(left) * len(right) > _MOST_PRODUCTS:
        return _product(a, b)
    constant = c * d
    terms = [(term, k * d) for term, k in left] + [(term, k * c) for term, k in right]
    for (x, j), (y, k) in itertools.product(left, right):
        product = _product(x, y)
        if isinstance(product, Expr):
            terms.append((product, j * k))
        else:
            constant += product * j * k
    return linear(terms, constant)


def _product(x: Index, y: Index) -> Index:
    corners = [p * q for p in bounds(x) for q in bounds(y)]
    if max(map(abs, corners)).bit_length() > _MOST_BITS:
        refuse("this product of indices grows without bound; take a remainder in each step, or compute it in a tile.")
    return _call("*", _sorted(x, y), min(corners), max(corners), multiple_of(x) * multiple_of(y))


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
    if (inner := _constant_call(x, "//")) and inner[1] * d <= WIDE_MAX:  # y // c // d = y // (c d)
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
        return a % (b + 1) if b else 0
    return a if a is b else _call("&", _sorted(a, b), *_bit_bounds(a, b))


def _or(a: Any, b: Any) -> Any:
    if same(b, 0) or a is b:
        return a
    return 1 if same(b, 1) and is_condition(a) else _call("|", _sorted(a, b), *_bit_bounds(a, b))


@_memoised
def _negative(x: Index) -> Any:
    lo, hi = bounds(x)
    if hi < 0 or lo >= 0:
        return int(hi < 0)
    # g a + r < 0 exactly when g a < 0, if 0 <= r < g
    coarse = _coarse_part(x, 0)
    return _call("negative", (x,), 0, 1) if coarse is x else _negative(coarse)


def _zero(x: Index) -> Any:
    lo, hi = bounds(x)
    return int(lo == hi == 0) if lo > 0 or hi < 0 or lo == hi else _call("zero", (x,), 0, 1)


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
    """`a / b` rounded up."""
    # The first form keeps a numerator that is not negative, which is quicker to divide.
    is_positive = isinstance(a, (Expr, int)) and isinstance(b, (Expr, int)) and bounds(b)[0] >= 0
    return (a + b - 1) // b if is_positive else -(-a // b)


def all_of(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, conditions, Truth(1))


def as_index(value: Any, what: str) -> Any:
    if isinstance(value, (Expr, int, Truth, Integral, np.bool_)):
        return _bare(value)
    refuse(f"{what} must be an int or a traced index, not {type(value).__name__} ({value!r}).")
