"""Index expressions as C++: in `int` where their ranges allow, and elsewhere in `long long`, so that none wraps."""

import math

from pytile.codegen.names import Names
from pytile.core.evaluation import factors_of
from pytile.core.index import INT32_MAX, Call, Expr, Index, Var, bounds, fits_int32, linear, terms_of, variables
from pytile.ir.values import is_slot_variable

_SMALL = 2**20  # a term of an address that cannot push the other terms' sum past 32 bits


def index_type(variable: Var) -> str:
    return "int" if fits_int32(variable) else "long long"


def _magnitude(x: Index) -> int:
    return max(map(abs, bounds(x)))


def _is_shift(x: Call) -> bool:
    divisor = x.args[-1]
    return x.name in ("//", "%") and isinstance(divisor, int) and divisor & (divisor - 1) == 0


def _may_overflow(x: Index) -> bool:
    """Whether a product of the sum, or a part of the sum, may not fit in an int."""
    terms, constant = terms_of(x)
    products = [abs(k) * math.prod(map(_magnitude, factors_of(term))) for term, k in terms]
    ends = [bounds(term * k) for term, k in terms] + [bounds(constant)]
    highest, lowest = sum(max(hi, 0) for _, hi in ends), sum(min(lo, 0) for lo, _ in ends)
    return max(highest, -lowest, *products) > INT32_MAX


class Indices:
    def __init__(self, names: Names) -> None:
        self.names = names
        # pytile's own kernels limit their sizes so that 32 bits do, which their indices' ranges cannot show.
        self.trusts_32_bits = False
        self.wide_variables: set[Var] = set()  # that the kernel itself declares

    def _may_widen(self, x: Index) -> bool:
        return not self.trusts_32_bits or not self.wide_variables.isdisjoint(variables(x))

    def is_wide(self, x: Index) -> bool:
        """Whether the type of `index(x)` is long long."""
        return not fits_int32(x) and self._may_widen(x)

    def index(self, x: Index) -> str:
        """The exact value."""
        terms, constant = terms_of(x)
        if not constant and len(terms) == 1 and terms[0][1] == 1 and len(list(factors_of(terms[0][0]))) == 1:
            return self._term(terms[0][0])
        if not (self._may_widen(x) and _may_overflow(x)):
            return self.sum(x, wide=False)
        return f"int({self.sum(x, wide=True)})" if fits_int32(x) else self.sum(x, wide=True)

    def low_bits(self, x: Index) -> str:
        """As an int, for a tile's arithmetic, which wraps."""
        return f"int({self.index(x)})" if self.is_wide(x) else self.grouped(x)

    def offset(self, x: Index) -> str:
        """For an offset that fits in an int wherever it is used. So do its parts, unless large ones cancel."""
        terms, constant = terms_of(x)
        large = [(term, k) for term, k in terms if _magnitude(term * k) > _SMALL]
        may_cancel = len(large) > 1 and any(bounds(term * k)[0] < -_SMALL for term, k in large)
        has_wide_factor = any(self.is_wide(factor) for term, _ in terms for factor in factors_of(term))
        if not self._may_widen(x) or not (may_cancel or has_wide_factor or abs(constant) > INT32_MAX):
            return self.sum(x, wide=False)
        # The small terms stay outside, where the compiler can fold them into the instruction.
        together = linear(large, constant if abs(constant) > _SMALL else 0)
        return f"int({self.sum(together, wide=True)}) + {self.grouped(x - together)}"

    def sum(self, x: Index, wide: bool) -> str:
        """With `wide`, the sum and its products have 64 bits."""
        terms, constant = terms_of(x)
        parts = []
        for term, k in terms:
            factor = [_wide_literal(k)] if wide else [str(abs(k))] if abs(k) != 1 else []
            parts.append((k < 0, " * ".join(factor + [self.grouped(f) for f in factors_of(term)])))
        if constant or not parts:
            parts.append((constant < 0, _wide_literal(constant) if abs(constant) > INT32_MAX else str(abs(constant))))
        text = "".join(f" {'-' if negative else '+'} {part}" for negative, part in parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def grouped(self, x: Index) -> str:
        """The exact value, as an operand of any operator."""
        text = self.index(x)
        is_function = (
            isinstance(x, Call) and text.startswith("pt_") and x.name in ("min", "max", "//", "%") and not _is_shift(x)
        )
        return text if is_function or isinstance(x, Var) or text.isdigit() else f"({text})"

    def _term(self, x: Expr) -> str:
        if isinstance(x, Var):
            return "i" if is_slot_variable(x) else self.names.of(x)
        assert isinstance(x, Call)
        if x.name in ("negative", "zero"):
            terms, constant = terms_of(x.args[0])
            left = linear(((t, k) for t, k in terms if k > 0), max(constant, 0))
            return f"{self.grouped(left)} {'<' if x.name == 'negative' else '=='} {self.grouped(left - x.args[0])}"
        if x.name == "element":
            return f"{self.index(x.args[0])}[{self.index(x.args[1])}]"
        operands = x.args[1:] if x.name == "select" else x.args
        wide = self._may_widen(x) and not all(map(fits_int32, (x, *operands)))
        text = self._operation(x, wide)
        if not wide:
            return text
        return f"int({text})" if fits_int32(x) else f"(long long)({text})"

    def _operation(self, x: Call, wide: bool) -> str:
        if _is_shift(x):
            value, divisor = self.grouped(x.args[0]), int(x.args[1])
            if wide and not self.is_wide(x.args[0]):
                value = f"(long long){value}"
            return f"{value} >> {min(divisor.bit_length() - 1, 63)}" if x.name == "//" else f"{value} & {divisor - 1}"
        if x.name in ("min", "max"):
            return f"pt_{x.name}{'64' if wide else ''}({self.index(x.args[0])}, {self.index(x.args[1])})"
        if x.name in ("//", "%"):
            sign = "floor_" if min(bounds(arg)[0] for arg in x.args) < 0 else ""
            function = f"pt_{sign}{'div' if x.name == '//' else 'mod'}{'64' if wide else ''}"
            return f"{function}({self.index(x.args[0])}, {self.index(x.args[1])})"
        args = [self.grouped(arg) for arg in x.args]
        return "{} ? {} : {}".format(*args) if x.name == "select" else f" {x.name} ".join(args)


def _wide_literal(number: int) -> str:
    """The magnitude. Past 63 bits only the low bits can matter, or the call is refused."""
    return f"{abs(number)}LL" if abs(number) < 2**63 else f"(long long){abs(number) % 2**64}ULL"
