"""Loads, stores and copies."""

from collections.abc import Sequence

from pytile.codegen.expressions import is_packed
from pytile.codegen.lines import Address, Item, Meaning, Text, call, statement
from pytile.codegen.statements.printer import Printer, slot, statements_of
from pytile.core.dtypes import I32
from pytile.core.index import Index, same, saturated
from pytile.ir import ops
from pytile.ir.values import Access, LdsBuffer, Slot


def _space(access: Access) -> str:
    """The ending of the helper that makes this access."""
    if access.form != "vector":
        return access.form
    if isinstance(access.memory, LdsBuffer):
        return "lds"
    return "buffer" if access.buffered else "global"


def place_arguments(access: Access, printer: Printer, in_lds: Meaning) -> list[str | Address | Text]:
    """The helpers' last arguments: the address, then the mask and the scalar offset if there are any."""
    memory, itemsize = access.memory, access.memory.dtype.itemsize
    nbytes = (access.offset - access.scalar_offset) * itemsize
    arguments: list[str | Address | Text]
    if isinstance(memory, LdsBuffer):
        arguments = [printer.lds_address(memory, nbytes, in_lds)]
    else:
        offset = printer.sum(nbytes, wide=True) if memory.wide else printer.offset(nbytes)
        arguments = [printer.names.of(memory), Address(offset, memory, "offset")]
    if access.mask_parts:
        arguments += [Address(printer.index(part), memory, "inside") for part in access.mask_parts]
        arguments.append(Address(printer.offset(access.scalar_offset * itemsize), memory, "offset"))
    elif not same(access.mask, 1):
        arguments.append(Address(printer.index(access.mask), memory, "inside"))
    elif not same(access.scalar_offset, 0):
        arguments += ["true", Address(printer.offset(access.scalar_offset * itemsize), memory, "offset")]
    return arguments


@statements_of.register(ops.Load)
def _load(op: ops.Load, printer: Printer) -> Sequence[Item]:
    access = op.access
    tile = printer.names.of(op.register)
    function = f"pt_load_{_space(access)}_once" if op.streaming else f"pt_load_{_space(access)}"
    if access.mask_parts:
        function += "_in_loop"
    chunk = call(f"{function}<{access.vector_bytes}>", *place_arguments(access, printer, "read_offset"))
    if op.register.is_loose and is_packed(op.register.dtype):
        return [statement([f"{tile}[{slot(access.count)}] = ", *chunk, ".word[0]"], access.count)]
    return [statement(call("pt_put", tile, str(slot(access.count)), chunk), access.count)]


@statements_of.register(ops.Store)
def _store(op: ops.Store, printer: Printer) -> Sequence[Item]:
    access = op.access
    dtype = op.register.dtype
    if op.combine == "set":
        function = f"pt_store_{_space(access)}_once" if access.streams_out else f"pt_store_{_space(access)}"
        value = f"pt_take<{access.vector_bytes}>({printer.names.of(op.register)}, {slot(access.count)})"
    elif access.width == 2:
        function = f"pt_{op.combine}_pair_{dtype.name}"
        value = f"{printer.names.of(op.register)}[{slot(access.count)}]"
    else:
        is_hardware_max = (op.combine, dtype, printer.target.vendor) == ("atomic_max", I32, "amd")
        function = f"pt_{op.combine}_{dtype.name}" if is_packed(dtype) or is_hardware_max else f"pt_{op.combine}"
        value = printer.operand(Slot(op.register, slot(access.count)))
    return [statement(call(function, value, *place_arguments(access, printer, "write_offset")), access.count)]


@statements_of.register(ops.AsyncCopy)
def _async_copy(op: ops.AsyncCopy, printer: Printer) -> Sequence[Item]:
    to, buffer = op.destination, op.destination.memory
    assert isinstance(buffer, LdsBuffer)
    offset = to.offset if op.warp_destination is None else op.warp_destination
    address = printer.lds_address(buffer, offset * buffer.dtype.itemsize, "write_offset")
    function = "pt_async_copy_in_loop" if op.source.mask_parts else "pt_async_copy"
    copy = call(f"{function}<{to.vector_bytes}>", address, *place_arguments(op.source, printer, "read_offset"))
    if same(to.mask, 1):
        return [statement(copy, to.count)]
    copy = [part if isinstance(part, str) else part._replace(is_conditional=True) for part in copy]
    return [statement(["if (", Address(printer.index(to.mask), buffer, "inside"), ") ", *copy], to.count)]


def _box(op: ops.BulkLoad | ops.BulkStore, printer: Printer) -> list[str | Address | Text]:
    """The arguments that say where the box lies, in LDS and in the tensor."""

    def coordinate(x: Index) -> Address:
        """TMA takes 32 bits, and what lies beyond them must stay outside the tensor."""
        return Address(printer.index(saturated(x) if printer.is_wide(x) else x), op.map.tensor, "coordinate")

    return [printer.lds_address(op.buffer, op.address), printer.names.bound[op.map], *map(coordinate, op.coordinates)]


@statements_of.register(ops.BulkLoad)
def _bulk_load(op: ops.BulkLoad, printer: Printer) -> Sequence[Item]:
    rank, taps = len(op.map.lengths), len(op.map.sweeps)
    name = f"pt_bulk_load_{rank}d"
    if taps:
        name += "_im2col"
    if op.multicast > 1:
        name += f"_to_{op.multicast}_blocks"
    if op.streaming:
        name += "_once"
    printer.add_wrapper("bulk_load", name, rank=rank, taps=taps, blocks=op.multicast, streaming=op.streaming)
    return [statement(call(name, *_box(op, printer), printer.barrier_address(op.barrier)))]


@statements_of.register(ops.BulkStore)
def _bulk_store(op: ops.BulkStore, printer: Printer) -> Sequence[Item]:
    rank = len(op.map.lengths)
    if op.combine == "set":
        name, instruction = f"pt_bulk_store_{rank}d", f"cp.async.bulk.tensor.{rank}d.global.shared::cta"
    else:
        name, instruction = f"pt_bulk_add_{rank}d", f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add"
    printer.add_wrapper("bulk_store", name, rank=rank, instruction=instruction)
    return [statement(call(name, *_box(op, printer)))]
