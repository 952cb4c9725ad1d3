"""Counts an op's instructions, bytes, bank conflicts and sectors, once for each pattern of addresses."""

import functools
from collections import Counter
from typing import Any

import attrs
import numpy as np

from pytile.ir import ops
from pytile.ir.values import Access, LdsBuffer
from pytile.targets import Target, bank_rules

SECTOR_BYTES = 32


class Pattern:
    """One execution's offsets, as [thread, vector], counted from a base that it does not know."""

    def __init__(self, offsets: np.ndarray, used: np.ndarray, width: int, first_thread: int) -> None:
        self.offsets, self.used, self.width, self.first_thread = offsets, used, width, first_thread
        self.partly = None if used.all() else used
        live = offsets[used]
        self.is_empty = not live.size
        self.lowest = int(live.min()) if live.size else 0
        self.reach = int(live.max()) + width - self.lowest if live.size else 0
        self.in_step = not ((live - self.lowest) % width).any()
        self.vectors = np.where(used, (offsets - self.lowest) // width, 0)

    @functools.cached_property
    def elements(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset of every element that is touched, and its thread."""
        offsets = (self.offsets[self.used][:, None] + np.arange(self.width)).ravel()
        return offsets, np.repeat(np.nonzero(self.used)[0] + self.first_thread, self.width)


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorts each row, and marks the first of each value; -1 stands for nothing."""
    values = np.sort(values)
    return values, (np.diff(values, prepend=-1) != 0)


@attrs.define
class Tally:
    """Totals for one op. `units` are LDS cycles or 32-byte sectors, and `least_units` what they would ideally be."""

    op: ops.Op
    access: Access | None
    writes: bool
    instructions: int = 0
    nbytes: int = 0
    units: int = 0
    least_units: int = 0
    _seen: Counter[tuple[Pattern, int]] = attrs.Factory(Counter)

    def count(self, target: Target, pattern: Pattern, address: int) -> None:
        self._seen[pattern, address % SECTOR_BYTES] += 1
        if len(self._seen) > 256:
            self.add_up(target)

    def add_up(self, target: Target) -> None:
        assert self.access is not None or not self._seen
        for (pattern, phase), times in self._seen.items():
            assert self.access is not None
            by_warp = (-1, target.warp_size, self.access.count)
            used = pattern.used.reshape(by_warp).transpose(0, 2, 1)  # [warp, instruction, lane]
            offsets = pattern.offsets.reshape(by_warp).transpose(0, 2, 1)
            measure = self._bank_cycles if isinstance(self.access.memory, LdsBuffer) else self._sectors
            units, least = measure(
                self.access, offsets, used, target, phase - pattern.lowest * self.access.memory.dtype.itemsize
            )
            self.instructions += times * int(used.any(-1).sum())
            self.nbytes += times * int(used.sum()) * self.access.vector_bytes
            self.units += times * units
            self.least_units += times * least
        self._seen.clear()

    def _bank_cycles(self, access: Access, offsets: Any, used: Any, target: Target, shift: int) -> tuple[int, int]:
        addresses = np.where(used, offsets * access.memory.dtype.itemsize, -1).reshape(-1, target.warp_size)
        if access.form == "vector":
            return bank_rules(target).cycles(addresses, access.vector_bytes, self.writes)
        return bank_rules(target).cycles(addresses, 16, self.writes, phases=access.vector_bytes // 4)

    def _sectors(self, access: Access, offsets: Any, used: Any, target: Target, shift: int) -> tuple[int, int]:
        addresses = np.where(used, offsets * access.memory.dtype.itemsize + shift, -1)
        wanted = _distinct(addresses)[1].sum(-1) * access.vector_bytes
        return int(_distinct(addresses // SECTOR_BYTES)[1].sum()), int((-(-wanted // SECTOR_BYTES)).sum())
