"""Indices, loops, branches, roles and comments."""

from collections.abc import Sequence

from pytile.codegen.indices import index_type
from pytile.codegen.lines import Item, Remark, Scope, line, statement
from pytile.codegen.names import comment
from pytile.codegen.statements.printer import Printer, statements_of
from pytile.codegen.syntax import Level, spelt
from pytile.core.index import bounds, fits_int32, same
from pytile.ir import ops
from pytile.ir.loops import is_while_loop
from pytile.ir.values import Slot, warp_variable


@statements_of.register(ops.Let)
def _let(op: ops.Let, printer: Printer) -> Sequence[Item]:
    kind = index_type(op.variable) if op.mutable else f"const {index_type(op.variable)}"
    return [line(f"{kind} {printer.names.of(op.variable)} = {printer.index(op.value)};")]


@statements_of.register(ops.Assign)
def _assign(op: ops.Assign, printer: Printer) -> Sequence[Item]:
    return [line(f"{printer.names.of(op.variable)} = {printer.index(op.value)};")]


@statements_of.register(ops.ReadIndex)
def _read_index(op: ops.ReadIndex, printer: Printer) -> Sequence[Item]:
    name = printer.names.of(op.variable)
    count = op.source.slots
    if count > 1:
        return [line(f"int {name}[{count}];"), statement([f"{name}[i] = {printer.names.of(op.source)}[i]"], count)]
    value = printer.operand(Slot(op.source, 0))
    if op.scalar:
        value = f"pt_uniform({value})"
    return [line(f"const int {name} = {value};")]


@statements_of.register(ops.Choose)
def _choose(op: ops.Choose, printer: Printer) -> Sequence[Item]:
    name = printer.names.of(op.tensor, "ptr")
    first, *others = map(printer.names.of, op.tensor.among)
    cases = [line(f"if ({printer.grouped(op.index)} == {at}) {name} = {other};") for at, other in enumerate(others, 1)]
    return [line(f"auto {name} = {first};"), *cases]


def _rounds_of(op: ops.For, printer: Printer) -> list[Item]:
    if not isinstance(op, ops.While):
        return printer.block(op.body)
    test = printer.block(op.body[:-1])
    printer.trusts_32_bits = op.branch.origin.is_built_in
    leave = line(f"if (!{printer.grouped(op.branch.condition)}) break;")
    return [*test, leave, *printer.block(op.branch.body)]


@statements_of.register(ops.For)
@statements_of.register(ops.While)
def _loop(op: ops.For, printer: Printer) -> Sequence[Item]:
    start = printer.index(op.start)
    stop, step = (spelt(printer.index(x), Level.SUM) for x in (op.stop, op.step))
    name = counter = printer.names.of(op.variable)
    body: list[Item] = []
    # The counter goes a step beyond the variable's last value, or starts beyond it.
    is_wide = any(map(printer.is_wide, (op.start, op.variable, op.variable + op.step)))
    if is_wide and fits_int32(op.variable):
        counter = printer.names.fresh(op.variable.name, "counter")
        body.append(line(f"const int {name} = int({counter});"))
    if is_while_loop(op):
        test = "true"
    elif bounds(op.step)[0] >= 0:
        test = f"{counter} < {stop}"
    elif bounds(op.step)[1] < 0:
        test = f"{counter} > {stop}"
    else:
        test = f"{step} > 0 ? {counter} < {stop} : {step} < 0 && {counter} > {stop}"
    header = f"for ({'long long' if is_wide else 'int'} {counter} = {start}; {test}; {counter} += {step}) {{"
    return [Scope(["#pragma unroll 1", header], body + _rounds_of(op, printer))]


@statements_of.register(ops.If)
def _branch(op: ops.If, printer: Printer) -> Sequence[Item]:
    if op.follows_exit and not op.body:  # it only tells the simulator who has left
        return []
    if same(op.condition, 1):  # every name is the kernel's only one, so the body needs no scope
        return printer.block(op.body)
    header = f"if ({printer.index(op.condition)}) {{"
    body: list[Item] = [line('asm volatile("");', "keeps the branch")] if op.stays_branch else []
    return [Scope([header], body + printer.block(op.body))]


@statements_of.register(ops.Roles)
def _roles(op: ops.Roles, printer: Printer) -> Sequence[Item]:
    warp = printer.names.of(warp_variable(printer.warps))
    scopes: list[Scope] = []
    for role in op.body:
        assert isinstance(role, ops.Role)
        end = role.first + role.warps * role.copies
        header = "{" if end == printer.warps else f"if ({warp} < {end}) {{"
        if scopes:
            header = f"}} else {header}"
        closing = "}" if role is op.body[-1] else ""
        scopes.append(Scope([header], statements_of(role, printer), closing, is_role=True))
    return scopes


@statements_of.register(ops.Role)
def _role(op: ops.Role, printer: Printer) -> Sequence[Item]:
    names = printer.names
    outer_warps = printer.warps
    outer_warp = names.of(warp_variable(outer_warps))
    warp = names.fresh(op.name, "warp")
    within = f"{outer_warp} - {op.first}" if op.first else outer_warp

    items: list[Item] = [Remark(f'The role "{comment(op.name)}".')]
    if op.registers:
        direction = "inc" if op.raises_registers else "dec"
        items.append(line(f'asm volatile("setmaxnreg.{direction}.sync.aligned.u32 {op.registers};");'))
    if op.copies > 1:
        items.append(line(f"const int {names.of(op.copy)} = pt_div({within}, {op.warps});"))
    items.append(line(f"const int {warp} = pt_mod({within}, {op.warps});"))

    printer.warps = op.warps
    printer.rename(warp_variable(op.warps), warp)
    items += printer.block(op.body)
    printer.warps = outer_warps
    printer.rename(warp_variable(outer_warps), outer_warp)  # a role of as many warps has the same variable
    return items


@statements_of.register(ops.Comment)
def _comment(op: ops.Comment, printer: Printer) -> Sequence[Item]:
    return [Remark(comment(op.text))]


@statements_of.register(ops.Probe)
@statements_of.register(ops.Debug)
def _for_the_simulator(op: ops.Probe | ops.Debug, printer: Printer) -> Sequence[Item]:
    return []
