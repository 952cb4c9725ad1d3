"""Atomic updates of any kind, with their old values and the fences of their order."""

from collections.abc import Sequence

from pytile.codegen.expressions import c_type, is_packed
from pytile.codegen.lines import Address, Item, Text, call, line, statement
from pytile.codegen.statements.memory import place_arguments
from pytile.codegen.statements.printer import Printer, slot, statements_of
from pytile.core.dtypes import BF16, F16, F32, F64, DType, is_float
from pytile.ir import ops
from pytile.ir.values import LdsBuffer, Slot

# How a float becomes the word that holds it, and back.
_CONVERSIONS = {
    F16: ("pt_pack_float16({}, 0)", "pt_from_float16({})"),
    BF16: ("pt_pack_bfloat16({}, 0)", "pt_from_bfloat16({})"),
    F32: ("pt_bits({})", "pt_float({})"),
    F64: ("pt_bits64({})", "pt_double({})"),
}
_OF_FLOATS = {"add": "{} + {}", "max": "pt_max({}, {})", "min": "pt_min({}, {})"}


def _wrapper(function: str, dtype: DType) -> dict[str, object]:
    """The values of the template. `changed` is for what no instruction does on every target: it retries a swap."""
    word = "unsigned long long" if dtype.itemsize == 8 else "unsigned"
    to_word, from_word, changed = f"({word}){{}}", "{}", ""
    if is_packed(dtype):  # whose registers hold bits already
        pack, unpack = _CONVERSIONS[dtype]
        old, new = unpack.format("old"), unpack.format("x")
        changed = "x" if function == "exchange" else pack.format(_OF_FLOATS[function].format(old, new))
    elif is_float(dtype) and function != "add":
        to_word, from_word = _CONVERSIONS[dtype]
        changed = (
            "" if function == "exchange" else to_word.format(_OF_FLOATS[function].format(from_word.format("old"), "x"))
        )
    elif is_float(dtype) or function in ("max", "min"):  # for which the type matters
        word, to_word = c_type(dtype), "{}"
    return {
        "function": function,
        "type": c_type(dtype),
        "itemsize": dtype.itemsize,
        "word": word,
        "to_word": to_word,
        "from_word": from_word,
        "changed": changed,
    }


@statements_of.register(ops.Atomic)
def _atomic(op: ops.Atomic, printer: Printer) -> Sequence[Item]:
    access, dtype = op.access, op.register.dtype
    function = op.combine.removeprefix("atomic_")
    name = f"pt_fetch_{function}_{dtype.name}"
    printer.add_wrapper("atomic", name, **_wrapper(function, dtype))

    place: list[str | Address | Text] = place_arguments(access, printer, "write_offset")
    is_lds = isinstance(access.memory, LdsBuffer)
    if is_lds:
        place[:1] = [call("pt_lds_pointer", place[0]), "0"]
    own = slot(access.count)
    update = call(name, printer.operand(Slot(op.register, own)), *place)
    if op.old and is_packed(dtype):
        update = call(f"pt_set<{dtype.itemsize}>", printer.names.of(op.old), str(own), update)
    elif op.old:
        update = [f"{printer.operand(Slot(op.old, own))} = ", *update]

    scope = "block" if is_lds else "device"
    before = [line(f"pt_{scope}_release();")] if op.releases else []
    after = [line(f"pt_{scope}_acquire();")] if op.acquires else []
    return [*before, statement(update, access.count), *after]
