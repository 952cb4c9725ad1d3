"""How many blocks share a compute unit, and what keeps out one more."""

from pytile.explain.records import Occupancy
from pytile.ir.program import Launch
from pytile.targets import Target

SIMDS = 4
_SMALLER_NVIDIA = {"sm_86": 16, "sm_89": 24, "sm_120": 32, "sm_121": 32}  # they hold 48 warps, in so many blocks
_NVIDIA_RESERVED_LDS = 1024  # bytes, for each block


def most_warps(target: Target) -> int:
    if target.vendor == "amd":
        return 32 if target.warp_size == 64 else 64
    return 48 if target.name in _SMALLER_NVIDIA else 64


def _blocks_by_lds(target: Target, lds_bytes: int) -> int:
    if target.vendor == "nvidia":
        return (target.lds_bytes + _NVIDIA_RESERVED_LDS) // (lds_bytes + _NVIDIA_RESERVED_LDS)
    halves = 2 if target.warp_size == 32 else 1  # what RDNA's driver calls a compute unit is a pair
    return halves * target.lds_bytes // max(lds_bytes, 1)


def block_limits(launch: Launch, target: Target, registers: int) -> dict[str, int]:
    """The blocks that a compute unit could hold by each of its limits."""
    by_warps = max(1, most_warps(target) // launch.warps)
    fitting = (
        blocks for blocks in range(1, by_warps + 1) if target.registers_per_thread(blocks * launch.warps) >= registers
    )
    return {
        "warps": by_warps,
        "blocks": _SMALLER_NVIDIA.get(target.name, 32),
        "lds": max(1, _blocks_by_lds(target, launch.lds_bytes)),
        "registers": max(fitting, default=1),
    }


def occupancy_of(launch: Launch, target: Target, registers: int, blocks: int) -> Occupancy:
    limits = block_limits(launch, target, registers) | {"grid": max(1, -(-blocks // target.compute_units))}
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(limits[limit], limits[limit] * launch.warps, most_warps(target), limit)
