"""Counts an op's instructions, bytes, bank conflicts and sectors, once for each pattern of addresses."""

from collections import Counter

import numpy as np

from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.values import Access, LdsBuffer
from pytile.sim.pattern import Pattern
from pytile.sim.report import Traffic
from pytile.targets import Target, bank_rules

_SECTOR_BYTES = 32
_MOST_PATTERNS = 256


def _count_distinct(values: np.ndarray) -> np.ndarray:
    """Along the last axis; -1 stands for nothing."""
    return (np.diff(np.sort(values), prepend=-1) != 0).sum(-1)


class AccessTally:
    """The totals of one load or store by threads."""

    def __init__(self, origin: Origin, access: Access, writes: bool, target: Target) -> None:
        self._origin = origin
        self._access = access
        self._writes = writes
        self._target = target
        # Executions that are not yet in the totals, by their pattern and the byte of a sector at which it starts.
        self._pending: Counter[tuple[Pattern, int]] = Counter()
        self._instructions = self._nbytes = self._cost = self._least_cost = 0

    def count(self, pattern: Pattern, lowest_address: int) -> None:
        self._pending[pattern, lowest_address % _SECTOR_BYTES] += 1
        if len(self._pending) > _MOST_PATTERNS:
            self._add_up()

    def traffic(self) -> Traffic:
        self._add_up()
        memory = self._access.memory
        return Traffic(
            line=str(self._origin),
            memory=memory.name,
            space="LDS" if isinstance(memory, LdsBuffer) else "global",
            writes=self._writes,
            vector_bytes=self._access.vector_bytes,
            why_no_wider=self._access.limit,
            instructions=self._instructions,
            nbytes=self._nbytes,
            cost=self._cost,
            least_cost=self._least_cost,
        )

    def _add_up(self) -> None:
        access = self._access
        itemsize = access.memory.dtype.itemsize
        for (pattern, first_byte), times in self._pending.items():
            used = self._by_instruction(pattern.used)
            offsets = self._by_instruction(pattern.offsets)
            if isinstance(access.memory, LdsBuffer):
                cost, least_cost = self._bank_cycles(np.where(used, offsets * itemsize, -1))
            else:
                cost, least_cost = self._sectors(np.where(used, first_byte + (offsets - pattern.lowest) * itemsize, -1))
            self._instructions += times * int(used.any(-1).sum())
            self._nbytes += times * int(used.sum()) * access.vector_bytes
            self._cost += times * cost
            self._least_cost += times * least_cost
        self._pending.clear()

    def _by_instruction(self, table: np.ndarray) -> np.ndarray:
        """From [thread, vector] to a row of lanes for each instruction of each warp."""
        lanes = self._target.warp_size
        return table.reshape(-1, lanes, self._access.count).transpose(0, 2, 1).reshape(-1, lanes)

    def _bank_cycles(self, addresses: np.ndarray) -> tuple[int, int]:
        """Those that it takes, and the fewest that it could."""
        rules, vector_bytes = bank_rules(self._target), self._access.vector_bytes
        if not self._access.is_of_matrices:
            return rules.cycles(addresses, vector_bytes, self._writes)
        return rules.cycles(addresses, 16, self._writes, phases=vector_bytes // 4)

    def _sectors(self, addresses: np.ndarray) -> tuple[int, int]:
        """Those that it touches, and the fewest that could hold its bytes."""
        wanted_bytes = _count_distinct(addresses) * self._access.vector_bytes
        fewest = (wanted_bytes + _SECTOR_BYTES - 1) // _SECTOR_BYTES
        return int(_count_distinct(addresses // _SECTOR_BYTES).sum()), int(fewest.sum())


class BulkTally:
    """The totals of one bulk copy."""

    def __init__(self, op: ops.BulkLoad | ops.BulkStore) -> None:
        self._op = op
        self._instructions = self._nbytes = 0

    def count(self, nbytes: int) -> None:
        self._instructions += 1
        self._nbytes += nbytes

    def traffic(self) -> Traffic:
        return Traffic(
            line=str(self._op.origin),
            memory=self._op.map.tensor.name,
            space="global",
            writes=isinstance(self._op, ops.BulkStore),
            vector_bytes=None,
            why_no_wider="",
            instructions=self._instructions,
            nbytes=self._nbytes,
            cost=0,
            least_cost=0,
        )
