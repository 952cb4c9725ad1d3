"""Elementwise steps as C++."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from pytile.codegen.indices import Indices
from pytile.codegen.names import Names
from pytile.core.dtypes import (
    BF16,
    BOOL,
    E2M1,
    E4M3_FNUZ,
    E5M2_FNUZ,
    E8M0,
    F16,
    F32,
    F64,
    FLOAT8,
    I4,
    I8,
    I16,
    I32,
    I64,
    U4,
    U32,
    U64,
    DType,
    bit_count,
    bits_type,
    integer_range,
    is_float,
)
from pytile.core.index import Expr, Var
from pytile.ir.steps import AssemblyStep, Step
from pytile.ir.values import Constant, Operand, Register, Scalar, Slot
from pytile.targets import Target
from pytile.targets.target import converts_by_instruction

_TYPES = {F32: "float", F64: "double", I32: "int", U32: "unsigned", I64: "pt_int64", U64: "pt_uint64", BOOL: "bool"}
# From the raw bits of a narrow integer, to an int.
_WIDENINGS = {I4: "(int({0} << 28) >> 28)", U4: "int({0} & 15)", I8: "int((signed char){0})", I16: "int(short({0}))"}
_SPELLINGS = {
    "copy": "{0}",
    "settle": "pt_settle({0})",
    "from_index": "{0}",
    "select": "{0} ? {1} : {2}",
    "truncate": "pt_truncate_bf16({0})",
    "round_to_tf32": "pt_round_to_tf32({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "floordiv": "pt_floor_div({0}, {1})",
    "mod": "pt_floor_mod({0}, {1})",
    "neg": "-({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    **{
        name: f"pt_{name}({{0}})"
        for name in ("abs", "exp2", "log2", "sqrt", "reciprocal", "floor", "rint", "sin", "cos")
    },
    "fmax": "pt_fmax({0}, {1})",
    "max_of_many": "pt_max_of_many({})",
    "min_of_many": "pt_min_of_many({})",
    "unpack_float4": "pt_unpack_float4_to_float32(pt_word({0}, {1}), {2})[{3}]",
    "random": "pt_random({0}, {1}, {2}, {3})",
    **{name: f"pt_{name}({{0}}, {{1}})" for name in ("max", "min", "pow", "shift_left", "shift_right", "mul_hi")},
}
# Signed overflow is undefined in C++, and tiles of int32 wrap.
_WRAPPING = {
    "add": "int(unsigned({0}) + unsigned({1}))",
    "sub": "int(unsigned({0}) - unsigned({1}))",
    "mul": "int(unsigned({0}) * unsigned({1}))",
    "neg": "int(0u - unsigned({0}))",
}
_IN_OTHER_INTEGERS = {
    "abs": "pt_integer_abs({0})",
    **{name: f"pt_integer_{name}({{0}}, {{1}})" for name in ("max", "min", "pow")},
}
_IN_UNSIGNED = {"floordiv": "{1} ? {0} / {1} : 0", "mod": "{1} ? {0} % {1} : 0"}
_IN_INT64 = {
    "add": "pt_int64(pt_uint64({0}) + {1})",
    "sub": "pt_int64(pt_uint64({0}) - {1})",
    "mul": "pt_int64(pt_uint64({0}) * {1})",
    "neg": "pt_int64(0 - pt_uint64({0}))",
    # Only a division by -1 can overflow.
    "floordiv": "{1} == -1 ? pt_int64(0 - pt_uint64({0})) : pt_floor_div64({0}, {1})",
    "mod": "{1} == -1 ? 0 : pt_floor_mod64({0}, {1})",
}
_IN_FLOAT = {
    "floordiv": "pt_float_floor_div({0}, {1})",
    "mod": "pt_float_floor_mod({0}, {1})",
    "pow": "pt_float_pow({0}, {1})",
}
_IN_DOUBLE = {"exp2": "pt_double_exp2({0})", "log2": "pt_double_log2({0})", "reciprocal": "1 / {0}"}
_SPELLINGS_FOR = {
    I32: _SPELLINGS | _WRAPPING,
    I64: _SPELLINGS | _IN_OTHER_INTEGERS | _IN_INT64,
    U32: _SPELLINGS | _IN_OTHER_INTEGERS | _IN_UNSIGNED,
    U64: _SPELLINGS | _IN_OTHER_INTEGERS | _IN_UNSIGNED,
    F32: _SPELLINGS | _IN_FLOAT,
    F64: _SPELLINGS | _IN_FLOAT | _IN_DOUBLE,
}


def is_packed(dtype: DType) -> bool:
    """Elements narrower than a word lie several to a register, and are handled as raw bits."""
    return dtype not in _TYPES


def c_type(dtype: DType) -> str:
    return _TYPES.get(dtype, "unsigned")


def words(dtype: DType, count: int) -> int:
    """The length of the C++ array that holds `count` elements."""
    return math.ceil(count * dtype.itemsize / 4) if is_packed(dtype) else count


def literal(constant: Constant) -> str:
    value, dtype = constant.value, constant.dtype
    if is_packed(dtype):
        return f"{int(np.array(value).astype(dtype).view(bits_type(dtype))):#x}u"
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype == I32:
        return str(int(value)) if value > -(2**31) else "(-2147483647 - 1)"
    if dtype == I64:
        return f"{int(value)}LL" if value > -(2**63) else "(-9223372036854775807LL - 1)"
    if dtype in (U32, U64):
        return f"{int(value)}u" if dtype == U32 else f"{int(value)}ULL"
    if not math.isfinite(value):
        return f"{c_type(dtype)}(pt_float({int(np.float32(value).view(np.uint32)):#x}u))"
    return f"{np.float32(value)!s}f" if dtype == F32 else repr(float(value))


def _float8_format(dtype: DType) -> str:
    info = ml_dtypes.finfo(dtype)
    largest = int(np.array(info.max, dtype).view(np.uint8))
    return f"<{info.nmant}, {1 - info.minexp}, {largest:#x}, {str(dtype in (E4M3_FNUZ, E5M2_FNUZ)).lower()}>"


def _cast(value: str, source: DType, result: DType) -> str:
    if result == BOOL:
        return f"{value} != 0"
    if source in FLOAT8:
        return f"pt_from_float8{_float8_format(source)}({value})"
    if result in FLOAT8:
        return f"pt_to_float8{_float8_format(result)}({value})"
    if source in (F16, BF16, E8M0, E2M1):
        return f"pt_from_{source.name}({value})"
    if result in (F16, BF16):
        value = _WIDENINGS[source].format(value) if source in _WIDENINGS else value
        return f"pt_pack_{result.name}({value}, 0.0f)"
    if result in (E8M0, E2M1):
        return f"pt_to_{result.name}({value})"
    if is_packed(result):
        least, greatest = integer_range(result)
        saturated = f"pt_min(pt_max({value}, {least}), {greatest})"
        return f"{saturated} & 15" if result == I4 else saturated
    if source in _WIDENINGS:
        return _WIDENINGS[source].format(value)
    if is_float(result) or source == BOOL or is_packed(source):
        return f"{c_type(result)}({value})"
    if is_float(source):
        return f"pt_to_int({value})" if result == I32 else f"pt_to_integer<{c_type(result)}>({value})"
    return f"pt_saturate<{c_type(result)}>({value})"


def _to_bits(value: str, dtype: DType) -> str:
    """As an unsigned integer that has no other bits set."""
    if dtype in (F32, F64):
        return f"pt_bits({value})" if dtype == F32 else f"pt_bits64({value})"
    if is_packed(dtype):
        return f"({value} & 15)" if bit_count(dtype) == 4 else value
    return f"pt_uint64({value})" if dtype.itemsize == 8 else f"unsigned({value})"


def _from_bits(bits: str, dtype: DType) -> str:
    if dtype in (F32, F64):
        return f"pt_float({bits})" if dtype == F32 else f"pt_double({bits})"
    return f"{c_type(dtype)}({bits})"


def _bitcast(value: str, source: DType, result: DType) -> str:
    return _from_bits(_to_bits(value, source), result)


def _unpack(value: str, position: str, source: DType, result: DType) -> str:
    width = bit_count(result)
    return _from_bits(f"{_to_bits(value, source)} >> {width} * {position} & {2**width - 1:#x}u", result)


def _pack(*parts: str, source: DType, result: DType) -> str:
    wide = "pt_uint64" if result.itemsize == 8 else ""
    placed = [f"{wide}({_to_bits(part, source)}) << {at * bit_count(source)}" for at, part in enumerate(parts)]
    return _from_bits(" | ".join(placed), result)


# These depend on the type of their first operand, and on the result's.
_CONVERSIONS: dict[str, Callable[..., str]] = {"cast": _cast, "bitcast": _bitcast, "unpack": _unpack, "pack": _pack}


class Expressions(Indices):
    target: Target

    def __init__(self, names: Names, wide_variables: set[Var]) -> None:
        super().__init__(names, wide_variables)
        self.temporaries: set[Register] = set()

    def operand(self, value: Operand) -> str:
        if isinstance(value, Constant):
            return literal(value)
        if isinstance(value, Scalar):
            return self.names.of(value)
        if not isinstance(value, Slot):
            return self.low_bits(value)
        name = self.names.of(value.register)
        dtype = value.register.dtype
        if value.register in self.temporaries:
            return name
        at = self.index(value.index)
        return (
            f"pt_get<{dtype.itemsize}>({name}, {at})"
            if is_packed(dtype) and not value.register.is_loose
            else f"{name}[{at}]"
        )

    def _float8_cast(self, value: Operand, result: DType) -> str | None:
        """A cast between fp32 and an 8-bit float, if the target has an instruction for it."""
        assert isinstance(value, Slot)
        source = value.register
        if result == F32 and converts_by_instruction(self.target, source.dtype):
            return f"pt_get_{source.dtype.name}({self.names.of(source)}, {self.index(value.index)})"
        if converts_by_instruction(self.target, result):
            return f"pt_pack_{result.name}({self.operand(value)}, 0.0f)"
        return None

    def step(self, step: Step) -> str:
        """A statement, without its semicolon."""
        self.trusts_32_bits = step.origin.is_built_in
        register = step.result.register
        dtype = register.dtype
        first = step.operands[0]
        args = [self.operand(value) for value in step.operands]
        if step.function == "cast" and (by_instruction := self._float8_cast(first, dtype)):
            value = by_instruction
        elif step.function in ("max_of_many", "min_of_many"):
            value = _SPELLINGS[step.function].format(", ".join(args))
        elif step.function == "unpack_float4":  # whose result has the source's nibbles in their order
            assert isinstance(first, Slot)
            at = step.result.index
            places = map(self.index, (at // 8, at // 2 % 4, at % 2))
            value = _SPELLINGS[step.function].format(self.names.of(first.register), *places)
        elif step.function in _CONVERSIONS:
            assert isinstance(first, Slot)
            value = _CONVERSIONS[step.function](*args, source=first.register.dtype, result=dtype)
            if (step.function, first.register.dtype, dtype, self.target.vendor) == ("cast", F64, F32, "amd"):
                value = f"pt_settle({value})"  # or LLVM 22 would skip this rounding on the way to float16
        elif isinstance(step, AssemblyStep):
            value = f"{self.names.bound[step]}({', '.join(args)})"
            if bit_count(dtype) == 4:
                value += " & 15"
        elif step.function == "random":
            starts_run = self.index(step.result.index % 4 == 0)
            value = _SPELLINGS["random"].format(*args, self.names.bound[step], starts_run)
        elif step.function == "from_index":
            assert isinstance(first, Expr | int)  # a pass may have found its value
            value = str(self.index(first))  # all its bits, which the assignment converts
        elif step.function == "not" and dtype == BOOL:
            value = f"!{args[0]}"
        else:
            value = _SPELLINGS_FOR.get(dtype, _SPELLINGS)[step.function].format(*args)
        if register in self.temporaries:
            return f"const {c_type(dtype)} {self.names.of(register)} = {value}"
        if is_packed(dtype):
            return f"pt_set<{dtype.itemsize}>({self.names.of(register)}, {self.index(step.result.index)}, {value})"
        return f"{self.operand(step.result)} = {value}"
