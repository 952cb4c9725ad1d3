"""The nodes of index expressions, and the rules by which their operators simplify.

Expressions are interned, so `is` compares their structure. With `lane` in [0, 64) and `r` in [0, 8):

    (8 * lane + r) // 32  ->  lane // 4
    (8 * lane + r) % 32   ->  8 * (lane % 4) + r
    8 * lane + r < k      ->  8 * lane < k          when k is a multiple of 8

An operator calls a rule, and a rule builds nodes with operators, so the two share this file. Other packages import
from index.py.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from numbers import Integral, Real
from typing import ClassVar, NoReturn, Protocol, SupportsInt, TypeAlias, TypeVar, cast, overload

import numpy as np

from pytile.core.known import SHIFT_LIMIT, Known, Truth
from pytile.core.origin import refuse

INT32_MAX = 2**31 - 1
WIDE_MAX = 2**62  # of an index that needs 64 bits; it leaves room to add two
_INT64_MAX = 2**63 - 1
_LONGEST_TEXT = 1000
_MOST_BITS = 1 << 16
_MOST_TERMS = 12  # that all threads share, in one sum
_MOST_PRODUCTS = 64  # that one multiplication is multiplied out into

_Rule = TypeVar("_Rule", bound=Callable[..., object])
_ORDER = operator.attrgetter("order")
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_comparisons: weakref.WeakValueDictionary[int, Comparison] = weakref.WeakValueDictionary()  # by their number's id

# ---- Nodes ----


class _BoundOperator(Protocol):
    """With a float the result is a scalar tile. Tiles belong to a later layer, so here its type is `float`."""

    @overload
    def __call__(self, other: Index, /) -> Index: ...
    @overload
    def __call__(self, other: float, /) -> float: ...


class _Operator(Protocol):
    def __get__(self, instance: Expr, owner: type, /) -> _BoundOperator: ...


def _operator(name: str, rule: Callable[[Index, Index], Index]) -> _Operator:
    """The method `name`. Only its result is marked as a comparison or as known; `rule` works on bare indices."""
    is_comparison = name in ("lt", "le", "gt", "ge", "eq", "ne")
    is_bitwise = name in ("and", "or", "xor")

    def method(self: Expr, other: object) -> Index | float:
        if not isinstance(other, (Expr, int, Truth, Integral, np.bool_)):
            return _on_tile(self, name, other)
        result = rule(bare(self), other if type(other) is int else bare(other))
        if is_comparison or (is_bitwise and is_comparison_value(self) and is_comparison_value(other)):
            return as_comparison(result)
        return result if isinstance(result, Expr) else Known(result)

    return cast(_Operator, method)


def _on_tile(x: Expr, name: str, other: object) -> float:
    """The operator on `x` as a scalar tile, since the result is a float."""
    if not isinstance(other, Expr | Real | np.bool_):
        return NotImplemented
    tile = Expr.as_float_tile(x)
    if tile is None:
        refuse(f"the index {x} meets the float {other}, or `/`, outside a kernel; use `//` or lang.ceil_div.")
    return getattr(tile, f"__{name}__")(other)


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
    __lt__ = _operator("lt", lambda a, b: _less(a, b, 0))
    __le__ = _operator("le", lambda a, b: _less(a, b, 1))
    __gt__ = _operator("gt", lambda a, b: _less(b, a, 0))
    __ge__ = _operator("ge", lambda a, b: _less(b, a, 1))
    __eq__ = _operator("eq", lambda a, b: _zero(a - b))  # type: ignore[assignment]
    __ne__ = _operator("ne", lambda a, b: 1 - _zero(a - b))  # type: ignore[assignment]
    __lshift__ = _operator("lshift", lambda a, b: _shift_left(a, b))
    __rlshift__ = _operator("rlshift", lambda a, b: _shift_left(b, a))
    __rshift__ = _operator("rshift", lambda a, b: _shift_right(a, b))
    __rrshift__ = _operator("rrshift", lambda a, b: _shift_right(b, a))

    def __truediv__(self, other: Index | float) -> float:
        return _on_tile(self, "truediv", other)

    def __rtruediv__(self, other: Index | float) -> float:
        return _on_tile(self, "rtruediv", other)

    @overload
    def __pow__(self, exponent: int) -> Index: ...
    @overload
    def __pow__(self, exponent: Expr | float) -> Index | float: ...
    def __pow__(self, exponent: Index | float) -> Index | float:
        if isinstance(exponent, Expr):
            return exponent.__rpow__(self)
        if isinstance(exponent, Integral) and int(exponent) >= 0:
            return math.prod([self] * int(exponent), start=Known(1))
        return _on_tile(self, "pow", exponent)

    def __rpow__(self, base: Index | float) -> float:
        if isinstance(base, Expr | Integral):
            refuse(f"the exponent `{self}` is known only when the kernel runs; give the power a float as its base.")
        return _on_tile(self, "rpow", base)

    def __divmod__(self, other: Index) -> tuple[Index, Index]:
        return self // other, self % other

    def __rdivmod__(self, other: Index) -> tuple[Index, Index]:
        return other // self, other % self

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    def __pos__(self) -> Index:
        return bare(self)

    def __abs__(self) -> Index:
        return extreme("max", bare(self), -self)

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


Index: TypeAlias = int | Expr
Terms: TypeAlias = tuple[tuple[Expr, int], ...]  # each with its coefficient


class Var(Expr):
    """A named integer. Two variables are the same only if they are one object."""

    __slots__ = ("name",)

    def __init__(
        self, name: str, lo: int = -INT32_MAX - 1, hi: int = INT32_MAX, multiple: int = 1, age: float | None = None
    ) -> None:
        self.name = name
        self.multiple = int(multiple) or 1
        self.lo, self.hi = _inwards(int(lo), int(hi), self.multiple)
        self.variables = frozenset((self,))
        self.size = 1
        self.order = (next(_serials) if age is None else age, name)


class Sum(Expr):
    """`constant + coefficient * term + ...`, where no term is itself a sum."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Terms, constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.lo, self.hi = _span(terms, constant)
        newest, _ = terms[-1]
        multiple, variables, size, parts = constant, newest.variables, 1, []
        for term, k in terms:  # one loop, and no new set where an old one serves: tracing makes very many sums
            multiple = math.gcd(multiple, term.multiple * k)
            if not term.variables <= variables:
                variables |= term.variables
            size += term.size
            parts.append(term.order[1] if k == 1 else f"{k} * {term.order[1]}")
        if constant:
            parts.append(str(constant))
        self.multiple, self.variables, self.size = multiple, variables, size
        self.order = (newest.order[0], _abridged(f"({' + '.join(parts)})"))


class Comparison(Sum):
    """`number`, which is 0 or 1, as a truth value: `~` negates it, and it meets a tile as a bool."""

    __slots__ = ("number",)

    def __init__(self, number: Expr) -> None:
        self.number = number
        self.terms, self.constant = terms_of(number)
        self.lo, self.hi, self.multiple = number.lo, number.hi, number.multiple
        self.variables, self.order, self.size = number.variables, number.order, number.size

    def __invert__(self) -> Comparison | Truth:
        number = self.number
        if isinstance(number, Call) and number.name == "negative":
            return as_comparison(_negative(-1 - number.args[0]))
        return as_comparison(1 - number)


class Call(Expr):
    """Any other operation; `FUNCTIONS` in evaluation.py gives their meanings."""

    __slots__ = ("args", "name")

    def __init__(self, name: str, args: tuple[Index, ...], lo: int, hi: int, multiple: int) -> None:
        self.name, self.args, self.lo, self.hi, self.multiple = name, args, lo, hi, multiple
        traced = [arg for arg in args if isinstance(arg, Expr)]
        self.variables = functools.reduce(operator.or_, [arg.variables for arg in traced])
        self.order = (max([arg.order[0] for arg in traced]), _abridged(_call_text(name, args)))
        self.size = 1 + sum([arg.size for arg in traced])


def _call_text(name: str, args: tuple[Index, ...]) -> str:
    shown = [repr(arg) for arg in args]
    if name == "negative":
        return f"({shown[0]} < 0)"
    if name == "zero":
        return f"({shown[0]} == 0)"
    if name.isalpha():
        return f"{name}({', '.join(shown)})"
    return "(" + f" {name} ".join(shown) + ")"


def _abridged(text: str) -> str:
    """Shared parts are written out each time, so the whole text could double with each step of a chain."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}...{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def bare(x: Expr | SupportsInt) -> Index:
    """The index without its mark as a comparison or as known."""
    if type(x) is Comparison:
        return x.number
    return x if isinstance(x, Expr) else int(x)


def is_comparison_value(x: object) -> bool:
    return isinstance(x, (Comparison, Truth, bool, np.bool_))


def as_comparison(x: Index) -> Comparison | Truth:
    """An index that is 0 or 1, as a truth value."""
    if not isinstance(x, Expr):
        return Truth(x)
    number = x.number if isinstance(x, Comparison) else x
    found = _comparisons.get(id(number))
    return _comparisons.setdefault(id(number), Comparison(number)) if found is None else found


def bounds(x: Index) -> tuple[int, int]:
    return (x.lo, x.hi) if isinstance(x, Expr) else (int(x), int(x))


def multiple_of(x: Index) -> int:
    """A number that divides every value of `x`; 0 for the constant 0, which everything divides."""
    return x.multiple if isinstance(x, Expr) else abs(int(x))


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


def linear(terms: Iterable[tuple[Expr, int]], constant: int = 0) -> Index:
    """The sum of these terms, with like ones merged."""
    merged: dict[Expr, int] = {}
    for term, k in terms:
        merged[term] = merged.get(term, 0) + k
    return _sum(tuple([(term, k) for term in sorted(merged, key=_ORDER) if (k := merged[term])]), constant)


def _sum(kept: Terms, constant: int) -> Index:
    """Of terms that are distinct and in order, and none of which is 0."""
    if not kept:
        return constant
    if not constant and len(kept) == 1 and kept[0][1] == 1:
        return kept[0][0]
    key = (constant, *[(id(term), k) for term, k in kept])
    found = _interned.get(key)
    return _interned.setdefault(key, Sum(kept, constant)) if found is None else found


def make_call(name: str, args: tuple[Index, ...], lo: int, hi: int, multiple: int = 1) -> Index:
    """The node of an operation whose range is known, or its value if the range has only one."""
    if name in (
        "select",
        "min",
        "max",
        "//",
        ">>",
    ):  # whose operands may not pass 64 bits, so a chain's range stays small
        lo, hi = (min(max(end, -_INT64_MAX), _INT64_MAX) for end in (lo, hi))
    lo, hi = _inwards(lo, hi, multiple or 1)
    if lo == hi:
        return lo
    args = tuple(map(bare, args))
    key = (name, *((id(arg),) if isinstance(arg, Expr) else arg for arg in args))
    found = _interned.get(key)
    return _interned.setdefault(key, Call(name, args, lo, hi, multiple)) if found is None else found


def _inwards(lo: int, hi: int, multiple: int) -> tuple[int, int]:
    """The first and the last multiple in the range."""
    return lo + -lo % multiple, hi - hi % multiple


def _span(terms: Iterable[tuple[Expr, int]], constant: int) -> tuple[int, int]:
    lo = hi = constant
    for term, k in terms:
        lo += k * (term.lo if k > 0 else term.hi)
        hi += k * (term.hi if k > 0 else term.lo)
    return lo, hi


def _sorted(*args: Index) -> tuple[Index, ...]:
    return tuple(sorted(args, key=lambda x: x.order if isinstance(x, Expr) else (math.inf, "~")))


# ---- Rules ----


def _memoised(rule: _Rule) -> _Rule:
    # Types are part of the key, or an int that hashes like an expression would be compared with it by `==`.
    return cast(_Rule, functools.lru_cache(maxsize=1 << 14, typed=True)(rule))


@_memoised
def _add(a: Index, b: Index) -> Index:
    if same(b, 0):
        return a
    (left, c), (right, d) = terms_of(a), terms_of(b)
    total = linear(left + right, c + d) if left and right else _sum(left or right, c + d)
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
    return make_call("group", (x,), x.lo, x.hi, x.multiple) if isinstance(x, Sum) else x


@_memoised
def _multiply(a: Index, b: Index) -> Index:
    """Products are multiplied out, so that each term can move to its own loop."""
    if same(b, 1):
        return a
    (left, c), (right, d) = terms_of(a), terms_of(b)
    if d and not right:
        return _sum(tuple([(term, k * d) for term, k in left]), c * d)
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
    return make_call("*", _sorted(x, y), min(corners), max(corners), multiple_of(x) * multiple_of(y))


def _coarse_part(x: Index, limit: int) -> Index:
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


def _common_factor(x: Index, divisor: int) -> tuple[Index, int]:
    terms, constant = terms_of(x)
    factor = math.gcd(divisor, constant, *(k for _, k in terms))
    return linear(((term, k // factor) for term, k in terms), constant // factor), factor


def _constant_call(x: Index, name: str) -> tuple[Index, int] | None:
    """The operands of `x`, if it is `y name constant`."""
    if isinstance(x, Call) and x.name == name and isinstance(x.args[1], int):
        return x.args[0], x.args[1]
    return None


@_memoised
def _divide(x: Index, d: Index) -> Index:
    lo, hi = bounds(x)
    if isinstance(d, Expr):
        if lo >= 0 and hi < d.lo:
            return 0
        # (g a + r) // (g e) = g a // (g e), when 0 <= r < g and e > 0
        if d.lo >= 0 and not same(coarse := _coarse_part(x, d.multiple), x):
            return coarse // d
        largest = max(-lo, hi)
        return make_call("//", (x, d), 0 if min(lo, d.lo) >= 0 else -largest, largest)
    if d == 0:
        refuse(f"{x} is divided by zero.")
    if d < 0:
        return -x // -d
    if d == 1:
        return x
    if lo // d == hi // d:
        return lo // d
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
    return make_call("//", (x, d), lo // d, hi // d, multiple_of(x) // d if multiple_of(x) % d == 0 else 1)


@_memoised
def _modulo(x: Index, d: Index) -> Index:
    lo, hi = bounds(x)
    if isinstance(d, Expr):
        if d.lo < 0:
            return x - x // d * d
        if lo >= 0 and hi < d.lo:
            return x
        # (g a + r) % (g e) = g a % (g e) + r, when 0 <= r < g and e > 0
        if not same(coarse := _coarse_part(x, d.multiple), x):
            return coarse % d + (x - coarse)
        return make_call(
            "%", (x, d), 0, min(hi, d.hi - 1) if lo >= 0 else d.hi - 1, math.gcd(multiple_of(x), d.multiple)
        )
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
    grain = math.gcd(multiple_of(x), d)
    return make_call("%", (x, d), 0, d - grain, grain)


def _bit_bounds(a: Index, b: Index) -> tuple[int, int]:
    values = (*bounds(a), *bounds(b))
    size = 1 << max(value.bit_length() for value in values)
    return (0 if min(values) >= 0 else -size), size - 1


@_memoised
def _xor(a: Index, b: Index) -> Index:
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
        grain = multiple_of(y) & -multiple_of(y)  # its lowest bit
        if grain > 1:
            return (x // grain ^ y // grain) * grain + x % grain
    return make_call("^", _sorted(a, b), *_bit_bounds(a, b))


def _and(a: Index, b: Index) -> Index:
    if isinstance(b, int) and b >= 0 and b & (b + 1) == 0:  # a mask of low bits
        return a % (b + 1) if b else 0
    return a if a is b else make_call("&", _sorted(a, b), *_bit_bounds(a, b))


def _or(a: Index, b: Index) -> Index:
    if same(b, 0) or a is b:
        return a
    return 1 if same(b, 1) and is_condition(a) else make_call("|", _sorted(a, b), *_bit_bounds(a, b))


def _clipped(count: Index, most: int) -> Index:
    if not isinstance(count, Expr):
        return min(max(count, 0), most)
    at_least_zero = extreme("max", count, 0)
    return extreme("min", at_least_zero, most)


def _shift_left(x: Index, count: Index) -> Index:
    """`x * 2**count`, or 0 for a count outside the limit. As a product it keeps its range and divisibility."""
    if not isinstance(count, Expr):
        return x * (1 << count) if 0 <= count < SHIFT_LIMIT else 0
    is_within = bare(_negative(-1 - count) & _negative(count - SHIFT_LIMIT))
    within = _clipped(count, SHIFT_LIMIT - 1)
    if not isinstance(within, Expr) or same(is_within, 0):
        return x * is_within * (1 << bounds(within)[0])
    lo = bounds(is_within)[0] << within.lo
    return x * make_call("<<", (is_within, within), lo, 1 << within.hi, 1 << within.lo)


def _shift_right(x: Index, count: Index) -> Index:
    """`x // 2**count`. A count outside the limit leaves only the sign: 0 or -1."""
    if not isinstance(count, Expr):
        return x // (1 << count) if 0 <= count < SHIFT_LIMIT - 1 else -_negative(x)
    lo, hi = bounds(x)
    if not isinstance(x, Expr) and not -_INT64_MAX <= x <= _INT64_MAX:
        refuse(f"the constant {x} does not fit in an index's 64 bits; shift a tile of uint64.")
    most = min(max(lo.bit_length(), hi.bit_length()), SHIFT_LIMIT - 1)  # any more changes nothing
    within = _clipped(_clipped(count, most) + most * _negative(count), most)
    if not isinstance(within, Expr):
        return _shift_right(x, within)
    corners = [end >> by for end in (lo, hi) for by in bounds(within)]
    multiple = multiple_of(x) >> within.hi if multiple_of(x) % (1 << within.hi) == 0 else 1
    return make_call(">>", (x, within), min(corners), max(corners), multiple)


@_memoised
def _negative(x: Index) -> Index:
    """`x < 0`, as 1 or 0."""
    lo, hi = bounds(x)
    if hi < 0:
        return 1
    if lo >= 0:
        return 0
    # g a + r < 0 exactly when g a < 0, if 0 <= r < g
    coarse = _coarse_part(x, 0)
    return make_call("negative", (x,), 0, 1) if coarse is x else _negative(coarse)


@_memoised
def _less(a: Index, b: Index, margin: int) -> Index:
    """`a < b + margin`, as 1 or 0. Masks are made of these, so a short difference is built in one step."""
    (left, c), (right, d) = terms_of(a), terms_of(b)
    if len(left) + len(right) > _MOST_TERMS:
        return _negative(a - b - margin)
    return _negative(linear([*left, *[(term, -k) for term, k in right]], c - d - margin))


def _zero(x: Index) -> Index:
    """`x == 0`, as 1 or 0."""
    lo, hi = bounds(x)
    if lo > 0 or hi < 0:
        return 0
    return 1 if lo == hi else make_call("zero", (x,), 0, 1)


def extreme(name: str, a: Index, b: Index) -> Index:
    """The "min" or the "max" of two bare indices."""
    pick = min if name == "min" else max
    lo, hi = bounds(a - b)
    if hi <= 0:
        return a if name == "min" else b
    if lo >= 0:
        return b if name == "min" else a
    (a_lo, a_hi), (b_lo, b_hi) = bounds(a), bounds(b)
    return make_call(name, _sorted(a, b), pick(a_lo, b_lo), pick(a_hi, b_hi), math.gcd(multiple_of(a), multiple_of(b)))
