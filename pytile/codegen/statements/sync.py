"""Barriers, fences, waits and hints."""

import math
from collections.abc import Sequence

from pytile.codegen.lines import Item, call, line, statement
from pytile.codegen.statements.printer import Printer, slot, statements_of
from pytile.core.index import same
from pytile.ir import ops
from pytile.ir.values import Mbarrier

_HINTS_IN_A_LINE = 3


@statements_of.register(ops.Barrier)
def _barrier(op: ops.Barrier, printer: Printer) -> Sequence[Item]:
    if op.scope != "role":
        return [line(f"pt_{op.scope}_sync();")]
    if op.is_staggered:
        return [line("pt_staggered_sync();")]
    if op.number is None:
        return [line("pt_warp_sync();")]
    if not same(op.number, 0):
        return [line(f"pt_team_sync({printer.index(op.number)}, {printer.warps * printer.target.warp_size});")]
    if op.orders_global and not printer.target.has("barrier_orders_global"):
        return [line("pt_block_sync_global();")]
    return [line("pt_block_sync();")]


@statements_of.register(ops.Stagger)
def _stagger(op: ops.Stagger, printer: Printer) -> Sequence[Item]:
    return [line(f"if (warp {'>=' if op.starts else '<'} {printer.warps // 2}) pt_staggered_sync();")]


@statements_of.register(ops.Fence)
def _fence(op: ops.Fence, printer: Printer) -> Sequence[Item]:
    refresh = [line(f"pt_refresh({printer.names.of(op.refreshed)});")] if op.refreshed else []
    return [*refresh, line(f"pt_{op.kind}_fence();")]


@statements_of.register(ops.Commit)
def _commit(op: ops.Commit, printer: Printer) -> Sequence[Item]:
    return [line(f"pt_{op.queue}_commit();")]


@statements_of.register(ops.WaitGroups)
def _wait_groups(op: ops.WaitGroups, printer: Printer) -> Sequence[Item]:
    pending = op.pending if op.instructions is None else op.instructions
    items = [line(f"pt_{op.queue}_wait<{pending}>();")]
    for register in op.registers:
        items.append(statement([f"pt_pin({printer.names.of(register)}[{slot(register.slots)}])"], register.slots))
    return items


@statements_of.register(ops.InitBarriers)
def _init_barriers(op: ops.InitBarriers, printer: Printer) -> Sequence[Item]:
    count = math.prod(op.buffer.shape)
    address = printer.barrier_address(Mbarrier(op.buffer, slot(count)))
    return [statement(call("pt_barrier_init", address, str(op.arrivals)), count)]


@statements_of.register(ops.RetireBarriers)
def _retire_barriers(op: ops.RetireBarriers, printer: Printer) -> Sequence[Item]:
    count = math.prod(op.buffer.shape)
    return [statement(call("pt_barrier_retire", printer.barrier_address(Mbarrier(op.buffer, slot(count)))), count)]


@statements_of.register(ops.Arrive)
def _arrive(op: ops.Arrive, printer: Printer) -> Sequence[Item]:
    address = printer.barrier_address(op.barrier)
    if op.block is not None:
        return [statement(call("pt_arrive_in_block", address, str(printer.index(op.block))))]
    if op.expect_bytes:
        return [statement(call("pt_arrive_expecting", address, str(op.expect_bytes)))]
    return [statement(call("pt_arrive", address))]


@statements_of.register(ops.WaitPhase)
def _wait_phase(op: ops.WaitPhase, printer: Printer) -> Sequence[Item]:
    return [statement(call("pt_wait_phase", printer.barrier_address(op.barrier), str(printer.index(op.parity))))]


@statements_of.register(ops.Hint)
def _hint(op: ops.Hint, printer: Printer) -> Sequence[Item]:
    if op.name == "s_barrier":
        return [line("__builtin_amdgcn_s_barrier();")]
    if op.name == "wait_for_lds":
        return [line("pt_wait_for_lds();")]
    calls = [f"pt_{op.name}({', '.join(map(str, arguments))});" for arguments in op.calls]
    return [line(" ".join(calls[at : at + _HINTS_IN_A_LINE])) for at in range(0, len(calls), _HINTS_IN_A_LINE)]


@statements_of.register(ops.Pin)
def _pin(op: ops.Pin, printer: Printer) -> Sequence[Item]:
    count = op.accumulator.slots // op.run
    return [statement([f"pt_pin_sums<{op.run}>({printer.names.of(op.accumulator)}, {slot(count)})"], count)]
