"""Chooses a tiling by rule, from the rows' length and number and from what the kernel holds.

These kernels are as fast as the bytes that a compute unit has under way. So a thread takes few elements, and is held to
few registers, which lets many blocks load while others wait for their sums.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pytile as pt
from pytile.ops.rows.tiling import ANY, CHUNK_ELEMENTS, CLUSTERS, rows_of_block

_USUAL_THREADS, _MOST_THREADS = 256, 512
_SECTOR_THREADS = 4  # fewer neighbours than these would waste much of each memory transaction
_BUSY_THREADS = 512  # on each compute unit. Until there are so many, less work for each thread ends sooner
_RESIDENT_THREADS, _RESIDENT_BLOCKS = 1536, 16  # that a compute unit of any target can hold
_PERSISTENT_THREADS = 1024  # more would only add partial sums
_SPARE_REGISTERS = 24  # for addresses, masks and the sums of a row
_SPARE_LDS = 3072  # bytes of each block, for its reductions and for what the driver keeps
_SHARES = (8, 16, 32, 64)


class Needs(NamedTuple):
    """What a kernel asks of a tiling. Registers are counted for each of a thread's elements."""

    held_bytes: int  # of a column, in all the arrays that a block holds
    registers: float  # that it works in
    carried: int = 0  # sums that a block takes from row to row, each with a register
    column_bytes: int = 0  # of a column, in the arrays that such a block keeps for all its rows
    rounds: int = 1  # of reductions. More of them favour fewer threads
    rereads: bool = True  # whether it needs a row's elements again once it has their sums
    has_function: bool = False  # a user's, whose registers are not known


class Choice(NamedTuple):
    threads: int
    per_thread: int
    pieces: int | str
    blocks_per_cu: int
    stages: int


class Given(NamedTuple):
    """The fields of a spec, of which None is open."""

    threads: int | None
    per_thread: int | None
    pieces: int | str | None
    blocks_per_cu: int | None
    stages: int | None


def round_length(length: int) -> int:
    """Up to three significant bits, so that a fifth of a tile at most is padding."""
    step = 1 << max(0, length.bit_length() - 3)
    return max(1, _round_up(length, step))


def round_rows(rows: int) -> int:
    """Up to a power of four. So many rows as 2 ** 16 fill any GPU."""
    return min(1 << 16, 1 << (max(rows - 1, 0).bit_length() + 1) // 2 * 2)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Chooser:
    """`can_copy` says whether the held arrays go straight to LDS, and not through registers."""

    def __init__(self, needs: Needs, rows: int, length: int, vector: int, can_copy: bool, target: pt.Target) -> None:
        self._needs, self._length, self._vector, self._can_copy, self._target = needs, length, vector, can_copy, target
        self._is_busy = rows * length >= 16 * _BUSY_THREADS * target.compute_units

    # ---- What a tiling takes ----

    def _registers(self, per_thread: int, stages: int) -> float:
        needs = self._needs
        # An element that is loaded alone has a register and a mask to itself.
        loading = needs.held_bytes / 4 if self._vector > 1 else needs.held_bytes / 2 + 0.5
        if stages:
            count = CHUNK_ELEMENTS * (max(needs.registers, 1.5) + 1 + needs.carried) + per_thread * needs.carried
            count += 0 if self._can_copy else min(per_thread, 32) * needs.held_bytes / 4
        elif needs.carried:  # it has the present row as it was loaded, and the next
            count = per_thread * (max(needs.registers, needs.held_bytes / 4 + 1) + needs.carried + loading)
        else:
            count = per_thread * (needs.registers + (loading if self._vector == 1 else 0))
            if per_thread > 16 and needs.rereads:  # so many do not leave the compiler the same room
                count += 4 * needs.held_bytes
        count += _SPARE_REGISTERS * (2 if needs.has_function else 1)
        return count if self._target.vendor == "nvidia" else 1.5 * count

    def _fitting_blocks(self, threads: int, per_thread: int, pieces: int | str, stages: int) -> int:
        """On one compute unit; 0 if not even one would, without spilling."""
        target, block = self._target, rows_of_block(threads, pieces) * threads
        lds = stages * block * per_thread * self._needs.held_bytes + _SPARE_LDS
        if self._needs.carried:
            lds += threads * per_thread * self._needs.column_bytes
        if self._needs.carried and block > threads:
            lds += 4 * block * (CHUNK_ELEMENTS if stages else per_thread)  # where the block adds up its rows
        resident = _PERSISTENT_THREADS if self._needs.carried else _RESIDENT_THREADS
        most = min(_RESIDENT_BLOCKS, resident // block, target.lds_bytes // lds)
        warps, needed = -(-block // target.warp_size), self._registers(per_thread, stages)
        return next((count for count in range(most, 0, -1) if target.registers_per_thread(count * warps) >= needed), 0)

    # ---- Completing one ----

    @property
    def _only_sums(self) -> bool:
        return not self._needs.rereads and self._needs.rounds > 0

    @property
    def _any_threads(self) -> int:
        """For a row in any number of pieces. A small block waits less at its barriers."""
        if not self._only_sums:
            return _USUAL_THREADS
        return 128 if self._vector > 1 else 64

    def _complete(self, given: Given, share: int, pieces: int | str, stages: int) -> Choice:
        """With about `share` elements for each thread. Its `blocks_per_cu` is 0 if it does not fit."""
        lanes = self._target.warp_size
        pieces = given.pieces or pieces
        stages = stages if given.stages is None else given.stages
        share = given.per_thread or share
        width = -(-self._length // pieces) if isinstance(pieces, int) else (given.threads or self._any_threads) * share
        threads = given.threads or max(-(-width // share), min(_SECTOR_THREADS, -(-width // self._vector)))
        if not given.threads:
            is_short = threads <= lanes and pieces == 1
            threads = 1 << (threads - 1).bit_length() if is_short else min(_MOST_THREADS, _round_up(threads, lanes))
        per_thread = given.per_thread or _round_up(-(-width // threads), CHUNK_ELEMENTS if stages else self._vector)
        fits = threads * per_thread >= width and per_thread <= 2 * _SHARES[-1]
        blocks = self._fitting_blocks(threads, per_thread, pieces, stages) if fits else 0
        return Choice(threads, per_thread, pieces, blocks, stages)

    def _ways(self) -> Iterator[tuple[int, int | str, int, int]]:
        """The best first: a share, the pieces, the stages, and the blocks that must fit for it to be worth taking."""
        needs, length, lanes = self._needs, self._length, self._target.warp_size
        # AMD has more registers than LDS. And LDS is of no use to what is read once.
        uses_lds = self._target.vendor == "nvidia" and needs.rereads
        stages = 3 if needs.carried and self._can_copy else 1
        is_heavy = needs.carried > 0 or (not self._can_copy and needs.held_bytes > 2)
        share = 32 if is_heavy or not self._is_busy else 64

        # 1. Short rows, in registers.
        if not self._is_busy and length <= 8 * _MOST_THREADS:
            yield 8, 1, 0, 1
        if needs.rounds > 1 and not needs.carried and 16 * lanes < length <= 32 * lanes:
            yield 32, 1, 0, 1  # one warp needs no barrier
        if length <= 8 * (_MOST_THREADS if needs.carried else _USUAL_THREADS) and (needs.carried or needs.rounds <= 1):
            yield 8, 1, 0, 2
        if length <= 16 * _USUAL_THREADS:
            yield 16, 1, 0, 2

        # 2. Longer ones, in one block if several of those fit, and else in a cluster.
        if not self._is_busy and needs.rereads:  # no other block could use the registers that LDS would spare
            yield 16, CLUSTERS[-1] if length > 32 * _MOST_THREADS and self._target.has("tma") else 1, 0, 1
        if uses_lds:
            least_share = next((each for each in (16, 32) if length <= each * _USUAL_THREADS), share)
            yield least_share, 1, stages, 2
            if needs.carried == 1:
                yield least_share, 1, min(stages, 2), 2
            if needs.carried:  # it loads ahead, so it can do without another block beside it
                yield 16, 1, stages, 1
                yield 16, 1, min(stages, 2), 1
            beside = (1,) if needs.carried else (5, 3, 2, 1)
            for blocks in beside if self._target.has("tma") else ():
                yield from ((share, count, stages, blocks) for count in CLUSTERS)
            yield share, 1, stages, 1
        elif needs.rereads or length <= 32 * _USUAL_THREADS:
            yield 16, 1, 0, 1

        # 3. Any length.
        if self._is_busy and self._only_sums:
            yield 32, ANY, 0, 3
        yield 16, ANY, 0, 1
        yield 8, ANY, 0, 1

    def list_choices(self, given: Given) -> list[Choice]:
        """The first is the default, and the others are for the tuner."""
        ways = [(self._complete(given, share, pieces, stages), least) for share, pieces, stages, least in self._ways()]
        best = next((choice for choice, least in ways if choice.blocks_per_cu >= least), ways[-1][0])
        nearby = [self._complete(given, share, best.pieces, best.stages) for share in _SHARES]
        others = [choice for choice in (*nearby, *(choice for choice, _ in ways)) if choice.blocks_per_cu]
        return list(dict.fromkeys(self._limited(choice, given) for choice in (best, *others)))

    def _limited(self, choice: Choice, given: Given) -> Choice:
        """A persistent grid must know how many blocks fit. Any other sets a limit only where that helps."""
        helps = self._is_busy and self._target.vendor == "nvidia" and not self._needs.has_function
        blocks = choice.blocks_per_cu if self._needs.carried or helps else 1
        return choice._replace(blocks_per_cu=given.blocks_per_cu or max(1, blocks))
