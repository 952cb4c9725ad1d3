"""Integer expressions of C++, as trees. Equal trees have equal text, so a repeated part can be given a name."""

import enum
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from pytile.core.index import INT32_MAX

Type: TypeAlias = Literal["bool", "int", "long long"]


class Level(enum.IntEnum):
    """How loosely an expression holds together. It is coarser than C++'s own order, which few readers know by heart."""

    ATOM = 0
    PRODUCT = 1
    SUM = 2
    LOOSE = 3


class Form(NamedTuple):
    pattern: str  # with a {} for each operand
    level: Level
    loosest_operands: tuple[Level, ...]  # any that is looser gets parentheses
    cost: int = 1  # roughly, how much it adds for a reader to take in


class Code:
    __slots__ = ("_hash", "cost", "form", "has_slot", "is_constant", "may_trap", "operands", "type")

    def __init__(self, form: Form, operands: "Sequence[Code]", type: Type) -> None:
        self.form, self.operands, self.type = form, tuple(operands), type
        self.cost: int = form.cost
        self.is_constant: bool = True  # once the loop over slots is unrolled
        self.may_trap: bool = False  # it divides by what may be 0, so it may be computed only where the kernel says
        self.has_slot: bool = False  # it depends on `i`
        for operand in operands:
            self.cost += operand.cost
            self.is_constant &= operand.is_constant
            self.may_trap |= operand.may_trap
            self.has_slot |= operand.has_slot
        self._hash = hash((form.pattern, self.operands))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Code):
            return NotImplemented
        return self.form == other.form and self.operands == other.operands

    def __str__(self) -> str:
        return spelt(self)

    @property
    def is_sum(self) -> bool:
        return self.form.level == Level.SUM

    @property
    def is_choice(self) -> bool:
        """Whether its operands after the first are computed only if they are chosen."""
        return self.form is _CHOICE


def spelt(code: Code, loosest: Level = Level.LOOSE, name_of: Callable[[Code], str | None] | None = None) -> str:
    """The text, with `name_of(part)` in place of each part that has a name."""
    form = code.form
    if not code.operands:
        return form.pattern
    if name_of and (name := name_of(code)):
        return name
    text = form.pattern.format(*[spelt(x, level, name_of) for x, level in zip(code.operands, form.loosest_operands)])
    return text if form.level <= loosest else f"({text})"


def grouped(code: Code) -> str:
    """The text, as an operand of any operator."""
    return spelt(code, Level.ATOM)


def _leaf(text: str, type: Type) -> Code:
    return Code(Form(text, Level.ATOM, (), cost=0), (), type)


def variable(name: str, type: Type) -> Code:
    code = _leaf(name, type)
    code.is_constant = False
    return code


def slot() -> Code:
    code = _leaf("i", "int")
    code.has_slot = True
    return code


def number(value: int, wide: bool = False) -> Code:
    """Past 63 bits only the low bits can matter, or the call is refused."""
    if value < 0:
        return negated(number(-value, wide))
    if value >= 2**63:
        return converted(_leaf(f"{value % 2**64}ULL", "long long"), "long long")
    return _leaf(f"{value}LL", "long long") if wide or value > INT32_MAX else _leaf(str(value), "int")


_BINARY = {
    "*": Form("{} * {}", Level.PRODUCT, (Level.PRODUCT, Level.ATOM)),
    **{sign: Form(f"{{}} {sign} {{}}", Level.SUM, (Level.SUM, Level.PRODUCT)) for sign in ("+", "-")},
    **{sign: Form(f"{{}} {sign} {{}}", Level.LOOSE, (Level.SUM, Level.SUM)) for sign in ("<", "==")},
    **{sign: Form(f"{{}} {sign} {{}}", Level.LOOSE, (Level.ATOM, Level.ATOM)) for sign in ("<<", ">>", "&", "|", "^")},
}
_NEGATION = Form("-{}", Level.SUM, (Level.PRODUCT,))
_CHOICE = Form("{} ? {} : {}", Level.LOOSE, (Level.ATOM, Level.ATOM, Level.ATOM), cost=2)
_ELEMENT = Form("{}[{}]", Level.ATOM, (Level.ATOM, Level.LOOSE))
_CONVERSIONS = {
    "int": Form("int({})", Level.ATOM, (Level.LOOSE,)),
    "long long": Form("(long long){}", Level.ATOM, (Level.ATOM,)),
}


def _wider(*operands: Code) -> Type:
    return "long long" if any(operand.type == "long long" for operand in operands) else "int"


def binary(left: Code, sign: str, right: Code) -> Code:
    is_logic = sign in ("&", "|", "^") and left.type == right.type == "bool"
    return Code(_BINARY[sign], (left, right), "bool" if is_logic or sign in ("<", "==") else _wider(left, right))


def negated(code: Code) -> Code:
    return Code(_NEGATION, (code,), _wider(code))


def choice(condition: Code, if_true: Code, if_false: Code) -> Code:
    return Code(_CHOICE, (condition, if_true, if_false), _wider(if_true, if_false))


def element(array: Code, at: Code) -> Code:
    return Code(_ELEMENT, (array, at), "int")


def converted(code: Code, type: Literal["int", "long long"]) -> Code:
    return Code(_CONVERSIONS[type], (code,), type)


def function(name: str, left: Code, right: Code, type: Type, may_trap: bool = False) -> Code:
    code = Code(Form(f"{name}({{}}, {{}})", Level.ATOM, (Level.LOOSE, Level.LOOSE), cost=3), (left, right), type)
    code.may_trap |= may_trap
    return code
