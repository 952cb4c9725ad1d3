"""Chooses a tiling by rule, from the rows' length and number and from what the kernel keeps in registers."""

from collections.abc import Iterator
from typing import NamedTuple

import pytile as pt
from pytile.ops.rows.tiling import ANY, CLUSTERS, rows_of_block

_USUAL_THREADS = 256
_MOST_THREADS = 512
_SECTOR_THREADS = 4  # fewer neighbours than these would waste much of each memory transaction
_BUSY_THREADS = 512  # on each compute unit. Until there are so many, less work for each thread ends sooner
_REGISTERS = 128  # of a thread in a block of _MOST_THREADS
_SPARE_REGISTERS = 32  # for addresses, masks and the sums of a row


class Needs(NamedTuple):
    """What a kernel asks of a tiling."""

    usual: int  # elements for each thread, where the length leaves a choice
    registers: float  # that a thread needs for each of its elements
    rereads: bool = True  # whether it needs a row's elements again once it has their sums
    is_persistent: bool = False  # whether a block goes on to further rows


class Choice(NamedTuple):
    threads: int
    per_thread: int
    pieces: int | str
    blocks_per_cu: int


def round_length(length: int) -> int:
    """Up to three significant bits, so that a fifth of a tile at most is padding."""
    step = 1 << max(0, length.bit_length() - 3)
    return max(1, -(-length // step) * step)


def round_rows(rows: int) -> int:
    """Up to a power of four. So many rows as 2 ** 16 fill any GPU."""
    return min(1 << 16, 1 << (max(rows - 1, 0).bit_length() + 1) // 2 * 2)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _threads_for(width: int, per_thread: int, vector: int, lanes: int) -> int:
    threads = max(-(-width // per_thread), min(_SECTOR_THREADS, -(-width // vector)))
    return 1 << (threads - 1).bit_length() if threads <= lanes else min(_MOST_THREADS, _round_up(threads, lanes))


class Chooser:
    """Completes the fields that a spec leaves open."""

    def __init__(self, needs: Needs, rows: int, length: int, vector: int, target: pt.Target) -> None:
        self._needs, self._rows, self._length, self._vector, self._target = needs, rows, length, vector, target
        # An element that is loaded alone has a register and a mask to itself.
        self._registers = needs.registers + (1 if vector == 1 else 0)
        self._most = max(vector, int((_REGISTERS - _SPARE_REGISTERS) / self._registers) // vector * vector)

    def list_shares(self) -> Iterator[int]:
        """Numbers of elements for each thread to aim at, the best first."""
        share = min(self._needs.usual, self._most)
        busy = _BUSY_THREADS * self._target.compute_units
        while share > 8 and self._rows * self._length < share * busy:
            share //= 2
        yield share
        yield from (other for other in (8, 16, 32, 64) if other != share and other <= self._most)

    def _pieces(self, share: int, threads: int | None, per_thread: int | None) -> int | str:
        usual_width = (threads or _USUAL_THREADS) * (per_thread or share)
        widest = (threads or _MOST_THREADS) * (per_thread or self._most)
        if self._length <= widest and (self._needs.rereads or self._length <= 4 * usual_width):
            return 1
        if not self._needs.rereads or not self._target.has("tma") or self._length > widest * CLUSTERS[-1]:
            return ANY
        return next((count for count in CLUSTERS if self._length <= count * usual_width), CLUSTERS[-1])

    def choose(
        self, share: int, threads: int | None, per_thread: int | None, pieces: int | str | None, blocks: int | None
    ) -> Choice:
        lanes = self._target.warp_size
        pieces = pieces or self._pieces(share, threads, per_thread)
        if isinstance(pieces, int):
            width = -(-self._length // pieces)
        else:
            width = (threads or _USUAL_THREADS) * (per_thread or min(self._needs.usual, self._most))
            share = width // (threads or _USUAL_THREADS)
        if threads is None:
            threads = _threads_for(width, per_thread or max(self._vector, share), self._vector, lanes)
            threads = threads if pieces == 1 else max(threads, lanes)
        per_thread = per_thread or _round_up(-(-width // threads), self._vector)
        return Choice(threads, per_thread, pieces, blocks or self._resident_blocks(threads, per_thread, pieces))

    def _resident_blocks(self, threads: int, per_thread: int, pieces: int | str) -> int:
        """A persistent grid must know how many blocks fit. For any other the compiler may take what it likes."""
        if not self._needs.is_persistent:
            return 1
        warps = -(-rows_of_block(threads, pieces) * threads // self._target.warp_size)
        needed = self._registers * per_thread + _SPARE_REGISTERS
        return next((count for count in (4, 3, 2) if self._target.registers_per_thread(count * warps) >= needed), 1)
