"""What a kernel's source may use. Architectures of one family run the same source."""

import attrs

from pytile.targets import banks, matrix

Instructions = tuple[matrix.MatrixInstruction, ...]


@attrs.frozen(eq=False, repr=False)
class Family:
    """What a kernel's source may use, feature by feature."""

    name: str
    vendor: str  # "amd" or "nvidia"
    warp_size: int
    max_registers: int  # per thread
    _features: frozenset[str]
    _instructions: Instructions
    _banks: banks.BankRules
    _async_copy_sizes: tuple[int, ...] = ()
    _buffer_flags: int = 0

    def has(self, feature: str) -> bool:
        """As `Target.has`."""
        if feature == "tf32":
            return any(instruction.precision == "tf32" for instruction in self._instructions)
        return feature in self._features

    def __repr__(self) -> str:
        return self.name


def instructions_of(family: Family) -> Instructions:
    return family._instructions


def banks_of(family: Family) -> banks.BankRules:
    return family._banks


def async_copy_sizes(family: Family) -> tuple[int, ...]:
    """The bytes that a lane can copy straight to LDS, the most first."""
    return family._async_copy_sizes


def buffer_flags(family: Family) -> int:
    """The last word of the descriptor of one of AMD's buffers."""
    return family._buffer_flags


def includes(family: Family, other: Family) -> bool:
    """Whether all that the source of `other` may use is in `family` too, and means the same there."""
    return (
        (family.vendor, family.warp_size) == (other.vendor, other.warp_size)
        and family._features >= other._features
        and set(family._async_copy_sizes) >= set(other._async_copy_sizes)
        and set(family._instructions) >= set(other._instructions)
    )


# Beside those that Target.has documents, there are features for the passes and the code generator:
#   "scalar_registers"       a value that all lanes share belongs in a register of the warp
#   "counted_waits"          a wait for copies counts instructions, at most 63, and not groups
#   "warp_copy"              an asynchronous copy takes one LDS address for the warp, and reads through a buffer
#   "barrier_orders_global"  every barrier orders global memory too
#   "float8_conversions"     AMD's instructions convert pairs of the 8-bit floats that the matrix instructions take
#   "bfloat16_conversions"   one of them rounds a pair to bfloat16
#   "scaled_conversions"     others convert 4-bit floats, and widen 4-bit and 8-bit floats straight to 16 bits
#   "row_xmask"              a lane reads any lane ^ n of its 16 as an operand, and the other 16 by one instruction
#   "lane_swaps"             one instruction trades groups of 16 or 32 lanes between two registers
#   "packed_atomics"         one instruction adds a pair of 16-bit floats to global memory
_AMD = frozenset({"scalar_registers", "counted_waits"})
_CDNA = _AMD | {"buffer", "async_copy", "warp_copy"}
# CDNA2 has atomic adds of floats too, but they are unconfirmed.
_CDNA3 = _CDNA | {"float8_conversions", "packed_atomics"}
_CDNA4 = _CDNA3 | {"bfloat16_conversions", "scaled_conversions", "nan_maximum", "lane_swaps", "transposed_lds_reads"}
_RDNA3 = _AMD | {"buffer", "row_xmask"}
_RDNA4 = _RDNA3 | {"float8_conversions", "nan_maximum", "packed_atomics", "transposed_loads"}
_AMPERE = frozenset({"barrier_orders_global", "async_copy", "ldmatrix"})
_WITH_TMA = _AMPERE | {"stmatrix", "tma"}


def _cdna(
    name: str, features: frozenset[str], instructions: Instructions, rules: banks.BankRules, copy_sizes: tuple[int, ...]
) -> Family:
    return Family(name, "amd", 64, 512, features, instructions, rules, copy_sizes, buffer_flags=0x00020000)


def _rdna(name: str, features: frozenset[str], instructions: Instructions) -> Family:
    return Family(name, "amd", 32, 256, features, instructions, banks.RDNA, buffer_flags=0x31004000)


def _nvidia(name: str, features: frozenset[str], instructions: Instructions) -> Family:
    return Family(name, "nvidia", 32, 255, features, instructions, banks.NVIDIA, async_copy_sizes=(16, 8, 4))


CDNA2 = _cdna("cdna2", _CDNA, matrix.CDNA2, banks.CDNA2, copy_sizes=(4,))
CDNA3 = _cdna("cdna3", _CDNA3, matrix.CDNA3, banks.CDNA3, copy_sizes=(4,))
CDNA4 = _cdna("cdna4", _CDNA4, matrix.CDNA4, banks.CDNA4, copy_sizes=(16, 4))
RDNA3 = _rdna("rdna3", _RDNA3, matrix.RDNA3)
RDNA4 = _rdna("rdna4", _RDNA4, matrix.RDNA4)
AMPERE = _nvidia("ampere", _AMPERE, matrix.AMPERE)
ADA = _nvidia("ada", _AMPERE, matrix.ADA)
HOPPER = _nvidia("hopper", _WITH_TMA | {"wgmma"}, matrix.ADA)
# Blackwell dropped wgmma, and pytile does not use what took its place. It multiplies by mma.sync.
BLACKWELL = _nvidia("blackwell", _WITH_TMA, matrix.ADA)
