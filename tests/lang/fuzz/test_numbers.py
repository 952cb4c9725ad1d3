"""Random expressions over every element type, against Python's own integers.

`PYTHONPATH=. python tests/lang/fuzz/test_numbers.py 0 100 host:gfx942` runs the seeds 0 to 99 in that place.
"""

import math
import operator
import random
import sys
from fractions import Fraction

import attrs
import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.lang.trace import reference_mode
from pytile.lang.typed_arrays import type_in_reference, typed
from tests.support import Where, on

INTEGERS = [f"{sign}int{bits}" for bits in (4, 8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float4_e2m1fn", "float8_e8m0fnu", "float8_e4m3fn", "float16", "bfloat16", "float32", "float64"]
TYPES = [*INTEGERS, *FLOATS, "bool"]
LENGTH, SHORTEST, LONGEST = 128, 64, 512

# ---- The meaning, one element at a time ----


def bits_of(dtype):
    if dtype == "bool":
        return 1
    return (ml_dtypes.finfo if dtype in FLOATS else ml_dtypes.iinfo)(np.dtype(dtype)).bits


def limits(dtype):
    size = 2 ** bits_of(dtype)
    return (-size // 2, size // 2 - 1) if dtype.startswith("int") else (0, size - 1)


def wrap(values, dtype):
    low, high = limits(dtype)
    return [(value - low) % (high - low + 1) + low for value in values]


def saturate(values, dtype):
    low, high = limits(dtype)
    return [min(max(value, low), high) for value in values]


def decode(codes, dtype):
    if dtype not in FLOATS:
        return wrap(codes, dtype)
    with np.errstate(invalid="ignore"):
        return np.array(codes, f"u{np.dtype(dtype).itemsize}").view(dtype).astype("float64").tolist()


def encode(values, dtype):
    if dtype not in FLOATS:
        return [value % 2 ** bits_of(dtype) for value in values]
    return np.array(values, "float64").astype(dtype).view(f"u{np.dtype(dtype).itemsize}").tolist()


def as_array(values, dtype):
    return np.array(encode(values, dtype), f"u{np.dtype(dtype).itemsize}").view(dtype)


def rounded(whole, digits):
    unit = 2 ** max(0, abs(whole).bit_length() - digits)
    return float(round(Fraction(whole, unit)) * unit)


def cast(values, source, dtype):
    if dtype == "bool":
        return [int(value != 0) for value in values]
    if dtype in INTEGERS:
        return saturate([0 if x != x else round(min(max(x, -(2**70)), 2**70)) for x in values], dtype)
    if source == dtype:
        return values
    if source not in FLOATS:
        values = [rounded(value, 53 if dtype == "float64" else 24) for value in values]
    with np.errstate(all="ignore"):
        floats = np.array(values, "float64" if dtype == "float64" else "float32")
        if bits_of(dtype) <= 8:
            ends = ml_dtypes.finfo(np.dtype(dtype))
            floats = np.clip(np.nan_to_num(floats) if bits_of(dtype) == 4 else floats, float(ends.min), float(ends.max))
        return floats.astype(dtype).astype("float64").tolist()


def promote(*types):
    """None if they are refused."""
    if any(dtype in FLOATS for dtype in types):
        return "float64" if "float64" in types else "float32"
    common = np.result_type(*(dtype.replace("int4", "int8") for dtype in types))
    return None if common.kind == "f" else common.name if common.itemsize >= 4 else "int32"


def philox(seed, counter):
    seed, counter = seed % 2**64, counter % 2**64
    c, key = [counter // 4 % 2**32, counter // 4 // 2**32, 0, 0], [seed % 2**32, seed // 2**32]
    return philox_block(c, key)[counter % 4]


def philox_block(c, key):
    for _ in range(10):
        (p_high, p_low), (r_high, r_low) = divmod(0xD2511F53 * c[0], 2**32), divmod(0xCD9E8D57 * c[2], 2**32)
        c = [r_high ^ c[1] ^ key[0], r_low, p_high ^ c[3] ^ key[1], p_low]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return c


# Each takes two integers and the bits of the type.
ON_INTEGERS = {
    operator.add: lambda a, b, bits: a + b,
    operator.sub: lambda a, b, bits: a - b,
    operator.mul: lambda a, b, bits: a * b,
    operator.and_: lambda a, b, bits: a & b,
    operator.or_: lambda a, b, bits: a | b,
    operator.xor: lambda a, b, bits: a ^ b,
    operator.floordiv: lambda a, b, bits: a // b if b else 0,
    operator.mod: lambda a, b, bits: a % b if b else 0,
    operator.lshift: lambda a, b, bits: a << b if 0 <= b < bits else 0,
    operator.rshift: lambda a, b, bits: a >> b if 0 <= b < bits else -(a < 0),
    operator.pow: lambda a, b, bits: pow(a, abs(b), 2**bits) if b >= 0 or abs(a) == 1 else 0,
    lang.maximum: lambda a, b, bits: max(a, b),
    lang.minimum: lambda a, b, bits: min(a, b),
    lang.mul_hi: lambda a, b, bits: a * b >> bits,
}
BITWISE = (operator.and_, operator.or_, operator.xor)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)

# ---- Programs ----


@attrs.frozen(eq=False)
class Node:
    dtype: str
    values: list
    function: object = None  # of the operands; an input has none
    operands: tuple = ()  # a Node, a constant, or the name of an integer argument
    error: float = 0  # that is allowed
    is_rounded: bool = False  # on its way, so that a reference differs

    @property
    def has_nan(self):
        return any(value != value for value in self.values)


class Program:
    def __init__(self, seed, size):
        self.random = random.Random(seed)
        self.integers = {"n": self.random.choice([-1, 1]) * self.random.getrandbits(30), "m": self.random.randrange(70)}
        self.integers["n * m"] = self.integers["n"] * self.integers["m"]
        self.nodes = [self.input(dtype) for dtype in TYPES]
        makers = [self.binary] * 6 + [self.with_number] * 4 + [self.cast] * 3
        makers += [self.unary, self.compare, self.compare, self.where, self.bitcast, self.unpack, self.pack]
        makers += [self.float_sum, self.draw, self.sine]
        while len(self.nodes) < len(TYPES) + size:
            if node := self.random.choice(makers)():
                is_rounded = any(x.is_rounded for x in (node, *node.operands) if isinstance(x, Node))
                self.nodes.append(attrs.evolve(node, is_rounded=is_rounded))

    def code(self, bits):
        near = self.random.choice([0, 0, 2 ** self.random.randrange(bits), 2 ** (bits - 1)])
        choices = [self.random.getrandbits(bits), self.random.randrange(70), near + self.random.randint(-2, 2)]
        return self.random.choice(choices) % 2**bits

    def input(self, dtype):
        return Node(dtype, decode([self.code(bits_of(dtype)) for _ in range(LENGTH)], dtype))

    def pick(self, types=TYPES, like=None):
        """First the type, so that the commonest results do not crowd out the others."""
        fits = [x for x in self.nodes if x.dtype in types and not x.error]
        fits = [x for x in fits if like is None or len(x.values) == len(like.values)] or [like]
        dtype = self.random.choice(sorted({x.dtype for x in fits}))
        return self.random.choice([x for x in fits if x.dtype == dtype])

    def binary(self):
        function, a = self.random.choice(list(ON_INTEGERS)), self.pick(INTEGERS)
        b = self.pick([*INTEGERS, "bool"], a)
        dtype = promote(a.dtype) if function in (operator.lshift, operator.rshift) else promote(a.dtype, b.dtype)
        if dtype is None or (function is lang.mul_hi and dtype == "int64" not in (a.dtype, b.dtype)):
            return None
        values = [ON_INTEGERS[function](x, y, bits_of(dtype)) for x, y in zip(a.values, b.values)]
        return Node(dtype, wrap(values, dtype), function, (a, b))

    def with_number(self):
        """A constant or an index, on either side."""
        function, a = self.random.choice([*ON_INTEGERS, *COMPARISONS]), self.pick(INTEGERS)
        dtype = promote(a.dtype)
        operand = self.random.choice(["n", "m", "n * m", *wrap([self.code(bits_of(dtype))] * 2, dtype)])
        number = self.integers.get(operand, operand)
        is_left = self.random.random() < 0.4
        pairs = [(number, x) if is_left else (x, number) for x in a.values]
        operands = (operand, a) if is_left else (a, operand)
        if function in COMPARISONS:
            return Node("bool", [int(function(*pair)) for pair in pairs], function, operands)
        values = [ON_INTEGERS[function](*pair, bits_of(dtype)) for pair in pairs]
        if function is operator.pow:
            return None
        if saturate([number], dtype) == [number]:
            return Node(dtype, wrap(values, dtype), function, operands)
        # The type does not hold the index. There is no index in a reference, which takes the number's low bits.
        if is_left and function in (operator.floordiv, operator.mod, operator.rshift):
            values = [ON_INTEGERS[function](*pair, 64) for pair in pairs]
            return Node(dtype, saturate(values, dtype), function, operands, is_rounded=True)
        is_offset = function in (operator.add, operator.sub) and dtype == "int32"
        if is_offset or function in (operator.floordiv, operator.mod, lang.maximum, lang.minimum, lang.mul_hi):
            return None
        return Node(dtype, wrap(values, dtype), function, operands)

    def unary(self):
        function, a = self.random.choice([operator.neg, operator.invert, abs]), self.pick(INTEGERS)
        return Node(promote(a.dtype), wrap(map(function, a.values), promote(a.dtype)), function, (a,))

    def promoted_pair(self, types=TYPES):
        a = self.pick(types)
        b = self.pick(like=a)
        dtype = promote(a.dtype, b.dtype)
        left, right = (cast(x.values, x.dtype, dtype or "bool") for x in (a, b))
        return a, b, dtype, left, right, (left, right) != (a.values, b.values)

    def compare(self):
        function, (a, b, dtype, left, right, is_rounded) = self.random.choice(COMPARISONS), self.promoted_pair()
        is_rounded |= dtype in FLOATS and any(x.dtype in ("int64", "uint64") for x in (a, b))
        return dtype and Node("bool", list(map(int, map(function, left, right))), function, (a, b), 0, is_rounded)

    def where(self):
        a, b, dtype, left, right, is_rounded = self.promoted_pair()
        condition = self.pick(["bool"], a)
        values = [x if c else y for c, x, y in zip(condition.values, left, right)]
        dtype = a.dtype if a.dtype == b.dtype else dtype
        return dtype and Node(dtype, values, lang.where, (condition, a, b), 0, is_rounded)

    def float_sum(self):
        a, b, dtype, left, right, _ = self.promoted_pair(FLOATS)
        with np.errstate(all="ignore"):
            return Node(dtype, (np.array(left, dtype) + np.array(right, dtype)).tolist(), operator.add, (a, b), 0, True)

    def cast(self):
        a, dtype = self.pick(), self.random.choice(TYPES)
        values = cast(a.values, a.dtype, dtype)
        return Node(dtype, values, lang.cast_tile, (a, np.dtype(dtype)), 0, dtype in FLOATS and values != a.values)

    def bitcast(self):
        a = self.pick()
        dtype = self.random.choice([other for other in TYPES if bits_of(other) == bits_of(a.dtype)])
        if a.has_nan:  # whose bits are not known
            return None
        return Node(dtype, decode(encode(a.values, a.dtype), dtype), lang.bitcast, (a, np.dtype(dtype)))

    def unpack(self):
        a, dtype = self.pick(), self.random.choice(TYPES)
        bits = bits_of(dtype)
        count = bits_of(a.dtype) // bits
        if a.has_nan or not 0 < count * len(a.values) <= LONGEST:
            return None
        codes = [code // 2 ** (bits * at) % 2**bits for code in encode(a.values, a.dtype) for at in range(count)]
        return Node(dtype, decode(codes, dtype), lang.unpack, (a, np.dtype(dtype)))

    def pack(self):
        a, dtype = self.pick(), self.random.choice(TYPES)
        bits = bits_of(a.dtype)
        count = bits_of(dtype) // bits
        if a.has_nan or not count or len(a.values) // count < SHORTEST:
            return None
        parts = encode(a.values, a.dtype)
        runs = [parts[at : at + count] for at in range(0, len(parts), count)]
        codes = [sum(part * 2 ** (bits * at) for at, part in enumerate(run)) for run in runs]
        return Node(dtype, decode(codes, dtype), lang.pack, (a, np.dtype(dtype)))

    def draw(self):
        counters = self.pick(INTEGERS)
        seed = self.random.choice([self.code(64), "n", self.pick(INTEGERS, counters)])
        seeds = seed.values if isinstance(seed, Node) else [self.integers.get(seed, seed)] * len(counters.values)
        return Node("uint32", list(map(philox, seeds, counters.values)), lang.random, (seed, counters))

    def sine(self):
        a, name = self.pick(FLOATS), self.random.choice(["sin", "cos"])
        values = [getattr(math, name)(x) if math.isfinite(x) else math.nan for x in a.values]
        dtype = promote(a.dtype)
        return Node(dtype, values, getattr(lang, name), (a,), 2 * float(np.finfo(dtype).eps), True)

    def run(self, inputs, integers):
        """The value of every node, from tiles or from the arrays that stand for them."""
        made = dict(zip(self.nodes, inputs))

        def operand(x):
            if isinstance(x, Node):
                return made[x]
            return integers[x] if isinstance(x, str) else x

        for node in self.nodes:
            if node.function:
                made[node] = node.function(*map(operand, node.operands))
            yield made[node]

    def require(self, node, got, context):
        same = [
            x == y or abs(x - y) <= node.error or (x != x and y != y) for x, y in zip(got, node.values, strict=True)
        ]
        if not all(same):
            at = same.index(False)
            given = [(x.dtype, x.values[at % len(x.values)]) if isinstance(x, Node) else x for x in node.operands]
            pytest.fail(f"{context}: {node.function} of {given}, {self.integers}: {got[at]} is not {node.values[at]}")


def as_list(array):
    return (array.astype("int32") if "int4" in array.dtype.name else array).tolist()


def kernel_of(program):
    """The kernel, and its arguments. Node i goes to row i of the output that has its dtype."""

    @pt.kernel(grid=1, warps=1)
    def kernel(inputs, outputs: pt.InOut, n: int, m: int):
        tiles = [lang.load_tile(lang.make_tile_window(view, (LENGTH,))) for view in inputs]
        for row, (node, tile) in enumerate(zip(program.nodes, program.run(tiles, {"n": n, "m": m, "n * m": n * m}))):
            assert tile.dtype == node.dtype
            lang.store_tile(lang.make_tile_window(outputs[TYPES.index(node.dtype)], tile.shape, (row, 0)), tile)

    inputs = [as_array(node.values, node.dtype) for node in program.nodes[: len(TYPES)]]
    outputs = [np.zeros((len(program.nodes), LONGEST), dtype) for dtype in TYPES]
    return kernel, (inputs, outputs, program.integers["n"], program.integers["m"])


def check(where, seed, size=100):
    program = Program(seed, size)
    kernel, arguments = kernel_of(program)
    where.run_plan(where.spec(kernel).plan(*arguments), *arguments)
    for row, node in enumerate(program.nodes):
        got = arguments[1][TYPES.index(node.dtype)][row, : len(node.values)]
        program.require(node, as_list(got), f"seed {seed}, node {row}")


def check_reference(seed, size=120):
    program = Program(seed, size)
    with np.errstate(all="ignore"), reference_mode():
        inputs = [typed(as_array(x.values, x.dtype), np.dtype(x.dtype), True) for x in program.nodes[: len(TYPES)]]
        for row, (node, array) in enumerate(zip(program.nodes, program.run(inputs, program.integers))):
            assert type_in_reference(array) == node.dtype or node.error, (seed, row)
            if not node.is_rounded:
                program.require(node, array.tolist(), f"seed {seed}, node {row}")


def test_this_files_philox_gives_the_known_answer():
    counter, key = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    assert philox_block(counter, key) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.filterwarnings("ignore:.*each thread spills")
@on("gfx942", "sm_90", "host:gfx942")
def test_random_expressions(where):
    seeds = range(12) if where.is_gpu else [0] if where.is_host else [1, 2]
    for seed in seeds:
        check(where, seed)


def test_random_expressions_compile_for_nvidia(compiles):
    compiles("sm_90")
    kernel, arguments = kernel_of(Program(0, 30))
    assert kernel.replace(target="sm_90").plan(*arguments).compile().binary


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_in_a_reference(seed):
    check_reference(seed)


if __name__ == "__main__":
    place = sys.argv[3] if len(sys.argv) > 3 else "gfx942"
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check_reference(seed) if place == "reference" else check(Where(place), seed)
    print("all are right")
