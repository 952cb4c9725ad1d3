"""What AMD's compilers share: their flags, and the code object that they produce."""

import re

from pytile.core.errors import CompileError
from pytile.runtime.toolchains import Resources
from pytile.targets import Target

_UINT_BYTES = {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8}  # by MessagePack tag; a tag below 0x80 is its own value
# Gives every instruction its source line, or 0 where that is lost; the code stays the same. DWARF 5 would add checksums
# that hiprtc's assembler warns of.
LINE_TABLES = (
    "-gdwarf-4",
    "-gline-tables-only",
    "-fdebug-compilation-dir=.",
    "-mllvm",
    "-use-unknown-locations=Enable",
)
CAUTIOUS = "-DPT_CAUTIOUS"  # no scheduling hints, and wait states after wide stores; see codegen/helpers


def flags(target: Target) -> tuple[str, ...]:
    # Without this a float atomic is a compare-and-swap loop. gfx90a keeps the loop: its native add is unconfirmed.
    atomics = () if target.name == "gfx90a" else ("-munsafe-fp-atomics",)
    # Newer compilers default to version 6, which older runtimes refuse.
    return (f"--offload-arch={target.name}", "-O3", "-std=c++17", "-mcode-object-version=5", *atomics)


def _packed(key: str) -> bytes:
    """The metadata note is MessagePack. This is a short string in it."""
    return bytes([0xA0 + len(key)]) + key.encode()


def _record_of(code_object: bytes, kernel: str) -> bytes:
    """Keys are in alphabetical order, so a kernel's resources and its symbol follow this one."""
    first_key = _packed(".group_segment_fixed_size")
    symbol = re.compile(re.escape(_packed(".symbol")) + b".{1,3}" + re.escape(f"{kernel}.kd".encode()), re.S)
    return first_key + next(record for record in code_object.split(first_key)[1:] if symbol.search(record))


def read_resources(code_object: bytes, kernel: str = "") -> Resources:
    """Of the kernel with that name, or else the most of any."""
    if kernel:
        code_object = _record_of(code_object, kernel)

    def largest(key: str) -> int:
        """Each kernel has the key, followed by an integer."""
        values = []
        for match in re.finditer(re.escape(_packed(key)), code_object):
            tag, start = code_object[match.end()], match.end() + 1
            values.append(int.from_bytes(code_object[start : start + _UINT_BYTES[tag]]) if tag in _UINT_BYTES else tag)
        if not values:
            raise CompileError(f'The code object has no {key}, so no kernel; declare one `extern "C" __global__`.')
        return max(values)

    return Resources(
        registers=largest(".vgpr_count"),
        # A value that is spilled to an accumulation register takes no scratch.
        spills=max(largest(".private_segment_fixed_size"), 4 * largest(".vgpr_spill_count")),
        lds_bytes=largest(".group_segment_fixed_size"),
    )
