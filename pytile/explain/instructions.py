"""Estimates the instructions that a compiler makes of arithmetic on tiles and on indices."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pytile.core.dtypes import F64
from pytile.core.evaluation import is_power_of_two, operands_of, parts_of
from pytile.core.index import Call, Expr, Index, Var, terms_of, variables
from pytile.explain.tables import tabulate
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Constant, Operand, Register, Slot, is_slot_variable

# Beside one instruction of the unit for special functions, these take so many ordinary ones.
_SPECIAL = {"exp2": 0, "log2": 0, "reciprocal": 0, "floor": 0, "rint": 0, "sqrt": 6, "div": 8}
_LONG = {"floordiv": 20, "mod": 20, "pow": 30, "sin": 32, "cos": 32, "random": 18}  # four share one Philox
_FREE = ("copy", "settle", "neg", "abs", "bitcast")  # an operand's modifier does them
_WIDE_SLOWNESS = 2  # of 64-bit integers
_DIVISION, _DIVISION_BY_CONSTANT = 20, 3


def _step_instructions(step: Step, products: set[Register]) -> float:
    """`products` are the results of multiplications, each of which one addition can take in."""
    sources = [operand.register for operand in step.operands if isinstance(operand, Slot)]
    if step.function in ("add", "sub") and (fused := products.intersection(sources)):
        products.remove(fused.pop())
        return 0
    if step.function == "mul":
        products.add(step.result.register)
    if step.function == "cast" and step.result.register.dtype.itemsize == 2:
        return 0.5  # two at a time
    if step.function in _FREE:
        return 0
    dtype = step.result.register.dtype
    slowness = _WIDE_SLOWNESS if dtype.itemsize == 8 and dtype != F64 else 1
    return (_SPECIAL | _LONG).get(step.function, 1) * slowness


def _steps_left(op: ops.Compute) -> Iterator[Step]:
    """Those that a compiler cannot work out once it has unrolled the slots."""
    constants: set[Register] = set()

    def is_known(operand: Operand) -> bool:
        if isinstance(operand, Slot):
            return operand.register in constants
        return isinstance(operand, Constant) or (isinstance(operand, Expr) and _is_constant(operand))

    for step in op.steps:
        if all(map(is_known, step.operands)) and step.result.register in op.temporaries:
            constants.add(step.result.register)
        elif step.function != "select" or not is_known(step.operands[0]):
            yield step


def tile_instructions(op: ops.Compute) -> Counter[str]:
    """Of one warp."""
    steps = list(_steps_left(op))
    products: set[Register] = set()
    counts = {"arithmetic": 0.0, "fp64": 0.0, "special": sum(step.function in _SPECIAL for step in steps)}
    for step in steps:
        counts["fp64" if step.result.register.dtype == F64 else "arithmetic"] += _step_instructions(step, products)
    return Counter({kind: round(count * op.count) for kind, count in counts.items()})


def _is_constant(part: Index) -> bool:
    """Once the slots are unrolled."""
    return all(map(is_slot_variable, variables(part)))


def _call_instructions(part: Call) -> int:
    if part.name in ("//", "%"):
        divisor = part.args[1]
        return _DIVISION if isinstance(divisor, Expr) else 1 if is_power_of_two(divisor) else _DIVISION_BY_CONSTANT
    return 0 if part.name in ("group", "element") else 1


class IndexCounter:
    """Counts each part of an index once, in the outermost loop that can compute it."""

    def __init__(self) -> None:
        self.depths: dict[Var, int] = {}  # the loops within which a variable changes
        self._counted: set[Expr] = set()
        self._versions: dict[Expr, tuple[int, ...]] = {}

    def depth_of(self, index: Index) -> int:
        return max((self.depths.get(variable, 0) for variable in variables(index)), default=0)

    def _version_in_slots(self, part: Expr) -> tuple[int, ...]:
        """A number for each slot, equal where slots share the part's value; empty if all do."""
        if part not in self._versions:
            if not any(map(is_slot_variable, part.variables)):
                self._versions[part] = ()
            elif _is_constant(part):
                self._versions[part] = tuple(tabulate(part, {}).ravel().tolist())
            else:
                self._versions[part] = self._joined(operands_of(part))
        return self._versions[part]

    def _joined(self, parts: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(map(hash, zip(*filter(None, map(self._version_in_slots, parts)))))

    def _copies(self, parts: Sequence[Expr]) -> int:
        return len(set(self._joined(parts))) or 1

    def count(self, index: Index) -> Iterator[tuple[int, int]]:
        """The instructions that are new, each with its depth in loops."""
        for part in parts_of(index, lambda part: part not in self._counted and not _is_constant(part)):
            self._counted.add(part)
            if isinstance(part, Call):
                yield self.depth_of(part), _call_instructions(part) * self._copies(operands_of(part))
            elif not isinstance(part, Var):
                # Constants go into the instruction that uses the sum. Outer loops' terms are added first.
                terms = sorted((term for term, _ in terms_of(part)[0] if not _is_constant(term)), key=self.depth_of)
                for at, term in enumerate(terms[1:], 2):
                    yield self.depth_of(term), self._copies(terms[:at])
