"""What a kernel is traced for: a family and a card."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from pytile.core.dtypes import FLOAT8, DType, DTypeLike, as_dtype
from pytile.core.errors import SpecError
from pytile.targets import families
from pytile.targets.banks import BankRules
from pytile.targets.cards import Card
from pytile.targets.families import Family
from pytile.targets.matrix import MatrixInstruction

# Every architecture that pytile knows.
FAMILY_OF = {
    "gfx90a": families.CDNA2,
    "gfx942": families.CDNA3,
    "gfx950": families.CDNA4,
    "gfx1100": families.RDNA3,
    "gfx1101": families.RDNA3,
    "gfx1102": families.RDNA3,
    "gfx1151": families.RDNA3,
    "gfx1200": families.RDNA4,
    "gfx1201": families.RDNA4,
    "sm_80": families.AMPERE,
    "sm_86": families.AMPERE,
    "sm_89": families.ADA,
    "sm_90": families.HOPPER,
    "sm_100": families.BLACKWELL,
    "sm_103": families.BLACKWELL,
    "sm_120": families.BLACKWELL,
    "sm_121": families.BLACKWELL,
}
_SIMDS = 4  # of a compute unit; a warp lives on one, which has a quarter of the registers
_REGISTER_STEP = 8  # a thread is given its registers in multiples of this
_LDS_ACCESS_BYTES = (1, 2, 4, 8, 16)


@attrs.frozen(eq=False, repr=False)
class Target:
    """What a kernel is traced for. Its `family` says what the source may use, and its `card` how much there is.

    pytile makes them: `lang.target()` gives the current one. There is one object for each name and card.
    """

    name: str  # what `target=` takes
    family: Family
    card: Card

    @property
    def vendor(self) -> str:
        """Either "amd" or "nvidia"."""
        return self.family.vendor

    @property
    def warp_size(self) -> int:
        """The lanes of a warp."""
        return self.family.warp_size

    @property
    def max_threads(self) -> int:
        """The most threads that one block may have."""
        return 1024

    @property
    def max_registers(self) -> int:
        """The most 32-bit registers that one thread may have."""
        return self.family.max_registers

    @property
    def register_file(self) -> int:
        """The 32-bit registers of a compute unit."""
        return self.card.register_file

    @property
    def compute_units(self) -> int:
        """Those of the card."""
        return self.card.compute_units

    @property
    def lds_bytes(self) -> int:
        """The most LDS that one block may have."""
        return self.card.lds_bytes

    @property
    def lds_banks(self) -> int:
        """The number of LDS banks, each 4 bytes wide."""
        return bank_rules(self).banks

    @property
    def operand_dtypes(self) -> tuple[DType, ...]:
        """The dtypes that `lang.BlockGemm` multiplies here."""
        return tuple(dict.fromkeys(instruction.dtype for instruction in families.instructions_of(self.family)))

    def has(self, feature: str) -> bool:
        """Whether the source may use a feature.

        They are "buffer" (range-checked loads), "async_copy", "ldmatrix", "stmatrix", "tma" (and with it mbarriers,
        roles and clusters), "wgmma", "tf32" (matrix instructions of that precision), "transposed_lds_reads" and
        "transposed_loads" (AMD's, from LDS and from global memory), and "nan_maximum" (`lang.maximum` is one
        instruction on AMD).
        """
        return self.family.has(feature)

    def matrix_shapes(self, dtype: DTypeLike, precision: str = "exact") -> tuple[tuple[int, int, int], ...]:
        """(m, n, k) of each of one warp's matrix instructions for operands of a dtype, the preferred one first.

        `precision` is "exact", "tf32", or "microscaled" for those that `lang.MicroscaledGemm` takes.
        """
        return tuple(instruction.shape for instruction in instructions(self, as_dtype(dtype), precision))

    def registers_per_thread(self, warps: int) -> int:
        """The most registers that each thread can have while `warps` warps, of all blocks, share a compute unit."""
        if warps < 1:
            raise SpecError(f"registers_per_thread: warps={warps}, but it must be 1 or more.")
        warps_of_a_simd = -(-warps // _SIMDS)
        share = self.register_file // (_SIMDS * warps_of_a_simd * self.warp_size)
        return min(self.max_registers, share - share % _REGISTER_STEP)

    def lds_cycles(self, addresses: np.ndarray | Sequence[Sequence[int]], nbytes: int, *, writing: bool = False) -> int:
        """The cycles that LDS takes over a warp's accesses of `nbytes` for each lane, bank conflicts included.

        `addresses` are in bytes, as [access, lane], and negative where a lane takes no part.
        """
        table = np.asarray(addresses)
        if table.ndim != 2 or table.shape[1] != self.warp_size or table.dtype.kind not in "iu":
            raise SpecError(
                f"lds_cycles: addresses are {table.dtype} of shape {table.shape}, but they must be integers of shape "
                f"(accesses, {self.warp_size}) on {self}."
            )
        if nbytes not in _LDS_ACCESS_BYTES:
            raise SpecError(f"lds_cycles: nbytes={nbytes!r}, but a lane moves one of {_LDS_ACCESS_BYTES} at once.")
        cycles, _ = bank_rules(self).cycles(table.astype(np.int64, copy=False), nbytes, writing)
        return cycles

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str, Card], "Target"], tuple[str, Card]]:
        return interned, (self.name, self.card)  # a copy is the same object


_interned: dict[tuple[str, Card], Target] = {}


def interned(name: str, card: Card) -> Target:
    """The one target of that name on that card. Targets are compared by identity, and key caches."""
    return _interned.setdefault((name, card), Target(name, FAMILY_OF[name], card))  # atomic among threads


def instructions(target: Target, dtype: DType, precision: str = "exact") -> list[MatrixInstruction]:
    listed = families.instructions_of(target.family)
    return [instruction for instruction in listed if (instruction.dtype, instruction.precision) == (dtype, precision)]


def precision_on(target: Target, wanted: str) -> str:
    """Asking for tf32 allows it. A target that has no such instruction multiplies exactly."""
    return "tf32" if wanted == "tf32" and target.has("tf32") else "exact"


def bank_rules(target: Target) -> BankRules:
    return families.banks_of(target.family)


def converts_by_instruction(target: Target, dtype: DType) -> bool:
    """Whether this is an 8-bit float that instructions convert. They know the formats of the matrix instructions."""
    return target.has("float8_conversions") and dtype in FLOAT8 and dtype in target.operand_dtypes
