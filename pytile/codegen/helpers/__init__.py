"""The C++ functions, types and macros that kernels call. A source holds only those that it uses."""

from collections.abc import Iterable

from pytile.codegen.helpers import (
    amd,
    amd_atomics,
    amd_lanes,
    amd_memory,
    amd_numbers,
    amd_sync,
    amd_transposed,
    arithmetic,
    integers,
    memory,
    nibbles,
    nvidia,
    trigonometry,
)
from pytile.codegen.helpers.record import Helper
from pytile.core.dtypes import E4M3
from pytile.targets import Target
from pytile.targets.families import buffer_flags


def helpers_of(target: Target) -> list[Helper]:
    shared = [*arithmetic.HELPERS, *integers.HELPERS, *nibbles.SHARED, *trigonometry.HELPERS, *memory.HELPERS]
    if target.vendor == "nvidia":
        if E4M3 in target.operand_dtypes:
            shared = [
                each._replace(text=each.text + nvidia.FLOAT8_INSTRUCTIONS.get(each.names[0], "")) for each in shared
            ]
        return [*nvidia.HELPERS, *nibbles.NVIDIA, *shared, memory.SHUFFLE]
    if target.has("transposed_lds_reads"):
        shared += amd_transposed.LDS_READS
    if target.has("transposed_loads"):
        shared += amd_transposed.GLOBAL_LOADS
    flags = buffer_flags(target.family)
    text = f"\nconstexpr int pt_buffer_flags = {flags:#010x};  // the last word of a buffer's descriptor\n"
    own = [
        *amd.HELPERS,
        *amd_memory.HELPERS,
        *amd_sync.HELPERS,
        *amd_numbers.helpers(target),
        *amd_atomics.helpers(target),
        *nibbles.AMD,
        Helper(["pt_buffer_flags"], text),
    ]
    replaced = {name for helper in own for name in helper.names}
    kept = [helper for helper in shared if replaced.isdisjoint(helper.names)]
    return [*own, *kept, *amd_lanes.helpers(target)]  # whose template must see every overload that it calls


def prelude(target: Target, used: Iterable[str]) -> str:
    """The vendor's macros, and the helpers that define any of these names, each after all that it needs."""
    by_name = {name: helper for helper in helpers_of(target) for name in helper.names}
    texts = [nvidia.MACROS if target.vendor == "nvidia" else amd.MACROS]

    def add(helper: Helper) -> None:
        if helper.text not in texts:
            for name in helper.needs:
                add(by_name[name])
            texts.append(helper.text)

    wanted = set(used)
    for name, helper in by_name.items():
        if name in wanted:
            add(helper)
    return "".join(texts)
