"""Matrix instructions. Each gets a function of its own, from its family's template."""

from collections.abc import Sequence

from pytile.codegen.expressions import c_type, words
from pytile.codegen.lines import Address, Item, Text, call, statement
from pytile.codegen.statements.printer import Printer, slot, statements_of
from pytile.codegen.syntax import Level, spelt
from pytile.core.dtypes import I8, I32
from pytile.core.index import Index, same
from pytile.ir import ops
from pytile.ir.values import MatrixDescriptor, Register
from pytile.targets.matrix import PTX_TYPES

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # by bytes
_OPERAND_TYPE_BYTES = {"_Float16": 2, "short": 2, "__bf16": 2, "long": 8}  # any other has 4


def _fragment(register: Register, number: Index, slots: int, printer: Printer) -> str:
    """A pointer to one of the register's runs of `slots` elements."""
    name, start = printer.names.of(register), number * words(register.dtype, slots)
    return name if same(start, 0) else f"{name} + {spelt(printer.index(start), Level.PRODUCT)}"


@statements_of.register(ops.Mma)
def _mma(op: ops.Mma, printer: Printer) -> Sequence[Item]:
    instruction = op.instruction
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

    m, n, k = op.repeats
    i = slot(m * n * k)
    step, row, column = i // (m * n), i // n % m, i % n
    c = _fragment(op.accumulator, row * n + column, instruction.c.slots, printer)
    a = _fragment(op.a, row * k + step, instruction.a.slots, printer)
    b = _fragment(op.b, column * k + step, instruction.b.slots, printer)
    return [statement(call(name, c, a, b), m * n * k)]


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
