"""Index expressions as C++: in `int` where their ranges allow, and elsewhere in `long long`, so that none wraps."""

import math

from pytile.codegen import syntax
from pytile.codegen.names import Names
from pytile.codegen.syntax import Code, binary, converted, number
from pytile.core.evaluation import factors_of, is_power_of_two, magnitude
from pytile.core.index import INT32_MAX, Call, Expr, Index, Var, bounds, fits_int32, linear, terms_of, variables
from pytile.ir.values import is_slot_variable

_SMALL = 2**20  # a term of an address that cannot push the other terms' sum past 32 bits


def index_type(variable: Var) -> syntax.Type:
    return "int" if fits_int32(variable) else "long long"


def _may_overflow(x: Index) -> bool:
    """Whether a product of the sum, or a part of the sum, may not fit in an int."""
    terms, constant = terms_of(x)
    products = [abs(k) * math.prod(map(magnitude, factors_of(term))) for term, k in terms]
    ends = [bounds(term * k) for term, k in terms] + [bounds(constant)]
    highest = sum(max(hi, 0) for _, hi in ends)
    lowest = sum(min(lo, 0) for lo, _ in ends)
    return max(highest, -lowest, *products) > INT32_MAX


def _age(term: Expr) -> float:
    """Terms are added from the outermost loop's to the innermost's. Slots are unrolled, so they count as constants."""
    return max((variable.order[0] for variable in term.variables if not is_slot_variable(variable)), default=math.inf)


class Indices:
    def __init__(self, names: Names, wide_variables: set[Var]) -> None:
        self.names = names
        # pytile's own kernels limit their sizes so that 32 bits do, which their indices' ranges cannot show.
        self.trusts_32_bits = False
        self._wide_variables = wide_variables  # that the kernel itself declares
        self._terms: dict[tuple[Expr, bool], Code] = {}

    def rename(self, variable: Var, name: str) -> None:
        self.names.bound[variable] = name
        self._terms.clear()

    def _may_widen(self, x: Index) -> bool:
        return not self.trusts_32_bits or not self._wide_variables.isdisjoint(variables(x))

    def is_wide(self, x: Index) -> bool:
        """Whether `index(x)` has to be a long long."""
        return not fits_int32(x) and self._may_widen(x)

    def index(self, x: Index) -> Code:
        """The exact value."""
        if isinstance(x, Var) or (isinstance(x, Call) and x.name != "*"):
            return self._term(x)
        if not (self._may_widen(x) and _may_overflow(x)):
            return self.sum(x, wide=False)
        total = self.sum(x, wide=True)
        return converted(total, "int") if fits_int32(x) else total

    def grouped(self, x: Index) -> str:
        """The exact value, as an operand of any operator."""
        return syntax.grouped(self.index(x))

    def low_bits(self, x: Index) -> str:
        """As an int, for a tile's arithmetic, which wraps."""
        return f"int({self.index(x)})" if self.is_wide(x) else self.grouped(x)

    def offset(self, x: Index) -> Code:
        """For an offset that fits in an int wherever it is used. So do its parts, unless large ones cancel."""
        if not self._may_widen(x):
            return self.sum(x, wide=False)
        terms, constant = terms_of(x)
        large = [(term, k) for term, k in terms if magnitude(term * k) > _SMALL]
        may_cancel = len(large) > 1 and any(bounds(term * k)[0] < -_SMALL for term, k in large)
        has_wide_factor = any(self.is_wide(factor) for term, _ in terms for factor in factors_of(term))
        if not (may_cancel or has_wide_factor or abs(constant) > INT32_MAX):
            return self.sum(x, wide=False)
        # The small terms stay outside, where the compiler can fold them into the instruction.
        together = linear(large, constant if abs(constant) > _SMALL else 0)
        return binary(converted(self.sum(together, wide=True), "int"), "+", self.index(x - together))

    def sum(self, x: Index, wide: bool) -> Code:
        """With `wide`, the sum and its products have 64 bits."""
        terms, constant = terms_of(x)
        in_order = sorted(terms, key=lambda pair: _age(pair[0]))
        parts = [(k, self._product(abs(k), term, wide)) for term, k in in_order]
        if constant or not parts:
            parts.append((constant, number(abs(constant))))
        k, total = parts[0]
        if k < 0:
            total = syntax.negated(total)
        for k, part in parts[1:]:
            total = binary(total, "-" if k < 0 else "+", part)
        return total

    def _product(self, k: int, term: Expr, wide: bool) -> Code:
        factors = [self.index(factor) for factor in factors_of(term)]
        product = number(k, wide) if wide or k != 1 else factors.pop(0)
        for factor in factors:
            product = binary(product, "*", factor)
        return product

    def _term(self, x: Var | Call) -> Code:
        key = (x, self.trusts_32_bits)
        if key not in self._terms:
            self._terms[key] = self._variable(x) if isinstance(x, Var) else self._call(x)
        return self._terms[key]

    def _variable(self, x: Var) -> Code:
        return syntax.slot() if is_slot_variable(x) else syntax.variable(self.names.of(x), index_type(x))

    def _call(self, x: Call) -> Code:
        if x.name in ("negative", "zero"):
            terms, constant = terms_of(x.args[0])
            left = linear(((term, k) for term, k in terms if k > 0), max(constant, 0))
            return binary(self.index(left), "<" if x.name == "negative" else "==", self.index(left - x.args[0]))
        if x.name == "element":
            return syntax.element(self.index(x.args[0]), self.index(x.args[1]))
        operands = x.args[1:] if x.name == "select" else x.args
        wide = self._may_widen(x) and not all(map(fits_int32, (x, *operands)))
        code = self._operation(x, wide)
        if wide and fits_int32(x):
            return converted(code, "int")
        return converted(code, "long long") if wide and code.type != "long long" else code

    def _operation(self, x: Call, wide: bool) -> Code:
        args = [self.index(arg) for arg in x.args]
        if x.name == "group":
            return args[0]
        if x.name == "select":
            return syntax.choice(*args)
        if x.name in ("&", "|", "^"):
            return binary(args[0], x.name, args[1])
        if x.name in ("<<", ">>"):
            is_long = wide or bounds(x.args[1])[1] > 31
            return binary(converted(args[0], "long long") if is_long else args[0], x.name, args[1])
        if x.name in ("//", "%") and is_power_of_two(x.args[1]):
            value = converted(args[0], "long long") if wide and not self.is_wide(x.args[0]) else args[0]
            divisor = int(x.args[1])
            if x.name == "//":
                return binary(value, ">>", number(min(divisor.bit_length() - 1, 63)))
            return binary(value, "&", number(divisor - 1))

        name = x.name
        may_trap = False
        if x.name in ("//", "%"):
            name = "div" if x.name == "//" else "mod"
            may_trap = bounds(x.args[1])[0] <= 0
            if min(bounds(arg)[0] for arg in x.args) < 0:
                name = f"floor_{name}"
        if wide:
            return syntax.function(f"pt_{name}64", args[0], args[1], "long long", may_trap)
        return syntax.function(f"pt_{name}", args[0], args[1], "int", may_trap)
