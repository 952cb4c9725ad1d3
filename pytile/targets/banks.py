"""How LDS serves a warp: in phases, each for one group of lanes. Banks are 4 bytes wide."""

import attrs
import numpy as np

Groups = tuple[tuple[int, ...], ...]


def _both_halves(*groups: list[range]) -> Groups:
    return tuple(tuple(lane + half for run in group for lane in run) for half in (0, 32) for group in groups)


@attrs.frozen
class BankRules:
    """Lanes conflict when one phase touches different words of one bank."""

    banks: int
    wide_reads: Groups | None = None  # 16-byte reads, where their groups are not consecutive lanes
    assumed: str = ""  # what no source confirms

    def groups(self, lanes: int, nbytes: int, writing: bool) -> Groups:
        if nbytes == 16 and not writing and self.wide_reads:
            return self.wide_reads
        size = min(lanes, self.banks * 4 // max(4, nbytes))
        return tuple(tuple(range(first, first + size)) for first in range(0, lanes, size))

    def cycles(self, addresses: np.ndarray, nbytes: int, writing: bool, phases: int | None = None) -> tuple[int, int]:
        """For byte addresses as [instruction, lane], negative where masked: the cycles, and those without conflicts."""
        groups = np.array(self.groups(addresses.shape[1], nbytes, writing))[:phases]
        words = np.where(addresses[..., None] < 0, -1, addresses[..., None] // 4 + np.arange(max(1, nbytes // 4)))
        words = np.sort(words[:, groups].reshape(-1, groups.shape[1] * words.shape[-1]))
        first = np.diff(words, prepend=-1) != 0
        cells = np.nonzero(first)[0] * self.banks + words[first] % self.banks
        loads = np.bincount(cells, minlength=len(words) * self.banks).reshape(-1, self.banks)
        return int(loads.max(1).sum()), int(loads.any(1).sum())


NVIDIA = BankRules(32)
CDNA3 = BankRules(
    32,
    _both_halves(
        [range(4), range(20, 24)],
        [range(4, 8), range(16, 20)],
        [range(8, 12), range(28, 32)],
        [range(12, 16), range(24, 28)],
    ),
    assumed="the lane groups come from an unofficial guide, and those of writes under 16 bytes are assumed",
)
CDNA2 = attrs.evolve(CDNA3, assumed="the lane groups are assumed to be gfx942's")
CDNA4 = BankRules(
    64,
    _both_halves([range(4), range(12, 16), range(20, 28)], [range(4, 12), range(16, 20), range(28, 32)]),
    assumed="the lane groups of reads come from an unofficial guide, and those of writes are assumed",
)
RDNA = BankRules(32, assumed="the lane groups are assumed to be consecutive lanes")
