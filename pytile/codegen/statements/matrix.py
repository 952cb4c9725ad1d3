"""Matrix instructions. Each gets a function of its own, from its family's template."""

import math
from collections.abc import Sequence

from pytile.codegen.expressions import c_type, words
from pytile.codegen.lines import Address, Item, Text, call, statement
from pytile.codegen.statements.printer import Printer, slot, statements_of
from pytile.codegen.syntax import Level, spelt
from pytile.core.dtypes import I8, I32, bit_count
from pytile.core.index import Index, same
from pytile.ir import ops
from pytile.ir.values import MatrixDescriptor, Register, Slot
from pytile.targets.matrix import FORMAT_NUMBERS, PTX_TYPES, MatrixInstruction

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # by bytes
_OPERAND_TYPE_BYTES = {"_Float16": 2, "short": 2, "__bf16": 2, "long": 8}  # any other has 4


def _fragment(register: Register, number: Index, slots: int, printer: Printer) -> str:
    """A pointer to one of the register's runs of `slots` elements."""
    name, start = printer.names.of(register), number * words(register.dtype, slots)
    return name if same(start, 0) else f"{name} + {spelt(printer.index(start), Level.PRODUCT)}"


def _mma_function(instruction: MatrixInstruction, printer: Printer) -> str:
    name = "pt_" + instruction.name.replace(".sync.aligned", "").replace(".", "_")
    operand_bytes = instruction.a.slots * instruction.dtype.itemsize
    printer.add_wrapper(
        instruction.family,
        name,
        instruction=instruction,
        total=c_type(instruction.accumulator),
        part=c_type(instruction.dtype),
        elements=operand_bytes // _OPERAND_TYPE_BYTES.get(instruction.operand_type, 4),
    )
    return name


def _small_floats_function(instruction: MatrixInstruction, operand_bytes: list[int], printer: Printer) -> str:
    assert instruction.formats is not None
    shape = "x".join(map(str, instruction.shape))
    name = "_".join(["pt_mfma", instruction.precision, shape, *(dtype.name for dtype in instruction.formats)])
    printer.add_wrapper(
        "mfma_small_floats",
        name,
        instruction=instruction,
        operand_bytes=operand_bytes,
        formats=[FORMAT_NUMBERS[dtype] for dtype in instruction.formats],
        is_scaled=instruction.precision == "microscaled",
    )
    return name


@statements_of.register(ops.Mma)
def _mma(op: ops.Mma, printer: Printer) -> Sequence[Item]:
    instruction = op.instruction
    slots = [instruction.a.slots, instruction.b.slots]
    if instruction.formats:  # whose registers have a slot for each byte
        slots = [count * bit_count(dtype) // 8 for count, dtype in zip(slots, instruction.formats)]
        name = _small_floats_function(instruction, slots, printer)
    else:
        name = _mma_function(instruction, printer)

    m, n, k = op.repeats
    i = slot(m * n * k)
    step, row, column = i // (m * n), i // n % m, i % n
    numbers = row * k + step, column * k + step  # of a's fragment and of b's
    c = _fragment(op.accumulator, row * n + column, instruction.c.slots, printer)
    a, b = (_fragment(*each, printer) for each in zip((op.a, op.b), numbers, slots))
    exponents = [printer.operand(Slot(*each)) for each in zip(op.exponents, numbers)]
    return [statement(call(name, c, a, b, *exponents), m * n * k)]


def _in_pairs(template: str, registers: Sequence[Register], printer: Printer) -> Sequence[Item]:
    """A call of the template's function for each two slots of the registers, or if they are odd for each one."""
    run = math.gcd(registers[0].slots, 2)
    name, count = f"pt_{template}_{run}", registers[0].slots // run
    printer.add_wrapper(template, name, run_type="pt_vector<float, 2>" if run == 2 else "float")
    return [statement(call(name, *(_fragment(each, slot(count), run, printer) for each in registers)), count)]


@statements_of.register(ops.AddProducts)
def _add_products(op: ops.AddProducts, printer: Printer) -> Sequence[Item]:
    return _in_pairs("add_products", (op.accumulator, op.a, op.b), printer)


@statements_of.register(ops.ComputeNow)
def _compute_now(op: ops.ComputeNow, printer: Printer) -> Sequence[Item]:
    return _in_pairs("compute_now", [op.register], printer)


def _wgmma_function(op: ops.Wgmma, printer: Printer) -> str:
    dtype = op.b.buffer.dtype
    operand_type = PTX_TYPES[dtype]
    transposed = [matrix.transposed for matrix in (op.a, op.b) if isinstance(matrix, MatrixDescriptor)]
    flags = []
    if dtype != I8:
        flags += ["1", "1"]  # the signs of a and b
    if dtype.itemsize == 2:
        flags += ["1" if is_transposed else "0" for is_transposed in transposed]
    layout = "".join("t" if is_transposed else "n" for is_transposed in transposed)
    name = f"pt_wgmma_n{op.n}_{operand_type}_{layout}"
    printer.add_wrapper(
        "wgmma",
        name,
        shape=f"m64n{op.n}k{32 // dtype.itemsize}",
        count=op.n // 2,
        total=c_type(op.accumulator.dtype),
        types=f"{'s32' if op.accumulator.dtype == I32 else 'f32'}.{operand_type}.{operand_type}",
        a_in_registers=isinstance(op.a, Register),
        part=c_type(dtype),
        flags=flags,
    )
    return name


def _descriptor(matrix: MatrixDescriptor, number: int, printer: Printer) -> Text:
    start = printer.index((matrix.buffer.start + matrix.starts[number]) // 16)
    function = f"pt_descriptor<{matrix.leading}, {matrix.stride}, {_SWIZZLE_MODES[matrix.swizzle]}>"
    return call(function, "lds", Address(start, matrix.buffer, "offset"))


@statements_of.register(ops.Wgmma)
def _wgmma(op: ops.Wgmma, printer: Printer) -> Sequence[Item]:
    name = _wgmma_function(op, printer)
    items = []
    for step in range(op.depth):
        accumulate = "true" if step else str(printer.index(op.accumulate))
        b = _descriptor(op.b, step, printer)
        for band in range(op.bands):
            number = band * op.depth + step
            if isinstance(op.a, MatrixDescriptor):
                a = _descriptor(op.a, number, printer)
            else:
                a = [_fragment(op.a, number, 16 // op.a.dtype.itemsize, printer)]
            c = _fragment(op.accumulator, band, op.n // 2, printer)
            items.append(statement(call(name, c, a, b, accumulate)))
    return items
