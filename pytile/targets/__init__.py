"""One record for each GPU that pytile generates code for."""

import attrs

from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.targets import banks, matrix


@attrs.frozen(eq=False, repr=False)
class Target:
    name: str
    vendor: str  # "amd" or "nvidia"
    warp_size: int
    lds_bytes: int  # the most that one block may have
    compute_units: int  # of the usual card; a real device reports its own
    register_file: int  # 32-bit registers of a compute unit
    max_registers: int  # per thread
    _instructions: tuple[matrix.MatrixInstruction, ...]
    _banks: banks.BankRules
    _features: frozenset[str]
    max_threads: int = 1024

    def has(self, feature: str) -> bool:
        """Features: "buffer" (range-checked loads), "async_copy", "ldmatrix", "stmatrix", "tma" and "wgmma"."""
        return feature in self._features

    def __repr__(self) -> str:
        return self.name


def instructions(target: Target, dtype: DType) -> list[matrix.MatrixInstruction]:
    return [instruction for instruction in target._instructions if instruction.dtype == dtype]


def operand_types(target: Target) -> list[DType]:
    return list(dict.fromkeys(instruction.dtype for instruction in target._instructions))


def bank_rules(target: Target) -> banks.BankRules:
    return target._banks


def registers_per_thread(target: Target, warps: int) -> int:
    """The most that each thread can have when `warps` warps share a compute unit's four SIMDs."""
    return min(target.max_registers, target.register_file // (4 * -(-warps // 4) * target.warp_size) // 8 * 8)


_RDNA3 = frozenset({"buffer"})
_CDNA = frozenset({"buffer", "async_copy"})
_AMPERE = frozenset({"async_copy", "ldmatrix"})
_HOPPER = _AMPERE | {"stmatrix", "tma", "wgmma"}
TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", "amd", 64, 65536, 104, 131072, 512, matrix.CDNA2, banks.CDNA2, _CDNA),
        Target("gfx942", "amd", 64, 65536, 304, 131072, 512, matrix.CDNA3, banks.CDNA3, _CDNA),
        Target("gfx950", "amd", 64, 163840, 256, 131072, 512, matrix.CDNA4, banks.CDNA4, _CDNA),
        Target("gfx1100", "amd", 32, 65536, 48, 196608, 256, matrix.RDNA3, banks.RDNA, _RDNA3),
        # Range checking of buffer loads is unconfirmed on gfx1201, so its masked loads branch instead.
        Target("gfx1201", "amd", 32, 65536, 32, 196608, 256, matrix.RDNA4, banks.RDNA, frozenset()),
        Target("sm_80", "nvidia", 32, 163 * 1024, 108, 65536, 255, matrix.AMPERE, banks.NVIDIA, _AMPERE),
        Target("sm_90", "nvidia", 32, 227 * 1024, 132, 65536, 255, matrix.HOPPER, banks.NVIDIA, _HOPPER),
    )
}
DEFAULT_TARGET = TARGETS["gfx942"]


def get_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise SpecError(f"target={name!r} is not one that pytile knows; choose from {', '.join(TARGETS)}.")
    return TARGETS[name]
