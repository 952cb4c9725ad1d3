"""Tiles in registers: their declarations, elementwise steps and shuffles."""

from collections.abc import Sequence

from pytile.codegen.assembly import assembly_function
from pytile.codegen.expressions import c_type, is_packed, words
from pytile.codegen.lines import Item, Line, Scope, line, statement
from pytile.codegen.statements.printer import Printer, slot, statements_of
from pytile.core.dtypes import BF16, E2M1, F16, FLOAT8, I4, U4, bit_count
from pytile.core.evaluation import substitute
from pytile.ir import ops
from pytile.ir.steps import AssemblyStep
from pytile.ir.values import Slot, slot_variable
from pytile.targets.target import converts_by_instruction


@statements_of.register(ops.Declare)
def _declare(op: ops.Declare, printer: Printer) -> Sequence[Item]:
    dtype, slots = op.register.dtype, op.register.slots
    if op.register.is_loose and is_packed(dtype):
        return [line(f"unsigned short {printer.names.of(op.register)}[{slots}];")]
    array = f"{c_type(dtype)} {printer.names.of(op.register)}[{words(dtype, slots)}]"
    return [line(f"{array} = {{}};", f"{slots} x {dtype.name}") if is_packed(dtype) else line(f"{array};")]


def _parts_of_a_word(source: Slot, count: int, parts: int, printer: Printer) -> str:
    """The elements of the source that go into a statement's own word, as arguments."""
    first = parts * slot(count // parts)
    indices = (substitute(source.index, {slot_variable(count): first + part}) for part in range(parts))
    return ", ".join(printer.operand(Slot(source.register, index)) for index in indices)


def _word_by_word(op: ops.Compute, printer: Printer) -> Line | None:
    """A step that gives packed elements, if it can make whole words. Such an op has only one step."""
    step = op.steps[0]
    own_slot = slot_variable(op.count)
    result, source = step.result.register, step.operands[0]
    if not is_packed(result.dtype) or not isinstance(source, Slot) or source.register.is_loose:
        return None
    name, source_name = printer.names.of(result), printer.names.of(source.register)
    count = words(result.dtype, op.count)
    word = slot(count)
    is_in_order = source.index is own_slot and source.register.slots == op.count
    is_nibbles = bit_count(result.dtype) == 4
    if is_in_order and (step.function == "copy" or (step.function == "bitcast" and not is_nibbles)):
        value = f"{source_name}[{word}]"
    elif step.function == "copy" and printer.target.vendor == "amd" and result.dtype.itemsize * op.count % 4 == 0:
        per_word = 4 // result.dtype.itemsize  # LLVM would shift and mask each element
        slots = (substitute(source.index, {own_slot: per_word * word + at}) for at in range(per_word))
        value = f"pt_pick({source_name}, {', '.join(str(printer.index(each)) for each in slots)})"
    elif is_in_order and step.function == "settle":
        value = f"pt_settle({source_name}[{word}])"
    elif step.function == "unpack" and is_nibbles:
        value = f"pt_spread_nibbles(pt_word({source_name}, {word} / 2), {word} % 2)"
    elif step.function == "unpack":
        value = f"pt_word({source_name}, {word})"
    elif step.function == "unpack_float4":
        value = f"pt_unpack_float4_to_{result.dtype.name}(pt_word({source_name}, {word} / 4), {word} % 4)"
    elif step.function == "cast" and converts_by_instruction(printer.target, result.dtype) and op.count % 4 == 0:
        value = f"pt_pack_{result.dtype.name}({_parts_of_a_word(source, op.count, 4, printer)})"
    elif step.function != "cast" or result.dtype not in (F16, BF16) or op.count % 2:
        return None
    elif source.register.dtype in (*FLOAT8, E2M1):
        value = f"pt_{source.register.dtype.name}_to_{result.dtype.name}({source_name}, {word})"
        assert is_in_order
    elif source.register.dtype in (I4, U4):
        is_signed = str(source.register.dtype == I4).lower()
        value = f"pt_nibbles_to_{result.dtype.name}<{is_signed}>({source_name}[{word} / 2], {word} % 2)"
        assert is_in_order  # as in every cast
    else:
        value = f"pt_pack_{result.dtype.name}({_parts_of_a_word(source, op.count, 2, printer)})"
    return statement([f"{name}[{word}] = {value}"], count)


def _prepare(op: ops.Compute, printer: Printer) -> list[Item]:
    """Names what some steps need beside their operands, and declares it."""
    declarations: list[Item] = []
    for step in op.steps:
        if isinstance(step, AssemblyStep):
            name, values = assembly_function(step, printer.target.vendor)
            printer.names.bound[step] = name
            printer.add_wrapper("inline_asm", name, **values)
        elif step.function == "random":
            printer.names.bound[step] = printer.names.fresh("philox")
            declarations.append(line(f"pt_philox {printer.names.bound[step]} = {{}};"))
    return declarations


@statements_of.register(ops.Compute)
def _compute(op: ops.Compute, printer: Printer) -> Sequence[Item]:
    printer.temporaries.update(op.temporaries)
    if whole_words := _word_by_word(op, printer):
        return [whole_words]
    declarations = _prepare(op, printer)
    if len(op.steps) == 1:
        return [*declarations, statement([printer.step(op.steps[0])], op.count)]
    steps = [statement([printer.step(step)]) for step in op.steps]
    return [*declarations, *steps] if op.count == 1 else [*declarations, Scope([f"pt_each(i, {op.count}) {{"], steps)]


@statements_of.register(ops.Shuffle)
def _shuffle(op: ops.Shuffle, printer: Printer) -> Sequence[Item]:
    result, source = printer.names.of(op.result), printer.names.of(op.source)
    count = words(op.source.dtype, op.source.slots)
    own = f"{source}[{slot(count)}]"
    if printer.target.vendor == "amd":
        other = f"pt_exchange<{op.lane_xor}>({own}, lane)"
    else:
        other = f"pt_shuffle({own}, lane ^ {op.lane_xor})"
    return [statement([f"{result}[{slot(count)}] = {other}"], count)]


@statements_of.register(ops.TradeInQuads)
def _trade_in_quads(op: ops.TradeInQuads, printer: Printer) -> Sequence[Item]:
    result, source = printer.names.of(op.result), printer.names.of(op.source)
    count = op.source.slots // op.RUN
    return [statement([f"pt_trade_in_quads({result}, {source}, {slot(count)}, lane)"], count)]
