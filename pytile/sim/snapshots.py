"""The value after each epilogue op, kept as the threads held it, and put together only when it is asked for."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pytile.core.dtypes import arithmetic_type, convert, is_float
from pytile.core.errors import SpecError
from pytile.sim.memory import GlobalMemory
from pytile.sim.tally import Pattern

MOST_BYTES = 96 << 20


class Piece(NamedTuple):
    memory: GlobalMemory
    pattern: Pattern
    base: int
    values: np.ndarray


class Snapshots(Mapping[str, np.ndarray]):
    """Arrays of the result's shape, in fp32 or int32. Where no block ran they hold NaN, or 0."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[Piece]] = {}
        self._bytes = 0
        self._last: np.ndarray | None = None

    def _add(self, label: str, piece: Piece) -> None:
        pieces = self._pieces.setdefault(label, [])
        if self._bytes > MOST_BYTES:
            return
        pieces.append(piece)
        self._bytes += piece.values.nbytes * (piece.values is not self._last)  # an op that changes nothing costs none
        self._last = piece.values
        if self._bytes > MOST_BYTES:
            self._pieces = {label: [] for label in self._pieces}

    def __getitem__(self, label: str) -> np.ndarray:
        if label not in self._pieces:
            raise KeyError(f"there is no snapshot {label!r}; the report has {list(self)}")
        if self._bytes > MOST_BYTES:
            raise SpecError(
                f"the snapshots passed {MOST_BYTES >> 20} MiB and were dropped; simulate fewer blocks, with blocks= or "
                "at=."
            )
        pieces = self._pieces[label]
        memory, dtype = pieces[0].memory, arithmetic_type(pieces[0].values.dtype)
        ranked = np.full(memory.count, np.nan if is_float(dtype) else 0, dtype)
        for _, pattern, base, values in (piece for piece in pieces if piece.memory is memory):
            ranked[memory.numbers(base + pattern.offsets[pattern.used])] = convert(values[pattern.used], dtype)
        return memory.by_coordinates(ranked)

    def __contains__(self, label: object) -> bool:
        return label in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        return f"<Snapshots of {', '.join(self)}>"
